"""Tell where the shards of an array lie, and join them."""

from collections.abc import Container
from typing import Any

from instep.base.adapters import jax_arrays
from instep.cluster.process_group import ProcessGroup
from instep.state.exchange import share_arrays

import jax
import numpy as np


def is_joint(sharding: Any) -> bool:
    """Whether such an array is sharded over several workers' devices, so that they must all work on it together."""
    return sharding is not None and not (sharding.is_fully_addressable or sharding.is_fully_replicated)


def is_on_workers(value: Any) -> bool:
    """Whether `value` is a computed array with shards or copies on other workers."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_fully_addressable


def whole(array: jax.Array) -> np.ndarray:
    """The array on the host. JAX's own conversion would keep that copy for as long as the array lives."""
    if array.is_fully_replicated:
        return _on_host(array.addressable_data(0))
    if jax_arrays.needs_other_workers(array.sharding, array.shape):
        return np.asarray(array)
    result = np.empty(array.shape, array.dtype)
    for shard in {str(shard.index): shard for shard in array.addressable_shards}.values():
        result[shard.index] = _on_host(shard.data)
    return result


def join(workers: ProcessGroup, place: str, array: jax.Array, readers: Container[int] | None = None) -> np.ndarray:
    """The whole array, or for a rank that is not among the `readers` none of it. Every worker must call this."""
    own = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    corners = [[index.start or 0 for index in shard.index] for shard in own]
    offers = share_arrays(workers, place, [_on_host(shard.data) for shard in own], corners, readers)
    result, shape = np.empty(array.shape if offers else 0, array.dtype), array.sharding.shard_shape(array.shape)
    for pieces, theirs in offers:
        for corner, piece in zip(theirs, pieces, strict=True):
            result[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))] = piece
    return result


def pad_to_divide(value: jax.Array, dimension: int, replicas: int) -> jax.Array:
    """Append zeros, which add nothing to a sum, until the replicas divide `dimension`."""
    missing = -value.shape[dimension] % replicas
    if not missing:
        return value
    return jax.numpy.pad(value, [(0, missing if d == dimension else 0) for d in range(value.ndim)])


def describe_mesh(mesh: jax.sharding.Mesh) -> str:
    """The axes and the devices, for a message."""
    axes = ", ".join(f"{axis}={size}" for axis, size in mesh.shape.items())
    ids = [str(device.id) for device in mesh.devices.flat]
    return f"({axes}; devices {', '.join(ids if len(ids) < 9 else [*ids[:4], '...', ids[-1]])})"


def _on_host(shard: jax.Array) -> np.ndarray:
    return np.asarray(jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard]))
