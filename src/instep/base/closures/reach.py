"""Find the globals, closures, attributes and items that a function or a Keras object can read.

The search follows the names in the user's code, to any depth. An object that the code hands on may meet any of it.
"""

import collections
import functools
import itertools
import operator
import os
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing, keras_names
from instep.base.closures.bytecode import ALL, LENGTH, STORE, Attribute, Key, Uses, names_in
from instep.base.frames import is_users_module

import jax
import keras
import numpy as np

PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
ABSENT = object()
_KERAS_OBJECTS = (
    *(keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.Regularizer, keras.constraints.Constraint),
    keras.optimizers.schedules.LearningRateSchedule,
)
_NAMED = (keras.Layer, keras.Optimizer, keras.Metric, keras.Loss, keras.Variable)
_MAPPINGS = (dict, collections.UserDict, collections.ChainMap, types.MappingProxyType, type(os.environ))
_INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
# Keras uses these without their names in the user's code.
_IMPLIED = ("call", "update_state", "result", "update_step", "compute_loss", "compute_mask", *keras_names.HOLDERS)
_NO_OPERATORS = {f"__{name}__" for name in ("init", "new", "del", "repr", "str", "reduce", "getstate", "post_init")}
_REFLECTION = {"getattr", "setattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"}
_OF_THE_SHAPE = {"shape", "ndim", "size", "dtype"}


class Binding(NamedTuple):
    """One place that holds a value, or the contents of one container."""

    name: str  # as the user would write it
    place: Any  # the same in each search that finds it
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None

    @classmethod
    def of_cell(cls, name: str, cell: types.CellType) -> "Binding":
        """A closure's."""
        return cls(
            name, id(cell), functools.partial(_contents, cell), functools.partial(setattr, cell, "cell_contents")
        )

    @classmethod
    def of_entry(cls, name: str, entries: Any, key: Any, place: Any = None) -> "Binding":
        """A mapping's, such as a namespace."""
        write = functools.partial(_set_entry, entries, key) if isinstance(entries, dict) else None
        return cls(name, place or (id(entries), key), functools.partial(entries.get, key, ABSENT), write)


class OfLayer(NamedTuple):
    """The place of a layer's attribute."""

    owner: int
    key: str


class Items:
    """A container's items. Two are equal if they hold the same ones."""

    def __init__(self, container: Any) -> None:
        self.items = list(container.items()) if isinstance(container, Mapping) else list(container)
        self._flat = [*container, *container.values()] if isinstance(container, Mapping) else self.items

    def __eq__(self, other: object) -> bool:
        assert isinstance(other, Items)
        own, theirs = self._flat, other._flat
        return len(own) == len(theirs) and (all(map(operator.is_, own, theirs)) or all(map(is_same, own, theirs)))


def is_same(first: Any, second: Any) -> bool:
    """Whether two values are one object, or equal numbers or text."""
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    return first is second or (type(first) is type(second) and isinstance(first, PLAIN) and repr(first) == repr(second))


def leaves_of(value: Any) -> list[Any]:
    """Those of tuples, lists and dicts. Any other iterable is one."""
    nested = value.items if isinstance(value, Items) else value
    return jax.tree.leaves(nested, is_leaf=lambda own: not isinstance(own, tuple | list | dict))


def is_traced(value: Any) -> bool:
    """Whether `value` holds an array that only stands for one."""
    return any(map(jax_tracing.is_traced, leaves_of(value)))


def is_installed(code: types.FunctionType | types.ModuleType) -> bool:
    """Whether it is part of an installed package."""
    file = code.__code__.co_filename if isinstance(code, types.FunctionType) else vars(code).get("__file__")
    return str(file).startswith(_INSTALLED)


def is_special(key: str) -> bool:
    """Whether an attribute has one of Python's own names, such as `__call__`."""
    return key.startswith("__") and key.endswith("__")


