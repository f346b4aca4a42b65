"""Layers, losses, optimizers and metrics, above all those that look at more than one row."""

from scenarios.parts import exercised, labels, normal, table, trained

import jax
import keras
import numpy as np
from keras import layers, ops

_FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def batch_normalisation_with_a_last_batch_of_one_row(stage):
    model = stage.compiled(keras.Input((3,)), layers.BatchNormalization(momentum=0.8), layers.Dense(2))
    x, y = table(25)
    return exercised(model, 5 + 10 * x, y, 12)


def dropout_and_noise_follow_the_seed(stage):
    model = stage.compiled(keras.Input((3,)), layers.GaussianNoise(0.2), layers.Dense(8), layers.Dropout(0.5))
    return exercised(model, normal(14, 3), normal(14, 8), 7)


def a_regulariser_counts_once(stage):
    dense = layers.Dense(1, use_bias=False, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(0.1))
    model = stage.compiled(keras.Input((1,)), dense, optimizer=keras.optimizers.SGD(1.0))
    result = trained(model, np.zeros((5, 1)), np.zeros((5, 1)), epochs=1)
    np.testing.assert_allclose(result["weights"][0], 0.8, rtol=1e-6)
    return result


def sample_weights_and_class_weights(stage):
    model = stage.compiled(loss=_FROM_LOGITS, metrics=["accuracy"], weighted_metrics=["accuracy"])
    x, y, weights = normal(14, 3), labels(2, 14), np.arange(14.0) % 3
    return [
        trained(model, x, y, batch_size=7, sample_weight=weights, validation_data=(x, y, weights)),
        trained(model, x, y, batch_size=7, class_weight={0: 0.2, 1: 3.0}),
    ]


def masked_sequences_through_an_embedding_and_an_lstm(stage):
    stack = [layers.Embedding(6, 4, mask_zero=True), layers.LSTM(3, return_sequences=True), layers.Dense(4)]
    model = stage.compiled(keras.Input((5,), dtype="int32"), *stack, loss=_FROM_LOGITS, metrics=["accuracy"])
    x = labels(6, 14, 5) * (np.arange(5) <= np.arange(14)[:, None] % 5)
    return exercised(model, x, labels(4, 14, 5), 7)


def convolutions_of_each_kind(stage):
    model = stage.compiled(
        keras.Input((8, 8, 2)),
        layers.Conv2D(4, 3, strides=2, padding="same", activation="relu"),
        layers.Conv2DTranspose(4, 2, strides=2),
        layers.MaxPooling2D(),
        layers.SeparableConv2D(4, 2),
        layers.Conv2D(2, 2, groups=2),
        layers.GlobalAveragePooling2D(),
    )
    return exercised(model, normal(14, 8, 8, 2), normal(14, 2), 7)


def attention_and_layer_normalisation(stage):
    with stage.scope():
        x = keras.Input((7, 4))  # as long as the batch, so that time can be mistaken for rows
        attended = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 3)(x, x))
        model = keras.Model(x, layers.Dense(2)(attended))
        model.compile(keras.optimizers.SGD(0.05), "mse")
    return exercised(model, normal(14, 7, 4), normal(14, 7, 2), 7)


def a_loss_that_compares_all_rows(stage):
    def contrastive(y, embedded):
        scores = ops.log_softmax(ops.matmul(embedded, ops.transpose(y)))
        return -ops.diagonal(scores) + ops.std(embedded) + 0.1 * ops.max(embedded) + ops.sort(embedded[:, 0])[1]

    return exercised(stage.compiled(loss=contrastive), *table(19), 7)


def summed_losses_and_activity_regularisers(stage):
    dense = layers.Dense(2, activity_regularizer=keras.regularizers.L1(0.1))
    model = stage.compiled(keras.Input((3,)), dense, loss=keras.losses.Huber(reduction="sum"))
    return exercised(model, *table(14), 7)


def clipping_accumulation_and_averaging(stage):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    optimizer = keras.optimizers.AdamW(rate, global_clipnorm=0.3, gradient_accumulation_steps=2, use_ema=True)
    return trained(stage.compiled(optimizer=optimizer), *table(21), batch_size=7)


class _LargestError(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="largest_error")
        self.largest = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.largest.assign(ops.maximum(self.largest, ops.max(ops.abs(y_true - y_pred))))

    def result(self):
        return self.largest.value


def stateful_and_custom_metrics(stage):
    metrics = [keras.metrics.AUC(), keras.metrics.Precision(), keras.metrics.F1Score(threshold=0.5), _LargestError()]
    model = stage.compiled(keras.Input((3,)), layers.Dense(2, "sigmoid"), loss="binary_crossentropy", metrics=metrics)
    result = exercised(model, normal(21, 3), labels(2, 21, 2).astype("float32"), 7)
    return jax.tree.map(np.asarray, result)


def a_loss_as_a_metric_over_many_steps(stage):
    zeros = layers.Dense(1, kernel_initializer="zeros")
    metrics = [keras.losses.MeanSquaredError()]
    model = stage.compiled(keras.Input((1,)), zeros, optimizer=keras.optimizers.SGD(0.0), metrics=metrics)
    result = trained(model, np.ones((1500, 1)), np.ones((1500, 1)), batch_size=5, epochs=1)
    assert result["history"] == {"loss": [1.0], "mean_squared_error": [1.0]}
    return result


