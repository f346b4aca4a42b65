"""Decide what follows the end of one start of the workers."""

import math
import signal
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from instep.cluster.launch import roster
from instep.cluster.launch.record import LOSS, SAVE, Place, Record
from instep.cluster.launch.status import CORRUPT, NO_ROOM, ROUNDING, UNEVEN
from instep.cluster.launch.supervision import Supervision

BAD_INPUT = 2
HANDED_OVER, LOST = "handed over", "lost"  # causes beside a worker's own
_MOST_FRUITLESS = 6  # starts in a row that get no further
_ROOM_SECONDS = 1.0  # between attempts on a full disk


@dataclass(frozen=True)
class Ending:
    """How one start of the workers ended."""

    code: int = 0
    text: str = ""
    culprit: int | None = None  # the worker that failed, unless they all did
    is_final: bool = False
    signal: int = signal.SIGTERM  # for the workers that are left
    cause: str = ""
    is_own: bool = False  # whether the program raised or exited
    step: int = 0


@dataclass(frozen=True)
class Verdict:
    code: int | None = None  # with which the job ends
    refused: Collection[int] = ()  # hosts
    pause: float = 0.0


class Recovery:
    def __init__(self, record: Record, rules: Supervision, say: Callable[[str], object]) -> None:
        self._record, self._rules, self._say = record, rules, say
        self._reached, self._fruitless = record.step, 0
        self._last = Ending()
        self._last_culprit: Place | None = None
        self._full_since = math.inf

    def after(self, ending: Ending, places: Sequence[Place], hosts: Mapping[int, int], new: Collection[int]) -> Verdict:
        """Report it, and update the record. `hosts` are still there, and the `new` ones have yet to take a step."""
        record, rules = self._record, self._rules
        if ending.cause == HANDED_OVER:
            return Verdict()
        has_advanced, self._reached = ending.step > self._reached, ending.step or self._reached
        last, self._last = Ending() if has_advanced else self._last, ending
        self._fruitless = 0 if has_advanced else self._fruitless + (ending.cause != NO_ROOM)
        is_repeat = rules.is_elastic and _gist(ending) == _gist(last)
        if ending.text and not is_repeat:
            self._say(ending.text)
        if ending.is_final or not ending.code:
            return Verdict(ending.code)
        record.note(LOSS, ending.text)
        if rules.is_elastic and ending.cause == NO_ROOM:
            return self._wait_for_room(ending)
        if rules.is_elastic and ending.cause == UNEVEN and len(places) > rules.least:
            record.uneven.append(len(places))
            return Verdict()
        if new and ending.is_own:
            named = [] if ending.culprit is None else [places[ending.culprit][0]]
            return Verdict(refused=set(named) & set(new) or set(new))
        if ending.code == BAD_INPUT:
            return Verdict(BAD_INPUT)
        culprit = None if ending.culprit is None else places[ending.culprit]
        is_again, self._last_culprit = culprit == self._last_culprit and not has_advanced, culprit
        others = len(roster.choose(record, rules, hosts, [culprit])) if culprit and rules.is_elastic else 0
        may_be_its_own = is_again and others >= rules.least
        if is_repeat and ending.is_own and not may_be_its_own and (ending.step or rules.restarts == math.inf):
            self._say(f"it failed in the same way again at step {ending.step}, so the fault is the program's.")
            return Verdict(ending.code)
        if rules.is_elastic and self._fruitless >= _MOST_FRUITLESS:
            self._say(f"giving up, since {self._fruitless} starts in a row got no further than step {self._reached}.")
            return Verdict(ending.code)
        if ending.cause == ROUNDING and last.cause == ROUNDING:
            record.compares = False
            self._say("it is so at each step, as on unlike processors. The copies are no longer compared.")
            return Verdict()
        is_news = ending.cause in (CORRUPT, ROUNDING) and last.cause not in (CORRUPT, ROUNDING)
        if is_news or (ending.cause == LOST and rules.is_elastic):
            return Verdict()
        return self._restart_or_drop(ending, culprit, is_again, others)

    def _restart_or_drop(self, ending: Ending, culprit: Place | None, is_again: bool, others: int) -> Verdict:
        record, rules = self._record, self._rules
        is_spent = record.restarts >= rules.restarts
        if culprit and (is_spent or is_again) and others >= rules.least:
            record.dropped.append(list(culprit))
            self._say(f"dropping worker {ending.culprit}, and going on with {others}.")
        elif is_spent:
            if record.restarts:
                self._say(f"giving up after {record.restarts} restart(s).")
            return Verdict(ending.code)
        else:
            record.restarts += 1
            self._say(f"restart {record.restarts}{f' of {rules.restarts}' * (rules.restarts < math.inf)}.")
        return Verdict()

    def _wait_for_room(self, ending: Ending) -> Verdict:
        """Each attempt may get a little further before it next saves, so only a checkpoint shows that there is room."""
        saved = max((own[0] for own in self._record.events if own[2] == SAVE), default=0.0)
        if saved > self._full_since or self._full_since == math.inf:
            self._full_since = time.time()
            self._say(f"trying again for {self._rules.join_timeout:g} s, with the state kept in memory.")
        if time.time() - self._full_since > self._rules.join_timeout:
            self._say("the disk is still full, so the job ends.")
            return Verdict(ending.code)
        return Verdict(pause=_ROOM_SECONDS)


def _gist(ending: Ending) -> object:
    """Another worker may be the first to report the same error, and its text may hold an address."""
    if not ending.is_own:
        return ending.text
    return ending.step, ending.code, ending.text.splitlines()[-1].partition(": ")[0] if "\n" in ending.text else ""
