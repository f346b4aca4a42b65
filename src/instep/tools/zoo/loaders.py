"""The batches of a split. Every worker knows each batch's rows, and reads and decodes only its own, ahead of time."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import InputError
from instep.cluster.resources import usable_threads
from instep.data.dataset import Dataset, passes_of
from instep.data.pipeline import Pipeline
from instep.data.readers import Called
from instep.data.stages import Pass, Shuffle
from instep.tools.zoo.readers.decoding import UnreadableImage
from instep.tools.zoo.readers.images import Example, Images
from instep.tools.zoo.views import Transform

import numpy as np

UNREADABLE = -1  # the label of an image that is left out
_BATCHES_AHEAD = 2


@dataclass(frozen=True)
class Loading:
    """What a split's batches are to be."""

    batch_size: int
    shape: tuple[int, ...]
    transform: Transform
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

    @abc.abstractmethod
    def pictures(self, rows: Sequence[int]) -> list[tuple[str, np.ndarray]]:
        """The name and the pixels of some rows of a split for scoring."""

    def content(self) -> str:
        """A checksum of what `identity` does not show."""
        return ""

    @property
    def waited(self) -> float:
        """The seconds for which its reader has waited."""
        return passes_of(self.dataset).waited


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
        self._length = self.rows if self._epochs else batches * self.batch_size
        # Rows in memory may be the user's, and are not known to bear threads.
        threads = 1 if images.is_in_memory else loading.threads or usable_threads()
        reader, shuffles = Called(self._example, is_work=True), (self._epochs,) if self._epochs else ()
        rows = Pipeline(self._start, self._length, f"{images.rows} rows", shuffles, reader, threads=threads)
        self.dataset = Dataset(rows).batch(self.batch_size).prefetch(0 if images.is_in_memory else _BATCHES_AHEAD)

    def pictures(self, rows: Sequence[int]) -> list[tuple[str, np.ndarray]]:
        return [(self._images.name(row), self._load(row, 0)[0]) for row in rows]

    def content(self) -> str:
        return self._images.content()

    def _start(self, at: Pass, skip: int) -> Iterator[tuple[int, int]]:
        """Each row, with the number from which its changes follow."""
        if self._epochs is None:
            return ((min(place, self.rows - 1), 0) for place in range(skip, self._length))
        chance = np.random.default_rng([self._epochs.seed, at.numbers[self._epochs]])
        order = np.resize(chance.permutation(self._images.rows), self.rows)[skip:]
        draws = chance.integers(1 << 63, size=self._images.rows)[order]
        return zip(map(int, order), map(int, draws), strict=True)

    def _example(self, ref: tuple[int, int]) -> tuple[Any, ...]:
        pixels, label = self._load(*ref)
        return self._loading.pack(np.asarray(pixels, self._images.dtype), np.int32(label))

    def _load(self, row: int, draw: int) -> tuple[np.ndarray, int]:
        example, loading = self._images.read(row), self._loading
        try:
            return loading.transform(example.picture, draw), example.label
        except UnreadableImage as error:
            if loading.on_unreadable is None:
                raise unreadable(self._images.name(row), example, error) from None
            loading.on_unreadable(row, str(error))
            return np.zeros(loading.shape, np.uint8), UNREADABLE


def unreadable(name: str, example: Example, cause: UnreadableImage) -> InputError:
    """The error for a row that cannot become the model's input."""
    if isinstance(example.picture, np.ndarray):
        return InputError(f"{name} cannot be used: {cause}. Give raw pixels, with the channels last.")
    return InputError(f"{name} cannot be read: {cause}. Put a sound image in its place, and run again to resume.")
