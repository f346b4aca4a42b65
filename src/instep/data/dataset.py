"""A pipeline of NumPy arrays with tf.data's meanings."""

from __future__ import annotations

import bisect
import builtins
import dataclasses
import functools
import itertools
import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from instep.base.adapters.generators import current
from instep.base.adapters.keras_state import is_compiling
from instep.base.checks import whole_number
from instep.base.errors import ITERATION, InputError
from instep.base.frames import warn
from instep.cluster.resources import usable_threads
from instep.data import deciding, elements, randomness, readers, refs, stages
from instep.data.columns import Column
from instep.data.draws import Draws
from instep.data.files import sources
from instep.data.generators import Surroundings
from instep.data.interleaving import Interleaving
from instep.data.options import Options, check_options
from instep.data.pipeline import Pipeline, PipelineSource
from instep.data.position import Elements, Resumable
from instep.data.processes import Processes
from instep.data.stages import Cache, Pass, Shuffle, Size, Start

import numpy as np

AUTOTUNE = -1
INFINITE_CARDINALITY = -1
UNKNOWN_CARDINALITY = -2
_DECIDED: dict[str, Any] = {"talks": True, "cycles": ()}  # of a stage that must see its elements
_CYCLE_LENGTH = 16  # tf.data takes the number of cores, so that its order depends on the machine.
_IN_A_GENERATOR = "Write it as a generator over this dataset, and give that to Dataset.from_generator."
_REPAIRS = {
    **dict.fromkeys(("scan", "take_while", "unique", "group_by_window", "choose_from_datasets"), _IN_A_GENERATOR),
    **dict.fromkeys(("snapshot", "save", "load"), "Use cache(), or write Parquet and read it with Dataset.from_files."),
    **dict.fromkeys(("ragged_batch", "sparse_batch"), "Use padded_batch."),
    "rejection_resample": "Filter each class, and join them with Dataset.sample_from_datasets.",
    "get_single_element": "Use next(iter(dataset)).",
    "options": "Give with_options an instep.data.Options().",
}


