"""Send a model's text and ids through its layers on the host, since a device holds only 32-bit numbers."""

import functools
import zlib
from collections.abc import Mapping
from typing import Any

from instep.base.adapters import jax_tracing, keras_text, keras_trainer
from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.data.columns import Rows
from instep.data.layers import host_layer
from instep.data.layers.host_layer import HostLayer
from instep.data.layers.routes import Leaf, host_layers_in, only_taker, routes
from instep.data.layers.tokens import array_of, is_array, is_text

import jax
import keras
import numpy as np


def install() -> None:
    """Let every Keras model that has such layers take tokens."""
    keras_text.install(_converter_for, _may_hold_tokens, _changes_of)


class _Converter:
    """The `keras_text.Converter` of one call of a model's method."""

    def __init__(self, model: keras.Model, takes_integers: bool) -> None:
        self._model, self._takes_integers = model, takes_integers
        self._routes: dict[Any, list[HostLayer | None]] = {}
        self._checksum = functools.cache(_checksum_of)

    def batch(self, inputs: Any, is_a_piece: bool = False) -> Any:
        def convert(layer: HostLayer, leaf: Any) -> Any:
            if is_a_piece and layer.is_ragged and is_text(leaf):
                raise InputError(
                    f"{layer.name} pads to the longest text of a batch, which replicas with batches of their own do "
                    "not know. Give it an output_sequence_length, or use distribute_dataset."
                )
            if isinstance(leaf, Rows) and not layer.is_ragged:
                return _Converted(leaf, layer, self._checksum)
            return layer.for_a_step(leaf.read() if isinstance(leaf, Rows) else leaf)

        return self._map(convert, inputs)

    def arrays(self, inputs: Any) -> Any:
        def convert(layer: HostLayer, leaf: Any) -> Any:
            return array_of(leaf) if layer.is_bulky and is_text(leaf) else layer.for_a_step(leaf)

        return self._map(convert, inputs)

    def is_done(self, inputs: Any) -> bool:
        return not any(map(is_text, jax.tree.leaves(inputs, _is_one_input)))

    def _map(self, convert: Any, inputs: Any) -> Any:
        if isinstance(inputs, Mapping) and (entries := keras_text.entries(self._model)) is not None:
            # Keras ignores the other columns of a table, which a device could not hold.
            names = {name for entry in entries for name in (entry.name, *entry.path[:1])}
            inputs = {key: inputs[key] for key in inputs if key in names or not names & inputs.keys()}
        pairs, structure = jax.tree.flatten_with_path(inputs, is_leaf=_is_one_input)
        if not all(isinstance(leaf, Rows) or is_array(leaf) or is_text(leaf) for _, leaf in pairs):
            return inputs
        leaves = tuple(_described(tuple(map(_key, path)), leaf) for path, leaf in pairs)
        if (structure, leaves) not in self._routes:
            self._routes[structure, leaves] = routes(self._model, structure, leaves)
        converted = []
        for (_, leaf), layer in zip(pairs, self._routes[structure, leaves], strict=True):
            if layer is None and self._takes_integers:
                check_values(leaf)
            converted.append(leaf if layer is None else convert(layer, leaf))
        return jax.tree.unflatten(structure, converted)


class _Converted(Rows):
    """Rows that a layer converts when they are read, so that a worker converts only its own."""

    def __init__(self, rows: Rows, layer: HostLayer, checksum: Any) -> None:
        self._rows, self._layer, self._checksum = rows, layer, checksum
        self.is_agreed = getattr(rows, "is_agreed", False)

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        return np.asarray(self._layer.for_a_step(self._rows.read(start, stop)))

    @property
    def fingerprint(self) -> str:
        return f"{self._rows.fingerprint}, through the vocabulary #{self._checksum(self._layer):08x}"


def _converter_for(model: keras.Model) -> _Converter | None:
    layers = [layer for layer in keras_trainer.all_layers(model) if isinstance(layer, HostLayer)]
    return _Converter(model, any(own.takes_integers or not own.takes_text for own in layers)) if layers else None


def _may_hold_tokens(inputs: Any) -> bool:
    def may_be_tokens(leaf: Any) -> bool:
        if jax_tracing.is_traced(leaf) or isinstance(leaf, keras.KerasTensor):
            return id(leaf) in (host_layer.takers.get() or ())
        # Ids that pandas has made floats would lose digits on a device.
        return is_text(leaf) or (is_array(leaf) and getattr(leaf, "dtype", None) != "float32")

    return any(map(may_be_tokens, jax.tree.leaves(inputs, _is_one_input)))


def _changes_of(entry: keras_text.Entry) -> keras_text.Changes:
    layers = [layer for taker in entry.takers for layer in host_layers_in(taker)]
    return keras_text.Changes(only_taker(entry) is not None, not all(layer.is_elementwise for layer in layers))


def _described(path: tuple[Any, ...], leaf: Any) -> Leaf:
    leaf = leaf.read(0, 0) if isinstance(leaf, Rows) else leaf  # Its first row may be another worker's.
    if is_text(leaf):
        return Leaf(path, array_of(leaf).shape[1:], "string")
    array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
    return Leaf(path, array.shape[1:], array.dtype.name)


def _checksum_of(layer: HostLayer) -> int:
    return zlib.crc32(repr(layer.get_config().get("vocabulary")).encode())


def _key(step: Any) -> Any:
    return step.key if hasattr(step, "key") else getattr(step, "idx", None)


def _is_one_input(value: Any) -> bool:
    return value is not None and (not isinstance(value, tuple | list | dict) or is_text(value))
