"""Shard a variable of any size. JAX's arrays have equal shards, so zeros fill up the last ones, in storage alone."""

import math
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.state.mesh import axes_of
from instep.state.sharding import shards

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding


class Stored(keras_state.Held):
    """A value of `shape`, at the start of each dimension of `array`. With padding, a reader gets a whole copy."""

    __slots__ = ("array", "is_lent", "shape")

    def __init__(self, array: jax.Array, shape: Sequence[int]) -> None:
        self.array, self.shape = array, tuple(shape)
        self.is_lent = False  # whether someone else has `array`, so that no program may reuse its memory

    def read(self) -> Any:
        if keras_state.wants_shapes_alone():
            return jnp.zeros(self.shape, self.array.dtype)
        if self.array.shape == self.shape:
            self.is_lent = True
            return self.array
        with jax_tracing.use_trace(jax_tracing.EAGER):
            return jnp.asarray(cropped(shards.whole(self.array), self.shape))

    def signature(self) -> Any:
        return jax.ShapeDtypeStruct(self.shape, self.array.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return jnp.asarray, (self.read(),)


def stored_shape(shape: Sequence[int], sharding: NamedSharding | None) -> tuple[int, ...]:
    """The shape with its padding. XLA divides an uneven dimension in the same way, so dropping that moves nothing."""
    counts = [math.prod(sharding.mesh.shape[axis] for axis in axes) for axes in axes_of(sharding)] if sharding else []
    return tuple(size + -size % count for size, count in zip(shape, [*counts, *[1] * len(shape)], strict=False))


def with_padding(value: Any, sharding: NamedSharding | None) -> Any:
    """A JAX array in its stored shape."""
    shape = stored_shape(jnp.shape(value), sharding)
    if shape == jnp.shape(value):
        return value
    return jnp.pad(value, [(0, size - own) for size, own in zip(shape, value.shape, strict=True)])


def cropped(value: Any, shape: Sequence[int]) -> Any:
    """A NumPy or JAX array without its padding."""
    return value if jnp.shape(value) == tuple(shape) else value[tuple(map(slice, shape))]


def stored_array(variable: keras.Variable) -> Any:
    """The variable's shards as they lie, with any padding. Without `lend`, the next step may reuse their memory."""
    held = keras_state.computed(variable)
    is_own = isinstance(held, Stored) or (hasattr(held, "array") and not held.array.is_fully_replicated)
    return held.array if is_own else keras_state.own_value(variable)


def lend(variable: keras.Variable) -> None:
    """Keep steps from reusing the memory of the variable's present value."""
    if isinstance(held := keras_state.computed(variable), Stored):
        held.is_lent = True
    else:
        keras_state.own_value(variable)


def cut(value: Any, sharding: NamedSharding, dtype: Any = None) -> jax.Array:
    """This worker's shards of a whole value, padded. It waits for nobody, and touches no other part of `value`."""
    whole = np.asarray(value)
    shape = stored_shape(whole.shape, sharding)

    def shard(index: Any) -> np.ndarray:
        own, piece = np.zeros(sharding.shard_shape(shape), dtype or whole.dtype), whole[index]
        own[tuple(map(slice, piece.shape))] = piece
        return own

    return jax.make_array_from_callback(shape, sharding, shard)
