"""Sum many arrays over the replicas in few collectives."""

import collections
from collections.abc import Sequence

from instep.replica.medium import accumulator
from instep.replica.options import Packing
from instep.replica.placement import Placement

import jax
import jax.numpy as jnp


def sum_in_buffers(parts: Sequence[jax.Array], placement: Placement, packing: Packing) -> list[jax.Array]:
    """Inside `jax.shard_map`, each part's sum over the replicas. Parts of one type share buffers."""
    by_type = collections.defaultdict(list)
    for index, part in enumerate(parts):
        by_type[jnp.dtype("int32") if part.dtype == bool else accumulator(part.dtype)].append(index)
    totals = list(parts)
    for dtype, indices in by_type.items():
        for pack in packing.split([parts[index].size * dtype.itemsize for index in indices]):
            members, start = [indices[position] for position in pack], 0
            buffer = placement.all_sum(placement.join([parts[index].ravel().astype(dtype) for index in members]))
            for index in members:
                part = parts[index]
                totals[index] = (
                    jax.lax.slice(buffer, (start,), (start + part.size,)).reshape(part.shape).astype(part.dtype)
                )
                start += part.size
    return totals