class Reach:
    """What `roots` can reach. A root is a function, or an object that is called or passed to one."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self._anywhere: dict[str, Uses] = dict.fromkeys(_IMPLIED, ALL)  # the attributes of values of unknown origin
        self._reflects = False
        self._packages = {str(getattr(root, "__module__", None)).partition(".")[0] for root in roots}
        known = None
        # A method's code may name further attributes of an object that has been searched already.
        while known != (self._anywhere, self._reflects):
            known = (dict(self._anywhere), self._reflects)
            self._begin(roots)
            while self._queue:
                self._visit(*self._queue.popleft())

    def _begin(self, roots: tuple[Any, ...]) -> None:
        self.names: dict[Any, Binding] = {}  # by their places
        self.contents: dict[Any, Binding] = {}
        self.stored: list[Binding] = []  # places that the code only assigns, and items
        self.attributes: dict[int, dict[str, Any]] = {}  # of the user's objects
        self.reached: dict[int, Any] = {}
        self.sizes: dict[int, int] = {}  # what it takes to compare each of `contents`, in bytes
        self._done: set[tuple[int, Uses]] = set()
        self._queue: collections.deque[tuple[str, Any, Uses]] = collections.deque()
        for number, root in enumerate(roots):
            self._lead(number, root.name if isinstance(root, _NAMED) else "an argument", root)

    def _visit(self, name: str, value: Any, uses: Uses) -> None:
        if isinstance(value, (*PLAIN, jax.Array)) or value is ABSENT or (id(value), uses) in self._done:
            return
        self._done.add((id(value), uses))
        self.reached[id(value)] = value
        self._open(name, value, uses)

    def _open(self, name: str, value: Any, uses: Uses) -> None:
        if isinstance(value, keras.Variable):
            for setting, key in keras_names.VARIABLE_SETTINGS.items():
                self._entry(f"{name}.{setting}", vars(value), key, ALL)
        elif isinstance(value, types.FunctionType):
            self._function(name, value)
            self._object(name, value, uses)
        elif isinstance(value, types.MethodType):
            self._method("self", value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            self._follow(name, dict(enumerate((value.func, *value.args))) | value.keywords)
        elif isinstance(value, property | functools.cached_property | staticmethod | classmethod):
            self._follow(name, {own: getattr(value, own, ABSENT) for own in ("fget", "func", "__func__")})
        elif type(value) is weakref.ref:
            self._lead("referent", name, value())
        elif isinstance(value, np.ndarray):
            self._array(name, value, uses)
        else:
            if isinstance(value, (*_MAPPINGS, list, tuple, set, collections.deque)):
                self._container(name, value, uses)
            self._object(name, value, uses)

    def _lead(self, step: Any, name: str, value: Any, uses: Uses = ALL) -> None:
        """Go on to `value`. `step` sets it apart from the others that its holder has."""
        self._queue.append((name, value, uses))

    def _follow(self, name: str, by_step: Mapping[Any, Any]) -> None:
        for step, value in by_step.items():
            self._lead(step, name, value)

    def _note_anywhere(self, uses: Uses) -> None:
        for use in (use for use in uses if isinstance(use, Attribute)):
            self._anywhere[use.name] = self._anywhere.get(use.name, frozenset()) | use.uses
            self._note_anywhere(use.uses)  # It may be a property's.

    def _watch(self, step: Any, binding: Binding, uses: Uses) -> None:
        value = binding.read()
        is_left_over = isinstance(binding.place, OfLayer) and isinstance(value, tuple | dict) and is_traced(value)
        if uses - {STORE} and not (is_left_over or jax_tracing.is_traced(value)):
            self.names.setdefault(binding.place, binding)
            self._lead(step, binding.name, value, uses)
        else:
            self.stored += [binding._replace(read=itertools.repeat(leaf).__next__) for leaf in leaves_of(value)]

    def _entry(self, name: str, entries: Any, key: Any, uses: Uses, place: Any = None) -> None:
        self._watch(key, Binding.of_entry(name, entries, key, place), uses)

    def _method(self, name: str, owner: Any, function: Any, step: str = "function") -> None:
        """A method of the user's reads only what its code says of its object."""
        if isinstance(function, types.FunctionType) and is_users_module(function.__globals__.get("__name__")):
            self._function(name, function, is_bound=True)
            self._lead("self", name, owner, names_in(function.__code__).of_first_argument)
        else:
            self._follow(name, {"self": owner, step: function})

    def _function(self, name: str, function: types.FunctionType, is_bound: bool = False) -> None:
        if not is_users_module(function.__globals__.get("__name__")):
            return
        names = names_in(function.__code__)
        self._note_anywhere(names.of_others if is_bound else names.of_others | names.of_first_argument)
        for key, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(key, Binding.of_cell(key, cell), names.of_cells[key])
        self._follow(name, dict(enumerate(function.__defaults__ or ())) | (function.__kwdefaults__ or {}))
        for key in self._globals_of(function, names.of_globals):
            self._entry(key, function.__globals__, key, names.of_globals[key])
        if self._is_the_programs(function):
            self._reflects |= not _REFLECTION.isdisjoint(function.__code__.co_names) and _reflects(function.__code__)
            for module in sorted(names.imports):
                self._lead(module, module, sys.modules.get(module, ABSENT))

    def _is_the_programs(self, function: types.FunctionType) -> bool:
        package = str(function.__globals__.get("__name__")).partition(".")[0]
        return package in self._packages or not is_installed(function)

    def _globals_of(self, function: types.FunctionType, names: Iterable[str]) -> Iterable[str]:
        """An installed library's globals are its registries and caches, and would lead through all of its code."""
        return filter(function.__globals__.__contains__, names) if self._is_the_programs(function) else ()

    def _array(self, name: str, array: np.ndarray, uses: Uses) -> None:
        """NumPy's arrays can change in place."""
        may_change = array.flags.writeable or (isinstance(array.base, np.ndarray) and array.base.flags.writeable)
        of_values = [use for use in uses - {LENGTH, STORE} if getattr(use, "name", None) not in _OF_THE_SHAPE]
        if may_change and of_values:
            self.sizes[id(array)] = array.nbytes
            self.contents[id(array)] = Binding(name, id(array), functools.partial(_checksum, array))

    def _container(self, name: str, container: Any, uses: Uses) -> None:
        is_mapping = isinstance(container, Mapping)
        if is_mapping and all(isinstance(use, Key) for use in uses - {STORE}):
            for use in uses - {STORE}:
                self._entry(f"{name}[{use.key!r}]", container, use.key, ALL)
            return
        self._note_anywhere(uses)  # A named tuple's items, and those of some dicts, are attributes.
        if not isinstance(container, tuple):
            refill = functools.partial(_refill, container)
            self.contents[id(container)] = Binding(name, id(container), functools.partial(Items, container), refill)
            self.sizes[id(container)] = 256 * len(container)  # Comparing an item takes as long as that many bytes.
        for key, item in container.items() if is_mapping else enumerate(container, -len(container)):
            if not isinstance(item, PLAIN):
                self.stored.append(Binding(f"{name}[{key!r}]", None, itertools.repeat(item).__next__))
                self._lead(key, f"{name}[{key!r}]", item)

    def _object(self, name: str, value: Any, uses: Uses) -> None:
        kind, is_module = value if isinstance(value, type) else type(value), isinstance(value, types.ModuleType)
        own = {} if value is kind else getattr(value, "__dict__", {})
        named: dict[str, Uses] = collections.defaultdict(frozenset)
        for use in (use for use in uses if isinstance(use, Attribute)):
            named[use.name] |= use.uses
        is_keras = isinstance(value, _KERAS_OBJECTS)
        self._lead("__wrapped__", name, own.get("__wrapped__", ABSENT))
        if value is os and "environ" in named:
            self._lead("environ", "os.environ", os.environ, named["environ"])
        if not is_keras and self._is_a_librarys(value, kind):
            return
        if is_users_module(kind.__module__):
            self.attributes[id(value)] = own
        classes = [base for base in kind.__mro__ if is_users_module(base.__module__)]
        members = {key: (base, member) for base in reversed(classes) for key, member in vars(base).items()}
        # Past a property, or in other hands, the names that the code uses on anything may be this object's.
        unresolved = {key for key in named if key not in own and not _is_plain_member(members.get(key, (None,) * 2)[1])}
        self._note_anywhere(frozenset(Attribute(key, named[key]) for key in unresolved))
        is_handed_on = bool(is_keras or unresolved or any(not isinstance(use, Attribute) for use in uses - {STORE}))
        takes_all = not (is_keras or is_module)
        # Keras's own code reads an object's settings, such as a rate of dropout.
        settings = _settings_of(kind) if is_keras else ()
        for key in dict.fromkeys([*own, *members]):
            base, member = members.get(key, (None, None))
            is_operator = is_special(key) and isinstance(member, types.FunctionType) and key not in _NO_OPERATORS
            is_implied = is_operator or (key == "__init__" and value is kind) or key in settings
            wanted = named.get(key, frozenset())
            if is_handed_on and (is_implied or (takes_all and self._is_read_unnamed(key, member))):
                wanted = ALL
            elif is_handed_on and not is_special(key):
                wanted |= self._anywhere.get(key, frozenset())
            if wanted:
                self._attribute(name, value, key, wanted, base, member)

    def _is_read_unnamed(self, key: str, member: Any) -> bool:
        """Whether code that does not name this attribute may read it."""
        return self._reflects and not (is_special(key) or callable(member))

    def _attribute(self, name: str, value: Any, key: str, uses: Uses, base: type | None, member: Any) -> None:
        if isinstance(member, types.MemberDescriptorType):
            read, write = functools.partial(getattr, value, key, ABSENT), functools.partial(member.__set__, value)
            self._watch(key, Binding(f"{name}.{key}", (id(value), key), read, write), uses)
            return
        own = None if isinstance(value, type) else getattr(value, "__dict__", None)
        if own is not None:  # It may get a value of its own, where now it has its class's.
            self._entry(
                f"{name}.{key}", own, key, uses, OfLayer(id(own), key) if isinstance(value, keras.Layer) else None
            )
        if base is None or key in (own or ()):
            return
        binding = Binding(f"{base.__name__}.{key}", (id(base), key), functools.partial(vars(base).get, key, ABSENT))
        if isinstance(member, types.FunctionType) and not isinstance(value, type):
            self.names.setdefault(binding.place, binding)
            self._method(name, value, member, key)
        else:
            self._watch(key, binding, uses)
        # What it overrides is reached through super().
        bases = [kind for kind in base.__mro__[1:] if is_users_module(kind.__module__)]
        self._follow(name, {f"{kind.__name__}.{key}": vars(kind).get(key, ABSENT) for kind in bases})

    def _is_a_librarys(self, value: Any, kind: type) -> bool:
        if not isinstance(value, types.ModuleType):
            return kind.__module__.partition(".")[0] in ("instep", "jax", "jaxlib")
        is_the_programs = value.__name__.partition(".")[0] in self._packages
        return not is_users_module(value.__name__) or (is_installed(value) and not is_the_programs)


