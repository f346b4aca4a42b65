"""Custom training loops with stock Keras objects, against stock Keras on one device."""

import instep
from engine.parts import LOCAL, PAIRS, assert_each, listed, loop, on, replica_id, run, spread, twins
from instep import testing
from instep.testing import strategies as named
from instep.tools.zoo import datasets

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import in_batches, labels, normal, table


def regularised():
    dense = layers.Dense(4, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    return keras.Sequential([keras.Input((3,)), dense, layers.Dense(2)]), keras.optimizers.Adam(
        0.05, global_clipnorm=0.5
    )


@on(
    named.default,
    named.mirrored_4,
    named.central_storage,
    named.multi_worker_2x1,
    named.multi_worker_2x2,
    named.mirrored_2_gpus,
)
@pytest.mark.every_count(cases="(default|mirrored_4|central|multi_worker).*-eager")
def test_short_and_empty_pieces_give_the_numbers_of_one_device(strategy, mode):
    model, optimizer, stock, stock_optimizer = twins(strategy, regularised)
    with strategy.scope():
        metrics = [keras.metrics.MeanAbsoluteError(), keras.metrics.MeanMetricWrapper(keras.losses.MeanSquaredError())]

    def loss_of(x, y):
        predicted = model(x, training=True)
        for metric in metrics:
            metric.update_state(y, predicted)
        per_row = keras.losses.mean_squared_error(y, predicted)
        return instep.compute_average_loss(per_row) + instep.scale_regularization_loss(model.losses)

    batches = [*in_batches(8, *table(9)), table(7)]
    losses = loop(strategy, mode, model, optimizer, loss_of, batches)
    stock.compile(stock_optimizer, "mse", metrics=["mae", keras.metrics.MeanSquaredError(name="mse")])
    expected = np.array([stock.train_on_batch(*batch) for batch in batches])
    assert_same(losses, list(expected[:, 0]))
    assert_same(model.get_weights(), stock.get_weights())
    assert_same([m.result() for m in metrics], [np.average(expected[:, 1], weights=[8, 1, 7]), expected[:, 2].mean()])


@LOCAL
@pytest.mark.every_count(cases=".*eager")
def test_an_lstm_with_masks_weights_and_loss_scaling(strategy, mode):
    def make():
        stack = [layers.Embedding(6, 3, mask_zero=True), layers.LSTM(2, return_sequences=True)]
        inner = keras.optimizers.SGD(0.1, momentum=0.9)
        return keras.Sequential([keras.Input((4,), dtype="int32"), *stack]), keras.optimizers.LossScaleOptimizer(
            inner, dynamic_growth_steps=2
        )

    model, optimizer, stock, stock_optimizer = twins(strategy, make)
    loss = keras.losses.MeanSquaredError()
    x, y, weights = labels(6, 4, 4), normal(4, 4, 2), np.abs(normal(4, 4))
    x[0, 1:] = 0
    batches = [
        (x, y, weights),
        (x, y * np.where(np.arange(4) == 3, 1e36, 1)[:, None, None].astype("f"), weights),
        *[(x, y, weights)] * 2,
    ]
    loop(strategy, mode, model, optimizer, lambda x, y, w: loss(y, model(x, training=True), w), batches)
    stock.compile(stock_optimizer, loss, auto_scale_loss=False)
    for batch in batches:
        stock.train_on_batch(*batch)
    assert_same(model.get_weights(), stock.get_weights())
    assert optimizer.dynamic_scale.numpy() == stock_optimizer.dynamic_scale.numpy() == 2**15


@pytest.mark.parametrize("reduction", ["sum_over_batch_size", "sum", "mean_with_sample_weight"])
@on(named.mirrored_3)
def test_a_keras_loss_divides_as_on_one_device(strategy, mode, reduction):
    loss = keras.losses.MeanSquaredError(reduction=reduction)

    def variants(y, predicted, weights):
        masked = layers.Masking()(predicted * (weights > 0.5)[..., None])
        return [loss(y, predicted), loss(y, predicted, weights), loss(y, masked), loss(y, masked, weights)]

    for rows in (2, 4):
        batch = (normal(rows, 3, 2), normal(rows, 3, 2, seed=1), np.abs(normal(rows, 3)))
        pieces = next(iter(strategy.distribute_dataset([batch])))
        assert_same(
            strategy.reduce("sum", run(strategy, mode, variants, *pieces), None), variants(*map(jnp.asarray, batch))
        )


@on(named.mirrored_3)
def test_compute_loss_of_a_compiled_model_is_this_replicas_share(strategy, mode):
    model, _, stock, _ = twins(strategy, regularised)
    for each in (model, stock):
        each.compile(loss="mse")
    pieces = next(iter(strategy.distribute_dataset([table(4)])))
    shares = run(strategy, mode, lambda x, y: model.compute_loss(x, y, model(x)), *pieces)
    assert_same(strategy.reduce("sum", shares, None), stock.test_on_batch(*table(4)))


@pytest.mark.parametrize("mode", testing.modes)
def test_batch_statistics_by_replica_are_averaged_unless_synchronized(mode):
    strategy = mirrored(3, batch_statistics="replica")
    with strategy.scope():
        norms = [layers.BatchNormalization(momentum=0.0, synchronized=flag) for flag in (False, True)]
    x = spread(strategy, [[0], [2]], [[4], [8], [9]], np.zeros((0, 1)), np.zeros((0, 1)))
    run(strategy, mode, lambda x: [norm(x, training=True) for norm in norms], x)  # This builds them.

    def gradients(x):
        return instep.value_and_grad(
            lambda: sum(jnp.sum(n(x, training=True) ** 2) for n in norms), [n.gamma for n in norms]
        )()[1]

    moments = [[norm.moving_mean.numpy()[0], norm.moving_variance.numpy()[0]] for norm in norms]
    assert_same(moments, [[(1 + 7) / 2, (1 + 14 / 3) / 2], [4.6, np.var([0, 2, 4, 8, 9])]])
    assert_same(strategy.reduce("mean", run(strategy, mode, gradients, x), None), [[10.0], [10.0]], rtol=1e-3)


@PAIRS
def test_random_numbers_differ_between_replicas_and_steps(strategy, mode):
    with strategy.scope():
        dropout = layers.Dropout(0.5, seed=1)
    draw = mode(
        lambda: strategy.gather(
            strategy.run(lambda: (dropout(jnp.ones((1, 64)), training=True), keras.random.normal((1, 4)))), 0
        )
    )
    for kind in zip(draw(), draw(), strict=True):
        assert len({tuple(row) for row in np.concatenate(kind)}) == 4


@PAIRS
def test_average_and_regularisation_losses(strategy, mode):
    def losses(x):
        return [
            instep.compute_average_loss(x, **options)
            for options in ({}, {"global_batch_size": 4}, {"sample_weight": x * 0 + 2}, {"global_batch_size": 0})
        ]

    for pieces, expected in {
        ((1, 2), (3, 4)): ([0.75, 0.75, 1.5, 0], [1.75, 1.75, 3.5, 0]),
        ((1, 2, 3), (4,)): ([1.5, 1.5, 3, 0], [1, 1, 2, 0]),
        ((1, 2), ()): ([1.5, 0.75, 3, 0], [0, 0, 0, 0]),
    }.items():
        assert_each(strategy, run(strategy, mode, losses, spread(strategy, *pieces)), *expected)
    assert_each(strategy, run(strategy, mode, lambda: instep.scale_regularization_loss([2.0, 4.0])), 3, 3)


def test_bad_losses():
    for error, options in (
        (ValueError, {"global_batch_size": -1}),
        (TypeError, {"global_batch_size": 4.0}),
        (ValueError, {"sample_weight": [1, 2, 3]}),
    ):
        with pytest.raises(error, match="Give"):
            instep.compute_average_loss([1.0, 2.0], **options)
    with pytest.raises(ValueError, match="scalar"):
        instep.compute_average_loss(1.0)
    with mirrored(2).scope():
        assert instep.compute_average_loss([1.0, 2.0], global_batch_size=4) == 0.75
        for function in (instep.compute_average_loss, instep.scale_regularization_loss):
            with pytest.raises(RuntimeError, match=r"strategy\.run"):
                function([1.0])


@on(named.mirrored_2, named.central_storage)
def test_gradients_are_summed_once(strategy, mode):
    with strategy.scope():
        w, optimizer = instep.Variable(2.0), keras.optimizers.SGD(1.0)
    x = spread(strategy, 1, 4)

    def gradient(x, **options):
        return instep.value_and_grad(lambda: w * x, {"w": w}, **options)()[1]["w"]

    assert_each(strategy, run(strategy, mode, gradient, x), 5, 5)
    assert_each(strategy, run(strategy, mode, lambda x: gradient(x, reduce=False), x), 1, 4)
    mistakes = {
        "already summed": lambda x: strategy.run(
            lambda x: instep.get_replica_context().all_reduce("sum", gradient(x)), (x,)
        ),
        "reduce=False": lambda x: strategy.reduce("sum", strategy.run(gradient, (x,)), None),
        "summed over the replicas, as": lambda x: strategy.run(
            lambda x: optimizer.apply([gradient(x, reduce=False)], [w]), (x,)
        ),
        "no variables": lambda _: instep.value_and_grad(print, layers.Dense(1).trainable_variables),
        "jax.grad": lambda x: instep.value_and_grad(print, [jnp.ones(1)]),
    }
    for text, mistake in mistakes.items():
        with pytest.raises(ValueError, match=text):
            mode(mistake)(x)
    assert (w.numpy(), optimizer.iterations.numpy()) == (2, 0)


@LOCAL
def test_an_optimizer_bypasses_a_variables_aggregation(strategy, mode):
    with strategy.scope():
        w, optimizer = instep.Variable(10.0, aggregation="sum"), keras.optimizers.SGD(1.0)
    run(
        strategy,
        mode,
        lambda: optimizer.apply_gradients(zip(instep.value_and_grad(lambda: w * 1, [w])()[1], [w], strict=True)),
    )
    assert w == 8


@LOCAL
def test_a_gradient_penalty_and_spectral_normalisation(strategy, mode):
    def make():
        return keras.Sequential([keras.Input((3,)), layers.SpectralNormalization(layers.Dense(2, "tanh"))]), None

    model, _, stock, _ = twins(strategy, make)

    def penalty(x):
        slopes = jax.grad(lambda x: model(x, training=True).sum())(x)
        return instep.compute_average_loss(jnp.square(slopes).sum(axis=1))

    gradients = run(
        strategy,
        mode,
        lambda x: instep.value_and_grad(penalty, model.trainable_variables)(x)[1],
        spread(strategy, normal(4, 3)[:2], normal(4, 3)[2:]),
    )
    stock(normal(4, 3), training=True)

    def reference(weights):
        return (
            jnp.square(jax.grad(lambda x: jnp.tanh(x @ weights[0] + weights[1]).sum())(normal(4, 3))).sum(axis=1).mean()
        )

    assert_same(strategy.local_results(gradients)[1], jax.grad(reference)([v.value for v in stock.trainable_variables]))


@testing.generate(testing.combine(strategy=named.multi_worker_2x1))
def test_a_metric_that_only_one_worker_updates(strategy):
    with strategy.scope():
        sums = [keras.metrics.Sum(), keras.metrics.Sum()]
    strategy.run(lambda: sums[replica_id()].update_state(5.0 + replica_id()))
    assert listed([metric.result() for metric in sums]) == [5, 6]


@testing.generate(
    testing.combine(
        strategy=[s for s in named.all_strategies if s not in (named.mirrored_1, named.mirrored_2, named.mirrored_4)]
    )
)
@pytest.mark.every_count(cases="multi_worker_2x2")
def test_a_digit_classifier_learns(strategy):
    (x, y), (test_x, test_y) = datasets.digit_arrays()
    keras.utils.set_random_seed(0)
    with strategy.scope():
        stack = [
            layers.Flatten(),
            layers.Dense(48),
            layers.BatchNormalization(momentum=0.8),
            layers.ReLU(),
            layers.Dropout(0.1),
        ]
        model, optimizer = (
            keras.Sequential([keras.Input((8, 8, 1)), *stack, layers.Dense(10)]),
            keras.optimizers.Adam(0.01),
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    batches = instep.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).repeat().batch(96).take(45)
    loop(strategy, instep.function, model, optimizer, lambda x, y: loss(y, model(x, training=True)), batches)
    assert np.mean(np.argmax(model(test_x), axis=1) == test_y) > 0.9


@on(named.mirrored_3)
def test_a_replica_without_rows_still_resets_its_own_accumulator(strategy, mode):
    with strategy.scope():
        w, optimizer = instep.Variable(0.0), keras.optimizers.SGD(1.0)
        total = instep.Variable(0.0, synchronization="on_read", aggregation="sum")

    def replica_step(x, is_last):
        total.assign_add(instep.value_and_grad(lambda: (w * x).sum() / 8, w, reduce=False)()[1])
        if is_last:
            optimizer.apply([instep.get_replica_context().all_reduce("sum", total.value)], [w])
            total.assign(0.0)

    step = mode(lambda *args: strategy.run(replica_step, args))
    for _ in range(2):
        for index, batch in enumerate(strategy.distribute_dataset([np.ones(6), np.ones(2)])):
            step(batch, index == 1)
    assert_same([w.numpy(), total.numpy()], [-2, 0])


@PAIRS
def test_a_metrics_result_in_a_replica_is_that_of_all_rows(strategy, mode):
    with strategy.scope():
        mean = keras.metrics.Mean()
    step = mode(lambda batch: strategy.run(mean, (batch,)))
    first, second = map(step, strategy.distribute_dataset([np.float32([1, 2, 6]), np.float32([7])]))
    assert_each(strategy, first, 3, 3)
    assert_each(strategy, second, 4, 4)
    assert mean.result() == 4


@LOCAL
def test_summed_gradients_are_not_summed_by_a_variable_or_after_the_step(strategy, mode):
    with strategy.scope():
        w, total = instep.Variable(0.0), instep.Variable(0.0, synchronization="on_read", aggregation="sum")

    def gradient(x):
        return instep.value_and_grad(lambda: w * x, w)()[1]

    x = spread(strategy, 1, 2)
    with pytest.raises(ValueError, match="already summed"):
        strategy.reduce("sum", run(strategy, mode, gradient, x), None)
    with pytest.raises(ValueError, match="already summed"):
        run(strategy, mode, lambda x: total.assign_add(gradient(x)), x)


@LOCAL
def test_freezing_a_layer_takes_effect_between_steps(strategy, mode):
    with strategy.scope():
        stack = [keras.layers.Dense(1, use_bias=False, kernel_initializer="ones") for _ in range(2)]
        model, optimizer = keras.Sequential([keras.Input((1,)), *stack]), keras.optimizers.SGD(0.25)
        optimizer.build(model.trainable_variables)

    def replica_step():
        weights = model.trainable_variables
        optimizer.apply(instep.value_and_grad(lambda: model(jnp.ones((1, 1))).sum(), weights)()[1], weights)

    step = mode(lambda: strategy.run(replica_step))
    for stack[0].trainable in (True, False, True):
        step()
    assert [weight.item() for weight in model.get_weights()] == [0.375, 0]
    assert getattr(step, "trace_count", 2) == 2


@on(named.mirrored_3)
def test_an_error_in_a_replica_without_rows_says_so(strategy, mode):
    (batch,) = strategy.distribute_dataset([np.ones(2)])
    with pytest.raises(ValueError, match="Replica 2 has no rows"):
        run(strategy, mode, jnp.max, batch)
