"""Let a strategy's models take its distributed datasets."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from instep.base.adapters import keras_data
from instep.base.errors import InputError
from instep.data.columns import Column
from instep.data.dataset import Dataset
from instep.data.keras_input import ENDLESS, NO_ROWS, adapter_for, refuse_separate_targets, weigh
from instep.data.pipeline import Pipeline
from instep.data.position import Cursor
from instep.data.readers import Called
from instep.training.input.pieces import Pieces, map_step, to_host
from instep.training.input.sources import OwnBatches, SplitBatches

import jax
import numpy as np


class OwnBatchesAdapter(keras_data.DataAdapter):
    """The result of `distribute_datasets_from_function`, as Keras's loops see it."""

    batch_size = has_partial_batch = partial_batch_size = num_batches = None

    def __init__(self, dataset: OwnBatches, class_weight: Mapping[int, float] | None) -> None:
        self.dataset = dataset
        self.prepare: Callable[[Any], Any] = functools.partial(weigh, class_weight)
        self._started: tuple[Cursor, Iterator[Pieces]] | None = None

    def steps(self, resumed: Cursor | None = None) -> tuple[Cursor, Iterator[Pieces]]:
        """One pass."""
        started, self._started = self._started, None
        if started and not resumed:
            return started
        cursor = resumed or self.dataset.passes.open()
        return cursor, (map_step(self.prepare, step) for step in self.dataset.steps(cursor))

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        """The batch from which Keras builds a model. It still begins the next pass."""
        cursor, steps = self.steps()
        first = next(steps, None)
        if first is None:
            raise InputError(NO_ROWS)
        self._started = cursor, itertools.chain([first], steps)
        yield example_of(first)
        raise InputError("A distributed dataset needs a model of its strategy. Make the model in strategy.scope().")


def example_of(step: Pieces) -> Any:
    """Zeros in the form of the step's global batch."""
    shapes = [(sum(shape[0] for shape in own), *own[0][1:]) if own[0] else () for own in step.shapes]
    return step.structure.unflatten(np.zeros(s, p[0].dtype) for s, p in zip(shapes, step.pieces, strict=True))


def _adapter_for_the_source(dataset: SplitBatches, **arguments: Any) -> keras_data.DataAdapter:
    """Keras's loops split any global batch themselves."""
    source = dataset.source
    if isinstance(source, list):
        own = tuple(Column.of(leaf) for leaf in jax.tree.leaves(source) if isinstance(leaf, np.ndarray) and leaf.ndim)
        listed = Pipeline.of_rows(len(source), "a list of batches", Called(lambda n: to_host(source[n])), constants=own)
        return adapter_for(Dataset(listed), **arguments)
    return keras_data.get_adapter(source, **arguments)


def _make_own_adapter(dataset: OwnBatches, **arguments: Any) -> OwnBatchesAdapter:
    refuse_separate_targets(arguments)
    if dataset.is_endless and not arguments.get("steps_per_epoch"):
        raise InputError(ENDLESS)
    return OwnBatchesAdapter(dataset, arguments.get("class_weight"))


keras_data.accept_input(SplitBatches, _adapter_for_the_source)
keras_data.accept_input(OwnBatches, _make_own_adapter)
