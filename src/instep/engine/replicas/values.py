"""Values that differ between replicas."""

import operator
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.base.host_arrays import check_values, is_typed_key
from instep.engine.replicas.backend import CollectiveBackend, Parts, is_array
from instep.engine.replicas.eager import EagerBackend
from instep.state.exchange import share_arrays
from instep.state.mesh import split_rows
from instep.state.replica_group import DistributedValues, ReplicaGroup
from instep.state.sparse import IndexedSlices

import jax
import jax.numpy as jnp
import numpy as np

Shapes = tuple[tuple[int, ...], ...]  # one for each replica, on all workers
_PIECES, _BATCH_OF = "_instep_pieces", "_instep_batch_of"
_NO_ARRAY = (
    "A PerReplica holds one value for each replica, so it is not an array. Pass it to strategy.run as an argument, "
    "combine them with strategy.reduce or strategy.gather, or list them with strategy.local_results. An "
    "instep.function gets a distributed batch as one array."
)


class PerReplica(DistributedValues):
    """One value for each of this worker's replicas. `strategy.run` gives each replica its own."""

    def __init__(self, values: Iterable[Any]) -> None:
        given = list(values)
        arrays = [_from_list(value) for value in given]
        # An empty list has no type of its own.
        dtype = next((array.dtype for array in arrays if is_array(array) and array.size), None)
        self._values = tuple(
            a.astype(dtype) if dtype and _is_empty_list(v) else a for v, a in zip(given, arrays, strict=True)
        )

    @property
    def values(self) -> tuple[Any, ...]:
        return self._values

    def _parts(self, backend: CollectiveBackend) -> Parts:
        values, expected = self.values, len(backend.group.local)
        if len(values) != expected:
            raise InputError(
                f"A PerReplica has {len(values)} values, and this worker has {expected} replica(s) of "
                f"{backend.group!r}. Give one value for each, as strategy.distribute_values_from_function does."
            )
        return backend.local_parts(values)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(_NO_ARRAY)

    def __jax_array__(self) -> NoReturn:
        self.__array__()

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(_NO_ARRAY)

    __float__ = __int__ = __neg__ = __lt__ = __gt__ = __le__ = __ge__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse

    def __format__(self, spec: str) -> str:
        return self._refuse() if spec else repr(self)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"It has no {name}. {_NO_ARRAY}")

    def __repr__(self) -> str:
        return f"PerReplica({list(self.values)})"


class Spread(PerReplica):
    """A value that a strategy made."""

    def __init__(
        self, backend: CollectiveBackend, parts: Parts, is_input: bool = False, shapes: Shapes | None = None
    ) -> None:
        self.backend = backend
        self.is_input = is_input  # pieces of one input must be alike; results need not be
        self.shapes = shapes
        self._own = parts

    @property
    def values(self) -> tuple[Any, ...]:
        return tuple(self.backend.local_values(self._own))

    def _parts(self, backend: CollectiveBackend) -> Parts:
        if self.backend.group is backend.group and type(self.backend) is type(backend):
            return self._own
        return super()._parts(backend)

    def stackable(self) -> bool:
        """Whether the pieces can enter a compiled function as one array."""
        pieces = [piece for _, piece in self._own]
        return all(is_array(piece) and not is_typed_key(piece) for piece in pieces)

    def signature(self) -> tuple[Shapes, Any]:
        """Every replica's shape, and the type that they share."""
        if self.shapes is None:
            (signatures,) = self.backend.tell("an argument", [[(ids, signature(piece)) for ids, piece in self._own]])
            check_alike("an argument", signatures, same_from=1 if self.is_input else None)
            self.shapes = tuple(tuple(shape) for _, shape in signatures)
        return self.shapes, jax.dtypes.canonicalize_dtype(self._own[0][1].dtype)

    def stacked(self) -> jax.Array:
        """The pieces end to end, each on its replica's device and padded to the largest."""
        for _, piece in self._own:
            check_values(piece)
        return self.backend.group.mesh.stack([piece for _, piece in self._own], self.signature()[0])

    def __repr__(self) -> str:
        return f"PerReplica({[piece for _, piece in self._own]})"


