"""Share this machine's cores and GPUs between workers."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import math
import os
import shutil
import socket
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup

T = TypeVar("T")
_XLA_THREADS = "PJRT_NPROC"


def share_cores(workers: int) -> list[list[int]]:
    """Each worker's own cores. With too few cores, or no way to pin, the lists are empty and the system schedules."""
    cores = usable_cores()
    return _split(cores, workers) if workers <= len(cores) else [[] for _ in range(workers)]


def share_gpus(workers: int) -> list[list[str]]:
    """Each worker's own GPUs, as CUDA_VISIBLE_DEVICES names them. The lists are empty if JAX would use none."""
    gpus = usable_gpus()
    if gpus and len(gpus) < workers:
        raise InputError(
            f"{workers} workers cannot each have a GPU of their own: there are {len(gpus)}. "
            f"Start {len(gpus)} on this machine, or set JAX_PLATFORMS=cpu to train on the CPU."
        )
    return _split(gpus, workers)


def divide_machine(workers: ProcessGroup, cores: bool, gpu_choice: str | None) -> None:
    """Take a share of what several of the workers were given alike. JAX must not have made its devices.

    `gpu_choice` says which of the visible GPUs JAX is to use. With None, the GPUs are left alone.
    """
    own_cores, gpus = usable_cores() if cores else [], [] if gpu_choice is None else _identities(usable_gpus())
    told = workers.gather("the sharing of machines", [[socket.gethostname(), own_cores], gpus, gpu_choice])
    by_cores = [rank for rank, theirs in enumerate(told) if theirs[0] == told[workers.rank][0]]
    if own_cores and (share := share_cores(len(by_cores))[by_cores.index(workers.rank)]):
        os.sched_setaffinity(0, share)
    by_gpus = [rank for rank, theirs in enumerate(told) if set(theirs[1]) & set(gpus)]
    if len(by_gpus) < 2 or any(told[rank][2] != gpu_choice for rank in by_gpus):  # The program has divided them.
        return
    if others := [workers.names[rank] for rank in by_gpus if told[rank][1] != gpus]:
        raise InputError(
            f"{workers.names[workers.rank]} and {others[0]} see some of the same GPUs, and a GPU serves one worker. "
            "Give each its own in CUDA_VISIBLE_DEVICES, or give all the same list, which they then divide."
        )
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_gpus(len(by_gpus))[by_gpus.index(workers.rank)])


def _identities(gpus: Sequence[str]) -> list[str]:
    """Confined tasks all call their GPU 0, and containers that share a GPU have host names of their own."""
    known = {str(index): identity for index, identity in enumerate(installed_gpus() if gpus else ())}
    return [known.get(gpu, f"{gpu} of {socket.gethostname()}" if gpu.isdecimal() else gpu) for gpu in gpus]


def usable_cores() -> list[int]:
    """The cores that this process may run on, if the system tells."""
    return sorted(os.sched_getaffinity(0), key=_physical_order) if hasattr(os, "sched_getaffinity") else []


def usable_threads() -> int:
    """How many threads can compute at once: one a core, within a container's quota or a worker's part of that."""
    return int(min(_core_count(), _quota(), _number(_XLA_THREADS)))


def openmp_threads() -> int:
    """The same, or fewer if OMP_NUM_THREADS says so."""
    return int(min(usable_threads(), _number("OMP_NUM_THREADS")))


def thread_settings(workers: int) -> dict[str, str]:
    """The variables that keep each of so many processes to its part of a quota. Libraries count the cores alone."""
    if usable_threads() >= _core_count():
        return {}
    part = max(1, usable_threads() // workers)
    return {_XLA_THREADS: str(part), "OMP_NUM_THREADS": str(min(part, openmp_threads()))}


def limit_threads() -> None:
    """Keep XLA to the quota. It counts when JAX makes its devices."""
    if usable_threads() < _core_count():
        os.environ.setdefault(_XLA_THREADS, str(usable_threads()))


def _core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _number(variable: str) -> float:
    text = os.environ.get(variable, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) else math.inf


@functools.cache
def _quota(root: Path = Path("/")) -> float:
    """The whole CPUs that this process's control group and those above it allow, and at least one."""
    least = math.inf
    for group in control_groups(root, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # in versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # Without a limit, the quota is "max" or -1.
                quota, period = map(int, " ".join((group / name).read_text() for name in files).split())
                least = min(least, max(1, quota // period)) if quota > 0 else least
    return least


def control_groups(root: Path, controller: str) -> Iterator[Path]:
    """A container may see its own group at the top of the tree, and so has none of the folders on the way there."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(name.lstrip("/"))
                yield from (root / "sys/fs/cgroup" / controllers / own for own in (path, *path.parents))


def _split(items: Sequence[T], parts: int) -> list[list[T]]:
    return [list(items[len(items) * part // parts : len(items) * (part + 1) // parts]) for part in range(parts)]


def _physical_order(cpu: int) -> tuple[int, ...]:
    """Keep the threads of a core, and the cores of a socket, with one worker."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        return (*(int((topology / name).read_text()) for name in ("physical_package_id", "core_id")), cpu)
    except OSError:
        return (0, cpu, cpu)


def usable_gpus() -> list[str]:
    """The GPUs that JAX would use, as CUDA_VISIBLE_DEVICES names them."""
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if not ("cuda" in platforms or "gpu" in platforms) or not has_cuda_plugin():
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    return installed_gpus()


@functools.cache
def has_cuda_plugin() -> bool:
    """To find that out reads a file of each installed package."""
    return any("cuda" in plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))


def has_accelerators() -> bool:
    """Whether JAX would use any. This makes no devices."""
    return bool(usable_gpus()) or importlib.util.find_spec("libtpu") is not None


def installed_gpus() -> list[str]:
    """The identities of the NVIDIA GPUs that the driver lists."""
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []
