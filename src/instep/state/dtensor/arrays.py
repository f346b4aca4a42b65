"""Put arrays on a mesh, and take them apart. They are JAX arrays, which every JAX or Keras operation takes."""

from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.cluster import job
from instep.cluster.devices import worker_of
from instep.state.dtensor.layout import MATCH, UNSHARDED, Layout, check_is_layout
from instep.state.exchange import checksum
from instep.state.sharding import padding, requests
from instep.state.sharding.deferred import DeferredInit
from instep.state.sharding.moves import move
from instep.state.sharding.policy import sharding_of

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec


def is_dtensor(tensor: Any) -> bool:
    """Whether the array or the variable lies on a mesh."""
    return _sharding(tensor) is not None


def fetch_layout(tensor: Any) -> Layout:
    """The layout of an array or a variable."""
    if jax_tracing.is_traced(tensor):
        raise InputError(
            "An array in a compiled function has no layout until XLA has chosen one. Set it with dtensor.relayout, or "
            "return the array and ask outside."
        )
    if (sharding := _sharding(tensor)) is None:
        name = getattr(tensor, "path", f"This {type(tensor).__name__}")
        raise InputError(f"{name} lies on no mesh, so it has no layout. Put it on one with dtensor.copy_to_mesh.")
    return Layout.from_jax(sharding, tensor.ndim)


def check_layout(tensor: Any, layout: Layout) -> None:
    """Raise ValueError unless the array or the variable has this layout."""
    if (own := fetch_layout(tensor)) != check_is_layout(layout):
        found, wanted = (own.sharding_specs, layout.sharding_specs) if own.mesh == layout.mesh else (own, layout)
        raise InputError(f"The array has the layout {found}, and not {wanted}. Change it with dtensor.relayout.")


def relayout(tensor: Any, layout: Layout) -> jax.Array:
    """The same values in another layout, on any mesh. A dimension that is MATCH stays as it is.

    Where the mesh spans workers all of them must ask, and an ordinary array is taken from the chief.
    """
    value, specs = _as_array(tensor), check_is_layout(layout).sharding_specs
    known = Layout([UNSHARDED if spec == MATCH else spec for spec in specs], layout.mesh)
    sharding = known.sharding_for(value.shape, pads=jax_tracing.is_traced(value))
    if MATCH in specs and jax_tracing.is_traced(value):
        free = [PartitionSpec.UNCONSTRAINED if s == MATCH else None if s == UNSHARDED else s for s in specs]
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*free))
    elif MATCH in specs and is_dtensor(value):
        pairs = zip(specs, fetch_layout(value).sharding_specs, strict=True)
        sharding = Layout([own if spec == MATCH else spec for spec, own in pairs], layout.mesh).sharding_for(
            value.shape
        )
    return move(value, sharding)


def copy_to_mesh(tensor: Any, layout: Layout) -> jax.Array:
    """An array with this layout and the values of `tensor`. It is `relayout` by another name."""
    return relayout(tensor, layout)


def call_with_layout(fn: Callable[..., Any], layout: Layout | None, *args: Any, **kwargs: Any) -> Any:
    """`fn(*args, **kwargs)`, computed straight into its shards, so that it need not fit on one device."""
    if layout is None:
        return fn(*args, **kwargs)
    check_is_layout(layout)
    if _is_in_a_step():
        return relayout(fn(*args, **kwargs), layout)
    deferred = DeferredInit(lambda: fn(*args, **kwargs))
    return deferred.into(layout.sharding_for(deferred.shape), f"create an array of shape {deferred.shape}")


def first_value(fn: Callable[[], Any], layout: Layout, name: str) -> Any:
    """As `call_with_layout`, for a variable. Axes that do not divide their dimensions cut it once it is made."""
    if _is_in_a_step():
        return fn()
    deferred = DeferredInit(fn)
    sharding, shape = layout.sharding_for(deferred.shape, name, pads=True), deferred.shape
    stored = padding.stored_shape(shape, sharding)
    specs = [axes if stored[d] == shape[d] else None for d, axes in enumerate(sharding.spec)]
    return deferred.into(NamedSharding(sharding.mesh, PartitionSpec(*specs)), f"create an array of shape {shape}")


