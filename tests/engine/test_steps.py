"""The compiled step: how work is divided, how sums travel, and when the host waits."""

import re

import instep
from engine.parts import before_each_program, collectives
from instep.base.adapters.jaxprs import map_equations

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers
from scenarios.parts import Stage, labels, normal, table


@pytest.fixture
def programs(monkeypatch):
    """The partitioned program of each step that runs."""
    seen = []
    before_each_program(monkeypatch, lambda step, arguments: seen.append(step.lower(*arguments).compile().as_text()))
    return seen


def classifier(strategy, *extra):
    stack = [layers.Conv2D(3, 3), *extra, layers.MaxPooling2D(), layers.Flatten(), layers.Dense(4, "softmax")]
    options = {"loss": "sparse_categorical_crossentropy", "metrics": ["accuracy"]}
    return Stage(strategy, None).compiled(keras.Input((6, 6, 1)), *stack, **options)


@pytest.mark.parametrize("rows", [20, 19])
def test_gradients_loss_and_metrics_share_one_collective(programs, rows):
    classifier(mirrored(4)).train_on_batch(normal(rows, 6, 6, 1), labels(4, rows))
    assert collectives(programs[0]) == ["all-reduce"]
    assert "f32[5,4,4,3]" in programs[0]  # each replica convolves its own five rows
    assert f"f32[{rows},4,4,3]" not in programs[0]


def test_no_sum_is_repeated_for_each_element_of_the_packed_buffer(programs):
    classifier(mirrored(4)).train_on_batch(normal(20, 6, 6, 1), labels(4, 20))
    fused = [body for body in programs[0].split("\n\n") if body.startswith("%fused_computation")]
    assert fused
    assert not [body for body in fused if " reduce(" in body and re.search(r" (concatenate|pad)\(", body)]


def test_an_embedding_gradient_joins_that_collective(programs):
    model = Stage(mirrored(2), None).compiled(keras.Input((3,), dtype="int32"), layers.Embedding(9, 2))
    model.train_on_batch(labels(9, 8, 3), normal(8, 3, 2))
    assert collectives(programs[0]) == ["all-reduce"]


def same_as_one_device(replicas, make_layers, x, y):
    results = []
    for strategy in (mirrored(replicas), None):
        keras.utils.set_random_seed(1)
        model = Stage(strategy, None).compiled(keras.Input(x.shape[1:], dtype=x.dtype.name), *make_layers())
        results.append((model.train_on_batch(x, y), model.get_weights()))
    assert_same(*results)


class Turns(layers.Layer):
    """A loop of `turn(state, item, kernel)` over the time steps."""

    def __init__(self, turn):
        super().__init__()
        self.turn = turn

    def build(self, shape):
        self.kernel = self.add_weight((2, 2))

    def call(self, x):
        kernel = self.kernel.value
        return jax.lax.scan(lambda state, item: (self.turn(state, item, kernel), None), x[:, 0], x.swapaxes(0, 1))[0]


def inner_loop(state, item, kernel):
    return jax.lax.scan(lambda inner, row: (jnp.tanh(inner @ kernel + row), None), state + item, kernel)[0]


@pytest.mark.parametrize(
    ("rows", "make_layers"),
    [
        (9, lambda: [layers.LSTM(2)]),
        (
            8,
            lambda: [layers.Masking(), layers.Bidirectional(layers.GRU(3, return_sequences=True)), layers.SimpleRNN(2)],
        ),
        (9, lambda: [Turns(inner_loop)]),
        (9, lambda: [Turns(lambda state, item, kernel: jnp.tanh(state @ (kernel @ jnp.sin(kernel)) + item))]),
    ],
)
def test_a_recurrent_layer_takes_no_collective_on_each_time_step(programs, rows, make_layers):
    same_as_one_device(3, make_layers, normal(rows, 5, 2), normal(rows, 2))
    (entry,) = (body for body in programs[0].split("\n\n") if body.startswith("ENTRY"))
    assert collectives(programs[0]) == collectives(entry) == ["all-reduce"]


@pytest.mark.parametrize(
    "make_layer", [lambda: layers.LSTM(4, go_backwards=True), lambda: layers.GRU(4), lambda: layers.SimpleRNN(4)]
)
def test_a_recurrent_layer_has_one_product_on_each_time_step_and_one_for_its_gradient(monkeypatch, make_layer):
    def note(equation):
        if equation.primitive.name == "scan":
            products.append(str(equation.params["jaxpr"]).count("dot_general"))
        return [equation]

    products = []
    before_each_program(monkeypatch, lambda step, arguments: map_equations(step.trace(*arguments).jaxpr, note))
    same_as_one_device(2, lambda: [layers.Dense(3), make_layer()], normal(6, 5, 2), normal(6, 4))
    assert products == [1, 1]


def test_a_loop_that_uses_its_sums_gets_them_whole():
    def turn(state, item, kernel):
        return jnp.tanh((state - state.mean(0)) @ kernel + item / jnp.square(item).sum())

    same_as_one_device(3, lambda: [Turns(turn)], normal(7, 5, 2), normal(7, 2))


