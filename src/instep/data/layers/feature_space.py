"""Encode the columns of a table."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from instep.base.adapters import keras_text
from instep.base.errors import InputError
from instep.data.dataset import Dataset
from instep.data.layers import adapting
from instep.data.layers.adapting import Reading, Tally
from instep.data.layers.hashing import HashedCrossing, Hashing
from instep.data.layers.host_layer import HostLayer, counts_of
from instep.data.layers.lookup import IntegerLookup, Lookup, StringLookup
from instep.data.layers.statistics import Moments, Quantiles
from instep.data.layers.tokens import array_of, is_text

import jax
import jax.numpy as jnp
import keras
import numpy as np

_BATCH = 32  # Keras's, on which a Discretization's boundaries depend


@keras.saving.register_keras_serializable(package="instep")
class FeatureSpace(keras_text.FeatureSpace):
    """`keras.utils.FeatureSpace`, with its features, crosses and arguments, without TensorFlow.

    Call it on a dict of columns or on one row, as in `dataset.map`. A model may also begin with it, or be made from
    `get_inputs()` and `get_encoded_features()`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_ready = not self._learners()
        self._has_graph = False

    @classmethod
    def integer_categorical(
        cls, max_tokens: int | None = None, num_oov_indices: int = 1, output_mode: str = "one_hot", name: Any = None
    ) -> Any:
        """A feature of integers that are looked up."""
        return cls.feature("int32", IntegerLookup(max_tokens, num_oov_indices, name=_name(name)), output_mode)

    @classmethod
    def string_categorical(
        cls, max_tokens: int | None = None, num_oov_indices: int = 1, output_mode: str = "one_hot", name: Any = None
    ) -> Any:
        """A feature of strings that are looked up."""
        return cls.feature("string", StringLookup(max_tokens, num_oov_indices, name=_name(name)), output_mode)

    @classmethod
    def integer_hashed(cls, num_bins: int, output_mode: str = "one_hot", name: Any = None) -> Any:
        """A feature of integers that are hashed."""
        return cls.feature("int32", Hashing(num_bins, name=_name(name)), output_mode)

    @classmethod
    def string_hashed(cls, num_bins: int, output_mode: str = "one_hot", name: Any = None) -> Any:
        """A feature of strings that are hashed."""
        return cls.feature("string", Hashing(num_bins, name=_name(name)), output_mode)

    def make_crosser(self, cross: Any) -> HashedCrossing:
        """The layer of one cross."""
        return HashedCrossing(cross.crossing_dim, name=cross.name)

    def adapt(self, dataset: Any, verbose: int = 1) -> None:
        """Adapt every feature in one pass over a dataset of dicts, which may be distributed, or a dict of columns."""
        if hasattr(dataset, "keys"):
            dataset = _batches_of({name: np.atleast_1d(self._column(dataset, name)) for name in self.features})
        reading, learners = adapting.reading_of(dataset), self._learners()
        reading.batches = self._batches(iter(reading.batches), learners, verbose and reading.workers.is_chief)
        others = [name for name in learners if _maker_of(self.preprocessors[name]) is None]
        if others and not isinstance(dataset, Dataset):
            raise InputError(f"The feature {others[0]!r} has an adapt of its own. Give a Dataset or a dict of columns.")
        if learners:
            adapting.adapt(reading, functools.partial(_Tallies, {name: self.preprocessors[name] for name in learners}))
        for name in others:
            batches = self._batches(iter(adapting.reading_of(dataset).batches), [name], False)
            self.preprocessors[name].adapt(batch[name] for batch in batches)
        self._is_ready = self.built = True
        self._has_graph = False
        self.get_encoded_features()

    def get_inputs(self) -> Any:
        """A `keras.Input` for each feature."""
        return self.inputs

    def get_encoded_features(self) -> Any:
        """The result for those inputs."""
        if not self._has_graph:
            self.encoded_features, self._has_graph = self._encode(self.inputs), True
        return self.encoded_features

    def build_from_config(self, config: Any) -> None:
        super().build_from_config(config)
        self._is_ready = True

    def get_build_config(self) -> Any:
        return super().get_build_config() if self._is_ready else None

    def call(self, data: Any) -> Any:
        if not hasattr(data, "keys"):
            raise InputError(f"A FeatureSpace takes a dict of columns, and got a {type(data).__name__}.")
        columns = {name: self._column(data, name) for name in self.features}
        if any(column.shape for column in columns.values()):
            return self._encode(columns)
        return jax.tree.map(lambda own: own[0], self._encode({n: own.reshape(1, 1) for n, own in columns.items()}))

    def compute_output_spec(self, data: Any) -> Any:
        return self.call(data)

    def __call__(self, data: Any) -> Any:
        """In a functional model its layers stand in its place, so that each input goes straight to one."""
        return self.call(data)

    def _column(self, data: Any, name: str) -> Any:
        if name not in data:
            raise InputError(f"The feature {name!r} is missing. The data has {list(data.keys())}.")
        if isinstance(column := data[name], jax.Array | keras.KerasTensor):
            return column
        return array_of(column) if is_text(column) else np.asarray(column)

    def _learners(self) -> list[str]:
        def learns(layer: Any) -> bool:
            is_given = getattr(layer, "has_input_vocabulary", False) or getattr(layer, "input_mean", None) is not None
            return hasattr(layer, "adapt") and not is_given and getattr(layer, "num_bins", 0) is not None

        return [name for name, layer in self.preprocessors.items() if learns(layer)]

    def _batches(self, elements: Iterator[Any], names: list[str], shows_progress: Any) -> Iterator[Any]:
        """Each with a matrix for each of the named features."""
        if (first := next(elements, None)) is None:
            return
        if not isinstance(first, Mapping):
            raise InputError(f"A FeatureSpace adapts to dicts of features, and got a {type(first).__name__}.")
        batches: Iterator[Any] = (
            {n: self._column(own, n) for n in names} for own in itertools.chain([first], elements)
        )
        if not self._column(first, names[0]).shape:
            groups = adapting.groups_of(batches, _BATCH)
            batches = ({name: np.stack([row[name] for row in group]) for name in names} for group in groups)
        bar, step = keras.utils.Progbar(None, verbose=int(bool(shows_progress))), 0
        for step, batch in enumerate(batches, 1):
            yield {name: _matrix(column) for name, column in batch.items()}
            bar.update(step)
        bar.update(step, finalize=True)

    def _encode(self, columns: Mapping[str, Any]) -> Any:
        if not self._is_ready:
            raise InputError(f"{self.name} has not seen any data. Call its adapt first.")
        values = {name: self._preprocessed(name, columns[name]) for name in sorted(self.features)}
        for name, cross in sorted(self.crosses_by_name.items()):
            values[name] = self.crossers[name]([values[own] for own in cross.feature_names])
        for name, value in values.items():
            if (self.features.get(name) or self.crosses_by_name[name]).output_mode == "one_hot":
                values[name] = value = self._one_hot(name, value)
            if self.output_mode == "concat" and not keras.backend.is_float_dtype(value.dtype):
                raise InputError(f'The feature {name!r} gives {value.dtype}. Encode it, or use output_mode="dict".')
        if self.output_mode == "dict":
            return values
        if any(isinstance(value, keras.KerasTensor) for value in values.values()):
            return keras.ops.concatenate(list(values.values()), -1)
        return (jnp if isinstance(next(iter(columns.values())), jax.Array) else np).concatenate([*values.values()], -1)

    def _preprocessed(self, name: str, column: Any) -> Any:
        layer = self.preprocessors[name]
        if isinstance(layer, HostLayer) and (layer.output_mode == "int" or not layer.is_elementwise):
            return _matrix(layer(column))  # A model's input must reach it as it is.
        if not isinstance(layer, HostLayer) and self.features[name].dtype.startswith("float"):
            column = column if column.dtype == "float32" else _cast(column, self.features[name].dtype)
        result = layer(_matrix(column))
        return np.asarray(result) if isinstance(column, np.ndarray) else result

    def _one_hot(self, name: str, numbers: Any) -> Any:
        layer = self.preprocessors.get(name) or self.crossers[name]
        sizes = (getattr(layer, "num_bins", None), getattr(layer, "num_tokens", None))
        boundaries = getattr(layer, "bin_boundaries", None)
        width = layer.vocabulary_size() if isinstance(layer, Lookup) else next(filter(None, sizes), None)
        width = width or (boundaries and len(boundaries) + 1)
        if not width or not keras.backend.is_int_dtype(numbers.dtype):
            raise InputError(
                f'The feature {name!r} has output_mode="one_hot", which needs integers from a lookup, a hash or a '
                'Discretization. Use "int" or "float".'
            )
        if isinstance(numbers, keras.KerasTensor):
            return keras.layers.CategoryEncoding(width)(numbers)
        return (counts_of(numbers, width) > 0).astype(keras.config.floatx())


