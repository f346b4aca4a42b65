"""What a GPU adds to the other tests. `make test-gpu` runs these, and every other test with "gpu" in its name."""

import json
from pathlib import Path

import instep
from instep.callbacks import Profile
from instep.cluster.resources import usable_gpus

import jax
import keras
import numpy as np
import pytest
from engine.test_loops import loop, regularised, twins
from helpers import INSTEP, assert_same, launch, mirrored, run, script
from keras import layers
from scenarios.parts import in_batches, labels, normal, table
from training.parts import Crash, CrashAt, X, Y, backup, compiled, outcome

pytestmark = pytest.mark.skipif(not usable_gpus(), reason="JAX has no GPU")

STRATEGIES = {
    "default": instep.get_strategy,
    "auto": instep.create_strategy,
    "sharded": lambda: instep.MirroredStrategy(shard="parameters"),
    "mesh": lambda: instep.MeshStrategy(instep.dtensor.create_mesh({"batch": -1}, device_type="GPU")),
    "central": lambda: instep.CentralStorageStrategy(["GPU:0"], "CPU:0"),
    "cpus": lambda: mirrored(2),
}
each_strategy = pytest.mark.parametrize("name", STRATEGIES)


def platforms_of(model):
    return {device.platform for weight in model.weights for device in weight.value.devices()}


@each_strategy
@pytest.mark.parametrize("mode", instep.testing.modes, ids=repr)
def test_a_custom_loop(name, mode):
    strategy = STRATEGIES[name]()
    model, optimizer, stock, stock_optimizer = twins(strategy, regularised)

    def loss_of(x, y):
        per_row = keras.losses.mean_squared_error(y, model(x, training=True))
        return instep.compute_average_loss(per_row) + instep.scale_regularization_loss(model.losses)

    batches = in_batches(8, *table(19))
    loop(strategy, mode, model, optimizer, loss_of, batches)
    stock.compile(stock_optimizer, "mse")
    for batch in batches:
        stock.train_on_batch(*batch)
    assert_same(model.get_weights(), stock.get_weights())
    assert platforms_of(model) == {"cpu" if name in ("central", "cpus") else "gpu"}


@pytest.mark.parametrize("name", ["auto", "sharded", "central", "cpus"])
@pytest.mark.parametrize(
    ("policy", "tolerance"), [("float32", 2e-4), ("mixed_bfloat16", 2e-2), ("mixed_float16", 2e-2)]
)
def test_fit_of_convolutions(name, policy, tolerance):
    def make():
        stages = [layers.Conv2D(8, 3, dtype=policy), layers.BatchNormalization(dtype=policy), layers.MaxPooling2D()]
        model = keras.Sequential([keras.Input((10, 10, 3)), *stages, layers.Flatten(), layers.Dense(4, "softmax")])
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy")
        return (model,)

    models, x, y = twins(STRATEGIES[name](), make), normal(21, 10, 10, 3), labels(4, 21)
    for model in models:
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    assert_same(*([m.get_weights(), m.predict(x, verbose=0)] for m in models), rtol=tolerance, atol=tolerance / 2)


@pytest.mark.parametrize("name", ["auto", "central", "cpus"])
def test_a_backup_from_the_gpu_resumes_anywhere(name):
    options = {"batch_size": 6, "epochs": 3, "verbose": 0}
    unbroken = compiled()
    unbroken.fit(X, Y, **options)
    with pytest.raises(Crash):
        compiled(instep.create_strategy()).fit(X, Y, callbacks=[backup(3), CrashAt(7)], **options)
    model = compiled(STRATEGIES[name]())
    model.fit(X, Y, callbacks=[backup(3)], **options)
    assert_same(outcome(model), outcome(unbroken))


def test_a_resume_on_the_gpu_is_bit_equal_with_scatters_and_convolutions():
    def trained(*callbacks):
        keras.utils.set_random_seed(0)
        with instep.create_strategy().scope():
            stages = [layers.Embedding(5, 8), layers.Conv2D(8, 3), layers.MaxPooling2D(3, 2), layers.Flatten()]
            model = keras.Sequential([keras.Input((12, 12), dtype="int32"), *stages, layers.Dense(1)])
            model.compile("adam", "mse")
        model.fit(labels(5, 256, 12, 12), normal(256, 1), batch_size=64, epochs=3, verbose=0, callbacks=list(callbacks))
        return model.get_weights()

    unbroken = trained()
    with pytest.raises(Crash):
        trained(backup(3), CrashAt(7))
    np.testing.assert_equal(trained(backup(3)), unbroken)


def test_a_profile_finds_the_gpus_work():
    with instep.create_strategy().scope():
        model = keras.Sequential([keras.Input((4096,)), layers.Dense(4096), layers.Dense(4096)])
        model.compile("sgd", "mse")
    x, profile = np.zeros((2048, 4096), "float32"), Profile("profile")
    model.fit(x, x, batch_size=256, epochs=4, verbose=0, callbacks=[profile])
    assert 0 < profile.times["compute"] <= profile.times["step"]


def test_the_launcher_gives_each_worker_a_gpu():
    program = script("import instep, jax; instep.create_strategy(); print(jax.local_devices()[0].platform)")
    assert launch(len(usable_gpus()), program).stdout.count("gpu") == len(usable_gpus())
    assert "a GPU of their own" in launch(len(usable_gpus()) + 1, program, code=2).stderr


def test_a_recipe_trains_and_predicts():
    done = run([*INSTEP, "train", "digits", "--num-gpus", "1", "--model-dir", "out"])
    assert json.loads(Path("out/result.json").read_text())["accuracy"] >= 0.97, done.stderr


def test_the_doctor_names_the_card():
    assert jax.devices()[0].device_kind in run([*INSTEP, "doctor"]).stdout