def an_overflow_in_one_row_skips_the_step_everywhere(stage):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.125), initial_scale=1024.0)
    dense = layers.Dense(1, kernel_initializer="ones", dtype="mixed_float16")
    model = stage.compiled(keras.Input((1,)), dense, optimizer=optimizer)
    x, y = np.ones((4, 1), "float32"), np.zeros((4, 1), "float32")
    model.train_on_batch(x * [[1], [1], [1], [6e4]], y)
    skipped = [*model.get_weights(), np.asarray(optimizer.dynamic_scale)]
    assert [value.item() for value in skipped] == [1.0, 0.0, 512.0]
    model.train_on_batch(x, y)
    return skipped, model.get_weights()


def bfloat16_trains(stage):
    stack = [layers.Dense(8, "relu", dtype="mixed_bfloat16"), layers.Dense(2, dtype="mixed_bfloat16")]
    model, x = stage.compiled(keras.Input((3,)), *stack), normal(70, 3)
    losses = trained(model, x, x[:, :2], batch_size=7, epochs=5)["history"]["loss"]
    assert losses[-1] < 0.1 * losses[0]
    return [weight.dtype.name for weight in model.get_weights()]


class _Adversarial(keras.Model):
    """It is unbuilt, has a loss of its own, and takes a gradient for the inputs inside its step."""

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(2)

    def call(self, x):
        self.add_loss(ops.var(self.dense(x)))
        return self.dense(x)

    def train_step(self, state, data):
        x, y = data
        slope = jax.grad(lambda x: ((self.stateless_call(state[0], state[1], x)[0] - y) ** 2).mean())(x)
        return super().train_step(state, (x + slope / ops.norm(slope), y))


def an_unbuilt_subclass_with_its_own_step(stage):
    with stage.scope():
        model = _Adversarial()
        model.compile("rmsprop", "mse")
    return exercised(model, *table(14), 7)


def freezing_recompiling_and_loading(stage):
    model, (x, y) = stage.compiled(), table(14)
    first = trained(model, x, y, batch_size=7)
    model.save(stage.folder / "model.keras")
    with stage.scope():
        loaded = keras.models.load_model(stage.folder / "model.keras")
    resumed = trained(loaded, x, y, batch_size=7)
    loaded.layers[0].trainable = False
    loaded.compile("adam", "mae")
    return first, resumed, trained(loaded, x, y, batch_size=7)


def low_rank_adaptation(stage):
    model, (x, y) = stage.compiled(), table(14)
    frozen = np.asarray(model.layers[0].kernel)
    model.layers[0].enable_lora(2)
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return trained(model, x, y, batch_size=7), np.asarray(model.layers[0].kernel) - frozen


class _Preprocessing(keras.Sequential):
    def fit(self, x, y, **options):
        return super().fit(x / 10, y, **options)


def a_subclass_that_overrides_fit(stage):
    with stage.scope():
        model = _Preprocessing([keras.Input((3,)), layers.Dense(2)])
        model.compile("sgd", "mse")
    return trained(model, *table(14), batch_size=7)


class _Gan(keras.Model):
    """Keras's stateless style, in which the model's one optimizer lists the state of both."""

    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(3, "tanh")])
        self.critic = keras.Sequential([keras.Input((3,)), layers.Dense(1)])
        self.seeds = keras.random.SeedGenerator(1)
        self.optimizers = [keras.optimizers.SGD(0.1, momentum=0.5), keras.optimizers.RMSprop(0.05)]
        for optimizer, part in zip(self.optimizers, (self.generator, self.critic), strict=True):
            optimizer.build(part.trainable_variables)
        self.compile(keras.optimizers.SGD())
        self.optimizer._variables.extend(v for optimizer in self.optimizers for v in optimizer.variables)

    def call(self, x):
        return self.critic(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        return y_pred.mean()

    def train_step(self, state, real):
        weights, others, slots, metrics = state
        with keras.StatelessScope(zip(self.non_trainable_variables, others, strict=True)) as scope:
            noise = keras.random.normal((len(real), 2), seed=self.seeds)

        def score(critic, x):
            return self.critic.stateless_call(critic, [], x)[0]

        def critic_loss(generator, critic):
            fake = self.generator.stateless_call(generator, [], noise)[0]
            return jax.nn.softplus(-score(critic, real)).mean() + jax.nn.softplus(score(critic, fake)).mean()

        parts = [weights[:2], weights[2:]]
        loss, (up, down) = jax.value_and_grad(critic_loss, (0, 1))(*parts)
        values = dict(zip(map(id, self.optimizer.variables), slots, strict=True))
        for index, (optimizer, grads) in enumerate(zip(self.optimizers, ([-g for g in up], down), strict=True)):
            own = [values[id(v)] for v in optimizer.variables]
            parts[index], own = optimizer.stateless_apply(own, grads, parts[index])
            values.update(zip(map(id, optimizer.variables), own, strict=True))
        others = [scope.get_current_value(variable) for variable in self.non_trainable_variables]
        return {"critic": loss}, ([*parts[0], *parts[1]], others, list(values.values()), metrics)


def a_gan_with_two_optimizers(stage):
    with stage.scope():
        model = _Gan()
    return trained(model, normal(11, 3), batch_size=6)
