"""What scenarios are made from."""

import contextlib
import importlib
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np


@dataclass
class Stage:
    """Where a scenario runs. All workers share `folder`. The strategy is None under stock Keras."""

    strategy: Any
    folder: Path

    def scope(self):
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def compiled(self, *layers, optimizer=None, loss="mse", **options):
        """A Sequential model, by default from 3 features to 2."""
        with self.scope():
            layers = layers or [keras.Input((3,)), keras.layers.Dense(5, "tanh"), keras.layers.Dense(2)]
            model = keras.Sequential(list(layers))
            model.compile(optimizer or keras.optimizers.SGD(0.05, momentum=0.9), loss, **options)
        return model

    def play(self, scenario):
        self.folder.mkdir(parents=True, exist_ok=True)
        keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(7)
        return scenario(self)


def scenarios_in(group):
    module = importlib.import_module(f"scenarios.{group}")
    functions = inspect.getmembers(module, inspect.isfunction)
    return {name: f for name, f in functions if f.__module__ == module.__name__ and not name.startswith("_")}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


def labels(classes, *shape):
    return np.random.default_rng(shape).integers(0, classes, shape)


def table(rows):
    """Inputs and targets for the default model."""
    return normal(rows, 3), normal(rows, 2)


def in_batches(size, *arrays):
    return [tuple(array[start : start + size] for array in arrays) for start in range(0, len(arrays[0]), size)]


def trained(model, *data, **options):
    """Fit, and return the history and all state."""
    history = model.fit(*data, **{"epochs": 2, "verbose": 0, **options})
    optimizer = [np.asarray(variable) for variable in model.optimizer.variables]
    return {"history": history.history, "epochs": history.epoch, "weights": model.get_weights(), "optimizer": optimizer}


def exercised(model, x, y, batch_size, **options):
    """Fit, evaluate and predict."""
    return {
        **trained(model, x, y, batch_size=batch_size, **options),
        "scores": model.evaluate(x, y, batch_size=batch_size, verbose=0, return_dict=True),
        "predictions": model.predict(x, batch_size=batch_size, verbose=0),
    }
