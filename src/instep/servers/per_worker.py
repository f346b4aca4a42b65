"""Datasets and iterators of which each worker has its own."""

import itertools
import random
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from instep.base.adapters import keras_data
from instep.base.adapters.keras_state import is_compiling
from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.data import elements
from instep.data.dataset import Dataset, passes_of
from instep.engine.taps import Tap
from instep.servers.payloads import Lasting

import jax

values: dict[int, Any] | None = None  # on a worker, its own, by number
_numbers = itertools.count()


class PerWorkerValues(Lasting):
    """As an argument of `schedule`, it becomes the value of the worker that runs the function.

    A worker makes its value when it first needs it, and so does one that replaces it.
    """

    def __init__(self, source: Any, release: Callable[[int], None]) -> None:
        self._source, self._number, self._release = source, next(_numbers), release
        weakref.finalize(self, release, self._number).atexit = False

    def _state(self) -> dict[str, Any]:
        return {"_source": self._source, "_number": self._number}

    def _own(self) -> Any:
        if values is None:
            raise RuntimeError(
                "Each worker has its own of this, and the coordinator has none. Give it to schedule as an argument, "
                "and take its elements in the function."
            )
        if self._number not in values:
            values[self._number] = self._make()
        return values[self._number]

    def _make(self) -> Any:
        raise NotImplementedError


class PerWorkerDataset(PerWorkerValues):
    """The result of `create_per_worker_dataset`. `iter` gives an iterator for each worker."""

    def __iter__(self) -> Any:
        return PerWorkerIterator(self, self._release) if values is None else iter(self._own())

    def _make(self) -> Any:
        dataset = elements.call(self._source)
        if not isinstance(dataset, Iterable):
            raise InputError(f"The dataset function returned a {type(dataset).__name__}. Return a dataset of batches.")
        # The coordinator may have made it, and so drawn the same seeds for all workers.
        for shuffle in passes_of(dataset).pipeline.shuffles if isinstance(dataset, Dataset) else ():
            shuffle.seed = shuffle.seed if shuffle.has_own_seed else random.getrandbits(63)
        for draws in passes_of(dataset).pipeline.draws if isinstance(dataset, Dataset) else ():
            draws.seed = None
        return dataset


class PerWorkerIterator(PerWorkerValues):
    """An `instep.function` that gets it may call `next` on it."""

    def __iter__(self) -> "PerWorkerIterator":
        return self

    def __next__(self) -> Any:
        if is_compiling():
            raise RuntimeError("A compiled function takes elements only from an iterator among its arguments. Pass it.")
        return next(self._own())

    def _make(self) -> Tap:
        return Tap(map(_checked, self._source._own()))


def _checked(element: Any) -> Any:
    for leaf in jax.tree.leaves(element):
        check_values(leaf)
    return element


def own_parts(arguments: Any) -> Any:
    """On a worker, the arguments with its own value in place of each PerWorkerValues."""
    return jax.tree.map(lambda leaf: leaf._own() if isinstance(leaf, PerWorkerValues) else leaf, arguments)


def _refuse_in_keras(dataset: PerWorkerValues, **_: Any) -> Any:
    raise InputError(
        "A per-worker dataset is for schedule. In Keras's loops the coordinator reads the data, so give them the "
        "dataset itself."
    )


keras_data.accept_input(PerWorkerValues, _refuse_in_keras)
