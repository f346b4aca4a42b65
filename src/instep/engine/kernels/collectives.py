"""Moving and adding up arrays along a mesh's data axes, in the forms that each platform runs best."""

from collections.abc import Sequence

from instep.base.adapters.jax_lowerings import on_cpu_or
from instep.state.mesh import DeviceMesh

import jax
import numpy as np

_MOST_SHIFTS = 3  # of whole blocks between neighbours, beyond which one gather costs less


def join_rows(mesh: DeviceMesh, stacked: jax.Array, counts: Sequence[int]) -> jax.Array:
    """The global batch, from the result of `DeviceMesh.stack` for pieces with these numbers of rows.

    XLA lays out rows that the replicas do not divide in full blocks first, so some rows move to a neighbour.
    """
    block, rows, each = len(stacked) // mesh.replicas, sum(counts), -(-sum(counts) // mesh.replicas)
    places = np.array([block * replica + row for replica, count in enumerate(counts) for row in range(count)], int)
    if np.array_equal(places, np.arange(rows)):
        return stacked[:rows]
    shifts, chosen = np.unique(places // block - np.arange(rows) // each, return_inverse=True)
    if len(shifts) > _MOST_SHIFTS:
        return stacked[places]
    table = np.pad(chosen * block + places % block, (0, each * mesh.replicas - rows)).reshape(mesh.replicas, each)

    def take(own: jax.Array) -> list[jax.Array]:
        pairs = [[((r + shift) % mesh.replicas, r) for r in range(mesh.replicas)] for shift in shifts.tolist()]
        near = [jax.lax.ppermute(own, mesh.data_axes, p) if s else own for s, p in zip(shifts, pairs, strict=True)]
        return [jax.numpy.concatenate(near)[jax.numpy.asarray(table)[mesh.replica_id()]]]

    return mesh.map_devices(take, [mesh.spec(0)], [mesh.spec(0)])(stacked)[0][:rows]  # type: ignore[no-any-return]


def all_sum(mesh: DeviceMesh, part: jax.Array) -> jax.Array:
    """Inside `map_devices`, the sum of every replica's `part`."""
    if _swaps(mesh):
        # One swap beats gloo's ring, and both workers get the same bits because addition commutes.
        return part + jax.lax.ppermute(part, mesh.data_axes, [(0, 1), (1, 0)])  # type: ignore[no-any-return]
    return jax.lax.psum(part, mesh.data_axes)  # type: ignore[no-any-return]


def scatter_sum(mesh: DeviceMesh, parts: jax.Array) -> jax.Array:
    """Inside `map_devices`, the sum over the replicas of the row that belongs to this one."""
    if _swaps(mesh):
        own = mesh.replica_id()
        return parts[own] + jax.lax.ppermute(parts[1 - own], mesh.data_axes, [(0, 1), (1, 0)])  # type: ignore[no-any-return]
    return jax.lax.psum_scatter(parts, mesh.data_axes)  # type: ignore[no-any-return]


def all_gather(mesh: DeviceMesh, part: jax.Array) -> jax.Array:
    """Inside `map_devices`, every replica's `part`, one below the other."""

    def stock(own: jax.Array) -> list[jax.Array]:
        return [jax.lax.all_gather(own, mesh.data_axes, tiled=True)]

    def as_bits(own: jax.Array) -> list[jax.Array]:
        """XLA's CPU compiler would send it as float32."""
        return [jax.lax.bitcast_convert_type(stock(jax.lax.bitcast_convert_type(own, "uint16"))[0], own.dtype)]

    return (
        on_cpu_or(as_bits, stock, [part], [(mesh.replicas * len(part), *part.shape[1:])])
        if part.dtype == "bfloat16"
        else stock(part)
    )[0]


def _swaps(mesh: DeviceMesh) -> bool:
    return mesh.replicas == 2 and mesh.spans_workers and mesh.platform == "cpu"
