"""Connect this process to Ray: to a cluster that exists, or to a private one on loopback."""

import atexit
import contextlib
import importlib.util
import json
import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from instep.base.adapters import ray_runtime
from instep.base.errors import InputError
from instep.cluster import heap, resources
from instep.cluster.spec import Address

_DIAL_SECONDS = 10.0
_LONGEST_TEMPORARY = 15  # characters. Ray's sockets lie below it, and their paths may have 107.
_PRIVATE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
# Nothing reads a private Ray's statistics. Its object store costs more than a copy until an array is large.
_TUNING = {
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
    "RAY_event_stats": "0",
    "RAY_max_direct_call_object_size": "600000",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
}
_is_private = False


def import_ray() -> Any:
    """The module."""
    check_usable(None)
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_IGNORE_UNHANDLED_ERRORS", "1")  # A lost actor fails many results, and is reported once.
    return importlib.import_module("ray")


def check_usable(address: str | None) -> None:
    """Raise unless Ray is installed, and something answers at `address`."""
    if importlib.util.find_spec("ray") is None:
        raise InputError('This needs Ray, which is not installed. Run: pip install "ray>=2.61,<2.62" psutil')
    if address not in (None, "", "local", "auto"):
        _check_answers(str(address))


def connect(address: str | None, folder: str | None) -> Any:
    """Return `ray`, connected to `address`, whose nodes get a copy of `folder`. A program's own connection stays."""
    global _is_private
    if address in (None, "", "local") and not ray_runtime.is_connected():
        return _start_private()
    ray = import_ray()
    if not ray.is_initialized():
        check_usable(address)
        _is_private = False
        try:
            with _keeping_sigterm(), mock.patch.dict(os.environ, RAY_OVERRIDE_JOB_RUNTIME_ENV="1"):
                ray.init(address, runtime_env=_shipping(folder), logging_level=logging.WARNING)
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(
                f"Ray at {address} cannot be used. Run this on one of its nodes, with its versions of Ray and Python, "
                f"and its RAY_AUTH_MODE and token. Ray says: {error}"
            ) from None
    return ray


def is_submitted() -> bool:
    """Whether `ray job submit --working-dir` started this process, and has sent that folder to the nodes."""
    return bool(_submitted_settings().get("working_dir"))


def on_nodes(path: Path) -> Path:
    """In a submitted job, a path as an actor finds it: from its current folder, if that has a copy."""
    copy = next((own for own in (path, *path.parents) if own.parent.name == "working_dir_files"), None)
    return path if copy is None else path.relative_to(copy)


def _submitted_settings() -> Mapping[str, Any]:
    return json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env") or {}


def _shipping(folder: str | None) -> dict[str, Any]:
    """What lets the nodes import the modules in `folder`. A job has only one working directory."""
    if folder is None:
        return {}
    if not is_submitted():
        return {"working_dir": folder}
    own = _submitted_settings().get("env_vars", {}).get("PYTHONPATH", "${PYTHONPATH}")
    return {"env_vars": {"PYTHONPATH": os.pathsep.join([str(on_nodes(Path(folder))), own])}}


def is_private() -> bool:
    """Whether this process started Ray for itself."""
    return _is_private


def check_room(ray: Any, requests: Sequence[Mapping[str, float]], what: str) -> None:
    """Raise unless the cluster's nodes can hold all the requests, once they are free."""
    nodes = [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    offer = ", ".join(f"{node.get('CPU', 0):g} CPU(s) and {node.get('GPU', 0):g} GPU(s)" for node in nodes)
    for request in requests:
        node = next((own for own in nodes if all(own.get(kind, 0) >= n for kind, n in request.items())), None)
        if node is None:
            cpus, gpus = (sum(own.get(kind, 0) for own in requests) for kind in ("CPU", "GPU"))
            raise InputError(
                f"The Ray cluster is too small for {what}, which need {cpus:g} CPU(s) and {gpus:g} GPU(s). Its "
                f"{len(nodes)} node(s) have {offer}. Ask for less, or add a node."
            )
        node.update({kind: node.get(kind, 0) - amount for kind, amount in request.items()})


def gpus_for_each(ray: Any) -> int:
    """A worker's GPUs by default: one, if the cluster has any and JAX may use them."""
    return int(bool(ray.cluster_resources().get("GPU")) and os.environ.get("JAX_PLATFORMS") != "cpu")


def _start_private() -> Any:
    global _is_private
    check_usable(None)
    # Any user of this machine can reach loopback, so a token that only this job knows guards it.
    os.environ.update(_TUNING | dict(os.environ))
    os.environ.update(_PRIVATE, RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_TOKEN=secrets.token_hex(32))
    ray = import_ray()
    base = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="instep-", dir=base if len(base) <= _LONGEST_TEMPORARY else "/tmp")
    gpus = len(resources.usable_gpus())
    with (
        ray_runtime.private_settings(),
        mock.patch.dict(os.environ, heap.allocator_settings(), OMP_NUM_THREADS=str(resources.openmp_threads())),
        _keeping_sigterm(),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", r"os\.fork\(\) was called")  # Each child of Ray's starts a program at once.
        # With no CPUs to offer, Ray starts no idle processes. With no TPUs, it asks no metadata server about them.
        ray.init(
            "local",
            num_cpus=0,
            num_gpus=gpus,
            resources={"TPU": 0},
            include_dashboard=False,
            logging_level=logging.ERROR,
            _temp_dir=folder,
        )
    _is_private = True
    _sweep_after(folder)
    atexit.register(ray.shutdown)
    return ray


def _sweep_after(folder: str) -> None:
    import psutil

    pids = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if folder in " ".join(child.cmdline()):
                pids += [str(own.pid) for own in (child, *child.children())]
    command = [sys.executable, "-P", "-m", "instep.cluster.sweeper", folder, *pids]
    silent: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **silent)
    atexit.register(sweeper.communicate, timeout=10)


def _check_answers(address: str) -> None:
    if "://" in address:
        raise InputError(
            f"{address} is for a client outside the cluster. Run this on one of Ray's nodes, or through `ray job "
            "submit`, and give the head's HOST:PORT or auto."
        )
    host, port = (parsed := Address.parse(address)).host.strip("[]"), parsed.port
    try:
        socket.create_connection((host, port), _DIAL_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"Ray does not answer at {address} ({error.strerror or error}). Start it there with `ray start --head`, "
            "and give the address that this prints."
        ) from None


@contextlib.contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Ray would take the signal, which instep answers with a checkpoint."""
    earlier = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if earlier is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, earlier)