class _Tallies:
    """One for each feature."""

    def __init__(self, layers: Mapping[str, Any], reading: Reading) -> None:
        self._tallies = {name: make(reading) for name, layer in layers.items() if (make := _maker_of(layer))}

    def add(self, batch: Any) -> None:
        for name, tally in self._tallies.items():
            tally.add(batch[name])

    def finish(self) -> None:
        for tally in self._tallies.values():
            tally.finish()


def _batches_of(columns: dict[str, np.ndarray]) -> Dataset:
    rows = {name: len(column) for name, column in columns.items()}
    if len(set(rows.values())) > 1:
        raise InputError(f"The columns have {rows} rows. Give them all as many.")
    starts = range(0, max(rows.values()), _BATCH)
    return Dataset.from_generator(lambda: ({n: own[at : at + _BATCH] for n, own in columns.items()} for at in starts))


def _maker_of(layer: Any) -> Callable[[Reading], Tally] | None:
    if isinstance(layer, keras.layers.Normalization):
        return functools.partial(Moments, layer)
    if isinstance(layer, keras.layers.Discretization):
        return functools.partial(Quantiles, layer)
    return layer.tally if isinstance(layer, Lookup) else None


def _matrix(column: Any) -> Any:
    if len(column.shape) != 1:
        return column
    return keras.ops.expand_dims(column, -1) if isinstance(column, keras.KerasTensor) else column[:, None]


def _cast(column: Any, dtype: str) -> Any:
    return keras.ops.cast(column, dtype) if isinstance(column, keras.KerasTensor) else column.astype(dtype)


def _name(name: str | None) -> str | None:
    return name and f"{name}_preprocessor"
