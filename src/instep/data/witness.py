"""Know the data that a user's code makes by the first items of a pass, which a resumed run can make again."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from instep.base.errors import InputError
from instep.cluster import progress
from instep.data import randomness

_EXACTLY = "To go on exactly, use the data and the batch size of the saved run, and seed whatever makes or splits it."


class OtherData(InputError):
    """A position does not belong to this data."""

    def __init__(self, cause: str, repair: str | None = None) -> None:
        self.cause, self.repair = cause, repair
        repair = repair or (
            "To start afresh, delete the folder of checkpoints, or use another. To go on with this data, pass "
            "accept_data_change=True to instep.callbacks.BackupAndRestore, or to Checkpoint.restore."
        )
        super().__init__(f"{cause}. {_EXACTLY} {repair}")

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def compare(what: str, saved: list[str], found: list[str], values: bool = True) -> None:
    """Raise unless two items have the same fingerprints."""
    then, now = (", ".join(own.partition(" #")[0] for own in prints) or "nothing" for prints in (saved, found))
    if then != now:
        raise OtherData(f"{what} was {then} when the checkpoint was saved, and is {now}")
    if values and saved != found:
        raise OtherData(
            f"{what} holds other values than when the checkpoint was saved. Either the data has changed, or it is "
            "random in a way that cannot be repeated, as when it is shuffled without a seed, or several threads draw"
        )


class Witness:
    """The fingerprints of up to `count` items, and the random generators as they were before the first.

    The first `peeked` items were made before the pass began, so they are left out.
    """

    def __init__(self, recognise: Callable[[Any], list[str]], count: int, peeked: int = 0) -> None:
        self._recognise, self._count, self._peeked = recognise, count, peeked
        self.ticket: Any = None  # of its pass
        self._random: dict[str, Any] = {}
        self._prints: list[list[str] | None] = []
        self._is_final = not count
        self.wanted = 0  # the items that it may look at, of the pass that is beginning

    def __bool__(self) -> bool:
        return bool(self._prints)

    @property
    def is_open(self) -> bool:
        """Whether it would take the items of the next pass."""
        return not self._is_final and len(self._prints) <= 1

    def watch(self, ticket: Any, items: Iterator[Any], generators: Mapping[str, Any]) -> Iterator[Any]:
        """The items of a new pass, not yet begun. A first pass of one item, as Keras builds a model from, gives way."""
        self.wanted = self._count * self.is_open
        if not self.is_open:
            return items
        self._is_final = bool(self._prints)
        return itertools.chain(self._record(ticket, items, generators), items)

    def get_state(self, ticket: Any) -> dict[str, Any] | None:
        """As JSON. `ticket` is that of the pass that is under way."""
        own = {"ticket": self.ticket, "random": self._random, "prints": list(self._prints)}
        return own | {"is_under_way": ticket is self.ticket} if self else None

    def set_state(self, state: Mapping[str, Any] | None, ticket: Any) -> bool:
        """Take that of a checkpoint, or forget its own. Return whether the data has yet to be compared with it."""
        if state is None:
            self._prints, self._is_final = [], not self._count
            return False
        is_known = self._prints == state["prints"]
        self.ticket = ticket if state["is_under_way"] and ticket is not None else state["ticket"]
        self._random, self._prints, self._is_final = state["random"], list(state["prints"]), True
        return not is_known

    def examine(self, start: Callable[[], Iterator[Any]], generators: Mapping[str, Any], count: int = 0) -> None:
        """Make its items again, and at least `count`, and raise if they differ. That moves the generators."""
        randomness.set_state(self._random, generators)
        with progress.slow_work():
            for _ in itertools.islice(self.checked(start()), max(count, len(self._prints))):
                pass

    def checked(self, items: Iterator[Any]) -> Iterator[Any]:
        """Its pass, from the start."""
        for number, saved in enumerate(self._prints, 1):
            found = list(itertools.islice(items, 1))
            if saved is not None:
                compare(f"Batch {number}", saved, self._recognise(found[0]) if found else [])
            yield from found
        yield from items

    def _record(self, ticket: Any, items: Iterator[Any], generators: Mapping[str, Any]) -> Iterator[Any]:
        first = random = randomness.get_state(generators)
        prints: list[list[str] | None] = []
        for item in itertools.islice(items, self._count):
            prints.append(None if len(prints) < self._peeked else self._recognise(item))
            if len(prints) == 1:
                self.ticket, self._random, self._prints = ticket, first, prints
            random = randomness.get_state(generators)
            yield item
            if random != randomness.get_state(generators):
                return  # The reader has drawn, so the next item could not be made again.
