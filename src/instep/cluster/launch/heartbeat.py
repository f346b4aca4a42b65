"""A worker's end of the link to its supervisor."""

import contextlib
import os
import signal
import socket
import threading
import time
from typing import Any

from instep.cluster import progress
from instep.cluster.launch.status import BUSY, LONGEST_SLOW_WORK
from instep.cluster.wire import Wire

_BEAT_SECONDS = 0.2


class Heartbeat:
    """Reports how long the worker has been without progress, and ends it when the supervisor has gone."""

    def __init__(self, link: socket.socket, stall_timeout: float) -> None:
        self._wire, self._lock = Wire(link), threading.Lock()
        self._longest = max(LONGEST_SLOW_WORK, 10 * stall_timeout)
        threading.Thread(target=self._beat, name="instep-heartbeat", daemon=True).start()

    def tell(self, **fields: Any) -> None:
        """Set fields of the worker's `Status`."""
        with self._lock, contextlib.suppress(OSError):
            self._wire.send(fields)

    def _beat(self) -> None:
        now, ticks, used = progress.now, -1, time.process_time()
        ticked = excused = before = time.monotonic()
        with contextlib.suppress(OSError):
            while self._wire.receive(_BEAT_SECONDS) is None:
                moment, cpu = time.monotonic(), time.process_time()
                if now.ticks != ticks:
                    ticks, ticked = now.ticks, moment
                computes = not (now.is_stepping or now.is_waiting) and cpu - used > BUSY * (moment - before)
                if (now.slow_work or computes) and moment - ticked < self._longest:
                    excused = moment
                before, used = moment, cpu
                place = {"step": now.step, "stepping": now.is_stepping and not now.slow_work, "waiting": now.is_waiting}
                self.tell(idle=moment - max(ticked, excused), saves=bool(now.saves_when_stopped), **place)
        os.killpg(0, signal.SIGKILL)
