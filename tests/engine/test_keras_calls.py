"""Inside `run`, Keras's layers, losses and metrics behave as on the global batch. Stock Keras is the reference."""

import re

import instep
from engine.parts import assert_each, loop, on, run, spread, twins
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers, ops
from scenarios.parts import labels, normal

THREE = on(named.mirrored_3)


def fractions(*shape, seed=0):
    return 1 / (1 + np.exp(-normal(*shape, seed=seed)))


class Centred(layers.Layer):
    """It keeps a running maximum too."""

    def build(self, shape):
        self.peak = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.peak.assign(ops.maximum(self.peak, ops.max(x)))
        return x - ops.mean(x, axis=0) + 0.1 * x[::-1]


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(5)

    def call(self, x):
        self.add_loss(0.1 * ops.mean(x**2))
        self.add_loss(0.01 * ops.sum(x**2))
        scale = keras.random.uniform((x.shape[1],), seed=self.seeds)
        return x + scale * keras.random.normal(ops.shape(x), seed=self.seeds)


class Noting(keras.Model):
    """It keeps an array in an attribute while the other replicas have their turn."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.mse = layers.Dense(4), layers.BatchNormalization(), keras.losses.MeanSquaredError()

    def call(self, x, training=None):
        self.hidden = self.first(x)
        normalised = self.norm(x, training=training)
        self.add_loss(self.mse(x, normalised))
        return self.hidden * ops.sum(self.norm(normalised, training=training), axis=1, keepdims=True)


class ByRow(layers.Layer):
    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return ops.stack([x[row] * (row + 1) for row in range(len(x))])


MODELS = {
    "normalised": lambda: [layers.Dense(4, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)],
    "masked": lambda: [
        layers.Dense(6),
        layers.Reshape((3, 2)),
        layers.ReLU(),
        layers.Masking(),
        layers.BatchNormalization(),
    ],
    "noisy": lambda: [layers.GaussianNoise(0.5), Sampling(), layers.AlphaDropout(0.2), layers.Dense(3)],
    "centred": lambda: [layers.Dense(4, activity_regularizer="l2"), Centred(), layers.Dropout(0.3)],
    "noting": lambda: [Noting()],
    "by_row": lambda: [layers.Dense(2), ByRow()],
    "recurrent": lambda: [layers.Reshape((3, 1)), layers.GRU(2, dropout=0.3, recurrent_dropout=0.3)],
    "in_a_loop": lambda: [layers.Dense(4), layers.Reshape((2, 2)), layers.TimeDistributed(layers.Softmax(axis=0))],
}


def trains_as_stock_keras(strategy, mode, make, loss, batches):
    model, optimizer, stock, stock_optimizer = twins(strategy, lambda: (make(), keras.optimizers.SGD(0.1)))

    def loss_of(x, y):
        return loss(y, model(x, training=True)) + instep.scale_regularization_loss(model.losses)

    losses = loop(strategy, mode, model, optimizer, loss_of, batches)
    stock.compile(stock_optimizer, loss)
    expected = []
    for batch in batches:
        stock.reset_metrics()
        expected.append(stock.train_on_batch(*batch))
    assert_same(losses, expected)
    assert_same(model.get_weights(), stock.get_weights())


def batches_of(*sizes):
    return [(normal(rows, 3, seed=seed), fractions(rows, 2, seed=seed)) for seed, rows in enumerate(sizes)]


@pytest.mark.parametrize("name", MODELS)
@THREE
@pytest.mark.every_count(cases="mirrored_3-eager-(?!centred)")
def test_a_layer_sees_the_global_batch(strategy, mode, name):
    def make():
        return keras.Sequential([keras.Input((3,)), *MODELS[name](), layers.Reshape((-1,)), layers.Dense(2)])

    trains_as_stock_keras(strategy, mode, make, keras.losses.MeanSquaredError(), batches_of(7, 7, 2))


@on(named.multi_worker_2x1, named.multi_worker_2x2, named.central_storage)
@pytest.mark.every_count(cases="(.*eager|multi_worker_2x2)")
def test_layers_and_a_loss_see_the_global_batch_on_other_strategies(strategy, mode):
    def make():
        stack = [*MODELS["normalised"](), Centred(), layers.Dense(2, "sigmoid")]
        return keras.Sequential([keras.Input((3,)), *stack])

    trains_as_stock_keras(strategy, mode, make, keras.losses.Dice(), batches_of(7, 1))


@pytest.mark.parametrize("where", ["parameters", "mesh"])
def test_they_do_with_sharded_weights(where):
    def make():
        stack = [*MODELS["normalised"](), Centred(), layers.Dense(2, "sigmoid")]
        return keras.Sequential([keras.Input((3,)), *stack])

    mesh = instep.dtensor.create_mesh([("batch", 2), ("model", 2)])
    strategy = instep.MeshStrategy(mesh) if where == "mesh" else mirrored(2, shard=where)
    trains_as_stock_keras(strategy, instep.function, make, keras.losses.Dice(), batches_of(7, 7))


@THREE
@pytest.mark.every_count(cases="mirrored_3-eager")
def test_a_stateful_lstm(strategy, mode):
    with strategy.scope():
        stack = [keras.Input(batch_shape=(7, 3)), layers.Reshape((3, 1)), layers.LSTM(2, stateful=True)]
        model, optimizer = keras.Sequential(stack), keras.optimizers.SGD(0.5)
    stock, weights, states = layers.LSTM(2, return_state=True), model.get_weights(), [jnp.zeros((7, 2))] * 2
    stock.build((7, 3, 1))
    loop(strategy, mode, model, optimizer, lambda x, y: BCE(y, model(x, training=True) ** 2), batches_of(7, 7, 7))

    def loss(weights, x, y, states):
        seeds = [variable.value for variable in stock.non_trainable_variables]
        (outputs, *states), _ = stock.stateless_call(weights, seeds, x[..., None], initial_state=states)
        return BCE(y, outputs**2), states

    for x, y in batches_of(7, 7, 7):
        gradients, states = jax.jit(jax.grad(loss, has_aux=True))(weights, x, y, states)
        weights = [weight - 0.5 * gradient for weight, gradient in zip(weights, gradients, strict=True)]
    assert_same(model.get_weights(), weights)


@THREE
def test_a_layer_that_is_built_in_a_replica_is_built_for_the_global_batch(strategy, mode):
    def make():
        return keras.Sequential([layers.LSTM(2, stateful=True), layers.BatchNormalization()]), None

    model, _, _, _ = twins(strategy, make)
    (x,) = strategy.distribute_dataset([normal(7, 3, 1)])
    step = mode(lambda x: strategy.gather(strategy.run(lambda x: model(x, training=True), (x,)), 0))
    results = [step(x), step(x)]
    stock = make()[0]
    stock.build((7, 3, 1))
    stock.layers[0].set_weights(model.layers[0].get_weights())
    assert_same(results, [stock(normal(7, 3, 1), training=True) for _ in results], atol=1e-4)


def contrastive(y, predicted):
    return keras.losses.sparse_categorical_crossentropy(ops.arange(len(y)), predicted @ y.T, from_logits=True)


class Loss(keras.losses.Loss):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def call(self, y, predicted):
        return self.function(y, predicted)


class Overriding(keras.losses.Loss):
    def __call__(self, y, predicted, sample_weight=None):
        return ops.sqrt(ops.mean((y - predicted) ** 2))


BCE, DICE = keras.losses.BinaryCrossentropy(), keras.losses.Dice()
LOSSES = {
    "dice": DICE,
    "tversky": keras.losses.Tversky(0.3, 0.7),
    "dice_by_class": keras.losses.Dice(axis=0),
    "contrastive": Loss(contrastive),
    "mean": Loss(lambda y, p: ops.mean((y - p) ** 2)),
    "mean_by_class": Loss(lambda y, p: ops.mean((y - p) ** 2, axis=0)),
    "sum": Loss(lambda y, p: ops.sum((y - p) ** 2) / 8),
    "mean_to_be_summed": Loss(lambda y, p: ops.mean((y - p) ** 2), reduction="sum"),
    "averaged": Loss(lambda y, p: instep.compute_average_loss(ops.sum((y - p) ** 2, axis=1))),
    "both": Loss(lambda y, p: BCE(y, p) + DICE(y, p)),
    "overriding": Overriding(),
}


@THREE
@pytest.mark.every_count(cases="mirrored_3-eager")
def test_a_loss_has_the_value_and_the_gradient_of_one_device(strategy, mode):
    with strategy.scope():
        w = instep.Variable(normal(3, 2))

    def losses(x, y, weights):
        return {
            (name, len(extra)): instep.value_and_grad(lambda: loss(y, jax.nn.sigmoid(x @ w), *extra), w)()  # noqa: B023
            for name, loss in LOSSES.items()
            for extra in [(), (weights,)][: 2 if name in ("contrastive", "mean") else 1]
        }

    for x, y in batches_of(7, 2):
        batch = (x, y, fractions(len(x)))
        found = run(strategy, mode, losses, *next(iter(strategy.distribute_dataset([batch]))))
        for (name, weighted), (value, gradient) in found.items():
            expected = jax.value_and_grad(lambda w: LOSSES[name](y, jax.nn.sigmoid(x @ w), *batch[2 : 2 + weighted]))  # noqa: B023
            actual = strategy.reduce("sum", value, None), strategy.local_results(gradient)[-1]
            assert_same(actual, expected(normal(3, 2)), name)


@THREE
def test_rows_that_the_step_has_gathered_count_once(strategy, mode):
    with strategy.scope():
        dropout = layers.Dropout(0.5, seed=1)

    def losses(x, y):
        x, y = instep.get_replica_context().all_gather((x[:, :2], y), 0)
        return [LOSSES[name](y, x) for name in ("contrastive", "sum", "mean")], dropout(x, training=True)

    ((x, y),) = batches_of(6)
    found, dropped = run(strategy, mode, losses, *next(iter(strategy.distribute_dataset([(x, y)]))))
    expected = [LOSSES[name](y, x[:, :2]) for name in ("contrastive", "sum", "mean")]
    assert_same(strategy.reduce("sum", found, None), expected)
    assert_same(strategy.local_results(dropped)[2], layers.Dropout(0.5, seed=1)(x[:, :2], training=True))


@THREE
def test_a_layer_tells_rows_from_a_table_of_the_same_length_and_from_time(strategy, mode):
    class Nearest(layers.Layer):
        def call(self, x, table):
            return (x - ops.mean(x, axis=0)) @ table.T

    class OverTime(layers.Layer):
        def call(self, x):
            return ops.cumsum(x, axis=0)

    nearest, over_time, table, x = Nearest(), OverTime(), normal(2, 4, seed=1), normal(6, 4)
    found = run(strategy, mode, lambda x: (nearest(x, table), over_time(x.T).T), spread(strategy, *np.split(x, 3)))
    assert_same(strategy.gather(found, 0), ((x - x.mean(0)) @ table.T, x.cumsum(1)))


@THREE
def test_a_layer_that_speaks_of_replicas_is_left_to_itself(strategy, mode):
    class Totals(layers.Layer):
        def call(self, x):
            return instep.get_replica_context().all_reduce("sum", ops.sum(x)), ops.sum(x)

    class WithLoss(layers.Layer):
        def call(self, x):
            return keras.losses.MeanAbsoluteError()(x * 0, x)

    x, totals, with_loss = spread(strategy, [[1], [2]], [[3]], [[6]]), Totals(), WithLoss()
    assert_each(
        strategy,
        run(strategy, mode, lambda x: [*totals(x), with_loss(x)], x),
        [12, 3, 0.75],
        [12, 3, 0.75],
        [12, 6, 1.5],
    )


@THREE
def test_what_cannot_be_had_is_refused_before_any_change(strategy, mode):
    with strategy.scope():
        norm, pairs = layers.BatchNormalization(), layers.Lambda(lambda x: x @ x.T)
        norm.build((None, 2))
    x = spread(strategy, *np.split(normal(6, 2), 3))
    with pytest.raises(ValueError, match=r"Lambda returns an array of shape \(rows, rows\).*all_gather"):
        run(strategy, mode, lambda x: pairs(norm(x, training=True)), x)
    with pytest.raises(RuntimeError, match='batch_statistics="replica"'):
        run(strategy, mode, jax.checkpoint(lambda x: norm(x, training=True)), x)
    assert not norm.moving_mean.numpy().any()


class Extreme(keras.metrics.Metric):
    def __init__(self, pick, start):
        super().__init__()
        self.pick, self.start = pick, start
        self.value = self.add_variable((), keras.initializers.Constant(start))

    def update_state(self, y, predicted):
        self.value.assign(self.pick(jnp.stack([self.value.value, self.pick(predicted - y)])))

    def reset_state(self):
        self.value.assign(self.start)

    def result(self):
        return self.value.value


class Batches(keras.metrics.Metric):
    """A mean of the batches' errors, which it builds when it is first updated."""

    totals = None

    def update_state(self, y, predicted):
        if self.totals is None:
            self.totals = self.add_variable((2,), "zeros")
        self.totals.assign_add(jnp.stack([jnp.sqrt(jnp.mean((y - predicted) ** 2)), 1]))

    def result(self):
        return self.totals[0] / self.totals[1]