def unpack(tensor: Any) -> list[jax.Array]:
    """The piece on each of this worker's devices, in the order of the mesh."""
    devices = fetch_layout(tensor).mesh.jax_mesh.local_devices
    if isinstance(tensor, keras.Variable) and not _is_in_a_step():
        padding.lend(tensor)
        array = padding.stored_array(tensor)
    else:
        array = _as_array(tensor)
    pieces = {}
    for shard in array.addressable_shards:
        sizes = [len(range(size)[index]) for size, index in zip(tensor.shape, shard.index, strict=True)]
        pieces[shard.device] = padding.cropped(shard.data, sizes)
    return [jax_tracing.on_device(pieces[device], device) for device in devices]


def pack(tensors: Sequence[Any], layout: Layout) -> jax.Array:
    """The reverse of `unpack`. Pieces that the layout makes copies of each other must be equal."""
    mesh = check_is_layout(layout).mesh.jax_mesh
    if any(map(jax_tracing.is_traced, jax.tree.leaves(tensors))):
        raise InputError("pack needs real arrays. In a compiled function, use dtensor.relayout.")
    pieces = [np.array(jnp.asarray(piece) if isinstance(piece, list | int | float) else piece) for piece in tensors]
    pieces = [piece.astype(jax.dtypes.canonicalize_dtype(piece.dtype), copy=False) for piece in pieces]
    told = [[[f"{piece.dtype}{piece.shape}", checksum(piece)] for piece in pieces]]
    if mesh.is_multi_process:
        requests.require_all("pack an array")
        told = job.workers().gather("dtensor.pack", told[0])
    workers = sorted(set(map(worker_of, mesh.devices.flat)))
    facts: dict[Any, Any] = {}
    for worker, own in zip(workers, told, strict=True):
        devices = [device for device in mesh.devices.flat if worker_of(device) == worker]
        if len(own) != len(devices):
            raise InputError(
                f"pack got {len(own)} pieces for {len(devices)} local devices. Give one for each, as unpack does."
            )
        facts.update(zip(devices, own, strict=True))
    if len(kinds := list(dict.fromkeys(kind for kind, _ in facts.values()))) > 1:
        raise InputError(f"pack got pieces of {kinds[0]} and of {kinds[1]}. Give them one dtype and one shape.")
    counts = (
        [layout.num_shards(d) for d in range(layout.rank)] if layout.rank == pieces[0].ndim else [1] * pieces[0].ndim
    )
    shape = tuple(size * count for size, count in zip(pieces[0].shape, counts, strict=True))
    sharding, first = layout.sharding_for(shape, "The packed array"), {}  # type: ignore[var-annotated]
    indices = sharding.devices_indices_map(shape)
    for position, device in enumerate(mesh.devices.flat):
        earlier, expected = first.setdefault(str(indices[device]), (position, facts[device]))
        if facts[device] != expected:
            raise InputError(
                f"The layout {layout.sharding_specs} makes pieces {earlier} and {position} copies of each other, and "
                "they differ. Give equal pieces, or a layout that cuts the array between those devices."
            )
    return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(pieces, mesh.local_devices))


def _is_in_a_step() -> bool:
    is_traced = jax_tracing.current_trace() is not jax_tracing.EAGER
    return bool(is_traced or keras_state.current_scope() or keras_state.in_stateless_scope())


def _sharding(tensor: Any) -> NamedSharding | None:
    if isinstance(tensor, keras.Variable):
        return sharding_of(tensor)
    sharding = None if jax_tracing.is_traced(tensor) else getattr(tensor, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _as_array(tensor: Any) -> Any:
    value = tensor.value if isinstance(tensor, keras.Variable) else tensor
    if isinstance(value, jax.Array):
        return value
    value = np.asarray(value)
    if value.dtype.kind not in "biufcV":
        raise InputError(f"A mesh holds arrays of numbers, and got {value.dtype} values. Convert them first.")
    return (
        value if jax_tracing.current_trace() is jax_tracing.EAGER else jax.lax.optimization_barrier(jnp.asarray(value))
    )