def test_sorting_a_batch_that_does_not_divide():
    def stack():
        in_a_loop = Turns(lambda state, item, kernel: jnp.sort(state @ kernel + item))
        return [layers.Dense(2), layers.Lambda(jnp.sort), layers.Lambda(jax.checkpoint(jnp.sort)), in_a_loop]

    same_as_one_device(2, stack, normal(7, 3, 2), normal(7, 2))


def test_replica_statistics_add_no_collective(programs):
    model = classifier(mirrored(4, batch_statistics="replica"), layers.BatchNormalization())
    model.train_on_batch(normal(20, 6, 6, 1), labels(4, 20))
    assert collectives(programs[0]) == ["all-reduce"]


def test_global_statistics_add_one_collective_each_way(programs):
    model = classifier(mirrored(4), layers.BatchNormalization())
    model.train_on_batch(normal(20, 6, 6, 1), labels(4, 20))
    assert collectives(programs[0]) == ["all-reduce"] * 3


@pytest.mark.parametrize(("ops", "buffers"), [(instep.NcclAllReduce(2), 2), (instep.ReductionToOneDevice(), 5)])
def test_cross_device_ops_set_the_bucketing(monkeypatch, ops, buffers):
    sums, psum = [], jax.lax.psum
    monkeypatch.setattr(jax.lax, "psum", lambda value, axis: sums.append(value) or psum(value, axis))
    results = []
    for strategy in (mirrored(2, cross_device_ops=ops), None):
        keras.utils.set_random_seed(1)
        model = Stage(strategy, None).compiled()
        results.append((model.train_on_batch(*table(8)), model.get_weights()))
    assert len(sums) == buffers  # unpacked: two kernels, two biases and the loss
    assert_same(*results)


@pytest.mark.parametrize(("rows", "pieces"), [(12, [4, 4, 4]), (10, [4, 3, 3]), (2, [1, 1])])
def test_replica_statistics_normalise_each_piece_by_itself(rows, pieces):
    norm = layers.BatchNormalization(momentum=0.5, epsilon=0.1)
    stage = Stage(mirrored(3, batch_statistics="replica"), None)
    model = stage.compiled(keras.Input((2,)), norm, optimizer=keras.optimizers.SGD(1.0))
    x, y = 5 + 3 * normal(rows, 2), normal(rows, 2, seed=1)
    loss = model.train_on_batch(x, y)

    parts = np.split(x, np.cumsum(pieces)[:-1])
    normalised = np.concatenate([(part - part.mean(0)) / np.sqrt(part.var(0) + 0.1) for part in parts])
    slope = 2 * (normalised - y) / y.size
    gamma, beta = 1 - (slope * normalised).sum(0), -slope.sum(0)
    mean, variance = (np.mean([moment(part, axis=0) for part in parts], axis=0) for moment in (np.mean, np.var))
    assert_same(loss, np.mean((normalised - y) ** 2))
    assert_same(model.get_weights(), [gamma, beta, 0.5 * mean, 0.5 + 0.5 * variance])
    assert_same(model.predict(x, verbose=0), gamma * (x - 0.5 * mean) / np.sqrt(0.6 + 0.5 * variance) + beta)


def test_a_step_is_traced_once_for_each_batch_shape():
    traced = []

    class Counting(layers.Layer):
        def call(self, x, training=False):
            if training:
                traced.append(x.shape[0])
            return x

    model = Stage(mirrored(2), None).compiled(keras.Input((3,)), Counting(), layers.Dense(2))
    slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    for _ in range(2):
        model.fit(*table(19), batch_size=8, epochs=2, validation_data=table(5), callbacks=[slower], verbose=0)
    assert traced == [8, 3]


def test_a_step_reuses_the_memory_of_its_state(programs):
    model = Stage(mirrored(2), None).compiled()
    model.train_on_batch(*table(8))
    assert programs[0].count("-alias)") >= 2 * len(model.trainable_variables)  # each weight and its momentum


def test_logs_reach_the_host_each_step_only_for_a_listener(monkeypatch):
    reads, stock = [], keras.callbacks.CallbackList.on_train_batch_end
    monkeypatch.setattr(keras.callbacks.CallbackList, "on_train_batch_end", lambda *a: reads.append(a) or stock(*a))
    model = Stage(mirrored(2), None).compiled()
    quiet = [keras.callbacks.EarlyStopping("loss"), keras.callbacks.ModelCheckpoint("model.keras")]
    model.fit(*table(24), batch_size=8, callbacks=quiet)
    assert not reads
    model.fit(*table(24), batch_size=8, callbacks=[keras.callbacks.TerminateOnNaN()])
    assert len(reads) == 3


def test_a_generator_may_refill_its_array():
    model = Stage(mirrored(2), None).compiled(keras.Input((1024,)), layers.Identity())
    buffer = np.zeros((64, 1024), "float32")

    def refilled():
        for value in range(20):
            buffer[:] = value
            yield (buffer,)

    np.testing.assert_array_equal(model.predict(refilled(), verbose=0)[128::64, 0], np.arange(2, 20))


def test_a_model_with_averaged_weights_outlives_an_evaluation():
    x, y = table(4)
    model = Stage(mirrored(2), None).compiled(optimizer=keras.optimizers.SGD(use_ema=True))
    model.fit(x, y, verbose=0)
    weights = model.get_weights()
    model.evaluate(x, y, verbose=0)
    assert_same([np.asarray(average) for average in model.optimizer.variables[-4:]], weights)
