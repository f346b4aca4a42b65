"""A job with a shuffle, dropout and batch normalisation, whose model counts how often it has trained on each row.

python program.py (fit | backup | loop) SHARD ROWS EPOCHS

It reads and writes files in $CONTROL. Beyond the step in `allowed` it crawls. `flip-HOST` has it corrupt a variable.
"""

import ctypes
import json
import os
import sys
import time
from pathlib import Path

import instep
from instep.base.adapters import keras_state

import keras
import numpy as np
from keras import layers

KIND, SHARD, ROWS, EPOCHS = *sys.argv[1:3], *map(int, sys.argv[3:5])
BATCH, SAVE_EVERY, CRAWL_SECONDS = 16, 15, 0.1
CONTROL, HOST = Path(os.environ.get("CONTROL", ".")), os.environ.get("HOST", "0")


class Tally(layers.Layer):
    """The last column is the row's number."""

    def build(self, shape):
        self.seen = self.add_weight((ROWS,), "zeros", trainable=False)

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(keras.ops.one_hot(keras.ops.cast(x[:, -1], "int32"), ROWS).sum(0))
        return x[:, :-1]


(CONTROL / f"pid-{HOST}").write_text(str(os.getpid()))
strategy = instep.create_strategy(shard=SHARD)
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(ROWS, 6)).astype("float32")
rows = np.c_[x, np.arange(ROWS, dtype="float32")], np.sin(x[:, :2] + x[:, 2:4])
batches = instep.data.Dataset.from_tensor_slices(rows).shuffle(ROWS).batch(BATCH)
with strategy.scope():
    tally, norm = Tally(), layers.BatchNormalization()
    hidden = layers.Dense(int(os.environ.get("WIDTH", 13)), "tanh")
    model = keras.Sequential([keras.Input((7,)), tally, hidden, layers.Dropout(0.2), norm, layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse")


def after(step):
    if strategy.is_chief:
        with (CONTROL / "steps").open("a") as log:
            log.write(f"{os.environ.get('INSTEP_RESTARTS', 0)} {step} {strategy.num_workers} {time.time()}\n")
    if (order := CONTROL / f"flip-{HOST}").exists() and (words := order.read_text().split()):
        order.unlink()
        # A shard has no second copy to be compared with.
        variable = norm.moving_variance if SHARD == "parameters" else hidden.kernel
        block = keras_state.held(variable).array.block_until_ready().addressable_data(0)
        ctypes.c_uint32.from_address(block.unsafe_buffer_pointer() + 4 * int(words[0])).value ^= 1 << int(words[1])
    if (allowed := CONTROL / "allowed").exists() and step >= int(allowed.read_text() or 0):
        time.sleep(CRAWL_SECONDS)
    time.sleep(float(os.environ.get("SLOW", 0)))


class Notes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.before = epoch * len(batches)

    def on_train_batch_end(self, batch, logs=None):
        after(self.before + batch + 1)

    def on_epoch_end(self, epoch, logs=None):
        logs["miscounted"] = float((tally.seen.numpy() != epoch + 1).sum())


def fit():
    backup = [instep.callbacks.BackupAndRestore("backup", SAVE_EVERY)] if KIND == "backup" else []
    return model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[Notes(), *backup]).history


def loop():
    @instep.function
    def step(batch):
        def loss_of(x, y):
            return keras.ops.mean(keras.losses.mean_squared_error(y, model(x, training=True)))

        loss, gradients = instep.value_and_grad(loss_of, model.trainable_variables)(*batch)
        model.optimizer.apply(gradients, model.trainable_variables)
        return loss

    losses, iterator = [], iter(strategy.distribute_dataset(batches.repeat()))
    with instep.Checkpoint("backup", model=model, iterator=iterator, losses=losses) as checkpoint:
        for number in range((checkpoint.restore() or 0) + 1, EPOCHS * len(batches) + 1):
            losses.append(float(step(next(iterator))))
            after(number)
            checkpoint.save(number, every=SAVE_EVERY)
    return {"loss": losses, "miscounted": [float((tally.seen.numpy() != EPOCHS).sum())]}


history = loop() if KIND == "loop" else fit()
weights = [own.numpy().tolist() for own in (*model.weights, *model.optimizer.variables)]
if strategy.is_chief:
    (CONTROL / "result").write_text(json.dumps({"weights": weights, **history}))
