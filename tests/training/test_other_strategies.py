"""Central storage, the TPU strategy's logic on logical CPUs, and lowering for accelerators that are absent."""

import re

import instep
from instep import testing
from instep.engine import executables
from instep.testing import strategies as named
from instep.training.strategies import tpu

import jax
import keras
import numpy as np
import pytest
from engine.parts import before_each_program, on, replica_id
from engine.test_function import batches, trainer
from helpers import assert_same, mirrored
from scenarios.parts import Stage, exercised, normal, table


@testing.generate(testing.combine(strategy=named.all_strategies))
def test_a_named_strategy_is_of_its_class(strategy):
    kinds = {
        "DefaultStrategy": [(1, 1)],
        "OneDeviceStrategy": [(1, 1)],
        "MirroredStrategy": [(1, 1), (1, 2), (1, 3), (1, 4)],
        "MultiWorkerMirroredStrategy": [(2, 2), (2, 4), (4, 4)],
        "CentralStorageStrategy": [(1, 1), (1, 2)],
        "TPUStrategy": [(1, 1), (1, jax.device_count())],
    }
    assert (strategy.num_workers, strategy.num_replicas_in_sync) in kinds[type(strategy).__name__]


@on(named.central_storage)
def test_central_variables_live_and_are_updated_on_the_parameter_device(strategy, mode):
    home, updated_on = {jax.devices()[2]}, []

    class Spy(keras.optimizers.SGD):
        def update_step(self, gradient, variable, learning_rate):
            def note(value):
                updated_on.append(value.devices())
                return value

            # The update needs the callback's result, and the callback needs the optimizer's state.
            rate = jax.pure_callback(note, jax.ShapeDtypeStruct((), "float32"), learning_rate.value)
            super().update_step(gradient, variable, rate)

    with strategy.scope():
        w, optimizer = instep.Variable(np.ones(7, "float32")), Spy(0.5, momentum=0.5)

    def replica():
        optimizer.apply(instep.value_and_grad(lambda: (w * w).sum() * replica_id(), [w])()[1], [w])
        return w * 1

    step = mode(lambda: strategy.run(replica))
    step()
    assert_same(strategy.local_results(step()), [np.full(7, -0.5)] * 2)
    assert [v.value.devices() for v in (w, *w.values, *optimizer.variables)] == [home] * 5
    assert len(updated_on) == 2  # once a step, and not once on each replica
    assert strategy.extended.parameter_devices == ("/job:localhost/replica:0/task:0/device:CPU:2",)
    with pytest.raises(ValueError, match="aggregation"):
        mode(lambda: strategy.run(lambda: w.assign([1.0] * 7)))()


def test_the_optimizers_state_never_goes_to_the_replicas(monkeypatch):
    strategy, sent, move = instep.CentralStorageStrategy(["CPU:1", "CPU:2"]), [], executables.Staged._move

    def spy(self, slot, value, to_home):
        sent.extend([] if to_home else [slot.shape])
        return move(self, slot, value, to_home)

    monkeypatch.setattr(executables.Staged, "_move", spy)
    model, step, _ = trainer(strategy)
    instep.function(step)(next(iter(batches(strategy, 4, 4))))
    assert sent.count(model.weights[0].shape) == 1  # the kernel, and not its momentum


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}])
@pytest.mark.every_count(cases="options1")
def test_fit_under_central_storage(options):
    results = []
    for strategy in (instep.CentralStorageStrategy(["CPU:1", "CPU:2", "CPU:3"]), None):
        keras.utils.set_random_seed(0)
        stack = (
            keras.Input((3,)),
            keras.layers.Dense(4),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(2),
        )
        model = Stage(strategy, None).compiled(*stack, metrics=["mae"], **options)
        results.append(exercised(model, *table(10), 6, shuffle=False, validation_data=table(4)))
        if strategy:
            assert {d for v in (*model.variables, *model.optimizer.variables) for d in v.value.devices()} == {
                jax.devices()[0]
            }
    assert_same(*results)


