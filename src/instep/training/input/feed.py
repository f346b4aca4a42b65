"""Carry the batches of any Keras input to the replicas."""

import collections
import contextlib
import math
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from instep.base import observer
from instep.base.adapters import keras_data
from instep.base.errors import InputError
from instep.base.host_arrays import check_unmasked
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.data.columns import Column, Rows
from instep.data.dataset import Dataset, passes_of
from instep.data.foreign import AdapterSource, ArraySource
from instep.data.keras_input import ENDLESS, NO_ROWS, DatasetAdapter, for_a_step, has_rows, read_whole, rows_in
from instep.data.position import Cursor, Source
from instep.data.sameness import compare
from instep.engine.replicas.eager import EagerBackend
from instep.engine.replicas.values import HostPieces, Shapes
from instep.state.exchange import share_arrays
from instep.state.replica_group import ReplicaGroup
from instep.training.input.distributed import BURST_STEPS, BURST_VALUES
from instep.training.input.keras_adapters import OwnBatchesAdapter, example_of
from instep.training.input.pieces import Pieces, array_on_host, split_array
from instep.training.input.sameness import compared, own_share, share_seeds

import jax
import numpy as np

READING = "instep input"  # in a profiler's trace


class Batches:
    """One pass. A step takes placed batches; plain iteration gives host batches, from which Keras builds a model."""

    def __init__(
        self, batches: Iterator[Any], group: ReplicaGroup, cursor: Cursor | None = None, works_ahead: bool = False
    ) -> None:
        self._batches, self.cursor, self._works_ahead = batches, cursor, works_ahead
        self._burst = 1  # until a batch has shown its size
        self.taken = 0
        self._group, self._backend = group, EagerBackend(group)
        self._ready: collections.deque[tuple[Any]] = collections.deque()
        # A copy to an accelerator can run beside the step before it. The CPU has no copy to hide.
        self._depth = 1 if group.mesh.platform == "cpu" else 2

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Any:
        return read_whole(next(self._batches))

    def take(self, split: bool) -> tuple[Any] | None:
        """The next batch, in a tuple. With `split`, its rows are on the replicas. None is the end of the data."""
        began = time.perf_counter()
        with jax.profiler.TraceAnnotation(READING):
            wanted = self._depth + self._burst - 1 if len(self._ready) < self._depth else 0
            while len(self._ready) < wanted and (batch := next(self._batches, None)) is not None:
                self._ready.append((self._place(batch, split),))
        progress.now.reading += time.perf_counter() - began
        if self._works_ahead and self._ready and not self.taken:
            leaves = jax.tree.leaves(self._ready[0])
            shapes = [leaf.signature()[0][0] if isinstance(leaf, HostPieces) else leaf.shape for leaf in leaves]
            self._burst = min(BURST_VALUES // (sum(map(math.prod, shapes)) + 1) + 1, BURST_STEPS)
        if self.cursor is not None:
            self.cursor.has_ended, self.cursor.ahead = not self._ready, max(len(self._ready) - 1, 0)
        self.taken += bool(self._ready)
        return self._ready.popleft() if self._ready else None

    @staticmethod
    def own_rows(batch: Any) -> Any:
        """This worker's rows of a batch that `take` has split, on the host."""

        def join(leaf: Any) -> Any:
            return np.concatenate(leaf.on_host()) if isinstance(leaf, HostPieces) else leaf

        return jax.tree.map(join, batch)

    def _place(self, batch: Any, split: bool) -> Any:
        rows = rows_in(batch)

        def place(leaf: Any) -> Any:
            if split and has_rows(leaf) and len(leaf) == rows:
                return self._on_replicas(*split_array(leaf, self._group, _checked))
            whole = _checked(np.array(read_whole(leaf)))
            return whole.astype(jax.dtypes.canonicalize_dtype(whole.dtype), copy=False)

        return jax.tree.map(place, batch)

    def _on_replicas(self, pieces: list[np.ndarray], shapes: Shapes) -> HostPieces:
        value = HostPieces(self._backend, self._backend.local_parts(pieces), shapes, False)
        value.on_devices = self._group.mesh.stack(pieces, shapes)
        return value


class OwnPieces(Batches):
    """A pass in which each worker brings its own replicas' rows. The global batch is the pieces in replica order."""

    def __next__(self) -> Any:
        return example_of(next(self._batches))

    def _place(self, batch: Pieces, split: bool) -> Any:
        counts = {tuple(shape[0] if shape else -1 for shape in shapes) for shapes in batch.shapes}
        rows = next(iter(counts))
        if len(counts) > 1 or -1 in rows:
            raise InputError(
                f"Expected batches whose arrays have the same rows, received shapes {[s[0] for s in batch.shapes]}. "
                "Batch the dataset in the input function."
            )
        if not any(rows):
            raise InputError(NO_ROWS)
        if not split:
            return super()._place(self._joined(batch), split)
        checked = [list(map(_checked, pieces)) for pieces in batch.pieces]
        return batch.structure.unflatten(map(self._on_replicas, checked, batch.shapes))

    def _joined(self, batch: Pieces) -> Any:
        def join(pieces: list[np.ndarray]) -> np.ndarray:
            offers = share_arrays(self._group.workers, "the rows of a batch", [_numeric(np.concatenate(pieces))])
            return np.concatenate([array for (array,), _ in offers])

        return batch.structure.unflatten(map(join, batch.pieces))


class Input:
    """The passes of one of Keras's loops. `start` makes the next, or the rest of the one that it is given."""

    def __init__(self, source: Source, start: Callable[[Cursor | None], Batches]) -> None:
        self.source, self._start = source, start
        self._cursor: Cursor | None = None
        self._resumed: Cursor | None = None

    def __call__(self) -> Batches:
        batches, self._resumed = self._start(self._resumed), None
        self._cursor = batches.cursor
        return batches

    def record(self) -> None:
        """Training begins, and its position is going to be asked for."""
        self._cursor = None
        self.source.checksum()  # before a callback can change the arrays
        if isinstance(self.source, AdapterSource):
            self.source.record()

    def get_state(self, goes_on: bool) -> dict[str, Any]:
        """The position, as JSON. Unless the loop `goes_on` with the present pass, that is the start of the next."""
        return ((goes_on and (self._resumed or self._cursor)) or Cursor(self.source)).get_state()

    def set_state(self, state: dict[str, Any], accepts_change: bool) -> bool:
        """Have the next pass be the rest of that one. Return False if the data has no such position."""
        self._resumed = Cursor(self.source)
        return self._resumed.set_state(state, accepts_change)


def checked_validation_data(data: Any, steps: int | None) -> Any:
    """Refuse now what Keras would refuse after an epoch of training. To look at a generator would use it up."""
    if isinstance(data, types.GeneratorType):
        return _not_empty(data)
    with naming_validation_data():
        adapter = keras_data.adapter_for(data, steps)
        _check_length(adapter, steps)
        _checked_columns(adapter)
    return data


def _not_empty(batches: Iterator[Any]) -> Iterator[Any]:
    with naming_validation_data():
        if (first := next(batches, None)) is None:
            raise InputError(NO_ROWS)
    yield first
    for batch in batches:  # noqa: UP028 - `yield from` would close the user's generator when this one is dropped.
        yield batch


@contextlib.contextmanager
def naming_validation_data() -> Iterator[None]:
    """A block whose complaints are about that, and not about the training data."""
    try:
        yield
    except InputError as error:
        error.args = (f"validation_data cannot be used. {error}",)
        raise


def open_input(adapter: Any, steps: int | None, group: ReplicaGroup) -> Input:
    """Check a Keras data adapter, and return its passes."""
    workers = group.workers
    _check_length(adapter, steps)
    columns = _checked_columns(adapter)
    if isinstance(adapter, OwnBatchesAdapter):
        if adapter.dataset.group.mesh.by_rows != group.mesh.by_rows:
            raise InputError(
                f"The dataset is distributed by {adapter.dataset.group!r}, and this call runs on other replicas. Use "
                "the model's own strategy, and make the call on every worker."
            )

        def start(resumed: Cursor | None) -> Batches:
            cursor, pieces = adapter.steps(resumed)
            return OwnPieces(pieces, group, cursor)

        return Input(adapter.dataset.passes, start)
    if arrays := keras_data.Arrays.inside(adapter):
        if workers.count > 1:
            plan = f"in batches of {arrays.order[0]}, shuffle={arrays.order[1]}, steps={steps}"
            compare(workers, "the arrays", [*(column.fingerprint for column in jax.tree.leaves(columns)), plan])
        # A pass may outlast an epoch, at whose end a callback can change the arrays, or may draw between its batches.
        return _input(ArraySource(arrays, columns), iter, group, not steps and arrays.order[1] != "batch")

    own = adapter.dataset if isinstance(adapter, DatasetAdapter) else None
    compare(workers, "the dataset", [f"{adapter.num_batches} batches", f"steps={steps}"])
    share_seeds(own, workers)
    passes = 0

    def one_pass(cursor: Cursor) -> Iterator[Any]:
        nonlocal passes
        passes += 1
        batches = cursor if own is None else adapter.unread_batches(own_share(cursor, group))
        yield from agreed(batches, workers, passes == 1 and cursor.is_new, own)

    return _input(AdapterSource(adapter) if own is None else passes_of(own), one_pass, group)


def _input(
    source: Source, read: Callable[[Cursor], Iterator[Any]], group: ReplicaGroup, works_ahead: bool = False
) -> Input:
    def start(resumed: Cursor | None) -> Batches:
        cursor = resumed or source.open()
        return Batches(observer.current.keras_pass(source, group, read(cursor)), group, cursor, works_ahead)

    return Input(source, start)


def agreed(
    batches: Any, workers: ProcessGroup, must_have_rows: bool = False, dataset: Dataset | None = None
) -> Iterator[Any]:
    """The batches on the host, each compared with the other workers' before it is used."""
    on_host = (jax.tree.map(_on_host, batch, is_leaf=lambda leaf: hasattr(leaf, "shape")) for batch in batches)
    for batch in compared(on_host, workers, dataset):
        must_have_rows = False
        yield batch
    if must_have_rows:
        raise InputError(NO_ROWS)


def _check_length(adapter: Any, steps: int | None) -> None:
    if not steps and keras_data.is_endless(adapter):
        raise InputError(ENDLESS)
    if adapter.num_batches == 0:
        raise InputError(NO_ROWS)


def _checked_columns(adapter: Any) -> Any:
    """Those of Keras's arrays. What a step would refuse in them, or in a dataset's, is refused before the first."""
    if arrays := keras_data.Arrays.inside(adapter):
        for array in arrays.given():
            check_unmasked(array)
        columns = arrays.columns(lambda read: Column(read, arrays.rows))
    else:
        is_plain = isinstance(adapter, DatasetAdapter) and not keras_data.is_converted(adapter)
        pipeline = passes_of(adapter.dataset).pipeline if is_plain else None
        columns = pipeline.origins if pipeline and pipeline.columns is not None else ()
    for column in () if keras_data.keeps_wide_types() else jax.tree.leaves(columns):
        column.check()
    return columns


def _on_host(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Rows) else _numeric(array_on_host(leaf))  # type: ignore[arg-type]


def _checked(array: np.ndarray) -> Any:
    return for_a_step(_numeric(array))


def _numeric(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind in "OUSM":
        raise InputError(f"Expected numbers in a batch, received {array.dtype} values. Convert them before the model.")
    return array
