"""Notice when a name that a traced function uses has been given to another model, optimizer or function."""

import dis
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.frames import is_users_module

import keras

# Numbers and arrays are not: a counter that the function only prints would cost a compilation for each step.
_WATCHED = (keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.Variable, types.FunctionType)
_OBJECTS, _ITEMS = 500, 64
_Read = Callable[[], Any]


class Bindings:
    """What the globals, closures and attributes that a function names stand for now."""

    def __init__(self, function: Any = None) -> None:
        self._found: list[tuple[_Read, Any]] = []
        self._attributes: set[str] = set()
        self._reached = {id(function): function}
        # A method's code may name further attributes of an object that has been searched already.
        known = 0
        while known < len(self._reached) + len(self._attributes):
            known, self._found = len(self._reached) + len(self._attributes), []
            for read in itertools.chain(*map(self._reads, list(self._reached.values())[:_OBJECTS])):
                value = read()
                self._reached[id(value)] = value
                if isinstance(value, _WATCHED):
                    self._found.append((read, value))
        self._reached.clear()

    def have_changed(self) -> bool:
        return any(read() is not value for read, value in self._found)

    def _reads(self, value: Any) -> Iterator[_Read]:
        if isinstance(value, types.FunctionType) and is_users_module(value.__module__):
            names = _names_in(value.__code__)
            self._attributes.update(name for name, is_global in names if not is_global)
            yield from _entries(value.__globals__, [name for name, is_global in names if is_global])
            yield from (functools.partial(_contents, cell) for cell in value.__closure__ or ())
        elif isinstance(value, types.MethodType):
            yield from _constants(value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            yield from _constants(value.func, *value.args, *value.keywords.values())
        elif type(value) is dict and len(value) <= _ITEMS:
            yield from _entries(value, list(value))
        elif isinstance(value, types.SimpleNamespace | keras.Model) or is_users_module(type(value).__module__):
            for owner in (value, *(own for own in type(value).__mro__ if is_users_module(own.__module__))):
                yield from _entries(getattr(owner, "__dict__", {}), [*self._attributes, "call", "__call__"])
        elif callable(value):
            yield from _entries(getattr(value, "__dict__", {}), ["__wrapped__"])


def _entries(names: Any, wanted: Sequence[Any]) -> Iterator[_Read]:
    return (functools.partial(names.get, name) for name in wanted if name in names)


def _constants(*values: Any) -> Iterator[_Read]:
    return (itertools.repeat(value).__next__ for value in values)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a name that has no value
        return None


@functools.lru_cache(_OBJECTS)
def _names_in(code: types.CodeType) -> set[tuple[str, bool]]:
    """Each global and each attribute that the code reads, and whether it is the former."""
    reads = [own for own in dis.get_instructions(code) if own.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")]
    inner = [_names_in(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {(own.argval, own.opname == "LOAD_GLOBAL") for own in reads}.union(*inner)
