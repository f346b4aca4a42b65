"""Snapshots within one process, with this test in the launcher's place."""

import collections
import contextlib
import ctypes
import os
import random
import types

import instep
from instep.base.adapters import keras_state
from instep.base.errors import Corrupted
from instep.checkpoint import checkpoint as checkpoints
from instep.checkpoint.snapshots import finding, parts, taking
from instep.cluster import progress, stragglers, supervised
from instep.cluster.launch.memory import HostMemory

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from training.parts import Crash, CrashAt, X, Y, assert_equal, compiled, outcome


@pytest.fixture
def start(monkeypatch):
    """Each call is as a new worker's start."""
    memory, starts = HostMemory(), iter(range(100))

    def begin():
        files = {"inherited": memory.begin(), **memory.new_files()}
        terms = supervised.Terms(
            "test", next(starts), hosts=[0], may_restart=True, is_elastic=True, snapshot_every=1, **files
        )
        for owner, name, value in (
            (supervised, "terms", terms),
            (progress, "now", progress.Progress()),
            (taking, "_pairs", {}),
            (finding, "_superseded", set()),
            (checkpoints, "_resumed", {}),
        ):
            monkeypatch.setattr(owner, name, value)
        finding._inherited.cache_clear()
        return terms

    yield begin
    finding._inherited.cache_clear()
    memory.close()


def fit(model, *callbacks):
    model.fit(X, Y, batch_size=6, epochs=3, verbose=0, callbacks=list(callbacks))
    return outcome(model)


def test_fit_goes_on_in_another_layout_and_frees_what_it_has_superseded(start, capsys):
    expected = fit(compiled(width=5))
    for replicas, shard, steps in ((4, "parameters", 5), (3, "optimizer", 3), (2, "none", 99)):
        terms = start()
        with contextlib.suppress(Crash):
            found = fit(compiled(mirrored(replicas, shard=shard), width=5), Count(steps))
    assert_same(found, expected)
    assert terms.inherited and not any(map(os.path.getsize, terms.inherited))
    assert "resuming from step 8 in memory" in capsys.readouterr().err


class Count(CrashAt):
    """It starts anew in each process."""

    def get_state(self):
        return None

    def set_state(self, state):
        pass


def test_what_a_scripts_callbacks_hold_and_name_goes_on_too(start):
    def train(steps):
        model, epochs, count = compiled(mirrored(2)), [], 0

        class Average(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.teacher, self.window = compiled(seed=1), collections.deque(maxlen=3)
                self.totals, self.many, self.inner = np.zeros(10**4), [0] * 100, types.SimpleNamespace(steps=0)

            def on_train_batch_end(self, batch, logs=None):
                nonlocal count
                self.late = getattr(self, "late", None) or [keras.Variable(np.zeros(2, "int32"), dtype="int32")]
                self.late[0].assign_add(np.array([1, count], "int32"))
                self.teacher.weights[0].assign(0.5 * (self.teacher.weights[0] + model.weights[0]))
                self.totals += 1
                self.many, count, self.inner.steps = [own + 1 for own in self.many], count + 1, self.inner.steps + 1
                self.window.append(count)

        own = Average()
        with contextlib.suppress(Crash):
            fit(model, own, keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: epochs.append(n)), Count(steps))
        return (
            own.teacher.get_weights(),
            own.late[0].numpy(),
            own.totals,
            own.many,
            own.inner.steps,
            list(own.window),
            epochs,
            count,
        )

    expected = train(99)
    for steps in (6, 99):
        start()
        found = train(steps)
    assert_equal(found, expected)
    assert progress.now.resumed_at == 6


