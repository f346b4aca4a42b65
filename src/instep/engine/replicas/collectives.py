"""Sums, means and concatenations over the replicas, seen from outside them."""

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.engine.replicas import summed
from instep.engine.replicas.backend import CollectiveBackend, Parts, ReplicaIds, is_numeric
from instep.engine.replicas.values import check_alike, signature
from instep.state.options import Bucketing
from instep.state.sparse import IndexedSlices, densify

import jax
import jax.numpy as jnp
import keras

Axes = int | Sequence[int]


class ReduceOp(enum.StrEnum):
    """How the replicas' values are combined. "sum" and "mean" work too."""

    SUM = "SUM"
    MEAN = "MEAN"

    @classmethod
    def _missing_(cls, value: object) -> "ReduceOp":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise InputError(f'There is no reduction {value!r}. Use "sum" or "mean".')


def refuse_second_sum(op: ReduceOp, values: Iterable[Any]) -> None:
    """A ported program may still add up its gradients, which would multiply them by the number of replicas."""
    if op is ReduceOp.SUM and any(map(summed.is_summed, values)):
        raise summed.second_sum()


def tell_before_sum(
    backend: CollectiveBackend, place: str, values: Sequence[Parts], fact: Any, is_users: bool
) -> list[list[Any]]:
    """`backend.tell` of each piece's `fact`. The user's sum of what follows from summed gradients is refused."""

    def suspicion(value: Any) -> int | None:
        array = value.values if isinstance(value, IndexedSlices) else value
        if not is_users or backend.group.size == 1 or not summed.follows_from_summed(array):
            return None
        return 0 if summed.is_rescaled(array) else backend.fingerprint(array)

    told = backend.tell(place, [_each(lambda value: [suspicion(value), fact(value)], parts) for parts in values])
    # What has taken in each replica's own rows as well differs between them.
    if any(own[0][0] is not None and all(theirs == own[0][0] for theirs, _ in own) for own in told):
        raise summed.second_sum()
    return [[own for _, own in facts] for facts in told]


def as_operand(value: Any) -> Any:
    """An array, or IndexedSlices."""
    if isinstance(value, keras.Variable):
        return value.value
    if isinstance(value, IndexedSlices | jax.Array):
        return value
    if not is_numeric(value):
        raise InputError(f"The replicas can combine only numbers and arrays, and got {value!r}. Leave it out.")
    array = jnp.asarray(value)
    if summed.resembles_summed(value):
        summed.mark_derived(array, is_rescaled=False)
    return array


def reduce(
    backend: CollectiveBackend,
    place: str,
    op: ReduceOp,
    values: Sequence[Parts],
    bucketing: Bucketing | None = None,
    is_users: bool = False,
) -> list[Any]:
    """Each value's sum or mean over the replicas, element by element. IndexedSlices alone stay sparse."""
    values = [_each(as_operand, parts) for parts in values]
    told = tell_before_sum(
        backend,
        place,
        values,
        lambda v: [isinstance(v, IndexedSlices), *_dense_signature(v)],
        is_users and op is ReduceOp.SUM,
    )
    sparse = [all(flag for flag, *_ in signatures) for signatures in told]
    for signatures, is_sparse in zip(told, sparse, strict=True):
        check_alike(place, [rest for _, *rest in signatures], same_from=int(is_sparse))
    widened = functools.partial(_countable, op=op)
    dense = [_each(widened, parts) for parts, is_sparse in zip(values, sparse, strict=True) if not is_sparse]
    totals = iter(backend.sum(place, dense, everyone(backend), bucketing))
    results = [_join_slices(backend, place, p) if s else next(totals) for p, s in zip(values, sparse, strict=True)]
    return results if op is ReduceOp.SUM else [_divided(result, backend.group.size) for result in results]


def reduce_along(
    backend: CollectiveBackend, place: str, op: ReduceOp, values: Sequence[Parts], axis: Axes
) -> list[Any]:
    """Each value's sum or mean over the replicas and along `axis`, where the pieces' sizes may differ."""
    values = [_each(lambda value: densify(as_operand(value)), parts) for parts in values]
    told = tell_before_sum(backend, place, values, signature, op is ReduceOp.SUM)
    counts, sums = [], []
    for parts, signatures in zip(values, told, strict=True):
        check_alike(place, signatures, same_from=None)
        axes = _axes(axis, len(signatures[0][1]))
        counts.append(sum(math.prod(shape[d] for d in axes) for _, shape in signatures))
        sums.append([(ids, _wide_sum(piece, axes)) for ids, piece in parts])
    results = []
    for total, count, parts in zip(reduce(backend, place, ReduceOp.SUM, sums), counts, values, strict=True):
        result, dtype = total if op is ReduceOp.SUM else total / count, parts[0][1].dtype
        results.append(result.astype(dtype) if jnp.issubdtype(dtype, jnp.floating) else result)
    return results


def gather(
    backend: CollectiveBackend, place: str, values: Sequence[Parts], axis: int
) -> list[tuple[jax.Array, list[int]]]:
    """Each value's pieces joined along `axis` in replica order, and their sizes."""
    values = [_each(lambda value: densify(as_operand(value)), parts) for parts in values]
    for signatures in backend.tell(place, [_each(signature, parts) for parts in values]):
        rank = len(signatures[0][1])
        if isinstance(axis, bool) or not isinstance(axis, int) or not 0 <= axis < rank:
            repair = f"Use an axis from 0 to {rank - 1}." if rank else "Give a scalar a dimension first, as in x[None]."
            raise InputError(f"{place} got axis={axis!r} for a value of shape {tuple(signatures[0][1])}. {repair}")
        check_alike(place, signatures, but=axis)
    return [(jnp.concatenate(ps, axis), [p.shape[axis] for p in ps]) for ps in backend.collect(place, values)]


def everyone(backend: CollectiveBackend) -> ReplicaIds:
    """All replicas."""
    return tuple(range(backend.group.size))


def _each(function: Any, parts: Parts) -> Parts:
    return [(ids, function(value)) for ids, value in parts]


def _dense_signature(value: Any) -> list[Any]:
    if isinstance(value, IndexedSlices):
        return [str(value.dtype), list(value.dense_shape or value.values.shape)]
    return signature(value)


def _countable(value: Any, op: ReduceOp) -> jax.Array:
    array: jax.Array = densify(value)
    if op is ReduceOp.MEAN and jnp.issubdtype(array.dtype, jnp.integer):
        return array.astype(float)  # The sum may not fit.
    return array.astype("int32") if array.dtype == bool else array


def _wide_sum(piece: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    wide = jnp.promote_types(piece.dtype, "float32") if jnp.issubdtype(piece.dtype, jnp.floating) else None
    return jnp.sum(piece, axes, dtype=wide)


def _divided(value: Any, divisor: int) -> Any:
    if isinstance(value, IndexedSlices):
        return IndexedSlices(value.values / divisor, value.indices, value.dense_shape)
    return value / divisor


def _join_slices(backend: CollectiveBackend, place: str, parts: Parts) -> IndexedSlices:
    fields = [_each(lambda slices: slices.values, parts), _each(lambda slices: slices.indices, parts)]
    (values, _), (indices, _) = gather(backend, place, fields, 0)
    return IndexedSlices(values, indices, parts[0][1].dense_shape)


def _axes(axis: Axes, rank: int) -> tuple[int, ...]:
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(d, int) and -rank <= d < rank for d in axes):
        raise InputError(
            f"strategy.reduce got axis={axis!r} for a value with {rank} dimension(s). Name a dimension that it has, "
            "or use axis=None to combine the replicas alone."
        )
    return tuple(d % rank for d in axes)
