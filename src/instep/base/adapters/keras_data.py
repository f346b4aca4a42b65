"""Look inside Keras's data adapters, and add one."""

import copy
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters.patching import wrap

import keras
import numpy as np
from keras.src.backend.common import global_state
from keras.src.backend.jax.trainer import _keep_64bit_dtypes as keep_wide_types
from keras.src.random import seed_generator
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing, data_adapter_utils
from keras.src.trainers.data_adapters.data_adapter import DataAdapter
from keras.src.trainers.data_adapters.data_adapter_utils import class_weight_to_sample_weights, super_batch_iterator

__all__ = ["Arrays", "DataAdapter", "class_weight_to_sample_weights", "keep_wide_types", "super_batch_iterator"]

Reader = Callable[[Any], np.ndarray]  # from a slice or an array of indices to those rows


class Arrays:
    """Arrays that were given to Keras, in the order and batches that it would use."""

    def __init__(self, adapter: data_adapters.ArrayDataAdapter) -> None:
        self.adapter = adapter
        self.rows = int(adapter._num_samples)
        self.order = [int(adapter.batch_size), str(adapter._shuffle)]

    @classmethod
    def inside(cls, adapter: DataAdapter) -> "Arrays | None":
        """The adapter's arrays, if it holds arrays."""
        is_plain = isinstance(adapter, data_adapters.ArrayDataAdapter) and not is_converted(adapter)
        return cls(adapter) if is_plain else None

    def given(self) -> list[Any]:
        """The arrays themselves."""
        return [array for array in keras.tree.flatten(self.adapter._inputs) if array is not None]

    def columns(self, make: Callable[[Reader], Any]) -> Any:
        """The arrays' structure, with `make(reader)` in place of each."""

        def read(sliceable: Any, indices: Any) -> np.ndarray:
            return dense(sliceable.convert_to_jax_compatible(sliceable[indices]))

        sliceables = array_slicing.convert_to_sliceable(self.adapter._inputs, target_backend="jax")
        return keras.tree.map_structure(lambda s: make(functools.partial(read, s)), sliceables, none_is_leaf=False)

    def batches(self, columns: Any, select: Callable[..., Any], epoch: int, skip: int) -> Iterator[Any]:
        """An epoch's batches after the first `skip`, with `select(column, indices=...)` in place of each array."""
        yield from moved(self.adapter, epoch, skip)._get_iterator(select, columns)


def mark_converted(adapter: DataAdapter) -> None:
    """Note that a model's layers convert each of its batches on the host, so that they differ from its data."""
    adapter._instep_is_converted = True


def is_converted(adapter: DataAdapter) -> bool:
    """Whether that was noted."""
    return hasattr(adapter, "_instep_is_converted")


def epoch_of(adapter: DataAdapter) -> int:
    """The number that seeds Keras's shuffle."""
    return int(getattr(adapter, "_epoch", 0))


def set_epoch(adapter: DataAdapter, epoch: int) -> None:
    """Change that number."""
    adapter._epoch = epoch


def data_of(adapter: DataAdapter) -> Any:
    """The user's dataset. A generator has none."""
    return next(
        (vars(adapter)[name] for name in ("py_dataset", "_dataset", "_dataloader") if name in vars(adapter)), None
    )


def is_indexed_grain(data: Any) -> bool:
    """Whether it is a dataset of Grain's that can be sliced."""
    return "grain" in sys.modules and isinstance(data, sys.modules["grain"].MapDataset)


def has_threads(adapter: DataAdapter) -> bool:
    """Whether Keras reads a PyDataset ahead."""
    return getattr(adapter, "enqueuer", None) is not None


def carried_batches(adapter: DataAdapter) -> int:
    """Those that threads have read beyond a pass over a finite PyDataset. Keras begins the next pass with them."""
    return int(adapter.enqueuer.ready_queue.qsize()) if has_threads(adapter) and adapter.num_batches else 0


