"""Datasets and iterators that give each replica its piece of a batch."""

import abc
import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from instep.base import observer
from instep.base.adapters.keras_state import is_compiling
from instep.base.errors import ITERATION, InputError, OutOfRangeError
from instep.base.host_arrays import check_values
from instep.data.elements import ArraySpec
from instep.data.position import Cursor, Resumable, Source
from instep.engine.replicas.eager import EagerBackend
from instep.engine.replicas.values import HostPieces, mark_batch
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.training.input.pieces import Pieces

import jax
import jax.numpy as jnp
import numpy as np

# A step on a CPU empties its caches, so Python that runs once between steps is several times slower than in a burst.
BURST_STEPS = 32
BURST_VALUES = 2**19  # for one replica
_END = "The iterator has ended. Make a new one with iter(dataset), or call get_next_as_optional."


@dataclass(frozen=True)
class OptionalValue:
    """The next element of an iterator, or the fact that there is none."""

    _elements: tuple[Any, ...]

    def has_value(self) -> bool:
        """Whether there was an element."""
        return bool(self._elements)

    def get_value(self) -> Any:
        """The element."""
        if not self._elements:
            raise InputError("The iterator had ended, so there is no value. Check has_value() first.")
        return self._elements[0]


class DistributedIterator(Resumable):
    """One pass over a distributed dataset. It ends at the same step on all workers."""

    def __init__(
        self, dataset: "DistributedDataset", steps_per_run: int | None, on_host: bool, works_ahead: bool
    ) -> None:
        self.steps_per_run = steps_per_run
        self._dataset, self._group, self._on_host = dataset, dataset.group, on_host
        self._cursor = dataset.passes.open()
        self._steps = dataset.steps(self._cursor)
        self._burst = BURST_STEPS if works_ahead else 1
        self._ahead: collections.deque[Any] = collections.deque()
        self._last: list[Any] = []  # the arrays of the latest element
        self._spec: Any = None

    def __iter__(self) -> "DistributedIterator":
        return self

    def __next__(self) -> Any:
        if is_compiling():
            raise RuntimeError(ITERATION)
        context.check_entry(self._group, "An iterator")
        if not self._look_ahead():
            self._cursor.has_ended = True
            raise OutOfRangeError(_END)
        self._cursor.ahead -= 1
        return self._ahead.popleft()

    def get_state(self) -> dict[str, Any]:
        """The position, as JSON."""
        return self._cursor.get_state()

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Go to a position."""
        self._cursor.set_state(state, accept_data_change)
        self._steps = self._dataset.steps(self._cursor)
        self._ahead.clear()

    def get_next(self) -> Any:
        """The next element. At the end it raises OutOfRangeError, which is a StopIteration."""
        return next(self)

    def get_next_as_optional(self) -> OptionalValue:
        """The next element, with no error at the end."""
        try:
            return OptionalValue((next(self),))
        except OutOfRangeError:
            return OptionalValue(())

    @property
    def element_spec(self) -> Any:
        """An `ArraySpec` for each array of the first element."""
        if self._spec is None and not self._look_ahead():
            raise InputError("The dataset has no elements, so it has no element_spec.")
        return self._spec

    def _look_ahead(self) -> bool:
        if self._ahead:
            return True
        # A compiled function took these arrays of the last element, so it will take those of the next.
        wanted = [isinstance(leaf, HostPieces) and leaf.on_devices is not None for leaf in self._last]
        with self._group.workers.joint_work():
            values = 0
            for step in itertools.islice(self._steps, self._burst):
                if self._spec is None:
                    self._spec = step.structure.unflatten(_spec(pieces[0]) for pieces in step.pieces)
                self._last = list(map(self._wrap, step.pieces, step.shapes))
                for leaf in itertools.compress(self._last, wanted):
                    if leaf.stackable():
                        leaf.stacked()
                self._ahead.append(step.structure.unflatten(self._last))
                self._cursor.ahead += 1
                values += sum(math.prod(shapes[0]) for shapes in step.shapes)
                if values > BURST_VALUES:
                    break
        return bool(self._ahead)

    def _wrap(self, pieces: list[np.ndarray], shapes: Any) -> Any:
        for piece in () if self._on_host else pieces:
            check_values(piece)
        if self._group.size > 1:
            backend = EagerBackend(self._group)
            return HostPieces(backend, backend.local_parts(pieces), shapes, self._on_host)
        if self._on_host or pieces[0].dtype.kind in "OUSM":
            return pieces[0]
        with jax.default_device(self._group.devices[0]):
            array = jnp.asarray(pieces[0])
        return mark_batch(array, self._group) if array.ndim and self._group.parallelism.needs_rows else array


class DistributedDataset(Resumable):
    """Each element has the structure of a batch, with a PerReplica in place of each array."""

    def __init__(
        self, group: ReplicaGroup, passes: Source, steps_per_run: int | None, on_host: bool, works_ahead: bool = False
    ) -> None:
        self.group, self.passes = group, passes
        self._settings = (steps_per_run, on_host, works_ahead)
        self._started: DistributedIterator | None = None

    def steps(self, cursor: Cursor) -> Iterator[Pieces]:
        """One of `passes`, on the host."""
        return observer.current.distributed_pass(self, self._read(cursor))

    @abc.abstractmethod
    def _read(self, cursor: Cursor) -> Iterator[Pieces]: ...

    def get_state(self) -> dict[str, Any]:
        """The position of the pass that is under way, and the state of the shuffles, as JSON."""
        return self.passes.position()

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        """Have the next pass be the rest of that one, and the later ones follow as they would have."""
        self._started = None
        self.passes.go_to(state, accept_data_change)

    def __iter__(self) -> DistributedIterator:
        if is_compiling():
            raise RuntimeError(ITERATION)
        iterator, self._started = self._started, None
        return iterator or DistributedIterator(self, *self._settings)

    @property
    def element_spec(self) -> Any:
        """An `ArraySpec` for each array of the first element. That element still begins the next pass."""
        self._started = iter(self)
        return self._started.element_spec

    def reduce(self, initial_state: Any, reduce_func: Callable[[Any, Any], Any]) -> Any:
        """The last state of `state = reduce_func(state, element)` over one pass."""
        for element in self:
            initial_state = reduce_func(initial_state, element)
        return initial_state


def check_source(source: Any, what: str) -> None:
    """Refuse what is plainly no dataset."""
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | dict | np.ndarray | jax.Array):
        raise InputError(
            f"{what} is a {type(source).__name__}, and must be a dataset of batches. For arrays, use "
            "instep.data.Dataset.from_tensor_slices((x, y)).batch(size)."
        )


def _spec(piece: np.ndarray) -> ArraySpec:
    dtype = piece.dtype if piece.dtype.kind in "OUSM" else jax.dtypes.canonicalize_dtype(piece.dtype)
    return ArraySpec((None, *piece.shape[1:]) if piece.ndim else (), dtype)
