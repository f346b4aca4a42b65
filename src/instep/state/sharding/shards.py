"""Cut an array into shards, and join them."""

from typing import Any

from instep.cluster.process_group import ProcessGroup
from instep.state.exchange import share_arrays

import jax
import numpy as np
from jax.sharding import NamedSharding


def is_joint(sharding: Any) -> bool:
    """Whether such an array is sharded over several workers' devices, so that they must all work on it together."""
    return sharding is not None and not (sharding.is_fully_addressable or sharding.is_fully_replicated)


def is_on_workers(value: Any) -> bool:
    """Whether `value` is a computed array with shards or copies on other workers."""
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) and not value.is_fully_addressable


def cut(value: Any, sharding: NamedSharding) -> jax.Array:
    """This worker's shards of a whole value. It waits for nobody, and keeps no reference to `value`."""
    whole = np.asarray(value)
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: np.array(whole[index]))


def join(workers: ProcessGroup, place: str, array: jax.Array) -> np.ndarray:
    """The whole array. Every worker must call this."""
    own = [shard for shard in array.addressable_shards if shard.replica_id == 0]
    corners = [[index.start or 0 for index in shard.index] for shard in own]
    whole, shape = np.empty(array.shape, array.dtype), array.sharding.shard_shape(array.shape)
    for pieces, theirs in share_arrays(workers, place, [np.asarray(shard.data) for shard in own], corners):
        for corner, piece in zip(theirs, pieces, strict=True):
            whole[tuple(slice(start, start + size) for start, size in zip(corner, shape, strict=True))] = piece
    return whole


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
