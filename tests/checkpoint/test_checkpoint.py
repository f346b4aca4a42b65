"""`instep.Checkpoint`: what it holds, and what it does with a folder that is not as it should be."""

import collections
import dataclasses
import json
import os
import random
import shutil
import sys
from pathlib import Path

import instep
from instep import dtensor, testing
from instep.testing import strategies as named

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored, run, script
from state.parts import U, layout
from training.parts import X, Y, assert_equal, compiled

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Tally:
    seen: int = 0


def saved(*steps, keep=3):
    """A folder in which each checkpoint holds a vector of its step."""
    with instep.Checkpoint("saved", keep=keep, value=None) as checkpoint:
        for step in steps:
            checkpoint.value = np.full(2000, step)
            checkpoint.save(step)


def restored(**options):
    checkpoint = instep.Checkpoint("saved", value=None)
    step = checkpoint.restore(**options)
    assert_equal(checkpoint.value, np.full(2000, step))
    return step


def listing():
    return sorted(path.name for path in Path("saved").iterdir() if path.name != "instep.lock")


def test_plain_state_comes_back_with_its_types():
    plain = {
        "numbers": [1, 2**80, 0.1, float("inf"), True, None],
        (1, "key"): ("é\n\ud800", b"\x00\xff", {3, 4}),
        "arrays": [
            np.float16(0.5),
            np.arange(6).reshape(2, 3).T,
            np.zeros((0, 2)),
            np.array(["a", "bc"]),
            np.ones(600_000),
        ],
    }
    key, narrow = jax.random.key(5), jax.numpy.arange(4000, dtype="bfloat16")
    with instep.Checkpoint("saved", plain=plain, best=0.5, pair=Pair(key, narrow), tally=Tally(3)) as checkpoint:
        checkpoint.best = float("nan")
        checkpoint.save(np.int32(4))
    own, tally = {"stale": 1}, Tally()
    checkpoint = instep.Checkpoint("saved", plain=own, best=0, pair=Pair(0, 0), tally=tally)
    assert (checkpoint.restore(), tally.seen, np.isnan(checkpoint.best)) == (4, 3, True)
    assert_equal(own, plain)
    assert repr(own) == repr(plain)
    assert (checkpoint.pair.first == key, checkpoint.pair.second.dtype) == (True, "bfloat16")
    assert_equal(np.asarray(checkpoint.pair.second), np.asarray(narrow))


def test_a_save_is_of_the_moment_and_holds_the_random_generators():
    def draws():
        return [random.random(), np.random.rand(), float(keras.random.normal(())), generator.random(), own.random()]

    generator, own, array = np.random.default_rng(), random.Random(), np.zeros(10**6)
    draws()
    checkpoint = instep.Checkpoint("saved", generators=[generator, own], array=array)
    assert checkpoint.restore() is None
    checkpoint.save(1)
    array += 1
    expected = draws()
    assert (checkpoint.restore(), draws(), array.any()) == (1, expected, False)


def loop(strategy, steps, seed=7):
    """Train to step `steps`, from a checkpoint if there is one. The optimizer and the average start unbuilt."""
    keras.utils.set_random_seed(seed)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(12, "tanh"), keras.layers.Dense(2)])
        optimizer, mean, average = (
            keras.optimizers.Adam(0.05),
            keras.metrics.Mean(),
            instep.ExponentialMovingAverage(0.5),
        )
        rows = instep.Variable(0, synchronization="on_read", aggregation="sum")

    def loss_of(x, y):
        losses = keras.ops.square(model(x) - y).sum(axis=1)
        mean.update_state(losses)
        return instep.compute_average_loss(losses)

    def replica_step(x, y):
        optimizer.apply(instep.value_and_grad(loss_of, model.trainable_variables)(x, y)[1], model.trainable_variables)
        average.apply(model.trainable_variables[-1:])
        rows.assign_add(keras.ops.ones_like(x[:, 0], "int32").sum())

    step = instep.function(lambda batch: strategy.run(replica_step, batch))
    batches = iter(
        strategy.distribute_dataset(instep.data.Dataset.from_tensor_slices((X, Y)).repeat().shuffle(9).batch(12))
    )
    state = {"optimizer": optimizer, "model": model, "others": [mean, average, rows], "batches": batches}
    with instep.Checkpoint("saved", **state) as checkpoint:
        for number in range((checkpoint.restore() or 0) + 1, steps + 1):
            step(next(batches))
            checkpoint.save(number, every=7)
    return [np.asarray(v) for v in (*model.weights, *optimizer.variables, *average.variables, mean.result(), rows)]


@pytest.mark.parametrize(("replicas", "shard"), [(3, "parameters"), (1, "none")])
def test_a_loop_resumes_on_other_replicas_and_sharding(replicas, shard):
    expected = loop(mirrored(4, shard="optimizer"), 10)
    assert (listing(), expected[-1]) == (["step-7"], 120)
    assert_same(loop(mirrored(replicas, shard=shard), 10, seed=8), expected)


