"""Find arrays that a traced function left in the user's own objects, where later calls would never update them."""

import collections
import contextlib
import functools
import itertools
import types
from collections.abc import Iterator, Sequence
from typing import Any

from instep.adapters.jax_tracing import is_from
from instep.frames import is_users_module

_DEPTH = 6
_ITEMS = 64  # of each container; of a list, the last ones
_OBJECTS = 20_000


def find_escape(function: Any, arguments: Any, traces: Sequence[Any]) -> str | None:
    """The expression, such as `losses[-1]`, that reaches an array of `traces` from the function's surroundings."""
    queue = collections.deque([("", function, 0), *(("an argument", argument, 1) for argument in arguments)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < _OBJECTS:
        name, value, depth = queue.popleft()
        if is_from(value, traces):
            return name
        if id(value) not in seen and depth < _DEPTH:
            seen[id(value)] = value
            queue.extend((inner_name, inner, depth + 1) for inner_name, inner in _contents(name, value))
    return None


def _contents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        if is_users_module(value.__module__):
            yield from _surroundings(value)
        elif hasattr(value, "__wrapped__"):
            yield name, value.__wrapped__
    elif isinstance(value, types.MethodType):
        yield from (("self", value.__self__), (name, value.__func__))
    elif isinstance(value, functools.partial):
        yield from ((name, inner) for inner in (value.func, *value.args, *value.keywords.values()))
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", value[key]) for key in itertools.islice(reversed(value), _ITEMS))
    elif isinstance(value, list | tuple | collections.deque):
        yield from (
            (f"{name}[-{back}]", item) for back, item in enumerate(itertools.islice(reversed(value), _ITEMS), 1)
        )
    elif isinstance(value, types.SimpleNamespace) or all(
        is_users_module(c.__module__) for c in type(value).__mro__[:-1]
    ):
        yield from ((f"{name}.{key}", inner) for key, inner in getattr(value, "__dict__", {}).items())
    elif is_users_module(type(value).__module__):
        # Of a subclass of a library's class only the lists count: layers often keep their last attention scores.
        fields = getattr(value, "__dict__", {}).items()
        yield from ((f"{name}.{key}", inner) for key, inner in fields if isinstance(inner, list) and key[:1] != "_")


def _surroundings(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a name that has no value yet
            yield name, cell.cell_contents
    codes = [function.__code__]
    for code in codes:
        codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
        yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
