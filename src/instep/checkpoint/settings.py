"""The settings that the script gave a model and its optimizers, before a callback or a loop could change them.

A learning rate is a variable, which a checkpoint would put back. Only these tell whose change that would undo.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.errors import UnavailableError
from instep.checkpoint import kinds

import keras

Values = dict[str, Any]
_NO_SETTINGS = ("built", "initial_scale", "name")  # The first scale of a loss is its variable's first value.


class Settings:
    """Those of each layer and optimizer that it has been shown."""

    def __init__(self) -> None:
        self._noted: weakref.WeakKeyDictionary[Any, Values] = weakref.WeakKeyDictionary()
        self._left: weakref.WeakKeyDictionary[Any, Values] = weakref.WeakKeyDictionary()

    def of(self, owner: Any) -> Values | None:
        """Its settings, if they are known."""
        return self._noted.get(owner) if isinstance(owner, keras.Layer | keras.Optimizer) else None

    def note(self, state: Any) -> None:
        """Take the present values for the script's, except those that are still as `leave` found them."""
        for owner in _owners_in(state):
            left, noted = self._left.pop(owner, {}), self._noted.get(owner, {})
            self._noted[owner] = {
                name: noted.get(name, value) if name in left and left[name] == value else value
                for name, value in _read(owner).items()
            }

    def note_untrained(self, state: Any) -> None:
        """The same, for the optimizers that have not taken a step, and for layers that it has not seen."""
        for owner in _owners_in(state):
            with contextlib.suppress(UnavailableError):
                if owner not in self._noted if isinstance(owner, keras.Layer) else not owner.iterations.numpy():
                    self._noted[owner] = _read(owner)

    def leave(self, state: Any) -> None:
        """Training was broken off. If it is begun again with these objects, their present values are its doing."""
        for owner in _owners_in(state):
            with contextlib.suppress(UnavailableError):
                self._left[owner] = _read(owner)


def changes(saved: Mapping[str, Any] | None, own: Mapping[str, Any] | None) -> list[str]:
    """The names of the settings that differ."""
    return [name for name, value in own.items() if saved.get(name, value) != value] if saved and own else []


def rates_of(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The variable or the schedule of each of its learning rates, by the name of the setting."""
    return {f"{prefix}learning_rate": keras_trainer.rate_of(part) for prefix, part in _parts(optimizer)}


def _owners_in(state: Any) -> Iterator[Any]:
    if isinstance(state, keras.Layer):
        yield from (state, *kinds.optimizers_of(state).values())
    elif isinstance(state, keras.Optimizer):
        yield state
    elif isinstance(state, Mapping | list | tuple) or kinds.has_fields(state):
        members = kinds.fields_of(state) if kinds.has_fields(state) else state
        for member in members.values() if isinstance(members, Mapping) else members:
            yield from _owners_in(member)


def _read(owner: Any) -> Values:
    if isinstance(owner, keras.Optimizer):
        plain = {prefix + name: value for prefix, part in _parts(owner) for name, value in _plain(part).items()}
        return plain | {name: _describe(rate) for name, rate in rates_of(owner).items()}
    found = {"loss": _describe(owner.loss)} if getattr(owner, "compiled", False) else {}
    for number, layer in enumerate(keras_trainer.all_layers(owner)):
        numbers = {name: value for name, value in vars(layer).items() if type(value) is float and name[0] != "_"}
        found |= {f"{name} in layer {number} ({type(layer).__name__})": repr(own) for name, own in numbers.items()}
    return found


def _parts(optimizer: keras.Optimizer, prefix: str = "") -> Iterator[tuple[str, keras.Optimizer]]:
    yield prefix, optimizer
    for name, value in vars(optimizer).items():
        for place, member in enumerate(value if isinstance(value, list | tuple) else [value]):
            if isinstance(member, keras.Optimizer) and name[0] != "_":
                yield from _parts(member, f"{prefix}{name}{f'[{place}]' * (member is not value)}.")


def _plain(owner: Any) -> Values:
    public = {name: value for name, value in vars(owner).items() if name[0] != "_" and name not in _NO_SETTINGS}
    return {name: repr(value) for name, value in public.items() if isinstance(value, int | float | str | None)}


def _describe(value: Any) -> str:
    if isinstance(value, keras.Variable):
        return str(value.numpy()[()])
    if isinstance(value, Mapping | list | tuple):
        return ", ".join(map(_describe, value.values() if isinstance(value, Mapping) else value))
    if isinstance(value, str | None) or hasattr(value, "__name__"):
        return str(getattr(value, "__name__", value))
    plain = _plain(value) if hasattr(value, "__dict__") else {}
    return f"{type(value).__name__}({', '.join(f'{name}={own}' for name, own in plain.items())})"
