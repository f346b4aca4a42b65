"""A pass of which each worker makes only its own rows. The workers meet at each batch, to agree on its shapes."""

import bisect
import contextvars
import functools
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.data import elements, sameness, sharing
from instep.data.columns import Rows
from instep.data.evaluation import Batch, RowsOfWorkers
from instep.data.refs import ABSENT

import jax
import numpy as np


class Division(NamedTuple):
    """`split` gives each replica's rows of a batch of so many. This worker has the `local` replicas."""

    workers: ProcessGroup
    local: Sequence[int]
    split: Callable[[int], Sequence[range]]

    def rows_of(self, replicas: Sequence[Sequence[int]]) -> RowsOfWorkers:
        """For workers with these replicas."""

        @functools.lru_cache(16)
        def rows(count: int) -> list[list[int]]:
            ranges = self.split(count)
            return [[row for replica in sorted(own) for row in ranges[replica]] for own in replicas]

        return rows


current: contextvars.ContextVar[Division | None] = contextvars.ContextVar("division", default=None)


def divided(items: Iterable[Any], division: Division | None) -> Iterator[Any]:
    """A pass that all the workers take together. A `Dataset` then gives batches of `Rows`."""
    items = iter(items)
    while True:
        token = current.set(division if division and division.workers.count > 1 else None)
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            current.reset(token)
        yield item


class Meeting:
    """`read` makes all of a batch on this worker alone. That is the last resort for a reader of others' rows."""

    def __init__(self, workers: ProcessGroup, read: Callable[[Any], Any], rows_of: RowsOfWorkers, talks: bool) -> None:
        self._workers, self._read, self._rows_of, self._talks = workers, read, rows_of, talks
        self._lacked: int | None = None  # the latest batch of which a reader wanted other workers' rows
        self._wants_all = False  # since that has happened twice in a row

    def agreed(self, batches: Iterator[Batch], skip: int, wholes: int) -> Iterator[Any]:
        """Each worker gets all of the first `wholes`, by which a model is built and a checkpoint knows the data."""
        workers, is_whole = self._workers, True
        for number in itertools.count(skip + 1):
            if self._talks:  # No worker may wait for another's mail while that one waits in a round.
                workers.gather("the start of a batch")
            batch = next(batches, None)
            structure: Any
            leaves, structure = jax.tree.flatten(batch and batch.value)
            is_piece = batch is not None and batch.size is not None
            outlines, data = sharing.pack(leaves if is_whole and is_piece else [])
            own = {
                "prints": [f"the rows #{zlib.crc32(repr(batch.ref).encode()):08x}", str(structure)]
                if batch
                else [sameness.END],
                "probe": batch and batch.probe,
                "shapes": list(map(elements.outline_of, leaves)) if is_piece else [],
                "pieces": outlines,
                "wants_all": self._wants_all,
            }
            told, datas = zip(*workers.exchange("a batch of a dataset", own, data), strict=True)
            sameness.check_equal(workers, f"batch {number}", [theirs["prints"] for theirs in told])
            if batch is None:
                return
            _check_probes([theirs["probe"] for theirs in told], number)
            is_whole = number < wholes or any(theirs["wants_all"] for theirs in told)
            yield structure.unflatten(self._as_rows(number, batch, leaves, told, datas)) if is_piece else batch.value

    def _as_rows(
        self, number: int, batch: Batch, leaves: list[Any], told: Sequence[Any], datas: Sequence[bytes]
    ) -> list[Rows]:
        shapes, count = list(zip(*(theirs["shapes"] for theirs in told), strict=True)), batch.size or 0
        arrays, rows = list(map(elements.fitted, leaves, shapes)), batch.rows
        sent = [sharing.unpack(theirs["pieces"], data) for theirs, data in zip(told, datas, strict=True)]
        if all(pieces and not any(own is ABSENT for own in pieces) for pieces in sent):
            rows, arrays = range(count), [np.empty((count, *own.shape[1:]), own.dtype) for own in arrays]
            for theirs, pieces in zip(self._rows_of(count), sent, strict=True):
                for array, piece, outlines in zip(arrays, pieces, shapes, strict=True):
                    array[theirs] = elements.fitted(piece, outlines)[: len(theirs)]

        @functools.cache
        def everything() -> list[Any]:
            self._wants_all, self._lacked = self._wants_all or self._lacked == number - 1, number
            return jax.tree.leaves(self._read(batch.ref))

        return [_OwnRows(array, rows, count, lambda n=n: everything()[n]) for n, array in enumerate(arrays)]  # type: ignore[misc]


class _OwnRows(Rows):
    is_agreed = True

    def __init__(self, array: np.ndarray, rows: Sequence[int], count: int, whole: Callable[[], np.ndarray]) -> None:
        self._array, self._rows, self._count, self._whole = array, rows, count, whole

    def __len__(self) -> int:
        return self._count

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        wanted, first = range(self._count)[start:stop], bisect.bisect_left(self._rows, start)
        if bisect.bisect_left(self._rows, wanted.stop) - first >= len(wanted):
            return self._array[first : first + len(wanted)].copy()  # A cache may keep the array.
        return self._whole()[start:stop].copy()

    @property
    def fingerprint(self) -> str:
        return f"{self._count} rows"


def _check_probes(probes: Sequence[list[str] | None], number: int) -> None:
    if len({str(probe) for probe in probes if probe is not None}) > 1:
        raise InputError(
            f"The workers' data differ at batch {number}: two of them made the same rows, and got other values. Each "
            "worker calls a dataset's functions only for its own rows, so a result must follow from the element alone, "
            "and from the random numbers of NumPy, Python, Keras or PyTorch. Count with Dataset.enumerate, keep other "
            "state in Dataset.from_generator, and give every worker the same files and arrays."
        )
