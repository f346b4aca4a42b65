"""Sums leave in buckets during the backward pass, in the type that was asked for, and between hosts beside the work."""

import re
from pathlib import Path

import instep
from engine.parts import before_each_program, compiled_programs, loop, twins, use_small_buckets
from instep.engine.executables import compiler_options
from instep.engine.graph import Graph

import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored, on_hosts, script
from keras import layers
from scenarios.parts import normal


def deep(width, depth):
    model = keras.Sequential([keras.Input((width,)), *(layers.Dense(width, "tanh") for _ in range(depth))])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return (model,)


def train(strategy, model, x, y, with_run, mode=instep.function):
    if not with_run:
        return model.train_on_batch(x, y)

    def loss_of(x, y):
        return instep.compute_average_loss(keras.losses.mean_squared_error(y, model(x, training=True)))

    return loop(strategy, mode, model, model.optimizer, loss_of, [(x, y)])[0]


@pytest.mark.parametrize("with_run", [False, True])
def test_a_step_never_holds_all_the_gradients(monkeypatch, with_run):
    use_small_buckets(monkeypatch, 2**19)
    monkeypatch.setattr("instep.engine.executables.HELD_BYTES", 0)
    strategy, programs, x = mirrored(2), compiled_programs(monkeypatch), normal(4, 256)
    model, stock = twins(strategy, lambda: deep(256, 12))
    assert_same(train(strategy, model, x, x, with_run), stock.train_on_batch(x, x))
    assert_same(model.get_weights(), stock.get_weights())
    assert programs[0].memory_analysis().temp_size_in_bytes < 0.4 * 4 * model.count_params()


@pytest.mark.parametrize("with_run", [False, True])
@pytest.mark.parametrize(("shard", "kind"), [("none", "all_reduce"), ("parameters", "reduce_scatter")])
def test_a_gpus_buckets_leave_before_the_backward_pass_ends(monkeypatch, with_run, shard, kind):
    class Lowered(BaseException):
        pass

    def lower(jitted, arguments):
        raise Lowered(jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text())

    strategy, x = mirrored(2, shard=shard), normal(4, 1024)
    with strategy.scope():
        (model,) = deep(1024, 4)
    strategy._group.mesh.platform = "gpu"
    before_each_program(monkeypatch, lower)
    with pytest.raises(Lowered) as caught:
        train(strategy, model, x, x, with_run)
    order = re.findall(rf"stablehlo\.({kind}|dot_general)", caught.value.args[0])
    assert order.count(kind) >= 4 and order[order.index(kind) :].count("dot_general") >= 5
    options = compiler_options(Graph([], [], [], [], []), strategy._group)
    assert options["xla_gpu_enable_latency_hiding_scheduler"]
    assert options[f"xla_gpu_{kind}_combine_threshold_bytes"] <= 4 * 1024 * 1024


@pytest.mark.parametrize(
    ("options", "with_run", "mode"),
    [
        ({}, False, None),
        ({"shard": "parameters"}, False, None),
        ({"micro_batch": 2}, False, None),
        ({"tensor": 2}, False, None),
        ({}, True, instep.function),
        ({"tensor": 2}, True, instep.function),
        ({}, True, instep.testing.eager),
    ],
    ids=["fit", "sharded", "micro_batch", "tensor", "run", "run with tensor", "eager"],
)
def test_gradient_dtype_rounds_each_replicas_gradient_and_nothing_else(options, with_run, mode):
    def rounded(array):
        return np.asarray(jnp.asarray(array).astype("bfloat16").astype("float32"))

    strategy = mirrored(2 * options.get("tensor", 1), gradient_dtype="bfloat16", **options)
    x, y = normal(8, 64), normal(8, 64, seed=1)
    with strategy.scope():
        model = keras.Sequential([keras.Input((64,)), layers.Dense(64, use_bias=False, kernel_initializer="zeros")])
        model.compile(keras.optimizers.SGD(1.0), "mse")
    np.testing.assert_allclose(train(strategy, model, x, y, with_run, mode), np.mean(y**2), rtol=1e-6)
    parts = [2 * x[own].T @ y[own] / y.size for own in (slice(4), slice(4, 8))]
    (found,), expected = model.get_weights(), sum(map(rounded, parts))
    is_near = [np.isclose(found, own, rtol=1e-5, atol=0) for own in (expected, rounded(expected), sum(parts))]
    assert (is_near[0] | is_near[1]).mean() > 0.99 and is_near[2].mean() < 0.1


@pytest.mark.parametrize("dtype", ["float16", "bf16", 16, jnp.bfloat16], ids=repr)
def test_another_gradient_dtype_is_refused(dtype):
    with pytest.raises(instep.InputError, match=r'gradient_dtype is .* Use "bfloat16"'):
        instep.create_strategy(gradient_dtype=dtype)


ON_HOSTS = """
    import sys
    sys.path.insert(0, {tests!r})
    import instep, keras, numpy as np, pytest
    from instep.cluster import job
    from engine.parts import twins, use_small_buckets
    from engine.test_overlap import train
    from helpers import assert_same
    from keras import layers
    from scenarios.parts import labels, normal

    def make():
        blocks = [(layers.Dense(128), layers.BatchNormalization(), layers.ReLU()) for _ in range(3)]
        stack = [layers.Embedding(4096, 32), layers.Flatten(), *(layer for block in blocks for layer in block)]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack, layers.Dense(128)])
        model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
        return (model,)

    use_small_buckets(pytest.MonkeyPatch(), 2**16)
    x, y, sent = labels(4096, 13, 2), normal(13, 128), []
    for options, with_run in {cases}:
        strategy = instep.MultiWorkerMirroredStrategy(**options)
        (model, stock), before = twins(strategy, make), job.data_links().sent_bytes
        for _ in range(2):
            train(strategy, model, x, y, with_run)
            stock.train_on_batch(x, y)
        assert_same(model.get_weights(), stock.get_weights(), atol=3e-3 if "gradient_dtype" in options else 2e-5)
        sent.append((job.data_links().sent_bytes - before) / 2)
    dense = 4 * (model.count_params() - 4096 * 32) * 2 * (1 - 1 / strategy.num_workers)
    assert dense < sent[0] < 1.2 * dense, (dense, sent)  # The table, which is twice all the rest, stays at home.
    assert sent[1] < 0.6 * sent[0], sent
"""
CASES = [({}, False), ({"gradient_dtype": "bfloat16"}, False), ({"shard": "parameters"}, False), ({}, True)]


@pytest.mark.parametrize("count", [2, pytest.param(3, marks=pytest.mark.every_count)])
def test_hosts_get_the_numbers_of_one_device_through_their_own_links(count):
    cases = CASES + [({"shard": "parameters"}, True), ({"shard": "optimizer", "remat": True}, False)] * (count > 2)
    for done in on_hosts(count, script(ON_HOSTS.format(tests=str(Path(__file__).parents[1]), cases=cases))):
        assert done.returncode == 0, done.stderr


def test_a_host_that_dies_in_a_step_is_named():
    program = """
        import os, instep, keras, numpy as np
        from instep.cluster import job
        strategy = instep.create_strategy()
        with strategy.scope():
            model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
            model.compile("sgd", "mse")
        x = np.ones((400, 4))
        model.fit(x, x, batch_size=4, verbose=0)
        if not strategy.is_chief:
            job.data_links().all_reduce = lambda *_: os._exit(9)
        model.fit(x, x, batch_size=4, verbose=0)
    """
    chief, other = on_hosts(2, script(program), timeout=100)
    assert (chief.returncode != 0, other.returncode) == (True, 9) and "worker 1 has gone" in chief.stderr
