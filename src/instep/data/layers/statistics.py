"""`adapt` of Keras's own Normalization and Discretization, whose code needs TensorFlow for a dataset."""

from typing import Any

from instep.base.errors import InputError
from instep.data.layers import adapting
from instep.data.layers.adapting import NO_ROWS, Reading, one_feature
from instep.data.layers.tokens import is_array

import keras
import numpy as np


class Moments:
    """A Normalization's mean and variance, in 64 bits, so that they hardly depend on how the rows are divided."""

    def __init__(self, layer: keras.layers.Normalization, reading: Reading) -> None:
        if layer.input_mean is not None:
            raise InputError(f"{layer.name} was given its mean and variance. Leave those out, or do not adapt it.")
        self._layer, self._reading = layer, reading
        self._shape: tuple[int | None, ...] | None = None  # with None in each dimension that is reduced
        self._total: tuple[int, Any, Any] = (0, 0.0, 0.0)  # the count, the mean and the sum of squared deviations

    def add(self, batch: Any) -> None:
        layer, values = self._layer, _numbers_of(batch, self._layer).astype("float64")
        if values.ndim == 1 and layer.axis and self._reading.is_dataset and not self._reading.is_distributed:
            values = values[None]  # one row of a dataset that is not batched
        if not all(-values.ndim <= axis < values.ndim for axis in layer.axis):
            raise InputError(f"{layer.name} has axis={layer.axis}, and got shape {values.shape}. Use axis=None.")
        kept = {axis % values.ndim for axis in layer.axis}
        if 0 in kept and self._reading.is_distributed:
            raise InputError(f"With axis={layer.axis}, {layer.name} has a mean for each row of a batch. Use axis=None.")
        shape = tuple(size if dimension in kept else None for dimension, size in enumerate(values.shape))
        known = self._shape and _kept(self._shape) if not layer.built else tuple(layer.adapt_mean.shape)
        if known is not None and known != _kept(shape):
            raise InputError(f"{layer.name} has features of shape {known}, and got a batch of {values.shape}.")
        self._shape = shape
        if values.size:
            reduced = tuple(dimension for dimension in range(values.ndim) if dimension not in kept)
            count = values.size // (mean := values.mean(reduced)).size
            self._total = _pooled(self._total, (count, mean, values.var(reduced) * count))

    def finish(self) -> None:
        count, mean, squares = self._total
        total: tuple[int, Any, Any] = (0, 0.0, 0.0)
        for theirs in self._reading.share("the end of adapt", [count, *np.array([mean, squares]).tolist()]):
            total = _pooled(total, (theirs[0], np.array(theirs[1]), np.array(theirs[2]))) if theirs[0] else total
        if not total[0]:
            raise InputError(NO_ROWS)
        if not self._layer.built:
            self._layer.build(self._shape)
        self._layer.adapt_mean.assign(np.asarray(total[1], self._layer.adapt_mean.dtype))
        self._layer.adapt_variance.assign(np.asarray(total[2] / total[0], self._layer.adapt_variance.dtype))
        self._layer.finalize_state()


class Quantiles:
    """A Discretization's boundaries. Keras's estimate depends on the batches, so the workers put each one together."""

    def __init__(self, layer: keras.layers.Discretization, reading: Reading) -> None:
        if layer.num_bins is None:
            raise InputError(f"{layer.name} was given its bin_boundaries. Give num_bins instead, or do not adapt it.")
        self._layer, self._workers, self._has_rows = layer, reading.workers, False
        layer.reset_state()

    def add(self, batch: Any) -> None:
        own = _numbers_of(batch, self._layer).astype("<f4").tobytes()
        parts = self._workers.exchange("the values of a batch", None, own)
        if (values := np.frombuffer(b"".join(data for _, data in parts), "<f4")).size:
            self._layer.update_state(values)
            self._has_rows = True

    def finish(self) -> None:
        if not self._has_rows:
            raise InputError(NO_ROWS)
        self._layer.finalize_state()


def adapt(layer: keras.Layer, data: Any, steps: int | None = None) -> None:
    """Adapt one of the two."""
    are_batches = isinstance(data, list) and data and is_array(first := adapting.first_of(data[0])) and first.ndim
    reading = adapting.reading_of(iter(data) if are_batches else data)
    kind = Moments if isinstance(layer, keras.layers.Normalization) else Quantiles
    adapting.adapt(reading, lambda own: kind(layer, own), steps)


def _numbers_of(batch: Any, layer: keras.Layer) -> np.ndarray:
    try:
        values = np.asarray(one_feature(batch))
        values = values if values.dtype.kind in "biuf" else values.astype("float64")
    except (TypeError, ValueError) as error:
        raise InputError(f"{layer.name} adapts to numbers: {error}") from None
    if not np.isfinite(values).all():
        raise InputError(f"{layer.name} got {values[~np.isfinite(values)][0]} to adapt to. Fill in missing values.")
    return values


def _kept(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size is not None)


def _pooled(first: tuple[int, Any, Any], second: tuple[int, Any, Any]) -> tuple[int, Any, Any]:
    count, gap = first[0] + second[0], second[1] - first[1]
    return count, first[1] + gap * second[0] / count, first[2] + second[2] + gap**2 * first[0] * second[0] / count
