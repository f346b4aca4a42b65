"""Send functions to the workers. The models and the compiled functions that they use travel once, without weights."""

import functools
import io
import itertools
import pickle
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from instep.base.adapters import keras_pickling, keras_state
from instep.base.closures.inventory import Inventory
from instep.base.closures.reach import Items
from instep.base.errors import InputError
from instep.base.numbering import Numbering
from instep.engine.function import Function
from instep.servers.copies import Copies, Proxy, WorkerVariable, proxy_of
from instep.servers.partitions import Partition

import cloudpickle
import keras

_numbers = itertools.count()


class Lasting:
    """An object that travels once. On a worker it has the attributes that `_state` gives."""

    def _state(self) -> dict[str, Any]:
        return vars(self)


_LASTING = (*keras_pickling.LINKED, Function, Lasting)
_BUILDABLE = (keras.Layer, keras.Metric, keras.Optimizer)
Enrol = Callable[[Sequence[keras.Variable]], list[tuple[int, Partition]]]


class Shipment:
    """The lasting objects that some calls share, as they were when they were first sent."""

    def __init__(self, enrol: Enrol) -> None:
        self.number = next(_numbers)
        self.payloads: list[bytes] = []  # A worker opens them in this order.
        self._enrol = enrol
        self._objects: Numbering[Any] = Numbering()  # An object's number is its name.
        self._reach: dict[int, frozenset[int]] = {}  # by name, the keys of the variables that its payload can reach
        self._trainable: dict[int, bool] = {}  # by name
        self._versions: dict[int, object] = {}  # by name, of the settings that were sent
        self._unbuilt: set[int] = set()

    @property
    def is_current(self) -> bool:
        """False once a variable has been frozen, thawed or let go."""
        return all(getattr(self._objects.get(name), "trainable", None) == was for name, was in self._trainable.items())

    def objects(self) -> list[Any]:
        """All that are still there."""
        return list(self._objects.alive().values())

    @property
    def is_unchanged(self) -> bool:
        """False once a setting of a layer, a model or an optimizer has been replaced, as by `compile`."""
        found = ((self._objects.get(name), was) for name, was in self._versions.items())
        return all(own is None or _Settings.version_of(own) is was for own, was in found)

    def pack(self, value: Any, what: str) -> tuple[bytes, frozenset[int]]:
        """A pickle, which needs the payloads so far, and the names of the lasting objects in it."""
        try:
            new: dict[int, Any] = {}
            packed = self._dump([value], new)
            if new:
                self._add(new)
                packed = self._dump([value], {})
            return packed
        except InputError:
            raise
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"{what} cannot be sent to the workers, because something that it uses cannot be pickled: {error}. "
                "Create such a thing, as a lock, a generator or an open file, inside the function."
            ) from None

    def variables_of(self, names: Iterable[int]) -> frozenset[int]:
        """The keys of those that the named objects may use."""
        found = {self._reach[name] for name in names}
        return found.pop() if len(found) == 1 else frozenset().union(*found)

    def build(self, name: int, variables: Sequence[int]) -> None:
        """Build an optimizer, and add a payload that brings the workers' copies up to date."""
        optimizer = self._objects[name]
        if not optimizer.built:
            with keras.name_scope(optimizer.name, caller=optimizer):
                optimizer.build([self._objects[own] for own in variables])
            optimizer.built = True
        # It may have built others within it.
        unbuilt = map(self._objects.get, sorted(self._unbuilt))
        if built := {id(own): own for own in unbuilt if isinstance(own, keras.Optimizer) and own.built}:
            before = self._reach[name]
            self._add(built)
            grown = {old: old | self._reach[name] if old >= before else old for old in set(self._reach.values())}
            self._reach = {own: grown[old] for own, old in self._reach.items()}

    def _add(self, new: dict[int, Any]) -> None:
        """Find all that is linked, give the variables to the servers, and pack each object's attributes."""
        states: list[dict[str, Any]] = []
        while len(states) < len(new):
            found = list(map(_state_of, list(new.values())[len(states) :]))
            self._dump([found, list(map(type, new.values()))], new)
            states += found
        variables = [own for own in new.values() if isinstance(own, keras.Variable)]
        homes = dict(zip(map(id, variables), self._enrol(variables), strict=True))
        names = list(map(self._objects.add, new.values()))
        # All objects exist, blank, before any is filled. A pickle that nested them would be too deep.
        kinds = [homes.get(key) or type(own) for key, own in new.items()]
        payload, named = self._dump([names, kinds, states], {})
        reach = self.variables_of(named - set(names)) | {key for key, _ in homes.values()}
        for name, own in zip(names, new.values(), strict=True):
            self._reach[name] = frozenset([homes[id(own)][0]]) if id(own) in homes else reach
            if id(own) in homes:
                self._trainable[name] = own.trainable
            elif isinstance(own, _BUILDABLE):
                self._versions[name] = _Settings.version_of(own)
                (self._unbuilt.discard if getattr(own, "built", True) else self._unbuilt.add)(name)
        self.payloads.append(payload)

    def _dump(self, values: Sequence[Any], new: dict[int, Any]) -> tuple[bytes, frozenset[int]]:
        """Also return the names in the pickle. Lasting objects that have none yet are noted in `new`."""
        named = set()

        def name_of(value: Any) -> Any:
            if isinstance(value, _LASTING):
                if (name := self._objects.number_of(value)) is None:
                    new[id(value)], name = value, -1
                named.add(name)
                return name, False
            if type(value) is keras_pickling.Id and (name := self._objects.number_at(value)) is not None:
                return name, True
            return None

        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.persistent_id = name_of
        for value in values:
            pickler.dump(value)
        return file.getvalue(), frozenset(named)


