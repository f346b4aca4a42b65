"""The supervisor's end of one worker process."""

import contextlib
import copy
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from typing import IO, Any

from instep.base.processes import status_of
from instep.cluster.launch.spare import Spare
from instep.cluster.launch.status import BUSY, CAUSED, KILLED, LONGEST_SLOW_WORK, OWN, Status
from instep.cluster.nameless import nameless_file
from instep.cluster.wire import Decoder, Wire

COMMAND = [sys.executable, "-P", "-m", "instep.cluster.launch.worker"]
STACK_SIGNAL = signal.SIGVTALRM  # Schedulers and users have taken the usual ones.
_STACK_LINES = 40


class Process:
    """It leads a process group of its own, so that its children end with it."""

    def __init__(
        self, status: Status, environment: dict[str, str], settings: dict[str, Any], spare: Spare | None
    ) -> None:
        self.link, far_end = socket.socketpair()
        self.imports: dict[str, str] | None = None  # the variables that the script had set when it loaded JAX
        self._status, self._wire, self._decoder = status, Wire(self.link), Decoder(math.inf)
        self._heard, self._failed = time.monotonic(), 0.0
        self._computed, self._looked, self._cpu = 0.0, 0.0, 0.0
        self._code: int | None = None
        self._popen: subprocess.Popen[bytes] | None = None
        self._stacks = _scratch_file("instep-stacks")
        (self.stdout, out), (self.stderr, errors) = os.pipe(), os.pipe()
        with far_end, _scratch_file("instep-settings") as file, open(os.devnull, "rb") as nothing:
            file.write(json.dumps(settings | {"environment": environment if spare else None}).encode())
            file.seek(0)
            streams = [nothing.fileno() if status.index else 0, out, errors]
            descriptors = [file.fileno(), far_end.fileno(), self._stacks.fileno()]
            if (pid := spare.fork([*streams, *descriptors]) if spare else None) is None:
                self._popen = subprocess.Popen(
                    [*COMMAND, *map(str, descriptors), *settings["program"]],
                    env=environment,
                    stdin=nothing if status.index else None,
                    stdout=out,
                    stderr=errors,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
            self.pid = self._popen.pid if self._popen else int(pid or 0)
        os.close(out)
        os.close(errors)

    def poll(self, waits: bool = False) -> int | None:
        """Its exit code, or a signal's number below zero, once it has ended."""
        if self._popen is not None:
            return self._popen.wait() if waits else self._popen.poll()
        if self._code is None and (found := os.waitpid(self.pid, 0 if waits else os.WNOHANG))[0]:
            self._code = os.waitstatus_to_exitcode(found[1])
        return self._code

    def hear(self, data: bytes) -> None:
        """Take the next bytes from the link."""
        self._decoder.feed(data)
        while frame := self._decoder.take():
            self.imports = frame.value.pop("imports", self.imports)
            vars(self._status).update(frame.value)
            self._heard = time.monotonic()

    def lose_chief(self) -> None:
        """JAX is about to end it, for want of its coordinator."""
        if not (self._status.code or self._status.done or self._status.handed_over):
            vars(self._status).update(code=1, kind=CAUSED, text="lost JAX's coordinator, which the chief runs.")

    def ask(self, **wishes: bool) -> None:
        """Set fields of the worker's `Wishes`. Without any, it only hears that the launcher is alive."""
        with contextlib.suppress(OSError):
            self._wire.send(wishes, seconds=0)

    @property
    def has_news(self) -> bool:
        """Whether it has stopped training, for any reason."""
        return bool(self._status.code or self._status.handed_over) or self.poll() is not None

    def status(self) -> Status:
        status, code = copy.copy(self._status), self.poll()
        status.exited, status.silent = code is not None, time.monotonic() - self._heard
        if not status.exited and status.silent > 0.5:
            # Native code, such as a library's import, can keep the heartbeat's thread from running.
            status.inert = min(status.silent, self._seconds_since_it_computed())
            status.silent = status.silent if status.stepping or status.silent > LONGEST_SLOW_WORK else status.inert
        if code and not status.code and not (status.done and code < 0):
            status.code, status.text = code, f"exited with code {code}."
            if code < 0:
                hint = " The usual cause is a lack of memory." if code == -signal.SIGKILL else ""
                status.code, status.text = 1, f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
                status.kind = OWN if code == -signal.SIGABRT else KILLED  # A library may abort when it loses a worker.
        if status.code:
            self._failed = self._failed or time.monotonic()
            status.failed_for = time.monotonic() - self._failed
        return status

    def _seconds_since_it_computed(self) -> float:
        now = time.monotonic()
        if now - self._looked > 0.25:
            if status := status_of(self.pid):
                cpu = status.cpu / os.sysconf("SC_CLK_TCK")
                if cpu - self._cpu > BUSY * (now - self._looked) and self._looked > self._heard:
                    self._computed = now
                self._cpu = cpu
            self._looked = now
        return now - self._computed

    @property
    def has_own_failure(self) -> bool:
        return bool((status := self.status()).code) and status.kind != CAUSED

    def signal(self, number: int, with_children: bool = True) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if with_children:
                os.killpg(self.pid, number)
            elif self.poll() is None:
                os.kill(self.pid, number)

    def stack(self) -> str:
        """Where its main thread is, and any other that is running the script. A frozen worker is woken to answer."""
        self.signal(STACK_SIGNAL, with_children=False)
        self.signal(signal.SIGCONT, with_children=False)
        time.sleep(0.3)
        self._stacks.seek(0)
        # Python lists the oldest thread last.
        threads = [block.splitlines()[1:] for block in self._stacks.read().decode(errors="replace").split("\n\n")]
        main = [
            line for line in threads.pop() if f"launch{os.sep}worker.py" not in line and "<frozen runpy" not in line
        ]
        script = main[-1].partition(",")[0] if main else "no file"
        shown = [main, *(lines for lines in threads if any(line.startswith(script) for line in lines))]
        return "\n  and in another thread:\n".join("\n".join(lines[:_STACK_LINES]) for lines in shown)

    def close(self) -> None:
        self.link.close()
        self._stacks.close()
        os.close(self.stdout)
        os.close(self.stderr)


def _scratch_file(label: str) -> IO[bytes]:
    """In memory if it can be, so that it holds no secret on a disk, and needs no room there."""
    return tempfile.TemporaryFile() if (own := nameless_file(label)) < 0 else open(own, "w+b")
