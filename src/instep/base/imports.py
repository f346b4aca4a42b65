"""Shorten and follow the imports at the start of a program."""

import contextlib
import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Later(ModuleType):
    """It loads the module of its name when something of that is first used."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


@contextlib.contextmanager
def loading_later(names: Sequence[str]) -> Iterator[None]:
    """A block in which importing one of these modules gives a stand-in. A package comes before its modules."""
    is_new = not any(name in sys.modules for name in names)
    stand_ins = {name: _Later(name) for name in names if is_new and importlib.util.find_spec(name.partition(".")[0])}
    for name, stand_in in stand_ins.items():
        package, _, own = name.rpartition(".")
        if package in stand_ins:
            setattr(stand_ins[package], own, stand_in)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name, stand_in in stand_ins.items():
            if sys.modules.get(name) is stand_in:
                del sys.modules[name]


def spec_after(finder: Any, name: str, *arguments: Any) -> ModuleSpec | None:
    """What the finders that follow this one make of a module."""
    later = [own for own in sys.meta_path[sys.meta_path.index(finder) + 1 :] if hasattr(own, "find_spec")]
    return next(filter(None, (own.find_spec(name, *arguments) for own in later)), None)


@contextlib.contextmanager
def without_collections() -> Iterator[None]:
    """A block that makes many objects and little garbage, which the collector would search again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