def metrics():
    stock = [keras.metrics.MeanMetricWrapper(DICE), keras.metrics.PearsonCorrelation(axis=0), keras.metrics.R2Score()]
    return [Extreme(jnp.max, -9.0), Extreme(jnp.min, 9.0), Batches(), *stock]


@on(named.mirrored_3, named.multi_worker_2x1)
@pytest.mark.every_count(cases="multi_worker_2x1-eager")
def test_a_metric_has_the_result_of_one_device(strategy, mode):
    with strategy.scope():
        found = metrics()
    expected, batches = metrics(), [(y, fractions(len(y), 2, seed=9)) for _, y in batches_of(7, 2, 7)]

    def update(metrics, y, predicted, resets):
        for metric in metrics[:2] * resets:
            metric.reset_state()
        return [metric(y, predicted) for metric in metrics]

    step = mode(lambda batch, resets: strategy.run(lambda *batch: update(found, *batch, resets), batch))
    for batch, pieces, resets in zip(batches, strategy.distribute_dataset(batches), (0, 0, 1), strict=True):
        assert_same(strategy.local_results(step(pieces, resets))[-1], update(expected, *batch, resets))
    assert_same([metric.result() for metric in found], [metric.result() for metric in expected])


@THREE
def test_a_maximum_of_the_replicas_own_numbers(strategy, mode):
    with strategy.scope():
        largest = Extreme(jnp.max, 0.0)
    run(strategy, mode, lambda x: largest.update_state(0, x), spread(strategy, 2, 7, 3))
    assert largest.result() == 7


