"""What the contenders with parameter servers train. `keras` is Keras 3 or tf_keras."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

BATCH, STEPS, EPOCHS = 128, 300, 4  # The first epoch warms up.
ROWS, WIDTH, LOOKUPS = 1_000_000, 64, 8


def data(name: str, rows: int = ROWS) -> tuple[np.ndarray, np.ndarray]:
    generator, count = np.random.default_rng(0), BATCH * STEPS
    labels = generator.integers(0, 10, count, "int32")
    if name == "mlp":
        return generator.random((count, 784), "float32"), labels
    return generator.integers(0, rows, (count, LOOKUPS), "int32"), labels


def build(keras: Any, optimizers: Any, name: str, rows: int = ROWS) -> Any:
    layers = keras.layers
    if name == "mlp":
        body = [keras.Input((784,)), layers.Dense(512, "relu"), layers.Dense(512, "relu")]
    else:
        table = layers.Embedding(rows, WIDTH)
        body = [keras.Input((LOOKUPS,), dtype="int32"), table, layers.Flatten(), layers.Dense(64, "relu")]
    model = keras.Sequential([*body, layers.Dense(10)])
    optimizer = optimizers.SGD(0.01, momentum=0.9) if name == "mlp" else optimizers.Adagrad(0.01)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def measure(keras: Any, model: Any, **inputs: Any) -> None:
    """Time whole epochs of `fit`, and write the figures in the folder on the command line."""
    began, ended = [], []
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: began.append(time.perf_counter()),
        on_epoch_end=lambda *_: ended.append(time.perf_counter()),
    )
    history = model.fit(**inputs, epochs=EPOCHS, callbacks=[clock], verbose=0)
    assert int(np.asarray(model.optimizer.iterations)) == STEPS * EPOCHS and np.isfinite(history.history["loss"][-1])
    rate = STEPS / statistics.median(np.subtract(ended, began)[1:])
    Path(sys.argv[2], "result.json").write_text(json.dumps({"steps_per_second": rate}), encoding="utf-8")
