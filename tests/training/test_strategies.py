"""Making strategies, naming devices, and which models a scope takes."""

import json
import sys
import threading

import instep

import jax
import keras
import numpy as np
import pytest
from engine.parts import before_each_program
from helpers import assert_same, mirrored, run, script
from scenarios.parts import Stage, table


def devices_after_a_step(model):
    model.train_on_batch(*table(6))
    return sorted(device.id for device in model.weights[0].value.devices())


@pytest.mark.parametrize(
    "name",
    ["CPU:1", "/cpu:1", "/device:CPU:1", "/job:localhost/replica:0/task:0/device:CPU:1", "/job:worker/task:0/cpu:1"],
)
def test_devices_are_named_as_in_tensorflow(name):
    assert repr(instep.OneDeviceStrategy(name)) == "OneDeviceStrategy(CPU:1)"


def test_a_worker_names_its_own_devices_by_its_task(monkeypatch):
    config = {"cluster": {"worker": ["localhost:1", "localhost:2"]}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    assert instep.OneDeviceStrategy("/job:worker/replica:0/task:1/cpu:0").num_replicas_in_sync == 1
    with pytest.raises(ValueError, match="each would train a separate model"):
        instep.MirroredStrategy()


def test_a_model_lives_on_its_strategys_devices():
    assert devices_after_a_step(Stage(instep.OneDeviceStrategy("CPU:2"), None).compiled()) == [2]
    assert devices_after_a_step(Stage(instep.MirroredStrategy(["CPU:3", jax.devices()[1]]), None).compiled()) == [1, 3]
    assert devices_after_a_step(Stage(instep.get_strategy(), None).compiled()) == [0]
    assert devices_after_a_step(Stage(None, None).compiled()) == [0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: instep.OneDeviceStrategy("GPU:0"), r"does not exist; this process has CPU:0.*jax\[cuda12"),
        (lambda: instep.MirroredStrategy(["CPU:7"]), r"set_logical_cpus\(8\)"),
        (lambda: instep.MirroredStrategy(["CPU:0", "/device:CPU:0"]), "CPU:0 is repeated"),
        (lambda: instep.MirroredStrategy([]), "at least one device"),
        (lambda: instep.MirroredStrategy("CPU:0"), "Give a list"),
        (lambda: instep.OneDeviceStrategy("processor"), "is not a device"),
        (lambda: instep.OneDeviceStrategy("/job:worker/task:3/cpu:0"), "is not in this process"),
        (lambda: instep.MirroredStrategy(batch_statistics="local"), '"global".*"replica"'),
        (lambda: instep.MirroredStrategy(cross_device_ops="nccl"), "NcclAllReduce"),
        (lambda: instep.CommunicationOptions(timeout_seconds=-1), "number of seconds"),
        (lambda: instep.create_strategy("mirror"), "Use one of.*mirrored"),
        (lambda: instep.create_strategy("off", devices=["CPU:0"]), "has no option devices"),
        (lambda: instep.set_logical_cpus(0), "1 or more"),
        (lambda: instep.distribute(mirrored(2), None), "takes a keras.Model"),
    ],
)
def test_a_bad_setting_names_its_repair(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(
    ("name", "kind", "replicas"),
    [
        ("auto", instep.MirroredStrategy, 4),
        ("Mirrored", instep.MirroredStrategy, 4),
        ("one_device", instep.OneDeviceStrategy, 1),
        ("multi-worker-mirrored", instep.MultiWorkerMirroredStrategy, 4),
        ("off", type(instep.get_strategy()), 1),
    ],
)
def test_create_strategy(name, kind, replicas):
    strategy = instep.create_strategy(name)
    assert (type(strategy), strategy.num_replicas_in_sync, strategy.is_chief) == (kind, replicas, True)


def test_a_scope_belongs_to_its_thread_and_nests_only_in_itself():
    strategy, elsewhere = mirrored(2), []
    with instep.get_strategy().scope(), strategy.scope(), strategy.scope():
        assert (instep.get_strategy(), instep.has_strategy()) == (strategy, True)
        thread = threading.Thread(target=lambda: elsewhere.append(instep.has_strategy()))
        thread.start()
        thread.join()
        with pytest.raises(RuntimeError, match="cannot be used inside the scope"), mirrored(3).scope():
            pass
    assert (elsewhere, instep.has_strategy()) == ([False], False)


def test_distribute_moves_a_trained_model_with_its_optimizer():
    results = []
    for strategies in ([mirrored(3), mirrored(2), instep.OneDeviceStrategy("CPU:3")], [None] * 3):
        keras.utils.set_random_seed(0)
        model = Stage(None, None).compiled(optimizer="adam")
        model.train_on_batch(*table(6))
        for strategy in strategies:
            assert strategy is None or instep.distribute(model, strategy) is model
            assert len(devices_after_a_step(model)) == (strategy.num_replicas_in_sync if strategy else 1)
        results.append(model.get_weights())
    assert_same(*results)


def test_a_model_from_outside_becomes_the_strategys_when_it_is_fitted_in_the_scope():
    model, stock = Stage(None, None).compiled(), Stage(None, None).compiled()
    stock.set_weights(model.get_weights())
    with mirrored(2).scope():
        model.fit(*table(5), verbose=0, shuffle=False)
    stock.fit(*table(5), verbose=0, shuffle=False)
    assert_same(model.get_weights(), stock.get_weights())
    assert len(devices_after_a_step(model)) == 2


def test_workers_do_not_train_separate_models_unasked():
    def mistakes():
        instep.create_strategy()
        model = Stage(None, None).compiled()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ValueError, match="separate copy"):
            patch.setattr(
                "instep.training.strategies.base._has_a_model", False
            )  # These workers have served other tests.
            model.fit(*table(4), verbose=0)
        with pytest.raises(ValueError, match="does not span workers"):
            instep.MirroredStrategy()
        instep.distribute(model, instep.OneDeviceStrategy("CPU:0")).fit(*table(4), verbose=0)
        return int(model.optimizer.iterations)

    assert instep.testing.run_workers(mistakes, 2) == [1, 1]


