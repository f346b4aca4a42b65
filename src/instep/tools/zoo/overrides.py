"""A split that a program gives in place of the recipe's: arrays, or any library's dataset of rows or of batches."""

import itertools
import math
import os
import random
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.data import elements, randomness
from instep.data.columns import fingerprints, sampled_rows
from instep.data.dataset import INFINITE_CARDINALITY, Dataset, passes_of
from instep.data.pipeline import Pipeline
from instep.data.refs import numbered
from instep.data.stages import Pass, Shuffle, grouped
from instep.tools.zoo.loaders import Loader, Loading, unreadable
from instep.tools.zoo.readers.decoding import UnreadableImage
from instep.tools.zoo.readers.images import Example, ImageArrays, Images, batch_type, check_label, checksum

import numpy as np

_SHUFFLED_BYTES = 1 << 27  # of a stream's rows, at the model's size


class Stream:
    """A dataset that can only be read from its start."""

    def __init__(self, what: str, data: Any, classes: int) -> None:
        self.what, self.data, self._classes = what, data, classes
        if isinstance(data, Iterator) or not hasattr(data, "__iter__"):
            raise InputError(
                f"{what} is a {type(data).__name__}, which cannot be read once for each epoch. Give (images, labels), "
                "a list, or a dataset such as instep.data.Dataset.from_generator(function)."
            )
        first = next(iter(data), None)
        if first is None:
            raise InputError(f"{what} has no rows. Give it at least one.")
        self.first_batch = _rows_in(*_fields(first, what))  # None if it is not batched
        self.dtype = batch_type(_examples(first, what, classes)[0].picture)
        self.length = _length(data)
        own = passes_of(data).pipeline if isinstance(data, Dataset) else None
        self.shuffles, self.draws, self.makers = (own.shuffles, own.draws, own.makers) if own else ((), (), ())

    def elements(self, at: Pass) -> Iterator[list[Example]]:
        """The rows of each element, in one pass."""
        items = passes_of(self.data).pipeline.elements(at, 0) if isinstance(self.data, Dataset) else iter(self.data)
        return (_examples(item, self.what, self._classes) for item in items)