class Dataset(Resumable):
    """A sequence of elements that can be iterated many times. Each method returns a new dataset.

    An element is a NumPy array, a text, or tuples and dicts of them. Under a strategy each worker reads and maps only
    its own rows. The order is always kept, which both values of `deterministic` allow.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        if pipeline.settings is None and pipeline.makers and current.streams is None:
            pipeline = dataclasses.replace(pipeline, settings=Surroundings(pipeline.makers).settings())
        self._pipeline, self._start, self._size = pipeline, pipeline.start, pipeline.size
        self._reader = pipeline.reader

    @staticmethod
    def from_tensor_slices(tensors: Any) -> Dataset:
        """Each row of the arrays in `tensors`. The arrays are not copied. A list's rows may differ in length."""
        arrays = elements.map_arrays(elements.to_rows, tensors)
        shapes = [array.shape for array in elements.arrays_of(arrays)]
        if len({shape[:1] for shape in shapes}) != 1 or () in shapes:
            raise InputError(f"from_tensor_slices got shapes {shapes}. Give arrays with the same number of rows.")
        rows = shapes[0][0]
        columns = elements.map_arrays(Column.of, arrays)
        reader = readers.Table(columns, any(map(elements.is_ragged, elements.arrays_of(arrays))))
        return Dataset(Pipeline.of_rows(rows, f"{rows} rows", reader, origins=tuple(elements.arrays_of(columns))))

    @staticmethod
    def from_tensors(tensors: Any) -> Dataset:
        """The one element `tensors`."""
        element = elements.to_element(tensors)
        constants = tuple(Column.of(np.atleast_1d(array)) for array in elements.arrays_of(element))
        return Dataset(Pipeline.of_rows(1, "one element", readers.Called(lambda _: element), constants=constants))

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
            own = elements.to_element(value) if output_signature is None else elements.conform(value, output_signature)
            return elements.copy(own)  # The generator may refill its arrays before they are read.

        def start(_: Pass, skip: int) -> Iterator[Any]:
            return refs.numbered(map(convert, itertools.islice(elements.call(generator, *args), skip, None)), skip)

        return Dataset(
            Pipeline(start, None, "a generator", makers=(generator, args), draws_in_step=False, replays=True)
        )

    @staticmethod
    def from_source(
        source: Any, num_parallel_calls: int | None = None, *, use_multiprocessing: bool = False
    ) -> Dataset:
        """`source[i]` for each i below `len(source)`, as of a Hugging Face or a PyTorch dataset. It is a `map`."""
        if isinstance(source, str | bytes | Mapping) or not (
            hasattr(source, "__len__") and hasattr(source, "__getitem__")
        ):
            raise InputError(
                f"from_source got a {type(source).__name__}. Give something with a length and an index, such as one "
                "split of a dataset. For arrays use from_tensor_slices, and for a stream from_generator."
            )
        rows = Dataset(Pipeline.of_rows(len(source), f"{len(source)} rows", readers.Called(int)))
        return rows._mapped(source, _Item(source), num_parallel_calls, use_multiprocessing)

    @staticmethod
    def from_files(
        pattern: Any,
        *,
        columns: Sequence[str] | None = None,
        types: Mapping[str, Any] | None = None,
        format: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        column_names: Sequence[str] | None = None,
        use_quotes: bool = True,
    ) -> Dataset:
        """Each row of CSV, JSON Lines or Parquet files, as a dict. The files come in the order of their names.

        Args:
            pattern: A path with wildcards, or a list of them.
            columns: Those to read. By default all, which every file must then have.
            types: By column, "string" or a NumPy type, in place of the one that the first rows suggest.
            format: "csv", "jsonl" or "parquet", where the names do not tell.
            delimiter: That of CSV, where the header does not tell.
            decimal: "." or ",", where CSV's numbers do not tell.
            column_names: For CSV without a header.
            use_quotes: False for CSV whose quotes are plain text, as in many files with tabs.
        """
        dialect = {"delimiter": delimiter, "decimal": decimal, "column_names": column_names, "use_quotes": use_quotes}
        return Dataset(sources.rows_of(pattern, format, columns, types, **dialect))

    @staticmethod
    def list_files(file_pattern: Any, shuffle: bool | None = None, seed: int | None = None) -> Dataset:
        """The paths that match one pattern or several, in a new order each pass unless `shuffle` is False."""
        names = Dataset.from_tensor_slices(sorted(sources.matching(file_pattern)))
        return names.shuffle(len(names), seed) if shuffle or shuffle is None else names

    @staticmethod
    def range(*args: int) -> Dataset:
        """The int64 numbers of Python's `range(*args)`."""
        values = builtins.range(*args)
        reader, choices = readers.Called(lambda n: np.int64(values[n])), (f"from {values.start} by {values.step}",)
        return Dataset(Pipeline.of_rows(len(values), f"{len(values)} numbers", reader, choices=choices))

    @staticmethod
    def zip(*datasets: Any) -> Dataset:
        """One element of each dataset at a time, nested as they are, until the shortest ends."""
        nesting = datasets[0] if len(datasets) == 1 else datasets
        parts, twins, starts = _joined("zip", elements.arrays_of(nesting), "in a tuple or a dict")

        def nest(values: Iterable[Any]) -> Any:
            remaining = iter(values)
            return elements.map_arrays(lambda _: next(remaining), nesting)

        def start(at: Pass, skip: int) -> Iterator[Any]:
            return builtins.zip(*(own(at, skip) for own in starts), strict=False)

        sizes = [part.size for part in parts if part.size is not None]
        reader = readers.Zipped([part.reader for part in parts], twins, nest)
        return Dataset(
            Pipeline.of_parts(parts, start, min(sizes) if len(sizes) == len(parts) else None, reader, "beside")
        )

    @staticmethod
    def sample_from_datasets(
        datasets: Sequence[Dataset],
        weights: Sequence[float] | None = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = None,
    ) -> Dataset:
        """Each element from one of the datasets, which is drawn by its weight. One that has ended is left out.

        With a `seed` each pass draws alike, unless `rerandomize_each_iteration`.
        """
        parts, twins, starts = _joined("sample_from_datasets", datasets, "in a list")
        shares = np.ones(len(parts)) if weights is None else np.ravel(np.asarray(weights, object))
        is_number = all(isinstance(own, numbers.Real) and 0 <= float(own) < math.inf for own in shares)
        if len(shares) != len(parts) or not is_number or not shares.any():
            raise InputError(f"weights is {weights!r}. Give {len(parts)} numbers from 0 up, not all of them 0.")
        order = _shuffle(1, seed, seed is None if rerandomize_each_iteration is None else rerandomize_each_iteration)
        endless = [part.size == math.inf for part, share in builtins.zip(parts, shares, strict=True) if share]
        size = math.inf if (all if stop_on_empty_dataset else any)(endless) else None
        reader = readers.Either([part.reader for part in parts], twins)
        mixed = Dataset(Pipeline.of_parts(parts, starts[0], size, reader, "or"))
        sample = functools.partial(stages.sampled, starts, shares.astype(float), order, stop_on_empty_dataset)
        shuffles = (*mixed._pipeline.shuffles, order)
        return mixed._marking("sample", sample, shuffles=shuffles)._chosen(f"weights {shares.tolist()}")

    def concatenate(self, dataset: Dataset) -> Dataset:
        """This dataset's elements, and then that one's."""
        parts, twins, starts = _joined("concatenate", [self, dataset], "such as dataset.take(5)")
        sizes: list[Any] = [part.size for part in parts]
        size = math.inf if math.inf in sizes else None if None in sizes else sum(sizes)
        reader = readers.Either([part.reader for part in parts], twins)
        both = Dataset(Pipeline.of_parts(parts, starts[0], size, reader, "and then"))
        return both._marking("concatenate", functools.partial(stages.chained, lambda n: (starts[n], sizes[n]), 2))

    def enumerate(self, start: int = 0) -> Dataset:
        """Each element after its int64 number, in a tuple."""
        counter = Dataset.range(start, 2**63 - 1 + min(start, 0))
        return Dataset.zip(counter, self)._then(size=self._size, description=self._pipeline.description)

    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        *,
        use_multiprocessing: bool = False,
    ) -> Dataset:
        """`map_func` of each element. A tuple is unpacked. Its random numbers follow from the element and the pass.

        `num_parallel_calls` counts threads, or with `use_multiprocessing` processes.
        """
        _check_order(deterministic)
        return self._mapped(map_func, _Converted(map_func), num_parallel_calls, use_multiprocessing)

    def flat_map(self, map_func: Callable[..., Dataset]) -> Dataset:
        """The elements of the dataset that `map_func` makes of each element."""
        return self.interleave(map_func, 1)

    def interleave(
        self,
        map_func: Callable[..., Dataset],
        cycle_length: int | None = None,
        block_length: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Dataset:
        """As `flat_map`, from `cycle_length` datasets in turn, by default 16, and `block_length` elements at a time."""
        _check_order(deterministic)
        cycle = AUTOTUNE if cycle_length is None else _count("cycle_length", cycle_length, 1, AUTOTUNE)
        lengths = _CYCLE_LENGTH if cycle == AUTOTUNE else cycle, _count("block_length", block_length or 1, 1)

        def pipeline_of(element: Any) -> Pipeline:
            if not isinstance(made := elements.call_with(map_func, element), Dataset):
                raise InputError(f"The function gave a {type(made).__name__}. Return a Dataset, or use map.")
            return made._pipeline

        made = self._mapped(map_func, pipeline_of, num_parallel_calls)
        datasets = made._reader
        assert isinstance(datasets, readers.Mapped)
        return made._marking(
            "interleave",
            lambda name, at, skip: Interleaving(self._start, datasets, *lengths, name).start(at, skip),
            reader=readers.Called(refs.element_of, is_work=True),
            size=math.inf if self._size == math.inf else None,
            **_DECIDED,
        )._chosen(f"interleave {lengths}")

    def filter(self, predicate: Callable[..., Any]) -> Dataset:
        """The elements for which `predicate` is true. A tuple is unpacked."""
        tested, test = self._testing(predicate)

        def work(ref: Any, at: Pass) -> tuple[list[Any], None]:
            element, is_kept = test(ref, at)
            return [element] * bool(is_kept), None

        if self._reader.is_work or self._pipeline.talks:
            return tested._expanded("filter", work, deciding.ROWS_AT_ONCE)
        reader = readers.Either([self._reader], [0])  # A worker reads such rows sooner than it is sent them.
        return tested._expanded("filter", work, deciding.ROWS_AT_ONCE, lambda made: [(0, made.ref)] * made.size, reader)

    def ignore_errors(self, log_warning: bool = False) -> Dataset:
        """The elements that no function fails on. A damaged file is still an error."""

        def forgive(error: Exception) -> None:
            if log_warning:
                warn(f"An element is left out, for {type(error).__name__}: {error}")

        kept = self._expanded(
            "ignore_errors", lambda ref, at: ([self._reader.read(ref, at)], None), deciding.ROWS_AT_ONCE
        )
        return kept._then(lambda at, skip: kept._start(at._replace(forgive=forgive), skip))

    def unbatch(self) -> Dataset:
        """Each row of each element."""
        rows = self._expanded("unbatch", lambda ref, at: (deciding.RowsOf(self._reader.read(ref, at)), None), 1)
        return rows._then(
            size=self._size if self._size == math.inf else None, batched=max(self._pipeline.batched - 1, 0)
        )

    def shuffle(self, buffer_size: int, seed: int | None = None, reshuffle_each_iteration: bool = True) -> Dataset:
        """Draw elements at random from a buffer of `buffer_size`. A buffer as large as the data mixes all of it.

        Without a `seed`, the order follows `keras.utils.set_random_seed`. On several workers it is the chief's.
        """
        shuffle = _shuffle(_count("buffer_size", buffer_size, 1), seed, reshuffle_each_iteration)
        return self._marking(
            "shuffle",
            lambda name, at, skip: shuffle.mix(self._start, self._size, at, skip, name),
            shuffles=(*self._pipeline.shuffles, shuffle),
        )._chosen(f"shuffle {buffer_size}")

    def repeat(self, count: int | None = None) -> Dataset:
        """The elements `count` times over, or for ever."""
        times = math.inf if count is None or _count("count", count, 0, -1) == -1 else count
        if not times or self._size == 0:
            size: Size = 0
        else:
            size = math.inf if times == math.inf else self._size and self._size * times
        is_cycle = times == math.inf and self.cardinality() > 0 and self._pipeline.description.endswith(" rows")
        cycles = (self.cardinality(),) if is_cycle else self._pipeline.cycles

        def round_of(number: int) -> tuple[Start, Size]:
            return lambda at, skip: self._start(at.repeat(number), skip), self._size

        chain = functools.partial(stages.chained, round_of, times)
        return self._marking("repeat", chain, size=size, cycles=cycles, reader=readers.Repeated(self._reader))

    def batch(
        self,
        batch_size: int,
        drop_remainder: bool = False,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
    ) -> Dataset:
        """Stack `batch_size` elements at a time. The size is global: the replicas share each batch."""
        _check_order(deterministic)
        threads = max(self._pipeline.threads, _threads(num_parallel_calls))
        return self._grouped(None, batch_size, drop_remainder)._then(threads=threads)

    def rebatch(self, batch_size: int, drop_remainder: bool = False) -> Dataset:
        """The same rows, in batches of another size."""
        return self.unbatch().batch(batch_size, drop_remainder)

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_remainder: bool = False
    ) -> Dataset:
        """`batch`, with arrays padded to the batch's largest or to `padded_shapes`, by 0 or `padding_values`."""
        join = functools.partial(elements.pad_and_stack, shapes=padded_shapes, values=padding_values)
        return self._grouped(join, batch_size, drop_remainder)

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[..., Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_remainder: bool = False,
    ) -> Dataset:
        """`padded_batch` of elements of like lengths. A bucket has those from one boundary to just below the next.

        `pad_to_bucket_boundary` pads to the most that a bucket takes, so that each compiles once.
        """
        bounds = [_count("A boundary", own, 0) for own in bucket_boundaries]
        sizes = [_count("A batch size", own, 1) for own in bucket_batch_sizes]
        if len(sizes) != len(bounds) + 1 or bounds != sorted(set(bounds)):
            raise InputError(
                f"The boundaries are {bounds}, and the sizes {sizes}. Give rising ones, and one size more."
            )
        measured, measure = self._testing(element_length_func)

        def work(ref: Any, at: Pass) -> tuple[list[Any], int]:
            element, length = measure(ref, at)
            if pad_to_bucket_boundary:
                elements.check_bounded(element, int(length), max(bounds, default=0), padded_shapes)
            return [element], bisect.bisect(bounds, int(length))

        def reader_for(bound: int | None) -> readers.Reader:
            longest = bound - 1 if bound is not None and pad_to_bucket_boundary else None
            join = functools.partial(
                elements.pad_and_stack, shapes=padded_shapes, values=padding_values, longest=longest
            )
            return readers.Batched(readers.GIVEN, None if no_padding else join)

        return measured._marking(
            "buckets",
            functools.partial(deciding.bucketed, self._start, work, sizes, drop_remainder),
            reader=readers.Either(list(builtins.map(reader_for, [*bounds, None])), [0] * len(sizes)),
            size=self._size if self._size == math.inf else None,
            batched=self._pipeline.batched + 1,
            may_end_short=not (drop_remainder or self._size == math.inf),
            **_DECIDED,
        )._chosen(f"buckets {bounds} of {sizes}")

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_remainder: bool = False) -> Dataset:
        """Runs of `size` elements, as datasets. Give it to `flat_map`, as in `flat_map(lambda w: w.batch(size))`."""
        span = (_count("size", size, 1) - 1) * _count("stride", stride, 1) + 1
        step = size if shift is None else _count("shift", shift, 1)
        count = self.skip(span - 1 if drop_remainder else 0)._batches(step, drop_remainder=False)
        return self._then(
            lambda at, skip: stages.windows(self._start(at, skip * step), size, step, stride, drop_remainder),
            reader=readers.Windowed(self._reader, Dataset.from_tensor_slices),
            size=count,
            cycles=(),
        )._chosen(f"windows {size} {step} {stride}")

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
        return self._then(
            lambda at, skip: itertools.islice(self._start(at, skip * num_shards + index), 0, None, num_shards),
            size=size,
            cycles=(),
        )._chosen(f"shard {index} of {num_shards}")

    def cache(self, filename: str = "") -> Dataset:
        """Keep the elements of the first pass in memory, in its order."""
        if filename:
            raise InputError(
                f"cache got the file {filename!r}, and keeps elements only in memory. Use cache(), or write them once "
                "as Parquet and read that with Dataset.from_files."
            )
        own = self._pipeline
        cache = Cache(self._start, own.talks or own.replays, own.talks, (*own.shuffles, *own.draws))
        return self._then(cache.items, reader=readers.Cached(self._reader, cache), caches=(*own.caches, cache))

    def prefetch(self, buffer_size: int) -> Dataset:
        """Have a thread run the whole pipeline up to `buffer_size` elements ahead. AUTOTUNE means 2."""
        ahead = 2 if _count("buffer_size", buffer_size, 0, AUTOTUNE) == AUTOTUNE else buffer_size
        return self._then(ahead=max(self._pipeline.ahead, ahead))

    def apply(self, transformation_func: Callable[[Dataset], Dataset]) -> Dataset:
        """`transformation_func(self)`."""
        if not isinstance(made := transformation_func(self), Dataset):
            raise InputError(f"The function gave a {type(made).__name__}. Return a Dataset, or use map.")
        return made

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """The last state of `state = reduce_func(state, element)` over one pass."""
        return functools.reduce(reduce_func, self, initial_state)

    @functools.cached_property
    def element_spec(self) -> Any:
        """The `shape` and the `dtype` of each array of the first element. A number of rows is None."""
        own = dataclasses.replace(self._pipeline, threads=1, ahead=0)
        self._source.prepare()
        with randomness.unchanged(self._source.generators):
            first = next(own.elements(Pass(dict.fromkeys(self._source.seeded, 1)), 0), None)
        if first is None:
            raise InputError("The dataset has no elements, so it has no element_spec.")
        return elements.map_arrays(functools.partial(elements.spec_of, batched=own.batched), first)

    def with_options(self, options: Options) -> Dataset:
        """The same elements. It raises for options that a dataset does not meet."""
        check_options(options)
        return self._then()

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

    def __getattr__(self, name: str) -> NoReturn:
        repair = f" {_REPAIRS[name]}" if name in _REPAIRS else ""
        raise AttributeError(f"instep.data.Dataset has no {name}.{repair}", name=name, obj=self)

    def get_state(self) -> dict[str, Any]:
        """The position of the pass that is under way, and the state of the shuffles, as JSON."""
        return self._source.position()

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Have the next pass be the rest of that one, and the later ones follow as they would have."""
        self._source.go_to(state, accept_data_change)

    @functools.cached_property
    def _source(self) -> PipelineSource:
        return PipelineSource(self._pipeline)

    def _then(self, start: Start | None = None, **changes: Any) -> Dataset:
        """Add a stage, or change what is known."""
        return Dataset(dataclasses.replace(self._pipeline, start=start or self._start, **changes))

    def _chosen(self, choice: str) -> Dataset:
        """Note a setting that decides which rows come."""
        return self._then(choices=(*self._pipeline.choices, choice))

    def _marking(self, kind: str, start: Callable[[str, Pass, int], Iterator[Any]], **changes: Any) -> Dataset:
        """Add a stage that leaves landmarks, under the name that it gets."""
        depth = self._pipeline.depth
        return self._then(functools.partial(start, f"{kind} {depth}"), depth=depth + 1, **changes)

    def _mapped(
        self, maker: Any, function: Callable[[Any], Any], calls: int | None, in_processes: bool = False
    ) -> Dataset:
        """Add a `function` of the element, which calls the user's `maker`."""
        own, threads = self._pipeline, _threads(AUTOTUNE if in_processes and calls is None else calls)
        if not callable(maker) and not isinstance(function, _Item):
            raise InputError(f"The dataset got {maker!r} in place of a function. Give the function itself.")
        if in_processes and current.streams is not None:
            raise InputError("Each dataset of a flat_map or interleave would start processes. Put that map after it.")
        draws = Draws(maker, is_parallel=calls is not None)
        processes = Processes(draws, function, threads) if in_processes else None
        return self._then(
            reader=readers.Mapped(self._reader, function, draws, len(own.draws), processes),
            draws=(*own.draws, draws),
            threads=max(own.threads, threads),
            makers=(*own.makers, maker),
            settings=None,
        )

    def _testing(self, function: Callable[..., Any]) -> tuple[Dataset, Callable[[Any, Pass], tuple[Any, Any]]]:
        """A dataset that knows of the function, and the way to an element with the function's value of it."""
        tested = self._mapped(function, functools.partial(elements.call_with, function), None)
        mapped = tested._reader
        assert isinstance(mapped, readers.Mapped)

        def test(ref: Any, at: Pass) -> tuple[Any, Any]:
            element = self._reader.read(ref, at)
            return element, mapped.apply(element, ref, at)

        return tested, test

    def _expanded(
        self, kind: str, work: deciding.Work, most: int, give: Any = deciding.Made.held, reader: Any = readers.GIVEN
    ) -> Dataset:
        start = functools.partial(deciding.expanded, self._start, work, give, most)
        return self._marking(kind, start, reader=reader, size=None, **_DECIDED)

    def _grouped(self, join: Callable[[list[Any], bool], Any] | None, batch_size: int, drop_remainder: bool) -> Dataset:
        own, size = self._pipeline, self._batches(batch_size, drop_remainder)
        return self._then(
            lambda at, skip: stages.grouped(self._start(at, skip * batch_size), batch_size, drop_remainder),
            reader=readers.Batched(self._reader, join),
            size=size,
            description=f"{own.description}, in batches of {batch_size}",
            may_end_short=own.may_end_short or not (drop_remainder or size == math.inf),
            batched=own.batched + 1,
            ahead=math.ceil(own.ahead / batch_size),
        )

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


