"""The `shard` option: each replica keeps one piece of the optimizer's state, or of the weights too."""

import math
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.checks import in_words
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.state.mesh import DeviceMesh
from instep.state.sharding.policy import ShardingPolicy

import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding

SHARDS = ("none", "optimizer", "parameters")
_FROZEN = 2**16  # bytes. Smaller state that is not trained, such as seeds and moving statistics, stays whole.
# A weight that the replicas do not divide stays whole: in silence, with a warning above the first size, or not at all.
_WORTH_A_WARNING, LARGEST_WHOLE = 2**20, 2**26


def check_shard(value: str) -> str:
    """The value, if it is one of the three."""
    if value not in SHARDS:
        raise InputError(
            f'shard is {value!r}. Use "none" for whole copies, "optimizer" to shard the state of the optimizer, or '
            '"parameters" to shard the weights too.'
        )
    return value


def size_in_bytes(variable: keras.Variable) -> int:
    """The bytes of the whole variable."""
    return int(math.prod(variable.shape) * jnp.dtype(keras_state.own_dtype(variable)).itemsize)


def is_shardable(variable: keras.Variable) -> bool:
    """Whether the option applies to the variable."""
    return variable.synchronization != "on_read" and (variable.trainable or size_in_bytes(variable) >= _FROZEN)


def dimension_for(shape: Sequence[int], replicas: int) -> int | None:
    """The first dimension that the replicas divide. The earlier it is, the less copying a shard needs."""
    return next((d for d, size in enumerate(shape) if size and not size % replicas), None) if replicas > 1 else None


class ShardedState(ShardingPolicy):
    """Shards over all replicas."""

    def __init__(self, shard: str, mesh: DeviceMesh) -> None:
        self._shard, self._mesh = shard, mesh

    def take(self, variable: keras.Variable) -> bool:
        return is_shardable(variable)

    def sharding_for(self, variable: keras.Variable) -> NamedSharding | None:
        return self.sharding_for_slots(variable) if self._shard == "parameters" else None

    def sharding_for_slots(self, variable: keras.Variable) -> NamedSharding | None:
        return self._sharding(variable.path, variable.shape, size_in_bytes(variable))

    def sharding_for_argument(self, shape: Sequence[int], dtype: Any, is_weight: bool) -> NamedSharding | None:
        if not jnp.issubdtype(dtype, jnp.inexact) or (is_weight and self._shard != "parameters"):
            return None
        return self._sharding("An argument", tuple(shape), math.prod(shape) * dtype.itemsize)

    def _sharding(self, name: str, shape: tuple[int, ...], size: int) -> NamedSharding | None:
        replicas = self._mesh.replicas
        if (dimension := dimension_for(shape, replicas)) is not None:
            return NamedSharding(self._mesh.jax_mesh, self._mesh.spec(dimension))
        if size > _WORTH_A_WARNING:
            longest = shape.index(max(shape))
            counts = [str(n) for n in range(2, 2 * replicas + 1) if dimension_for(shape, n) is not None][-3:]
            other = f", or use {in_words(counts, 'or')} replicas" if counts else ""
            message = (
                f"{name} has shape {shape}, and {replicas} replicas divide none of its dimensions, so "
                f'shard="{self._shard}" cannot split it. Make dimension {longest} '
                f"{-(-shape[longest] // replicas) * replicas} long{other}."
            )
            if size > LARGEST_WHOLE:
                raise InputError(message)
            warn(f"{message} Each replica keeps a whole copy.")
        return None
