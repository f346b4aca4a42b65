"""A grid of devices with named axes."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from instep.base.adapters import jax_arrays
from instep.base.errors import InputError
from instep.cluster import job
from instep.cluster.detection import find_cluster
from instep.cluster.devices import Device, by_worker, full_device_name, is_local, resolve_devices, worker_of
from instep.state.sharding import safe_forms
from instep.state.sharding.checks import one_mesh

import jax
import numpy as np
from jax.sharding import AxisType

UNSHARDED, MATCH = "unsharded", "match"
_AXIS = re.compile(r"[^\s,|=:]+")
_names: dict[jax.sharding.Mesh, str] = {}


def _refuse_two_meshes(operands: list[tuple[tuple[int, ...], Any]]) -> None:
    """JAX would compute on either, if they have the same devices."""
    meshes = [(shape, getattr(sharding, "mesh", None)) for shape, sharding in operands]
    one_mesh([("an array", shape, mesh) for shape, mesh in meshes if mesh in _names])


jax_arrays.check_operands_with(_refuse_two_meshes)


class Mesh:
    """Meshes are equal when they have the same axes and devices. The name is only a label.

    Args:
        dim_names: A name for each axis.
        global_device_ids: An array of whole numbers with one dimension for each axis. They count the job's devices,
            worker by worker.
        local_device_ids: The ids that belong to this worker.
        local_devices: The device that each of those ids stands for, where that is not the usual one.
        mesh_name: The label.
        global_devices: The JAX device that each id stands for, on all workers.
    """

    def __init__(
        self,
        dim_names: Sequence[str],
        global_device_ids: Any,
        local_device_ids: Sequence[int] | None = None,
        local_devices: Sequence[str | Device] | None = None,
        mesh_name: str = "",
        global_devices: Sequence[Device] | None = None,
    ) -> None:
        ids, names = np.asarray(global_device_ids), check_axes(dim_names)
        if ids.ndim != len(names) or not ids.size or ids.dtype.kind not in "iu" or len(set(ids.flat)) < ids.size:
            raise InputError(
                f"A mesh with the axes {list(names)} needs an array of distinct whole numbers with {len(names)} "
                f"dimension(s), such as np.arange(n).reshape(...), and got {ids.tolist()}."
            )
        if not isinstance(mesh_name, str) or "|" in mesh_name:
            raise InputError(f"mesh_name is {mesh_name!r}. Give a text without |.")
        own = None if local_devices is None else _local(local_devices)
        own_ids = ids.ravel().tolist() if local_device_ids is None else list(map(int, np.ravel(local_device_ids)))
        if own is not None and len(own) != len(own_ids):
            raise InputError(f"The mesh has {len(own_ids)} local ids and {len(own)} local_devices. Give one for each.")
        if own is not None and sorted(own_ids) == sorted(ids.flat):
            pool = dict(zip(own_ids, own, strict=True))
        else:
            everyones = (
                job_devices(own[0].platform if own else None) if global_devices is None else _local(global_devices)
            )
            pool = dict(enumerate(everyones))
        if ids.size > len(pool):
            raise too_few_devices(dict(zip(names, ids.shape, strict=True)), len(pool), ids.size)
        if unknown := sorted(set(ids.ravel().tolist()) - pool.keys()):
            raise InputError(f"The mesh names device {unknown[0]}. Number the devices from 0 to {len(pool) - 1}.")
        self._hold(np.array([pool[i] for i in ids.flat]).reshape(ids.shape), names, mesh_name)
        here = [i for i in ids.ravel().tolist() if is_local(pool[i])]
        if (local_device_ids is not None and sorted(own_ids) != sorted(here)) or (
            own and own != [pool[i] for i in own_ids]
        ):
            raise InputError(
                f"This worker has the ids {here} of the mesh, and local_device_ids or local_devices say otherwise. "
                "Leave both out."
            )

    def _hold(self, devices: np.ndarray, axes: Sequence[str], name: str) -> None:
        workers = sorted(set(map(worker_of, devices.flat)))
        if len(workers) < jax.process_count() and not all(map(is_local, devices.flat)):
            raise InputError(f"The mesh has devices of the workers {workers}. Use this worker's own, or some of each.")
        if len({device.platform for device in devices.flat}) > 1:
            raise InputError("The mesh mixes kinds of device, and one program cannot. List devices of one kind.")
        self.jax_mesh = jax.sharding.Mesh(devices, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))
        safe_forms.protect(self.jax_mesh)
        self.name = _names[self.jax_mesh] = name

    @classmethod
    def of_devices(cls, devices: np.ndarray, axes: Sequence[str], name: str = "") -> "Mesh":
        """The mesh of an array of JAX devices."""
        return cls(
            axes,
            np.arange(devices.size).reshape(devices.shape),
            mesh_name=name,
            global_devices=devices.ravel().tolist(),
        )

    @classmethod
    def from_jax(cls, mesh: jax.sharding.Mesh) -> "Mesh":
        """The mesh with the same axes and devices as JAX's."""
        found = object.__new__(cls)
        found._hold(mesh.devices, mesh.axis_names, _names.get(mesh, ""))
        return found

    @classmethod
    def from_string(cls, mesh_str: str) -> "Mesh":
        """The reverse of `to_string`."""
        found = re.fullmatch(r"([^|]*)\|((?:[^,|=]+=\d+,?)+)\|((?:\d+,?)+)\|((?:\d+,?)+)\|([^|]+)", str(mesh_str))
        axes = [axis.partition("=") for axis in found[2].strip(",").split(",")] if found else []
        ids, own = ([int(i) for i in found[n].strip(",").split(",")] for n in (3, 4)) if found else ([], [])
        if not found or math.prod(int(size) for *_, size in axes) != len(ids):
            raise InputError(f"{mesh_str!r} is no mesh. It must read like name|x=2|0,1|0,1|CPU:0,CPU:1.")
        shape, devices = [int(size) for *_, size in axes], found[5].split(",")
        if len(own) < len(ids):  # The text may be another worker's, but the ids mean the same on all.
            everyones = job_devices(devices[0].split(":")[-2].rpartition("/")[2])
            return cls([name for name, *_ in axes], np.reshape(ids, shape), None, None, found[1], everyones)
        return cls([name for name, *_ in axes], np.reshape(ids, shape), own, devices, found[1])

    def to_string(self) -> str:
        """`name|x=2,y=2|global ids|local ids|local devices`."""
        axes = [f"{axis}={size}" for axis, size in self.jax_mesh.shape.items()]
        lists = (axes, self.global_device_ids().flat, self.local_device_ids(), self.local_devices())
        return "|".join([self.name, *(",".join(map(str, items)) for items in lists)])

    @property
    def dim_names(self) -> list[str]:
        """The names of the axes."""
        return list(self.jax_mesh.axis_names)

    @property
    def size(self) -> int:
        """The number of devices, on all workers."""
        return int(self.jax_mesh.size)

    def shape(self) -> list[int]:
        """The length of each axis."""
        return list(self.jax_mesh.devices.shape)

    def dim_size(self, dim_name: str) -> int:
        """The length of one axis."""
        if dim_name not in self:
            raise InputError(f"The mesh has no axis {dim_name!r}. Its axes are {self.dim_names}.")
        return int(self.jax_mesh.shape[dim_name])

    def device_type(self) -> str:
        """ "CPU", "GPU" or "TPU"."""
        return str(self.jax_mesh.devices.flat[0].platform.upper())

    def global_device_ids(self) -> np.ndarray:
        """The position of each device among the job's, in the shape of the mesh."""
        everyones = {device: index for index, device in enumerate(job_devices(self.device_type()))}
        return np.reshape([everyones[device] for device in self.jax_mesh.devices.flat], self.shape())

    def local_device_ids(self) -> list[int]:
        """The ids of this worker's devices, in the order of the mesh."""
        pairs = zip(self.global_device_ids().flat, self.jax_mesh.devices.flat, strict=True)
        return [int(index) for index, device in pairs if is_local(device)]

    def local_devices(self) -> list[str]:
        """The names of this worker's devices, in the order of the mesh."""
        return [full_device_name(device, job.workers().names) for device in self.jax_mesh.local_devices]

    def num_local_devices(self) -> int:
        """The number of this worker's devices."""
        return len(self.jax_mesh.local_devices)

    def __contains__(self, dim_name: object) -> bool:
        return dim_name in self.jax_mesh.axis_names

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and bool(self.jax_mesh == other.jax_mesh)

    def __hash__(self) -> int:
        return hash(self.jax_mesh)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mesh.from_string, (self.to_string(),)

    def __repr__(self) -> str:
        return f"Mesh.from_string({self.to_string()!r})"


