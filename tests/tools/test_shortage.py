"""A step that really runs out of memory, under a limit on the process."""

import re
import sys

import pytest
from helpers import launch, run, script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux holds a process to RLIMIT_DATA")

PROGRAM = """
    import instep, jax, keras, re, resource, numpy as np

    def made(strategy):
        with strategy.scope():
            model = keras.Sequential([keras.Input((2048, 16)), keras.layers.Dense(512, "tanh"), keras.layers.Dense(16)])
            model.compile("adam", "mse")
        return model

    def limit(room):
        used = 1024 * int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_DATA, (used + room,) * 2)
"""
FIT = """
    model, x = made(instep.create_strategy()), np.zeros((256, 2048, 16), "float32")
    model.fit(x[:2], x[:2], verbose=0)  # The compiler starts its threads.
    limit(700 * 2**20)
    try:
        model.fit(x, x, batch_size=256, verbose=0)
    except jax.errors.JaxRuntimeError as error:
        print(error)
        strategy = eval(re.search(r"instep.create_strategy\\(.*\\)", str(error))[0])
        print("loss", made(strategy).fit(x, x + 1, batch_size=256, verbose=0).history["loss"][0])
"""


def test_the_error_of_fit_gives_the_parts_and_a_setting_that_does_fit():
    text = run([sys.executable, script(PROGRAM, FIT)]).stdout
    weights = 4 * (17 * 512 + 513 * 16) / 1024
    assert re.search(rf"RESOURCE_EXHAUSTED.*weights +{weights:.1f} KiB.*optimizer +{2 * weights:.1f} KiB", text, re.S)
    assert re.search(r"activations +[23]\.\d GiB.*create_strategy\(micro_batch=\d+\).*loss 1.0", text, re.S)


@pytest.mark.every_count
def test_a_later_step_is_explained_too(monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "0")  # Otherwise the process may keep the first step's memory.
    body = """
        model, x = made(instep.create_strategy()), np.zeros((64, 2048, 16), "float32")
        model.fit(x, x, batch_size=64, verbose=0)
        limit(200 * 2**20)
        model.fit(x, x, batch_size=64, epochs=3, verbose=0)
    """
    text = run([sys.executable, script(PROGRAM, body)], code=1).stderr
    assert text.count("train_step ran out of memory") == 1


@pytest.mark.every_count
def test_it_is_explained_where_even_the_optimizer_has_no_room():
    body = """
        instep.set_logical_cpus(4)
        with instep.create_strategy().scope():
            model = keras.Sequential([keras.Input((4096,)), keras.layers.Dense(2**14, kernel_initializer="zeros")])
            model.compile("adam", "mse")
        model(x := np.zeros((4, 4096), "float32"))
        limit(400 * 2**20)
        model.fit(x, np.zeros((4, 2**14)), verbose=0)
    """
    text = run([sys.executable, script(PROGRAM, body)], code=1).stderr
    assert re.search(r"weights +256.1 MiB\n +optimizer +512.1 MiB.*It would fit.*create_strategy\(", text, re.S)


@pytest.mark.every_count
def test_each_worker_explains_it_alone():
    text = launch(2, script(PROGRAM, FIT.replace("256", "512").partition("        strategy =")[0])).stdout
    assert text.count("create_strategy(micro_batch=") == 2


@pytest.mark.every_count
def test_plain_jax_is_told_of_a_batch_that_would_fit():
    body = """
        @instep.function
        def step(weights, x):
            return weights - jax.grad(lambda w: (jax.numpy.tanh(x @ w) @ w.T).var())(weights)

        weights, x = np.zeros((64, 4096), "float32"), np.zeros((2**17, 64), "float32")
        step(weights, x[:8])
        limit(2**29)
        try:
            step(weights, x)
        except jax.errors.JaxRuntimeError as error:
            print(error)
            print(step(weights, x[: int(re.search(r"A batch of (\\d+)", str(error))[1])]).shape)
    """
    assert re.search(r"weights +1.0 MiB.*\(64, 4096\)", run([sys.executable, script(PROGRAM, body)]).stdout, re.S)
