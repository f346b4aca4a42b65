"""`instep doctor`: check this process's installation, devices and cluster."""

import importlib.metadata
import platform
import socket
import statistics
import sys
import time
import warnings
from collections.abc import Callable

from instep.base.adapters import jax_arrays
from instep.base.errors import ClusterError, InputError
from instep.cluster import links, network, resources
from instep.cluster.detection import find_cluster
from instep.cluster.devices import device_name
from instep.cluster.membership import Membership
from instep.cluster.process_group import ProcessGroup
from instep.cluster.resolvers import ClusterResolver
from instep.engine.kernels import collectives
from instep.state.mesh import DeviceMesh
from instep.state.options import CommunicationOptions
from instep.training.strategies.base import workers_of
from instep.training.strategies.multi_worker import MultiWorkerMirroredStrategy

import jax
import numpy as np
from packaging.requirements import Requirement

_PACKAGES = ("instep", "jax", "jaxlib", "keras", "orbax-checkpoint", "grain", "numpy")
_SLOW_MEETING = 0.005  # seconds
_SLOW_BYTES_A_SECOND = 50e6
_VALUES = 2**20


class _Report:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.code = 0

    def add(self, subject: str, text: str) -> None:
        self.lines.append(f"{subject:<11}{text}")

    def problem(self, text: str, code: int = 1) -> None:
        self.add("PROBLEM", text)
        self.code = self.code or code


def examine(timeout: float) -> int:
    """Print the findings, and return the exit code. Once the workers have met, the chief speaks for all."""
    report, versions = _Report(), _versions()
    report.add("Versions", ", ".join(f"{name} {version}" for name, version in versions.items()))
    for requirement in map(Requirement, importlib.metadata.requires("instep") or ()):
        if (
            requirement.name in versions
            and not requirement.marker
            and not requirement.specifier.contains(versions[requirement.name], prereleases=True)
        ):
            report.problem(f"instep does not work with this {requirement.name}. Run: pip install '{requirement}'")
    workers = ProcessGroup()
    try:
        resolver = _cluster(report)
        strategy = _join(report, resolver, timeout)
        workers = workers_of(strategy)
        _devices(report, workers, versions)
        _all_reduce(report, workers, DeviceMesh.of(strategy._devices))
    except (InputError, ClusterError) as error:
        report.problem(str(error), 2 if isinstance(error, InputError) else 1)
    if not workers.is_chief:
        return 0
    print("\n".join([*report.lines, "Repair the problems above." if report.code else "No problem found."]), flush=True)
    return report.code


def _versions() -> dict[str, str]:
    installed = {found.name.lower().replace("_", "-"): found.version for found in importlib.metadata.distributions()}
    return {"Python": platform.python_version(), **{name: installed.get(name, "0") for name in _PACKAGES}}


def _cluster(report: _Report) -> ClusterResolver:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        resolver = find_cluster()
    jobs = resolver.cluster_spec().as_dict()
    if not jobs:
        report.add(
            "Cluster", "none, so this process trains alone. Looked at TF_CONFIG, Open MPI, Slurm and Kubernetes."
        )
    else:
        report.add("Cluster", f"from {resolver.origin}. This process is {resolver.task_type} {resolver.task_id}.")
    for job, addresses in jobs.items():
        report.add("", f"{job}: {', '.join(addresses)}")
    for warning in caught:
        report.add("Note", str(warning.message))
    return resolver


