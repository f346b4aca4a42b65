"""A pipeline of NumPy arrays with tf.data's meanings."""

from __future__ import annotations

import builtins
import itertools
import math
import numbers
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from instep.compiler.function import ITERATION
from instep.data import elements, stages
from instep.data.columns import Column, Rows
from instep.data.stages import Pass, Shuffle
from instep.errors import InputError
from instep.replica.stores import is_compiling

import numpy as np

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2

_Start = Callable[[Pass], Iterator[Any]]
_Size = float | None  # a count, math.inf, or None when only a pass can tell


class Dataset:
    """A sequence of elements that can be iterated many times. Each method returns a new dataset.

    An element is a NumPy array, or tuples and dicts of them. Start from `from_tensor_slices`, `from_tensors`,
    `from_generator`, `range` or `zip`.
    """

    def __init__(self, start: _Start, size: _Size, shuffles: Sequence[Shuffle] = (), columns: Any = None) -> None:
        self._start = start
        self._size = size
        self._shuffles = tuple(shuffles)
        # While there are columns, the pipeline moves indices into them, and rows are read at the end.
        self._columns = columns

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """Each row of the arrays in `tensors`. The arrays are not copied. A list's rows may differ in length."""
        arrays = elements.map_arrays(elements.to_rows, tensors)
        shapes = [array.shape for array in elements.arrays_of(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise InputError(f"from_tensor_slices got shapes {shapes}. Give arrays with the same number of rows.")
        rows = shapes[0][0]
        columns = elements.map_arrays(lambda array: Column(array.__getitem__, rows), arrays)
        dataset = Dataset(lambda _: iter(range(rows)), rows, columns=columns)
        # Rows of unequal length can be read only one by one.
        return (
            dataset._on_elements(iter, rows) if any(a.dtype == object for a in elements.arrays_of(arrays)) else dataset
        )

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        """The one element `tensors`."""
        element = elements.to_element(tensors)
        return Dataset(lambda _: iter([element]), 1)

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]], *, args: Sequence[Any] = (), output_signature: Any = None
    ) -> Dataset:
        """What `generator(*args)` yields. `output_signature` sets each array's dtype and checks its shape."""
        if not callable(generator):
            raise InputError(
                f"from_generator got {generator!r}. Give the function itself, so that each pass can call it."
            )

        def convert(value: Any) -> Any:
            return elements.to_element(value) if output_signature is None else elements.conform(value, output_signature)

        return Dataset(lambda _: map(convert, generator(*args)), None)

    @staticmethod
    def range(*args: int) -> Dataset:
        """The int64 numbers of Python's `range(*args)`."""
        values = builtins.range(*args)
        return Dataset(lambda _: map(np.int64, values), len(values))

    @staticmethod
    def zip(*datasets: Any) -> Dataset:
        """One element of each dataset at a time, nested as they are, until the shortest ends."""
        nesting = datasets[0] if len(datasets) == 1 else datasets
        parts = elements.arrays_of(nesting)
        if not parts or not all(isinstance(part, Dataset) for part in parts):
            raise InputError(f"zip got {nesting!r}. Give datasets, in a tuple or a dict.")

        def nest(values: Iterable[Any]) -> Any:
            remaining = iter(values)
            return elements.map_arrays(lambda _: next(remaining), nesting)

        sizes = [part._size for part in parts]
        return Dataset(
            lambda at: map(nest, zip(*(part._elements(at) for part in parts), strict=False)),
            None if None in sizes else min(sizes),
            list(dict.fromkeys(shuffle for part in parts for shuffle in part._shuffles)),
        )

    def map(self, map_func: Callable[..., Any], num_parallel_calls: int | None = None) -> Dataset:
        """`map_func` of each element, in order. A tuple is unpacked. `num_parallel_calls` counts threads."""
        threads = 1 if num_parallel_calls is None else _count("num_parallel_calls", num_parallel_calls, 1, AUTOTUNE)
        threads = (os.cpu_count() or 1) if threads == AUTOTUNE else threads

        def apply(element: Any) -> Any:
            result = elements.call_with(map_func, element)
            return elements.to_element(tuple(result) if isinstance(result, list) else result)

        if threads == 1:
            return self._on_elements(lambda items: map(apply, items), self._size)
        return self._on_elements(lambda items: stages.mapped_in_threads(apply, items, threads), self._size)

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true. A tuple is unpacked."""
        return self._on_elements(lambda items: (item for item in items if elements.call_with(predicate, item)), None)

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True) -> Dataset:
        """Draw elements at random from a buffer of `buffer_size`. A buffer as large as the data mixes all of it.

        Without a `seed`, the order follows `keras.utils.set_random_seed`. On several workers it is the chief's.
        """
        shuffle = Shuffle(
            _count("buffer_size", buffer_size, 1),
            random.getrandbits(63) if seed is None else int(seed),
            reshuffle_each_iteration,
        )
        return Dataset(
            lambda at: shuffle.mix(self._start(at), at), self._size, (*self._shuffles, shuffle), self._columns
        )

    def repeat(self, count: int | None = None) -> Dataset:
        """The elements `count` times over, or for ever."""
        times = math.inf if count is None or _count("count", count, 0, -1) == -1 else count
        if not times or self._size == 0:
            size: _Size = 0
        else:
            size = math.inf if times == math.inf else self._size and self._size * times

        def start(at: Pass) -> Iterator[Any]:
            return stages.repeated(self._start, at, itertools.count() if times == math.inf else range(int(times)))

        return Dataset(start, size, self._shuffles, self._columns)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Stack `batch_size` elements at a time. The size is global: the replicas share each batch."""
        size = self._batches(batch_size, drop_remainder)
        join = elements.stack if self._columns is None else np.array
        return self._on_items(lambda items: map(join, stages.grouped(items, batch_size, drop_remainder)), size)

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> Dataset:
        """`batch`, with arrays padded to the batch's largest or to `padded_shapes`, by 0 or `padding_values`."""

        def stage(items: Iterator[Any]) -> Iterator[Any]:
            for group in stages.grouped(items, batch_size, drop_remainder):
                yield elements.pad_and_stack(group, padded_shapes, padding_values)

        return self._on_elements(stage, self._batches(batch_size, drop_remainder))

    def take(self, count: int) -> Dataset:
        """The first `count` elements, or all for -1."""
        if _count("count", count, 0, -1) == -1:
            return self
        return self._on_items(lambda items: itertools.islice(items, count), self._size and min(self._size, count))

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements, or none for -1."""
        if _count("count", count, 0, -1) == -1:
            return self.take(0)
        size = self._size and max(self._size - count, 0)
        return self._on_items(lambda items: itertools.islice(items, count, None), size)

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`-th element, starting at `index`."""
        if _count("index", index, 0) >= _count("num_shards", num_shards, 1):
            raise InputError(f"index is {index}, and there are {num_shards} shards. Count them from 0.")
        size = self.skip(index)._batches(num_shards, drop_remainder=False)
        return self._on_items(lambda items: itertools.islice(items, index, None, num_shards), size)

    def cache(self) -> Dataset:
        """Keep the elements in memory from the first complete pass on."""
        complete: list[list[Any]] = []

        def start(at: Pass) -> Iterator[Any]:
            if complete:
                yield from complete[0]
                return
            seen = []
            for item in self._start(at):
                seen.append(item)
                yield item
            complete[:] = [seen]

        return Dataset(start, self._size, self._shuffles, self._columns)

    def prefetch(self, buffer_size: int) -> Dataset:
        """Prepare up to `buffer_size` elements ahead, in a thread. AUTOTUNE means 2."""
        ahead = 2 if _count("buffer_size", buffer_size, 0, AUTOTUNE) == AUTOTUNE else buffer_size
        return self._on_items(lambda items: stages.read_ahead(items, ahead), self._size) if ahead else self

    def cardinality(self) -> int:
        """The number of elements, INFINITE_CARDINALITY or UNKNOWN_CARDINALITY."""
        if self._size is None:
            return UNKNOWN_CARDINALITY
        return INFINITE_CARDINALITY if self._size == math.inf else int(self._size)

    def as_numpy_iterator(self) -> Iterator[Any]:
        """The same as `iter(dataset)`."""
        return iter(self)

    def __iter__(self) -> Iterator[Any]:
        if is_compiling():
            raise RuntimeError(ITERATION)
        return self._elements(Pass.start(self._shuffles))

    def __len__(self) -> int:
        if self.cardinality() < 0:
            raise TypeError(f"The dataset's length is {'unknown' if self._size is None else 'infinite'}.")
        return self.cardinality()

    def __bool__(self) -> bool:
        return True

    def _elements(self, at: Pass) -> Iterator[Any]:
        return self._start(at) if self._columns is None else map(self._read, self._start(at))

    def _read(self, indices: Any) -> Any:
        return elements.map_arrays(lambda column: column.read(indices), self._columns)

    def _on_items(self, stage: Callable[[Iterator[Any]], Iterator[Any]], size: _Size) -> Dataset:
        """Add a stage that works on indices as well as on elements."""
        return Dataset(lambda at: stage(self._start(at)), size, self._shuffles, self._columns)

    def _on_elements(self, stage: Callable[[Iterator[Any]], Iterator[Any]], size: _Size) -> Dataset:
        return Dataset(lambda at: stage(self._elements(at)), size, self._shuffles)

    def _batches(self, batch_size: int, drop_remainder: bool) -> _Size:
        _count("batch_size", batch_size, 1)
        if self._size is None or self._size == math.inf:
            return self._size
        return (self._size + (0 if drop_remainder else batch_size - 1)) // batch_size


def shuffles_of(dataset: Dataset) -> Sequence[Shuffle]:
    """The pipeline's shuffles, whose seeds and passes the workers must share."""
    return dataset._shuffles


def only_selects_rows(dataset: Dataset) -> bool:
    """Whether a pass runs none of the user's code, so that nobody can tell how far ahead it is."""
    return dataset._columns is not None


def unread_batches(dataset: Dataset) -> Iterator[Any]:
    """A pass in which batches that come straight from arrays hold `Rows`."""
    for item in dataset._start(Pass.start(dataset._shuffles)):
        if dataset._columns is None:
            yield item
        elif np.ndim(item):
            yield elements.map_arrays(lambda column: Rows(column, item), dataset._columns)  # noqa: B023
        else:
            yield dataset._read(item)


def _count(name: str, value: Any, least: int, special: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or (int(value) < least and value != special):
        raise InputError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    return int(value)
