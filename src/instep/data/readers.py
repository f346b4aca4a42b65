"""How a reference becomes an element. Nothing is read or computed before a worker asks for it here."""

import abc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from instep.data import elements
from instep.data.draws import Draws
from instep.data.processes import Processes
from instep.data.refs import Piece, element_of, key_of
from instep.data.stages import Cache, Pass

import numpy as np


class Reader(abc.ABC):
    """The same reference always gives the same element, in any thread and on any worker."""

    columns: Any = None  # where each element is just some rows of these
    is_work = True  # whether reading is worth dividing
    is_divided = False  # whether `rows` always has a number
    is_fresh = True  # whether nobody else has the arrays that it gives

    @abc.abstractmethod
    def read(self, ref: Any, at: Pass) -> Any:
        """The element."""

    def rows(self, ref: Any) -> int | None:
        """Those of a batch of which a `piece_of` can be read by itself."""
        return None

    def indices(self, refs: Any) -> Any:
        """For a list of references, the rows of `columns` that they stand for."""
        raise NotImplementedError


class Table(Reader):
    """A reference is the number of a row, or an array of them."""

    is_work = is_fresh = False

    def __init__(self, columns: Any, is_ragged: bool = False) -> None:
        self._columns, self.columns = columns, None if is_ragged else columns

    def read(self, ref: Any, at: Pass) -> Any:
        return elements.map_arrays(lambda column: column.read(ref), self._columns)

    def indices(self, refs: Any) -> Any:
        return refs


class Called(Reader):
    """A function of instep's own gives the element."""

    is_fresh = False

    def __init__(self, function: Callable[[Any], Any], is_work: bool = False) -> None:
        self._function, self.is_work = function, is_work

    def read(self, ref: Any, at: Pass) -> Any:
        return self._function(ref)


GIVEN = Called(element_of)


@dataclass(eq=False)
class Mapped(Reader):
    """A function of the user's is called on another reader's element."""

    inner: Reader
    function: Callable[[Any], Any]
    draws: Draws
    depth: int  # the functions before it in its pipeline
    processes: Processes | None = None

    def read(self, ref: Any, at: Pass) -> Any:
        return self.apply(self.inner.read(ref, at), ref, at)

    def key(self, ref: Any, at: Pass) -> tuple[Draws, Any]:
        """Whose seeds the call has, and what sets it apart from all others."""
        seeded, outer = at.outer or (self.draws, None)
        return seeded, (at.numbers.get(seeded, 0), at.repeats, at.twins, key_of(ref), outer and (outer, self.depth))

    def apply(self, element: Any, ref: Any, at: Pass) -> Any:
        """The function of the element that `ref` stands for. It may change its arguments."""
        seeded, key = self.key(ref, at)
        if self.processes is not None:
            return self.processes.call(element, key)
        return self.draws.call(self.function, element if self.inner.is_fresh else elements.copy(element), seeded, key)


class Batched(Reader):
    """A reference is a list of another reader's. `join` also hears whether those are only a piece of their batch."""

    is_divided = True

    def __init__(self, inner: Reader, join: Callable[[list[Any], bool], Any] | None = None) -> None:
        self._inner, self._join, self.is_work = inner, join, inner.is_work
        self.columns = None if join else inner.columns

    def read(self, ref: list[Any], at: Pass) -> Any:
        if self.columns is not None:
            indices = np.array(self._inner.indices(ref))
            return elements.map_arrays(lambda column: column.read(indices), self.columns)
        rows = [self._inner.read(own, at) for own in ref]
        return self._join(rows, isinstance(ref, Piece)) if self._join else elements.stack(rows)

    def rows(self, ref: list[Any]) -> int | None:
        return len(ref)

    def indices(self, refs: Any) -> Any:
        return [self._inner.indices(own) for own in refs]


class Windowed(Reader):
    """A reference is a list of another reader's. Its element has a dataset in place of each array."""

    def __init__(self, inner: Reader, dataset_of: Callable[[list[Any]], Any]) -> None:
        self._inner, self._dataset_of, self.is_work = inner, dataset_of, inner.is_work

    def read(self, ref: list[Any], at: Pass) -> Any:
        rows = [self._inner.read(own, at) for own in ref]
        return elements.map_arrays(lambda *arrays: self._dataset_of(list(arrays)), *rows)


class Repeated(Reader):
    """A reference is a round of a `repeat`, and another reader's."""

    def __init__(self, inner: Reader) -> None:
        self._inner = inner
        self.columns, self.is_work, self.is_fresh = inner.columns, inner.is_work, inner.is_fresh
        self.is_divided = inner.is_divided

    def read(self, ref: tuple[int, Any], at: Pass) -> Any:
        return self._inner.read(ref[1], at.repeat(ref[0]) if self.is_work else at)

    def rows(self, ref: tuple[int, Any]) -> int | None:
        return self._inner.rows(ref[1])

    def indices(self, refs: Any) -> Any:
        return self._inner.indices([own for _, own in refs])


class Either(Reader):
    """A reference is the number of one of several readers, and that one's. `twins` are for `Pass.again`."""

    def __init__(self, parts: Sequence[Reader], twins: Sequence[int]) -> None:
        self._parts, self._twins = parts, twins
        self.is_work, self.is_fresh = any(own.is_work for own in parts), all(own.is_fresh for own in parts)
        self.is_divided = all(own.is_divided for own in parts)

    def read(self, ref: tuple[int, Any], at: Pass) -> Any:
        return self._parts[ref[0]].read(ref[1], at.again(self._twins[ref[0]]))

    def rows(self, ref: tuple[int, Any]) -> int | None:
        return self._parts[ref[0]].rows(ref[1])


class Zipped(Either):
    """A reference has one for each of several readers."""

    def __init__(self, parts: Sequence[Reader], twins: Sequence[int], nest: Callable[[Iterable[Any]], Any]) -> None:
        super().__init__(parts, twins)
        self._nest, self.is_divided = nest, False

    def read(self, ref: tuple[Any, ...], at: Pass) -> Any:
        parts = zip(self._parts, ref, self._twins, strict=True)
        return self._nest(part.read(own, at.again(twin)) for part, own, twin in parts)

    def rows(self, ref: tuple[Any, ...]) -> int | None:
        counts = {part.rows(own) for part, own in zip(self._parts, ref, strict=True)}
        return counts.pop() if len(counts) == 1 else None


@dataclass(eq=False)
class Cached(Reader):
    """It keeps what this worker has read. A reference is a place in the first pass, and another reader's."""

    inner: Reader
    cache: Cache

    def __post_init__(self) -> None:
        self.columns, self.is_work, self.is_fresh = self.inner.columns, self.inner.is_work, False
        self.is_divided = self.inner.is_divided

    def read(self, ref: tuple[int, Any], at: Pass) -> Any:
        place, own = ref
        if not self.is_work:
            return self.inner.read(own, at)
        key = (
            (place, key_of(own))
            if (rows := self.inner.rows(own)) is None
            else (place, key_of(own), rows, _is_piece(own))
        )
        if key not in (kept := self.cache.elements):
            kept[key] = self.inner.read(own, at.first())
        return kept[key]

    def rows(self, ref: tuple[int, Any]) -> int | None:
        return self.inner.rows(ref[1])

    def indices(self, refs: Any) -> Any:
        return self.inner.indices([own for _, own in refs])


def _is_piece(ref: Any) -> bool:
    return any(map(_is_piece, ref)) if type(ref) is tuple else isinstance(ref, Piece)
