"""Follow a job's speed, and drop a worker that holds it back for as long as that helps."""

import collections
import time
from collections.abc import Callable, Mapping, Sequence

from instep.cluster.launch import roster
from instep.cluster.launch.record import LOSS, Place, Record
from instep.cluster.launch.status import Status
from instep.cluster.launch.supervision import Supervision

_WINDOW_SECONDS = 10.0
_LEAST_GAIN = 1.1


class Pace:
    def __init__(self, record: Record, rules: Supervision, say: Callable[[str], object]) -> None:
        self._record, self._rules, self._say = record, rules, say
        self._steps: collections.deque[tuple[float, int]] = collections.deque()  # when each was first seen
        self._named: set[Place] = set()
        self._trial: tuple[Place, float] | None = None  # the latest worker that was dropped, and the speed with it

    def begin(self) -> None:
        """Other workers are starting."""
        self._steps.clear()
        self._record.speed = 0.0

    def follow(self, statuses: Sequence[Status], places: Sequence[Place], hosts: Mapping[int, int]) -> None:
        """Bring the record up to date."""
        record, steps, now = self._record, self._steps, time.monotonic()
        first = min(statuses, key=lambda status: status.step)
        record.reach(first.step)
        if first.trained > 3 and (not steps or first.step > steps[-1][1]):  # The first ones are compiled.
            steps.append((now, first.step))
        while len(steps) > 2 and now - steps[1][0] > _WINDOW_SECONDS:
            steps.popleft()
        if len(steps) > 1:
            record.speed = (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0])
        if self._trial and self._trial[0] not in places and len(steps) > 1 and now - steps[0][0] > _WINDOW_SECONDS:
            self._judge(*self._trial)
        if (slow := statuses[0].slow) and places[slow[0]] not in self._named:
            self._name(slow[0], slow[1], places[slow[0]], hosts)

    def _name(self, index: int, text: str, place: Place, hosts: Mapping[int, int]) -> None:
        record, rules = self._record, self._rules
        self._named.add(place)
        others = len(roster.choose(record, rules, hosts, [place]))
        if rules.is_elastic and record.drops_slow and others >= rules.least:
            record.dropped.append(list(place))
            record.note(LOSS, f"worker {index} {text}")
            self._trial, text = (place, record.speed), f"{text} Dropping it, and going on with {others}."
        self._say(f"worker {index} {text}")

    def _judge(self, place: Place, speed: float) -> None:
        record, self._trial = self._record, None
        if record.speed < _LEAST_GAIN * speed and list(place) in record.dropped:
            record.dropped.remove(list(place))
            record.drops_slow = False
            self._say("the job is no faster without the slow worker, so that one comes back, and no other is dropped.")
