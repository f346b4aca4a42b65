"""The digits model, shuffled and with dropout. Arguments: `shard`, epochs, and "backup"."""

import hashlib
import importlib
import json
import os
import sys
import time
from pathlib import Path

import instep

import keras
import numpy as np

ZOO = "instep.zoo" if Path(instep.__file__).with_name("zoo").is_dir() else "instep.tools.zoo"  # the release's first
datasets, models = (importlib.import_module(f"{ZOO}.{name}") for name in ("datasets", "models"))
EPOCHS, SAVE_EVERY = int(sys.argv[2]), 15

Path(f"pid-{os.environ.get('HOST')}").write_text(str(os.getpid()))
strategy = instep.create_strategy(shard=sys.argv[1])
keras.utils.set_random_seed(0)
(x, y), _ = datasets.digit_arrays()
batches = instep.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).batch(64)
with strategy.scope():
    model = models.digits_cnn()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])


def note(step):
    if strategy.is_chief:
        with open("steps", "a") as log:
            log.write(f"{os.environ['INSTEP_RESTARTS']} {step} {strategy.num_workers} {time.time()}\n")


class Notes(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.before = epoch * len(batches)

    def on_train_batch_end(self, batch, logs=None):
        note(self.before + batch + 1)


backup = [instep.callbacks.BackupAndRestore("backup", SAVE_EVERY)] * ("backup" in sys.argv)
history = model.fit(batches, epochs=EPOCHS, shuffle=False, verbose=0, callbacks=[Notes(), *backup]).history
state = b"".join(np.asarray(variable).tobytes() for variable in (*model.weights, *model.optimizer.variables))
if strategy.is_chief:
    Path("result.json").write_text(json.dumps([hashlib.sha256(state).hexdigest(), history]))