def test_a_model_that_a_callback_makes_during_training_is_not_silently_lost(start):
    class Late(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            self.teacher = getattr(self, "teacher", None) or compiled(seed=1)

    refusal = pytest.raises(instep.InputError, match=r"Late.*teacher held a Keras object.*on_train_begin")
    for end in (pytest.raises(Crash), refusal):
        start()
        with end:
            fit(compiled(mirrored(2)), Late(), Count(6))


@pytest.mark.parametrize(
    ("workers", "other_topic", "is_another"), [(2, "b@9", True), (3, "b@9", False), (3, "a@9", True)]
)
def test_a_finished_fit_with_other_settings_counts_only_if_they_may_follow_the_workers(
    workers, other_topic, is_another
):
    manifests = [{"topic": "a@0", "mark": "old", "workers": "ab"}, {"topic": other_topic, "mark": None}]
    assert finding._is_another(manifests, "a@0", "new", workers) is is_another
    assert not finding._is_another(manifests, "a@0", "old", workers)


def test_a_loop_gets_back_arrays_of_any_type_and_the_checkpoint_that_was_cut_short(start):
    def state(fill):
        types = {"half": "bfloat16", "flag": "bool", "narrow": "int4"}
        arrays = {name: jax.numpy.full((70, 70), fill).astype(dtype) for name, dtype in types.items()}
        return arrays | {"host": np.full((3, 2000), fill, ">f8").T, "none": np.zeros((0, 3)), "text": "é" * fill}

    start()
    first = instep.Checkpoint("saved", **state(0))
    first.restore()
    for step in (2, 3):
        first.save(step, every=2, **state(step))
    first.wait()
    first._close()
    os.remove("saved/step-2/checkpoint.json")
    open("saved/step-2/instep-unfinished", "w").close()
    start()
    with instep.Checkpoint("saved", **state(0)) as second:
        assert (second.restore(), second.steps) == (3, [3])
        assert_equal({name: np.asarray(getattr(second, name)) for name in state(3)}, jax.tree.map(np.asarray, state(3)))


def test_a_snapshot_that_has_been_altered_gives_way_to_the_one_before(start):
    terms, checkpoint = start(), instep.Checkpoint("saved", value=np.zeros(5000))
    checkpoint.restore()
    for step in (1, 2):
        checkpoint.save(step, every=10, value=np.full(5000, step, float))
    checkpoint._close()
    with open(terms.slots[1], "r+b") as file:
        file.seek(3000)
        file.write(b"!")
    start()
    checkpoint = instep.Checkpoint("saved", value=np.zeros(5000))
    assert (checkpoint.restore(), set(checkpoint.value)) == (1, {1})


def test_a_flipped_bit_on_one_of_a_workers_devices_is_found_and_undone(start):
    class Flip(Count):
        def on_train_batch_begin(self, batch, logs=None):
            if not self.left:
                block = keras_state.held(self.model.weights[0]).array.block_until_ready().addressable_data(1)
                ctypes.c_uint32.from_address(block.unsafe_buffer_pointer()).value ^= 1 << 21

    expected = fit(compiled(mirrored(2)))
    for steps, error in ((5, pytest.raises(Corrupted, match="model/0/kernel at step 6")), (99, None)):
        start()
        with error or contextlib.nullcontext():
            found = fit(compiled(mirrored(2)), Flip(steps))
    assert_equal(found, expected)


def test_a_snapshot_leaves_the_memory_of_the_variables_to_the_next_step():
    model = compiled(mirrored(2))
    model.train_on_batch(X, Y)
    values = {str(n): parts.Value.of(own) for n, own in enumerate(model.trainable_weights)}
    layout = parts.Layout(values, is_alone=True)
    layout.fill(np.empty(layout.size, "uint8"), values)
    model.train_on_batch(X, Y)
    assert all(value.array.is_deleted() for value in values.values())


def test_each_part_ends_on_two_hosts_that_stay_and_travels_no_more_than_that():
    dice = random.Random(0)
    for _ in range(300):
        hosts = [host for host in dice.sample(range(9), dice.randint(1, 5)) for _ in range(dice.randint(1, 3))]
        leaving = [rank for rank in range(len(hosts)) if dice.random() < 0.3]
        group = dice.randint(1, len(hosts))
        names = [{"shared": "all", "shards": f"piece {rank % group}"} for rank in range(len(hosts))]
        needed = sorted({name for own in names for name in own.values()})
        moves = taking._moves(needed, names, hosts, leaving)
        staying = {host for rank, host in enumerate(hosts) if rank not in leaving}
        for name in needed:
            before = {host for host, own in zip(hosts, names, strict=True) if name in own.values()} & staying
            own = [move for move in moves if move[0] == name]
            assert all(name in names[source].values() and target not in leaving for _, source, target in own)
            after = before | {hosts[target] for *_, target in own}
            assert len(after) == len(before) + len(own) == max(len(before), min(2, len(staying)))


@pytest.mark.parametrize(("races", "is_named"), [([1, 1, 9] * 3, True), ([1, 1, 9, 1, 1, 1, 1, 1, 9], False)])
def test_a_slow_device_is_named_only_if_it_stays_slow(races, is_named, monkeypatch):
    class Workers:
        def gather(self, place, value):
            return [races.pop(0) for _ in range(3)]

    told = {}
    monkeypatch.setattr(supervised, "tell", lambda **fields: told.update(fields))
    watch = stragglers.Stragglers(Workers())
    for check in range(4):
        watch.hear([[3.0 * check, 10 * check, 0.0]] * 3)
    assert told.get("slow", [None])[0] == (2 if is_named else None)
