"""Turn TensorFlow's device names into this process's JAX devices."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from instep.base.adapters import jax_runtime
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import job
from instep.cluster.detection import find_cluster

import jax

Device: TypeAlias = Any  # jax.Device, which has no static type

_NAME = re.compile(
    r"/?(?:job:(?P<job>\w+)/)?(?:replica:0/)?(?:task:(?P<task>\d+)/)?(?:device:)?(?P<kind>cpu|gpu|tpu)(?::(?P<index>\d+))?",
    re.IGNORECASE,
)


def set_logical_cpus(n: int) -> None:
    """Split this process's CPU into `n` devices, to try several replicas without accelerators."""
    n = whole_number("The number of logical CPUs", n, 1)
    if not jax_runtime.devices_are_in_use():
        jax.config.update("jax_num_cpu_devices", n)
    elif len(_local("cpu")) != n:
        raise RuntimeError(
            f"This process already uses {len(_local('cpu'))} CPU device(s), so it cannot have {n}. "
            "Call set_logical_cpus straight after the imports, before any strategy, Keras object or JAX array. "
            "In a notebook, restart the kernel first."
        )


def is_local(device: Device) -> bool:
    """Whether it is one of this worker's."""
    return bool(device.process_index == device.client.process_index())


def worker_of(device: Device) -> int:
    """The rank of the worker that has it, which need not be JAX's `process_index`."""
    index: int = device.process_index
    return job.workers().ranks.get((device.client.platform, index), index)


def by_worker(devices: Iterable[Device]) -> list[Device]:
    """The chief's first, and then each other worker's in turn."""
    return sorted(devices, key=lambda device: (worker_of(device), device.id))


def resolve_device(device: str | Device) -> Device:
    """The local JAX device that a name such as "/device:GPU:0" or "CPU:1" stands for."""
    if isinstance(device, jax.Device):
        if not is_local(device):
            raise InputError(f"{device} belongs to another worker. Use MultiWorkerMirroredStrategy to span workers.")
        return device
    match = _NAME.fullmatch(device.strip()) if isinstance(device, str) else None
    if match is None:
        raise InputError(f'{device!r} is not a device. Write "CPU:0" or "/device:GPU:1", or pass a JAX device.')
    _check_task(device, match["job"], match["task"])
    kind, index = match["kind"].lower(), int(match["index"] or 0)
    present = _local(kind)
    if index >= len(present):
        names = ", ".join(device_name(d) for k in ("cpu", "gpu", "tpu") for d in _local(k))
        repair = {
            "cpu": f"call instep.set_logical_cpus({index + 1}) first",
            "gpu": 'run pip install "jax[cuda12]" and check CUDA_VISIBLE_DEVICES',
            "tpu": 'run pip install "jax[tpu]" on a TPU machine',
        }[kind]
        raise InputError(f'Device "{device}" does not exist; this process has {names}. Use one of those, or {repair}.')
    return present[index]


def resolve_devices(devices: Iterable[str | Device] | None) -> list[Device]:
    """Distinct devices in the order given. None means every local accelerator, or else every CPU device."""
    if devices is None:
        return list(jax.local_devices())
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise InputError(f'devices is {devices!r}. Give a list, such as ["GPU:0", "GPU:1"].')
    resolved = [resolve_device(device) for device in devices]
    if not resolved:
        raise InputError("devices is empty. Name at least one device, or pass None for all of them.")
    for device in resolved:
        if resolved.count(device) > 1:
            raise InputError(f"{device_name(device)} is repeated in devices. List each device once: it is one replica.")
    return resolved


def count_devices(kind: str) -> int:
    """How many "cpu", "gpu" or "tpu" devices this process has."""
    return len(_local(kind))


def tpu_cores() -> list[Device]:
    """The TPU cores of all hosts, host by host."""
    if not _local("tpu"):
        names = ", ".join(device_name(device) for device in jax.local_devices())
        raise InputError(
            f'There is no TPU; this process has {names}. Run pip install "jax[tpu]" on a TPU machine, or use '
            "MirroredStrategy."
        )
    return by_worker(jax.devices("tpu"))


def device_name(device: Device) -> str:
    """The short TensorFlow name of a local device."""
    return f"{device.platform.upper()}:{_local(device.platform).index(device)}"


def full_device_name(device: Device, workers: Sequence[str]) -> str:
    """The name of any worker's device, as TensorFlow writes it. `workers` are the names of the job's tasks."""
    kind, _, task = workers[worker_of(device)].partition(" ") if workers[1:] else ("localhost", "", "")
    index = jax.local_devices(device.process_index, backend=device.platform).index(device)
    return f"/job:{kind}/replica:0/task:{task or 0}/device:{device.platform.upper()}:{index}"


def _local(kind: str) -> list[Device]:
    try:
        return list(jax.local_devices(backend=kind))
    except RuntimeError:  # JAX has no such backend here.
        return []


def _check_task(name: str, kind: str | None, task: str | None) -> None:
    if kind in (None, "localhost") and task in (None, "0"):
        return
    resolver = find_cluster()
    own_job, own_task = resolver.task_type or "worker", resolver.task_id or 0
    if kind not in (None, own_job) or int(task or own_task) != own_task:
        raise InputError(
            f'Device "{name}" is not in this process, which is /job:{own_job}/task:{own_task}. '
            "Leave out the job and the task, or use MultiWorkerMirroredStrategy to span workers."
        )
