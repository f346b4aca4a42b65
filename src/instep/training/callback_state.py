"""The state of a script's own callbacks, where the script has asked for no backup and so has not listed it."""

import collections
import inspect
import types
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.closures.bytecode import names_in
from instep.base.closures.reach import Binding, is_installed
from instep.base.errors import InputError
from instep.base.frames import is_users_module
from instep.checkpoint import kinds

import jax
import keras
import numpy as np

_KERAS_OWN = ("_model", "params", "validation_data")
_VARIABLES, _BARE = "/variables", "/bare"  # after a path: their values, and what holds them if no Keras object does
_DEPTH = 3  # of the script's own objects and functions
_ITEMS, _VALUES = 64, 4096  # of a longer list or a larger array, so many are followed
_SCALARS = (type(None), bool, int, float, str, bytes, np.number, np.bool_)
_CONTAINERS = (list, tuple, set, dict, collections.deque)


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
        self._first = {path: _summary(place.read()) for path, place in self._places().items()}

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = {}
        for path, place in self._places().items():
            if variables := self._variables_in(value := place.read()):
                state[f"{path}{_VARIABLES}"] = list(map(keras_state.own_value, variables))
                if all(isinstance(own, keras.Variable) for own in _members_of(value)):
                    state[f"{path}{_BARE}"] = type(value).__name__ if isinstance(value, list | tuple) else ""
            elif self._first.get(path) != _summary(value) and _is_plain(value):
                state[path] = list(value) if isinstance(value, collections.deque) else value
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        """What can be is filled in place, since the script may hold it too."""
        places = self._places()
        for key, value in state.items():
            if key.endswith(_BARE):
                continue
            owner, _, name = (path := key.removesuffix(_VARIABLES)).rpartition(".")
            attributes = vars(self._callbacks[owner]) if owner in self._callbacks else {}
            place = places.get(path) or Binding.of_entry(path, attributes, name)
            assert place.write is not None
            self._first.pop(path, None)
            if path == key:
                place.write(value) if not _fill(place.read(), value) else None
            elif len(variables := self._variables_in(place.read())) == len(value):
                for variable, own in zip(variables, value, strict=True):
                    variable.assign(own)
            elif (holder := state.get(f"{path}{_BARE}")) is not None:
                made = [keras.Variable(own, dtype=own.dtype.name, trainable=False) for own in map(np.asarray, value)]
                place.write({"list": made, "tuple": tuple(made), "": made[0]}[holder])
            else:
                raise InputError(
                    f"{path} held a Keras object when training was broken off, and cannot get it back, since it is "
                    "made later. Make it by on_train_begin, or give the callback get_state() and set_state(state)."
                )

    def _variables_in(self, value: Any) -> list[keras.Variable]:
        owners = [own for own in _members_of(value) if isinstance(own, kinds.OWNERS) and own is not self._model]
        return [own for owner in owners for own in kinds.variables_of(owner) if id(own) not in self._trained]

    def _places(self) -> dict[str, Binding]:
        """Each time anew, since a callback may have gained an attribute."""
        seen = set[Any]()
        return {own.name: own for name, root in self._callbacks.items() for own in _inside(name, root, _DEPTH, seen)}


def _inside(path: str, owner: Any, depth: int, seen: set[Any]) -> Iterator[Binding]:
    """The places of an object or a function, and of those that it leads to.

    `Reach` finds only what is read. Here a place that is only written counts too, and has a path that never changes.
    """
    if isinstance(owner, types.FunctionType):
        cells, names = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True), names_in(owner.__code__)
        places = [Binding.of_cell(f"{path}.{name}", cell) for name, cell in cells]
        places += [Binding.of_entry(f"{path}.{name}", owner.__globals__, name) for name in names.of_globals]
    else:
        places = [
            Binding.of_entry(f"{path}.{name}", vars(owner), name) for name in vars(owner) if name not in _KERAS_OWN
        ]
        for kind in (kind for kind in type(owner).__mro__ if is_users_module(kind.__module__)):
            for name, method in vars(kind).items():
                if isinstance(method, types.FunctionType) and name != "__init__":
                    yield from _inside(f"{path}.{name}()", method, depth, seen)
    for own in places:
        if own.place in seen:
            continue
        seen.add(own.place)
        if not _is_scripts(value := own.read()):
            yield own
        elif depth and id(value) not in seen:
            seen.add(id(value))
            yield from _inside(own.name, value, depth - 1, seen)


def _members_of(value: Any) -> Any:
    return value if isinstance(value, list | tuple) and value and isinstance(value[0], kinds.OWNERS) else [value]


def _is_scripts(value: Any) -> bool:
    """Whether it is a function or an object of the script's own, and no library's. Data has a position of its own."""
    if isinstance(value, (*kinds.OWNERS, keras.utils.PyDataset, type)) or not hasattr(value, "__dict__"):
        return False
    module = inspect.getmodule(value if isinstance(value, types.FunctionType) else type(value))
    return isinstance(value, types.SimpleNamespace) or (
        module is not None and is_users_module(module.__name__) and not is_installed(module)
    )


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
