"""A job that survives. Interrupt it, and run it again on any number of workers: it prints the same figures.

python examples/resumable.py runs/backup
instep launch --workers 2 --max-restarts 3 examples/resumable.py runs/backup
"""

import sys

import instep

import keras
import numpy as np

strategy = instep.create_strategy()
keras.utils.set_random_seed(0)

x = np.random.normal(size=(20_000, 20)).astype("float32")
y = (x[:, 0] * x[:, 1] > 0).astype("int32")

with strategy.scope():
    model = keras.Sequential(
        [
            keras.Input((20,)),
            keras.layers.Dense(64, activation="tanh"),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(2, activation="softmax"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])

backup = instep.callbacks.BackupAndRestore(sys.argv[1] if sys.argv[1:] else "runs/backup", save_freq=200)
model.fit(x, y, batch_size=128, epochs=20, verbose=2, callbacks=[backup])
loss, accuracy = model.evaluate(x, y, batch_size=1000, verbose=0)
if strategy.is_chief:
    print(f"loss {loss:.3f}, accuracy {accuracy:.3f}")
