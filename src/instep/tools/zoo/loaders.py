"""The batches of a split. Every worker knows each batch's rows, and reads and decodes only its own, ahead of time."""

import abc
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import InputError
from instep.cluster.resources import usable_threads
from instep.data.columns import Column
from instep.data.dataset import Dataset
from instep.data.pipeline import Pipeline
from instep.data.stages import Pass, Shuffle
from instep.tools.zoo.readers.decoding import UnreadableImage
from instep.tools.zoo.readers.images import Example, Images
from instep.tools.zoo.views import Transform

import numpy as np

UNREADABLE = -1  # the label of an image that is left out
_ROWS_IN_A_TASK = 8
_BATCHES_AHEAD = 2
_Ready = dict[int, tuple[np.ndarray, int]]  # each row's pixels and label


@dataclass(frozen=True)
class Loading:
    """What a split's batches are to be."""

    batch_size: int
    shape: tuple[int, ...]
    transform: Transform
    own_rows: Callable[[int], Iterable[range]]  # this worker's, of a batch of so many
    seed: int | None = None  # None is for scoring: the split's own order, and the labels among the inputs
    threads: int | None = None
    fills_last_batch: bool = False  # with the epoch's first rows
    on_unreadable: Callable[[int, str], None] | None = None  # hears the row and the cause, in place of an error

    def pack(self, images: Any, labels: Any) -> tuple[Any, ...]:
        """A batch, as Keras takes it."""
        return ((images, labels),) if self.seed is None else (images, labels)


class Loader(abc.ABC):
    """A Dataset, and what a run must know of it."""

    dataset: Dataset
    batch_size: int
    rows: int | None  # that count in a pass. Scoring's last batch may have more.
    identity: str | None  # None where nobody can tell whether the data is the same
    stamp = ""
    waited = 0.0  # the seconds for which its reader has waited

    @abc.abstractmethod
    def pictures(self, rows: Sequence[int]) -> list[tuple[str, np.ndarray]]:
        """The name and the pixels of some rows of a split for scoring."""

    def content(self) -> str:
        """A checksum of what `identity` does not show."""
        return ""

    def _timed(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            started = time.perf_counter()
            item = next(items, None)
            self.waited += time.perf_counter() - started
            if item is None:
                return
            yield item


class RowLoader(Loader):
    """Of images that can be read in any order. A row's order and changes follow from the seed, the epoch and itself."""

    rows: int

    def __init__(self, images: Images, loading: Loading) -> None:
        self._images, self._loading = images, loading
        self.rows, self.stamp = images.rows, images.stamp
        self.identity = None if images.is_anonymous else images.identity
        batches = math.ceil(self.rows / loading.batch_size)
        # Scoring fills its last batch up, since another shape would have to be compiled.
        self.batch_size = math.ceil(self.rows / batches) if loading.seed is None else loading.batch_size
        if loading.fills_last_batch:
            self.batch_size = min(self.batch_size, images.rows)
            self.rows = batches * self.batch_size
        self._epochs = None if loading.seed is None else Shuffle(images.rows, loading.seed, reshuffle=True)
        self._draws: Any = np.broadcast_to(0, images.rows)
        self._ready: _Ready = {}
        columns = [Column(read, images.rows) for read in (self._pixels, self._labels)]
        for column in columns:
            column.fingerprint = images.identity  # Left to itself, it would decode a sample.
        description, shuffles = (
            f"{images.rows} rows, in batches of {self.batch_size}",
            (self._epochs,) if self._epochs else (),
        )
        self.dataset = Dataset(Pipeline(self._start, batches, description, shuffles, loading.pack(*columns)))

    def pictures(self, rows: Sequence[int]) -> list[tuple[str, np.ndarray]]:
        return [(self._images.name(row), self._load(row)[0]) for row in rows]

    def content(self) -> str:
        return self._images.content()

    def _start(self, at: Pass, skip: int) -> Iterator[np.ndarray]:
        if self._epochs is None:
            order = np.arange(self.batch_size * len(self.dataset)).clip(max=self.rows - 1)
        else:
            chance = np.random.default_rng([self._epochs.seed, at.numbers[self._epochs]])
            order = np.resize(chance.permutation(self._images.rows), self.rows)
            self._draws = chance.integers(1 << 63, size=self._images.rows)
        size = self.batch_size
        batches = [order[start : start + size] for start in range(skip * size, len(order), size)]
        with contextlib.closing(self._loaded(batches)) as loaded:
            for batch, ready in zip(batches, self._timed(loaded), strict=True):
                self._ready = ready
                yield batch

    def _loaded(self, batches: Sequence[np.ndarray]) -> Any:
        """This worker's rows of each batch."""
        if self._images.is_in_memory:
            yield from (self._load_all(self._own(batch)) for batch in batches)
            return
        import grain  # slow to import

        parts = math.ceil(len(self._own(batches[0])) / self._rows_in_a_task()) if batches else 0
        parts, threads = max(parts, 1), self._loading.threads or usable_threads()

        def load(task: int) -> _Ready | InputError:
            try:
                return self._load_all(self._own(batches[task // parts])[task % parts :: parts])
            except InputError as error:  # It is raised when its batch is due, and without Grain's notes.
                return error

        ahead = max(_BATCHES_AHEAD * parts, 2 * threads)
        tasks = grain.MapDataset.range(len(batches) * parts).map(load)
        with contextlib.closing(iter(tasks.to_iter_dataset(grain.ReadOptions(threads, ahead)))) as results:
            for _ in batches:
                ready: _Ready = {}
                for _ in range(parts):
                    if isinstance(result := next(results), InputError):
                        raise result
                    ready |= result
                yield ready

    def _rows_in_a_task(self) -> int:
        """Small images are not worth a change of threads each."""
        return _ROWS_IN_A_TASK if math.prod(self._loading.shape) > 10_000 else self.batch_size

    def _own(self, batch: np.ndarray) -> list[int]:
        own = (row for part in self._loading.own_rows(len(batch)) for row in batch[part.start : part.stop].tolist())
        return list(dict.fromkeys(own))

    def _load_all(self, rows: Iterable[int]) -> _Ready:
        return {row: self._load(row) for row in rows}

    def _load(self, row: int) -> tuple[np.ndarray, int]:
        example, loading = self._images.read(row), self._loading
        try:
            return loading.transform(example.picture, int(self._draws[row])), example.label
        except UnreadableImage as error:
            if loading.on_unreadable is None:
                raise unreadable(self._images.name(row), example, error) from None
            loading.on_unreadable(row, str(error))
            return np.zeros(loading.shape, np.uint8), UNREADABLE

    def _row(self, row: int) -> tuple[np.ndarray, int]:
        return self._ready.get(row) or self._load(row)

    def _pixels(self, rows: np.ndarray) -> np.ndarray:
        pixels = np.empty((len(rows), *self._loading.shape), self._images.dtype)
        for place, row in enumerate(rows.tolist()):
            pixels[place] = self._row(row)[0]
        return pixels

    def _labels(self, rows: np.ndarray) -> np.ndarray:
        return np.array([self._row(row)[1] for row in rows.tolist()], np.int32)


def unreadable(name: str, example: Example, cause: UnreadableImage) -> InputError:
    """The error for a row that cannot become the model's input."""
    if isinstance(example.picture, np.ndarray):
        return InputError(f"{name} cannot be used: {cause}. Give raw pixels, with the channels last.")
    return InputError(f"{name} cannot be read: {cause}. Put a sound image in its place, and run again to resume.")
