"""Custom loops, and the rules for results and errors."""

import concurrent.futures
import gc
import os
import threading
import time
from pathlib import Path

import instep
from instep.coordinator import ClusterCoordinator

import jax
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import table
from training.parts import eventually

from .parts import await_workers, cluster_of

SCALE = None


def scaled(value):
    return SCALE * value


def small_model():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(2)])


@pytest.mark.parametrize("mode", ["compiled", "eager", "two in a trace", "steps"])
@pytest.mark.every_count(cases="eager")
def test_a_custom_loop_gives_the_numbers_of_stock_keras(in_order, coordinator, mode):
    x, y = table(32)
    with in_order.scope():
        model, optimizer, error = small_model(), keras.optimizers.Adam(0.05), keras.metrics.MeanAbsoluteError()

    def replica_step(x, y):
        def find_loss():
            error.update_state(y, guess := model(x, training=True))
            return instep.compute_average_loss(keras.losses.mean_squared_error(y, guess))

        loss, grads = instep.value_and_grad(find_loss, model.trainable_variables)()
        optimizer.apply(grads, model.trainable_variables)
        return loss

    def step(batch):
        return in_order.reduce("sum", in_order.run(replica_step, args=batch), axis=None)

    def batches(context):
        return instep.data.Dataset.from_tensor_slices((x, y)).batch(8)

    function, each = {
        "compiled": (instep.function(lambda iterator: step(next(iterator))), 1),
        "eager": (lambda iterator: step(next(iterator)), 1),
        "two in a trace": (instep.function(lambda iterator: [step(next(iterator)) for _ in range(2)][-1]), 2),
        "steps": (instep.function(step, steps=2), 2),
    }[mode]
    iterator = iter(coordinator.create_per_worker_dataset(lambda: in_order.distribute_datasets_from_function(batches)))
    losses = [coordinator.schedule(function, args=(iterator,)) for _ in range(4 // each)]
    coordinator.join()
    stock = small_model()
    stock.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    logs = [stock.train_on_batch(x[n : n + 8], y[n : n + 8], return_dict=True) for n in range(0, 32, 8)]
    history = {name: [own[name] for own in logs] for name in logs[0]}
    assert_same(coordinator.fetch(losses), history["loss"][each - 1 :: each])
    assert_same([model.get_weights(), error.result()], [stock.get_weights(), np.mean(history["mae"])])


@pytest.mark.parametrize("compile_", [instep.function, lambda fn: fn], ids=["compiled", "eager"])
@pytest.mark.every_count(cases="eager")
def test_no_increment_is_lost_between_workers(strategy, coordinator, compile_):
    await_workers(strategy)
    with strategy.scope():
        count, rows, total = instep.Variable(0), instep.Variable(np.zeros(7, "float32")), keras.metrics.Sum()

    @compile_
    def add(amount):
        count.assign_add(1)
        strategy.run(lambda: (rows.assign_sub(amount * np.arange(7)), total.update_state(amount)))

    def call(amount):
        add(amount)
        time.sleep(0.01)
        return os.getpid()

    workers = [coordinator.schedule(call, kwargs={"amount": np.float32(n)}) for n in range(200)]
    coordinator.join()
    assert len(set(coordinator.fetch(workers))) == 2
    assert_same([count.numpy(), rows.numpy(), total.result()], [200, -19_900 * np.arange(7), 19_900], rtol=0)


def test_a_checkpoint_holds_all_calls_that_were_scheduled_before_it(coordinator):
    first, second = instep.Variable(0), instep.Variable(0)

    def step():
        time.sleep(0.05)
        first.assign_add(1), second.assign_add(2)

    for _ in range(10):
        coordinator.schedule(step)
    with instep.Checkpoint("saved", counts=[first, second]) as checkpoint:
        checkpoint.save(10)
        coordinator.join()
        checkpoint.restore()
    assert (first.numpy(), second.numpy()) == (10, 20)


@pytest.mark.parametrize("bound", [0, 1])
def test_staleness_keeps_within_its_bound(strategy, coordinator, bound):
    await_workers(strategy)
    strategy._pool.scheduler.max_staleness = bound
    count, worst = instep.Variable(0), instep.Variable(0)

    @instep.function
    def commit(pulled):
        worst.assign(keras.ops.maximum(worst, count - pulled))  # The server computes this, from its own count.
        count.assign_add(1)

    def step(seconds):
        pulled = count.value
        time.sleep(seconds)
        commit(pulled)

    for number in range(20):
        coordinator.schedule(step, (0.3 if number % 10 == 4 else 0,))
    coordinator.join()
    assert (count.numpy(), worst.numpy()) == (20, bound)


def test_results(strategy, coordinator):
    assert ClusterCoordinator(strategy) is coordinator and coordinator.strategy is strategy
    gate, variable = Path("gate").resolve(), instep.Variable([1.0, 2.0])
    value = coordinator.schedule(lambda: (eventually(gate.exists), {"a": variable * 2, "b": "text"})[1])
    assert not coordinator.done()
    gate.touch()
    fetched = coordinator.fetch([value, 3])
    assert_same(fetched, [{"a": [2, 4], "b": "text"}, 3])
    assert isinstance(fetched[0]["a"], np.ndarray) and isinstance(value.get()["a"], jax.Array)
    variable.assign([5.0, 6.0])
    instep.function(lambda: strategy.run(lambda: variable.assign_add(1.0)))()
    assert_same(coordinator.schedule(lambda: variable).fetch(), [6, 7])
    assert coordinator.done()


def test_a_change_to_a_model_reaches_the_workers(coordinator):
    model = small_model()
    for rate in (0.25, 0.5):
        model.compile(keras.optimizers.SGD(rate))
        assert coordinator.schedule(lambda: model.optimizer.learning_rate).fetch() == rate
    for trainable in (False, True):
        model.layers[0].trainable = trainable
        assert coordinator.schedule(lambda: len(model.trainable_variables)).fetch() == 2 + 2 * trainable


def test_a_function_of_a_module_sees_the_coordinators_variables(coordinator, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", instep.Variable(3.0))
    assert coordinator.schedule(scaled, (2,)).fetch() == 6


@pytest.mark.parametrize("asks", ["join", "done", "schedule"])
def test_an_error_is_raised_once_when_nothing_runs(coordinator, asks):
    count, gate = instep.Variable(0), Path("gate").resolve()

    def fail():
        eventually(gate.exists)
        count.assign_add(100)
        raise KeyError("planted")

    failed = coordinator.schedule(fail)
    others = [
        coordinator.schedule(lambda: (eventually(gate.exists), time.sleep(0.1), count.assign_add(1))) for _ in range(30)
    ]
    gate.touch()
    with pytest.raises(KeyError, match=r"(?s)planted.*On the worker.*in fail"):
        failed.fetch()
    with pytest.raises(KeyError, match="planted"):
        getattr(coordinator, asks)(*[int] * (asks == "schedule"))
    assert coordinator.done()
    with pytest.raises(concurrent.futures.CancelledError):
        others[-1].fetch()
    assert count.numpy() == sum(other._future.exception() is None for other in others) < 30
    assert coordinator.schedule(lambda: count + 0).fetch() == count.numpy()


def test_each_worker_shuffles_a_dataset_in_its_own_way(strategy, coordinator):
    await_workers(strategy)
    iterator = iter(coordinator.create_per_worker_dataset(instep.data.Dataset.range(20).shuffle(20).repeat().batch(20)))
    here = Path.cwd()

    def take(own):
        (here / str(os.getpid())).touch()
        eventually(lambda: len(list(here.iterdir())) == 2)
        return next(own).tolist()

    first, second = coordinator.fetch([coordinator.schedule(take, (iterator,)) for _ in range(2)])
    assert first != second and sorted(first) == sorted(second) == list(range(20))


def test_a_dataset_that_ends(strategy, coordinator):
    iterator = iter(coordinator.create_per_worker_dataset(lambda: [1]))
    with pytest.raises(RuntimeError, match="Give it to schedule"):
        next(iterator)
    with pytest.raises(instep.OutOfRangeError, match="repeat"):
        for _ in range(3):
            coordinator.schedule(next, (iterator,))
        coordinator.join()


def test_what_cannot_be_scheduled(strategy, coordinator):
    lock, value = threading.Lock(), coordinator.schedule(int)
    for arguments, words in [
        ((lambda: lock,), "cannot be sent to the workers.*lock"),
        ((print, (value,)), "RemoteValue cannot go to a scheduled function"),
        ((print, (), {"sep": [value]}), "RemoteValue"),
        ((lambda: coordinator,), "cannot use the coordinator"),
        ((3,), "Give the function itself"),
        ((print, 3), "Give a tuple"),
    ]:
        with pytest.raises(instep.InputError, match=words):
            coordinator.schedule(*arguments)
    with pytest.raises(instep.InputError, match="dataset function cannot be sent"):
        coordinator.create_per_worker_dataset(lambda: lock)
    layer = keras.layers.Dense(2)
    for function, words in [(threading.Lock, "cannot be sent back"), (lambda: layer(np.ones((1, 1))), "Build it")]:
        coordinator.schedule(function)
        with pytest.raises(instep.InputError, match=words):
            coordinator.join()


def test_a_coordinator_needs_its_strategy():
    with pytest.raises(ValueError, match="needs a ParameterServerStrategy"):
        ClusterCoordinator(mirrored(2))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cluster_resolver": cluster_of(2, 0)}, 'at least one "worker" and one "ps"'),
        ({"cluster_resolver": "localhost:2222"}, "ClusterResolver"),
        ({"variable_partitioner": 2}, "MinSizePartitioner"),
        ({"max_staleness": -1}, "0 or more"),
        ({"stall_timeout": 0}, "1 second or more"),
    ],
)
def test_bad_options_are_refused_before_ray_starts(options, words):
    with pytest.raises(instep.InputError, match=words):
        instep.ParameterServerStrategy(**options)


def test_only_the_chief_runs_the_script(monkeypatch):
    config = '{"cluster": {"chief": ["a:1"], "worker": ["b:1"], "ps": ["c:1"]}, "task": {"type": "ps", "index": 0}}'
    monkeypatch.setenv("TF_CONFIG", config)
    with pytest.raises(instep.InputError, match="Start the script only once"):
        instep.create_strategy()


def test_a_step_whose_variable_has_been_replaced_uses_the_new_one(coordinator):
    box, other = [instep.Variable(0)], instep.Variable(0)
    add = instep.function(lambda: (box[0].assign_add(1), other.assign_add(1)))
    for _ in range(2):
        box[0] = instep.Variable(10)
        gc.collect()
        coordinator.schedule(add)
        coordinator.join()
    assert (box[0].numpy(), other.numpy()) == (11, 2)


def test_a_compiled_function_uses_up_only_the_elements_that_it_takes(in_order, coordinator):
    iterator = iter(coordinator.create_per_worker_dataset(lambda: np.arange(6)))
    take = instep.function(lambda own, count: [next(own) for _ in range(count)])
    taken = [coordinator.schedule(take, (iterator, count)) for count in (3, 1, 0, 2, 1)]
    assert coordinator.fetch(taken[:4]) == [[0, 1, 2], [3], [], [4, 5]]
    with pytest.raises(instep.OutOfRangeError):
        coordinator.fetch(taken)


@pytest.mark.parametrize(
    "body", [lambda own: keras.ops.fori_loop(0, 4, lambda _, total: total + next(own), 0), lambda own: sum(own)]
)
def test_a_compiled_loop_over_an_iterator_is_refused(coordinator, body):
    iterator = iter(coordinator.create_per_worker_dataset(lambda: instep.data.Dataset.range(3).repeat()))
    with pytest.raises(RuntimeError, match="steps=n"):
        coordinator.schedule(instep.function(body), (iterator,)).fetch()


def test_a_maximum_that_is_not_compiled_is_never_added_up(strategy, coordinator):
    class Largest(keras.metrics.Sum):
        def update_state(self, value):
            self.total.assign(keras.ops.maximum(self.total, value))
            time.sleep(0.2)

    await_workers(strategy)
    largest = Largest()
    coordinator.fetch([coordinator.schedule(largest.update_state, (5.0,)) for _ in range(4)])
    assert largest.result() == 5


@pytest.mark.every_count
def test_a_shutdown_keeps_the_values(started):
    strategy, count = instep.ParameterServerStrategy(cluster_of(1, 1)), instep.Variable(0)
    values = [ClusterCoordinator(strategy).schedule(count.assign_add, (1,)) for _ in range(500)]
    values[3].fetch()
    strategy.shutdown()
    assert 4 <= count.numpy() == sum(value._future.exception() is None for value in values)
    assert strategy.tasks() == []


def test_a_step_pulls_a_weight_where_momentum_will_have_moved_it(strategy, coordinator):
    await_workers(strategy)
    weight, optimizer, gate = instep.Variable([0.0]), keras.optimizers.SGD(1.0, momentum=0.5), Path("gate").resolve()
    step = instep.function(lambda: [weight.value[0], optimizer.apply([np.float32([-1])], [weight])][0])
    alone = [coordinator.schedule(step).fetch() for _ in range(2)]
    coordinator.schedule(lambda: eventually(gate.exists))
    beside_another = [coordinator.schedule(step).fetch() for _ in range(2)]
    gate.touch()
    coordinator.join()
    # The weight is 0, 1, 2.5 and 4.25. A server keeps the latest change once it has been asked for a lead.
    assert (alone, beside_another) == ([0, 1], [2.5, 4.25 + 0.5 * 1.75])
    assert coordinator.schedule(lambda: weight).fetch() == weight.numpy() == 6.125
