"""The state of a script's own callbacks, where the script has asked for no backup and so has not listed it."""

import collections
import inspect
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.errors import InputError
from instep.base.frames import is_users_module
from instep.checkpoint import kinds

import jax
import keras
import numpy as np

_KERAS_OWN = ("_model", "params", "validation_data")
_VARIABLES = "/variables"  # after a path
_DEPTH = 3  # of the script's own objects and functions
_ITEMS, _VALUES = 64, 4096  # of a longer list or a larger array, so many are followed
_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_CONTAINERS = (list, tuple, set, dict, collections.deque)
_Place = tuple[Any, str | None]  # a namespace and a name in it, or a closure's cell


class CallbackState:
    """Their attributes, and the closures and globals that their code names.

    It holds the plain data that has changed since training began, and the variables of other Keras objects.
    """

    def __init__(self, callbacks: Mapping[str, keras.callbacks.Callback], model: keras.Model) -> None:
        self._callbacks = {
            name: callback
            for name, callback in callbacks.items()
            if (_is_scripts(callback) or isinstance(callback, keras.callbacks.LambdaCallback))
            and not kinds.has_state(callback)
        }
        self._model, self._trained = model, set(map(id, keras_trainer.step_variables(model, "train")))
        self._first = {path: _summary(_read(place)) for path, place in self._places().items()}

    def get_state(self) -> dict[str, Any]:
        state = {}
        for path, place in self._places().items():
            if variables := self._variables_in(value := _read(place)):
                state[f"{path}{_VARIABLES}"] = list(map(keras_state.own_value, variables))
            elif self._first.get(path) != _summary(value) and _is_plain(value):
                state[path] = list(value) if isinstance(value, collections.deque) else value
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """What can be is filled in place, since the script may hold it too."""
        places = self._places()
        for key, value in state.items():
            owner, _, name = (path := key.removesuffix(_VARIABLES)).rpartition(".")
            place = places.get(path) or (vars(self._callbacks[owner]) if owner in self._callbacks else {}, name)
            self._first.pop(path, None)
            if path == key:
                _write(place, value) if not _fill(_read(place), value) else None
            elif len(variables := self._variables_in(_read(place))) == len(value):
                for variable, own in zip(variables, value, strict=True):
                    variable.assign(own)
            else:
                raise InputError(
                    f"{path} held variables when training was broken off, and cannot get them back, since it is made "
                    "later. Make it by on_train_begin, or give the callback get_state() and set_state(state)."
                )

    def _variables_in(self, value: Any) -> list[keras.Variable]:
        members = value if isinstance(value, list | tuple) and value and isinstance(value[0], kinds.OWNERS) else [value]
        owners = [own for own in members if isinstance(own, kinds.OWNERS) and own is not self._model]
        return [own for owner in owners for own in kinds.variables_of(owner) if id(own) not in self._trained]

    def _places(self) -> dict[str, _Place]:
        seen = set[Any]()
        return dict(found for name, own in self._callbacks.items() for found in _inside(name, own, _DEPTH, seen))


def _inside(path: str, owner: Any, depth: int, seen: set[Any]) -> Iterator[tuple[str, _Place]]:
    """The places of an object or a function, and of those that it leads to."""
    places: list[tuple[str, _Place]] = []
    if isinstance(owner, types.FunctionType):
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        places += [(name, (cell, None)) for name, cell in cells]
        places += [(name, (owner.__globals__, name)) for name in _names(owner.__code__) if name in owner.__globals__]
    else:
        places += [(name, (vars(owner), name)) for name in list(vars(owner)) if name not in _KERAS_OWN]
        for kind in (kind for kind in type(owner).__mro__ if is_users_module(kind.__module__)):
            for name, method in vars(kind).items():
                if isinstance(method, types.FunctionType) and name != "__init__":
                    yield from _inside(f"{path}.{name}()", method, depth, seen)
    for name, place in places:
        if (key := (id(place[0]), place[1])) in seen:
            continue
        seen.add(key)
        if not _is_scripts(value := _read(place)):
            yield f"{path}.{name}", place
        elif depth and id(value) not in seen:
            seen.add(id(value))
            yield from _inside(f"{path}.{name}", value, depth - 1, seen)


def _names(code: types.CodeType) -> list[str]:
    inner = (name for own in code.co_consts if isinstance(own, types.CodeType) for name in _names(own))
    return [*code.co_names, *inner]


def _is_scripts(value: Any) -> bool:
    """Whether it is a function or an object of the script's own, and no library's. Data has a position of its own."""
    if isinstance(value, (*kinds.OWNERS, keras.utils.PyDataset, type)) or not hasattr(value, "__dict__"):
        return False
    module = inspect.getmodule(value if isinstance(value, types.FunctionType) else type(value))
    is_installed = "-packages" in (getattr(module, "__file__", None) or "")
    return isinstance(value, types.SimpleNamespace) or (
        module is not None and is_users_module(module.__name__) and not is_installed
    )


def _read(place: _Place) -> Any:
    if place[1] is not None:
        return place[0].get(place[1])
    try:
        return place[0].cell_contents
    except ValueError:  # It has not been set yet.
        return None


def _write(place: _Place, value: Any) -> None:
    if place[1] is None:
        place[0].cell_contents = value
    else:
        place[0][place[1]] = value


def _fill(present: Any, value: Any) -> bool:
    are_arrays = isinstance(present, np.ndarray) and isinstance(value, np.ndarray) and present.flags.writeable
    if are_arrays and (present.shape, present.dtype) == (value.shape, value.dtype):
        present[...] = value
        return True
    if isinstance(present, list | collections.deque) and isinstance(value, list):
        present.clear()
        present.extend(value)
        return True
    if isinstance(present, MutableMapping) and isinstance(value, dict):
        present.clear()
        for key in value:  # A Counter's `update` would add.
            present[key] = value[key]
        return True
    return False


def _summary(value: Any) -> Any:
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return id(value), value.flat[:: value.size // _VALUES | 1].tobytes()
    if isinstance(value, _CONTAINERS):
        members = value if isinstance(value, list | tuple) else list(_members(value))
        return len(value), list(map(_summary, members[:: -(len(value) // _ITEMS | 1)]))
    return id(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, _CONTAINERS):
        return all(_is_plain(own) and not isinstance(own, collections.deque) for own in _members(value))
    return isinstance(value, (*_SCALARS, jax.Array)) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc")


def _members(value: Any) -> Any:
    return value.items() if isinstance(value, dict) else value
