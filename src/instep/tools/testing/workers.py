"""Run a function in each process of a local cluster, and keep the processes for the next one."""

import atexit
import collections
import contextlib
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

from instep.base.checks import whole_number
from instep.cluster.keys import new_key
from instep.cluster.launch.environment import MAX_WORKERS, reserved_address, worker_environment
from instep.cluster.launch.payload import pickle_call
from instep.cluster.wire import Wire

_KEPT_CLUSTERS = 2
_SECONDS_AFTER_A_FAILURE = 20.0


@dataclass(frozen=True)
class WorkerFailure:
    """What `run_workers` returns for a worker that raised, died or ran out of time."""

    worker: int
    error_type: str
    message: str
    traceback: str

    def __str__(self) -> str:
        return f"worker {self.worker} failed:\n{self.traceback}"


class _Cluster:
    def __init__(self, workers: int, cpus: int) -> None:
        self._resources = contextlib.ExitStack()
        addresses = [self._resources.enter_context(reserved_address()) for _ in range(workers)]
        self._links: list[Wire] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._logs = [self._resources.enter_context(tempfile.TemporaryFile("a+b")) for _ in addresses]  # noqa: SIM115
        key = new_key()
        for index, log in enumerate(self._logs):
            near, far = socket.socketpair()
            with far:
                command = [sys.executable, "-P", "-m", "instep.tools.testing.serve", str(far.fileno()), str(cpus)]
                environment = {**worker_environment(addresses, index, key), "JAX_PLATFORMS": "cpu"}
                self._processes.append(
                    subprocess.Popen(
                        command,
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        pass_fds=[far.fileno()],
                        start_new_session=True,
                    )
                )
            self._links.append(Wire(self._resources.enter_context(near), math.inf))

    def is_alive(self) -> bool:
        return all(process.poll() is None for process in self._processes)

    def run(self, task: bytes, timeout: float) -> list[Any]:
        for link in self._links:
            with contextlib.suppress(OSError):  # A worker that has died shows below.
                link.send([list(map(str, sys.path)), os.getcwd()], task)
        results: dict[int, Any] = {}
        deadline, lateness = time.monotonic() + timeout, f"did not finish within {timeout:g} s"
        while waiting := [wire.link for index, wire in enumerate(self._links) if index not in results]:
            ready = wait(waiting, max(deadline - time.monotonic(), 0))
            for index, wire in enumerate(self._links):
                if wire.link in ready:
                    results[index] = self._receive(index)
                    if (
                        isinstance(results[index], WorkerFailure)
                        and deadline > time.monotonic() + _SECONDS_AFTER_A_FAILURE
                    ):
                        deadline, lateness = time.monotonic() + _SECONDS_AFTER_A_FAILURE, f"outlasted worker {index}"
                elif not ready and wire.link in waiting:
                    results[index] = self._lost(index, "TimeoutError", f"The worker {lateness}, and was stopped.")
        for index in range(len(self._links)):
            print(*(f"[worker {index}] {line}\n" for line in self._output(index).splitlines()), sep="", end="")
        return [results[index] for index in range(len(self._links))]

    def stop(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        self._resources.close()

    def _receive(self, index: int) -> Any:
        try:
            failure, result = self._links[index].await_frame()
        except OSError:
            return self._lost(index, "ProcessExit", f"The worker ended with code {self._processes[index].wait()}.")
        return WorkerFailure(index, *failure) if failure else pickle.loads(result)

    def _lost(self, index: int, kind: str, message: str) -> WorkerFailure:
        return WorkerFailure(index, kind, message, f"{self._output(index)}{kind}: {message}")

    def _output(self, index: int) -> str:
        log = self._logs[index]
        log.seek(0)
        text = log.read().decode(errors="replace")
        log.truncate(0)
        return text


_clusters: collections.OrderedDict[Any, _Cluster] = collections.OrderedDict()


def run_workers(
    fn: Callable[..., Any],
    workers: int = 2,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cpus: int = 1,
    timeout: float = 300.0,
) -> list[Any]:
    """Call `fn(*args, **kwargs)` in each of `workers` processes, and list their results, or a `WorkerFailure` for each.

    The processes are one cluster on loopback, with `cpus` logical CPUs each, so `fn` can call
    `instep.create_strategy()`. The function, its arguments and its results travel by pickle. What it prints is printed
    here. Unless one fails, the processes serve later calls too.
    """
    workers, cpus = whole_number("workers", workers, 1, MAX_WORKERS), whole_number("cpus", cpus, 1)
    task = pickle_call(fn, tuple(args), dict(kwargs or {}))
    # JAX and Keras read their variables once, so another environment needs other processes.
    key = (workers, cpus, frozenset(item for item in os.environ.items() if not item[0].startswith("PYTEST_")))
    cluster = _clusters.pop(key, None)
    if cluster is not None and not cluster.is_alive():
        cluster.stop()
        cluster = None
    while len(_clusters) >= _KEPT_CLUSTERS:
        _clusters.popitem(last=False)[1].stop()
    cluster = cluster or _Cluster(workers, cpus)
    try:
        results = cluster.run(task, timeout)
        if not any(isinstance(result, WorkerFailure) for result in results):
            _clusters[key] = cluster
        return results
    finally:
        if key not in _clusters:
            cluster.stop()


@atexit.register
def stop_workers() -> None:
    """End the processes that `run_workers` has kept. That also happens when this process ends."""
    while _clusters:
        _clusters.popitem()[1].stop()