class _Settings:
    """An object's settings as they were last seen. It keeps them itself, since they may refer back to it."""

    def __init__(self) -> None:
        self._seen, self._version = Items({}), object()

    @classmethod
    def version_of(cls, owner: Any) -> object:
        """An object that stays the same until one of them is replaced."""
        own, now = vars(owner).setdefault("_instep_settings", cls()), Items(keras_pickling.settings_of(owner))
        if now != own._seen:
            own._seen, own._version = now, object()
        return own._version

    def __reduce__(self) -> tuple[Any, ...]:
        return _Settings, ()


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._copies: dict[Any, Any] = {}

    def reducer_override(self, value: Any) -> Any:
        if (
            isinstance(value, types.FunctionType)
            and _uses_lasting_globals(value)
            and value not in self._copies.values()
        ):
            # The worker would import its module, and find other objects there or none. A copy travels by value.
            if value not in self._copies:
                self._copies[value] = copy = types.FunctionType(
                    value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
                )
                copy.__kwdefaults__ = value.__kwdefaults__
                vars(copy).update(vars(value))
            return _same, (self._copies[value],)
        recipe = keras_pickling.reduce(value)
        return super().reducer_override(value) if recipe is NotImplemented else recipe


class Unpacked:
    """A worker's copies of a shipment's objects."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._objects: dict[int, Any] = {}

    def name_of(self, value: Any) -> int | None:
        """None for an object that the worker has made."""
        return next((name for name, own in self._objects.items() if own is value), None)

    def find_grown(self) -> Any:
        """An object that has made variables of its own here, or None."""
        owners = [own for own in self._objects.values() if isinstance(own, _BUILDABLE)]
        return next((own for own in reversed(owners) if not all(map(proxy_of, own.variables))), None)

    def open(self, payload: bytes) -> None:
        load = self._loader(payload)
        names = load()
        # A class may refer to the objects too, so each gets its class only when it exists.
        self._objects.update((name, _Blank()) for name in names if name not in self._objects)
        for name, kind in zip(names, load(), strict=True):
            self._objects[name].__class__ = kind if isinstance(kind, type) else WorkerVariable
            if not isinstance(kind, type):
                keras_state.set_keeper(self._objects[name], Proxy(self._copies, *kind))
        for name, state in zip(names, load(), strict=True):
            vars(own := self._objects[name]).update(state)
            if isinstance(own, WorkerVariable):
                keras_state.set_own_value(own, keras_state.keeper_of(own))
        for own in (self._objects[name] for name in names):
            if isinstance(own, Function):
                Function.__init__(own, **own.definition())
            for proxy in filter(None, map(proxy_of, own.variables if isinstance(own, keras.Optimizer) else ())):
                proxy.is_optimizer_state = True

    def load(self, packed: bytes) -> Any:
        return self._loader(packed)()

    def _loader(self, data: bytes) -> Callable[[], Any]:
        objects = self._objects

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, reference: Any) -> Any:
                return id(objects[reference[0]]) if reference[1] else objects[reference[0]]

        return Unpickler(io.BytesIO(data)).load


class _Blank:
    pass


def _state_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Function):
        return {"python_function": value.python_function, "_steps": value.definition()["steps"]}
    if isinstance(value, keras_state.ComputedVariable):
        raise InputError(f"{value.path} belongs to the replicas of another strategy. Create it in this one's scope.")
    return value._state() if isinstance(value, Lasting) else keras_pickling.state_of(value)


def _uses_lasting_globals(function: types.FunctionType) -> bool:
    """Whether a function that a worker could import names such an object, or calls one that does."""
    if function.__module__ == "__main__" or "<" in function.__qualname__:
        return False
    return bool(Inventory([function], _LASTING, within=(types.FunctionType, functools.partial)).found())


def _same(value: Any) -> Any:
    return value
