"""Train, and note the time of each epoch's end. Arguments: a model of run.py, and `shard`."""

import sys
import time

import instep

import keras
import keras_models
import numpy as np
import workload

NAME = sys.argv[1]
ROWS = workload.BATCH * {"mlp": 200, "cnn": 20, "resnet20": 8}[NAME]


def note(epoch, logs):
    if strategy.is_chief:
        with open("ends", "a") as log:
            log.write(f"{time.time()}\n")


strategy = instep.create_strategy(shard=sys.argv[2])
with strategy.scope():
    model = keras_models.build(keras, NAME)
dice = np.random.default_rng(0)
x, y = dice.random((ROWS, *workload.SHAPES[NAME]), "float32"), dice.integers(10, size=ROWS, dtype="int32")
model.fit(x, y, workload.BATCH, epochs=10**6, verbose=0, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=note)])
