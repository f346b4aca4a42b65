"""Sum, scatter and gather many arrays over the replicas in few collectives. All of it runs inside `jax.shard_map`."""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from instep.engine.kernels import collectives
from instep.engine.kernels.sums import sum_parts
from instep.engine.replicas.backend import accumulator
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing
from instep.state.sharding.shards import pad_to_divide

import jax
import jax.numpy as jnp

BUCKET_BYTES = 2**24  # of sharded state that travels together, since a buffer is a second copy


def sum_in_buffers(
    parts: Sequence[jax.Array], mesh: DeviceMesh, bucketing: Bucketing, dimensions: Sequence[int | None]
) -> list[jax.Array]:
    """Each part's sum over the replicas. Where it has a dimension, only this replica's shard of that, padded."""
    if mesh.replicas == 1:
        return list(parts)
    wide = [part.astype("int32" if part.dtype == bool else accumulator(part.dtype)) for part in parts]
    totals: dict[int, jax.Array] = {}
    group = mesh.shard_group
    for members in _packs({i: wide[i] for i, d in enumerate(dimensions) if d is None}, bucketing):
        sums = sum_parts([wide[index] for index in members], mesh, functools.partial(_sum_joined, mesh))
        totals.update(zip(members, sums, strict=True))
    for members in _buckets({i: wide[i] for i, d in enumerate(dimensions) if d is not None}, bucketing):
        own = [_by_replica(wide[index], dimensions[index], group.replicas) for index in members]
        buffer = collectives.scatter_sum(group, collectives.join(mesh, [part.reshape(len(part), -1) for part in own]))
        buffer = buffer if group is mesh else collectives.all_sum(mesh.across_groups, buffer)
        totals.update(zip(members, _cut(buffer, [part.shape[1:] for part in own]), strict=True))
    return [totals[index].astype(part.dtype) for index, part in enumerate(parts)]


def gather_in_buffers(
    shards: Sequence[jax.Array], dimensions: Sequence[int], mesh: DeviceMesh, bucketing: Bucketing
) -> list[jax.Array]:
    """The whole array of which each is a shard along its dimension."""
    wholes, mesh = {}, mesh.shard_group
    for members in _buckets(dict(enumerate(shards)), bucketing, mesh.replicas):
        # XLA would move a later reshape through `join` one part at a time, and after 50 report that it is stuck.
        own = collectives.join(mesh, [shards[index].reshape(1, -1) for index in members])
        buffer = collectives.all_gather(mesh, own)
        for index, pieces in zip(members, _cut(buffer, [shards[index].shape for index in members]), strict=True):
            d, shape = dimensions[index], shards[index].shape
            wholes[index] = jnp.moveaxis(pieces, 0, d).reshape(*shape[:d], len(pieces) * shape[d], *shape[d + 1 :])
        # XLA would read a bias from the buffer again in the backward pass, and so keep all of that.
        if small := [index for index in members if 64 * wholes[index].size < buffer.size]:
            wholes.update(zip(small, jax.lax.optimization_barrier([wholes[index] for index in small]), strict=True))
    return [wholes[index] for index in range(len(shards))]


def _sum_joined(mesh: DeviceMesh, *parts: jax.Array) -> list[jax.Array]:
    if len(parts) == 1:
        return [collectives.all_sum(mesh, parts[0])]
    buffer = collectives.all_sum(mesh, collectives.join(mesh, [part.ravel() for part in parts]))
    return list(_cut(buffer, [part.shape for part in parts]))


def _packs(arrays: dict[int, jax.Array], bucketing: Bucketing, times: int = 1) -> Iterator[list[int]]:
    """The keys of the arrays that share each buffer."""
    by_type = collections.defaultdict(list)
    for key, array in arrays.items():
        by_type[array.dtype].append(key)
    for dtype, keys in by_type.items():
        for pack in bucketing.split([arrays[key].size * dtype.itemsize * times for key in keys]):
            yield [keys[position] for position in pack]


def _buckets(arrays: dict[int, jax.Array], bucketing: Bucketing, times: int = 1) -> Iterator[list[int]]:
    """As `_packs`. Unless the user has chosen a bucketing, buffers stay small and a large array needs none."""
    if bucketing != Bucketing():
        return _packs(arrays, bucketing, times)
    small = {key: a for key, a in arrays.items() if a.size * a.dtype.itemsize * times < BUCKET_BYTES // 4}
    large = ([key] for key in arrays if key not in small)
    return itertools.chain(large, _packs(small, Bucketing(bytes_per_pack=BUCKET_BYTES), times))


def _by_replica(whole: jax.Array, dimension: Any, replicas: int) -> jax.Array:
    """The shards, stacked."""
    whole = pad_to_divide(whole, dimension, replicas)
    before, size, after = whole.shape[:dimension], whole.shape[dimension], whole.shape[dimension + 1 :]
    return jnp.moveaxis(whole.reshape(*before, replicas, size // replicas, *after), dimension, 0)


def _cut(buffer: jax.Array, shapes: Sequence[tuple[int, ...]]) -> Iterator[jax.Array]:
    """The arrays that lie end to end along the last dimension."""
    start = 0
    for shape in shapes:
        stop = start + math.prod(shape)
        yield jax.lax.slice_in_dim(buffer, start, stop, axis=-1).reshape((*buffer.shape[:-1], *shape))
        start = stop
