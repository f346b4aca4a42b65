"""Let any Keras model take an `instep.data.Dataset`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from instep.base.adapters import keras_data
from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.data.columns import Rows
from instep.data.dataset import INFINITE_CARDINALITY, Dataset, passes_of

import jax
import keras
import numpy as np

ENDLESS = (
    "Expected a dataset that ends, or a number of steps; received an endless dataset and no steps. "
    "Pass steps_per_epoch to fit, validation_steps for validation_data, or steps to evaluate and predict."
)
NO_ROWS = "Expected at least 1 row of data, received 0 rows. Check the arrays, or the dataset's filters and files."


def rows_in(batch: Any) -> int:
    """The number of rows in a batch, which is that of its first input."""
    inputs = jax.tree.leaves(keras.utils.unpack_x_y_sample_weight(batch)[0])
    rows = next((len(leaf) if isinstance(leaf, Rows) else leaf.shape[0] for leaf in inputs if has_rows(leaf)), None)
    if rows is None:
        raise InputError(
            f"Expected a batch of shape (rows, ...), received inputs of shape {[np.shape(leaf) for leaf in inputs]}. "
            "Batch the dataset, as in dataset.batch(32)."
        )
    if not rows:
        raise InputError(NO_ROWS)
    return int(rows)


def has_rows(leaf: Any) -> bool:
    """Whether an array of a batch has a first dimension."""
    return isinstance(leaf, Rows) or bool(getattr(leaf, "shape", ()))


def read_whole(batch: Any) -> Any:
    """The batch with all of its rows read."""
    return jax.tree.map(lambda leaf: leaf.read() if isinstance(leaf, Rows) else leaf, batch)


def for_a_step(array: Any) -> Any:
    """The array as Keras would hand it to JAX, unless that would change its values."""
    array = keras_data.keep_wide_types(array)
    check_values(array)
    return array


class DatasetAdapter(keras_data.DataAdapter):
    """A Dataset, as Keras's loops see it."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, dataset: Dataset, class_weight: Mapping[int, float] | None) -> None:
        self.dataset = dataset
        self.prepare: Callable[[Any], Any] = functools.partial(weigh, class_weight)

    @property
    def num_batches(self) -> int | None:
        return self.dataset.cardinality() if self.dataset.cardinality() >= 0 else None

    def unread_batches(self, cursor: Iterator[Any]) -> Iterator[Any]:
        """One of the dataset's passes, whose batches may hold `Rows`."""
        return map(self.prepare, map(passes_of(self.dataset).pipeline.unread, cursor))

    def get_numpy_iterator(self) -> Iterator[Any]:
        empty = True
        for batch in self.unread_batches(passes_of(self.dataset).open()):
            empty = not rows_in(batch)
            yield jax.tree.map(for_a_step, read_whole(batch))
        if empty:
            raise InputError(NO_ROWS)

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = self.get_numpy_iterator()
        return keras_data.super_batch_iterator(batches, super_batch, stack_fn=np.stack) if super_batch else batches


def install() -> None:
    """Register the adapters with Keras."""
    keras_data.accept_input(Dataset, adapter_for)


def weigh(class_weight: Mapping[int, float] | None, batch: Any) -> Any:
    if class_weight is None:
        return batch
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
    if y is None or sample_weight is not None or keras.tree.is_nested(y):
        raise InputError("class_weight needs batches (x, y) with one output and no sample weights. Drop one of them.")
    return x, y, keras_data.class_weight_to_sample_weights(read_whole(y), class_weight)


def refuse_separate_targets(arguments: dict[str, Any]) -> None:
    for name in ("y", "sample_weight"):
        if arguments.get(name) is not None:
            raise InputError(
                f"Expected {name}=None with a dataset, received a {type(arguments[name]).__name__}. "
                "Put it in the dataset, whose elements are (x, y) or (x, y, sample_weight)."
            )


def adapter_for(dataset: Dataset, **arguments: Any) -> DatasetAdapter:
    refuse_separate_targets(arguments)
    if dataset.cardinality() == 0:
        raise InputError(NO_ROWS)
    if dataset.cardinality() == INFINITE_CARDINALITY and not arguments.get("steps_per_epoch"):
        raise InputError(ENDLESS)
    return DatasetAdapter(dataset, arguments.get("class_weight"))
