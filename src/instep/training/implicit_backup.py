"""What a backup needs where the script has asked for none: to know the call again, and its callbacks' own state."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.frames import call_site, is_users_module
from instep.checkpoint import kinds
from instep.checkpoint.settings import Settings
from instep.cluster import progress
from instep.data.position import Source
from instep.state.exchange import checksum

import jax
import keras
import numpy as np

ANOTHER_CALL = (
    "this call of fit has other first weights, data or epochs than the one that was broken off, so it starts from its "
    "own beginning. If that is not meant, seed the script, or give fit a BackupAndRestore."
)
_KERAS_OWN = ("_model", "params", "validation_data")
_SHORT = 64  # items. Only the length of anything longer is followed.
_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)


def identify(model: keras.Model, source: Source, epochs: Any, settings: Settings) -> tuple[str, str]:
    """What a call of `fit` has in common with the same call in another start, and what may change with the workers.

    The first includes a weight, so a script that has loaded a model of its own since is not led back.
    """
    weights = sorted(model.trainable_variables, key=lambda own: (own.ndim < 2, math.prod(own.shape)))
    layers = [
        (type(layer).__name__, getattr(vars(layer).get("activation"), "__name__", ""))
        for layer in keras_trainer.all_layers(model)
    ]
    start = [checksum(weight.numpy()) for weight in weights[:1]], progress.now.step
    fixed = call_site(), start, layers, [weight.shape for weight in weights], source.sample(), epochs
    owners = [model, *kinds.optimizers_of(model).values()]
    return _digest(fixed), _digest([source.description, *map(settings.of, owners)])


class Attributes:
    """Those of a script's own callbacks that hold plain data, and have changed since training began."""

    def __init__(self, callbacks: Mapping[str, keras.callbacks.Callback]) -> None:
        self._callbacks = {
            name: callback
            for name, callback in callbacks.items()
            if is_users_module(type(callback).__module__) and not kinds.has_state(callback)
        }
        self._first = {(name, key): _summary(value) for name, key, value in self._items()}

    def get_state(self) -> list[list[Any]]:
        return [
            [name, key, value]
            for name, key, value in self._items()
            if self._first.get((name, key)) != _summary(value) and _is_plain(value)
        ]

    def set_state(self, state: list[list[Any]]) -> None:
        """A list or a dict is filled in place, since the script may hold it too."""
        for name, key, value in (own for own in state if own[0] in self._callbacks):
            self._first.pop((name, key), None)
            present = vars(self._callbacks[name]).get(key)
            if isinstance(present, list) and isinstance(value, list):
                present[:] = value
            elif isinstance(present, dict) and isinstance(value, dict):
                present.clear()
                for item in value:
                    present[item] = value[item]
            else:
                setattr(self._callbacks[name], key, value)

    def _items(self) -> list[tuple[str, str, Any]]:
        everything = ((name, key, value) for name, own in self._callbacks.items() for key, value in vars(own).items())
        return [item for item in everything if item[1] not in _KERAS_OWN]


def _summary(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray) and value.size <= _SHORT**2:
        return value.tobytes()
    if isinstance(value, list | tuple | set | dict):
        return len(value) if len(value) > _SHORT else list(map(_summary, _members(value)))
    return id(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | set | dict):
        return all(map(_is_plain, _members(value)))
    return isinstance(value, (*_SCALARS, jax.Array)) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _members(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else value


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
