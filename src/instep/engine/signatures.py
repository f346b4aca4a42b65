"""The arguments and the results of a compiled function: which are arrays, which are per replica, which are fixed."""

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.adapters.jax_tracing import is_traced
from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.engine.replicas import summed
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.traced import TracedBackend, choose, cut_up, join
from instep.engine.replicas.values import (
    HostPieces,
    PerReplica,
    Shapes,
    Spread,
    Stacked,
    as_given,
    batch_of,
    is_on_each_replica,
    mark_on_each_replica,
    parts_of,
)
from instep.engine.tracing import Recorder
from instep.state import context
from instep.state.mesh import AXIS, block_shape
from instep.state.replica_group import ReplicaGroup

import jax
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    sharding: NamedSharding | None = None  # unless it is only a strategy's copies
    is_summed: bool = False  # a gradient that is a sum over the replicas
    is_on_each_replica: bool = False  # a result of `run`
    group: ReplicaGroup | None = None  # whose batch it is, if that has one replica


class _Blocks(NamedTuple):
    """A PerReplica that crosses as one stacked array."""

    shapes: Shapes
    dtype: Any
    group: ReplicaGroup
    is_input: bool
    is_summed: bool = False
    is_batch: bool = False  # the rows of a distributed dataset


class _Fixed:
    """Anything else. Each value has a trace of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value
        # repr tells 0.0 from -0.0, and makes NaN equal to itself.
        content = repr(value) if isinstance(value, float) else value if isinstance(value, Hashable) else id(value)
        self._key = (type(value), content)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fixed) and self._key == other._key


@jax.tree_util.register_pytree_node_class
class _OneByOne:
    """A PerReplica that crosses piece by piece."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values

    def tree_flatten(self) -> tuple[Sequence[Any], None]:
        return self._values, None

    @classmethod
    def tree_unflatten(cls, _: None, values: Sequence[Any]) -> PerReplica:
        return PerReplica(values)


@dataclass(frozen=True)
class Signature:
    """A structure of values, without the contents of its arrays."""

    structure: Any
    kinds: tuple[Any, ...]

    @property
    def group(self) -> ReplicaGroup | None:
        """That of the first value that a strategy made."""
        return next((kind.group for kind in self._arrays if kind.group is not None), None)

    @property
    def batch(self) -> context.Batch | None:
        """The first distributed batch."""
        batches = (kind for kind in self.kinds if isinstance(kind, _Blocks) and kind.is_batch)
        return next((context.Batch(sum(shape[0] for shape in kind.shapes), kind.group) for kind in batches), None)

    @property
    def fixed(self) -> tuple[Any, ...]:
        """The values that are no arrays."""
        return tuple(kind for kind in self.kinds if isinstance(kind, _Fixed))

    @property
    def _arrays(self) -> list[_Array | _Blocks]:
        return [kind for kind in self.kinds if not isinstance(kind, _Fixed)]

    @property
    def stacked(self) -> list[bool]:
        """For each array, whether it has a block on each replica."""
        return [isinstance(kind, _Blocks) for kind in self._arrays]

    @property
    def with_rows(self) -> list[bool]:
        """For each array, whether it is stacked, or the batch of a single replica."""
        return [kind.group is not None for kind in self._arrays]

    @property
    def shardings(self) -> list[NamedSharding | None]:
        """For each array, its layout."""
        return [getattr(kind, "sharding", None) for kind in self._arrays]

    @property
    def meshes(self) -> list[tuple[str, tuple[int, ...], Any]]:
        """A name, the shape and the mesh of each array that lies on one."""
        return [("an argument", k.shape, k.sharding.mesh) for k in self.kinds if isinstance(k, _Array) and k.sharding]

    @property
    def paths(self) -> list[tuple[Any, ...]]:
        """For each array, the keys that lead to it."""

        def below(structure: Any) -> Iterator[tuple[Any, ...]]:
            if (node := structure.node_data()) is None:
                yield ()
            for index, child in enumerate(structure.children()):
                key = node[1][index] if node[0] is dict else index
                yield from ((key, *path) for path in below(child))

        pairs = zip(below(self.structure), self.kinds, strict=True)
        return [path for path, kind in pairs if not isinstance(kind, _Fixed)]

    def with_shardings(self, shardings: Sequence[NamedSharding | None]) -> "Signature":
        """That of the same arrays in other layouts."""
        own = iter(shardings)
        pairs = ((kind, None if isinstance(kind, _Fixed) else next(own)) for kind in self.kinds)
        return Signature(self.structure, tuple(k._replace(sharding=_plain(s)) if s else k for k, s in pairs))

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Each array as one replica sees it."""
        return [
            jax.ShapeDtypeStruct(block_shape(kind.shapes), kind.dtype)
            if isinstance(kind, _Blocks)
            else jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
            for kind in self._arrays
        ]

    def in_trace(self, recorder: Recorder, arrays: Sequence[Any], joins_batches: bool) -> Any:
        """The arguments, as the traced function gets them. `run` finds the pieces of a batch that has been joined."""

        def per_replica(kind: _Blocks, block: Any) -> Spread:
            parts = cut_up(block, kind.shapes)
            summed.mark_summed(piece for _, piece in parts if kind.is_summed)
            return Spread(recorder.backend(kind.group), parts, kind.is_input)

        def spread(kind: _Blocks, block: Any) -> Any:
            if not (kind.is_batch and joins_batches):
                return per_replica(kind, block)
            recorder.run_on(kind.group)
            batch = join(block, kind.shapes)
            recorder.batches[id(batch)] = batch, functools.cache(lambda: per_replica(kind, block))
            return batch

        return self._fill(iter(arrays), spread)

    def from_devices(self, arrays: Sequence[Any]) -> Any:
        """The results, as the caller gets them."""

        def spread(kind: _Blocks, array: Any) -> Stacked:
            value = Stacked(kind.group, array, kind.shapes)
            summed.mark_summed([value] * kind.is_summed)
            return value

        return self._fill(iter(arrays), spread)

    def _fill(self, arrays: Iterator[Any], spread: Callable[[_Blocks, Any], Any]) -> Any:
        def value(kind: Any) -> Any:
            if isinstance(kind, _Fixed):
                return kind.value
            array = next(arrays)
            if isinstance(kind, _Blocks):
                return spread(kind, array)
            if kind.is_summed:
                summed.mark_summed([array])
            return mark_on_each_replica(array) if kind.is_on_each_replica else array

        return self.structure.unflatten(map(value, self.kinds))


def split_arguments(arguments: Any) -> tuple[Signature, list[Any]]:
    """The signature that selects a trace, and the arrays and PerReplicas that it takes."""
    leaves, structure = _flatten(arguments)
    leaves = list(map(as_given, leaves))
    for own in _objects_in(structure):
        # Beside an object's arrays a number is state, as the count of a `TrainState` is, and not a setting.
        if any(map(is_array, leaves[own])):
            leaves[own] = [np.asarray(leaf) if type(leaf) in (int, float) else leaf for leaf in leaves[own]]
    kinds = tuple(map(_argument_kind, leaves))
    return Signature(structure, kinds), [v for v, k in zip(leaves, kinds, strict=True) if not isinstance(k, _Fixed)]


def split_results(results: Any, recorder: Recorder) -> tuple[Signature, list[Any]]:
    """In a trace: the signature of the results, and their arrays.

    A batch that is returned is the global one, unless the function works on replicas.
    """
    if recorder.uses_replicas:
        results = jax.tree.map(recorder.per_replica, results)
    (leaves, structure), kinds, arrays = _flatten(results), list[Any](), []
    for leaf in leaves:
        if isinstance(leaf, Spread):
            backend = recorder.backend(leaf.backend.group)
            assert isinstance(backend, TracedBackend)
            parts = parts_of(leaf, backend)
            blocks, shapes = backend.as_blocks("a result of instep.function", parts)
            arrays.append(choose(blocks))
            is_summed = summed.is_gradient(parts[0][1], backend)
            kinds.append(_Blocks(shapes, arrays[-1].dtype, backend.group, False, is_summed))
        elif is_array(leaf):
            kinds.append(_array_kind(leaf))
            arrays.append(leaf)
        else:
            kinds.append(_Fixed(leaf))
    return Signature(structure, tuple(kinds)), arrays


@functools.lru_cache(256)
def _objects_in(structure: Any) -> list[slice]:
    """The leaves of each outermost pytree of a library's own class."""
    if (node := structure.node_data()) is None or node[0].__module__.startswith("instep."):
        return []
    if not issubclass(node[0], Mapping | list | tuple):
        return [slice(0, structure.num_leaves)] * bool(structure.num_leaves)
    found, start = [], 0
    for child in structure.children():
        found += [slice(start + own.start, start + own.stop) for own in _objects_in(child)]
        start += child.num_leaves
    return found


