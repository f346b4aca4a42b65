"""This machine's workers: start them, relay their output, and end them together."""

import contextlib
import dataclasses
import functools
import os
import selectors
import signal
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from instep.cluster.launch.environment import LAUNCH, LOOPBACK, Role, reserved_address, worker_environment
from instep.cluster.launch.output import Console, Relay
from instep.cluster.launch.process import Process
from instep.cluster.launch.status import Status
from instep.cluster.resources import share_cores, share_gpus, thread_settings

_EXIT_SECONDS = 3.0  # between asking a worker to end and killing it


class Group:
    """A context manager that owns the launcher's signals. The leader calls the methods in ORDERS, also from afar."""

    ORDERS = ("reserve", "start", "report", "terminate", "stack", "end", "say")

    def __init__(
        self,
        program: Sequence[str],
        workers: int,
        ip: str = LOOPBACK,
        host_index: int = 0,
        console: Console | None = None,
        role: Role | None = None,
        key: str | None = None,
        evaluators: Sequence[str] = (),
    ) -> None:
        """With a `role`, the one process is no worker. `key` replaces the user's. `evaluators` are only listed."""
        self.workers, self.host_index, self._role, self._evaluators = workers, host_index, role, evaluators
        self.signals: list[int] = []  # those that asked the launcher to stop
        self.ip, self._program, self._key, self._gpus = ip, program, key, share_gpus(workers)
        self.console = console or Console(sys.stdout.buffer, sys.stderr.buffer)
        self._streams = selectors.DefaultSelector()
        self._lasting, self._ports = contextlib.ExitStack(), contextlib.ExitStack()
        self._name = uuid.uuid4().hex
        self._places: Sequence[int] = ()
        self._processes: dict[int, Process] = {}
        self._errors: dict[int, Relay] = {}

    def __enter__(self) -> "Group":
        # Under nohup, SIGHUP stays ignored.
        hangup = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
        for number in (signal.SIGINT, signal.SIGTERM, *hangup):
            earlier = signal.signal(number, lambda number, _: self.signals.append(number))
            self._lasting.callback(signal.signal, number, earlier)
        return self

    def __exit__(self, *_: object) -> None:
        with self._lasting:
            self.end()

    def reserve(self, places: Sequence[Sequence[int]]) -> list[str]:
        """An address for each of this host's workers. `places` lists, for each host, those that still run."""
        self._places = places[self.host_index]
        return [self._ports.enter_context(reserved_address(self.ip)) for _ in self._places]

    def start(self, addresses: Sequence[Sequence[str]], restarts: int, may_restart: bool, stall_timeout: float) -> None:
        """Start this host's workers. `addresses` are every host's."""
        first, cluster = sum(map(len, addresses[: self.host_index])), [a for own in addresses for a in own]
        own = {"INSTEP_RESTARTS": str(restarts), LAUNCH: self._name, **(self._role.variables if self._role else {})}
        own |= thread_settings(len(self._places) or 1)
        for index, (place, cores) in enumerate(zip(self._places, share_cores(len(self._places)), strict=True), first):
            environment = worker_environment(cluster, index, self._key, self._gpus[place], len(cores), self._evaluators)
            settings = {"cores": cores, "may_restart": may_restart, "stall_timeout": stall_timeout}
            name = self._role.name if self._role else f"worker {index}"
            process = Process(Status(index, name), self._program, environment | own, settings)
            relay = functools.partial(Relay, self.console, label=name, may_draw=index == 0)
            self._processes[index], self._errors[index] = process, relay(self.console.stderr)
            self._listen(process.popen.stdout, relay(self.console.stdout).feed)
            self._listen(process.popen.stderr, self._errors[index].feed)
            self._listen(process.link, process.hear)

    def report(self) -> dict[str, Any]:
        """Each worker's `Status`, and the launcher's signals."""
        for process in self._processes.values():
            process.popen.poll()
        self.relay(0)  # A worker's last words come before the news of its end.
        if any(process.has_own_failure for process in self._processes.values()):
            for index, process in self._processes.items():
                self._errors[index].muted = not process.has_own_failure
        return {"signals": self.signals, "workers": [dataclasses.asdict(p.status()) for p in self._processes.values()]}

    def terminate(self) -> None:
        """Ask the workers to save and stop. Their children, such as data loaders, are still needed for that."""
        for process in self._processes.values():
            process.popen.terminate()

    def stack(self, index: int) -> str:
        """The worker's Python stack, if it is one of this host's."""
        for relay in self._errors.values():
            relay.muted = True
        return self._processes[index].stack() if index in self._processes else ""

    def end(self, number: int = signal.SIGTERM) -> None:
        """Leave no process and no port behind."""
        processes = self._processes.values()
        for process in processes:
            process.signal(number)
        self._relay_while(lambda: any(process.popen.poll() is None for process in processes), _EXIT_SECONDS)
        for process in processes:
            process.signal(signal.SIGKILL)
            process.popen.wait()
        # A child that left its worker's group may hold a pipe open for ever.
        self._relay_while(lambda: bool(self._streams.get_map()), 1)
        for key in list(self._streams.get_map().values()):
            self._streams.unregister(key.fileobj)
        for process in processes:
            process.close()
        self._processes, self._errors = {}, {}
        self._ports.close()
        self.console.show(b"")

    def say(self, text: str) -> None:
        self.console.print(self.console.stderr, f"instep: {text}".encode(errors="backslashreplace"))

    def relay(self, seconds: float) -> None:
        """Pass on what the workers have written, or wait that long for something."""
        for key, _ in self._streams.select(seconds):
            data = os.read(key.fd, 1 << 20)
            key.data(data)
            if not data:
                self._streams.unregister(key.fileobj)

    def _relay_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self.relay(0.02)

    def _listen(self, stream: Any, take: Callable[[bytes], None]) -> None:
        self._streams.register(stream, selectors.EVENT_READ, take)
