"""Read the references of a pass, with the work divided between threads, and between the workers that share it."""

import collections
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.data import elements
from instep.data.columns import fingerprints
from instep.data.deciding import waves
from instep.data.elements import Padded
from instep.data.readers import Reader
from instep.data.refs import ABSENT, piece_of
from instep.data.sharing import error_of
from instep.data.stages import Pass
from instep.data.threads import Outcome, Task, results_of

import numpy as np

RowsOfWorkers = Callable[[int], Sequence[Sequence[int]]]  # of a batch of so many, by rank
_PROBED = (0, 15, 255, 4095)  # the batches of which every worker makes the first row
_LARGE_BYTES, _BYTES_A_SECOND = 2**23, 3e8  # A large batch is not sent if it is made more quickly.


class Batch(NamedTuple):
    """An element, of which this worker may have only some `rows`."""

    ref: Any
    value: Any
    size: int | None = None  # all its rows. With None the value is whole.
    rows: Sequence[int] = ()
    probe: list[str] | None = None  # the fingerprints of something that several workers have made


def evaluated(reader: Reader, refs: Iterator[Any], at: Pass, rows_of: RowsOfWorkers) -> Iterator[Batch]:
    """The workers divide the rows of each batch. Where a function takes whole batches, they take turns."""
    for first in refs:
        divide = _in_turns if reader.rows(first) is None else _in_pieces
        yield from divide(reader, itertools.chain([first], refs), at, rows_of)


def whole(batch: Batch) -> Any:
    """The value of one that has all its rows."""
    return elements.map_arrays(lambda own: own.array if isinstance(own, Padded) else own, batch.value)


def _nothing() -> Any:
    return ABSENT


def _in_pieces(reader: Reader, refs: Iterator[Any], at: Pass, rows_of: RowsOfWorkers) -> Iterator[Batch]:
    share, width = at.share, at.threads + 2
    planned: collections.deque[Batch] = collections.deque()

    def tasks_for(number: int, ref: Any) -> list[Task]:
        if (count := reader.rows(ref)) is None:
            share.bring([ref] * share.count)
            planned.append(Batch(ref, None))
            return [_nothing, functools.partial(reader.read, ref, at), *[_nothing] * at.threads]

        def task(rows: Sequence[int]) -> Task:
            return functools.partial(reader.read, piece_of(ref, rows), at) if rows else _nothing

        # A worker without rows makes the first too, for its shapes.
        needs, is_probed = [own or [0] for own in rows_of(count)], number in _PROBED and share.count > 1
        if share.is_busy:
            share.bring([piece_of(ref, [*own, 0] if is_probed else own) for own in needs])
        rows = needs[share.rank]
        planned.append(Batch(ref, None, count, rows, [] if is_probed else None))
        # Its owner makes that row first and the others last, which shows a function that depends on its earlier calls.
        leads = is_probed and rows[0] == 0
        rest, size = rows[leads:], -(-(len(rows) - leads) // at.threads)
        chunks = (rest[n * size : (n + 1) * size] for n in range(at.threads))
        return list(map(task, ([0] * leads, *chunks, [0] * (is_probed and not leads))))

    tasks = itertools.chain.from_iterable(itertools.starmap(tasks_for, enumerate(refs)))
    results = results_of(tasks, at.threads, 2 * width)
    try:
        while found := list(itertools.islice(results, width)):
            batch, (*pieces, last) = planned.popleft(), found
            probe = None if batch.probe is None else _prints(pieces[0] if last is ABSENT else last)
            yield batch._replace(value=elements.joined([own for own in pieces if own is not ABSENT]), probe=probe)
    finally:
        results.close()


def _in_turns(reader: Reader, refs: Iterator[Any], at: Pass, rows_of: RowsOfWorkers) -> Iterator[Batch]:
    share, is_cheap, is_first = at.share, False, True
    planned: collections.deque[tuple[list[Any], int | None]] = collections.deque()

    def timed(ref: Any) -> tuple[Any, float]:
        started = time.perf_counter()
        return reader.read(ref, at), time.perf_counter() - started

    def tasks() -> Iterator[Task]:
        for number, wave in enumerate(waves(refs, (1 if is_cheap else share.count for _ in itertools.count()))):
            is_divided = len(wave) > 1
            planned.append((wave, share.next_tag() if is_divided else None))
            own = [*wave, *[()] * share.count] if is_divided else wave * share.count
            share.bring([own[0] if number else tuple(wave[:2]), *own[1 : share.count]])
            has_none = is_divided and share.rank >= len(wave)
            yield _nothing if has_none else functools.partial(Outcome.of, functools.partial(timed, own[share.rank]))

    for outcome in results_of(tasks(), at.threads, 2 * at.threads):
        wave, tag = planned.popleft()
        if tag is None:
            yield Batch(wave[0], outcome.result()[0])
            continue
        own = None if outcome is ABSENT else _hand_out(outcome, tag, at, rows_of, is_first and not share.rank)
        # The chief makes the second batch too, which shows a function that depends on its earlier calls.
        probe = _prints(reader.read(wave[1], at)) if is_first and not share.rank else None
        for rank, ref in enumerate(wave):
            (count, cheap, failure), parts = own if own and rank == share.rank else share.receive(rank, tag)
            if failure:
                raise outcome.error if rank == share.rank else error_of(failure)
            rows, is_cheap = () if count is None else rows_of(count)[share.rank], is_cheap or cheap
            value = _rows(reader.read(ref, at), count, rows) if parts[0] is ABSENT else parts[0]
            seen = _prints(outcome.value[0]) if is_first and rank == share.rank == 1 else probe if rank == 1 else None
            yield Batch(ref, value, count, rows, seen)
        is_first = False


def _hand_out(outcome: Outcome, tag: int, at: Pass, rows_of: RowsOfWorkers, is_whole: bool) -> tuple[Any, list[Any]]:
    """Send each worker its rows of a batch, and return this one's."""
    share, count, (value, seconds) = at.share, None, outcome.value or (None, 0.0)
    arrays = elements.arrays_of(value)
    counts: set[Any] = {getattr(array, "shape", ())[:1] for array in arrays}
    if len(counts) == 1 and counts != {()} and not is_whole:
        (count,) = counts.pop()
    size = sum(getattr(array, "nbytes", 0) for array in arrays)
    note = [count, size > max(_LARGE_BYTES, seconds * _BYTES_A_SECOND), outcome.error and share.failure(outcome.error)]
    parts = [[_rows(value, count, rows)] for rows in rows_of(count or 0)]
    for rank in share.others:
        share.send(rank, tag, note, parts[rank])
    return note, parts[share.rank]


def _rows(batch: Any, count: int | None, rows: Sequence[int]) -> Any:
    return batch if count is None else elements.map_arrays(lambda array: array[np.asarray(rows, int)], batch)


def _prints(value: Any) -> list[str]:
    return fingerprints(whole(Batch(None, value)))
