"""The devices of a step, as a mesh with named axes. Its data axes split each batch between the replicas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters.jax_tracing import from_host_blocks
from instep.base.errors import InputError
from instep.cluster.devices import Device, device_name, is_local, worker_of

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "replica"


def spec_for(dimension: int | None) -> PartitionSpec:
    """The spec of a value that is cut between the replicas along `dimension`, or whole."""
    return PartitionSpec() if dimension is None else PartitionSpec(*[None] * dimension, AXIS)


def block_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
    """The shape that holds any one of these. A scalar takes one row, and no block is empty."""
    return tuple(max(1, *sizes) for sizes in zip(*shapes, strict=True)) or (1,)


def padded(piece: Any, shape: Sequence[int]) -> Any:
    """A NumPy or JAX array, with zeros after it up to `shape`."""
    piece = piece if piece.ndim else piece[None]
    if piece.shape == tuple(shape):
        return piece
    pad = jax.numpy.pad if isinstance(piece, jax.Array) else np.pad
    return pad(piece, [(0, size - own) for size, own in zip(shape, piece.shape, strict=True)])


class DeviceMesh:
    """A replica is the devices at one position along `data_axes`. Some may belong to other workers."""

    def __init__(self, jax_mesh: Mesh, data_axes: Sequence[str] = ()) -> None:
        self.jax_mesh, self.data_axes = jax_mesh, tuple(data_axes)
        self.model_axes = tuple(a for a, size in jax_mesh.shape.items() if size > 1 and a not in self.data_axes)
        self.devices: tuple[Device, ...] = tuple(jax_mesh.devices.flat)
        self.platform: str = self.devices[0].platform
        self.replicas = self.size_of(self.data_axes)  # on all workers
        self.replicated = NamedSharding(jax_mesh, PartitionSpec())
        self.by_rows = NamedSharding(jax_mesh, PartitionSpec(self.data_axes or None))
        order = list(map(jax_mesh.axis_names.index, self.data_axes))
        self._grid = np.moveaxis(jax_mesh.devices, order, range(len(order))).reshape(self.replicas, -1).tolist()
        replica_of = {device: replica for replica, devices in enumerate(self._grid) for device in devices}
        self._own = {device: replica_of[device] for device in self.devices if is_local(device)}
        self._spans_workers = len(self._own) < len(self.devices)
        self.is_automatic = self.data_axes != (AXIS,)

    @classmethod
    def of(cls, devices: Sequence[Device]) -> "DeviceMesh":
        """One axis, with a replica on each device."""
        if len({device.platform for device in devices}) > 1:
            names = ", ".join(device_name(device) for device in devices)
            raise InputError(f"One compiled step cannot span {names}. List devices of one kind.")
        return cls(Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,)), (AXIS,))

    def size_of(self, axes: Sequence[str]) -> int:
        """The number of pieces into which these axes cut a dimension."""
        return math.prod(self.jax_mesh.shape[axis] for axis in axes)

    @functools.cached_property
    def local(self) -> "DeviceMesh":
        """This worker's devices alone."""
        return DeviceMesh.of(list(self._own)) if self._spans_workers else self

    @property
    def leaders(self) -> list[Device]:
        """A device of each replica, which is this worker's where it has one."""
        return [next((device for device in devices if device in self._own), devices[0]) for devices in self._grid]

    @functools.cached_property
    def holdings(self) -> list[list[int]]:
        """For each worker, the replicas of which it has a device."""
        workers = [set(map(worker_of, devices)) for devices in self._grid]
        return [[r for r, own in enumerate(workers) if worker in own] for worker in sorted(set().union(*workers))]

    @property
    def compiler_options(self) -> dict[str, Any]:
        """For a step. By default XLA orders a CPU's work to offer the most at once, which takes far more memory."""
        return {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if self.platform == "cpu" else {}

    def replicate(self, value: Any) -> jax.Array:
        """`value` on every replica. Unless it is sharded over the workers, none waits for another."""
        if getattr(value, "sharding", None) == self.replicated:
            return value  # type: ignore[no-any-return]
        if not getattr(value, "is_fully_addressable", True):
            value = np.asarray(value)
        if getattr(value, "sharding", None) != self.local.replicated:
            value = jax.device_put(value, self.local.replicated)
        return self._view(value, self.replicated) if self._spans_workers else value

    def admit(self, argument: Any) -> jax.Array:
        """As `replicate`, but an array that is on this mesh already stays as it lies."""
        is_here = getattr(getattr(argument, "sharding", None), "mesh", None) == self.jax_mesh
        return argument if is_here else self.replicate(argument)

    def localize(self, value: Any) -> Any:
        """This worker's copies of a replicated array, as an array that it can use without the others."""
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            return self._view(value, self.local.replicated)
        return value

    def own_rows(self, rows: int) -> dict[int, range]:
        """The part of a batch that `split_rows` gives to each of this worker's replicas."""
        each = -(-rows // self.replicas)
        return {own: range(min(own * each, rows), min((own + 1) * each, rows)) for own in self._own.values()}

    def split_rows(self, read: Callable[[int, int], np.ndarray], rows: int) -> jax.Array:
        """An array whose rows are spread over the replicas, where `read(start, stop)` gives a range of them.

        Only this worker's rows are read. JAX needs equal pieces, so zeros follow the last row; a step cuts them off.
        """
        each = -(-rows // self.replicas)
        blocks = {}
        for replica, own in self.own_rows(rows).items():
            piece = read(own.start, own.stop)
            blocks[replica] = padded(piece, (each, *piece.shape[1:]))
        shape = (each * self.replicas, *piece.shape[1:])
        return from_host_blocks([blocks[r] for r in self._own.values()], list(self._own), shape, self.by_rows)

    def stack(self, pieces: Sequence[Any], shapes: Sequence[Sequence[int]]) -> jax.Array:
        """This worker's pieces as blocks of one array. Zeros pad each to the largest of all replicas' `shapes`."""
        block = block_shape(shapes)
        own = dict(zip(sorted(set(self._own.values())), pieces, strict=True))
        blocks = [padded(own[replica], block) for replica in self._own.values()]
        shape = (block[0] * self.replicas, *block[1:])
        devices = list(self._own)
        if all(isinstance(block, np.ndarray) for block in blocks):
            return from_host_blocks(blocks, devices, shape, self.by_rows)
        return jax.make_array_from_single_device_arrays(shape, self.by_rows, jax.device_put(blocks, devices))

    def join(self, parts: Sequence[jax.Array]) -> jax.Array:
        """Arrays of one type, end to end along their last dimension."""
        if len(parts) == 1 or self.platform != "cpu":
            return jax.numpy.concatenate(parts, axis=-1)
        # XLA's CPU compiler fuses a small sum into a concatenation, and then repeats it for every element of the
        # result: a hundred times the cost of a step. It would also turn an update of zeros into such a loop.
        shape, last = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), parts[0].ndim - 1
        joined, start = jax.lax.broadcasted_iota(parts[0].dtype, shape, last), 0
        for part in parts:
            joined = jax.lax.dynamic_update_slice_in_dim(joined, part, start, last)
            start += part.shape[-1]
        return joined

    def map_replicas(
        self, function: Callable[..., list[Any]], inputs: Sequence[PartitionSpec], outputs: Sequence[PartitionSpec]
    ) -> Callable[..., list[Any]]:
        """A function that runs `function` on each replica, with its part of each argument."""
        if self.is_automatic:
            in_axes, out_axes = ([0 if len(spec) else None for spec in specs] for specs in (inputs, outputs))
            mapped = jax.vmap(function, tuple(in_axes), out_axes, axis_name=AXIS, axis_size=self.replicas)

            def call(*values: Any) -> list[Any]:
                blocks = [
                    v if axis is None else v.reshape(self.replicas, len(v) // self.replicas, *v.shape[1:])
                    for v, axis in zip(values, in_axes, strict=True)
                ]
                pairs = zip(mapped(*blocks), out_axes, strict=True)
                return [value if axis is None else jax.lax.collapse(value, 0, 2) for value, axis in pairs]

            return call
        return jax.shard_map(
            function, mesh=self.jax_mesh, in_specs=tuple(inputs), out_specs=list(outputs), check_vma=False
        )

    def all_sum(self, part: jax.Array) -> jax.Array:
        """Inside `jax.shard_map`, the sum of every replica's `part`."""
        if self._swaps:
            # One swap beats gloo's ring, and both workers get the same bits because addition commutes.
            return part + jax.lax.ppermute(part, AXIS, [(0, 1), (1, 0)])  # type: ignore[no-any-return]
        return jax.lax.psum(part, AXIS)  # type: ignore[no-any-return]

    def scatter_sum(self, parts: jax.Array) -> jax.Array:
        """Inside `jax.shard_map`, the sum over the replicas of the row that belongs to this one."""
        if self._swaps:
            own = jax.lax.axis_index(AXIS)
            return parts[own] + jax.lax.ppermute(parts[1 - own], AXIS, [(0, 1), (1, 0)])  # type: ignore[no-any-return]
        return jax.lax.psum_scatter(parts, AXIS)  # type: ignore[no-any-return]

    def after(self, earlier: jax.Array, values: Sequence[jax.Array]) -> list[jax.Array]:
        """`values`, which XLA may not use until it has computed `earlier`."""
        if self.platform != "cpu":
            return list(jax.lax.optimization_barrier((values, earlier))[0])
        # The CPU compiler drops barriers before it orders the work, but does not see that this always holds.
        number = earlier.ravel()[0].real.astype("float32")
        return [jax.numpy.where((number == number) | jax.numpy.isnan(number), v, v.dtype.type(0)) for v in values]

    @property
    def _swaps(self) -> bool:
        return self.replicas == 2 and self._spans_workers and self.platform == "cpu" and not self.is_automatic

    @staticmethod
    def _view(value: jax.Array, sharding: NamedSharding) -> jax.Array:
        copies = [shard.data for shard in value.addressable_shards]
        return jax.make_array_from_single_device_arrays(value.shape, sharding, copies)