def _threads(calls: int | None) -> int:
    threads = 1 if calls is None else _count("num_parallel_calls", calls, 1, AUTOTUNE)
    return usable_threads() if threads == AUTOTUNE else threads


def _check_order(deterministic: Any) -> None:
    if deterministic not in (None, True, False):
        raise InputError(f"deterministic is {deterministic!r}. Give True, False or None.")


def _shuffle(buffer_size: int, seed: int | None, reshuffle: bool) -> Shuffle:
    own = random.getrandbits(63) if seed is None else int(seed)
    return Shuffle(buffer_size, own, reshuffle, has_own_seed=seed is not None)


def _joined(method: str, datasets: Any, form: str) -> tuple[list[Pipeline], list[int], list[Start]]:
    """Their pipelines, for each how many before it have one of its functions, and the way to start each."""
    if not isinstance(datasets, Sequence) or not datasets or not all(isinstance(own, Dataset) for own in datasets):
        raise InputError(f"{method} got {datasets!r}. Give datasets, {form}.")
    parts = [own._pipeline for own in datasets]
    twins = [sum(not set(own.draws).isdisjoint(part.draws) for own in parts[:n]) for n, part in enumerate(parts)]
    return parts, twins, [lambda at, skip, n=n: parts[n].start(at.branch(n, twins[n]), skip) for n in range(len(parts))]  # type: ignore[misc]


@dataclasses.dataclass
class _Converted:
    function: Callable[..., Any]

    def __call__(self, element: Any) -> Any:
        result = elements.call_with(self.function, element)
        return elements.to_element(tuple(result) if isinstance(result, list) else result)


@dataclasses.dataclass
class _Item:
    source: Any

    def __call__(self, index: int) -> Any:
        return elements.copy(elements.to_element(elements.call(self.source.__getitem__, index)))
