"""`shard` and the model axes: each device keeps one piece of the optimizer's state, or of the weights too."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.base.adapters import keras_state
from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.state.mesh import CONTEXT_AXIS, PIPELINE_AXIS, TENSOR_AXIS, TOKEN_AXES, Cut, DeviceMesh, axes_of
from instep.state.parallelism import Parallelism
from instep.state.sharding.policy import ShardingPolicy

import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec

_FROZEN = 2**16  # bytes. Smaller state that is not trained, such as seeds and moving statistics, stays whole.
# An argument cannot be padded. If the replicas do not divide it, it stays whole: in silence, with a warning above the
# first size, or not at all.
_WORTH_A_WARNING, LARGEST_WHOLE = 2**20, 2**26
_MOST_PADDING = 1 / 32  # of a dimension that is preferred for its place
_DECISION = "_instep_decision"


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


class _Decision(NamedTuple):
    policy: ShardingPolicy | None
    cut: Cut
    stage: int


_UNDECIDED = _Decision(None, {}, 0)


class ShardedState(ShardingPolicy):
    """Shards over the replicas of a shard group, within the blocks that the model axes cut.

    Only a step shows which cut suits a weight. Until one has, the weight lies in shards over all devices. A pipeline
    takes each variable to its stage. For all other uses it is cut along the pipeline axis too.
    """

    def __init__(self, parallelism: Parallelism, mesh: DeviceMesh) -> None:
        self.follow(parallelism, mesh)

    def follow(self, parallelism: Parallelism, mesh: DeviceMesh) -> None:
        """Take these options, in place of any `parallel="auto"`."""
        self.parallelism, self._shard, self._mesh = parallelism, parallelism.shard, mesh.shard_group
        self.shards_weights = self._shard == "parameters"
        self.cuts_weights = bool(parallelism.model_axes.keys() - {CONTEXT_AXIS})

    def take(self, variable: keras.Variable) -> bool:
        return is_shardable(variable)

    def is_provisional(self, variable: keras.Variable) -> bool:
        return bool(self.parallelism.parallel) or (self.cuts_weights and self._decision(variable).policy is None)

    def decide(self, variable: keras.Variable, cut: Cut, stage: int) -> None:
        vars(variable)[_DECISION] = _Decision(self, cut, stage)
        self.used_axes |= {*cut, *[PIPELINE_AXIS] * bool(stage)}

    def stage_of(self, variable: keras.Variable) -> int:
        return self._decision(variable).stage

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
        within = [size * set(own).isdisjoint(TOKEN_AXES) for own, size in zip(axes, within, strict=True)]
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
        if cut is not None and not shape[cut] % self.parallelism.tensor:
            blocks = NamedSharding(mesh, self._mesh.spec(None, {TENSOR_AXIS: cut}))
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
            found = NamedSharding(mesh, self._mesh.spec(None, self._decision(variable).cut))
            found = self.in_shards(shape, found) if is_sharded else found
            found = self._along_the_stages(shape, found) if self.parallelism.pipeline > 1 else found
        return found if any(found.spec) else None

    def _along_the_stages(self, shape: Sequence[int], blocks: NamedSharding) -> NamedSharding:
        axes, stages = [*axes_of(blocks), *[()] * (len(shape) - len(blocks.spec))], self.parallelism.pipeline
        dimension = dimension_for([0 if own else size for own, size in zip(axes, shape, strict=True)], stages)
        even = (d for d, own in enumerate(axes) if own and not shape[d] % (stages * self._mesh.size_of(own)))
        if (dimension := next(even, None) if dimension is None else dimension) is not None:
            axes[dimension] = (PIPELINE_AXIS, *axes[dimension])
        return NamedSharding(blocks.mesh, PartitionSpec(*(own or None for own in axes)))

    def _decision(self, variable: keras.Variable) -> _Decision:
        own: _Decision = vars(variable).get(_DECISION, _UNDECIDED)
        return own if own.policy is self else _UNDECIDED
