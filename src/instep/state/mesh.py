"""The devices of a step, as a mesh with named axes. Its data axes split each batch between the replicas."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters.jax_tracing import from_host_blocks
from instep.base.errors import InputError
from instep.cluster.devices import Device, device_name, is_local, worker_of

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "replica"  # of a mesh that has no other
PIPELINE_AXIS, EXPERT_AXIS, CONTEXT_AXIS, TENSOR_AXIS = "pipeline", "expert", "context", "tensor"
TOKEN_AXES = (EXPERT_AXIS, CONTEXT_AXIS)  # the model axes that may cut a replica's own rows further

Cut = Mapping[str, int]  # for each model axis that cuts a value, the dimension that it cuts


@functools.lru_cache(256)
def split_rows(rows: int, replicas: int) -> tuple[range, ...]:
    """Each replica's rows of a batch, as even as whole rows allow. The first replicas take those that are left over."""
    each, extra = divmod(rows, replicas)
    starts = [replica * each + min(replica, extra) for replica in range(replicas + 1)]
    return tuple(itertools.starmap(range, itertools.pairwise(starts)))


def dimension_of(sharding: Any, axes: Sequence[str]) -> int | None:
    """The dimension that all of `axes` cut."""
    return next((d for d, own in enumerate(axes_of(sharding)) if axes and set(axes) <= set(own)), None)


def axes_of(sharding: Any) -> list[tuple[str, ...]]:
    """The axes that cut each of the first dimensions."""
    entries = getattr(sharding, "spec", ())
    return [own if isinstance(own, tuple) else (own,) if isinstance(own, str) else () for own in entries]


@functools.lru_cache(256)
def block_shape(shapes: tuple[tuple[int, ...], ...]) -> tuple[int, ...]:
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
    """A replica is the devices at one position along `data_axes`. Some may belong to other workers.

    State is sharded along `shard_axes`, by default all the data axes, and replicated along the other data axes.
    """

    def __init__(self, jax_mesh: Mesh, data_axes: Sequence[str] = (), shard_axes: Sequence[str] | None = None) -> None:
        # They keep the mesh's order, since JAX numbers the devices of a permutation in that.
        self.jax_mesh, self.data_axes = jax_mesh, tuple(axis for axis in jax_mesh.axis_names if axis in data_axes)
        self._shard_axes = self.data_axes if shard_axes is None else tuple(shard_axes)
        # An axis of length 1 cuts nothing.
        self.cutting_axes = tuple(axis for axis in self.data_axes if jax_mesh.shape[axis] > 1)
        self.model_axes = tuple(a for a, size in jax_mesh.shape.items() if size > 1 and a not in self.data_axes)
        self.devices: tuple[Device, ...] = tuple(jax_mesh.devices.flat)
        self.platform: str = self.devices[0].platform
        self.replicas = self.size_of(self.data_axes)  # on all workers
        self.replicated = NamedSharding(jax_mesh, PartitionSpec())
        self.by_rows = NamedSharding(jax_mesh, self.spec(0))
        order = list(map(jax_mesh.axis_names.index, self.data_axes))
        self._grid = np.moveaxis(jax_mesh.devices, order, range(len(order))).reshape(self.replicas, -1).tolist()
        replica_of = {device: replica for replica, devices in enumerate(self._grid) for device in devices}
        self._own = {device: replica_of[device] for device in self.devices if is_local(device)}
        self._own_replicas = sorted(set(self._own.values()))
        self.spans_workers = len(self._own) < len(self.devices)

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

    def spec(self, dimension: int | None = None, cut: Cut | None = None) -> PartitionSpec:
        """That of a value which the data axes cut along `dimension`, within the blocks that the model axes cut.

        Only `TOKEN_AXES` cut within the blocks of the others.
        """
        axes = {**(cut or {}), **dict.fromkeys(() if dimension is None else self.data_axes, dimension or 0)}
        axes = dict(sorted(axes.items(), key=lambda own: own[0] in TOKEN_AXES))
        entries = (tuple(a for a in axes if axes[a] == d) for d in range(max(axes.values(), default=-1) + 1))
        return PartitionSpec(*(own or None for own in entries))

    @functools.cached_property
    def shard_group(self) -> "DeviceMesh":
        """The same devices, where the replicas are those that share one copy of sharded state."""
        return self if self._shard_axes == self.data_axes else DeviceMesh(self.jax_mesh, self._shard_axes)

    @functools.cached_property
    def across_groups(self) -> "DeviceMesh":
        """The same devices, where the replicas are those that hold the same shard."""
        return DeviceMesh(self.jax_mesh, [axis for axis in self.data_axes if axis not in self._shard_axes])

    @functools.cached_property
    def stages(self) -> list["DeviceMesh"]:
        """The devices at each position along the pipeline axis, which is the first."""
        names, types = self.jax_mesh.axis_names[1:], self.jax_mesh.axis_types[1:]
        meshes = (Mesh(devices, names, axis_types=types) for devices in self.jax_mesh.devices)
        return [DeviceMesh(mesh, self.data_axes, self._shard_axes) for mesh in meshes]

    @functools.cached_property
    def columns(self) -> tuple[tuple[int, ...], ...]:
        """For each place in a stage, the workers that have it in the stages. Equal ones come once."""
        places = zip(*(stage.devices for stage in self.stages), strict=True)
        return tuple(dict.fromkeys(tuple(map(worker_of, devices)) for devices in places))

    @property
    def is_here(self) -> bool:
        """Whether this worker has any of the devices."""
        return bool(self._own)

    @functools.cached_property
    def local(self) -> "DeviceMesh":
        """This worker's devices alone."""
        return DeviceMesh.of(list(self._own)) if self.spans_workers else self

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
        return self._view(value, self.replicated) if self.spans_workers else value

    def admit(self, argument: Any) -> jax.Array:
        """As `replicate`, but an array that is on this mesh already stays as it lies."""
        is_here = getattr(getattr(argument, "sharding", None), "mesh", None) == self.jax_mesh
        return argument if is_here else self.replicate(argument)

    def localize(self, value: jax.Array) -> jax.Array:
        """This worker's copies of a replicated array, as an array that it can use without the others."""
        return self._view(value, self.local.replicated) if self.spans_workers else value

    def stack(self, pieces: Sequence[Any], shapes: tuple[tuple[int, ...], ...]) -> jax.Array:
        """This worker's pieces as blocks of one array. Zeros pad each to the largest of all replicas' `shapes`."""
        block = block_shape(shapes)
        own = dict(zip(self._own_replicas, pieces, strict=True))
        blocks = [padded(own[replica], block) for replica in self._own.values()]
        shape = (block[0] * self.replicas, *block[1:])
        devices = list(self._own)
        if all(isinstance(block, np.ndarray) for block in blocks):
            return from_host_blocks(blocks, devices, shape, self.by_rows)
        return jax.make_array_from_single_device_arrays(shape, self.by_rows, jax.device_put(blocks, devices))

    def own_rows(self, rows: int) -> list[range]:
        """The rows of a batch that this worker's replicas get."""
        return list(map(split_rows(rows, self.replicas).__getitem__, self._own_replicas))

    def map_devices(
        self, function: Callable[..., list[Any]], inputs: Sequence[Any], outputs: Sequence[PartitionSpec]
    ) -> Callable[..., list[Any]]:
        """A function that runs `function` on each device, with its block of each argument."""
        return jax.shard_map(
            function, mesh=self.jax_mesh, in_specs=tuple(inputs), out_specs=list(outputs), check_vma=False
        )

    def replica_id(self) -> jax.Array:
        """Inside `map_devices`, that of this device."""
        return jax.lax.axis_index(self.data_axes)

    @staticmethod
    def _view(value: jax.Array, sharding: NamedSharding) -> jax.Array:
        copies = [shard.data for shard in value.addressable_shards]
        return jax.make_array_from_single_device_arrays(value.shape, sharding, copies)
