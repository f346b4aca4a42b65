"""Answer SIGTERM with a checkpoint, at a step that all workers agree on."""

import os
import signal
import threading
import time
from typing import Any

from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup

STOP_SECONDS = 120.0  # for the job to reach a point at which it can save
_MEETING_SECONDS = 0.25
_MOST_STEPS_APART = 100


class _Signal:
    """The process's one handler."""

    def __init__(self) -> None:
        self.earlier: Any = None
        self.has_come = False
        self.timer: threading.Timer | None = None
        self.process = 0

    def __call__(self, number: int, _: Any) -> None:
        if os.getpid() != self.process:  # A forked data loader saves nothing.
            self.pass_on()
        elif not self.has_come:  # The scheduler and the launcher may both send it.
            self.has_come = True
            self.timer = threading.Timer(STOP_SECONDS, os._exit, [128 + number])
            self.timer.daemon = True
            self.timer.start()

    def disarm(self) -> None:
        if self.timer is not None:
            self.timer.cancel()

    def pass_on(self) -> None:
        signal.signal(signal.SIGTERM, self.earlier or signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


_signal = _Signal()


def has_own_handler() -> bool:
    """Whether the script answers SIGTERM itself."""
    return signal.getsignal(signal.SIGTERM) not in (signal.SIG_DFL, _signal)


class StopWatch:
    """Catches SIGTERM until it is closed, and tells the workers of it at the same step.

    A meeting at every step would cost time, so at each one the chief names the step of the next.
    """

    def __init__(self, workers: ProcessGroup, catches: bool = True) -> None:
        self.workers = workers
        self._apart, self._left, self._met = 1, 1, time.monotonic()
        # No other thread may handle a signal.
        self._is_open = catches and threading.current_thread() is threading.main_thread()
        if self._is_open:
            if not progress.now.saves_when_stopped:
                _signal.earlier, _signal.process = signal.signal(signal.SIGTERM, _signal), os.getpid()
            progress.now.saves_when_stopped += 1

    def is_time_to_meet(self) -> bool:
        """Count a step."""
        self._left -= 1
        return self._left <= 0

    @property
    def has_signal(self) -> bool:
        """Whether this worker has been asked to stop."""
        return _signal.has_come

    def meet(self, place: str, note: Any) -> tuple[list[bool], list[Any]]:
        """For each worker, whether it `has_signal`, and its JSON `note`."""
        now = time.monotonic()
        pace = (now - self._met) / max(self._apart - self._left, 1)
        apart = max(1, min(int(_MEETING_SECONDS / max(pace, 1e-6)), 2 * self._apart, _MOST_STEPS_APART))
        signals, aparts, notes = zip(*self.workers.gather(place, [_signal.has_come, apart, note]), strict=True)
        self._apart = self._left = aparts[0]
        self._met = now
        if any(signals):
            _signal.disarm()
        return list(signals), list(notes)

    def close(self, has_answered: bool = False) -> None:
        """Give the signal back. One that has come, and has had no answer, now has its usual effect."""
        if not self._is_open or threading.current_thread() is not threading.main_thread():
            return
        self._is_open = False
        progress.now.saves_when_stopped -= 1
        is_pending = _signal.has_come and not has_answered
        if has_answered or not progress.now.saves_when_stopped:
            _signal.disarm()
            _signal.has_come = False
        if not progress.now.saves_when_stopped:
            signal.signal(signal.SIGTERM, _signal.earlier or signal.SIG_DFL)
            if is_pending:
                _signal.pass_on()
