"""A worker's end of the link to its supervisor."""

import contextlib
import math
import os
import signal
import socket
import sys
import threading
import time
from typing import Any

from instep.cluster import progress, supervised
from instep.cluster.launch.imports import ImportWatch
from instep.cluster.launch.status import BUSY, LONGEST_SLOW_WORK
from instep.cluster.wire import Wire

_BEAT_SECONDS = 0.2


class Heartbeat:
    """Reports how long the worker has been without progress, and ends it when the supervisor has gone.

    With a `fence`, so many seconds of the supervisor's silence count as that, since another may then take its place.
    """

    def __init__(self, link: socket.socket, fence: float | None, imports: ImportWatch | None) -> None:
        self._wire, self._lock = Wire(link), threading.Lock()
        self._longest = max(LONGEST_SLOW_WORK, 10 * supervised.terms.stall_timeout)
        self._fence, self._imports = fence or math.inf, imports
        threading.Thread(target=self._beat, name="instep-heartbeat", daemon=True).start()

    def tell(self, **fields: Any) -> None:
        """Set fields of the worker's `Status`."""
        now = progress.now
        with self._lock, contextlib.suppress(OSError):
            self._wire.send({"step": now.step, "trained": now.step - now.resumed_at, "saved": now.saves[-3:], **fields})

    def _beat(self) -> None:
        now, ticks, used = progress.now, -1, time.process_time()
        ticked = excused = before = heard = time.monotonic()
        with contextlib.suppress(OSError):
            while True:
                if (wishes := self._wire.receive(_BEAT_SECONDS)) is not None:
                    vars(supervised.wishes).update(wishes)
                    heard = time.monotonic()
                elif time.monotonic() - heard > self._fence:
                    break
                moment, cpu = time.monotonic(), time.process_time()
                if now.ticks != ticks:
                    ticks, ticked = now.ticks, moment
                computes = not (now.is_stepping or now.is_waiting) and cpu - used > BUSY * max(moment - before, 0.1)
                if (now.slow_work or computes) and moment - ticked < self._longest:
                    excused = moment
                before, used = moment, cpu
                place = {"stepping": now.is_stepping and not now.slow_work, "waiting": now.is_waiting}
                self.tell(idle=moment - max(ticked, excused), saves=bool(now.saves_when_stopped), **place)
                if self._imports is not None and now.step and "keras" in sys.modules:
                    self.tell(imports=self._imports.variables)
                    self._imports = None
        os.killpg(0, signal.SIGKILL)
