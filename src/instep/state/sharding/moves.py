"""Give an array another sharding."""

import functools
from typing import Any

from instep.base.adapters import jax_arrays, jax_tracing
from instep.state.mesh import axes_of
from instep.state.sharding import padding, requests, shards

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding


def lies_as(value: Any, sharding: NamedSharding) -> bool:
    """Whether `value` is an array on that mesh, cut in that way."""
    own = getattr(value, "sharding", None)
    if not isinstance(own, NamedSharding):
        return False
    return own == sharding or (own.mesh == sharding.mesh and own.is_equivalent_to(sharding, value.ndim))


def move(value: Any, sharding: NamedSharding) -> jax.Array:
    """`value` with `sharding`. If either spans workers they all must ask, and the chief's whole value wins."""
    if jax_tracing.is_traced(value):
        return jax.lax.with_sharding_constraint(value, sharding)  # type: ignore[no-any-return]
    if lies_as(value, sharding):
        return value  # type: ignore[no-any-return]
    with jax_tracing.use_trace(jax_tracing.EAGER):
        if not isinstance(value, jax.Array):
            value = np.asarray(value, jax.dtypes.canonicalize_dtype(np.asarray(value).dtype))
        elif sharding.is_fully_addressable and value.is_fully_addressable:
            return jax.device_put(value, sharding)  # type: ignore[no-any-return]
        elif getattr(value.sharding, "mesh", None) == sharding.mesh:
            requests.require_all(f"lay out an array of shape {value.shape}")
            with jax_arrays.in_lockstep():
                return _repadding(value.shape, sharding)(value)  # type: ignore[no-any-return]
        if not sharding.is_fully_addressable:
            (value,) = requests.chiefs(f"lay out an array of shape {value.shape}", [np.asarray(value)])
        return padding.cut(value, sharding)


def store(value: Any, sharding: NamedSharding) -> Any:
    """As `move`, but of any size, and in the form that a variable holds. `value` may have that form too."""
    array, shape = (value.array, value.shape) if isinstance(value, padding.Stored) else (value, np.shape(value))
    is_on_mesh = getattr(getattr(array, "sharding", None), "mesh", None) == sharding.mesh
    if (
        array is value
        and padding.stored_shape(shape, sharding) == shape
        and (lies_as(value, sharding) or not is_on_mesh)
    ):
        return move(value, sharding)
    if is_on_mesh:
        # XLA has no good way between some cuts on several axes, and would say so for each weight.
        via_whole = len(sharding.mesh.axis_names) > 1 and axes_of(array.sharding) != axes_of(sharding)
        if not sharding.is_fully_addressable:
            requests.require_all(f"lay out an array of shape {shape}")
        with jax_tracing.use_trace(jax_tracing.EAGER), jax_arrays.in_lockstep():
            return padding.Stored(_repadding(shape, sharding, via_whole)(array), shape)
    whole = padding.cropped(shards.whole(array) if isinstance(array, jax.Array) else np.asarray(array), shape)
    if not sharding.is_fully_addressable:
        (whole,) = requests.chiefs(f"lay out an array of shape {shape}", [whole])
    with jax_tracing.use_trace(jax_tracing.EAGER):
        return padding.Stored(padding.cut(whole, sharding, jax.dtypes.canonicalize_dtype(whole.dtype)), shape)


def to_one_worker(value: jax.Array) -> jax.Array:
    """The whole array, on this worker's default device."""
    with jax_tracing.use_trace(jax_tracing.EAGER):
        return jnp.asarray(np.asarray(value))


@functools.lru_cache(256)
def _repadding(shape: tuple[int, ...], sharding: NamedSharding, via_whole: bool = False) -> Any:
    def lay_out(value: jax.Array) -> Any:
        value = move(value, NamedSharding(sharding.mesh, jax.P())) if via_whole else value
        return padding.with_padding(padding.cropped(value, shape), sharding)

    return jax.jit(lay_out, out_shardings=sharding)
