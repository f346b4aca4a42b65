"""Strategies by name, for `combine`. Each is made when its test runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import instep


@dataclass(frozen=True)
class NamedStrategy:
    """A strategy for tests, and what it needs.

    Args:
        name: The part of the test's id.
        make: Returns the strategy, in each process that runs the test.
        cpus: The logical CPUs that each process needs.
        gpus: The GPUs that each process needs. Without them the test is skipped.
        tpu: Whether it needs a TPU. Without one the test is skipped.
        workers: The number of processes.
    """

    name: str
    make: Callable[[], Any]
    cpus: int = 1
    gpus: int = 0
    tpu: bool = False
    workers: int = 1

    def __repr__(self) -> str:
        return self.name


def _cpus(count: int) -> list[str]:
    return [f"CPU:{index}" for index in range(count)]


def _mirrored(count: int) -> NamedStrategy:
    return NamedStrategy(f"mirrored_{count}", lambda: instep.MirroredStrategy(_cpus(count)), cpus=count)


def _multi_worker(workers: int, cpus: int) -> NamedStrategy:
    return NamedStrategy(
        f"multi_worker_{workers}x{cpus}", lambda: instep.MultiWorkerMirroredStrategy(), cpus=cpus, workers=workers
    )


def _own_cpu() -> Any:
    task = instep.cluster_resolver.TFConfigClusterResolver().task_id
    return instep.OneDeviceStrategy(f"/job:worker/replica:0/task:{task}/cpu:0")


default = NamedStrategy("default", lambda: instep.create_strategy("default"))
one_device = NamedStrategy("one_device", lambda: instep.OneDeviceStrategy("CPU:0"))
one_device_gpu = NamedStrategy("one_device_gpu", lambda: instep.OneDeviceStrategy("GPU:0"), gpus=1)
# Worker 0 runs the test beside worker 1, on its own device.
one_device_on_worker_1 = NamedStrategy("one_device_on_worker_1", _own_cpu, workers=2)
mirrored_1, mirrored_2, mirrored_3, mirrored_4 = map(_mirrored, (1, 2, 3, 4))
mirrored_2_gpus = NamedStrategy("mirrored_2_gpus", lambda: instep.MirroredStrategy(["GPU:0", "GPU:1"]), gpus=2)
multi_worker_2x1, multi_worker_2x2, multi_worker_4x1 = _multi_worker(2, 1), _multi_worker(2, 2), _multi_worker(4, 1)
central_storage = NamedStrategy("central_storage", lambda: instep.CentralStorageStrategy(_cpus(2), "CPU:2"), cpus=3)
central_storage_gpu = NamedStrategy(
    "central_storage_gpu", lambda: instep.CentralStorageStrategy(["GPU:0"], "CPU:0"), gpus=1
)
tpu = NamedStrategy("tpu", lambda: instep.TPUStrategy(steps_per_run=2), tpu=True)
tpu_one_core = NamedStrategy("tpu_one_core", lambda: instep.TPUStrategy(None, [0], steps_per_run=2), tpu=True)
tpu_one_step = NamedStrategy("tpu_one_step", lambda: instep.TPUStrategy(steps_per_run=1), tpu=True)

all_strategies = [value for value in list(globals().values()) if isinstance(value, NamedStrategy)]
