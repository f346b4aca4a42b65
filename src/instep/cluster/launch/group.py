"""This machine's workers: start them, relay their output, and end them together."""

import contextlib
import functools
import os
import selectors
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.cluster.launch.environment import LAUNCH, LOOPBACK, Role, reserved_address, worker_environment
from instep.cluster.launch.job_folder import JobFolder
from instep.cluster.launch.memory import HostMemory
from instep.cluster.launch.output import Console, Relay
from instep.cluster.launch.process import COMMAND, Process
from instep.cluster.launch.record import Record
from instep.cluster.launch.spare import Spare
from instep.cluster.launch.status import Status
from instep.cluster.nameless import nameless_file
from instep.cluster.resources import share_cores, share_gpus, thread_settings, usable_cores

STATUS = "instep-status"  # the label of the file in which `instep status` finds the record
_EXIT_SECONDS = 3.0  # between asking a worker to end and killing it


class Group:
    """A context manager that owns the launcher's signals. The leader calls the methods in ORDERS, also from afar."""

    ORDERS = ("note", "sees_folder", "reserve", "start", "report", "hand_over", "terminate", "stack", "end", "say")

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
        self.folder: JobFolder | None = None
        self.record: Record | None = None  # as the leader last told it
        self._places: dict[int, int] = {}  # by the index of each of this host's workers
        self._start: int | None = None
        self._processes: dict[int, Process] = {}
        self._errors: dict[int, Relay] = {}
        self._memory, self._status_file = HostMemory(), nameless_file(STATUS)
        self._spare: Spare | None = None
        self._imports: dict[str, str] | None = None
        self._pulse = threading.Event()  # set when the workers have ended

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
            self._memory.close()
            if self._spare is not None:
                self._spare.close()
            if self._status_file >= 0:
                os.close(self._status_file)

    def note(self, text: str) -> None:
        """Keep the job's record. A host that has yet to run the script loads the libraries, if that can be done."""
        self.record = Record.parse(text)
        if self._status_file >= 0:
            os.ftruncate(self._status_file, os.pwrite(self._status_file, text.encode(), 0))
        if self.record and self.record.has_plain_imports and self._start is None and self._spare is None:
            self._imports = {}
            self._keep_a_spare()

    def sees_folder(self) -> bool:
        """Whether this host's folder of the job is the leader's."""
        found = self.folder and self.folder.read()
        return not self.workers or bool(found and self.record and found.launch == self.record.launch)

    def reserve(self, places: Sequence[Sequence[int]]) -> list[str]:
        """An address for each of this host's workers. `places` has every worker's host, and its number there."""
        self._places = {index: own for index, (host, own) in enumerate(places) if host == self.host_index}
        return [self._ports.enter_context(reserved_address(self.ip)) for _ in self._places]

    def start(self, cluster: Sequence[str], terms: dict[str, Any], wishes: Mapping[str, bool], fence: float) -> None:
        """Start this host's workers. With a `fence`, they end if this process is silent for so many seconds."""
        own = {"INSTEP_RESTARTS": str(terms["start"]), LAUNCH: terms["launch"]}
        own |= {**(self._role.variables if self._role else {}), **thread_settings(len(self._places) or 1)}
        has_snapshots = terms["snapshot_every"] != 0 and self._role is None
        terms = terms | {"inherited": self._memory.begin() if has_snapshots else []}
        terms["folder"], self._start = str(self.folder.saves) if self.folder else "", terms["start"]
        spare = self._spare if self._spare and not self._spare.has_ended else None
        for (index, place), cores in zip(self._places.items(), share_cores(len(self._places)), strict=True):
            environment = worker_environment(cluster, index, self._key, self._gpus[place], len(cores), self._evaluators)
            its = terms | (self._memory.new_files() if has_snapshots else {}) | {"seed": f"{terms['seed']} {index}"}
            settings = {"program": self._program, "terms": its, "wishes": wishes, "fence": fence}
            name = self._role.name if self._role else f"worker {index}"
            process = Process(
                Status(index, name), environment | own, settings | {"cores": cores or usable_cores()}, spare
            )
            relay = functools.partial(Relay, self.console, label=name, may_draw=index == 0)
            self._processes[index], self._errors[index] = process, relay(self.console.stderr)
            self._listen(process.stdout, relay(self.console.stdout).feed)
            self._listen(process.stderr, self._errors[index].feed)
            self._listen(process.link, process.hear)
        self._pulse = threading.Event()
        if fence:
            arguments = list(self._processes.values()), self._pulse, fence / 4
            threading.Thread(target=_show_life, args=arguments, name="instep-pulse", daemon=True).start()

    def report(self) -> dict[str, Any]:
        """Each worker's `Status`, and what concerns the whole host."""
        for process in self._processes.values():
            process.poll()
        self.relay(0)  # A worker's last words come before the news of its end.
        for index in (index for index, relay in self._errors.items() if relay.has_lost_chief):
            self._processes[index].lose_chief()
        if any(process.has_news for process in self._processes.values()):
            failed = {index for index, process in self._processes.items() if process.has_own_failure}
            for index, relay in self._errors.items() if failed else ():
                relay.muted = index not in failed
        known = (process.imports for process in self._processes.values() if process.imports is not None)
        self._imports = next(known, None) if self._imports is None and self._role is None else self._imports
        self._keep_a_spare()
        return {
            "signals": self.signals,
            "start": self._start if self._processes else None,
            "workers": [vars(process.status()) for process in self._processes.values()],
            "is_loading": self._start is None and self._spare is not None and self._spare.is_loading(),
            "has_plain_imports": self._imports == {},
        }

    @property
    def has_news(self) -> bool:
        """Whether a worker has stopped training, or the launcher has been asked to."""
        return bool(self.signals) or any(process.has_news for process in self._processes.values())

    def hand_over(self, leaving: Sequence[int], saves: bool) -> None:
        """Ask the workers to stop at a step that the next ones can go on from. Those hosts will not be there."""
        for process in self._processes.values():
            process.ask(hands_over=True, saves=saves, leaves=self.host_index in leaving)

    def terminate(self) -> None:
        """Ask the workers to save and stop. Their children, such as data loaders, are still needed for that."""
        for process in self._processes.values():
            process.signal(signal.SIGTERM, with_children=False)

    def stack(self, index: int) -> str:
        """The worker's Python stack, if it is one of this host's."""
        for relay in self._errors.values():
            relay.muted = True
        return self._processes[index].stack() if index in self._processes else ""

    def end(self, number: int = signal.SIGTERM) -> None:
        """Leave no process and no port behind."""
        processes = self._processes.values()
        self._pulse.set()
        for process in processes:
            process.signal(number)
        if number != signal.SIGKILL:
            self._relay_while(lambda: any(process.poll() is None for process in processes), _EXIT_SECONDS)
        for process in processes:
            process.signal(signal.SIGKILL)
            process.poll(waits=True)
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

    def relay(self, seconds: float, beside: socket.socket | None = None) -> None:
        """Pass on what the workers have written, or wait that long for something, there or `beside` them."""
        with contextlib.ExitStack() as stack:
            if beside is not None:
                self._streams.register(beside, selectors.EVENT_READ)
                stack.callback(self._streams.unregister, beside)
            ready = [key for key, _ in self._streams.select(seconds) if key.data]
        for key in ready:
            data = b""
            with contextlib.suppress(ConnectionResetError):  # The worker had not read all that it was sent.
                data = os.read(key.fd, 1 << 20)
            key.data(data)
            if not data:
                self._streams.unregister(key.fileobj)

    def _keep_a_spare(self) -> None:
        """One that cannot load the libraries is not tried again, and each worker then loads them itself."""
        is_due = self._spare is None or self._spare.was_killed
        if is_due and self._imports is not None and self.workers and sys.platform == "linux":
            cores = share_cores(self.workers)[0]
            environment = worker_environment([], 0, self._key, self._gpus[0], len(cores))
            self._spare = Spare(
                COMMAND, environment | thread_settings(self.workers) | self._imports, cores, self._program
            )

    def _relay_while(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while condition() and time.monotonic() < deadline:
            self.relay(0.02)

    def _listen(self, stream: Any, take: Callable[[bytes], None]) -> None:
        self._streams.register(stream, selectors.EVENT_READ, take)


def _show_life(processes: Sequence[Process], is_over: threading.Event, seconds: float) -> None:
    while not is_over.wait(seconds):
        for process in processes:
            process.ask()
