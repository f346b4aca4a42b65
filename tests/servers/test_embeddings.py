"""A lookup moves and updates only its rows."""

import instep

import keras
import numpy as np
import pytest
from helpers import assert_same
from keras import optimizers

from .parts import embedder, lookups, traffic

OPTIMIZERS = {
    **{
        name: kind
        for name, kind in vars(optimizers).items()
        if isinstance(kind, type) and issubclass(kind, keras.Optimizer) and hasattr(kind, "update_step")
        if name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
    },
    "clipped": lambda: optimizers.Adam(0.1, global_clipnorm=0.05),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.SGD(0.1, momentum=0.9, clipnorm=0.1)),
    "several": lambda: optimizers.MultiOptimizer(
        optimizers.OptimizerMap(optimizers.Adam(), {".*bias": optimizers.SGD()})
    ),
}
CASES = [pytest.param(name, marks=[pytest.mark.every_count] * (name != "clipped")) for name in OPTIMIZERS]


@pytest.mark.parametrize("name", CASES)
def test_an_optimizer_works_as_if_the_table_had_only_the_used_rows(in_order, name):
    """The reference is stock Keras on a table of just those rows, all of which are in each batch."""
    used, x = np.array([2, 3, 17, 30, 49]), np.array([[0, 1], [2, 3], [4, 4], [1, 0]])
    y = np.arange(4, dtype="float32")[:, None]
    model, small = instep.distribute(embedder(50, OPTIMIZERS[name]()), in_order), embedder(5, OPTIMIZERS[name]())
    table, *rest = model.get_weights()
    small.set_weights([table[used], *rest])
    model.fit(used[x], y, epochs=3, verbose=0), small.fit(x, y, epochs=3, verbose=0)
    expected, *rest = small.get_weights()
    table = table.copy()
    table[used] = expected
    assert_same(model.get_weights(), [table, *rest])


def test_the_state_of_an_unused_row_stands_still(in_order):
    model = instep.distribute(embedder(12, optimizers.SGD(0.1, momentum=0.9, weight_decay=0.1)), in_order)
    model.train_on_batch(np.array([[1, 11]]), np.ones((1, 1)))
    before = [np.asarray(model.weights[0]), np.asarray(model.optimizer.momentums[0])]
    model.train_on_batch(np.array([[5, -1]]), np.ones((1, 1)))
    for old, new in zip(before, [model.weights[0], model.optimizer.momentums[0]], strict=True):
        assert np.flatnonzero((old != np.asarray(new)).any(axis=1)).tolist() == [5, 11]
    assert np.isnan(model.predict_on_batch(np.array([[12, 0], [1, 0]]))).tolist() == [[True], [False]]


def test_the_bytes_of_a_step_do_not_grow_with_the_table(strategy):
    moved = []
    for rows in (10_000, 100_000):
        model, (x, y) = instep.distribute(embedder(rows, "adagrad", 16), strategy), lookups(rows, 64)
        model.train_on_batch(x, y)
        before = traffic(strategy)
        model.train_on_batch(x, y)
        moved.append(traffic(strategy) - before)
    assert moved[1] == pytest.approx(moved[0], rel=0.1)
    assert moved[1] < 3 * x.size * 16 * 4


@pytest.mark.every_count
@pytest.mark.parametrize("kind", ["regularized", "tied", "masked", "bfloat16", "twice"])
def test_with_plain_sgd_any_use_of_a_table_matches_stock_keras(in_order, kind):
    def trained(strategy=None):
        keras.utils.set_random_seed(0)
        options = {
            "regularized": {"embeddings_regularizer": "l2"},
            "masked": {"mask_zero": True},
            "bfloat16": {"dtype": "mixed_bfloat16"},
        }.get(kind, {})
        table, inputs = keras.layers.ReversibleEmbedding(30, 4, **options), keras.Input((2,), dtype="int32")
        x = table(inputs) + table(inputs // 2) if kind == "twice" else table(inputs)
        x = keras.layers.GlobalAveragePooling1D()(x)
        model = keras.Model(inputs, keras.layers.Dense(1)(table(x, reverse=True) if kind == "tied" else x))
        model.compile(optimizers.SGD(0.1), "mse")
        model = instep.distribute(model, strategy) if strategy else model
        return model.fit(*lookups(30, 11), 4, 2, verbose=0, shuffle=False).history, model.get_weights()

    assert_same(trained(in_order), trained(), **({"atol": 1e-2} if kind == "bfloat16" else {}))


def test_a_sum_over_a_table_counts_every_row(coordinator):
    table, total = instep.Variable(np.arange(6, dtype="float32")[:, None]), instep.Variable(0.0)
    weight, optimizer = instep.Variable(1.0), optimizers.SGD(0.1)

    @instep.function
    def add_up():
        total.assign(keras.ops.sum(table))
        return keras.ops.take(table, [1], axis=0)

    def descend(find_loss, variables):
        return instep.function(lambda: optimizer.apply(instep.value_and_grad(find_loss, variables)()[1], variables))

    optimizer.build([table, weight])
    row = np.array([0])
    centred = descend(lambda: ((table.value[row] - table.value.mean()) * weight).sum(), [weight])
    decayed = descend(lambda: table.value[row].sum() + (table.value**2).sum(), [table])
    for function in (add_up, centred, decayed):
        coordinator.schedule(function).fetch()
    assert_same([total.numpy(), weight.numpy(), table.numpy()[:, 0]], [15, 1.25, [-0.1, 0.8, 1.6, 2.4, 3.2, 4]])
