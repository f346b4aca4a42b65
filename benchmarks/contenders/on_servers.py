"""The jobs of servers.py. The first argument names one."""

import sys
from pathlib import Path

import instep
from instep.tools.zoo.readers.idx import read_split

import async_workload as workload
import keras
import numpy as np


def table(rows: str) -> None:
    strategy = instep.ParameterServerStrategy(variable_partitioner=instep.partitioners.MinSizePartitioner(1 << 20, 2))
    with strategy.scope():
        model = workload.build(keras, keras.optimizers, "embedding", int(rows))
    marks = []

    def mark(*_: object) -> None:
        arrays = sum(task.get("bytes_sent", 0) + task.get("bytes_received", 0) for task in strategy.tasks())
        marks.append(arrays)

    note = keras.callbacks.LambdaCallback(on_epoch_end=mark)
    model.fit(*workload.data("embedding", int(rows)), workload.BATCH, 2, verbose=0, callbacks=[note])
    statuses = [Path(f"/proc/{task['pid']}/status").read_text() for task in strategy.tasks() if task["job"] == "worker"]
    peak = max(int(text.partition("VmHWM:")[2].split()[0]) for text in statuses) / 1024
    size, moved = model.weights[0].value.nbytes / 2**20, np.diff(marks)[0] / workload.STEPS
    print(f"{rows} rows, {size:.0f} MiB: {moved:,.0f} bytes a step. A worker's peak is {peak:.0f} MiB.")


def accuracy(folder: str, seed: str) -> None:
    strategy = instep.create_strategy()
    (x, y), (test_x, test_y) = (read_split(Path(folder), split, (28, 28), 10) for split in ("train", "t10k"))
    keras.utils.set_random_seed(int(seed))
    with strategy.scope():
        layers = [keras.layers.Dense(512, "relu"), keras.layers.Dense(512, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential(
            [keras.Input((28, 28)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), *layers]
        )
        model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, 128, 5, verbose=0)
    score = model.evaluate(test_x, test_y, 500, verbose=0)[1]
    if strategy.is_chief:
        print(f"{type(strategy).__name__}, seed {seed}: {score:.4f}")


class _UntilEnough(keras.callbacks.Callback):
    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        Path("moving").touch()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self.model.stop_training = Path("enough").exists()


def survive() -> None:
    strategy = instep.ParameterServerStrategy(variable_partitioner=instep.partitioners.FixedShardsPartitioner(2))
    with strategy.scope():
        model = workload.build(keras, keras.optimizers, "embedding", 10_000)
    callbacks = [_UntilEnough(), instep.callbacks.BackupAndRestore("backup", 100)]
    epochs = model.fit(*workload.data("embedding", 10_000), workload.BATCH, 10**6, verbose=0, callbacks=callbacks).epoch
    steps, rows = int(model.optimizer.iterations.value), int(model.metrics[0].count.value)
    print(
        f"{len(epochs)} epochs of {workload.STEPS} steps. The optimizer counts {steps}, and the last epoch {rows} rows."
    )
    assert epochs == list(range(len(epochs))) and steps == len(epochs) * workload.STEPS
    assert rows == workload.STEPS * workload.BATCH


{"table": table, "accuracy": accuracy, "survive": survive}[sys.argv[1]](*sys.argv[2:])
