"""Where a pass over some data is, and the way back there. A position counts whole elements, whoever reads them."""

import abc
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from instep.cluster import progress
from instep.data import randomness
from instep.data.columns import Rows, fingerprint
from instep.errors import InputError
from instep.frames import warn

import jax
import numpy as np

_REPAIR = "Use the data and the batch size of the saved run, or start anew in another folder."
_END = object()


class Source(abc.ABC):
    """Data that can be passed over. What it gives for JSON must not change afterwards."""

    outline = ""  # the sizes, for a message. Data with another outline is other data.
    # Whether, after a jump, it draws from the global generators just what it would have drawn after reading so far.
    draws_in_step = False
    has_threads = False  # that run the user's code ahead of the reader

    _latest: Callable[[], "Cursor | None"] = staticmethod(lambda: None)
    _resumed: "Cursor | None" = None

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
    def set_state(self, state: Any, ticket: Any) -> None:
        """Go there. `ticket` is that of the pass that is going to be resumed, or None."""

    def sample(self) -> str:
        """A checksum of some of the data, where that can be had without a pass."""
        return ""

    def check(self, outline: str) -> None:
        """Refuse the position of other data."""
        if outline != self.outline:
            raise InputError(f"The checkpoint was saved on {outline}, and this run has {self.outline}. {_REPAIR}")

    def recognise(self, item: Any) -> list[str] | None:
        """A fingerprint of each array of an item."""
        leaves = [leaf.read() if isinstance(leaf, Rows) else leaf for leaf in jax.tree.leaves(item)]
        return [fingerprint(np.asarray(leaf)) for leaf in leaves]

    def open(self) -> "Cursor":
        """The pass that `go_to` has prepared, or else the next."""
        cursor, self._resumed = self._resumed or Cursor(self), None
        self._latest = weakref.ref(cursor)
        return cursor

    def position(self) -> dict[str, Any]:
        """The state of the latest pass, unless its reader has dropped it."""
        cursor = self._resumed or self._latest()
        return (Cursor(self) if cursor is None or cursor.has_ended else cursor).get_state()

    def go_to(self, position: dict[str, Any]) -> None:
        """Have the next pass be the rest of that one."""
        self._resumed = Cursor(self)
        self._resumed.set_state(position)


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

    @property
    def is_new(self) -> bool:
        """Whether it is at the start of a pass."""
        return self._pass is None

    def __iter__(self) -> "Cursor":
        return self

    def __next__(self) -> Any:
        if self._items is None:
            self._items = self._begin() if self._pass is None else self._resume(self._pass)
        self._last = next(self._items)
        self._count += 1
        return self._last

    def get_state(self) -> dict[str, Any]:
        """The position, as JSON."""
        own = self._pass
        if own is not None and self._items is not None:
            is_in_step = self.source.draws_in_step and not self.ahead
            must_replay = not is_in_step and own["random"] != randomness.get_state()
            can_compare = self._count and not (self.ahead or self.source.draws_in_step)
            own = {
                **own,
                "count": self._count - self.ahead,
                "replay": must_replay,
                "was_ahead": bool(self.ahead) or self.source.has_threads,
                "last": self.source.recognise(self._last) if can_compare else None,
            }
        return {
            "outline": self.source.outline,
            "sample": self.source.sample(),
            "source": self.source.get_state(),
            "pass": own,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        """Go to a position. The way there is made when the next item is asked for."""
        self.source.check(state["outline"])
        if state["sample"] != self.source.sample():
            warn(
                "The arrays hold other values than when the checkpoint was saved. Training goes on with these. If they "
                "should be the same, seed whatever makes or splits them; if this is other work, use another folder."
            )
        self._pass, self._items, self.ahead, self.has_ended = state["pass"], None, 0, False
        with randomness.unchanged():
            self.source.set_state(state["source"], self._pass and self._pass["ticket"])

    def _begin(self) -> Iterator[Any]:
        self._pass = {"random": randomness.get_state(), "ticket": self.source.begin()}
        return self.source.items(self._pass["ticket"], 0)

    def _resume(self, own: dict[str, Any]) -> Iterator[Any]:
        self._count, now = own["count"], randomness.get_state()
        first = 0 if own["replay"] else self._count - (own["last"] is not None)
        if own["replay"]:
            randomness.set_state(own["random"])
        items, count = self.source.items(own["ticket"], first), first
        with progress.slow_work():
            for item in itertools.islice(items, self._count - first):
                self._last, count = item, count + 1
        if count < self._count:
            raise InputError(f"The checkpoint was saved after {self._count} batches, and the data has fewer. {_REPAIR}")
        if own["replay"] and not own["was_ahead"]:
            randomness.set_state(now)
        if own["last"] is not None:
            self._compare(own["last"], self.source.recognise(self._last) or [])
        return items

    def _compare(self, saved: list[str], found: list[str]) -> None:
        then, now = (", ".join(own.partition(" #")[0] for own in prints) for prints in (saved, found))
        if then != now:
            raise InputError(f"Batch {self._count} was {then} when the checkpoint was saved, and is {now}. {_REPAIR}")
        if saved != found:
            warn(
                f"Batch {self._count} is not the one that the checkpoint was saved after, so training goes on, but not "
                "as the saved run would have. Either the data has changed, or its order comes from a generator without "
                "a seed or with a state of its own."
            )


class Elements:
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

    def set_state(self, state: dict[str, Any]) -> None:
        """Go to a position."""
        self._cursor.set_state(state)