def test_a_metric_that_keeps_its_rows_in_python_gets_them_once():
    class Median(keras.metrics.Metric):
        def __init__(self):
            super().__init__()
            self.seen = []

        def update_state(self, values):
            self.seen.append(values)

    strategy, median = mirrored(3), Median()
    strategy.run(median.update_state, (spread(strategy, [1, 2], [3], [9]),))
    assert [own.tolist() for own in median.seen] == [[1, 2, 3, 9]]


def test_an_eager_layer_may_branch_on_values_and_change_its_settings():
    class Switch(layers.Layer):
        centres, calls = False, 0

        def call(self, x):
            return x - ops.mean(x) if self.centres else x

    strategy, switch, branch = mirrored(2), Switch(), layers.Lambda(lambda x: x if x.sum() > 5 else -x)
    x = spread(strategy, [1, 2], [6])
    for switch.centres, expected in ((False, [1, 2, 6]), (True, [-2, -1, 3])):
        assert strategy.gather(strategy.run(switch, (x,)), 0).tolist() == expected
    assert strategy.gather(strategy.run(branch, (x,)), 0).tolist() == [1, 2, 6]


@THREE
def test_keras_random_numbers_for_the_rows_are_those_of_one_device(strategy, mode):
    def draw(x, seeds):
        kinds = [keras.random.normal, keras.random.truncated_normal, keras.random.uniform]
        whole = keras.random.randint((len(x), 2), 0, 1000, seed=seeds)
        whole += keras.random.categorical(jnp.zeros((len(x), 50)), 2, seed=seeds) * 1000
        whole += (1000 * keras.random.uniform((), seed=seeds)).astype("int32")
        return [
            whole,
            *(kind((len(x), 2), dtype=dtype, seed=seeds) for kind in kinds for dtype in ("float32", "float16")),
        ]

    with strategy.scope():
        seeds = keras.random.SeedGenerator(1)
    (x,) = strategy.distribute_dataset([normal(7, 1)])
    found = strategy.gather(run(strategy, mode, lambda x: draw(x, seeds), x), 0)
    assert_same(found, draw(normal(7, 1), keras.random.SeedGenerator(1)), rtol=2e-3)


