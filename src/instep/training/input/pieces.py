"""One step's data on the host: this worker's pieces, and the shapes of everyone's."""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import keras_data
from instep.base.errors import InputError
from instep.base.host_arrays import check_unmasked
from instep.data.columns import Rows
from instep.engine.replicas.values import Shapes, check_alike, flatten_arrays
from instep.state.mesh import split_rows
from instep.state.replica_group import ReplicaGroup

import jax
import numpy as np


class Pieces(NamedTuple):
    structure: Any
    pieces: list[list[np.ndarray]]  # for each array of the structure, one for each of this worker's replicas
    shapes: list[Shapes]


def to_host(batch: Any) -> Any:
    """The batch with NumPy arrays, or `Rows`, in place of any library's."""
    leaves, structure = flatten_arrays(batch)
    return structure.unflatten(map(array_on_host, leaves))


def array_on_host(leaf: Any) -> Rows | np.ndarray:
    """One array of a batch."""
    check_unmasked(leaf)
    return leaf if isinstance(leaf, Rows) else keras_data.dense(leaf)


def split(batch: Any, group: ReplicaGroup) -> Pieces:
    """Cut a global batch between the replicas."""
    leaves, structure = jax.tree.flatten(batch)
    step = Pieces(structure, [], [])
    for leaf in leaves:
        if isinstance(leaf, Rows) or leaf.ndim:
            pieces, shapes = split_array(leaf, group)
            step.shapes.append(shapes)
        elif group.size == 1:
            pieces = [leaf]
            step.shapes.append(((),))
        else:
            raise InputError(
                f"A batch holds a single number, which {group.size} replicas cannot share. Batch the dataset, as in "
                "dataset.batch(32), or give each replica whole elements with distribute_datasets_from_function."
            )
        step.pieces.append(pieces)
    return step


def split_array(
    leaf: Rows | np.ndarray, group: ReplicaGroup, convert: Callable[[np.ndarray], Any] = lambda rows: rows
) -> tuple[list[np.ndarray], Shapes]:
    """This worker's pieces, which are all that it reads, and every replica's shape. Neighbours share one read."""
    ranges, pieces = split_rows(len(leaf), group.size), []
    for _, neighbours in itertools.groupby(enumerate(group.local), lambda pair: pair[1] - pair[0]):
        own = [ranges[replica] for _, replica in neighbours]
        rows = convert(read_rows(leaf, start := own[0].start, own[-1].stop))
        pieces += [rows[part.start - start : part.stop - start] for part in own]
    return pieces, tuple((len(own), *pieces[0].shape[1:]) for own in ranges)


def assemble(batches: Sequence[Any], group: ReplicaGroup, example: Any) -> Pieces | None:
    """A step from one batch, or None, for each local replica. The result is None once every worker's data has ended.

    A replica without a batch gets an empty one. `example` is an earlier batch of this worker, if there was one.
    """
    own = [None if batch is None else _describe(batch) for batch in batches]
    told = [signature for theirs in group.workers.gather("the next batch", own) for signature in theirs]
    first = next((signature for signature in told if signature is not None), None)
    if first is None:
        return None
    for replica, signature in enumerate(told):
        if signature is not None and signature[0] != first[0]:
            raise InputError(
                f"The replicas' batches differ in structure: replica {told.index(first)} has {_nest(first[0])}, and "
                f"replica {replica} has {_nest(signature[0])}. Give them the same tuples and dict keys."
            )
    if None in told and not all(shape for _, shape in first[1]):
        return None  # A single number has no empty form, so such a last step is dropped.
    arrays = [
        signature[1] if signature else [[dtype, [0, *shape[1:]]] for dtype, shape in first[1]] for signature in told
    ]
    step = Pieces(jax.tree.structure(_nest(first[0]) if example is None else example), [], [])
    given = [None if batch is None else jax.tree.leaves(batch) for batch in batches]
    for position, signatures in enumerate(zip(*arrays, strict=True)):
        check_alike("a batch", signatures, same_from=1)
        empty = np.zeros([0, *signatures[0][1][1:]], jax.numpy.dtype(signatures[0][0]))
        step.pieces.append([empty if leaves is None else leaves[position].copy() for leaves in given])
        step.shapes.append(tuple(tuple(shape) for _, shape in signatures))
    return step


def map_step(function: Callable[[Any], Any], step: Pieces) -> Pieces:
    """Apply a function that keeps a batch's rows to each of this worker's pieces."""
    if not step.pieces:
        return step
    mapped = [jax.tree.flatten(function(step.structure.unflatten(own))) for own in zip(*step.pieces, strict=True)]
    if mapped[0][1] == step.structure and all(map(operator.is_, mapped[0][0], (own[0] for own in step.pieces))):
        return step
    pieces = [list(map(np.asarray, own)) for own in zip(*(leaves for leaves, _ in mapped), strict=True)]
    return Pieces(mapped[0][1], pieces, [tuple(s[:1] + own[0].shape[1:] for s in step.shapes[0]) for own in pieces])


def read_rows(leaf: Rows | np.ndarray, start: int, stop: int) -> np.ndarray:
    """A copy of some rows. A generator may refill its array while the step that reads it is still waiting to run."""
    return leaf.read(start, stop) if isinstance(leaf, Rows) else leaf[start:stop].copy()


def _describe(batch: Any) -> list[Any]:
    """The nesting and each array's dtype and shape, as JSON holds them."""

    def nesting(value: Any) -> Any:
        if isinstance(value, Mapping):
            return ["dict", [[key, nesting(value[key])] for key in sorted(value)]]
        if isinstance(value, tuple | list):
            return ["list" if isinstance(value, list) else "tuple", [nesting(item) for item in value]]
        return None if value is None else "array"

    def dtype(array: np.ndarray) -> str:
        return array.dtype.kind if array.dtype.kind in "OUS" else str(jax.dtypes.canonicalize_dtype(array.dtype))

    return [nesting(batch), [[dtype(leaf), list(leaf.shape)] for leaf in jax.tree.leaves(batch)]]


def _nest(nesting: Any) -> Any:
    """A structure of the described nesting, with the word "array" at each array."""
    if not isinstance(nesting, list):
        return nesting
    kind, items = nesting
    if kind == "dict":
        return {key: _nest(item) for key, item in items}
    return (list if kind == "list" else tuple)(map(_nest, items))
