"""The stages that must see an element to know what follows. The workers take turns at that, and tell each other."""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.errors import ClusterError, InputError
from instep.data import elements
from instep.data.landmarks import SPACING
from instep.data.processes import ProcessEnded
from instep.data.refs import ABSENT, Held, Origin, key_of
from instep.data.sameness import differ
from instep.data.sharing import error_of
from instep.data.stages import Pass, Start
from instep.data.threads import Outcome, results_of

Work = Callable[[Any, Pass], tuple[Sequence[Any], Any]]  # from a reference to some elements, and JSON about them
ROWS_AT_ONCE = 32  # for each thread of each worker, at most


class Made(NamedTuple):
    """What the work on one reference has given. Only the `owner` has the `values`."""

    ref: Any
    owner: int
    size: int
    note: Any
    values: Sequence[Any] | None
    origin: Origin

    def held(self, first: int = 0) -> Iterator[Held]:
        """Its elements."""
        key, values = key_of(self.ref), self.values
        for index in range(first, self.size):
            yield Held((key, index), ABSENT if values is None else values[index], self.owner, self.origin, index)


class RowsOf(Sequence[Any]):
    """The rows of a batch."""

    def __init__(self, batch: Any) -> None:
        self._batch, shapes = batch, [getattr(own, "shape", ()) for own in elements.arrays_of(batch)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise InputError(f"unbatch got an element of shapes {shapes}. Give all its arrays the same number of rows.")
        self._count = len(elements.arrays_of(batch)[0])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return elements.map_arrays(lambda array: array[index], self._batch)


def shared_out(work: Work, refs: Iterator[Any], at: Pass, most: int) -> Iterator[Made]:
    """The work on each reference, in order. Each thread does up to `most` between two exchanges."""
    share = at.share
    if at.forgive is not None:
        strict = work

        def work(ref: Any, at: Pass) -> tuple[Sequence[Any], Any]:
            return forgiving(lambda: strict(ref, at), at, ((), None))  # type: ignore[no-any-return]

    def origin(ref: Any) -> Origin:
        return Origin(lambda: work(ref, at)[0])

    if share.count * at.threads == 1:
        for ref in refs:
            values, note = work(ref, at)
            yield Made(ref, 0, len(values), note, values, origin(ref))
        return
    for wave in waves(refs, (share.count * at.threads * min(2**n, most) for n in itertools.count())):
        owners = [share.next_owner() for _ in wave]
        parts = [[ref for ref, own in zip(wave, owners, strict=True) if own == rank] for rank in range(share.count)]
        share.bring(parts)
        tasks = (functools.partial(Outcome.of, functools.partial(work, ref, at)) for ref in parts[share.rank])
        outcomes = list(results_of(tasks, at.threads, len(wave)))
        notes: list[Any] = [
            [None, share.failure(own.error)] if own.error else [len(own.value[0]), own.value[1]] for own in outcomes
        ]
        tag, mark = share.next_tag(), zlib.crc32(repr(wave).encode()) if share.others else 0
        share.tell(tag, [mark, notes])
        told, own = {share.rank: iter(notes)}, iter(outcomes)
        for rank in share.others:
            their_mark, theirs = share.receive(rank, tag)[0]
            if their_mark != mark:
                raise differ("before a batch is complete")
            told[rank] = iter(theirs)
        for ref, owner in zip(wave, owners, strict=True):
            kept, (count, note) = next(own).result()[0] if owner == share.rank else None, next(told[owner])
            if count is None:
                raise error_of(note)
            yield Made(ref, owner, count, note, kept, origin(ref))


def forgiving(task: Callable[[], Any], at: Pass, otherwise: Any) -> Any:
    """Its result. Under `ignore_errors`, an error that the element can be blamed for gives `otherwise`."""
    try:
        return task()
    except Exception as error:
        if at.forgive is None or isinstance(error, MemoryError | ClusterError | ProcessEnded):
            raise
        at.forgive(error)
        return otherwise


def waves(refs: Iterator[Any], sizes: Iterator[int]) -> Iterator[list[Any]]:
    """Lists of these sizes. An error comes after the references before it."""
    for size in sizes:
        wave: list[Any] = []
        outcome = Outcome.of(functools.partial(wave.extend, itertools.islice(refs, size)))
        if wave:
            yield wave
        outcome.result()
        if len(wave) < size:
            return


def expanded(
    start: Start, work: Work, give: Callable[[Made], Iterable[Any]], most: int, name: str, at: Pass, skip: int
) -> Iterator[Any]:
    """The references that `give` makes of the work on each of another stage's: none, one or many."""
    marks = at.landmarks(name)

    def run(state: int | None) -> Iterator[Any]:
        marked, first = marks.count, state or 0
        for place, made in enumerate(shared_out(work, start(at, first), at, most), first):
            if marks.count - marked >= SPACING or not place % SPACING:
                marks.mark(place)
                marked = marks.count
            yield from give(made)

    return marks.resume(run, skip)


def bucketed(
    start: Start, work: Work, sizes: Sequence[int], drop_remainder: bool, name: str, at: Pass, skip: int
) -> Iterator[tuple[int, list[Held]]]:
    """Each bucket's number and its elements, once it has its size. The work's note is that number."""
    marks = at.landmarks(name)

    def run(state: Any) -> Iterator[tuple[int, list[Held]]]:
        # For each bucket, the place from which on its elements have not been given.
        oldest = list(state or [0] * len(sizes))
        first, waiting = min(oldest), [list[Held]() for _ in sizes]
        for place, made in enumerate(shared_out(work, start(at, first), at, ROWS_AT_ONCE), first):
            if (number := made.note) is None:
                continue
            if place >= oldest[number]:
                oldest[number] = oldest[number] if waiting[number] else place
                waiting[number] += made.held()
            if len(waiting[number]) == sizes[number]:
                batch, waiting[number] = waiting[number], []
                yield number, batch
                oldest = [own if rows else max(own, place + 1) for own, rows in zip(oldest, waiting, strict=True)]
                marks.mark(list(oldest))
        yield from ((number, rows) for number, rows in enumerate(waiting) if rows and not drop_remainder)

    return marks.resume(run, skip)
