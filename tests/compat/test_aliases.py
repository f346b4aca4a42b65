"""Each old spelling does what its current name does."""

import instep
from instep import testing
from instep.data import Dataset
from instep.testing import strategies as named
from instep.training.strategies import tpu

import jax
import keras
import numpy as np
import pytest
from engine.parts import listed, replica_id, spread
from helpers import mirrored


def parts(strategy, value):
    return listed(list(strategy.unwrap(value)))


def test_ways_to_run():
    strategy = mirrored(2)
    ids = strategy.worker_device_index
    results = [
        strategy.call_for_each_tower(lambda x, by: x + by, ids, by=1, run_concurrently=False),
        strategy.call_for_each_replica(lambda x: x + 1, args=(ids,)),
        strategy.extended.call_for_each_replica(lambda x: x + 1, (ids,)),
        strategy.experimental_run_v2(lambda: instep.get_tower_context().tower_id + 1),
        strategy.experimental_run(lambda x: x[0] + 1, strategy.make_dataset_iterator(Dataset.range(2).batch(2))),
        strategy.experimental_distribute_values_from_function(lambda c: c.replica_id_in_sync_group + 1),
    ]
    assert [parts(strategy, result) for result in results] == [[1, 2]] * 6
    assert isinstance(ids, instep.DistributedValues) and strategy.experimental_local_results(ids) == (0, 1)
    assert strategy.num_towers == strategy.run(lambda: instep.get_tower_context().num_towers) == 2
    assert strategy.extended.experimental_require_static_shapes is False
    with pytest.raises(ValueError, match="take turns"):
        strategy.call_for_each_tower(print, run_concurrently=True)


def test_tower_local_variables_and_ways_to_read():
    strategy = mirrored(2)

    def tower():
        with instep.get_tower_context().tower_local_var_scope("sum"):
            variable = instep.Variable(1.0)
        variable.assign_add(2.0 + replica_id())
        return variable

    variable = strategy.call_for_each_tower(tower)
    assert isinstance(variable, instep.TowerLocalVariable) and isinstance(variable, instep.DistributedValues)
    assert (
        listed([strategy.read_var(variable), strategy.extended.read_var(variable), strategy.fetch(variable)]) == [7] * 3
    )
    fetched = strategy.fetch(variable, "CPU:3", fn=lambda value: value * 2)
    assert (fetched, fetched.devices()) == (14, {jax.devices()[3]})
    with strategy.scope(), strategy.tower_local_var_scope("mean"), strategy.colocate_vars_with(variable):
        assert instep.Variable(1.0).aggregation == "mean"
    with pytest.raises(ValueError, match=r"strategy\.reduce"):
        strategy.fetch(spread(strategy, 1, 2))


def test_ways_to_give_input():
    strategy, numbers = mirrored(2), Dataset.range(4)
    iterator = strategy.make_input_fn_iterator(lambda context: numbers)
    assert [parts(strategy, iterator.get_next()) for _ in range(2)] == [[0, 1], [2, 3]]
    iterator.initialize()
    options = instep.InputOptions(experimental_replication_mode=instep.InputReplicationMode.PER_REPLICA)
    firsts = [
        iterator.get_next(),
        strategy.distribute_dataset(lambda: numbers).make_one_shot_iterator().get_next(),
        next(iter(strategy.experimental_distribute_dataset(numbers.batch(2)))),
        next(iter(strategy.experimental_distribute_datasets_from_function(lambda _: numbers, options))),
    ]
    assert [parts(strategy, first) for first in firsts] == [[0, 1], [0, 1], [[0], [1]], [0, 0]]


def test_a_monitor_runs_steps():
    total = instep.Variable(0)
    monitor = instep.Monitor(total.assign_add, iter(Dataset.range(5)))
    monitor.run_steps(3)
    assert total == 3
    monitor.run_steps()
    assert total == 10
    instep.Monitor(instep.function(lambda: total.assign_add(1))).run_steps(2)
    assert total == 12


def test_constructors(monkeypatch):
    for name in ("num_gpus", "num_gpus_per_worker"):
        assert repr(instep.MirroredStrategy(**{name: 0})) == "MirroredStrategy(CPU:0)"
        with pytest.raises(ValueError, match="GPU:0"):
            instep.MirroredStrategy(**{name: 2})
    with pytest.raises(ValueError, match="both"):
        instep.MirroredStrategy(devices=["CPU:0"], num_gpus=0)
    assert instep.experimental.CentralStorageStrategy(num_gpus_per_worker=0).num_replicas_in_sync == 1
    monkeypatch.setattr(tpu, "tpu_cores", jax.devices)
    assert instep.experimental.TPUStrategy(experimental_device_assignment=[1, 2]).num_replicas_in_sync == 2
    assert instep.DistributeConfig(eval_distribute="e") == (None, "e", None)
    assert instep.experimental.ValueContext is instep.ValueContext
    assert instep.experimental_set_strategy is instep.set_strategy


@testing.generate(testing.combine(strategy=named.multi_worker_2x2))
def test_the_collective_strategy(strategy):
    old = instep.experimental.MultiWorkerMirroredStrategy(instep.experimental.CollectiveCommunication.RING)
    assert (type(old), old.num_replicas_in_sync) == (instep.CollectiveAllReduceStrategy, strategy.num_replicas_in_sync)
    one_each = instep.CollectiveAllReduceStrategy(num_gpus_per_worker=0)
    hints = instep.experimental.CollectiveHints(bytes_per_pack=4, timeout_seconds=60)
    step = instep.function(
        lambda: one_each.run(lambda: instep.get_replica_context().all_reduce("sum", (1.0, 2.0), hints))
    )
    assert parts(one_each, step()) == [(2, 4)]
    assert step.export("cpu").mlir_module().count("stablehlo.collective_permute") == 2


def test_compile_takes_a_strategy():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", distribute=mirrored(3))
    model.train_on_batch(np.ones((3, 1)), np.ones((3, 1)))
    assert len(model.weights[0].value.devices()) == 3


def test_run_options_are_honoured_or_refused():
    strategy = instep.MirroredStrategy(["CPU:0", "CPU:1"])
    assert strategy.run(lambda x: x, (3,), options=instep.RunOptions()) == 3
    with pytest.raises(ValueError, match="padded_batch"):
        instep.RunOptions(experimental_bucketizing_dynamic_shape=True)
    with pytest.raises(ValueError, match="RunOptions"):
        strategy.run(print, options={})