class Own(keras.Model):
    """A dense layer, and `function(self, hidden, *others)` after it."""

    def __init__(self, function):
        super().__init__()
        self.function, self.dense, self.mean = function, layers.Dense(2), keras.metrics.Mean()
        self.dense.build((None, 3))
        self.norm = layers.BatchNormalization()
        self.norm.build((None, 2))
        self.built = True

    def call(self, x, *others):
        return self.function(self, self.dense(x), *others)


def stateless(model, x, y):
    return BCE(
        y, model.stateless_call([v.value for v in model.trainable_variables], model.non_trainable_variables, x)[0]
    )


def per_token(model, hidden, mask):
    model.add_loss(ops.sum(hidden**2) / ops.sum(mask))
    return hidden


def tracked(model, hidden):
    model.mean.update_state(ops.mean(hidden))
    return ops.sigmoid(hidden)


def in_both_modes(model, x, y):
    return model(x, y, training=False) + model(x, y, training=True)


# The model's own code, and a replica's share of the loss.
USES = {
    "a sum": (lambda m, h: ops.sum(h**2) / 6, lambda m, x, y: m(x)),
    "a sum after mixing": (lambda m, h: ops.sum((h - ops.mean(h, 0)) ** 4), lambda m, x, y: m(x)),
    "a stateless call": (lambda m, h: ops.sigmoid(h - ops.mean(h, 0)), stateless),
    "a mask of ones": (
        per_token,
        lambda m, x, y: [m(x, ops.ones_like(y)), instep.scale_regularization_loss(m.losses)][1],
    ),
    "a tracked mean": (tracked, lambda m, x, y: BCE(y, m(x))),
    "an inherited mode": (lambda m, h, y: BCE(y, ops.sigmoid(m.norm(h))), in_both_modes),
    "one row at a time": (
        lambda m, h: h - ops.mean(h),
        lambda m, x, y: BCE(y, ops.sigmoid(jax.vmap(lambda r: m(r[None])[0])(x))),
    ),
    "a table": (
        lambda m, h: ops.softmax(h, axis=0),
        lambda m, x, y: BCE(y, ops.sigmoid(x[:, :2] @ m(m.dense.kernel.value.T))),
    ),
}


