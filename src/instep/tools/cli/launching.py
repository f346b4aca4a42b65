"""The flags of `instep launch`, which `train` takes too, and the job that they describe."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

from instep.base.errors import InputError
from instep.cluster.launch.environment import MAX_WORKERS
from instep.cluster.launch.hosts import Hosts
from instep.cluster.launch.manifests import Pods, manifests
from instep.cluster.launch.ray_hosts import RayPlacement
from instep.cluster.launch.supervision import Supervision
from instep.cluster.launch.supervisor import launch, launch_coordinator, launch_on_ray

import click

WORKERS = click.IntRange(1, MAX_WORKERS)
_SECONDS = click.FloatRange(0, 10**9)
JOB_FLAGS: dict[str, tuple[Any, str, str]] = {
    "max_restarts": (
        click.IntRange(0),
        "N",
        "Replace a failed worker up to N times. [default: 0; with --max-workers, any]",
    ),
    "stall_timeout": (_SECONDS, "SECONDS", "No progress for so long is a failure. 0 is never. [default: 1800]"),
    "min_workers": (click.IntRange(1), "N", "Be elastic: go on as long as N workers are left, on all hosts together."),
    "max_workers": (click.IntRange(1), "N", "Be elastic: take in hosts as they come, up to N workers."),
    "snapshot_every": (click.IntRange(0), "STEPS", "Copy the state to memory. 0 is never. [default: by its cost]"),
    "job_dir": (str, "DIR", "A folder or bucket that an elastic job's hosts share. [default: under ./.instep]"),
    "host_timeout": (_SECONDS, "SECONDS", "A host that is silent for so long is lost. [default: 15]"),
    "hosts": (str, "A,B...", "The job's machines. Run the same command on each. The first may have a :PORT."),
    "host_index": (click.IntRange(0), "N", "This machine's place in --hosts. [default: found by its address]"),
    "join_timeout": (_SECONDS, "SECONDS", "How long to wait for the other hosts' launchers. [default: 120]"),
    "ps": (WORKERS, "N", "Train asynchronously, with N parameter servers. The program runs once. It needs Ray."),
    "ray": (str, "ADDRESS", "Place the job on this Ray cluster: its head's HOST:PORT, or auto."),
    "cpus_per_worker": (click.IntRange(1), "N", "What a worker reserves on Ray or Kubernetes. [default: 1]"),
    "gpus_per_worker": (click.IntRange(0), "N", "Likewise. [default: 1 if a Ray cluster has GPUs]"),
}
# What each flag does not go with.
_EXCLUDES = {
    "ps": tuple(name for name in JOB_FLAGS if name not in ("max_restarts", "stall_timeout", "ps", "ray")),
    "ray": ("hosts", "host_index", "job_dir"),
}


def job_flags(command: Callable[..., None]) -> Callable[..., None]:
    for name, (kind, metavar, text) in reversed(JOB_FLAGS.items()):
        command = click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=text)(command)
    return command


def start(program: list[str], workers: int | None, flags: dict[str, Any]) -> None:
    """Run the job, and exit with its code. Without a number of `workers`, the hosts share the most that it may have."""
    given = {name: value for name, value in flags.items() if value is not None}
    for name, others in _EXCLUDES.items():
        if name in given and (other := next((own for own in others if own in given), None)):
            raise InputError(f"--{other.replace('_', '-')} does not go with --{name}. Leave one of them out.")
    sizes = {name: given[f"{name}_per_worker"] for name in ("cpus", "gpus") if f"{name}_per_worker" in given}
    if sizes and "ray" not in given:
        raise InputError(f"--{next(iter(sizes))}-per-worker is for a cluster. Add --ray ADDRESS, or leave it out.")
    if given.get("ray") in ("", "local"):
        raise InputError("--ray needs a cluster that exists. Give its head's HOST:PORT, or leave --ray out.")
    rules = Supervision(**_of_supervision(given))
    total = workers or rules.max_workers or 1
    if "ps" in given:
        sys.exit(launch_coordinator(program, total, given["ps"], rules, given.get("ray")))
    if "ray" in given:
        sys.exit(launch_on_ray(program, total, rules, RayPlacement(given["ray"], **sizes)))
    hosts = Hosts.find(given.get("hosts"), given.get("host_index"))
    sys.exit(launch(program, workers or -(-total // len(hosts.addresses)), rules, hosts))


def print_manifests(program: list[str], workers: int | None, flags: dict[str, Any], pods: dict[str, Any]) -> None:
    """Those of a job with so many pods. `pods` has the flags that only Kubernetes has."""
    given = {name: value for name, value in flags.items() if value is not None}
    if other := next((name for name in ("hosts", "host_index", "ps", "ray") if name in given), None):
        raise InputError(f"--{other.replace('_', '-')} does not go with --kubernetes. Leave one of them out.")
    if "image" not in pods:
        raise InputError("--kubernetes needs --image, with instep and the script in it. The Dockerfile makes one.")
    sizes: dict[str, Any] = {name: given.get(f"{name}_per_worker") for name in ("cpus", "gpus")}
    text = manifests(program, workers or given["max_workers"], _of_supervision(given), Pods(**pods, **sizes))
    if Supervision(**_of_supervision(given)).is_elastic and not ("claim" in pods or "job_dir" in given):
        click.echo("instep: the pods share no --claim or --job-dir, so the job cannot outlive the first.", err=True)
    click.echo(text, nl=False)


def _of_supervision(given: dict[str, Any]) -> dict[str, Any]:
    return {field.name: given[field.name] for field in dataclasses.fields(Supervision) if field.name in given}
