"""Send a model's text inputs through its lookups on the host, since a device holds only numbers."""

from collections.abc import Mapping
from typing import Any

from instep.base.adapters import keras_text, keras_trainer
from instep.base.errors import InputError
from instep.data.columns import Rows
from instep.data.layers.string_lookup import StringLookup, is_text

import jax
import keras
import numpy as np


def install() -> None:
    """Let every Keras model that has a StringLookup take text."""
    keras_text.install(_converter_for, lambda inputs: any(map(is_text, jax.tree.leaves(inputs, _is_one_input))))


def _converter_for(model: keras.Model) -> keras_text.Convert | None:
    if not _lookups_in(model):
        return None

    def convert(inputs: Any) -> Any:
        paths, structure = jax.tree.flatten_with_path(inputs, is_leaf=_is_one_input)
        leaves = [leaf.read() if isinstance(leaf, Rows) and is_text(leaf.read(0, 1)) else leaf for _, leaf in paths]
        if not any(map(is_text, leaves)):
            return inputs
        names = [path[0].key if isinstance(inputs, Mapping) else None for path, _ in paths]
        return jax.tree.unflatten(
            structure,
            [
                _lookup_for(model, position, name).find(np.asarray(leaf)) if is_text(leaf) else leaf
                for position, (name, leaf) in enumerate(zip(names, leaves, strict=True))
            ],
        )

    return convert


def _lookup_for(model: keras.Model, position: int, name: str | None) -> StringLookup:
    lookups, inputs = _lookups_in(model), keras_text.consumers(model)
    if len(lookups) > 1 and inputs is not None and position < len(inputs):
        takers = dict(inputs).get(name or "", inputs[position][1])
        lookups = list({id(found): found for taker in takers for found in _lookups_in(taker)}.values())
    if len(lookups) != 1:
        raise InputError(
            f"Input {name or position} of {model.name} is text, and {len(lookups)} StringLookup layers could take it. "
            "In a functional model, give each text input straight to one lookup. Or look the text up first, as in "
            "dataset.map(lambda x, y: (lookup(x), y))."
        )
    return lookups[0]


def _lookups_in(operation: Any) -> list[StringLookup]:
    layers = keras_trainer.all_layers(operation)
    return [layer for layer in layers if isinstance(layer, StringLookup) and not layer.invert]


def _is_one_input(value: Any) -> bool:
    return not isinstance(value, tuple | list | dict) or is_text(value)
