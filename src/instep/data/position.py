"""Where a pass over some data is, and the way back there. A position counts whole elements, whoever reads them."""

import abc
import functools
import itertools
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.closures.reach import Items
from instep.cluster import progress
from instep.data import randomness
from instep.data.columns import fingerprints
from instep.data.generators import Surroundings
from instep.data.witness import OtherData, Witness, compare

_END = object()
_COMPARED_IN_A_REPLAY = 32  # items


class Resumable(abc.ABC):
    """It has a position in some data. A checkpoint sets that before any variable, since the data may be refused."""

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """The position, as JSON."""

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Go to a position."""


class Source(abc.ABC):
    """Data that can be passed over. What it gives for JSON must not change afterwards."""

    description = ""  # the sizes, for a message. Data with another description is other data.
    # Whether, after a jump, it draws from the generators just what it would have drawn after reading so far.
    draws_in_step = False
    has_threads = False  # that run the user's code ahead of the reader
    has_buffer = False  # whose items were made before the latest draws
    replays = False  # whether a jump reads all the items before it
    runs_code = True  # of the user's, so that only its items tell what the data is
    makers: Sequence[Any] = ()  # the user's functions and objects
    peeked = 0  # the items of a pass that were made before it began
    waited = 0.0  # the seconds that its readers have spent on it

    settings: Items | None = None  # what its code read before the program began to train

    _is_told = False  # whether the program changes those before a pass, so that a resumed run cannot repeat the first
    _latest: Callable[[], "Cursor | None"] = staticmethod(lambda: None)
    _resumed: "Cursor | None" = None
    _is_unchecked = False  # against the witness of a checkpoint

    @abc.abstractmethod
    def begin(self) -> Any:
        """Count a new pass, and return the JSON ticket that sets it apart from the others."""

    @abc.abstractmethod
    def items(self, ticket: Any, skip: int) -> Iterator[Any]:
        """That pass, without its first `skip` items."""

    @abc.abstractmethod
    def get_state(self) -> Any:
        """What the passes so far have left behind, as JSON."""

    @abc.abstractmethod
    def set_state(self, state: Any, ticket: Any, marks: Any) -> None:
        """Go there. `ticket` is that of the pass that is going to be resumed, or None.

        It raises unless the data fits the `marks`. Without any, it takes the data as it is.
        """

    def sample(self) -> str:
        """A checksum of a few rows, where that can be had without a pass."""
        return ""

    def checksum(self) -> str:
        """One of all that can be had without a pass."""
        return ""

    def marks(self, ticket: Any) -> Any:
        """What tells this data from other data of the same description, as JSON, while that pass is under way."""
        return {"checksum": self.checksum(), "witness": None if self._is_told else self.witness.get_state(ticket)}

    def fits(self, description: str) -> bool:
        """Whether a position in data of that description means anything here."""
        return description == self.description

    def can_take(self, state: Any) -> bool:
        """Whether `get_state` of this kind of data could have given it."""
        return type(state) is type(self.get_state())

    def explain(self, description: str) -> str:
        """How data of another description differs."""
        return f"The checkpoint was saved on {description}, and this run has {self.description}"

    def recognise(self, item: Any) -> list[str]:
        """A fingerprint of each array of an item."""
        return fingerprints(item)

    @functools.cached_property
    def surroundings(self) -> Surroundings:
        """What its makers can reach."""
        return Surroundings(self.makers)

    @property
    def generators(self) -> dict[str, Any]:
        """The random generator objects of its makers, which may replace them."""
        return self.surroundings.generators()

    @functools.cached_property
    def witness(self) -> Witness:
        """It knows the items of the first pass."""
        count = _COMPARED_IN_A_REPLAY if self.replays and not self.has_threads else 1
        return Witness(self.recognise, count * self.runs_code, self.peeked)

    @property
    def checks_in_replay(self) -> bool:
        """Whether the resumed pass is the witness's, and has yet to be compared with it."""
        return self._is_unchecked

    def read(self, ticket: Any, skip: int, is_new: bool) -> Iterator[Any]:
        """`items`, which the witness sees."""
        is_checked = not is_new and self._is_unchecked and ticket is self.witness.ticket
        self._is_unchecked = False
        if self.settings is not None and self.witness.is_open:
            self._is_told |= self.settings != self.surroundings.settings()
        # To begin a pass may draw, so that waits for its first item.
        items = itertools.chain.from_iterable(self.items(ticket, first) for first in [0 if is_checked else skip])
        if is_checked:
            return itertools.islice(self.witness.checked(items), skip, None)
        return self.witness.watch(ticket, items, self.generators) if is_new else items

    def open(self) -> "Cursor":
        """The pass that `go_to` has prepared, or else the next."""
        cursor, self._resumed = self._resumed or Cursor(self), None
        self._latest = weakref.ref(cursor)
        return cursor

    def position(self) -> dict[str, Any]:
        """The state of the latest pass, unless its reader has dropped it."""
        cursor = self._resumed or self._latest()
        return (Cursor(self) if cursor is None or cursor.has_ended else cursor).get_state()

    def go_to(self, position: dict[str, Any], accepts_change: bool) -> None:
        """Have the next pass be the rest of that one."""
        cursor = Cursor(self)
        cursor.set_state(position, accepts_change)
        self._resumed = cursor

    def _check(self, marks: Any, ticket: Any) -> bool:
        """Compare the checksum. Return whether the witness must be examined in a pass of its own."""
        if marks and marks["checksum"] != self.checksum():
            raise OtherData("The data holds other values or other rows than when the checkpoint was saved")
        is_due = self.witness.set_state(marks and marks["witness"], ticket)
        self._is_unchecked = is_due and self.replays and ticket is self.witness.ticket
        return is_due and not self._is_unchecked


