"""A pipeline of NumPy arrays with tf.data's meanings."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from instep.base.adapters.keras_state import is_compiling
from instep.base.checks import whole_number
from instep.base.errors import ITERATION, InputError
from instep.cluster.resources import usable_threads
from instep.data import elements, stages
from instep.data.columns import Column
from instep.data.generators import Surroundings
from instep.data.options import Options, check_options
from instep.data.pipeline import Pipeline, PipelineSource
from instep.data.position import Elements, Resumable
from instep.data.stages import Cache, Pass, Shuffle, Size, Start

import numpy as np

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2


class Dataset(Resumable):
    """A sequence of elements that can be iterated many times. Each method returns a new dataset.

    An element is a NumPy array, or tuples and dicts of them. Start from `from_tensor_slices`, `from_tensors`,
    `from_generator`, `range` or `zip`.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        pipeline = dataclasses.replace(pipeline, settings=Surroundings(pipeline.makers).settings())
        self._pipeline, self._start, self._size = pipeline, pipeline.start, pipeline.size

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """Each row of the arrays in `tensors`. The arrays are not copied. A list's rows may differ in length."""
        arrays = elements.map_arrays(elements.to_rows, tensors)
        shapes = [array.shape for array in elements.arrays_of(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise InputError(f"from_tensor_slices got shapes {shapes}. Give arrays with the same number of rows.")
        rows = shapes[0][0]
        columns = elements.map_arrays(Column.of, arrays)
        dataset = Dataset(
            Pipeline(
                lambda _, skip: iter(range(skip, rows)),
                rows,
                f"{rows} rows",
                columns=columns,
                origins=tuple(elements.arrays_of(columns)),
            )
        )
        # Rows of unequal length can be read only one by one.
        return dataset._as_elements() if any(a.dtype == object for a in elements.arrays_of(arrays)) else dataset

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        """The one element `tensors`."""
        element = elements.to_element(tensors)
        constants = tuple(Column.of(np.atleast_1d(array)) for array in elements.arrays_of(element))
        return Dataset(Pipeline(lambda _, skip: iter([element][skip:]), 1, "one element", constants=constants))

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

        def start(_: Pass, skip: int) -> Iterator[Any]:
            return map(convert, itertools.islice(elements.call(generator, *args), skip, None))

        return Dataset(
            Pipeline(start, None, "a generator", makers=(generator, args), draws_in_step=False, replays=True)
        )

    @staticmethod
    def range(*args: int) -> Dataset:
        """The int64 numbers of Python's `range(*args)`."""
        values = builtins.range(*args)
        description, choices = f"{len(values)} numbers", (f"from {values.start} by {values.step}",)
        return Dataset(
            Pipeline(lambda _, skip: map(np.int64, values[skip:]), len(values), description, choices=choices)
        )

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

        return Dataset(Pipeline.side_by_side([part._as_elements()._pipeline for part in parts], nest))

    def map(self, map_func: Callable[..., Any], num_parallel_calls: int | None = None) -> Dataset:
        """`map_func` of each element, in order. A tuple is unpacked. `num_parallel_calls` counts threads."""
        threads = 1 if num_parallel_calls is None else _count("num_parallel_calls", num_parallel_calls, 1, AUTOTUNE)
        threads = usable_threads() if threads == AUTOTUNE else threads

        def apply(element: Any) -> Any:
            result = elements.call_with(map_func, element)
            return elements.to_element(tuple(result) if isinstance(result, list) else result)

        read = self._as_elements(makers=(*self._pipeline.makers, map_func))
        if threads == 1:
            return read._then(lambda at, skip: map(apply, read._start(at, skip)))
        return read._in_threads(lambda at, skip: stages.mapped_in_threads(apply, read._start(at, skip), threads))

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true. A tuple is unpacked."""
        read = self._as_elements(makers=(*self._pipeline.makers, predicate), replays=True)
        test = functools.partial(elements.call_with, predicate)
        return read._reordered(
            lambda at, skip: itertools.islice(filter(test, read._start(at, 0)), skip, None), size=None, cycles=()
        )

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True) -> Dataset:
        """Draw elements at random from a buffer of `buffer_size`. A buffer as large as the data mixes all of it.

        Without a `seed`, the order follows `keras.utils.set_random_seed`. On several workers it is the chief's.
        """
        shuffle = Shuffle(
            _count("buffer_size", buffer_size, 1),
            random.getrandbits(63) if seed is None else int(seed),
            reshuffle_each_iteration,
            has_own_seed=seed is not None,
        )
        start = functools.partial(shuffle.mix, self._start, self._size)
        return self._reordered(start, shuffles=(*self._pipeline.shuffles, shuffle))._chosen(f"shuffle {buffer_size}")

    def repeat(self, count: int | None = None) -> Dataset:
        """The elements `count` times over, or for ever."""
        times = math.inf if count is None or _count("count", count, 0, -1) == -1 else count
        if not times or self._size == 0:
            size: Size = 0
        else:
            size = math.inf if times == math.inf else self._size and self._size * times
        is_cycle = times == math.inf and self.cardinality() > 0 and self._pipeline.description.endswith(" rows")
        cycles = (self.cardinality(),) if is_cycle else self._pipeline.cycles
        return self._then(functools.partial(stages.repeated, self._start, self._size, times), size=size, cycles=cycles)

    def batch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """Stack `batch_size` elements at a time. The size is global: the replicas share each batch."""
        return self._grouped(elements.stack if self._pipeline.columns is None else np.array, batch_size, drop_remainder)

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> Dataset:
        """`batch`, with arrays padded to the batch's largest or to `padded_shapes`, by 0 or `padding_values`."""
        return self._as_elements()._grouped(
            lambda group: elements.pad_and_stack(group, padded_shapes, padding_values), batch_size, drop_remainder
        )

    def take(self, count: int) -> Dataset:
        """The first `count` elements, or all for -1."""
        if _count("count", count, 0, -1) == -1:
            return self
        size = self._size and min(self._size, count)
        return self._then(lambda at, skip: itertools.islice(self._start(at, skip), max(count - skip, 0)), size=size)

    def skip(self, count: int) -> Dataset:
        """All but the first `count` elements, or none for -1."""
        if _count("count", count, 0, -1) == -1:
            return self.take(0)
        size = self._size and max(self._size - count, 0)
        return self._then(lambda at, skip: self._start(at, skip + count), size=size, cycles=())._chosen(f"skip {count}")

    def shard(self, num_shards: int, index: int) -> Dataset:
        """Every `num_shards`-th element, starting at `index`."""
        if _count("index", index, 0) >= _count("num_shards", num_shards, 1):
            raise InputError(f"index is {index}, and there are {num_shards} shards. Count them from 0.")
        size = self.skip(index)._batches(num_shards, drop_remainder=False)
        return self._reordered(
            lambda at, skip: itertools.islice(self._start(at, skip * num_shards + index), 0, None, num_shards),
            size=size,
            cycles=(),
        )._chosen(f"shard {index} of {num_shards}")

    def cache(self) -> Dataset:
        """Keep the elements in memory from the first complete pass on."""
        cache = Cache(self._start)
        return self._reordered(cache.items, caches=(*self._pipeline.caches, cache))

    def prefetch(self, buffer_size: int) -> Dataset:
        """Prepare up to `buffer_size` elements ahead, in a thread. AUTOTUNE means 2."""
        ahead = 2 if _count("buffer_size", buffer_size, 0, AUTOTUNE) == AUTOTUNE else buffer_size
        return self._in_threads(lambda at, skip: stages.read_ahead(self._start(at, skip), ahead)) if ahead else self

    def with_options(self, options: Options) -> Dataset:
        """The same elements. It raises for options that a dataset does not meet."""
        check_options(options)
        return self._then(self._start)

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
        return Elements(self._source.open(), self._pipeline.read)

    def __len__(self) -> int:
        if self.cardinality() < 0:
            raise TypeError(f"The dataset's length is {'unknown' if self._size is None else 'infinite'}.")
        return self.cardinality()

    def __bool__(self) -> bool:
        return True

    def get_state(self) -> dict[str, Any]:
        """The position of the pass that is under way, and the state of the shuffles, as JSON."""
        return self._source.position()

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Have the next pass be the rest of that one, and the later ones follow as they would have."""
        self._source.go_to(state, accept_data_change)

    @functools.cached_property
    def _source(self) -> PipelineSource:
        return PipelineSource(self._pipeline)

    def _then(self, start: Start, **changes: Any) -> Dataset:
        """Add a stage. One that works on indices as well as on elements can leave the columns unread."""
        return Dataset(dataclasses.replace(self._pipeline, start=start, **changes))

    def _chosen(self, choice: str) -> Dataset:
        """Note a setting that decides which rows come."""
        return self._then(self._start, choices=(*self._pipeline.choices, choice))

    def _reordered(self, start: Start, **changes: Any) -> Dataset:
        """Add a stage that holds items back, or drops them."""
        return self._then(start, draws_in_step=not self._pipeline.runs_code, **changes)

    def _in_threads(self, start: Start) -> Dataset:
        return self._reordered(start, has_threads=self._pipeline.runs_code)

    def _as_elements(self, **changes: Any) -> Dataset:
        return self._then(self._pipeline.elements, columns=None, **changes)

    def _grouped(self, join: Callable[[list[Any]], Any], batch_size: int, drop_remainder: bool) -> Dataset:
        def start(at: Pass, skip: int) -> Iterator[Any]:
            return map(join, stages.grouped(self._start(at, skip * batch_size), batch_size, drop_remainder))

        size = self._batches(batch_size, drop_remainder)
        description = f"{self._pipeline.description}, in batches of {batch_size}"
        may_end_short = self._pipeline.may_end_short or not (drop_remainder or size == math.inf)
        return self._then(start, size=size, description=description, may_end_short=may_end_short)

    def _batches(self, batch_size: int, drop_remainder: bool) -> Size:
        _count("batch_size", batch_size, 1)
        if self._size is None or self._size == math.inf:
            return self._size
        return (self._size + (0 if drop_remainder else batch_size - 1)) // batch_size


def passes_of(dataset: Dataset) -> PipelineSource:
    """The dataset's passes, for the parts of instep that feed replicas."""
    return dataset._source


def _count(name: str, value: Any, least: int, special: int | None = None) -> int:
    return -1 if isinstance(value, numbers.Integral) and value == special else whole_number(name, value, least)