def test_an_absent_tpu_is_an_error():
    for make in (instep.TPUStrategy, lambda: instep.create_strategy("tpu"), lambda: instep.TPUStrategy(None, [0])):
        with pytest.raises(ValueError, match="There is no TPU"):
            make()


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(tpu, "tpu_cores", jax.devices)


def test_a_device_assignment_chooses_the_cores_and_their_order(four_cores):
    cases = [(None, [0, 1, 2, 3]), (instep.DeviceAssignment.build(num_replicas=1), [0]), ([3, 1], [3, 1])]
    for assignment, expected in cases:
        strategy = instep.TPUStrategy(device_assignment=assignment)
        ids = strategy.local_results(
            instep.function(lambda s=strategy: s.run(lambda: replica_id() + jax.numpy.zeros(())))()
        )
        assert [part.devices() for part in ids] == [{jax.devices()[core]} for core in expected]
    for assignment, text in (([0, 0], "repeated"), ([4], "has 4"), ([], "at least one")):
        with pytest.raises(ValueError, match=text):
            instep.TPUStrategy(device_assignment=assignment)


@pytest.mark.parametrize("steps", [1, 3])
def test_steps_per_run_sets_the_steps_of_a_call(four_cores, steps):
    strategy = instep.TPUStrategy(steps_per_run=steps)
    (model, step, _), (reference, single, _) = trainer(strategy), trainer(instep.get_strategy())
    instep.function(step)(iter(batches(strategy, 32, 8)))
    for batch in batches(instep.get_strategy(), 32, 8):
        steps, _ = steps - 1, steps > 0 and single(batch)
    assert_same(model.get_weights(), reference.get_weights())


@pytest.mark.parametrize("rows", [8, 7])
@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_training_steps_lower_for_accelerators(four_cores, monkeypatch, platform, rows):
    strategy = instep.TPUStrategy() if platform == "tpu" else mirrored(4)
    strategy._group.mesh.platform = platform  # so that the steps take the path that they would there
    _, step, _ = trainer(strategy, keras.layers.BatchNormalization(), keras.layers.Dropout(0.1))
    exports = [instep.function(step).export(platform, next(iter(batches(strategy, rows, rows))))]
    before_each_program(
        monkeypatch, lambda step, own: exports.append(jax.export.export(step, platforms=[platform])(*own))
    )
    model = Stage(strategy, None).compiled(keras.Input((4, 4, 1)), keras.layers.Conv2D(2, 3), keras.layers.Flatten())
    model.train_on_batch(normal(rows, 4, 4, 1), normal(rows, 8))
    assert [(e.platforms, e.nr_devices, len(re.findall("stablehlo.all_reduce", e.mlir_module()))) for e in exports] == [
        ((platform,), 4, 3),  # The statistics take one on the way forward, and one on the way back.
        ((platform,), 4, 1),
    ]


@testing.generate(testing.combine(strategy=named.multi_worker_2x2))
def test_a_slice_of_several_hosts(strategy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tpu, "tpu_cores", jax.devices)
        slice_ = instep.TPUStrategy(device_assignment=[1, 2])
        assert instep.function(lambda: slice_.reduce("sum", slice_.run(lambda: replica_id() + 1), None))() == 3
        with pytest.raises(ValueError, match="each of the 2 hosts"):
            instep.TPUStrategy(device_assignment=[0, 1])
    _, step, _ = trainer(strategy)
    assert instep.function(step).export("cuda", next(iter(batches(strategy, 4, 4)))).nr_devices == 4


@testing.generate(testing.combine(strategy=named.one_device_gpu))
def test_a_cpu_and_a_gpu_mix_only_eagerly(strategy):
    mixed = instep.MirroredStrategy(["CPU:0", "GPU:0"])
    (model, step, _), (reference, single, _) = trainer(mixed), trainer(strategy)
    step(next(iter(batches(mixed, 4, 4))))
    single(next(iter(batches(strategy, 4, 4))))
    assert_same(model.get_weights(), reference.get_weights(), rtol=1e-2, atol=1e-3)  # A GPU multiplies in TF32.
    with pytest.raises(ValueError, match="one kind"):
        instep.function(step)(next(iter(batches(mixed, 4, 4))))