def _is_plain_member(member: Any) -> bool:
    is_plain = isinstance(member, types.FunctionType | types.MemberDescriptorType) or not hasattr(member, "__get__")
    return member is not None and is_plain


def _reflects(code: types.CodeType) -> bool:
    """Whether it asks for attributes by names that are not in it."""
    names = names_in(code)
    return not _REFLECTION.isdisjoint([*names.of_globals, *(set(code.co_names) - {"getattr"})])


@functools.cache
def _settings_of(kind: type) -> frozenset[str]:
    """The arguments of the constructors of Keras's own classes among its bases."""
    constructors = [vars(base).get("__init__") for base in kind.__mro__ if not is_users_module(base.__module__)]
    codes = [getattr(getattr(own, "__wrapped__", own), "__code__", None) for own in constructors]
    names = frozenset(name for code in codes if code for name in code.co_varnames)
    return names - {"name", "inputs", "outputs", "layers"}


def _checksum(array: np.ndarray) -> tuple[tuple[int, ...], int]:
    return array.shape, zlib.crc32(array.tobytes())


def _set_entry(entries: dict[Any, Any], key: Any, value: Any) -> None:
    if value is ABSENT:
        del entries[key]
    else:
        entries[key] = value


def _refill(container: Any, earlier: Items) -> None:
    container.clear()
    (container.extend if isinstance(container, MutableSequence) else container.update)(earlier.items)


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a name that has no value
        return ABSENT
