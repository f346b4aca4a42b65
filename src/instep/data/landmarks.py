"""Let a stage that cannot compute where an element lies go back to a place that it has passed."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

SPACING = 32  # elements between the landmarks of a stage that could leave one anywhere
_MOST_MARKS, _MOST_STAGES = 24, 128


class Trail:
    """The landmarks of one pass. Each is a count of a stage's elements, and JSON from which the stage can go on."""

    def __init__(self, saved: Mapping[str, list[Any]] | None = None) -> None:
        self.heads: dict[str, tuple[int, Any]] = {}  # where the stages are that say so at each element
        self._lock = threading.Lock()
        self.set_state(saved or {})

    def __reduce__(self) -> tuple[Any, ...]:
        return Trail, (self.get_state(),)

    def set_state(self, state: Mapping[str, list[Any]]) -> None:
        """Have just those."""
        self._marks = {name: list(marks) for name, marks in state.items()}
        self.heads.clear()

    def get_state(self) -> dict[str, list[Any]]:
        """As JSON."""
        for name, (count, state) in self.heads.copy().items():
            self.mark(name, count, state)
        with self._lock:
            return {name: list(marks) for name, marks in self._marks.items()}

    def of(self, name: str) -> list[Any]:
        """Those of a stage, in order."""
        with self._lock:
            return list(self._marks.get(name, ()))

    def mark(self, name: str, count: int, state: Any) -> None:
        """Add one. They thin out with their age, since a resumed pass goes back about as far as it had read ahead."""
        with self._lock:
            marks = self._marks[name] = self._marks.pop(name, [])
            if marks and count < marks[-1][0]:
                return
            marks[len(marks) - bool(marks and marks[-1][0] == count) :] = [[count, state]]
            if len(marks) > _MOST_MARKS:
                gaps = [(c[0] - a[0]) / (count - b[0]) for a, b, c in zip(marks, marks[1:], marks[2:], strict=False)]
                del marks[1 + gaps.index(min(gaps))]
            if len(self._marks) > _MOST_STAGES:
                del self._marks[next(iter(self._marks))]
            if len(self.heads) > _MOST_STAGES:
                self.heads.clear()


class Landmarks:
    """Those of one stage."""

    def __init__(self, trail: Trail, name: str) -> None:
        self._trail, self._name = trail, name
        self.count = 0  # of the stage's elements so far

    @property
    def reached(self) -> int:
        """The stage is known to have so many elements."""
        return max((count for count, _ in self._trail.of(self._name)), default=0)

    def last(self, count: int, least: int = 0, state: Any = None) -> tuple[int, Any]:
        """The last that is no further on. Without any from `least` on, it is that with this `state`."""
        marks = (tuple(own) for own in reversed(self._trail.of(self._name)) if least <= own[0] <= count)
        return next(marks, (least, state))

    def around(self, count: int) -> tuple[int, Any]:
        """The first that is at least so far on. Without any, the state is None."""
        return next((tuple(own) for own in self._trail.of(self._name) if own[0] >= count), (0, None))

    def note(self, state: Any = None) -> None:
        """As `mark`, but quickly and only until the next."""
        self._trail.heads[self._name] = self.count, state

    def followed(self, items: Iterator[Any]) -> Iterator[Any]:
        """The items, each of which is counted and noted."""
        for item in self._counted(items):
            self.note()
            yield item

    def mark(self, state: Any = None) -> None:
        """From this state, the stage gives the elements from `count` on."""
        self._trail.mark(self._name, self.count, state)

    def resume(self, run: Callable[[Any], Iterator[Any]], skip: int) -> Iterator[Any]:
        """The stage's elements after the first `skip`. `run` gives them from a state on."""
        self.count, state = self.last(skip)
        return itertools.islice(self._counted(run(state)), skip - self.count, None)

    def _counted(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self.count += 1
            yield item