def _join(report: _Report, resolver: ClusterResolver, timeout: float) -> MultiWorkerMirroredStrategy:
    members = Membership.resolve(resolver)
    others = [] if members is None else [rank for rank in range(len(members.names)) if rank != members.rank]
    absent: list[int] = []
    try:
        return MultiWorkerMirroredStrategy(resolver, CommunicationOptions(timeout_seconds=timeout))
    except links.NeverCame as error:
        absent = error.ranks
        assert members is not None
        for rank in absent:
            if not network.resolve(host := members.addresses[rank].host):
                report.problem(f"The name {host} is unknown here. Correct it, or give the machine's address.")
        raise ClusterError(
            f"{', '.join(f'{members.names[r]} ({members.addresses[r]})' for r in absent)} did not answer within "
            f"{timeout:g} s. Run instep doctor on every task at once, with the same cluster, and let the machines "
            f"reach each other's ports. {error.cause} --timeout waits longer."
        ) from None
    except BaseException:
        others = []
        raise
    finally:
        if members is not None and others:
            report.add("Reached", ", ".join(members.names[rank] for rank in others if rank not in absent) or "nobody")


def _devices(report: _Report, workers: ProcessGroup, versions: dict[str, str]) -> None:
    local = jax.local_devices()
    own = {
        "host": socket.gethostname(),
        "devices": f"{', '.join(map(device_name, local))} ({local[0].device_kind})",
        "cores": resources.usable_cores(),
        "unused_gpus": len(resources.installed_gpus()) * (local[0].platform == "cpu"),
        "versions": versions,
    }
    told = workers.gather("the doctor's findings", own)
    for name, theirs in zip(workers.names, told, strict=True):
        report.add(
            "Devices", f"{name} on {theirs['host']}: {theirs['devices']}, {len(theirs['cores']) or 'all'} core(s)"
        )
        if theirs["unused_gpus"]:
            report.add(
                "Note",
                f"{name} has {theirs['unused_gpus']} GPU(s) that JAX does not use. "
                'Run pip install "jax[cuda12]", and unset JAX_PLATFORMS and CUDA_VISIBLE_DEVICES.',
            )
        for package in (package for package in versions if theirs["versions"][package] != told[0]["versions"][package]):
            report.problem(
                f"{name} has {package} {theirs['versions'][package]}, and {workers.names[0]} has "
                f"{told[0]['versions'][package]}. Install the same on every machine."
            )
    for host in dict.fromkeys(theirs["host"] for theirs in told):
        cores = [core for theirs in told if theirs["host"] == host for core in theirs["cores"]]
        if len(set(cores)) < len(cores):
            report.add("Note", f"The workers on {host} share cores, which is slow. Start fewer, or use instep launch.")


def _all_reduce(report: _Report, workers: ProcessGroup, mesh: DeviceMesh) -> None:
    count = mesh.replicas
    if count == 1:
        report.add("All-reduce", "one device needs none. instep doctor --workers 2 times one between two processes.")
        return
    spec, seconds = mesh.by_rows.spec, []
    total = jax.jit(mesh.map_devices(lambda part: [collectives.all_sum(mesh, part)], [spec], [spec]))
    with workers.joint_work(), jax_arrays.in_lockstep():
        for size in (1, _VALUES):
            pieces = [np.full((1, size), own.start + 1, np.float32) for own in mesh.own_rows(count)]
            rows = mesh.stack(pieces, ((1, size),) * count)
            if not (np.asarray(total(rows)[0].addressable_data(0)) == count * (count + 1) // 2).all():
                raise ClusterError("An all-reduce gave a wrong sum. Check the devices' drivers and their links.")
            seconds.append(_median(lambda rows=rows: total(rows)[0].block_until_ready()))  # type: ignore[misc]
    pace = 4 * _VALUES / seconds[1]
    report.add(
        "All-reduce",
        f"over {count} devices: one number in {seconds[0] * 1e3:.2f} ms, "
        f"4 MiB in {seconds[1] * 1e3:.1f} ms ({pace / 1e6:.0f} MB/s)",
    )
    if seconds[0] > _SLOW_MEETING or pace < _SLOW_BYTES_A_SECOND:
        report.add(
            "Note",
            "That is slow. Stop other work on these cores, list any other machines by the addresses of their fastest "
            "network, or take larger batches.",
        )


def _median(work: Callable[[], object]) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


if __name__ == "__main__":
    sys.exit(examine(float(sys.argv[1])))