def test_workers_write_their_own_shards_and_others_read_them():
    def on_workers(steps, shard):
        return loop(instep.MultiWorkerMirroredStrategy(shard=shard), steps)

    expected = loop(mirrored(1), 15)
    shutil.rmtree("saved")
    assert_same(testing.run_workers(on_workers, 2, (8, "parameters"))[0][-1], 96)
    assert Path("saved/step-7/arrays/ocdbt.process_1").is_dir()
    assert_same(testing.run_workers(on_workers, 2, (15, "optimizer")), [expected] * 2)
    assert_same(loop(mirrored(3), 15), expected)


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_the_chief_may_save_alone_and_numbers_are_each_workers_own(strategy):
    own = strategy.cluster_resolver.task_id
    with instep.Checkpoint("both", own=own) as checkpoint:
        checkpoint.save(1)
        checkpoint.own = None
        assert (checkpoint.restore(), checkpoint.own) == (1, own)
    if strategy.is_chief:
        with instep.Checkpoint("alone", own=5) as checkpoint:
            checkpoint.save(2)
    strategy.reduce("sum", strategy.distribute_values_from_function(lambda _: 1))
    checkpoint = instep.Checkpoint("alone", own=None)
    assert (checkpoint.restore(), checkpoint.own) == (2, 5)


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_workers_that_do_not_share_the_folder_are_told(strategy):
    from instep.checkpoint import sharing

    os.makedirs(host := f"host-{strategy.is_chief}")
    os.chdir(host)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(instep.InputError, match=r"worker 1 cannot see.* not share"),
    ):
        patch.setattr(sharing, "_LISTING_SECONDS", 0.2)
        instep.Checkpoint("saved", value=1).save(1)


def test_a_large_variable_and_an_array_take_the_layouts_of_the_new_program():
    values = np.arange(1024 * 1024, dtype="float32").reshape(1024, 1024)
    with instep.Checkpoint(
        "saved", v=dtensor.DVariable(values, layout=layout("x", U)), a=jax.numpy.asarray(values)
    ) as first:
        first.save(0)
    variable = dtensor.DVariable(values * 0, layout=layout("y", "x"))
    checkpoint = instep.Checkpoint("saved", v=variable, a=dtensor.copy_to_mesh(values * 0, layout(U, "y")))
    checkpoint.restore()
    assert (dtensor.fetch_layout(variable), dtensor.fetch_layout(checkpoint.a)) == (layout("y", "x"), layout(U, "y"))
    assert_equal([variable.numpy(), np.asarray(checkpoint.a)], [values] * 2)


def test_an_unbuilt_model_is_built_and_a_normalization_takes_its_statistics():
    def make():
        return keras.Sequential([keras.layers.Normalization(), keras.layers.Dense(2)])

    model = make()
    model.layers[0].adapt(X * 5 + 2)
    expected = model(X)
    with instep.Checkpoint("saved", model=model) as checkpoint:
        checkpoint.save(1)
    instep.Checkpoint("saved", model=(other := make())).restore()
    assert_same(other(X), expected)


def test_format_1_still_opens():
    shutil.copytree(Path(__file__).parents[1] / "survival" / "format-1", "saved")
    dense, optimizer = keras.layers.Dense(2), keras.optimizers.SGD(momentum=0.5)
    batches = iter(instep.data.Dataset.range(12).shuffle(4, seed=0).batch(3))
    checkpoint = instep.Checkpoint("saved", layer=dense, optimizer=optimizer, batches=batches, notes={})
    assert (checkpoint.restore(), checkpoint.notes) == (2, {"best": 0.25, "tag": ("a", 1)})
    assert_same(dense.get_weights(), [np.arange(6).reshape(3, 2) - 0.5, [-0.5, -0.5]])
    assert_same([np.asarray(v) for v in optimizer.variables], [1, 0.5, np.full((3, 2), -0.5), [-0.5, -0.5]])
    assert [batch.tolist() for batch in batches] == [[9, 3, 10], [8, 11, 5]]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: {"model": compiled(width=5)},
            r"model/0/kernel was saved as float32\[3, 4\], and .* is float32\[3, 5\]",
        ),
        (lambda: {"model": compiled(seed=1, optimizer="adamax")}, "model.optimizer was Adam, and is Adamax"),
        (lambda: {"model": compiled(seed=1), "more": 0}, "holds model, and no more"),
        (lambda: {"model": 0}, "holds variables as model, where this program has int"),
    ],
)
def test_another_model_is_refused_and_left_as_it_was(other, message):
    model = compiled()
    model.optimizer.build(model.trainable_variables)
    with instep.Checkpoint("saved", model=model) as checkpoint:
        checkpoint.save(1)
    state = other()
    read = getattr(state["model"], "get_weights", list)
    before = read()
    with pytest.raises(instep.InputError, match=f"does not fit this program: .*{message}"):
        instep.Checkpoint("saved", **state).restore()
    assert_equal(read(), before)


