"""The supervisor's end of one worker process."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from instep.cluster.launch.status import BUSY, CAUSED, KILLED, LONGEST_SLOW_WORK, Status
from instep.cluster.wire import Decoder

STACK_SIGNAL = signal.SIGVTALRM  # Schedulers and users have taken the usual ones.
_STACK_LINES = 40


class Process:
    """It leads a process group of its own, so that its children end with it."""

    def __init__(
        self, status: Status, program: Sequence[str], environment: dict[str, str], settings: dict[str, object]
    ) -> None:
        self.link, far_end = socket.socketpair()
        self._status, self._decoder = status, Decoder(math.inf)
        self._heard, self._failed = time.monotonic(), 0.0
        self._computed, self._looked, self._cpu = 0.0, 0.0, 0.0
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        descriptors = {"link": far_end.fileno(), "stacks": self._stacks.fileno()}
        with far_end:
            self.popen = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "instep.cluster.launch.worker",
                    json.dumps(settings | descriptors),
                    *program,
                ],
                env=environment,
                stdin=subprocess.DEVNULL if status.index else None,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=list(descriptors.values()),
                start_new_session=True,
            )

    def hear(self, data: bytes) -> None:
        """Take the next bytes from the link."""
        self._decoder.feed(data)
        while frame := self._decoder.take():
            self._status, self._heard = dataclasses.replace(self._status, **frame.value), time.monotonic()

    def status(self) -> Status:
        status, code = dataclasses.replace(self._status), self.popen.poll()
        status.exited, status.silent = code is not None, time.monotonic() - self._heard
        if not (status.exited or status.stepping) and 0.5 < status.silent < LONGEST_SLOW_WORK:
            # Native code, such as a library's import, can keep the heartbeat's thread from running.
            status.silent = min(status.silent, self._seconds_since_it_computed())
        if code and not status.code and not (status.done and code < 0):
            status.code, status.text = code, f"exited with code {code}."
            if code < 0:
                hint = " The usual cause is a lack of memory." if code == -signal.SIGKILL else ""
                status.code, status.text = 1, f"was killed by signal {-code} ({signal.strsignal(-code)}).{hint}"
                status.kind = status.kind if code == -signal.SIGABRT else KILLED  # JAX aborts when it loses a worker.
        if status.code:
            self._failed = self._failed or time.monotonic()
            status.failed_for = time.monotonic() - self._failed
        return status

    def _seconds_since_it_computed(self) -> float:
        now = time.monotonic()
        if now - self._looked > 0.25:
            with contextlib.suppress(OSError):  # Only Linux tells.
                fields = Path(f"/proc/{self.popen.pid}/stat").read_text().rpartition(")")[2].split()
                cpu = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
                if cpu - self._cpu > BUSY * (now - self._looked) and self._looked > self._heard:
                    self._computed = now
                self._cpu = cpu
            self._looked = now
        return now - self._computed

    @property
    def has_own_failure(self) -> bool:
        return bool((status := self.status()).code) and status.kind != CAUSED

    def signal(self, number: int) -> None:
        """Signal the worker and its children."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.popen.pid, number)

    def stack(self) -> str:
        """Where its main thread is, and any other that is running the script. A frozen worker is woken to answer."""
        self.popen.send_signal(STACK_SIGNAL)
        self.popen.send_signal(signal.SIGCONT)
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
        for stream in (self.link, self._stacks, self.popen.stdout, self.popen.stderr):
            assert stream is not None
            stream.close()
