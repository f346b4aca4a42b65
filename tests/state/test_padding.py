"""A variable of any size is sharded, and nothing but its storage has the padding."""

import copy

import instep
from instep import dtensor, testing
from instep.state.sharding.padding import stored_array
from state.parts import U, grid, layout, mlp, rules, values

import jax.numpy as jnp
import keras
import numpy as np
import pytest
from engine.parts import twins
from helpers import assert_same, launch, mirrored, script
from scenarios.parts import normal, trained


def stored_bytes(variables):
    """The most that one device holds."""
    return sum(stored_array(variable).addressable_shards[0].data.nbytes for variable in variables)


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.Lamb(0.01, global_clipnorm=0.1, use_ema=True),
        lambda: keras.optimizers.Adafactor(0.01, clipnorm=0.1),
        pytest.param(
            lambda: keras.optimizers.Adagrad(0.1, initial_accumulator_value=0.3), marks=pytest.mark.every_count
        ),
        pytest.param(lambda: keras.optimizers.Muon(0.01), marks=pytest.mark.every_count),
    ],
)
def test_norms_means_and_constraints_never_see_the_padding(optimizer):
    def make():
        model = mlp(
            7,
            11,
            5,
            kernel_constraint="unit_norm",
            kernel_regularizer=lambda w: keras.ops.mean(keras.ops.exp(w)) + keras.ops.min(w),
        )
        model.compile(optimizer(), "mse")
        return [model]

    model, stock = twins(mirrored(3, shard="parameters"), make)
    assert_same(*(trained(own, normal(8, 7), normal(8, 5), batch_size=5, shuffle=False) for own in (model, stock)))
    assert stored_bytes(model.weights) == 4 * (7 * 4 + 4 + 4 * 5 + 2)
    assert [weight.value.shape for weight in model.weights] == [weight.shape for weight in stock.weights]


def test_a_large_weight_is_initialised_into_padded_shards_with_one_devices_values():
    model, stock = twins(mirrored(3, shard="parameters"), lambda: [mlp(511, 517)])
    assert stored_array(model.weights[0]).addressable_shards[0].data.shape == (171, 517)
    assert_same(model.get_weights()[0], stock.get_weights()[0], rtol=0, atol=2e-8)


@testing.generate(testing.combine(mode=testing.modes))
def test_a_variable_takes_any_layout(mode):
    variable = dtensor.DVariable(values(5, 3), layout=layout("x", "y"))
    assert [piece.shape for piece in dtensor.unpack(variable)] == [(3, 2), (3, 1), (2, 2), (2, 1)]
    mode(lambda: variable.assign(variable / jnp.mean(variable.value) + jnp.flip(variable.value)))()
    assert_same(variable.numpy(), values(5, 3) / 7 + values(5, 3)[::-1, ::-1])
    assert variable.layout == layout("x", "y")
    assert_same(copy.deepcopy(variable).numpy(), variable.numpy())


def test_an_initializer_fills_a_variable_that_both_axes_cut_unevenly():
    variable = dtensor.DVariable(keras.initializers.RandomNormal(seed=1), shape=(7, 3), layout=layout(("x", "y"), U))
    assert_same(variable.numpy(), keras.initializers.RandomNormal(seed=1)((7, 3)))
    assert [len(piece) for piece in dtensor.unpack(variable)] == [2, 2, 2, 1]


def test_rules_cut_a_vocabulary_that_no_axis_divides():
    def make():
        stack = [keras.layers.Embedding(13, 3, name="e"), keras.layers.Flatten(), keras.layers.Dense(7, name="d1")]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack])
        model.compile("adam", "mse")
        return [model]

    mesh = grid(batch=2, model=2)
    layouts = rules(mesh, e_embeddings=("model", "batch"), d1_kernel=(None, ("model", "batch")))
    x = np.arange(14).reshape(7, 2) % 13
    assert_same(
        *(trained(own, x, normal(7, 7), shuffle=False) for own in twins(instep.MeshStrategy(mesh, layouts), make))
    )


@pytest.mark.parametrize("is_posix", [True, False])
@pytest.mark.every_count(cases="False")
def test_a_checkpoint_of_two_workers_has_the_true_shapes_and_opens_on_three_devices(is_posix):
    program = f"""
        import instep, keras, numpy as np
        from instep.checkpoint import saving
        stock = saving.start
        saving.start = lambda *arguments: stock(*arguments[:-1], {is_posix})
        with instep.create_strategy(shard="parameters").scope():
            model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(5)])
            model.compile("adam", "mse")
        model.fit(np.ones((4, 7)), np.ones((4, 5)), verbose=0)
        checkpoint = instep.Checkpoint("saved", model=model)
        checkpoint.save(1)
        weights = model.get_weights()
        model.fit(np.ones((4, 7)), np.ones((4, 5)), verbose=0)
        assert checkpoint.restore() == 1
        np.testing.assert_array_equal(model.get_weights()[0], weights[0])
        np.save("kernel.npy", weights[0])
    """
    launch(2, script(program))
    for strategy in (mirrored(1), mirrored(3, shard="parameters")):
        with strategy.scope():
            model = keras.Sequential([keras.Input((7,)), keras.layers.Dense(5)])
            model.compile("adam", "mse")
        assert instep.Checkpoint("saved", model=model).restore() == 1
        np.testing.assert_array_equal(model.get_weights()[0], np.load("kernel.npy"))
