"""Start a job's workers on this machine, and end them together."""

import contextlib
import functools
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from instep.errors import InputError
from instep.launch.output import Console, Relay
from instep.launch.resources import share_cores, share_gpus

MAX_WORKERS = 256
_HOST = "127.0.0.1"
_SETTLE_SECONDS = 0.5  # for the failures of one cause to come in
_CAUSE_SECONDS = 3.0  # for the cause to follow a failure that it caused
_EXIT_SECONDS = 3.0  # between asking a worker to end and killing it
# XLA frees a step's scratch memory after each step. glibc would hand it back, and fault each page in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32), "MALLOC_ARENA_MAX": "1"}


@dataclass(frozen=True)
class _Failure:
    worker: int
    code: int
    text: str
    caused: bool = False  # by another worker's failure
    killed: bool = False


class _Worker:
    """One process, which leads a process group of its own so that its children end with it."""

    def __init__(self, program: Sequence[str], environment: dict[str, str], cores: Sequence[int], chief: bool) -> None:
        self.link, far_end = socket.socketpair()
        self.report = b""
        with far_end:
            start = [
                sys.executable,
                "-P",
                "-m",
                "instep.launch.worker",
                str(far_end.fileno()),
                ",".join(map(str, cores)),
            ]
            self.process = subprocess.Popen(
                [*start, *program],
                env=environment,
                stdin=None if chief else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    def hear(self, data: bytes) -> None:
        self.report += data

    def failure(self, index: int) -> _Failure | None:
        if self.report.endswith(b"\n"):
            return _Failure(index, **json.loads(self.report))
        code = self.process.poll()
        if code is not None and code < 0:
            hint = " The usual cause is a lack of memory." if code == -signal.SIGKILL else ""
            text = f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
            # JAX aborts a worker that has lost another.
            return _Failure(index, 1, text, killed=code != -signal.SIGABRT)
        return _Failure(index, code, f"exited with code {code}.") if code else None

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)


def launch(program: Sequence[str], workers: int) -> int:
    """Run `python PROGRAM` as each of `workers` processes of one cluster, and return the job's exit code."""
    if not 1 <= workers <= MAX_WORKERS:
        raise InputError(f"--workers is {workers}. Give a number from 1 to {MAX_WORKERS}.")
    cores, gpus = share_cores(workers), share_gpus(workers)
    job = _Job()
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(reserved_address()) for _ in range(workers)]
        stack.enter_context(job.owning_signals())
        stack.callback(job.end)
        for index in range(workers):
            job.add(_Worker(program, worker_environment(addresses, index, gpus[index]), cores[index], chief=index == 0))
        failure = job.watch()
    if job.interrupted:
        return 128 + job.interrupted
    if failure is not None:
        job.say(f"instep: worker {failure.worker} {failure.text}")
    return 0 if failure is None else failure.code


class _Job:
    def __init__(self) -> None:
        self.interrupted = 0  # the signal that asked the launcher to stop
        self._workers: list[_Worker] = []
        self._errors: list[Relay] = []
        self._console = Console(sys.stdout.buffer, sys.stderr.buffer)
        self._streams = selectors.DefaultSelector()

    @contextlib.contextmanager
    def owning_signals(self) -> Iterator[None]:
        def note(number: int, _: Any) -> None:
            self.interrupted = number

        # Under nohup, SIGHUP stays ignored.
        hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        earlier = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM, *hangup)}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def add(self, worker: _Worker) -> None:
        console, index = self._console, len(self._workers)
        relay = functools.partial(Relay, console, label=f"worker {index}", may_draw=index == 0)
        self._workers.append(worker)
        self._errors.append(relay(console.stderr))
        self._listen(worker.process.stdout, relay(console.stdout).feed)
        self._listen(worker.process.stderr, self._errors[-1].feed)
        self._listen(worker.link, worker.hear)

    def watch(self) -> _Failure | None:
        """Relay output until all workers finish, or one fails. Return the failure that caused any others."""
        failures: dict[int, _Failure] = {}
        first_seen = 0.0
        while not self.interrupted:
            finished = self._all_exited()
            self._relay(0.05)
            for index, worker in enumerate(self._workers):
                if failure := worker.failure(index):
                    failures[index] = failure
                    first_seen = first_seen or time.monotonic()
            # Among equals, `min` keeps the earliest.
            cause = min(failures.values(), key=lambda f: (not f.killed, f.caused), default=None)
            if cause is not None and not cause.caused:
                for index, relay in enumerate(self._errors):
                    relay.muted = index != cause.worker
            patience = _CAUSE_SECONDS if cause is None or cause.caused else _SETTLE_SECONDS
            if finished or (cause is not None and time.monotonic() - first_seen > patience):
                return cause
        return None

    def end(self) -> None:
        """Leave no process behind."""
        for worker in self._workers:
            worker.signal(signal.SIGINT if self.interrupted == signal.SIGINT else signal.SIGTERM)
        deadline = time.monotonic() + _EXIT_SECONDS
        while not self._all_exited() and time.monotonic() < deadline:
            self._relay(0.05)
        for worker in self._workers:
            worker.signal(signal.SIGKILL)
            worker.process.wait()
        # A child that left its worker's group may hold a pipe open for ever.
        deadline = time.monotonic() + 1
        while self._streams.get_map() and time.monotonic() < deadline:
            self._relay(0.05)
        self._console.show(b"")

    def say(self, text: str) -> None:
        self._console.print(self._console.stderr, text.encode(errors="backslashreplace"))

    def _all_exited(self) -> bool:
        return all(worker.process.poll() is not None for worker in self._workers)

    def _listen(self, stream: IO[bytes] | socket.socket | None, take: Callable[[bytes], None]) -> None:
        assert stream is not None
        self._streams.register(stream, selectors.EVENT_READ, take)

    def _relay(self, timeout: float) -> None:
        for key, _ in self._streams.select(timeout):
            data = os.read(key.fd, 1 << 20)
            key.data(data)
            if not data:
                self._streams.unregister(key.fileobj)


@contextlib.contextmanager
def reserved_address() -> Iterator[str]:
    """A free port. On Linux it stays bound, though not listening, so that only the worker can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_HOST, 0))
        address = f"{_HOST}:{holder.getsockname()[1]}"
        if sys.platform != "linux":
            holder.close()
        yield address


def worker_environment(addresses: Sequence[str], index: int, gpus: Sequence[str]) -> dict[str, str]:
    """This process's environment, as worker `index` of the cluster at `addresses` needs it."""
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    environment = {**os.environ, "TF_CONFIG": json.dumps(config), "PYTHONUNBUFFERED": "1"}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif not any(name.startswith("MALLOC_") for name in environment):
        environment.update(_KEEP_FREED_MEMORY)
    return environment
