"""`fit` with steps of the user's own, in TensorFlow's style and in JAX's."""

import functools

import instep
from instep import testing
from instep.testing import strategies as named

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import Stage, exercised, normal, table
from scenarios.spreads import spread

SHARDED = [
    testing.NamedStrategy(kind, functools.partial(spread, kind, count), cpus=count)
    for kind, count in (("parameters", 2), ("mesh", 4))
]
STRATEGIES = testing.generate(
    testing.combine(strategy=[named.mirrored_3, named.central_storage, named.multi_worker_2x1, *SHARDED])
)


def critic_loss(real_scores, fake_scores):
    return jnp.mean(jax.nn.softplus(-real_scores)) + jnp.mean(jax.nn.softplus(fake_scores))


class Gan(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator = keras.Sequential([keras.Input((2,)), layers.Dense(4, "tanh"), layers.Dense(3)])
        self.critic = keras.Sequential([keras.Input((3,)), layers.Dense(4, "tanh"), layers.Dense(1)])
        self.seeds, self.tracker = keras.random.SeedGenerator(1), keras.metrics.Mean(name="critic")

    def compile(self, **options):
        super().compile(**options)
        self.critic_optimizer, self.generator_optimizer = (
            keras.optimizers.Adam(0.05),
            keras.optimizers.SGD(0.1, momentum=0.5),
        )

    @property
    def metrics(self):
        return [self.tracker]


class TensorFlowGan(Gan):
    def train_step(self, real):
        noise = keras.random.normal((len(real), 2), seed=self.seeds)
        weights = self.critic.trainable_variables
        loss, grads = instep.value_and_grad(
            lambda: critic_loss(self.critic(real), self.critic(self.generator(noise))), weights
        )()
        self.critic_optimizer.apply(grads, weights)
        weights = self.generator.trainable_variables
        _, grads = instep.value_and_grad(lambda: -self.critic(self.generator(noise)).mean(), weights)()
        self.generator_optimizer.apply(grads, weights)
        self.tracker.update_state(loss)
        return {"critic": self.tracker.result()}


def by_hand(gan, batches):
    """The same training with jax.grad and Keras's stateless calls. It returns the mean loss."""
    losses = []
    for real in batches:
        noise = keras.random.normal((len(real), 2), seed=gan.seeds)

        def critic(weights, real=real, noise=noise):
            return critic_loss(*(gan.critic.stateless_call(weights, [], x)[0] for x in (real, gan.generator(noise))))

        loss, grads = jax.value_and_grad(critic)([v.value for v in gan.critic.trainable_variables])
        gan.critic_optimizer.apply(grads, gan.critic.trainable_variables)
        weights = [v.value for v in gan.generator.trainable_variables]
        grads = jax.grad(lambda w, noise=noise: -gan.critic(gan.generator.stateless_call(w, [], noise)[0]).mean())(
            weights
        )
        gan.generator_optimizer.apply(grads, gan.generator.trainable_variables)
        losses.append(loss)
    return np.mean(losses)


@STRATEGIES
@pytest.mark.every_count(cases="(multi_worker|central_storage|parameters)")
def test_a_gan_in_tensorflows_style(strategy):
    real = normal(11, 3)
    keras.utils.set_random_seed(0)
    with strategy.scope():
        gan = TensorFlowGan()
        gan.compile()
    history = gan.fit(real, batch_size=6, epochs=2, shuffle=False, verbose=0).history
    keras.utils.set_random_seed(0)
    reference = Gan()
    reference.compile()
    assert_same(history, {"critic": [by_hand(reference, [real[:6], real[6:]]) for _ in range(2)]})
    assert_same(gan.get_weights(), reference.get_weights())


class Guide(keras.Sequential):
    """The steps of Keras's guide for TensorFlow, with value_and_grad in place of the tape."""

    def train_step(self, data):
        x, y = data

        def loss_fn():
            predicted = self(x, training=True)
            return self.compute_loss(y=y, y_pred=predicted), predicted

        (loss, predicted), grads = instep.value_and_grad(loss_fn, self.trainable_variables, has_aux=True)()
        self.optimizer.apply(grads, self.trainable_variables)
        self.metrics[0].update_state(loss, sample_weight=len(x))
        return self.compute_metrics(x, y, predicted)


class Delegating(keras.Sequential):
    def train_step(self, data):
        return super().train_step(data)

    def test_step(self, data):
        return super().test_step(data)


@pytest.mark.parametrize(("kind", "options"), [(Guide, {}), (Guide, {"run_eagerly": True}), (Delegating, {})])
@pytest.mark.every_count(cases="Guide-options1")
def test_a_tensorflow_style_step_equals_the_stock_one(kind, options):
    results = []
    for stage, cls in ((Stage(mirrored(4), None), kind), (Stage(None, None), keras.Sequential)):
        keras.utils.set_random_seed(0)
        with stage.scope():
            stack = [
                layers.Dense(4, kernel_regularizer="l2"),
                layers.BatchNormalization(synchronized=True),
                layers.Dropout(0.2),
            ]
            model = cls([keras.Input((3,)), *stack, layers.Dense(2)])
            model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", metrics=["mae"], **options)
        halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
        results.append(exercised(model, *table(9), 6, shuffle=False, validation_data=table(6), callbacks=[halve]))
    assert_same(*results)
