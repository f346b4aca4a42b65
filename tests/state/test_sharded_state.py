"""The `shard` option: what each device holds, what travels, and custom loops."""

import re

import instep
from instep import testing
from instep.engine.passes import gathering
from instep.state.sharding import padding
from instep.training.strategies import tpu
from state.parts import bytes_on_a_device, mlp, piece_shapes
from state.test_mesh_strategy import check_a_loop

import jax
import keras
import numpy as np
import pytest
from engine.parts import collectives, compiled_programs, use_small_buckets
from engine.test_loops import loop, twins
from engine.test_steps import programs  # noqa: F401
from helpers import assert_same, mirrored
from scenarios.parts import in_batches, normal, table


def with_adam(strategy, *widths):
    with strategy.scope():
        model = mlp(*widths)
        model.compile("adam", "mse")
    return model


def test_a_device_holds_only_its_share():
    held = {}
    for shard in ("none", "optimizer", "parameters"):
        model = with_adam(mirrored(4, shard=shard), 30, 64, 64, 10)
        model.fit(normal(8, 30), normal(8, 10), verbose=0)
        held[shard] = bytes_on_a_device([*model.weights, *model.optimizer.variables])
    assert held["none"] == 4 * (3 * model.count_params() + 2)
    assert held["optimizer"] <= 0.52 * held["none"]
    assert held["parameters"] <= 0.27 * held["none"]


def test_a_large_weight_is_never_whole_before_its_first_step(monkeypatch):
    cut = []
    monkeypatch.setattr(
        padding, "cut", lambda value, s, stock=padding.cut: cut.append(np.shape(value)) or stock(value, s)
    )
    model, optimizer, stock, _ = twins(
        mirrored(4, shard="parameters"), lambda: (mlp(510, 516), keras.optimizers.Adam())
    )
    optimizer.build(model.weights)
    assert set(cut) == {(516,)}
    assert piece_shapes(model.weights[0]) == piece_shapes(optimizer.variables[2]) == {(510, 129)}
    np.testing.assert_array_equal(model.get_weights()[0], stock.get_weights()[0])


def test_weights_that_are_set_loaded_or_built_late_are_sharded():
    strategy = mirrored(4, shard="parameters")
    with strategy.scope():
        model = keras.Sequential([keras.layers.Dense(4)])
    model(normal(1, 3))
    assert piece_shapes(model.weights[0]) == {(3, 1)}
    model.set_weights([normal(3, 4), normal(4)])
    model.save("model.keras")
    with strategy.scope():
        loaded = keras.models.load_model("model.keras")
    for each in (model, loaded):
        assert piece_shapes(each.weights[0]) == {(3, 1)}
        assert_same(each.get_weights(), [normal(3, 4), normal(4)], rtol=0, atol=0)


@pytest.mark.parametrize("shard", ["optimizer", "parameters"])
def test_a_small_step_needs_three_collectives(programs, shard):  # noqa: F811
    with_adam(mirrored(4, shard=shard), 3, 8, 8, 4).train_on_batch(normal(8, 3), normal(8, 4))
    assert sorted(collectives(programs[0])) == ["all-gather", "all-reduce", "reduce-scatter"]


@pytest.fixture
def small_buckets(monkeypatch):
    use_small_buckets(monkeypatch, 2**14)


def test_a_step_never_holds_all_the_weights_whole(monkeypatch, small_buckets):
    steps = compiled_programs(monkeypatch)
    model, _, stock, _ = twins(mirrored(4, shard="parameters"), lambda: (mlp(*[64] * 13), None))
    for each in (model, stock):
        each.compile(keras.optimizers.SGD(0.1), "mse")
        each.train_on_batch(normal(6, 64), normal(6, 64))
    assert_same(model.get_weights(), stock.get_weights())
    assert steps[0].memory_analysis().temp_size_in_bytes < 0.6 * 4 * model.count_params()


@pytest.mark.parametrize(
    ("shard", "replicas", "mode"),
    [("optimizer", 4, testing.compiled), ("parameters", 3, testing.compiled), ("parameters", 2, testing.eager)],
)
@pytest.mark.every_count(cases="parameters-2-mode2")
def test_a_custom_loop_gives_the_numbers_of_one_device(shard, replicas, mode):
    piece = {2: (3, 2), 3: (1, 4), 4: (3, 1)}[replicas]
    optimizer = check_a_loop(mirrored(replicas, shard=shard), mode, {piece if shard == "parameters" else (3, 4)})
    assert piece_shapes(optimizer.variables[2]) == {piece}


def test_a_custom_loop_with_many_buckets_and_loss_scaling(monkeypatch):
    monkeypatch.setattr(gathering, "BUCKET_BYTES", 16)

    def make():
        inner = keras.optimizers.SGD(0.1, momentum=0.9)
        return mlp(3, 4, 4, 2), keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=2)

    strategy, loss = mirrored(2, shard="parameters"), keras.losses.MeanSquaredError()
    model, optimizer, stock, stock_optimizer = twins(strategy, make)
    batches = in_batches(4, *table(11))
    loop(strategy, testing.compiled, model, optimizer, lambda x, y: loss(y, model(x)), batches)
    stock.compile(stock_optimizer, loss, auto_scale_loss=False)
    for batch in batches:
        stock.train_on_batch(*batch)
    assert_same(model.get_weights(), stock.get_weights())


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_a_sharded_step_lowers_for_accelerators(monkeypatch, small_buckets, platform):
    monkeypatch.setattr(tpu, "tpu_cores", jax.devices)
    strategy = instep.TPUStrategy(shard="parameters")
    strategy._group.mesh.platform = platform  # so that the step takes the path that it would there
    model = with_adam(strategy, 64, 64, 64)

    def replica_step(x):
        model.optimizer.apply(instep.value_and_grad(lambda: model(x).sum(), model.weights)()[1], model.weights)

    batch = next(iter(strategy.distribute_dataset([normal(8, 64)])))
    module = instep.function(lambda x: strategy.run(replica_step, (x,))).export(platform, batch).mlir_module()
    assert {"all_gather", "reduce_scatter", "optimization_barrier"} <= set(re.findall(r"stablehlo\.(\w+)", module))


def test_an_argument_that_does_not_divide_is_replicated_only_if_it_is_small():
    policy = mirrored(3, shard="parameters")._group.policy
    assert policy.sharding_for_argument((2, 2), np.dtype("float32"), True) is None
    with pytest.warns(UserWarning, match="whole copy"):
        policy.sharding_for_argument((1024, 512), np.dtype("float32"), True)
    with pytest.raises(ValueError, match=r"shape \(8192, 4096\), and 3 replicas.*8193 long, use 2 or 4"):
        policy.sharding_for_argument((8192, 4096), np.dtype("float32"), True)
    with pytest.raises(ValueError, match="shard is True"):
        mirrored(2, shard=True)
