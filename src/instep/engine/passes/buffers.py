"""Sum, scatter and gather many arrays over the replicas in few collectives. All of it runs inside `jax.shard_map`."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from instep.engine.graph import accumulator
from instep.engine.kernels import collectives, copies, sums, transfers
from instep.engine.kernels.transfers import Pending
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
    return start_sums(parts, mesh, [bucketing] * len(parts), dimensions).wait()


def start_sums(
    parts: Sequence[jax.Array], mesh: DeviceMesh, bucketings: Sequence[Bucketing], dimensions: Sequence[int | None]
) -> Pending:
    """As `sum_in_buffers`, with a bucketing for each part. Between CPU hosts, work can go on before they are taken."""
    if mesh.replicas == 1:
        return Pending(list(parts))
    started: list[tuple[list[int], Pending]] = []
    for bucketing in dict.fromkeys(bucketings):
        own = {i: _for_the_way(part, bucketing) for i, part in enumerate(parts) if bucketings[i] == bucketing}
        for members in _packs({i: part for i, part in own.items() if dimensions[i] is None}, bucketing):
            started.append((members, _start_sum(mesh, [own[index] for index in members])))
        for members in _buckets({i: part for i, part in own.items() if dimensions[i] is not None}, bucketing):
            stacked = [_by_replica(own[index], dimensions[index], mesh.shard_group.replicas) for index in members]
            started.append((members, _start_scatter(mesh, stacked)))
    dtypes, (values, finish) = [part.dtype for part in parts], _together(started)
    return Pending(values, lambda own: [total.astype(dtype) for total, dtype in zip(finish(own), dtypes, strict=True)])


def start_gathers(
    shards: Sequence[jax.Array], dimensions: Sequence[int], mesh: DeviceMesh, bucketing: Bucketing
) -> Pending:
    """The results are the whole arrays, of which each is a shard along its dimension."""
    mesh, shapes = mesh.shard_group, [shard.shape for shard in shards]
    started = [
        (members, _start_gather(mesh, [shards[index] for index in members]))
        for members in _buckets(dict(enumerate(shards)), bucketing, mesh.replicas)
    ]
    values, finish = _together(started)

    def whole(pieces: jax.Array, d: int, shape: tuple[int, ...]) -> jax.Array:
        return jnp.moveaxis(pieces, 0, d).reshape(*shape[:d], len(pieces) * shape[d], *shape[d + 1 :])

    return Pending(values, lambda own: list(map(whole, finish(own), dimensions, shapes)))


def _together(started: Sequence[tuple[list[int], Pending]]) -> Pending:
    """Each has the places of its results."""
    ends = [(members, len(pending.values), pending.finish) for members, pending in started]

    def finish(values: Sequence[jax.Array]) -> list[jax.Array]:
        results: dict[int, jax.Array] = {}
        unused = iter(values)
        for members, count, end in ends:
            results.update(zip(members, end(list(itertools.islice(unused, count))), strict=True))
        return [results[index] for index in range(len(results))]

    return Pending([value for _, pending in started for value in pending.values], finish)


def _start_gather(mesh: DeviceMesh, shards: list[jax.Array]) -> Pending:
    if transfers.serves(mesh):
        return transfers.start(transfers.GATHER, mesh, shards)
    # XLA would move a later reshape through `join` one part at a time, and after 50 report that it is stuck.
    buffer = collectives.all_gather(mesh, copies.join(mesh, [shard.reshape(1, -1) for shard in shards]))
    pieces = copies.cut(mesh, buffer, [shard.shape for shard in shards])
    # XLA would read a bias from the buffer again in the backward pass, and so keep all of that.
    small = {index: own for index, own in enumerate(pieces) if 64 * own.size < buffer.size}
    small = jax.lax.optimization_barrier(small) if small else small
    return Pending([small.get(index, own) for index, own in enumerate(pieces)])


def _for_the_way(part: jax.Array, bucketing: Bucketing) -> jax.Array:
    if bucketing.dtype and jnp.issubdtype(part.dtype, jnp.floating):
        return part.astype(bucketing.dtype)
    return part.astype("int32" if part.dtype == bool else accumulator(part.dtype))


def _start_sum(mesh: DeviceMesh, parts: list[jax.Array]) -> Pending:
    if transfers.serves(mesh):
        return transfers.start(transfers.SUM, mesh, parts)
    if sums.serves(mesh, parts):
        return Pending(sums.sum_parts(mesh, parts))
    if len(parts) == 1:
        return Pending([collectives.all_sum(mesh, parts[0])])
    buffer = collectives.all_sum(mesh, copies.join(mesh, [part.ravel() for part in parts]))
    return Pending(copies.cut(mesh, buffer, [part.shape for part in parts]))


def _start_scatter(mesh: DeviceMesh, stacked: list[jax.Array]) -> Pending:
    group, shapes = mesh.shard_group, [part.shape[1:] for part in stacked]
    buffer = copies.join(mesh, [part.reshape(len(part), -1) for part in stacked])
    if transfers.serves(group):
        tickets, finish = transfers.start(transfers.SCATTER, group, [buffer])
        return Pending(tickets, lambda own: copies.cut(mesh, finish(own)[0], shapes))
    buffer = collectives.scatter_sum(group, buffer)
    return Pending(
        copies.cut(mesh, buffer if group is mesh else collectives.all_sum(mesh.across_groups, buffer), shapes)
    )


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
    if not bucketing.is_automatic:
        return _packs(arrays, bucketing, times)
    small = {key: a for key, a in arrays.items() if a.size * a.dtype.itemsize * times < BUCKET_BYTES // 4}
    large = ([key] for key in arrays if key not in small)
    return itertools.chain(large, _packs(small, Bucketing(bytes_per_pack=BUCKET_BYTES), times))


def _by_replica(whole: jax.Array, dimension: Any, replicas: int) -> jax.Array:
    """The shards, stacked."""
    whole = pad_to_divide(whole, dimension, replicas)
    before, size, after = whole.shape[:dimension], whole.shape[dimension], whole.shape[dimension + 1 :]
    return jnp.moveaxis(whole.reshape(*before, replicas, size // replicas, *after), dimension, 0)
