"""What this process is doing, for the supervisor's watchdog to read."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

MOST_EVENTS = 200  # in a timeline


@dataclasses.dataclass
class Progress:
    ticks: int = 0
    step: int = 0  # the training steps that have begun
    resumed_at: int = 0  # those of them that were restored, and not run
    is_stepping: bool = False  # between two steps, where only the next one counts as progress
    is_waiting: bool = False  # for another worker
    waited: float = 0.0  # the seconds of that
    reading: float = 0.0  # the seconds that steps have waited for their batches
    slow_work: int = 0  # compilations, saves and loads under way
    saves_when_stopped: int = 0  # things that answer SIGTERM with a checkpoint
    saves: list[tuple[float, int]] = dataclasses.field(default_factory=list)  # the time and the step of the latest
    spans_workers: bool = False
    # Only where a failure would start the program again: what to do once it cannot.
    after_success: list[Callable[[], None]] | None = None


now = Progress()


def report_progress() -> None:
    """Tell the watchdog of `instep launch` that a long stretch of your own work is getting on."""
    now.ticks += 1


def count_steps(training_steps: int = 0) -> None:
    """A step of training, evaluation or prediction is about to run."""
    now.ticks += 1
    now.step += training_steps
    now.is_stepping = True


def resume_at(step: int) -> None:
    """The program has restored the state that it had after so many steps."""
    skipped = max(step - now.step, 0)
    now.step, now.resumed_at = now.step + skipped, now.resumed_at + skipped


def note_save(step: int) -> None:
    """A checkpoint is complete."""
    now.saves = [*now.saves[1 - MOST_EVENTS :], (time.time(), step)]


def pause_steps() -> None:
    """A run of steps is over, and other work may follow."""
    now.ticks += 1
    now.is_stepping = False


def change_slow_work(by: int) -> None:
    """Begin (1) or end (-1) work that gives no sign of life."""
    now.ticks += 1
    now.slow_work += by


@contextlib.contextmanager
def slow_work() -> Iterator[None]:
    """A block of such work."""
    change_slow_work(1)
    try:
        yield
    finally:
        change_slow_work(-1)


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """A block in which another worker is the one that is late."""
    now.is_waiting, began = True, time.perf_counter()
    try:
        yield
    finally:
        now.is_waiting, now.waited = False, now.waited + time.perf_counter() - began
