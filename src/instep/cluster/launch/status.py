"""What the supervisor knows about a worker, and what it concludes from all of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

KILLED, OWN, CAUSED = range(3)  # kinds of failure, the likeliest cause of the others first
NO_ROOM, UNEVEN, CORRUPT, ROUNDING = "no room", "uneven", "corrupt", "rounding"  # causes with a remedy of their own
BUSY = 0.02  # of a core. A process that only waits uses less.
LONGEST_SLOW_WORK = 1800.0  # seconds


@dataclass
class Status:
    """It travels between hosts as JSON."""

    index: int
    name: str = ""
    exited: bool = False
    done: bool = False  # The script has ended well.
    all_done: bool = False  # So has every other worker's.
    code: int = 0  # not 0 once it has failed
    kind: int = OWN
    text: str = ""  # what follows the worker's name in the report
    cause: str = ""
    culprit: int | None = None  # where the workers have found one together
    failed_for: float = 0.0  # seconds
    silent: float = 0.0  # seconds since its last heartbeat, or since it was last seen to compute
    inert: float = 0.0  # seconds since either
    idle: float = 0.0  # seconds without progress
    step: int = 0
    trained: int = 0  # the steps that this process has begun
    stepping: bool = False  # between two steps
    waiting: bool = False  # for another worker
    saves: bool = False  # on SIGTERM
    saved: Sequence[Sequence[float]] = ()  # the time and the step of its latest checkpoints
    has_snapshot: bool = False
    handed_over: bool = False
    leaves: bool = False  # It has had a SIGTERM of its own.
    slow: Sequence[Any] = ()  # a worker that holds the others up, and what follows its name


def first_failure(statuses: Sequence[Status]) -> Status | None:
    """The failure that caused any others."""
    return min((s for s in statuses if s.code), key=lambda s: (s.kind, -s.failed_for), default=None)


def find_stall(statuses: Sequence[Status], timeout: float, inert: float) -> tuple[Status, str] | None:
    """The worker that holds the job up, and what to say of it. One that does nothing at all has `inert` seconds."""
    running = [status for status in statuses if not (status.exited or status.done)]
    if not timeout or not running:
        return None
    frozen = max(running, key=lambda status: (status.inert > inert, status.silent))
    if frozen.silent > timeout or frozen.inert > inert:
        return frozen, f"is frozen at step {frozen.step}: it has not answered for {frozen.silent:.0f} s."
    # One worker's slow work keeps all the others waiting.
    if min(status.idle + status.silent * status.exited for status in statuses) <= timeout:
        return None
    late, *others = sorted(running, key=lambda status: (status.waiting, status.step))
    text = f"has stalled at step {late.step}: no progress for {late.idle:.0f} s."
    if others and (others[0].waiting, others[0].step) == (late.waiting, late.step):
        text += f" So has worker {others[0].index}."
    elif others:
        text += f" The others wait for it at step {max(status.step for status in others)}."
    return late, f"{text} If that is no fault, raise --stall-timeout."
