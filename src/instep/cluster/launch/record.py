"""What outlives a start of the workers, and the launcher that leads. Every host has a copy."""

import dataclasses
import json
import secrets
import time
from typing import Any

from instep.cluster.progress import MOST_EVENTS

Place = tuple[int, int]  # a host, and a worker's number on it
START, JOIN, LOSS, SAVE = "start", "join", "loss", "save"  # the kinds of event


def _new() -> str:
    return secrets.token_hex(16)


@dataclasses.dataclass
class Record:
    """It travels as JSON. Times are those of the leader's calendar."""

    program: str = ""  # its name
    marks: dict[str, str] = dataclasses.field(default_factory=dict)  # what all hosts must have alike
    launch: str = dataclasses.field(default_factory=_new)
    seed: str = dataclasses.field(default_factory=_new)
    leader: int = 0
    code: int | None = None  # once the job is over
    updated: float = 0.0
    starts: int = 0
    restarts: int = 0
    seniority: list[int] = dataclasses.field(default_factory=list)  # the hosts, in the order of their workers
    dropped: list[list[int]] = dataclasses.field(default_factory=list)  # places
    uneven: list[int] = dataclasses.field(default_factory=list)  # numbers of workers that the program has refused
    drops_slow: bool = True
    compares: bool = True
    has_plain_imports: bool = False  # whether a host may load the libraries before it has run the script
    has_snapshots: bool = False
    short_since: float | None = None  # of workers
    workers: list[list[Any]] = dataclasses.field(default_factory=list)  # each one's host, step and doing
    step: int = 0  # the furthest
    speed: float = 0.0  # steps a second
    began: float = 0.0  # the first step
    advanced: float = 0.0  # the furthest step
    is_behind: bool = False  # whether the workers have started anew since
    lost: float = 0.0  # seconds
    events: list[list[Any]] = dataclasses.field(default_factory=list)  # the time, step, kind, workers and text of each

    @classmethod
    def parse(cls, text: str | bytes) -> "Record | None":
        """None if it is cut short, or from another version."""
        try:
            return cls(**json.loads(text))
        except (ValueError, TypeError):
            return None

    def as_text(self) -> str:
        return json.dumps(vars(self))

    def note(self, kind: str, text: str, step: int | None = None) -> None:
        """Add to the timeline. When that is full, the oldest save goes first."""
        step = self.step if step is None else step
        self.events.append([time.time(), step, kind, len(self.workers), text.partition("\n")[0][:200]])
        if len(self.events) > MOST_EVENTS:
            del self.events[next((n for n, own in enumerate(self.events[:-20]) if own[2] == SAVE), 0)]

    def reach(self, step: int) -> None:
        """The workers are at that step."""
        if step > self.step:
            now = time.time()
            self.lost += (now - self.advanced) * (self.is_behind and self.began > 0)
            self.step, self.advanced, self.began, self.is_behind = step, now, self.began or now, False

    @property
    def useful_share(self) -> float | None:
        """Of the time since the first step. The rest lies between the last step before a stop and the first new one."""
        lost = self.lost + (self.updated - self.advanced) * self.is_behind
        return max(1 - lost / (self.updated - self.began), 0) if 0 < self.began < self.updated else None
