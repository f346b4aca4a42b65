"""The memory that this job's devices have left for training."""

import contextlib
import math
import os
import re
import resource
import socket
from collections.abc import Sequence
from pathlib import Path

from instep.cluster import job
from instep.cluster.devices import Device, is_local
from instep.cluster.resources import control_groups

import jax

_USED = 0.9  # The rest is for the error of an estimate.
_COMPILER_BYTES = 2**29  # that a worker on the CPU needs for its compiler, or else a third of its room
_BYTES_FOR_A_KERNEL = 600_000  # that it needs in a large program


def free_memory(devices: Sequence[Device]) -> int:
    """The bytes on the device with the fewest. All workers must call this."""
    workers, own = job.workers(), list(filter(is_local, devices))
    hosts = workers.gather("the planner's look at memory", socket.gethostname())
    if devices[0].platform == "cpu":
        room = _beside_the_compiler(hosts.count(socket.gethostname())) / len(own)
    else:
        room = min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (d.memory_stats() for d in own))
    return int(max(0, _USED * min(workers.gather("the planner's free memory", room))))


def beside_a_compilation(memory: int, devices: int, kernels: int, least: int) -> int:
    """What is left of each CPU's `free_memory` in a process that has compiled so many kernels.

    Most of that memory is used again, so the options that need about the `least` still count as fitting.
    """
    more = max(kernels * _BYTES_FOR_A_KERNEL - _COMPILER_BYTES, 0) * job.workers().count / devices
    return int(min(memory, max(memory - more, least / _USED)))


def memory_for_a_step(devices: Sequence[Device]) -> int:
    """The bytes on one of this worker's devices, with those that its arrays hold now. It asks no other worker."""
    own = list(filter(is_local, devices))
    if own[0].platform != "cpu":
        return int(_USED * own[0].memory_stats()["bytes_limit"])
    arrays = [array for array in jax.live_arrays() if own[0] in array.sharding.device_set]
    held = sum(math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in arrays)
    room = _beside_the_compiler(job.workers().count if job.shared_memory() else 1)
    return int(max(0, _USED * (room / len(own) + held)))


def _beside_the_compiler(neighbours: int) -> float:
    room = host_room(neighbours)
    return room - min(_COMPILER_BYTES, room / 3)


def host_room(neighbours: int, root: Path = Path("/")) -> float:
    """What the machine and its control groups have left is divided among the workers that share it."""
    machine, status = (_sizes(root / "proc" / name) for name in ("meminfo", "self/status"))
    least = machine.get("MemAvailable", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2) / neighbours
    for group in control_groups(root, "memory"):
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, it is "max".
                left = int((group / limit).read_text()) - int((group / used).read_text())
                stats = _sizes(group / "memory.stat")
                left += sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
                is_alone = (group / "cgroup.procs").read_text().split() == [str(os.getpid())]
                least = min(least, left / (1 if is_alone else neighbours))
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        most = resource.getrlimit(kind)[0]
        least = min(least, math.inf if most == resource.RLIM_INFINITY else most - status.get(used, 0))
    return least


def _sizes(path: Path) -> dict[str, int]:
    """The bytes that each line of one of Linux's tables gives."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text() if path.exists() else "", re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}