@pytest.mark.parametrize("use", USES)
@THREE
def test_a_model_of_ones_own(strategy, mode, use):
    function, loss = USES[use]
    model, _, stock, _ = twins(strategy, lambda: (Own(function), None))
    ((x, y),) = batches_of(6)

    def differentiate(model, x, y):
        return instep.value_and_grad(lambda: loss(model, x, y), model.dense.kernel)()

    pieces = next(iter(strategy.distribute_dataset([(x, y)])))
    value, gradient = run(strategy, mode, lambda x, y: differentiate(model, x, y), *pieces)
    found = strategy.reduce("sum", value, None), strategy.local_results(gradient)[0], model.mean.result()
    assert_same(found, (*differentiate(stock, jnp.asarray(x), jnp.asarray(y)), stock.mean.result()))


@THREE
def test_a_replica_may_skip_dropout_or_bring_its_own_key(strategy, mode):
    class Noise(layers.Layer):
        def call(self, x, key):
            return x + jax.random.normal(key, x.shape)

    with strategy.scope():
        dropout, noise = layers.Dropout(0.5, seed=1), Noise()
    x = spread(strategy, [1, 2], [3, 4], [])
    dropped = run(strategy, mode, lambda x: dropout(x, training=True) if len(x) else x, x)
    assert_same(strategy.gather(dropped, 0), layers.Dropout(0.5, seed=1)(np.float32([1, 2, 3, 4]), training=True))
    keys = [jax.random.PRNGKey(seed) for seed in range(3)]
    noisy = run(strategy, mode, noise, spread(strategy, *np.zeros((3, 2))), spread(strategy, *keys, dtype="uint32"))
    assert_same(strategy.gather(noisy, 0), np.concatenate([jax.random.normal(key, (2,)) for key in keys]))


