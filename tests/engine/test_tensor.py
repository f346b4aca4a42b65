"""`tensor` and `shard_group`: the layouts that are found, what they send, and the options' arithmetic."""

import re

import instep
from engine.parts import compiled_programs, loop, twins
from engine.transformer import LENGTH, WIDTH, WORDS, fitted, tokens, transformer
from instep import dtensor

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from scenarios.parts import normal
from state.parts import grid, mlp, piece_shapes, rules


def shapes_sent(program, kinds="all-reduce|all-gather|all-to-all|collective-permute"):
    """The shape of each array that such collectives give."""
    results = re.findall(rf"= (\(.*?\)|\S+) (?:{kinds})\(", program.as_text())
    return [tuple(map(int, filter(None, own.split(",")))) for own in re.findall(r"\[([\d,]*)\]", " ".join(results))]


def picking(y, logits):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y.astype("int32")[..., None], -1)[..., 0]


@pytest.mark.parametrize(("options", "loss"), [({}, None), ({"shard": "parameters", "micro_batch": 1}, picking)])
def test_a_block_costs_four_sums_and_the_logits_stay_apart(monkeypatch, options, loss):
    programs = compiled_programs(monkeypatch)
    model, stock = twins(mirrored(4, tensor=2, **options), lambda: [transformer(loss=loss)])
    assert_same(*(fitted(own, *tokens(6), batch_size=6) for own in (model, stock)))
    activations = [
        shape for shape in shapes_sent(programs[0]) if len(shape) > 2 and shape[1] == LENGTH and shape[2] > 1
    ]
    # The embedding and the gradient of the logits' input add one each.
    assert activations == [(options.get("micro_batch", 3), LENGTH, WIDTH)] * (2 * 4 + 2)


def test_the_layouts_are_those_that_people_write_by_hand():
    with mirrored(2, tensor=2).scope():
        model = transformer(blocks=1)
    model.train_on_batch(*tokens(2))
    specs = {
        "/".join(w.path.split("/")[-2:]): dtensor.fetch_layout(w).sharding_specs
        for w in model.weights
        if dtensor.is_dtensor(w)
    }
    cuts = {re.sub(r"_\d+", "", path): own.index("tensor") for path, own in specs.items()}
    heads = {f"{name}/{kind}": d for name in ("query", "key", "value") for kind, d in (("kernel", 1), ("bias", 0))}
    others = {"words/embeddings": 0, "attention_output/kernel": 0, "wide/kernel": 1, "wide/bias": 0, "dense/kernel": 0}
    assert cuts == heads | others
    assert [piece.shape for piece in dtensor.unpack(model.optimizer.variables[2])] == [(27, WIDTH), (WORDS - 27, WIDTH)]


def test_weights_that_were_set_before_the_first_step_move_with_their_state():
    model, stock = twins(mirrored(4, tensor=2, shard="optimizer"), lambda: [transformer(blocks=1, dropout=0)])
    norm = instep.function(lambda: sum(jnp.sum(weight.value**2) for weight in model.weights))
    for own in (model, stock):
        own.optimizer.build(own.trainable_weights)
        own.set_weights([value + 0.01 for value in own.get_weights()])
    assert_same(norm(), sum(np.sum(value**2) for value in stock.get_weights()))
    x, y, counted = tokens(4)
    assert_same(model.predict(x, verbose=0), stock.predict(x, verbose=0))
    assert_same(*(fitted(own, x, y, counted, batch_size=4) for own in (model, stock)))
    assert_same(norm(), sum(np.sum(value**2) for value in stock.get_weights()))
    assert dtensor.fetch_layout(model.optimizer.variables[2]).sharding_specs == ["tensor", "replica"]


@pytest.mark.parametrize("options", [{"shard_group": 2}, {"tensor": 2}])
def test_a_loop_with_run_takes_the_options(options):
    strategy = mirrored(4, shard="parameters", **options)
    model, optimizer, stock, stock_optimizer = twins(strategy, lambda: (mlp(5, 7, 3), keras.optimizers.SGD(0.1, 0.9)))
    x, y, mse = normal(7, 5), normal(7, 3), keras.losses.MeanSquaredError()
    losses = loop(strategy, instep.function, model, optimizer, lambda x, y: mse(y, model(x)), [(x, y)] * 2)
    stock.compile(stock_optimizer, mse)
    assert_same(
        [losses, model.get_weights()],
        [[stock.fit(x, y, verbose=0).history["loss"][0] for _ in range(2)], stock.get_weights()],
    )