def test_a_subclass_keeps_its_class_and_its_own_fit():
    class Doubling(keras.Sequential):
        def fit(self, x, y):
            return super().fit(2 * x, y, verbose=0)

    with mirrored(2).scope():
        model = Doubling([keras.layers.Dense(1, kernel_initializer="ones", use_bias=False)])
    model.compile("sgd", "mse")
    assert model.fit(np.ones((4, 1)), np.zeros((4, 1))).history["loss"] == [4.0]
    assert (type(model), len(model.weights[0].value.devices())) == (Doubling, 2)


def test_a_shared_layer_serves_models_of_different_strategies():
    shared = keras.layers.Dense(2)
    models = [Stage(where, None).compiled(keras.Input((3,)), shared) for where in (mirrored(2), mirrored(3), None)]
    for model in models * 2:
        model.train_on_batch(*table(6))
    x = table(6)[0]
    assert_same(
        [model.predict(x, verbose=0) for model in models], [x @ shared.kernel.numpy() + shared.bias.numpy()] * 3
    )


def test_logical_cpus_cannot_change_once_in_use():
    jax.devices()
    instep.set_logical_cpus(4)
    with pytest.raises(RuntimeError, match="straight after the imports"):
        instep.set_logical_cpus(2)


def test_importing_instep_selects_jax(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    assert run([sys.executable, script("import instep, keras; print(keras.backend.backend())")]).stdout == "jax\n"


def test_keras_on_another_backend_is_explained(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    error = run([sys.executable, script("import keras, instep")], code=1).stderr
    assert "on its numpy backend" in error
    assert "Put `import instep` above `import keras`" in error


def test_a_read_while_a_step_runs_does_not_outlast_it(monkeypatch):
    """Another thread may read a variable at any moment."""
    results = []
    for strategy in (None, mirrored(2)):
        keras.utils.set_random_seed(0)
        model = Stage(strategy, None).compiled()
        before_each_program(monkeypatch, lambda *_, model=model: model.optimizer.iterations.value)
        model.fit(*table(12), batch_size=4, shuffle=False, verbose=0)
        results.append([model.get_weights(), model.optimizer.iterations.value])
    assert_same(*results)