class Cursor:
    """One pass. It begins when its first item is asked for."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.ahead = 0  # the items that its reader holds, and has not used yet
        self.has_ended = False  # for its reader
        self._items: Iterator[Any] | None = None
        self._pass: dict[str, Any] | None = None
        self._count = 0
        self._last: Any = None
        self._accepts_change, self._knows_values = False, True

    @property
    def is_new(self) -> bool:
        """Whether it is at the start of a pass."""
        return self._pass is None

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._begin() if self._pass is None else self._resume(self._pass)
        started = time.perf_counter()
        self._last = next(self._items)
        self._count += 1
        self.source.waited += time.perf_counter() - started
        return self._last

    def get_state(self) -> dict[str, Any]:
        """The position, as JSON."""
        own, source = self._pass, self.source
        if own is not None and self._items is not None:
            is_in_step, now = source.draws_in_step and not self.ahead, self._random()
            can_compare = self._last is not None and not (self.ahead or source.draws_in_step)
            own = {
                **own,
                "count": self._count - self.ahead,
                "replay": not is_in_step and own["random"] != now,
                "was_ahead": bool(self.ahead) or source.has_threads,
                "last": source.recognise(self._last) if can_compare else None,
                "reached": _summary(now) if can_compare else None,
            }
        return {
            "outline": source.description,  # by its name in format 1
            "sample": source.sample(),
            "marks": source.marks(own and own["ticket"]),
            "generators": randomness.states_of(source.generators),
            "source": source.get_state(),
            "pass": own,
        }

    def set_state(self, state: dict[str, Any], accepts_change: bool = False) -> bool:
        """Go to a position. Return False if it means nothing in data that has changed, which then begins anew.

        As a rule the way there is made when the next item is asked for, since the program may first tell its data
        which epoch it is.
        """
        source = self.source
        if state["outline"] != source.description and not accepts_change:
            raise OtherData(source.explain(state["outline"]))
        if "marks" not in state and state["sample"] not in ("", source.sample()) and not accepts_change:
            raise OtherData("The arrays hold other values than when the checkpoint was saved")
        self._pass, self._items, self._last, self.ahead, self.has_ended = None, None, None, 0, False
        if not (source.fits(state["outline"]) and source.can_take(state["source"])):
            if accepts_change:
                return False
            raise OtherData("The checkpoint was saved on another kind of data, or on one with other shuffles")
        own, self._accepts_change = state["pass"], accepts_change
        self._knows_values = "marks" in state  # Without those, a `map` drew from the generators themselves.
        with randomness.unchanged(source.generators):
            source.set_state(state["source"], own and own["ticket"], None if accepts_change else state.get("marks"))
            self._pass = own
            if own and source.checks_in_replay and not (own["replay"] and own["was_ahead"]):
                self._items = self._resume(own)
        randomness.set_states(source.generators, state.get("generators", {}))
        return True

    def _random(self) -> dict[str, Any]:
        return randomness.get_state(self.source.generators)

    def _begin(self) -> Iterator[Any]:
        self._count, self._pass = 0, {"ticket": self.source.begin(), "random": self._random()}
        return self.source.read(self._pass["ticket"], 0, is_new=True)

    def _resume(self, own: dict[str, Any]) -> Iterator[Any]:
        source, self._count, now = self.source, own["count"], self._random()
        compares = own["last"] is not None and not self._accepts_change
        first = 0 if own["replay"] else self._count - compares
        if own["replay"]:
            randomness.set_state(own["random"], source.generators)
        items, count, before = source.read(own["ticket"], first, is_new=False), first, self._random()
        with progress.slow_work():
            for item in itertools.islice(items, self._count - first):
                self._last, count = item, count + 1
                before = self._random() if count == self._count - 1 else before
        if count < self._count and not self._accepts_change:
            raise OtherData(f"The checkpoint was saved after {self._count} batches, and the data has fewer")
        after = self._random()
        if own["replay"] and not own["was_ahead"]:
            randomness.set_state(now, source.generators)
        if compares:
            # Where the program drew between two items, the last one's own draws were not those of this replay.
            is_redrawn = before != after and own.get("reached") != _summary(after)
            is_spent = is_redrawn and not (own["was_ahead"] or source.has_buffer)
            compare(
                f"Batch {self._count}",
                own["last"],
                source.recognise(self._last),
                values=self._knows_values and not is_spent,
            )
        return items


class Elements(Resumable):
    """An iterator that `instep.Checkpoint` can save."""

    def __init__(self, cursor: Cursor, read: Callable[[Any], Any]) -> None:
        self._cursor, self._read = cursor, read

    def __iter__(self) -> "Elements":
        return self

    def __next__(self) -> Any:
        item = next(self._cursor, _END)
        if item is _END:
            self._cursor.has_ended = True
            raise StopIteration
        return self._read(item)

    def get_state(self) -> dict[str, Any]:
        """The position, as JSON."""
        return self._cursor.get_state()

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Go to a position."""
        self._cursor.set_state(state, accept_data_change)


def _summary(random: dict[str, Any]) -> int:
    return zlib.crc32(repr(random).encode())
