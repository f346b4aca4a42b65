"""Train for an epoch when the file `turn` gives its number. Arguments: a model of run.py, and `shard`."""

import sys
import time
from pathlib import Path

import instep

import keras
import keras_models
import numpy as np
import workload

NAME, TURN = sys.argv[1], Path("turn")
ROWS = workload.BATCH * {"mlp": 300, "cnn": 40, "resnet20": 12}[NAME]


class Turns(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        while int(TURN.read_text() or -1) < epoch:
            time.sleep(0.05)
        self.began = time.perf_counter()

    def on_epoch_end(self, epoch, logs=None):
        if strategy.is_chief:
            with open("seconds", "a") as log:
                log.write(f"{time.perf_counter() - self.began}\n")


strategy = instep.create_strategy(shard=sys.argv[2])
with strategy.scope():
    model = keras_models.build(keras, NAME)
dice = np.random.default_rng(0)
x, y = dice.random((ROWS, *workload.SHAPES[NAME]), "float32"), dice.integers(10, size=ROWS, dtype="int32")
model.fit(x, y, workload.BATCH, epochs=10**6, verbose=0, callbacks=[Turns()])
