"""The coordinates of a job's losses, joins and saves, and of its number of workers, over time."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.cluster import progress, supervised
from instep.cluster.launch.record import SAVE, START
from instep.tools.zoo.bar import clock

WIDTH, HEIGHT = 900, 150
LEFT, TOP, RIGHT, BOTTOM = 52, 34, 884, 124
_TICKS = 5


class Event(NamedTuple):
    x: float
    kind: str
    moment: str
    step: int
    text: str


class Timeline(NamedTuple):
    workers: list[tuple[float, float]]  # the corners of its line
    events: list[Event]
    across: list[tuple[float, str]]
    up: list[tuple[float, str]]


def of_this_job(workers: int, seconds: float) -> Timeline:
    """Up to now. Without a launcher, it began so many `seconds` ago."""
    now, saves = (
        time.time(),
        [[when, step, SAVE, workers, f"step {step} is saved."] for when, step in progress.now.saves],
    )
    first = min([now - seconds, *(when for when, _ in progress.now.saves)])
    return timeline(
        [*(supervised.terms.events or [[first, 0, START, workers, f"{workers} worker(s) start."]]), *saves], now
    )


def timeline(events: Sequence[Sequence[Any]], end: float) -> Timeline:
    """From the events of a job's record."""
    began, most = events[0][0], max(own[3] for own in events) or 1
    span = max(end - began, 1e-3)

    def across(moment: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * min(max(moment - began, 0) / span, 1), 1)

    def up(count: int) -> float:
        return round(BOTTOM + (TOP - BOTTOM) * count / most, 1)

    changes = [(own[0], own[3]) for own in events if own[2] != SAVE]
    ends = [*(moment for moment, _ in changes[1:]), end]
    return Timeline(
        [(across(at), up(count)) for (first, count), last in zip(changes, ends, strict=False) for at in (first, last)],
        [Event(across(at), kind, clock(max(at - began, 0)), step, text) for at, step, kind, _, text in events],
        [(across(began + span * n / _TICKS), clock(span * n / _TICKS)) for n in range(_TICKS + 1)],
        [(up(count), str(count)) for count in sorted({0, most, *(count for _, count in changes if most <= 8)})],
    )
