"""LayoutMap and MeshStrategy, against stock Keras on one device."""

import sys

import instep
from instep import dtensor, testing
from state.parts import U, grid, layout, megatron, mlp, piece_shapes, rules

import keras
import numpy as np
import pytest
from engine.test_loops import loop, twins
from helpers import assert_same, mirrored, run, script
from keras import layers
from scenarios.parts import exercised, in_batches, normal, table


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.d1 = layers.Dense(4, "tanh")
        self.blocks = [layers.MultiHeadAttention(2, 2), layers.Dense(2)]

    def call(self, x):
        x = self.d1(x)[:, None]
        return self.blocks[1](self.blocks[0](x, x)[:, 0])


def functional():
    x = keras.Input((3,))
    return keras.Model(x, layers.Dense(2, name="d2")(layers.Dense(4, "tanh", name="d1")(x)))


def mesh():
    return grid(batch=2, model=2)


@pytest.mark.parametrize("through", ["strategy", "scope", "distribute"])
@pytest.mark.parametrize(
    ("make", "given", "expected"),
    [
        (functional, {"d1/kernel": (None, "model"), "layers.2.kernel": ("model", None)}, {0: (3, 2), 2: (2, 2)}),
        (
            Subclassed,
            {"d1.kernel": (None, "model"), r"blocks\.0\.query_dense\.kernel": (None, "model", None)},
            {0: (3, 2), 2: (4, 1, 2)},
        ),
    ],
)
def test_matching_weights_follow_the_map_and_the_rest_are_replicated(through, make, given, expected):
    layout_map = dtensor.LayoutMap(mesh())
    layout_map.update(given)
    strategy = instep.MeshStrategy(mesh(), layout_map)
    keras.utils.set_random_seed(1)
    if through == "distribute":
        model = make()
        model(table(2)[0])
        instep.distribute(model, strategy)
    else:
        with (strategy if through == "strategy" else layout_map).scope():
            model = make()
    predicted = model(table(2)[0])  # A subclass is built here, outside the scope.
    keras.utils.set_random_seed(1)
    stock = make()
    assert_same(predicted, stock(table(2)[0]))
    for each in (model, stock):
        each.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    assert_same(*(exercised(each, *table(5), 5, shuffle=False) for each in (model, stock)))
    for group in (model.weights, model.optimizer.variables[2:]):
        assert all(isinstance(variable, dtensor.DVariable) for variable in group)
        assert list(map(piece_shapes, group)) == [{expected.get(i, v.shape)} for i, v in enumerate(group)]


