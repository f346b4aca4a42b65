"""List the objects of some kinds that code may meet, each with the way there. It stays quick beside large data."""

import collections
import functools
import itertools
import operator
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from instep.base.closures.bytecode import ALL, Uses
from instep.base.closures.reach import ABSENT, PLAIN, Binding, Items, Reach, is_installed, is_special
from instep.base.frames import is_users_module

import keras
import numpy as np

_Kinds = tuple[type, ...]
_CODE = (types.FunctionType, types.MethodType, functools.partial, type)
_SEQUENCES = (list, tuple, collections.deque)
_LONG = 64  # items. A longer container is searched as a `_Table`.
_tables: weakref.WeakValueDictionary[tuple[int, _Kinds], "_Table"] = weakref.WeakValueDictionary()


class Inventory(Reach):
    """A search that takes every attribute and item to be read, since a library may call any method.

    It ends at the `sought` objects, and opens only those of the kinds `within`. A path, such as `0/self/parts/3`,
    begins with the number of a root. Checkpoints hold paths, so their steps must keep their names.
    """

    def __init__(self, roots: Sequence[Any], sought: _Kinds, within: _Kinds = (object,)) -> None:
        self._roots, self._sought, self._within = tuple(roots), sought, within
        self._is_inert = functools.cache(functools.partial(_is_inert, sought=sought))
        self._tables: set[_Table] = set()  # They outlast a round of the search.
        super().__init__(self._roots)

    def is_current(self) -> bool:
        """Whether another search would find the same."""
        are_same = all(map(operator.is_, map(operator.call, self._reads), self._values))
        return are_same and all(Items(read()) == items for read, items in self._members)

    def found(self) -> dict[str, Any]:
        """The sought objects, each by the first path that led to it."""
        return {self._paths[key]: own for key, own in self.reached.items() if isinstance(own, self._sought)}

    def values(self, kinds: _Kinds) -> dict[str, Any]:
        """By their paths, those of these kinds wherever they stand. A long container counts as one."""
        steps = ((holder, *link) for holder, links in self._links.items() for link in links.items())
        return {f"{self._paths[key]}/{step}": own for key, step, own in steps if isinstance(own, (*kinds, _Table))}

    def at(self, path: str) -> Any:
        """Where any path leads, also one that did not come first. None if it leads nowhere."""
        value: Any = self._roots
        for step in path.split("/"):
            is_one = step in self._links.get(id(value), ())
            for key in [step] if is_one else step.split("."):  # A module and its attribute may be one step.
                otherwise = value.__globals__.get(key) if isinstance(value, types.FunctionType) else None
                value = self._links.get(id(value), {}).get(key, otherwise)
        return value

    def _begin(self, roots: tuple[Any, ...]) -> None:
        self._holder, self._paths = id(roots), {id(roots): ""}
        self._links: dict[int, dict[str, Any]] = collections.defaultdict(dict)  # by holder and step
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._members: list[tuple[Callable[[], Any], Items]] = []
        super()._begin(roots)

    def _lead(self, step: Any, name: str, value: Any, uses: Uses = ALL) -> None:
        if value is not ABSENT:
            self._links[self._holder].setdefault(str(step), value)
        if not (isinstance(value, PLAIN) or value is ABSENT):
            if id(value) not in self._paths:
                self._paths[id(value)] = f"{self._paths[self._holder]}/{step}".removeprefix("/")
                self.reached[id(value)] = value
            super()._lead(step, "", value, uses if isinstance(value, types.ModuleType) else ALL)

    def _open(self, name: str, value: Any, uses: Uses) -> None:
        self._holder = id(value)
        if isinstance(value, self._within) and not isinstance(value, (*self._sought, keras.Variable, np.ndarray)):
            super()._open(name, value, uses)

    def _watch(self, step: Any, binding: Binding, uses: Uses) -> None:
        self._reads.append(binding.read)
        self._values.append(value := binding.read())
        self._lead(step, "", value, uses)

    def _watch_members(self, read: Callable[[], Any]) -> Items:
        self._members.append((read, items := Items(read())))
        return items

    def _method(self, name: str, owner: Any, function: Any, step: str = "function") -> None:
        self._follow(name, {"self": owner, step: function} if id(owner) != self._holder else {step: function})

    def _container(self, name: str, container: Any, uses: Uses) -> None:
        if not isinstance(container, (dict, *_SEQUENCES)):
            return  # A set has no places that another process would know, and another mapping runs code.
        if len(container) > _LONG:
            table = _tables.setdefault((id(container), self._sought), _Table(container, self._sought))
            self._tables.add(table)
            members = self._watch_members(table.members).items
            self._follow(name, {"#": table} | {f"#{number}": own for number, own in enumerate(members)})
        else:
            items = self._watch_members(lambda: container).items
            self._follow(name, dict(items if isinstance(container, dict) else enumerate(items)))

    def _object(self, name: str, value: Any, uses: Uses) -> None:
        super()._object(name, value, uses)
        if (own := self.attributes.get(id(value))) is not None or isinstance(value, types.SimpleNamespace):
            self._watch_members(functools.partial(list, vars(value) if own is None else own))

    def _attribute(self, name: str, value: Any, key: str, uses: Uses, base: type | None, member: Any) -> None:
        is_code = hasattr(type(member), "__get__") and not isinstance(member, types.MemberDescriptorType)
        if not (is_code and base and self._is_inert(base.__module__)):
            super()._attribute(name, value, key, uses, base, member)
        elif key in getattr(value, "__dict__", ()):
            super()._attribute(name, value, key, uses, None, None)

    def _is_a_librarys(self, value: Any, kind: type) -> bool:
        if isinstance(value, types.ModuleType):
            return not is_users_module(value.__name__)
        return not _has_attributes(kind)

    def _is_read_unnamed(self, key: str, member: Any) -> bool:
        return not is_special(key) or isinstance(member, types.FunctionType)

    def _is_the_programs(self, function: types.FunctionType) -> bool:
        return not is_installed(function)  # A root may be a loader of PyTorch's.

    def _globals_of(self, function: types.FunctionType, names: Iterable[str]) -> Iterator[str]:
        """An installed library's code is followed within one module, where a module's own objects are."""
        for key in filter(function.__globals__.__contains__, names):
            value = function.__globals__[key]
            home = (value if isinstance(value, types.FunctionType | type) else type(value)).__module__
            if self._is_the_programs(function) or home == function.__module__ or isinstance(value, self._sought):
                yield key


