"""The arguments and the results of a compiled function: which are arrays, which are per replica, which are fixed."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.adapters.jax_tracing import is_traced
from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.engine.executor import as_local
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.summed import is_gradient, is_summed, mark_summed
from instep.engine.replicas.traced import TracedBackend, choose, cut_up
from instep.engine.replicas.values import PerReplica, Shapes, Spread, Stacked, parts_of
from instep.engine.site import Site
from instep.engine.tracing import Recorder
from instep.state.mesh import AXIS, block_shape
from instep.state.replica_group import ReplicaGroup

import jax
import keras


class _Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    weak_type: bool
    mesh: Any = None  # unless it is only a strategy's copies


class _Blocks(NamedTuple):
    """A PerReplica that crosses as one stacked array."""

    shapes: Shapes
    dtype: Any
    group: ReplicaGroup
    is_input: bool
    is_summed: bool = False  # a gradient that is the same on all replicas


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
        """The replica group of the first value that a strategy made."""
        return next((kind.group for kind in self.kinds if isinstance(kind, _Blocks)), None)

    @property
    def meshes(self) -> list[tuple[str, tuple[int, ...], Any]]:
        """A name, the shape and the mesh of each array that lies on one."""
        return [("an argument", k.shape, k.mesh) for k in self.kinds if isinstance(k, _Array) and k.mesh is not None]

    @property
    def fixed(self) -> tuple[Any, ...]:
        """The values that are no arrays."""
        return tuple(kind for kind in self.kinds if isinstance(kind, _Fixed))

    @property
    def stacked(self) -> list[bool]:
        """For each array, whether it has a block on each replica."""
        return [isinstance(kind, _Blocks) for kind in self.kinds if not isinstance(kind, _Fixed)]

    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        """Each array as one device sees it."""
        return [
            jax.ShapeDtypeStruct(block_shape(kind.shapes), kind.dtype)
            if isinstance(kind, _Blocks)
            else jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)
            for kind in self.kinds
            if not isinstance(kind, _Fixed)
        ]

    def in_trace(self, recorder: Recorder, arrays: Sequence[Any]) -> Any:
        """The arguments, as the traced function gets them."""

        def spread(kind: _Blocks, block: Any) -> Any:
            parts = cut_up(block, kind.shapes)
            mark_summed(piece for _, piece in parts if kind.is_summed)
            return Spread(recorder.backend(kind.group), parts, kind.is_input)

        return self._fill(iter(arrays), spread, lambda array: array)

    def from_devices(self, arrays: Sequence[Any], group: ReplicaGroup | None) -> Any:
        """The results, as the caller gets them."""
        mesh = None if group is None else group.mesh

        def spread(kind: _Blocks, array: Any) -> Stacked:
            value = Stacked(kind.group, array, kind.shapes)
            mark_summed([value] * kind.is_summed)
            return value

        return self._fill(iter(arrays), spread, lambda array: as_local(array, mesh))

    def _fill(self, arrays: Iterator[Any], spread: Any, plain: Any) -> Any:
        def value(kind: Any) -> Any:
            if isinstance(kind, _Fixed):
                return kind.value
            return spread(kind, next(arrays)) if isinstance(kind, _Blocks) else plain(next(arrays))

        return self.structure.unflatten(map(value, self.kinds))


def split_arguments(arguments: Any) -> tuple[Signature, list[Any]]:
    """The signature that selects a trace, and the arrays and PerReplicas that it takes."""
    leaves, structure = _flatten(arguments)
    for leaf in leaves:
        check_values(leaf)
        if hasattr(leaf, "__array__") and not (is_array(leaf) or isinstance(leaf, Spread | keras.Variable | str)):
            raise InputError(
                f"A compiled function takes NumPy and JAX arrays of numbers, and got a {type(leaf).__name__} of "
                f"{getattr(leaf, 'dtype', 'values')}. Convert it first; for text, use a StringLookup in dataset.map."
            )
    kinds = [
        _Blocks(*v.signature(), v.backend.group, v.is_input, is_summed(v)) if isinstance(v, Spread) else _kind(v)
        for v in leaves
    ]
    return Signature(structure, tuple(kinds)), [
        v for v, k in zip(leaves, kinds, strict=True) if not isinstance(k, _Fixed)
    ]


def to_devices(values: Sequence[Any], site: Site | None) -> list[Any]:
    """The second result of `split_arguments`, as a program takes it."""
    if site is None:
        return list(values)
    return [value.stacked() if isinstance(value, Spread) else site.mesh.admit(value) for value in values]


def split_results(results: Any, recorder: Recorder) -> tuple[Signature, list[Any]]:
    """In a trace: the signature of the results, and their arrays."""
    leaves, structure = _flatten(results)
    kinds, arrays = [], []
    for leaf in leaves:
        if isinstance(leaf, Spread):
            backend = recorder.backend(leaf.backend.group)
            assert isinstance(backend, TracedBackend)
            parts = parts_of(leaf, backend)
            blocks, shapes = backend.as_blocks("a result of instep.function", parts)
            arrays.append(choose(blocks))
            kinds.append(_Blocks(shapes, arrays[-1].dtype, backend.group, False, is_gradient(parts[0][1], backend)))
        else:
            kinds.append(_kind(leaf))
            arrays.extend([leaf] if is_array(leaf) else [])
    return Signature(structure, tuple(kinds)), arrays


def _kind(value: Any) -> Any:
    if not is_array(value):
        return _Fixed(value)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return _Array(value.shape, dtype, getattr(value, "weak_type", False), _mesh_of(value))


def _mesh_of(value: Any) -> Any:
    mesh = None if is_traced(value) else getattr(getattr(value, "sharding", None), "mesh", None)
    return None if mesh is None or (mesh.axis_names == (AXIS,) and value.is_fully_replicated) else mesh


def _flatten(value: Any) -> tuple[list[Any], Any]:
    def by_pieces(leaf: Any) -> bool:
        return isinstance(leaf, PerReplica) and not (isinstance(leaf, Spread) and leaf.stackable())

    leaves, structure = jax.tree.flatten(value)
    if any(map(by_pieces, leaves)):
        return _flatten(
            jax.tree.unflatten(structure, [_OneByOne(leaf.values) if by_pieces(leaf) else leaf for leaf in leaves])
        )
    return leaves, structure
