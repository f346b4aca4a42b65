"""Take a variable to its stage of a pipeline, where it stays from step to step, and back for any other use.

Everything but a pipeline's step sees it in its own sharding, in which the pipeline axis cuts it like any model axis.
"""

import functools
from typing import Any

from instep.base.adapters import jax_arrays, jax_tracing, keras_state
from instep.cluster.devices import is_local
from instep.state.mesh import PIPELINE_AXIS, DeviceMesh, axes_of
from instep.state.sharding import padding, requests
from instep.state.sharding.policy import Uninitialized, sharding_of

import jax
import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding, PartitionSpec


class OnStage(Uninitialized):
    """A value that only one stage holds. A worker without any of its devices has None for `block`."""

    def __init__(self, variable: keras.Variable, block: jax.Array | None, sharding: NamedSharding) -> None:
        super().__init__(variable, functools.partial(_from_stage, block, sharding.spec))
        self.block, self.sharding = block, sharding


def on_stage(sharding: NamedSharding, stage: DeviceMesh) -> NamedSharding:
    """The same cuts, but for the pipeline's."""
    axes = (tuple(axis for axis in own if axis != PIPELINE_AXIS) for own in axes_of(sharding))
    return NamedSharding(stage.jax_mesh, PartitionSpec(*(own or None for own in axes)))


def to_stage(variable: keras.Variable, sharding: NamedSharding) -> jax.Array | None:
    """Have those devices alone hold the variable, and return it as it lies there. All workers must ask."""
    held = keras_state.held(variable)
    if not (isinstance(held, OnStage) and held.sharding == sharding):
        stored = padding.stored_array(variable)
        with jax_arrays.in_lockstep():
            copies = _to_all(variable.shape, NamedSharding(stored.sharding.mesh, sharding.spec))(stored)
        held = OnStage(variable, view(jax.block_until_ready(copies), sharding), sharding)
        keras_state.hold(variable, held)
    return held.block


def view(array: jax.Array, sharding: NamedSharding) -> jax.Array | None:
    """One stage's copy of an array that all have, without moving it."""
    blocks = [block for block in jax_arrays.blocks_of(array) if block.device in sharding.device_set]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, blocks) if blocks else None


def _from_stage(block: jax.Array | None, spec: PartitionSpec, variable: keras.Variable) -> padding.Stored:
    target = sharding_of(variable)
    assert target is not None
    if not target.is_fully_addressable:
        requests.require_all(f"read {variable.name} of shape {variable.shape}")
    mesh, dtype = target.mesh, jax.dtypes.canonicalize_dtype(keras_state.own_dtype(variable))
    stacked = NamedSharding(mesh, PartitionSpec(PIPELINE_AXIS, *spec))
    shape = padding.stored_shape((mesh.shape[PIPELINE_AXIS], *variable.shape), stacked)
    with jax_tracing.use_trace(jax_tracing.EAGER), jax_arrays.in_lockstep():
        own = {} if block is None else {part.device: part[None] for part in jax_arrays.blocks_of(block)}
        others = (device for device in mesh.devices.flat if is_local(device) and device not in own)
        zeros = [jnp.zeros(stacked.shard_shape(shape), dtype, device=device) for device in others]
        copies = jax.make_array_from_single_device_arrays(shape, stacked, [*own.values(), *zeros])
        return padding.Stored(_from_one(variable.shape, spec, target)(copies).block_until_ready(), variable.shape)


@functools.lru_cache(1024)
def _to_all(shape: tuple[int, ...], sharding: NamedSharding) -> Any:
    return jax.jit(
        lambda own: jnp.copy(padding.with_padding(padding.cropped(own, shape), sharding)), out_shardings=sharding
    )


@functools.lru_cache(1024)
def _from_one(shape: tuple[int, ...], spec: PartitionSpec, sharding: NamedSharding) -> Any:
    def take(copies: jax.Array) -> Any:
        """A sum of bits, since -0.0 + 0.0 is not -0.0."""
        bits = (
            jax.lax.bitcast_convert_type(copies, f"uint{8 * copies.dtype.itemsize}") if copies.dtype != bool else copies
        )
        own = bits.sum(0, dtype=bits.dtype)
        own = jax.lax.bitcast_convert_type(own, copies.dtype) if copies.dtype != bool else own
        own = jax.lax.with_sharding_constraint(own, NamedSharding(sharding.mesh, spec))
        return padding.with_padding(padding.cropped(own, shape), sharding)

    return jax.jit(take, out_shardings=sharding)
