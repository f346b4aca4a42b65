"""A small job with dropout, batch statistics and a shuffle, and ways to break it."""

import contextlib
import time

import instep
from instep.training import backup as backups

import keras
import numpy as np
from keras import layers
from scenarios.parts import table

X, Y = table(23)


class Crash(Exception):
    pass


class CrashAt(keras.callbacks.Callback):
    """Raises once that many training steps have ended."""

    def __init__(self, steps):
        super().__init__()
        self.left = steps

    def on_train_batch_begin(self, batch, logs=None):
        if not self.left:
            raise Crash

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1


def compiled(strategy=None, seed=7, width=4, optimizer=None, **options):
    keras.utils.set_random_seed(seed)
    with strategy.scope() if strategy else contextlib.nullcontext():
        model = keras.Sequential(
            [
                keras.Input((3,)),
                layers.Dense(width, "tanh"),
                layers.Dropout(0.3),
                layers.BatchNormalization(),
                layers.Dense(2),
            ]
        )
        model.compile(optimizer or keras.optimizers.Adam(0.05), "mse", metrics=["mae"], **options)
    return model


def outcome(model):
    history = model.history
    return {"weights": model.get_weights(), "history": history.history, "epochs": history.epoch}


def assert_equal(actual, expected):
    """Bit for bit."""
    np.testing.assert_equal(actual, expected)


def backup(save_freq="epoch", **options):
    return instep.callbacks.BackupAndRestore("backup", save_freq, **options)


def forget_earlier_fits():
    """As a new process has."""
    backups._finished.clear()
    backups._diverged.clear()


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