def test_a_shard_group_gathers_among_neighbours(monkeypatch):
    programs = compiled_programs(monkeypatch)
    model, stock = twins(mirrored(4, shard="parameters", shard_group=2), lambda: [mlp(8, 6)])
    for own in (model, stock):
        own.compile("adam", "mse")
        own.train_on_batch(normal(8, 8), normal(8, 6))
    assert_same(model.get_weights(), stock.get_weights())
    pieces = dtensor.unpack(model.weights[0])
    assert_same(pieces, [*np.split(stock.get_weights()[0], 2)] * 2)
    assert {shape[0] for shape in shapes_sent(programs[0], "all-gather")} == {2}


@pytest.mark.parametrize(("shard", "kernel"), [("parameters", (4, 3)), ("optimizer", (8, 3))])
def test_a_mesh_strategy_shards_what_its_rules_have_cut(shard, kernel):
    mesh = grid(batch=2, model=2)
    strategy = instep.MeshStrategy(mesh, rules(mesh, d1_kernel=(None, "model")), shard=shard, remat=True)
    model, stock = twins(strategy, lambda: [mlp(8, 6, 4)])
    for own in (model, stock):
        own.compile("adam", "mse")
        own.train_on_batch(normal(5, 8), normal(5, 4))
    assert_same(model.get_weights(), stock.get_weights())
    assert piece_shapes(model.weights[0]) == {kernel}
    assert piece_shapes(model.optimizer.variables[2]) == {(4, 3)}


def test_many_small_weights_in_one_bucket_leave_xla_nothing_to_complain_of(capfd):
    with mirrored(2, shard="parameters").scope():
        model = mlp(*[2] * 30)
    assert model.predict(normal(3, 2), verbose=0).shape == (3, 2)
    assert "stuck" not in capfd.readouterr().err


class Fused(keras.layers.Dense):
    """Attention with six heads from one kernel, beside a product of 3 x 3 matrices."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        query, key, value = jnp.moveaxis(super().call(x).reshape(*x.shape[:2], 3, 6, 1), 2, 0)
        attended = jax.nn.dot_product_attention(query, key, value).reshape(x.shape)
        matrices = super().call(x[:, 0])[:, :9].reshape(-1, 3, 3)
        return attended + (matrices @ matrices).sum((1, 2))[:, None, None]


def test_groups_of_three_that_are_no_heads_are_not_refused():
    models = twins(mirrored(2, tensor=2), lambda: [keras.Sequential([keras.Input((2, 6)), Fused(18)])])
    assert_same(*(own.predict(normal(6, 2, 6), verbose=0) for own in models))


def test_heads_that_tensor_does_not_divide_are_refused_before_training():
    with mirrored(4, tensor=4).scope():
        model = transformer(heads=6)
    with pytest.raises(
        ValueError, match=r"divide the 6 attention heads in .*attention.*6 = 4 x 1 \+ 2. Use tensor=1, 2, 3 or 6"
    ):
        model.fit(*tokens(2)[:2], verbose=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor": 3}, r"4 device\(s\) are 1 x 3 \+ 1.*tensor=1, 2 or 4, or 6 devices"),
        (
            {"tensor": 2, "shard": "parameters", "shard_group": 4},
            r"4 devices / tensor 2 = 2 replica.*shard_group=1 or 2",
        ),
        ({"shard_group": 2}, "nothing is sharded"),
        ({"tensor": 0}, "tensor is 0"),
        ({"micro_batch": 1.5}, "micro_batch is 1.5"),
        ({"remat": "full"}, "remat is 'full'"),
    ],
)
def test_options_that_cannot_be_are_refused_with_the_arithmetic(options, message):
    with pytest.raises(ValueError, match=message):
        instep.create_strategy(**options)
