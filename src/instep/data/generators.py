"""Find the random generator objects from which a user's input code may draw, and the settings that it reads."""

import collections
import contextlib
import functools
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

from instep.base.adapters import keras_data
from instep.base.frames import is_users_module

import keras
import numpy as np

# Beyond these lies data, which is large.
_DEPTH, _ITEMS, _OBJECTS = 8, 64, 2000
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, keras.random.SeedGenerator)


def generators_behind(roots: Iterable[Any]) -> dict[str, Any]:
    """Those that functions and objects reach through closures, globals and attributes, by the way there."""
    found = _behind(roots)
    return {path: own for path, own in found if isinstance(own, _KINDS) and not isinstance(own, random.SystemRandom)}


def settings_behind(roots: Iterable[Any]) -> dict[str, Any]:
    """What tells apart the numbers, texts and arrays that they reach, such as the number of an epoch."""
    is_plain = int | float | str | np.generic | None
    found = [(path, own) for path, own in _behind(roots) if isinstance(own, is_plain | np.ndarray | _KINDS[0])]
    return {path: repr(own) if isinstance(own, is_plain) else id(own) for path, own in found}


def _behind(roots: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    queue = collections.deque((str(number), root, 0) for number, root in enumerate(roots))
    seen: dict[int, Any] = {}
    while queue and len(seen) < _OBJECTS:
        path, value, depth = queue.popleft()
        if isinstance(value, int | float | str | None):
            yield path, value
        elif id(value) not in seen and depth <= _DEPTH:
            seen[id(value)] = value
            yield path, value
            if not isinstance(value, _KINDS):
                queue.extend((f"{path}/{name}", inner, depth + 1) for name, inner in _contents(value))


def _contents(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, types.FunctionType):
        yield from _surroundings(value) if is_users_module(value.__module__) else ()
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), ("function", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (*enumerate((value.func, *value.args)), *value.keywords.items())
    elif isinstance(value, keras.Layer):  # A model's generators are saved with its variables.
        is_model = value.trainable_weights or getattr(value, "compiled", False)
        yield from () if is_model else enumerate(keras_data.seed_generators_of(value))
    elif isinstance(value, dict | list | tuple):
        members = value.items() if isinstance(value, dict) else enumerate(value)
        yield from members if len(value) <= _ITEMS else ()
    elif isinstance(value, types.SimpleNamespace) or is_users_module(type(value).__module__):
        yield from list(getattr(value, "__dict__", {}).items())
        for kind in (own for own in type(value).__mro__ if is_users_module(own.__module__)):
            yield from vars(kind).items() if not isinstance(value, type) else ()


def _surroundings(function: types.FunctionType) -> Iterator[tuple[Any, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a name that has no value yet
            yield name, cell.cell_contents
    yield from (*enumerate(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).items())
    codes = [function.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        named = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
        yield from named.items()
        for name, module in named.items():
            if isinstance(module, types.ModuleType) and is_users_module(module.__name__):
                yield from ((f"{name}.{key}", vars(module)[key]) for key in code.co_names if key in vars(module))
