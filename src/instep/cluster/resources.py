"""Share this machine's cores and GPUs between workers."""

import importlib.metadata
import os
import shutil
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from instep.cluster.peers import Peers
from instep.errors import InputError

T = TypeVar("T")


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
            f"Use --workers {len(gpus)}, or set JAX_PLATFORMS=cpu to train on the CPU."
        )
    return _split(gpus, workers)


def divide_machine(peers: Peers, cores: bool, gpus: bool) -> None:
    """Take a share of what a scheduler gave to several of the workers alike. JAX must not have made its devices."""
    # Confined tasks all call their GPU 0, so the devices' own identities count too.
    own = [usable_cores() if cores else [], [usable_gpus(), installed_gpus()] if gpus and usable_gpus() else []]
    told = peers.gather("the sharing of machines", [[socket.gethostname(), resource] for resource in own])
    by_cores, by_gpus = ([r for r, theirs in enumerate(told) if theirs[n] == told[peers.rank][n]] for n in (0, 1))
    if own[0] and (share := share_cores(len(by_cores))[by_cores.index(peers.rank)]):
        os.sched_setaffinity(0, share)
    if own[1]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share_gpus(len(by_gpus))[by_gpus.index(peers.rank)])


def usable_cores() -> list[int]:
    """The cores that this process may run on, if the system tells."""
    return sorted(os.sched_getaffinity(0), key=_physical_order) if hasattr(os, "sched_getaffinity") else []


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
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not ("cuda" in platforms or "gpu" in platforms) or not any("cuda" in plugin.name for plugin in plugins):
        return []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu.strip() for gpu in visible.split(",") if gpu.strip() not in ("", "-1")]
    return installed_gpus()


def installed_gpus() -> list[str]:
    """The identities of the NVIDIA GPUs that the driver lists."""
    if shutil.which("nvidia-smi") is None:
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []
