"""The job that storage.py disturbs, shuffled and with dropout. Arguments: fit or loop, `shard`, and a folder."""

import hashlib
import json
import random
import sys
from pathlib import Path

import instep

import keras
import numpy as np

EPOCHS, SAVE_EVERY = 6, 3
kind, shard, folder = sys.argv[1:]

strategy = instep.create_strategy(shard=shard)
keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(64, 7)).astype("float32")
batches = instep.data.Dataset.from_tensor_slices((x, x[:, :3] ** 2)).shuffle(len(x)).batch(8)
with strategy.scope():
    layers = [keras.layers.Dense(9, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((7,)), *layers])
    model.compile("adam", "mse")


def fit():
    backup = instep.callbacks.BackupAndRestore(folder, SAVE_EVERY)
    return model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[backup]).history


def loop():
    """Its table is large enough to be uploaded in parts, and is filled from Python's global generator."""
    losses, table, iterator = [], np.zeros(4_500_000), iter(batches.repeat())
    with instep.Checkpoint(folder, keep=2, model=model, iterator=iterator, losses=losses, table=table) as checkpoint:
        for number in range((checkpoint.restore() or 0) + 1, EPOCHS * len(batches) + 1):
            losses.append(float(model.train_on_batch(*next(iterator))))
            table[number::1000] += random.random()
            checkpoint.save(number, every=SAVE_EVERY)
    return [losses, hashlib.sha256(table).hexdigest()]


history = {"fit": fit, "loop": loop}[kind]()
state = b"".join(np.asarray(variable).tobytes() for variable in (*model.get_weights(), *model.optimizer.variables))
if strategy.is_chief:
    Path("result.json").write_text(json.dumps([hashlib.sha256(state).hexdigest(), history]))