class HostPieces(Spread):
    """Pieces of a batch, which go to the devices when they are first used."""

    def __init__(self, backend: CollectiveBackend, parts: Parts, shapes: Shapes, stays_on_host: bool) -> None:
        super().__init__(backend, parts, True, shapes)
        self._stays_on_host = stays_on_host
        self.on_devices: jax.Array | None = None
        self._mesh = backend.group.given_mesh

    def _follow_the_group(self) -> None:
        """Where the planner has made other replicas since, the workers divide the rows anew."""
        if (group := self.backend.group).given_mesh is not self._mesh:
            offers = share_arrays(group.workers, "the rows of a batch", [np.concatenate([own for _, own in self._own])])
            rows = np.concatenate([array for (array,), _ in offers])
            pieces = [rows[own.start : own.stop] for own in split_rows(len(rows), group.size)]
            self._own = self.backend.local_parts([pieces[replica] for replica in group.local])
            self._mesh, self.shapes, self.on_devices = group.given_mesh, tuple(own.shape for own in pieces), None

    def _parts(self, backend: CollectiveBackend) -> Parts:
        self._follow_the_group()
        return super()._parts(backend)

    def signature(self) -> tuple[Shapes, Any]:
        self._follow_the_group()
        return super().signature()

    def on_host(self) -> list[Any]:
        """This worker's pieces, as they were given."""
        return [piece for _, piece in self._own]

    def stackable(self) -> bool:
        return self.on_devices is not None or is_array(self._own[0][1])

    def stacked(self) -> jax.Array:
        if self.on_devices is None:
            self.on_devices = super().stacked()
        return self.on_devices

    @property
    def values(self) -> tuple[Any, ...]:
        self._follow_the_group()
        if self._stays_on_host:
            return super().values
        with jax_tracing.use_trace(jax_tracing.EAGER):
            return tuple(self.backend.take(self._own, ids) for ids, _ in self._own)


class Stacked(Spread):
    """A result of a compiled function, which is cut into pieces only if they are asked for."""

    def __init__(self, group: ReplicaGroup, array: jax.Array, shapes: Shapes) -> None:
        self.backend, self.is_input, self.shapes, self._array = EagerBackend(group), False, shapes, array

    @property
    def _own(self) -> Parts:  # type: ignore[override]
        group, shapes = self.backend.group, self.signature()[0]
        blocks = {shard.device: shard.data for shard in self._array.addressable_shards}
        with jax_tracing.use_trace(jax_tracing.EAGER):
            pieces = [(r, group.devices[r], unpadded(blocks[group.devices[r]], shapes[r])) for r in group.local]
        return [((replica,), jax_tracing.on_device(piece, device)) for replica, device, piece in pieces]

    def stackable(self) -> bool:
        return True

    def signature(self) -> tuple[Shapes, Any]:
        return self.shapes or (), self._array.dtype

    def stacked(self) -> jax.Array:
        return self._array


class _Int(int):
    pass


class _Float(float):
    pass


_on_each_replica: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def mark_on_each_replica(value: Any) -> Any:
    """Note that all replicas returned this array or Python number, such as a row count. A sum counts it for each."""
    if isinstance(value, jax.Array):
        _on_each_replica[id(value)] = value
    return _Int(value) if type(value) is int else _Float(value) if type(value) is float else value


def is_on_each_replica(value: Any) -> bool:
    """Whether `mark_on_each_replica` gave it."""
    return isinstance(value, _Int | _Float) or _on_each_replica.get(id(value), _on_each_replica) is value


def keep_pieces(array: jax.Array, batch: PerReplica) -> None:
    """Note that a compiled function has returned a distributed batch as it came, in the form of this array."""
    vars(array)[_PIECES] = batch


def mark_batch(array: jax.Array, group: ReplicaGroup) -> jax.Array:
    """Note that this ordinary array is a distributed batch, of a strategy that has one replica."""
    vars(array)[_BATCH_OF] = group
    return array


def batch_of(value: Any) -> ReplicaGroup | None:
    """The replica group that `mark_batch` got."""
    return None if jax_tracing.is_traced(value) else getattr(value, _BATCH_OF, None)