def carry_batches(adapter: DataAdapter, count: int) -> None:
    """Have there be so many, by dropping or repeating some."""
    if carried_batches(adapter):
        waiting = adapter.enqueuer.ready_queue.queue
        kept = list(itertools.islice(itertools.cycle(waiting), count))
        waiting.clear()
        waiting.extend(kept)


def can_jump(adapter: DataAdapter) -> bool:
    """Whether an adapter of batches can be `moved`."""
    is_py_dataset = isinstance(adapter, data_adapters.PyDatasetAdapter)
    return (is_py_dataset and not has_threads(adapter)) or is_indexed_grain(data_of(adapter))


def moved(adapter: DataAdapter, epoch: int, skip: int) -> DataAdapter:
    """A copy whose pass is that of `epoch`, and never reads the first `skip` batches."""
    other = copy.copy(adapter)
    if not isinstance(adapter, data_adapters.GrainDatasetAdapter):
        other._epoch, other._data_shard_id = epoch, adapter._data_shard_id + skip * adapter._num_data_shards
    elif skip:
        other._dataset = adapter._dataset[skip:]
    return other


def global_seeds() -> list[Any] | None:
    """The state of the generator behind `keras.random`, once it has been used."""
    generator = global_state.get_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR)
    return None if generator is None else list(map(int, np.asarray(generator.state.value)))


def set_global_seeds(state: list[Any] | None) -> None:
    """Put that generator back."""
    if state is None:
        global_state.set_global_attribute(seed_generator.GLOBAL_SEED_GENERATOR, None)
    elif state != global_seeds():
        seed_generator.global_seed_generator().state.assign(np.array(state, "uint32"))


def seed_generators_of(layer: Any) -> list[Any]:
    """Those of a layer and of the layers in it."""
    return [generator for own in layer._flatten_layers() for generator in own._seed_generators]


def peeked_batches(adapter: DataAdapter) -> int:
    """The batches that Keras took from a generator to learn their shapes, and gives again."""
    is_generator = isinstance(adapter, data_adapters.GeneratorDataAdapter)
    return int(data_adapter_utils.NUM_BATCHES_FOR_TENSOR_SPEC * is_generator)


def dense(value: Any) -> np.ndarray:
    """One array of a batch, on the host."""
    return np.asarray(value.todense() if data_adapter_utils.is_jax_sparse(value) else value)


def keeps_wide_types() -> bool:
    """Whether Keras gives JAX its 64-bit arrays as they are."""
    return not isinstance(keep_wide_types(np.zeros((), "int64")), np.ndarray)


def is_endless(adapter: DataAdapter) -> bool:
    """Whether the source declares that it never ends. A Python generator cannot tell."""
    if isinstance(adapter, data_adapters.TFDatasetAdapter):
        return bool(adapter._dataset.cardinality() == -1)
    if isinstance(adapter, data_adapters.GrainDatasetAdapter):
        return hasattr(adapter._dataset, "__len__") and len(adapter._dataset) == sys.maxsize
    return isinstance(adapter, data_adapters.PyDatasetAdapter) and adapter.num_batches is None


def adapter_for(data: Any, steps: int | None) -> DataAdapter:
    """The adapter that `evaluate` would make for `validation_data`."""
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    return data_adapters.get_data_adapter(x, y=y, sample_weight=sample_weight, steps_per_epoch=steps)


def get_adapter(x: Any, **arguments: Any) -> DataAdapter:
    """Keras's `get_data_adapter`, with every type that has been added."""
    return data_adapters.get_data_adapter(x, **arguments)


def accept_input(input_type: type, make_adapter: Callable[..., DataAdapter]) -> None:
    """Let every Keras model take `input_type`. `make_adapter` gets the arguments of Keras's `get_data_adapter`."""

    def get_data_adapter(stock: Any, /, x: Any, **arguments: Any) -> DataAdapter:
        return make_adapter(x, **arguments) if isinstance(x, input_type) else stock(x, **arguments)

    wrap(data_adapters, "get_data_adapter", get_data_adapter)