def test_a_custom_gradient_that_joins_the_rows_is_refused():
    @jax.custom_gradient
    def clipped(x):
        return x, lambda upstream: upstream / jnp.linalg.norm(upstream)

    strategy = mirrored(2)
    with pytest.raises(ValueError, match="custom gradient"):
        strategy.run(layers.Lambda(clipped), (spread(strategy, [1, 2], [3]),))


@THREE
def test_accumulated_gradients_are_not_summed_again(strategy, mode):
    with strategy.scope():
        w, total = instep.Variable([1.0, 2.0]), instep.Variable([0.0, 0.0], trainable=False)
    x = spread(strategy, [1, 2], [3, 4], [5, 6])
    run(strategy, mode, lambda x: total.assign_add(instep.value_and_grad(lambda: jnp.sum(w * x), w)()[1]), x)
    with pytest.raises(ValueError, match="already summed"):
        run(strategy, mode, lambda: instep.get_replica_context().all_reduce("sum", total / 4))
    assert total.numpy().tolist() == [9, 12]


@pytest.mark.parametrize("change", [lambda g: np.asarray(g) / 2, lambda g: jnp.abs(np.asarray(g) / 2), layers.ReLU()])
def test_eager_gradients_are_followed_through_numpy_and_layers(change):
    strategy = mirrored(2)
    with strategy.scope():
        w = instep.Variable([1.0, 2.0])

    def replica_step(x):
        gradient = instep.value_and_grad(lambda: jnp.sum(w * x), w)()[1]
        assert instep.get_replica_context().all_reduce("sum", np.ones(2)).tolist() == [2, 2]
        instep.get_replica_context().all_reduce("sum", change(gradient))

    with pytest.raises(ValueError, match="already summed"):
        strategy.run(replica_step, (spread(strategy, [1, 2], [3, 4]),))


def collectives(step, *arguments):
    return re.findall(r"stablehlo\.(all_\w+)", step.export("cuda", *arguments).mlir_module())


@pytest.mark.parametrize(("normalises", "sums"), [(False, 1), (True, 3)])
def test_whatever_treats_each_row_by_itself_adds_no_collective(normalises, sums):
    class LastToken(layers.Layer):
        def compute_output_shape(self, x_shape, ids_shape):
            return x_shape[::2]

        def call(self, x, ids):
            self.add_loss(ops.mean(x**2))
            x = ops.map(lambda row: row / 2, x.reshape(len(x), -1)).reshape(x.shape)
            return x[ops.arange(ops.shape(x)[0]), ops.sum(ids > 0, axis=1) - 1]

    strategy = mirrored(3)
    with strategy.scope():
        ids = keras.Input((4,), dtype="int32")
        x = layers.SpatialDropout1D(0.1)(layers.Embedding(5, 4)(ids))
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 2, dropout=0.1)(x, x, use_causal_mask=True))
        x = layers.Bidirectional(layers.LSTM(2, dropout=0.1, return_sequences=True))(layers.Conv1D(4, 1)(x))
        x = layers.BatchNormalization()(x) if normalises else x
        model = keras.Model(ids, layers.Dense(2, "sigmoid", activity_regularizer="l1")(LastToken()(x, ids)))
        optimizer, kept = (
            keras.optimizers.SGD(),
            [keras.metrics.AUC(), keras.metrics.F1Score(), keras.metrics.BinaryIoU(dtype="float32")],
        )
        kept += [keras.metrics.MeanMetricWrapper(BCE), keras.metrics.Precision()]

    def loss_fn(x, y):
        predicted = model(x, training=True)
        for metric in kept:
            metric.update_state(y, predicted)
        losses = [BCE(y, predicted), LOSSES["mean"](y, predicted), LOSSES["sum"](y, predicted)]
        return sum(losses) + instep.scale_regularization_loss(model.losses)

    def replica_step(x, y):
        optimizer.apply(instep.value_and_grad(loss_fn, model.trainable_weights)(x, y)[1], model.trainable_weights)

    (batch,) = strategy.distribute_dataset([(labels(5, 6, 4), fractions(6, 2))])
    assert collectives(instep.function(lambda batch: strategy.run(replica_step, batch)), batch) == ["all_reduce"] * sums