def largest(folder):
    return max((path for path in Path(folder, "arrays").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("damage", [flip, Path.unlink, lambda path: os.truncate(path, 10)], ids=["flip", "gone", "cut"])
@pytest.mark.parametrize("find", [largest, lambda folder: Path(folder, "checkpoint.json")], ids=["arrays", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(find, damage):
    saved(1, 2)
    damage(find("saved/step-2"))
    with instep.Checkpoint("saved", keep=1, value=None) as checkpoint:
        with pytest.warns(UserWarning, match=r"step-2 is damaged: .* Going back to step-1"):
            assert (checkpoint.restore(), checkpoint.value[0]) == (1, 1)
        checkpoint.save(2)
    assert listing() == ["damaged-step-2", "step-2"]
    damage(find("saved/step-2"))
    with pytest.raises(instep.InputError, match=r"step-2 is damaged: .* No other is left"):
        restored()


def test_a_newer_format_is_refused_and_not_passed_over():
    saved(1, 2)
    Path("saved/step-2/checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(instep.InputError, match=r"format 2, and this instep reads up to 1. Upgrade"):
        restored()


def test_only_the_oldest_of_our_own_files_are_deleted():
    saved(1)
    theirs = [Path("saved", name) for name in ("notes.txt", "step-1/arrays/notes.txt", "step-0/model.keras", "step-3")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    saved(2, 3, 10, 10, keep=2)
    assert listing() == ["notes.txt", "step-0", "step-1", "step-10", "step-10.1", "step-3", "step-3.1"]
    assert [path.read_text() for path in theirs] == ["mine"] * 4
    assert [path.name for path in Path("saved/step-1").rglob("*")] == ["arrays", "notes.txt"]
    assert (restored(), restored(step=3), instep.Checkpoint("saved").steps) == (10, 3, [3, 10])


def test_arrays_of_another_model_are_refused():
    with instep.Checkpoint("saved", weights={"w": jax.numpy.ones((2, 3))}) as checkpoint:
        checkpoint.save(1)
    with pytest.raises(instep.InputError, match=r"saved with shape \(2, 3\), and has \(5, 7\)"):
        instep.Checkpoint("saved", weights={"w": np.ones((5, 7))}).restore()
    with pytest.raises(instep.InputError, match=r"it has no weights\['b'\]"):
        instep.Checkpoint("saved", weights={"w": None, "b": jax.numpy.ones(3)}).restore()
    with pytest.raises(instep.InputError, match="is one checkpoint"):
        instep.Checkpoint("saved/step-1")


@pytest.mark.parametrize("step", [4, 5])
def test_a_new_run_does_not_save_behind_an_earlier_one(step):
    saved(5)
    with pytest.raises(instep.InputError, match=r"has a checkpoint of step 5 already.* Call restore\(\)"):
        saved(step)
    assert (listing(), restored()) == (["step-5"], 5)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: instep.Checkpoint("saved", keep=0), "keep is 0"),
        (lambda: instep.Checkpoint("hdfs://name/run"), "cannot use hdfs://"),
        (lambda: instep.Checkpoint("saved", save=1), "save cannot name"),
        (lambda: instep.Checkpoint("saved", x=1).save(1.5), "step is 1.5"),
        (lambda: instep.Checkpoint("saved", x={"a": [object()]}).save(1), r"x\['a'\]\[0\] is a object.* never pickles"),
        (lambda: instep.Checkpoint("saved", x=1).restore(step=3), "no checkpoint of step 3"),
        (lambda: instep.Checkpoint("file", x=1).save(1), "it is a file"),
        (lambda: instep.Checkpoint("file", x=1).restore(), "cannot be read as a folder"),
    ],
)
def test_bad_arguments(act, message):
    Path("file").touch()
    with pytest.raises(instep.InputError, match=message):
        act()


OTHER_JOB = """
    import resource, signal, instep, numpy as np
    try:
        instep.Checkpoint("taken", value=0).save(9)
    except instep.InputError as error:
        print(error)
    checkpoint = instep.Checkpoint("saved", value=np.zeros(10**6))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))
    checkpoint.save(2)
"""


def test_a_second_job_is_refused_and_a_last_save_that_finds_no_room_fails_the_program():
    saved(1)
    with instep.Checkpoint("taken", value=0) as first:
        first.save(1)
        done = run([sys.executable, script(OTHER_JOB)], code=2)
    assert done.stdout.startswith(f"Another job (process {os.getpid()} on ")
    assert "Step 2 could not be saved" in done.stderr and "File too large. Free some space" in done.stderr
    assert (listing(), restored()) == (["step-1"], 1)