def as_given(value: Any) -> Any:
    """The batch for which such an array stands. Any other value stands for itself."""
    return (
        vars(value).get(_PIECES, value) if isinstance(value, jax.Array) and not jax_tracing.is_traced(value) else value
    )


def in_pieces(value: Any) -> Any:
    """`value`, with a PerReplica in place of each array that is a distributed batch."""
    (leaves, structure), scope = flatten(value), keras_state.current_scope()
    found = list(map(as_given, leaves if scope is None else map(scope.root.per_replica, leaves)))
    return value if all(map(operator.is_, found, leaves)) else structure.unflatten(found)


def parts_of(value: PerReplica, backend: CollectiveBackend) -> Parts:
    """The value's parts, for the groups of replicas that `backend` knows."""
    return value._parts(backend)


def flatten(value: Any) -> tuple[list[Any], Any]:
    """The leaves of tuples, lists and dicts, and their structure."""
    return jax.tree.flatten(value, is_leaf=lambda leaf: isinstance(leaf, IndexedSlices))


def flatten_arrays(value: Any) -> tuple[list[Any], Any]:
    """As `flatten`, where a list of numbers is one array."""
    leaves, structure = jax.tree.flatten(value, is_leaf=lambda v: isinstance(v, IndexedSlices) or _is_numbers(v))
    return [_from_list(leaf) for leaf in leaves], structure


def transpose(parts: Parts, what: str, split: Any = flatten) -> tuple[list[Parts], Any]:
    """From a structure for each group of replicas, the parts of each leaf, and the structure."""
    flat = [split(value) for _, value in parts]
    for (ids, _), (_, structure) in zip(parts, flat, strict=True):
        if structure != flat[0][1]:
            raise InputError(
                f"The replicas differ in the structure of {what}: replica {parts[0][0][0]} has {_sketch(flat[0][1])}, "
                f"and replica {ids[0]} has {_sketch(structure)}. Give them the same tuples, lists and dict keys."
            )
    by_leaf = zip(*(leaves for leaves, _ in flat), strict=True)
    return [[(ids, leaf) for (ids, _), leaf in zip(parts, pieces, strict=True)] for pieces in by_leaf], flat[0][1]


def signature(value: Any) -> list[Any]:
    """The dtype and the shape, as JSON holds them."""
    if isinstance(value, IndexedSlices):
        return [f"IndexedSlices of {value.dtype}", list(value.values.shape)]
    if is_array(value):
        return [str(jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)), list(value.shape)]
    if isinstance(value, int | float | complex):
        return [str(jnp.result_type(value)), []]
    return ["object", list(value.shape) if isinstance(value, np.ndarray) else []]


def check_alike(
    what: str, signatures: Sequence[Sequence[Any]], same_from: int | None = 0, but: int | None = None
) -> None:
    """Require one dtype and rank of all replicas, and one size of each dimension from `same_from` on, `but` for one."""

    def key(dtype: str, shape: list[int]) -> Any:
        sizes = [size for d, size in enumerate(shape) if same_from is not None and d >= same_from and d != but]
        return dtype, len(shape), sizes

    for replica, theirs in enumerate(signatures):
        if key(*theirs) != key(*signatures[0]):
            free = 0 if same_from == 1 else but
            sizes = "rank" if same_from is None else "shape" if free is None else f"shape apart from dimension {free}"
            raise InputError(
                f"The pieces of {what} differ: replica 0 has {signatures[0][0]}{tuple(signatures[0][1])}, and replica "
                f"{replica} has {theirs[0]}{tuple(theirs[1])}. Cast or pad them to one dtype and one {sizes}."
            )


def unpadded(block: Any, shape: Sequence[int]) -> Any:
    """A replica's piece, from its block of a stacked array."""
    if not shape:
        return block.reshape(())
    return block if block.shape == tuple(shape) else jax.lax.slice(block, [0] * len(shape), shape)


def _is_numbers(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(type(v) in (bool, int, float) or _is_numbers(v) for v in value)
    )


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, list) and not value


def _from_list(value: Any) -> Any:
    if _is_numbers(value) or _is_empty_list(value):
        check_values(array := np.asarray(value))
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    return value


def _sketch(structure: Any) -> str:
    return str(structure).removeprefix("PyTreeDef(").removesuffix(")")
