"""References to elements, which a pipeline moves in place of the elements. Its reader knows what they stand for.

A reference is a number, a `Held`, an `Inner`, a tuple of references, or for a batch a list of them.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.data.columns import fingerprints

ABSENT: Any = object()


class Origin:
    """The way to make some elements again, for a worker that needs one and has not been sent it."""

    def __init__(self, make: Callable[[], Sequence[Any]]) -> None:
        self._make = make

    @functools.lru_cache(4)  # noqa: B019 - These few are meant to outlive their use.
    def elements(self) -> Sequence[Any]:
        """All of them."""
        return self._make()


class Held:
    """An element that had to be made before its place was known. Only its `owner` has it, or with None all do."""

    __slots__ = ("index", "key", "origin", "owner", "value")

    def __init__(
        self, key: Any, value: Any, owner: int | None = None, origin: Origin | None = None, index: int = 0
    ) -> None:
        self.key, self.value, self.owner, self.origin, self.index = key, value, owner, origin, index

    def element(self) -> Any:
        """Also on a worker that lacks it."""
        return self.origin.elements()[self.index] if self.value is ABSENT and self.origin else self.value

    def __repr__(self) -> str:
        """The same on all workers if they have the same data."""
        return repr(self.key) if self.origin else f"{self.key} {fingerprints(self.value)}"


class Inner(NamedTuple):
    """An element of one of the datasets that a function has made."""

    key: Any
    read: Callable[[Any], Any]
    ref: Any

    def __repr__(self) -> str:
        return f"{self.key} {self.ref}"


class Piece(list[Any]):
    """Some of a batch's rows."""


def numbered(elements: Iterable[Any], first: int = 0) -> Iterator[Held]:
    """References to elements that every worker makes."""
    return map(Held, itertools.count(first), elements)


def element_of(ref: Held | Inner) -> Any:
    """That of a reference which needs no reader."""
    return ref.element() if isinstance(ref, Held) else ref.read(ref.ref)


def key_of(ref: Any) -> Any:
    """What sets an element apart from the others of its pass, wherever it comes in their order."""
    if type(ref) is int:
        return ref
    if isinstance(ref, Held | Inner):
        return ref.key
    if isinstance(ref, tuple):
        return tuple(map(key_of, ref))
    return key_of(ref[0]) if isinstance(ref, list) else int(ref)


def helds_in(ref: Any) -> Iterator[Held]:
    """All that it takes to read it."""
    if isinstance(ref, Held):
        yield ref
    elif isinstance(ref, tuple | list):
        for own in ref[2:] if isinstance(ref, Inner) else ref:
            yield from () if type(own) is int else helds_in(own)


def piece_of(ref: Any, rows: Sequence[int]) -> Any:
    """The reference to some rows of a batch."""
    if isinstance(ref, list):
        return Piece(map(ref.__getitem__, rows))
    return tuple(piece_of(own, rows) for own in ref) if type(ref) is tuple else ref
