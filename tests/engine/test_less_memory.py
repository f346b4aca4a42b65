"""`micro_batch` and `remat` save memory, and leave the numbers those of one device."""

import re

import instep
from engine.parts import compiled_programs, loop, twins, use_small_buckets
from engine.transformer import fitted, tokens, transformer

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import assert_same, mirrored
from keras import layers, ops
from scenarios.parts import labels, normal


def recurrent():
    stack = [layers.Embedding(6, 4, mask_zero=True), layers.GRU(3, recurrent_dropout=0.3, dropout=0.2), layers.Dense(2)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *stack]), labels(6, 11, 5)


def convolutional():
    stack = [layers.RandomFlip(), layers.Conv2D(3, 2), layers.MaxPool2D(), layers.DepthwiseConv2D(1), layers.Flatten()]
    noise = [layers.GroupNormalization(2), layers.GaussianNoise(0.1), layers.Dense(2)]
    return keras.Sequential([keras.Input((5, 5, 2)), *stack, *noise]), normal(11, 5, 5, 2)


class Branching(layers.Dense):
    def call(self, x):
        x = ops.cond(ops.sum(self.bias) < 1, lambda: super(Branching, self).call(x), lambda: x)
        return jax.lax.fori_loop(0, 2, lambda _, own: jnp.tanh(own @ self.kernel.value), x)


def branching():
    return keras.Sequential([keras.Input((2,)), Branching(2)]), normal(11, 2)


def root_of_the_mean(y, predicted):
    return ops.sqrt(ops.mean((y - predicted) ** 2))


def picked_by_row_number(y, predicted):
    return -jax.nn.log_softmax(predicted)[jnp.arange(len(y)), y.argmax(1)]


@pytest.mark.parametrize(
    ("make", "loss", "replicas", "rows"),
    [
        (recurrent, "mse", 2, 2),
        (convolutional, root_of_the_mean, 3, 1),
        (branching, picked_by_row_number, 1, 3),
    ],
)
def test_slices_equal_the_whole_batch(make, loss, replicas, rows):
    model, x, stock, _ = twins(mirrored(replicas, micro_batch=rows, remat=True), make)
    found = []
    for own in (model, stock):
        own.compile(keras.optimizers.SGD(0.1), loss, metrics=["mae", keras.metrics.CosineSimilarity()])
        history = own.fit(x, normal(11, 2), batch_size=11, epochs=2, shuffle=False, verbose=0).history
        found.append([history, own.get_weights(), own.predict(x, verbose=0)])
    assert_same(*found)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_loop_with_run_is_sliced_on_each_replica(monkeypatch, replicas):
    programs = compiled_programs(monkeypatch)
    strategy = mirrored(replicas, micro_batch=2, remat=True, shard="parameters")

    def make():
        stack = [layers.Dense(5, "tanh"), layers.Dropout(0.3), layers.Dense(5, "tanh"), layers.Dense(2)]
        return keras.Sequential([keras.Input((3,)), *stack]), keras.optimizers.SGD(0.1)

    model, optimizer, stock, stock_optimizer = twins(strategy, make)
    x, y, mse = normal(9, 3), normal(9, 2), keras.losses.MeanSquaredError()
    (loss,) = loop(strategy, instep.function, model, optimizer, lambda x, y: mse(y, model(x, training=True)), [(x, y)])
    stock.compile(stock_optimizer, mse)
    assert_same([loss, model.get_weights()], [stock.train_on_batch(x, y), stock.get_weights()])
    assert " while(" in programs[0].as_text()


def contrastive(y, predicted):
    return -ops.diagonal(ops.log_softmax(predicted @ predicted.T))


@pytest.mark.parametrize(
    ("stack", "loss", "place"),
    [
        (lambda: [layers.Dense(4), layers.BatchNormalization(name="norm"), layers.Dense(2)], "mse", "norm"),
        (lambda: [layers.BatchNormalization(name="first"), layers.Dense(2)], "mse", "first"),
        (lambda: [layers.Dense(2)], contrastive, "contrastive"),
    ],
)
def test_a_model_whose_rows_interact_is_refused_before_it_changes(stack, loss, place):
    with mirrored(2, micro_batch=2).scope():
        model = keras.Sequential([keras.Input((3,)), *stack()])
        model.compile("sgd", loss)
    before = model.get_weights()
    with pytest.raises(ValueError, match=f"rows interact in \\S*{place} .*Leave micro_batch out"):
        model.fit(normal(8, 3), normal(8, 2), verbose=0)
    assert_same(model.get_weights(), before, rtol=0, atol=0)


def test_a_step_that_cannot_use_the_options_says_so():
    with mirrored(1, micro_batch=1).scope():
        weight = instep.Variable(1.0)
    step = instep.function(lambda x: weight.assign(instep.value_and_grad(lambda: (weight * x).sum(), [weight])()[1][0]))
    with pytest.warns(
        UserWarning, match="gets no batch from strategy.distribute_dataset, so it runs without micro_batch"
    ):
        step(np.ones(4, "float32"))
    assert weight.numpy() == 4


