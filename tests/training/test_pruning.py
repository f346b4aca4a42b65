"""`instep.callbacks.Pruning`."""

import sys

import instep
from instep import testing
from instep.callbacks import BackupAndRestore, Pruning
from instep.testing import strategies

import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored, run, script

X, Y = np.random.default_rng(0).normal(size=(2, 24, 8)).astype("float32")
KERNEL = np.random.default_rng(1).normal(size=(8, 8)).astype("float32")
SCHEDULE = {"initial_sparsity": 0.25, "final_sparsity": 0.75, "begin_step": 1, "end_step": 6, "frequency": 2}


def linear(dtype="float32", **options):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, use_bias=False, dtype=dtype)])
    model.set_weights([KERNEL])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.5), "mse", **options)
    return model


def fit(model, *callbacks):
    model.fit(X, Y, batch_size=8, epochs=3, shuffle=False, verbose=0, callbacks=[Pruning(**SCHEDULE), *callbacks])
    return model.get_weights()[0]


def by_arithmetic():
    kernel, velocity, kept = KERNEL.astype(float), 0, np.ones((8, 8), bool)
    for step in range(1, 10):
        x, y = (array[(step - 1) % 3 * 8 :][:8] for array in (X, Y))
        velocity = 0.5 * velocity - 0.1 * 2 * x.T @ (x @ kernel - y) / y.size
        kernel = (kernel + velocity) * kept
        if step in (1, 3, 5, 6):
            count = round(64 * (0.75 - 0.5 * (1 - (step - 1) / 5) ** 3))
            kept = np.abs(kernel) >= np.sort(np.abs(kernel), axis=None)[count]
            kernel *= kept
    return kernel


@testing.generate(
    testing.combine(strategy=[strategies.mirrored_3, strategies.central_storage, strategies.multi_worker_2x1])
)
def test_pruning_follows_its_schedule_on_every_replica(strategy):
    with strategy.scope():
        model = linear()
    assert_same(fit(model), by_arithmetic())


def test_pruning_with_sharded_weights():
    with mirrored(2, shard="parameters").scope():
        model = linear()
    assert_same(fit(model), by_arithmetic())


@pytest.mark.parametrize("dtype", ["mixed_float16", "mixed_bfloat16"])
def test_pruning_in_mixed_precision(dtype):
    model = linear(dtype)
    if dtype == "mixed_float16":
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1, momentum=0.5), 128.0), "mse")
    kernel = fit(model)
    assert (kernel == 0).mean() == 0.75
    assert_same(kernel, by_arithmetic(), atol=0.02)


def test_pruning_survives_a_resume_and_ends_with_its_fit():
    class Crash(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            if int(self.model.optimizer.iterations) == 5:
                raise RuntimeError("crash")

    crashed = linear()
    with pytest.raises(RuntimeError, match="crash"):
        fit(crashed, BackupAndRestore("backup", 2), Crash())
    assert_same(fit(linear(), BackupAndRestore("backup", 2)), by_arithmetic())
    crashed.fit(X, Y, verbose=0)
    assert np.all(crashed.get_weights()[0])


def test_a_kernel_that_starts_at_zero_still_learns():
    model = linear()
    model.set_weights([0 * KERNEL])
    assert (fit(model) == 0).mean() == 0.75


def test_a_callback_works_as_a_scripts_first_use_of_instep():
    program = """
        import instep, keras, numpy as np
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        model.compile("sgd", "mse")
        model.fit(np.eye(4), np.eye(4), epochs=2, verbose=0, callbacks=[instep.callbacks.Pruning(end_step=1)])
        print((model.get_weights()[0] == 0).sum())
    """
    assert run([sys.executable, script(program)]).stdout == "8\n"


@pytest.mark.parametrize(
    "options", [{"final_sparsity": 1}, {"initial_sparsity": 0.6}, {"begin_step": 5, "end_step": 4}, {"frequency": 0}]
)
def test_a_bad_schedule_is_refused(options):
    with pytest.raises(instep.InputError, match="Give"):
        Pruning(**options)