CHANGES = {
    "scaled": lambda g, x: g / 3,
    "clipped": lambda g, x: jnp.clip(g, -1, 1),
    "by_its_norm": lambda g, x: jax.nn.relu(g) * ops.minimum(1, 1 / ops.norm(g)),
    "by_its_rows": lambda g, x: jnp.where(jnp.isfinite(x.sum()), g / x[0], 0),
    "averaged": lambda g, x: instep.get_replica_context().all_reduce("mean", g) * 2,
    "in_one_buffer": lambda g, x: jnp.concatenate([g.astype("bfloat16"), jnp.zeros(1, "bfloat16")])[1:],
}


@pytest.mark.parametrize("change", CHANGES)
@on(named.mirrored_3)
def test_gradients_are_not_summed_again_after_a_change(strategy, mode, change):
    with strategy.scope():
        w, optimizer = instep.Variable([1.0, 2.0]), keras.optimizers.SGD(1.0)
        total = instep.Variable([0.0, 0.0], synchronization="on_read", aggregation="sum")
    x = spread(strategy, [1, 2], [3, 4], [5, 6])

    def changed(x):
        return CHANGES[change](instep.value_and_grad(lambda: jnp.sum(w * x), w)()[1], x)

    def all_reduced(x):
        optimizer.apply([instep.get_replica_context().all_reduce("sum", changed(x))], [w])

    mistakes = [
        lambda: run(strategy, mode, all_reduced, x),
        lambda: run(strategy, mode, lambda x: total.assign_add(changed(x).astype("float32")), x),
        lambda: mode(lambda x: strategy.reduce("sum", strategy.run(changed, (x,)), None))(x),
        lambda: strategy.reduce("sum", run(strategy, mode, changed, x), 0),
        lambda: run(
            strategy,
            mode,
            lambda g: instep.get_replica_context().all_reduce("sum", g * 2),
            run(strategy, mode, changed, x),
        ),
    ]
    for mistake in mistakes:
        with pytest.raises(ValueError, match="already summed"):
            mistake()
    assert w.numpy().tolist() == [1, 2]


@on(named.mirrored_2, named.multi_worker_2x1)
def test_what_only_follows_from_a_step_may_be_summed(strategy, mode):
    with strategy.scope():
        w, norms = instep.Variable(1.0), keras.metrics.Mean()

    def replica_step(x):
        gradient = instep.value_and_grad(lambda: w * x, w)()[1]
        norms.update_state(abs(gradient))
        w.assign_sub(gradient)
        values = [gradient * x, instep.scale_regularization_loss(w**2), jnp.where(jnp.isfinite(gradient), 1, 0)]
        return instep.get_replica_context().all_reduce("sum", values), instep.get_replica_context().all_reduce(
            "mean", gradient / 2
        )

    assert_each(strategy, run(strategy, mode, replica_step, spread(strategy, 1, 2)), *[([9, 4, 2], 1.5)] * 2)
    assert norms.result() == 3
