"""The memory that this job's devices have left for training."""

import math
import socket
from collections.abc import Sequence

from instep.cluster import job
from instep.cluster.devices import Device, is_local
from instep.cluster.free_memory import host_room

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