def create_mesh(
    mesh_dims: Mapping[str, int] | Iterable[tuple[str, int]] | None = None,
    mesh_name: str = "",
    devices: Iterable[str | Device] | None = None,
    device_type: str | None = None,
) -> Mesh:
    """A mesh of all the devices of all workers. On several workers, call it before making any Keras object or array.

    Args:
        mesh_dims: The name and the length of each axis. One length may be -1, for all that is left. By default there is
            one axis, "x". The last axis runs over neighbouring devices, so put the one that talks most there.
        mesh_name: A label.
        devices: Use these, in this order.
        device_type: "CPU", "GPU" or "TPU". By default the accelerators, if there are any.
    """
    pairs = mesh_dims.items() if isinstance(mesh_dims, Mapping) else [("x", -1)] if mesh_dims is None else mesh_dims
    pairs = list(pairs) if isinstance(pairs, Iterable) else [pairs]
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
        raise InputError(f'mesh_dims is {mesh_dims!r}. Give names and lengths, as in {{"batch": 2, "model": 2}}.')
    names = check_axes([name for name, _ in pairs])
    chosen = job_devices(device_type) if devices is None else _local(devices)
    if device_type is not None and chosen[0].platform != device_type.lower():
        raise InputError(
            f"device_type is {device_type!r}, and devices lists a {chosen[0].platform.upper()}. Leave one out."
        )
    shape = fit_shape(dict(zip(names, (size for _, size in pairs), strict=True)), len(chosen))
    return Mesh.of_devices(np.array(chosen).reshape(shape), names, mesh_name)