def open_split(what: str, data: Any, classes: int) -> Images | Stream:
    """`what` names it in messages."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and not any(isinstance(p, tuple | Mapping) for p in data)
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[1], np.ndarray) and data[1].ndim < 3:
        # The second cannot be a row or a batch, so it is the labels.
        data, is_pair = (list(data[0]) if isinstance(data[0], tuple) else data[0], data[1]), True
    if is_pair or isinstance(data, Mapping):
        images, labels = _fields(data, what)
        if not _rows_in(images, labels):
            raise InputError(f"{what} has no rows, or only one label. Give as many labels as images.")
        labels = _labels(labels, what, classes)
        if isinstance(images, list):  # They may differ in size.
            return _Indexed(what, list(zip(images, labels, strict=True)), classes)
        return ImageArrays(what, images if isinstance(images, np.ndarray) else np.asarray(images), labels)
    if hasattr(data, "__getitem__") and 0 < (_length(data) or 0) < math.inf and not isinstance(data, str | bytes):
        if _rows_in(*_fields(data[0], what)) is None:
            return _Indexed(what, data, classes)
        data = data if hasattr(data, "__iter__") else _ByIndex(data)
    return Stream(what, data, classes)


class StreamLoader(Loader):
    """Each worker reads all of a stream. Rows are shuffled in a buffer, and batches keep their order."""

    identity = None

    def __init__(self, stream: Stream, loading: Loading, most_batches: int | None) -> None:
        self._stream, self._loading, self.batch_size = stream, loading, loading.batch_size
        self._keeps_batches = stream.first_batch == loading.batch_size
        buffer = 1 if stream.first_batch else max(_SHUFFLED_BYTES // math.prod(loading.shape), 1)
        self._epochs = None if loading.seed is None else Shuffle(min(buffer, 10_000), loading.seed, reshuffle=True)
        shuffles = (*stream.shuffles, *([self._epochs] if self._epochs else []))
        self.rows = None
        if stream.length == math.inf and not most_batches:
            raise InputError(f"{stream.what} never ends. Leave out its repeat(); a training split may use train_steps.")
        if stream.length is not None and (self._keeps_batches or not stream.first_batch or stream.length == math.inf):
            count = stream.length if self._keeps_batches else stream.length / loading.batch_size
        else:
            groups = self._groups(Pass(dict.fromkeys(shuffles, 0)))
            count = sum(1 for _ in itertools.islice(groups, most_batches))
        self._count = most_batches if count == math.inf and most_batches else math.ceil(count)
        description = f"a stream, in batches of {loading.batch_size}"
        facts = {"draws": stream.draws, "makers": (stream.data, *stream.makers), "draws_in_step": False}
        self.dataset = Dataset(Pipeline(self._start, self._count, description, shuffles, **facts))  # type: ignore[arg-type]

    def pictures(self, rows: Sequence[int]) -> list[tuple[str, np.ndarray]]:
        stages: list[Any] = [*self._stream.shuffles, *self._stream.draws]
        last = Pass({stage: stage.passes for stage in stages})
        examples = itertools.islice(itertools.chain.from_iterable(self._groups(last)), max(rows, default=-1) + 1)
        found = {row: self._pixels(row, example, 0) for row, example in enumerate(examples) if row in rows}
        return [(f"row {row} of {self._stream.what}", found[row]) for row in rows]

    def _groups(self, at: Pass) -> Iterator[list[Example]]:
        if self._keeps_batches:
            return self._stream.elements(at)

        def rows(at: Pass, skip: int) -> Iterator[Example]:
            return itertools.chain.from_iterable(self._stream.elements(at))

        return grouped(self._epochs.mix(rows, None, at, 0) if self._epochs else rows(at, 0), self.batch_size, False)

    def _start(self, at: Pass, skip: int) -> Iterator[Any]:
        key = self._epochs and (self._epochs.seed, at.numbers[self._epochs])

        def batch(number: int, group: list[Example]) -> Any:
            chance, first = random.Random(repr((key, number))), number * self.batch_size
            pixels = [self._pixels(row, example, chance.getrandbits(63)) for row, example in enumerate(group, first)]
            labels = np.array([example.label for example in group], np.int32)
            return self._loading.pack(np.array(pixels, self._stream.dtype), labels)

        batches = itertools.starmap(batch, itertools.islice(enumerate(self._groups(at)), skip, self._count))
        return numbered(batches, skip)

    def _pixels(self, row: int, example: Example, draw: int) -> np.ndarray:
        try:
            return self._loading.transform(example.picture, draw)
        except UnreadableImage as error:
            raise unreadable(f"row {row} of {self._stream.what}", example, error) from None


class _Indexed(Images):
    """A list of rows, or a dataset like one."""

    is_in_memory = True  # or at least not known to bear threads
    is_anonymous = True

    def __init__(self, what: str, data: Any, classes: int) -> None:
        self._what, self._data, self._classes = what, data, classes
        self.rows, self.identity = len(data), f"{len(data)} rows"
        self.dtype = batch_type(self.read(0).picture)

    def content(self) -> str:
        """Pixels count only where they are the same each time, since the dataset may change them at random."""
        rows = sampled_rows(self.rows).tolist()
        with randomness.unchanged():
            first, second = ([self.read(row) for row in rows] for _ in range(2))
        pixels = [[fingerprints(example.picture) for example in own] for own in (first, second)]
        return checksum([[example.label for example in first], pixels[0] == pixels[1] and pixels[0]])

    def read(self, row: int) -> Example:
        return _examples(elements.call(self._data.__getitem__, row), self.name(row), self._classes)[0]

    def name(self, row: int) -> str:
        return f"row {row} of {self._what}"


class _ByIndex:
    def __init__(self, data: Any) -> None:
        self._data = data

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[Any]:
        return (elements.call(self._data.__getitem__, row) for row in range(len(self)))


def _length(data: Any) -> float | None:
    if callable(getattr(data, "cardinality", None)):
        count = int(data.cardinality())
        return math.inf if count == INFINITE_CARDINALITY else count if count >= 0 else None
    try:
        return math.inf if len(data) == sys.maxsize else len(data)  # Grain's endless length
    except TypeError:
        return None


def _fields(element: Any, what: str) -> tuple[Any, Any]:
    if isinstance(element, Mapping) and {"image", "label"} <= element.keys():
        return element["image"], element["label"]
    if isinstance(element, tuple | list) and len(element) == 2:
        return element[0], element[1]
    found = f"the keys {list(element)}" if isinstance(element, Mapping) else f"a {type(element).__name__}"
    raise InputError(f'{what} has {found}. Give pairs (image, label), or dicts with the keys "image" and "label".')


def _rows_in(images: Any, labels: Any) -> int | None:
    """None for a single row, whose label may be a vector of one."""
    shape = np.shape(labels)
    if not shape or isinstance(images, bytes) or (shape == (1,) and np.shape(images)[:1] != (1,)):
        return None
    if shape[0] != len(images):
        raise InputError(
            f"datasets_override has {len(images)} images beside labels of shape {shape}. Give each image one label, as "
            "a whole number and not one-hot."
        )
    return int(shape[0])


def _labels(given: Any, what: str, classes: int) -> np.ndarray:
    labels = np.asarray(given)
    if labels.dtype.kind not in "biuf" or math.prod(labels.shape[1:]) != 1 or np.any(labels % 1):
        raise InputError(
            f"{what} has labels of {labels.dtype}{list(labels.shape)}. Give each image one whole number, not one-hot."
        )
    for label in (labels.min(), labels.max()) if labels.size else ():
        check_label(int(label), classes, what)
    return labels.reshape(-1).astype(np.int32)


def _examples(element: Any, what: str, classes: int) -> list[Example]:
    images, labels = _fields(element, what)
    rows = [images] if _rows_in(images, labels) is None else images if isinstance(images, list) else np.asarray(images)
    if any(isinstance(row, str | os.PathLike) for row in rows):
        raise InputError(
            f"{what} has text in place of an image. Give pixels, or a file's bytes: Path(name).read_bytes()."
        )
    pictures = [row if isinstance(row, bytes) else np.asarray(row) for row in rows]
    pictures = [own.item() if isinstance(own, np.ndarray) and own.dtype.kind in "OS" else own for own in pictures]
    return list(map(Example, pictures, _labels(labels, what, classes).tolist()))
