"""Let any Keras model take an `instep.data.Dataset`."""

from collections.abc import Iterator, Mapping
from typing import Any

from instep.adapters import keras_data
from instep.data.columns import Rows
from instep.data.dataset import INFINITE_CARDINALITY, Dataset, unread_batches
from instep.errors import InputError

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


class DatasetAdapter(keras_data.DataAdapter):
    """A Dataset, as Keras's loops see it."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, dataset: Dataset, class_weight: Mapping[int, float] | None) -> None:
        self.dataset = dataset
        self._class_weight = class_weight

    @property
    def num_batches(self) -> int | None:
        return self.dataset.cardinality() if self.dataset.cardinality() >= 0 else None

    def unread_batches(self) -> Iterator[Any]:
        """One pass, whose batches may hold `Rows`."""
        return map(self._weigh, unread_batches(self.dataset))

    def get_numpy_iterator(self) -> Iterator[Any]:
        empty = True
        for batch in self.unread_batches():
            empty = not rows_in(batch)
            yield read_whole(batch)
        if empty:
            raise InputError(NO_ROWS)

    def get_jax_iterator(self, super_batch: int | None = None) -> Iterator[Any]:
        batches = self.get_numpy_iterator()
        return keras_data.super_batch_iterator(batches, super_batch, stack_fn=np.stack) if super_batch else batches

    def _weigh(self, batch: Any) -> Any:
        if self._class_weight is None:
            return batch
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        if y is None or sample_weight is not None or keras.tree.is_nested(y):
            raise InputError(
                "class_weight needs batches (x, y) with one output and no sample weights. Drop one of them."
            )
        return x, y, keras_data.class_weight_to_sample_weights(read_whole(y), self._class_weight)


def install() -> None:
    """Register the adapter with Keras."""
    keras_data.accept_input(Dataset, _make_adapter)


def _make_adapter(dataset: Dataset, **arguments: Any) -> DatasetAdapter:
    for name in ("y", "sample_weight"):
        if arguments.get(name) is not None:
            raise InputError(
                f"Expected {name}=None with a dataset, received a {type(arguments[name]).__name__}. "
                "Put it in the dataset, whose elements are (x, y) or (x, y, sample_weight)."
            )
    if dataset.cardinality() == 0:
        raise InputError(NO_ROWS)
    if dataset.cardinality() == INFINITE_CARDINALITY and not arguments.get("steps_per_epoch"):
        raise InputError(ENDLESS)
    return DatasetAdapter(dataset, arguments.get("class_weight"))