@pytest.mark.parametrize("mode", testing.modes)
@pytest.mark.parametrize("axes", [{"batch": 2, "model": 2}, {"batch": 1, "model": 4}])
@pytest.mark.every_count(cases="axes0-mode0")
def test_a_custom_loop_combines_data_and_tensor_parallelism(axes, mode):
    strategy = megatron(grid(**axes))
    assert strategy.num_replicas_in_sync == axes["batch"]
    check_a_loop(strategy, mode, {(3, 4 // axes["model"])})


def check_a_loop(strategy, mode, kernel_pieces):
    def make():
        return mlp(3, 4, 2, kernel_regularizer="l2"), keras.optimizers.Adam(0.05, global_clipnorm=0.5)

    def loss_of(x, y):
        per_row = keras.losses.mean_squared_error(y, model(x, training=True))
        return instep.compute_average_loss(per_row) + instep.scale_regularization_loss(model.losses)

    model, optimizer, stock, stock_optimizer = twins(strategy, make)
    batches = in_batches(4, *table(9))
    losses = loop(strategy, mode, model, optimizer, loss_of, batches)
    stock.compile(stock_optimizer, "mse")
    assert_same(losses, [stock.train_on_batch(*batch) for batch in batches])
    assert_same(model.get_weights(), stock.get_weights())
    assert piece_shapes(model.weights[0]) == kernel_pieces
    return optimizer


def test_a_digit_classifier_on_eight_devices_equals_one_device():
    program = """
        import instep
        instep.set_logical_cpus(8)
        import keras, numpy as np
        from instep import dtensor
        from instep.tools.zoo import datasets

        (x, y), _ = datasets.digit_arrays()
        rows = np.random.default_rng(0).integers(0, len(x), 6400)
        x, y = x[rows].reshape(6400, -1).astype("float32") / x.max(), y[rows]

        def losses(strategy):
            keras.utils.set_random_seed(0)
            with strategy.scope():
                model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(10, "softmax")])
                model.compile(keras.optimizers.Adam(0.001), "sparse_categorical_crossentropy")
            return model.fit(x, y, batch_size=64, epochs=3, shuffle=False, verbose=0).history["loss"]

        import contextlib, types
        ours = losses(instep.MeshStrategy(dtensor.create_mesh([("batch", 8)])))
        assert ours[0] > ours[1] > ours[2]
        np.testing.assert_allclose(ours, losses(types.SimpleNamespace(scope=contextlib.nullcontext)), rtol=2e-4)
    """
    run([sys.executable, script(program)])


def test_a_model_moves_between_strategies_with_its_optimizer():
    model, optimizer, stock, stock_optimizer = twins(
        megatron(mesh()), lambda: (mlp(3, 4, 2), keras.optimizers.Adam(0.1))
    )
    model.compile(optimizer, "mse")
    stock.compile(stock_optimizer, "mse")
    moves = [
        (megatron(mesh()), 2, 2),
        (mirrored(4, shard="optimizer"), 4, 1),
        (mirrored(3), 4, 4),
        (megatron(grid(batch=1, model=4)), 1, 1),
    ]
    for strategy, kernel, slot in moves:
        instep.distribute(model, strategy)
        assert_same(model.train_on_batch(*table(6)), stock.train_on_batch(*table(6)))
        assert [piece_shapes(model.weights[0]), piece_shapes(optimizer.variables[2])] == [{(3, kernel)}, {(3, slot)}]
    assert_same(model.get_weights(), stock.get_weights())


@pytest.mark.parametrize("make", [functional, Subclassed])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"d1_kernal": (None, "model")},
            r'(?s)"d1.kernal" matches no weight; the nearest is d1.kernel.*/bias .*\(4,\)',
        ),
        ({"d1_kernel": (None, "model"), "d1_k": (None, None)}, r'disagree about .*d1.kernel.*"d1.k" gives'),
        ({"d1_bias": (None, "model")}, r"bias, which .* has shape \(4,\).*\['model'\]"),
        ({"d1_kernel": (None, "modle")}, r'rule "d1.kernel".*"modle", which the mesh lacks'),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(make, given, message):
    with pytest.raises(ValueError, match=message):
        with instep.MeshStrategy(mesh(), rules(mesh(), **given)).scope():
            model = make()
            model.compile("sgd", "mse")
        model.fit(*table(4), verbose=0)


def test_a_second_model_whose_generated_names_miss_the_rules_is_an_error():
    keras.backend.clear_session(free_memory=False)
    strategy = instep.MeshStrategy(mesh(), rules(mesh(), dense_kernel=(None, "model")))
    with strategy.scope():
        first = keras.Sequential([keras.Input((2,)), layers.Dense(2)])
    assert first.weights[0].layout == layout(U, "model", mesh=mesh())
    with pytest.raises(ValueError, match="dense_1/kernel"), strategy.scope():
        second = keras.Sequential([keras.Input((2,)), layers.Dense(2)])  # noqa: F841


def test_a_strategy_refuses_what_is_not_on_its_mesh():
    with pytest.raises(ValueError, match='batch_dim="x"'):
        instep.MeshStrategy(grid())
    with pytest.raises(ValueError, match="Make all layouts on one mesh"):
        instep.MeshStrategy(mesh(), rules(grid(), kernel=(None, "x")))
    with mirrored(4).scope():
        model = keras.Sequential([dtensor.with_layout(layers.Dense)(2, kernel_layout=layout(U, "x"), name="d")])
    with pytest.raises(ValueError, match=r"d/kernel of shape \(3, 2\) lies on the mesh \(x=2, y=2.*MeshStrategy"):
        model.predict(normal(4, 3), verbose=0)
    assert np.shape(model(normal(4, 3))) == (4, 2)


@pytest.mark.parametrize("order", [1, -1])
def test_the_scope_of_a_map_outranks_a_strategy_without_one(order):
    outer, inner = [instep.MeshStrategy(mesh()), rules(mesh(), d1_kernel=(None, "model"))][::order]
    with outer.scope(), inner.scope():
        model = mlp(3, 2)
    model.predict(normal(4, 3), verbose=0)
    assert piece_shapes(model.weights[0]) == {(3, 1)}


@pytest.mark.parametrize("make", [lambda: megatron(mesh()), lambda: mirrored(2, shard="parameters")])
def test_many_steps_in_one_call_and_an_eager_fit(make):
    strategy = make()
    model, optimizer, stock, stock_optimizer = twins(strategy, lambda: (mlp(3, 4, 2), keras.optimizers.SGD(0.1, 0.9)))

    def replica_step(x, y):
        loss = instep.value_and_grad(lambda: keras.losses.MeanSquaredError()(y, model(x)), model.weights)
        optimizer.apply(loss()[1], model.weights)

    batches = in_batches(4, *table(8))
    instep.function(lambda batch: strategy.run(replica_step, batch), steps=2)(
        iter(strategy.distribute_dataset(batches))
    )
    model.compile(optimizer, "mse", run_eagerly=True)
    stock.compile(stock_optimizer, "mse")
    model.train_on_batch(*batches[0])
    for batch in [*batches, batches[0]]:
        stock.train_on_batch(*batch)
    assert_same(model.get_weights(), stock.get_weights())
    assert piece_shapes(model.weights[0]) == {(3, 2)}
