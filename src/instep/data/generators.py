"""Find the random generator objects from which a user's input code may draw, and the settings that it reads."""

import random
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import keras_data
from instep.base.closures.inventory import Inventory
from instep.base.closures.reach import Items

import keras
import numpy as np

_KINDS = (np.random.Generator, np.random.RandomState, random.Random, keras.random.SeedGenerator)
_SETTINGS = (int, float, str, type(None), np.generic, np.ndarray, np.random.Generator)


class Generators(dict[str, Any]):
    """Each by one path that leads to it. Any other path finds it too, since a checkpoint may hold another."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        paths: dict[int, str] = {}
        for path, own in inventory.found().items():
            for step, generator in _generators_in(own).items():
                self[paths.setdefault(id(generator), path + step)] = generator

    def __missing__(self, path: str) -> Any:
        holder, slash, step = path.rpartition("/")
        in_layer = _generators_in(self._inventory.at(holder)).get(slash + step)
        if (found := in_layer or _generators_in(self._inventory.at(path)).get("")) is None:
            raise KeyError(path)
        return found


class Surroundings:
    """What functions and objects reach through closures, globals and attributes. A search lasts until that changes."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._roots = roots
        self._latest: Inventory | None = None

    def generators(self) -> Generators:
        """The random generator objects."""
        return Generators(self._inventory())

    def settings(self) -> Items:
        """The numbers, texts and arrays, such as the number of an epoch, for comparing them later."""
        return Items(self._inventory().values(_SETTINGS))

    def _inventory(self) -> Inventory:
        if self._latest is None or not self._latest.is_current():
            self._latest = Inventory(self._roots, (*_KINDS, keras.Layer))
        return self._latest


def _generators_in(value: Any) -> dict[str, Any]:
    """A generator itself or a layer's, by the rest of the path. A model's are saved with its variables."""
    if not isinstance(value, keras.Layer):
        return {"": value} if isinstance(value, _KINDS) and not isinstance(value, random.SystemRandom) else {}
    is_model = value.trainable_weights or getattr(value, "compiled", False)
    return {} if is_model else {f"/{number}": own for number, own in enumerate(keras_data.seed_generators_of(value))}
