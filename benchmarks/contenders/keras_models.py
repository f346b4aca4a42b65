"""The models and their training, for Keras 3 or tf_keras: `keras` is whichever the contender uses."""

import functools
import math
from typing import Any

import workload


def build(keras: Any, name: str) -> Any:
    """The compiled model."""
    keras.mixed_precision.set_global_policy("mixed_bfloat16" if workload.IS_MIXED else "float32")
    inputs = keras.Input(workload.SHAPES[name], dtype=workload.WHOLE_NUMBERS.get(name, (0, "float32"))[1])
    bodies = {"cnn": _cnn, "resnet20": _resnet20, "resnet50": _resnet50}
    bodies |= {own: functools.partial(_transformer, *sizes) for own, sizes in workload.TRANSFORMERS.items()}
    bodies |= {"lstm": _lstm, "recommender": _recommender}
    body = bodies.get(name) or functools.partial(_mlp, widths=workload.HIDDEN.get(name))
    model = keras.Model(
        inputs, _gpt2(keras, inputs) if name == "gpt2" else keras.layers.Dense(10)(body(keras.layers, inputs))
    )
    if name == "recommender":  # Of tf_keras's two, the older one alone updates only the rows that were used.
        optimizer = (keras.optimizers.legacy if keras.__name__ == "tf_keras" else keras.optimizers).Adagrad(
            workload.RATE
        )
    else:
        optimizer = keras.optimizers.SGD(workload.RATE, momentum=workload.MOMENTUM)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def measure(keras: Any, model: Any, run: workload.Run, worker: int, **data: Any) -> None:
    """Time plain `model.fit(**data)`: one step, and then whole epochs."""
    model.fit(**{**data, "steps_per_epoch": 1}, verbose=0)
    run.first_step_done()
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=run.begin_epoch, on_epoch_end=run.end_epoch)
    history = model.fit(**data, epochs=workload.EPOCHS, callbacks=[clock], verbose=0)
    parameters = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    run.report(worker, parameters, float(history.history["loss"][-1]))


def custom_step(instep: Any, strategy: Any, model: Any, with_run: bool = True) -> Any:
    """The same training as a compiled step of a custom loop, on each replica or on the global batch."""

    def replica_step(x: Any, y: Any) -> Any:
        weights = model.trainable_variables
        loss, grads = instep.value_and_grad(lambda: model.loss(y, model(x, training=True)), weights)()
        model.optimizer.apply(grads, weights)
        return loss

    if not with_run:
        return instep.function(lambda batch: replica_step(*batch))
    return instep.function(lambda batch: strategy.reduce("sum", strategy.run(replica_step, batch), axis=None))


def _mlp(layers: Any, x: Any, widths: list[int]) -> Any:
    for width in widths:
        x = layers.Dense(width, activation="relu")(x)
    return x


def _lstm(layers: Any, tokens: Any) -> Any:
    return layers.LSTM(workload.UNITS)(layers.Embedding(workload.TOKENS, workload.WIDTH)(tokens))


def _recommender(layers: Any, items: Any) -> Any:
    return _mlp(layers, layers.Flatten()(layers.Embedding(*workload.TABLE)(items)), workload.RANKER)


def _cnn(layers: Any, x: Any) -> Any:
    for filters in (32, 64):
        x = layers.MaxPooling2D()(layers.Conv2D(filters, 5, padding="same", activation="relu")(x))
    return layers.Dense(1024, activation="relu")(layers.Flatten()(x))


def _convolve(layers: Any, x: Any, filters: int, size: int, stride: int) -> Any:
    return layers.BatchNormalization()(layers.Conv2D(filters, size, stride, padding="same", use_bias=False)(x))


def _resnet50(layers: Any, x: Any) -> Any:
    convolve = functools.partial(_convolve, layers)
    x = layers.MaxPooling2D(3, 2, "same")(layers.ReLU()(convolve(layers.Rescaling(1 / 255)(x), 64, 7, 2)))
    for filters, blocks in workload.STAGES:
        for block in range(blocks):
            stride = 2 if filters > 64 and not block else 1
            shortcut = x if block else convolve(x, 4 * filters, 1, stride)
            x = layers.ReLU()(convolve(layers.ReLU()(convolve(x, filters, 1, 1)), filters, 3, stride))
            x = layers.ReLU()(layers.Add()([convolve(x, 4 * filters, 1, 1), shortcut]))
    return layers.GlobalAveragePooling2D()(x)


def _resnet20(layers: Any, x: Any) -> Any:
    convolve = functools.partial(_convolve, layers)
    x = layers.ReLU()(convolve(x, 16, 3, 1))
    for filters in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = filters // x.shape[-1]
        shortcut = x if stride == 1 else convolve(x, filters, 1, stride)
        x = convolve(layers.ReLU()(convolve(x, filters, 3, stride)), filters, 3, 1)
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    return layers.GlobalAveragePooling2D()(x)


def _with_positions(layers: Any, x: Any) -> Any:
    class Positions(layers.Layer):
        def build(self, shape: Any) -> None:
            self.table = self.add_weight(name="table", shape=tuple(shape[1:]), initializer="zeros")

        def call(self, x: Any) -> Any:
            return x + self.table

    return Positions()(x)


def _gpt2(keras: Any, tokens: Any) -> Any:
    layers, (count, width, blocks, heads) = keras.layers, workload.GPT2.values()
    embedding = layers.ReversibleEmbedding(count, width)
    x = _with_positions(layers, embedding(tokens))
    for _ in range(blocks):
        normalised = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, width // heads)(normalised, normalised, use_causal_mask=True)
        hidden = keras.ops.gelu(layers.Dense(4 * width)(layers.LayerNormalization()(x)), approximate=True)
        x = x + layers.Dense(width)(hidden)
    return embedding(layers.LayerNormalization()(x), reverse=True)


def _transformer(width: int, blocks: int, layers: Any, tokens: Any) -> Any:
    heads = workload.HEADS
    x = _with_positions(layers, layers.Embedding(workload.TOKENS, width)(tokens))
    for _ in range(blocks):
        normalised = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(heads, width // heads)(normalised, normalised)
        x = x + layers.Dense(width)(layers.Dense(4 * width, activation="gelu")(layers.LayerNormalization()(x)))
    return layers.GlobalAveragePooling1D()(x)