def test_frozen_batch_normalisation_does_not_mix_rows():
    def make():
        stack = [layers.Dense(4), layers.BatchNormalization(trainable=False), layers.Dense(2)]
        model = keras.Sequential([keras.Input((3,)), *stack])
        model.compile("sgd", "mse")
        return [model]

    batch = normal(8, 3), normal(8, 2)
    assert_same(*([own.train_on_batch(*batch), own.get_weights()] for own in twins(mirrored(2, micro_batch=1), make)))


def temporaries(monkeypatch, strategy, make, *batch):
    """The bytes on a device that XLA plans for one step, beyond its inputs and outputs."""
    programs = compiled_programs(monkeypatch)
    with strategy.scope():
        model = make()
    model.train_on_batch(*batch)
    return programs[-1].memory_analysis().temp_size_in_bytes


def test_each_option_saves_most_of_the_activations(monkeypatch):
    def make():
        x = start = keras.Input((8,))
        for _ in range(8):
            x = x + layers.Dense(8)(layers.Dense(256, "tanh")(x))
        model = keras.Model(start, x)
        model.compile("sgd", "mse")
        return model

    batch, hidden = (normal(2048, 8), normal(2048, 8)), 8 * 1024 * 256 * 4
    assert temporaries(monkeypatch, mirrored(2), make, *batch) > hidden
    assert temporaries(monkeypatch, mirrored(2, remat=True), make, *batch) < 0.5 * hidden
    assert temporaries(monkeypatch, mirrored(2, micro_batch=128), make, *batch) < 0.5 * hidden


class Tower(layers.Layer):
    """Sixteen layers, each with a kernel of 64 x 64."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        shapes = [(16, 64, 64)] if how == "scan" else [(64, 64)] * 16
        self.kernels = [self.add_weight(shape, keras.initializers.RandomNormal(0, 0.1)) for shape in shapes]

    def call(self, x):
        def run(x, kernels):
            for kernel in kernels:
                x = x + jnp.tanh(x @ kernel)
            return x

        kernels = [kernel.value for kernel in self.kernels]
        if self.how == "scan":
            return jax.lax.scan(lambda own, kernel: (run(own, [kernel]), None), x, kernels[0])[0]
        return (keras.remat(run) if self.how == "keras.remat" else run)(x, kernels)


@pytest.mark.parametrize(("how", "replicas"), [("scan", 4), ("scan", 3), ("keras.remat", 4), ("micro_batch", 4)])
def test_sharded_weights_are_gathered_layer_by_layer(monkeypatch, how, replicas):
    use_small_buckets(monkeypatch, 2**12)

    def make():
        model = keras.Sequential([keras.Input((64,)), Tower(how)])
        model.compile(keras.optimizers.SGD(0.01), "mse")
        return [model]

    programs = compiled_programs(monkeypatch)
    strategy = mirrored(replicas, shard="parameters", micro_batch=1 if how == "micro_batch" else None)
    batch = normal(2 * replicas, 64), normal(2 * replicas, 64)
    assert_same(*([own.train_on_batch(*batch), own.get_weights()] for own in twins(strategy, make)))
    assert programs[0].memory_analysis().temp_size_in_bytes < 16 * 64 * 64 * 4


def test_bfloat16_is_gathered_as_such_over_float32_weights():
    strategy = mirrored(4, shard="parameters")
    with strategy.scope():
        model = keras.Sequential([keras.Input((64,)), layers.Dense(64, dtype="mixed_bfloat16", use_bias=False)])
    batch = next(iter(strategy.distribute_dataset([normal(8, 64)])))
    step = instep.function(lambda x: instep.value_and_grad(lambda: model(x).sum(), model.weights)()[0])
    gathers = [
        line for line in step.export("cuda", batch).mlir_module().splitlines() if "all_gather" in line and "->" in line
    ]
    assert model.weights[0].dtype == "float32"
    assert len(gathers) == 1
    assert gathers[0].rpartition("->")[2].split()[0] == "tensor<4x1024xbf16>"


def test_the_base_weights_of_lora_get_no_gradient_and_no_state(monkeypatch):
    def make():
        model = transformer(dropout=0)
        for weight in model.weights:
            weight.trainable = False
        for layer in model._flatten_layers():
            if layer.name in ("query", "value", "wide"):
                layer.enable_lora(2, lora_alpha=3, b_initializer="uniform")
        model.compile(keras.optimizers.Adam(0.01), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return [model]

    programs = compiled_programs(monkeypatch)
    model, stock = twins(mirrored(2, shard="parameters"), make)
    assert_same(fitted(model, *tokens(4), batch_size=4), fitted(stock, *tokens(4), batch_size=4))
    trained = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert sum(np.prod(own.shape) for own in model.optimizer.variables[2:]) == 2 * trained
    sent = re.findall(r"= f32\[1,(\d+)\]\S* reduce-scatter\(", programs[0].as_text())
    assert 0 < 2 * sum(map(int, sent)) <= trained


def test_flags_stay_flags_in_keras_own_remat_scope():
    def make(scope):
        keras.utils.set_random_seed(0)
        with mirrored(2, remat=True).scope(), scope:
            embedding, start = layers.ReversibleEmbedding(7, 4), keras.Input((3,), dtype="int32")
            model = keras.Model(start, embedding(embedding(start), reverse=True))
            model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return [model.train_on_batch(labels(7, 4, 3), labels(6, 4, 3)), model.get_weights()]

    assert_same(make(keras.RematScope("full")), make(keras.RematScope(None)))