def num_global_devices(device_type: str | None = None) -> int:
    """The number of "CPU", "GPU" or "TPU" devices on all workers."""
    return len(_devices_or_none(device_type))


def num_local_devices(device_type: str | None = None) -> int:
    """The number of such devices on this worker."""
    return sum(map(is_local, _devices_or_none(device_type)))


def check_axes(names: Sequence[str]) -> tuple[str, ...]:
    """The names, if a mesh can have them."""
    if isinstance(names, str) or not len(names):
        raise InputError(f'The axes of a mesh are {names!r}. Give a list of names, such as ["batch", "model"].')
    for name in names:
        if not isinstance(name, str) or not _AXIS.fullmatch(name) or name in (UNSHARDED, MATCH):
            raise InputError(f'{name!r} cannot name an axis. Use a word such as "batch" or "model".')
        if list(names).count(name) > 1:
            raise InputError(f'The axis "{name}" is repeated in the mesh {list(names)}. Give each its own name.')
    return tuple(names)


def fit_shape(axes: dict[str, int], count: int) -> list[int]:
    """The lengths of the axes, which must use `count` devices."""
    sizes = list(axes.values())
    if not all(isinstance(n, numbers.Integral) and (n > 0 or n == -1) for n in sizes) or sizes.count(-1) > 1:
        raise InputError(f"The mesh has the lengths {sizes}. Give whole numbers above 0, of which one may be -1.")
    needed = abs(math.prod(sizes))
    if needed > count:
        raise too_few_devices(axes, count, needed)
    if count % needed if -1 in sizes else needed != count:
        raise InputError(
            f"A mesh of {axes} cannot use all {count} devices. Give a shape such as {_fitting(axes, count)}, or list "
            f"{needed} of them in devices=."
        )
    return [count // needed if size == -1 else int(size) for size in sizes]


def too_few_devices(axes: dict[str, int], count: int, needed: int) -> InputError:
    """The error for a mesh that is larger than the job."""
    return InputError(
        f"A mesh of {axes} needs {needed} devices, and there {'is 1' if count == 1 else f'are {count}'}. Give a shape "
        f"such as {_fitting(axes, count)}, start more workers, or try it on the CPU with "
        f"instep.set_logical_cpus({needed})."
    )


def job_devices(device_type: str | None) -> list[Device]:
    """The devices of one kind, worker by worker. A worker of a job joins it first."""
    if not (devices := _devices_or_none(device_type)):
        raise InputError(
            f'There is no {device_type} here. Leave device_type out, or run pip install "jax[cuda12]" or "jax[tpu]".'
        )
    return devices


def _devices_or_none(device_type: str | None) -> list[Device]:
    if device_type is not None and str(device_type).lower() not in ("cpu", "gpu", "tpu"):
        raise InputError(f'device_type is {device_type!r}. Use "CPU", "GPU" or "TPU".')
    if job.workers().count == 1:
        job.join(find_cluster())
    try:
        return by_worker(jax.devices(device_type and device_type.lower()))
    except RuntimeError:  # JAX has no such backend here.
        return []


def _fitting(axes: dict[str, int], count: int) -> dict[str, int]:
    """A shape for `count` devices, which keeps as much of the later axes as it can."""
    first, *others = axes
    shape = {first: count}
    for axis in reversed(others):
        shape[axis] = math.gcd(abs(axes[axis]), shape[first])
        shape[first] //= shape[axis]
    return {axis: shape[axis] for axis in axes}


def _local(devices: Iterable[str | Device]) -> list[Device]:
    """As `resolve_devices`, where a JAX device may be another worker's."""
    given = devices if isinstance(devices, str) or not isinstance(devices, Iterable) else list(devices)
    if given and all(isinstance(device, jax.Device) for device in given) and len(set(given)) == len(given):
        return list(given)
    return resolve_devices(given)
