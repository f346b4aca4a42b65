"""The job that faults.py disturbs: the digits model, shuffled and with dropout. Arguments: fit or loop, and `shard`."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import instep
from instep.tools.zoo import datasets, models

import keras
import numpy as np

EPOCHS, SAVE_EVERY = 12, 15

strategy = instep.create_strategy(shard=sys.argv[2])
keras.utils.set_random_seed(0)
(x, y), _ = datasets.digit_arrays()
batches = instep.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(64)
with strategy.scope():
    model = models.digits_cnn()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])


def note(step):
    if strategy.is_chief:
        with open("steps.log", "a") as log:
            log.write(f"{os.environ['INSTEP_RESTARTS']} {step} {time.time()}\n")


class Notes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.before = epoch * len(batches)

    def on_train_batch_end(self, batch, logs=None):
        note(self.before + batch + 1)


def fit():
    backup = instep.callbacks.BackupAndRestore("backup", SAVE_EVERY)
    return model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[Notes(), backup]).history


def loop():
    def loss_of(x, y):
        return instep.compute_average_loss(keras.losses.sparse_categorical_crossentropy(y, model(x, training=True)))

    def replica_step(x, y):
        loss, gradients = instep.value_and_grad(loss_of, model.trainable_variables)(x, y)
        model.optimizer.apply(gradients, model.trainable_variables)
        return loss

    step = instep.function(lambda batch: strategy.reduce("sum", strategy.run(replica_step, batch), axis=None))
    losses, iterator = [], iter(strategy.distribute_dataset(batches.repeat()))
    with instep.Checkpoint("backup", model=model, iterator=iterator, losses=losses) as checkpoint:
        for number in range((checkpoint.restore() or 0) + 1, EPOCHS * len(batches) + 1):
            losses.append(float(step(next(iterator))))
            note(number)
            checkpoint.save(number, every=SAVE_EVERY)
    return losses


history = {"fit": fit, "loop": loop}[sys.argv[1]]()
state = b"".join(np.asarray(variable).tobytes() for variable in (*model.weights, *model.optimizer.variables))
if strategy.is_chief:
    Path("result.json").write_text(json.dumps([hashlib.sha256(state).hexdigest(), history]))