def _argument_kind(value: Any) -> Any:
    if isinstance(value, Spread):
        shapes, dtype = value.signature()
        is_batch = isinstance(value, HostPieces) and bool(shapes[0])
        return _Blocks(shapes, dtype, value.backend.group, value.is_input, summed.is_summed(value), is_batch)
    check_values(value)
    if is_array(value):
        return _array_kind(value)
    if hasattr(value, "__array__") and not isinstance(value, keras.Variable | str):
        raise InputError(
            f"A compiled function takes NumPy and JAX arrays of numbers, and got a {type(value).__name__} of "
            f"{getattr(value, 'dtype', 'values')}. Convert it first; for text, use a StringLookup in dataset.map."
        )
    return _Fixed(value)


def _array_kind(value: Any) -> _Array:
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    sharding = None if is_traced(value) else getattr(value, "sharding", None)
    if not isinstance(sharding, NamedSharding) or (sharding.mesh.axis_names == (AXIS,) and value.is_fully_replicated):
        sharding = None
    weak_type = getattr(value, "weak_type", False)
    return _Array(
        value.shape,
        dtype,
        weak_type,
        sharding and _plain(sharding),
        summed.is_summed(value),
        is_on_each_replica(value),
        batch_of(value),
    )


@functools.lru_cache(256)
def _plain(sharding: NamedSharding) -> NamedSharding:
    """JAX has several spellings of one layout."""
    entries = list(sharding.spec)
    while entries and not entries[-1]:
        entries.pop()
    return NamedSharding(sharding.mesh, PartitionSpec(*entries))


def _flatten(value: Any) -> tuple[list[Any], Any]:
    def by_pieces(leaf: Any) -> bool:
        return isinstance(leaf, PerReplica) and not (isinstance(leaf, Spread) and leaf.stackable())

    leaves, structure = jax.tree.flatten(value)
    if any(map(by_pieces, leaves)):
        return _flatten(
            jax.tree.unflatten(structure, [_OneByOne(leaf.values) if by_pieces(leaf) else leaf for leaf in leaves])
        )
    return leaves, structure