class _Table:
    """A long container. It is searched a level at a time, with no step of Python's for an item.

    One that holds data alone is searched again only when its length has changed.
    """

    def __init__(self, container: Any, sought: _Kinds) -> None:
        self._container, self._sought = container, sought
        self._members: list[Any] = []
        self._length_as_data: int | None = None

    def members(self) -> list[Any]:
        """The sought objects, the functions and the user's classes, at any depth."""
        if (length := len(self._container)) != self._length_as_data:
            self._members = self._search()
            self._length_as_data = length if all(isinstance(own, type) for own in self._members) else None
        return self._members

    def _search(self) -> list[Any]:
        found: dict[int, Any] = {}
        seen: dict[int, Any] = {}
        level = list(itertools.chain.from_iterable(_items(type(self._container), [self._container])))
        while level:
            below: list[Any] = []
            for kind in dict.fromkeys(map(type, level)):
                is_found = issubclass(kind, (*self._sought, *_CODE))
                if not (is_found or issubclass(kind, (dict, *_SEQUENCES)) or _has_attributes(kind)):
                    continue
                alike = list(itertools.compress(level, map(operator.is_, map(type, level), itertools.repeat(kind))))
                new = dict(zip(map(id, alike), alike, strict=True))
                for key in new.keys() & seen.keys():
                    del new[key]
                seen |= new
                if is_found:
                    found |= new
                else:
                    found |= {id(kind): kind} if is_users_module(kind.__module__) else {}
                    below += itertools.chain.from_iterable(_contents(kind, list(new.values())))
            level = below
        return list(found.values())


def _items(kind: Any, containers: list[Any]) -> Iterable[Any]:
    """An iterable for each. It runs no code of a subclass, which may load data or draw."""
    if issubclass(kind, dict):
        return map(dict.values, containers)
    base: Any = next((base for base in _SEQUENCES if issubclass(kind, base)), None)
    return () if base is None else map(base.__iter__, containers)


def _contents(kind: Any, holders: list[Any]) -> Iterator[Any]:
    """Iterables of what objects of one kind hold."""
    parts: list[Any] = [_items(kind, holders)]
    parts += [map(operator.methodcaller("values"), map(vars, holders))] if kind.__dictoffset__ else []
    members = (member for base in kind.__mro__ if "__slots__" in vars(base) for member in vars(base).items())
    for key in (key for key, member in members if isinstance(member, types.MemberDescriptorType)):
        parts.append([map(getattr, holders, itertools.repeat(key), itertools.repeat(None))])
    return itertools.chain.from_iterable(parts)


def _is_inert(name: str, sought: _Kinds) -> bool:
    """Whether it is an installed module that has no objects for its classes' methods to use."""
    if (module := sys.modules.get(name)) is None or not is_installed(module):
        return False
    return not any(issubclass(kind, sought) or kind.__module__ == name for kind in map(type, vars(module).values()))


def _has_attributes(kind: type) -> bool:
    """Whether those of such an object may be the user's."""
    return issubclass(kind, types.SimpleNamespace) or is_users_module(kind.__module__)
