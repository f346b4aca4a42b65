"""The options `shard` and `tensor`: each device keeps one piece of the optimizer's state, or of the weights too."""

import math
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.state.mesh import DeviceMesh, axes_of
from instep.state.sharding.policy import ShardingPolicy

import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

_FROZEN = 2**16  # bytes. Smaller state that is not trained, such as seeds and moving statistics, stays whole.
# An argument cannot be padded. If the replicas do not divide it, it stays whole: in silence, with a warning above the
# first size, or not at all.
_WORTH_A_WARNING, LARGEST_WHOLE = 2**20, 2**26
_MOST_PADDING = 1 / 32  # of a dimension that is preferred for its place
_TENSOR = "_instep_tensor_cut"


def size_in_bytes(variable: keras.Variable) -> int:
    """The bytes of the whole variable."""
    return int(math.prod(variable.shape) * jnp.dtype(keras_state.own_dtype(variable)).itemsize)


def is_shardable(variable: keras.Variable) -> bool:
    """Whether the option applies to the variable."""
    return variable.synchronization != "on_read" and (variable.trainable or size_in_bytes(variable) >= _FROZEN)


def dimension_for(shape: Sequence[int], pieces: int, pads: bool = True) -> int | None:
    """The first dimension that `pieces` divides, or nearly. The earlier it is, the less copying a shard needs."""
    waste = {d: -size % pieces / size for d, size in enumerate(shape) if size >= pieces > 1}
    for most in (0, _MOST_PADDING, min(waste.values(), default=0))[: None if pads else 1]:
        if (found := next((d for d, own in waste.items() if own <= most), None)) is not None:
            return found
    return None


class ShardedState(ShardingPolicy):
    """Shards over the replicas of a shard group, within the blocks that `tensor_axis` cuts.

    Only a step shows which cut suits a weight. Until one has, the weight lies in shards over all devices.
    """

    def __init__(self, shard: str, mesh: DeviceMesh, tensor_axis: str | None = None) -> None:
        self._shard, self._mesh, self._tensor_axis = shard, mesh.shard_group, tensor_axis
        self.shards_weights, self.tensor = shard == "parameters", mesh.size_of([tensor_axis] if tensor_axis else [])

    def take(self, variable: keras.Variable) -> bool:
        return is_shardable(variable)

    def is_provisional(self, variable: keras.Variable) -> bool:
        return self._tensor_axis is not None and vars(variable).get(_TENSOR, (None,))[0] is not self

    def cut_for_tensor(self, variable: keras.Variable, dimension: int | None) -> None:
        vars(variable)[_TENSOR] = self, dimension

    def sharding_for(self, variable: keras.Variable) -> NamedSharding | None:
        return self._sharding(variable, self.shards_weights)

    def sharding_for_slots(self, variable: keras.Variable) -> NamedSharding | None:
        return self._sharding(variable, self._shard != "none")

    def in_shards(self, shape: Sequence[int], blocks: NamedSharding, pads: bool = True) -> NamedSharding:
        """`blocks`, each cut further by the shard group. Where it can be, that is along another dimension."""
        axes = [*axes_of(blocks), *[()] * (len(shape) - len(blocks.spec))]
        if any(set(own) & set(self._mesh.data_axes) for own in axes):
            return blocks
        free = [0 if own else size for own, size in zip(axes, shape, strict=True)]
        within = [
            0 if size % (n := self._mesh.size_of(own)) else size // n for own, size in zip(axes, shape, strict=True)
        ]
        dimension = dimension_for(free, self._mesh.replicas, pads)
        dimension = dimension_for(within, self._mesh.replicas, pads=False) if dimension is None else dimension
        if dimension is None:
            return blocks
        cut = {axis: d for d, own in enumerate(axes) for axis in own}
        return NamedSharding(blocks.mesh, self._mesh.spec(dimension, cut))

    def sharding_for_argument(
        self, shape: Sequence[int], dtype: Any, is_weight: bool, cut: int | None = None
    ) -> NamedSharding | None:
        is_sharded = self.shards_weights if is_weight else self._shard != "none"
        shape, replicas, mesh = tuple(shape), self._mesh.replicas, self._mesh.jax_mesh
        if cut is not None and not shape[cut] % self.tensor:
            blocks = NamedSharding(mesh, self._mesh.spec(None, {str(self._tensor_axis): cut}))
            return self.in_shards(shape, blocks, pads=False) if is_sharded else blocks
        if not (is_sharded and jnp.issubdtype(dtype, jnp.inexact)):
            return None
        if (dimension := dimension_for(shape, replicas, pads=False)) is not None:
            return NamedSharding(mesh, self._mesh.spec(dimension))
        if replicas > 1 and (size := math.prod(shape) * dtype.itemsize) > _WORTH_A_WARNING:
            longest = shape.index(max(shape))
            counts = [str(n) for n in range(2, 2 * replicas + 1) if any(not own % n for own in shape)][-3:]
            other = f", use {in_words(counts, 'or')} replicas" if counts else ""
            message = (
                f"An argument has shape {shape}, and {replicas} replicas divide none of its dimensions, so "
                f'shard="{self._shard}" cannot split it. Make dimension {longest} '
                f"{-(-shape[longest] // replicas) * replicas} long{other}, or keep it in a variable, which may have "
                "any size."
            )
            if size > LARGEST_WHOLE:
                raise InputError(message)
            warn(f"{message} Each replica keeps a whole copy.")
        return None

    def _sharding(self, variable: keras.Variable, is_sharded: bool) -> NamedSharding | None:
        mesh, shape = self._mesh.jax_mesh, variable.shape
        if self.is_provisional(variable):
            dimension = dimension_for(shape, mesh.size)
            found = NamedSharding(
                mesh, PartitionSpec(*([] if dimension is None else [*[None] * dimension, mesh.axis_names]))
            )
        else:
            dimension = vars(variable)[_TENSOR][1] if self._tensor_axis else None
            found = NamedSharding(
                mesh, self._mesh.spec(None, {} if dimension is None else {str(self._tensor_axis): dimension})
            )
            found = self.in_shards(shape, found) if is_sharded else found
        return found if any(found.spec) else None
