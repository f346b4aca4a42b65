"""What layers have learned that is in no variable, for a checkpoint."""

from typing import Any

from instep.base.adapters import keras_trainer
from instep.data.layers.lookup import Lookup

import keras


def learned_by(owner: keras.Layer) -> list[dict[str, Any]]:
    """The vocabularies and boundaries of a layer and of those in it, as JSON."""
    return [
        layer.learned()
        if isinstance(layer, Lookup)
        else {"boundaries": layer.bin_boundaries and [*layer.bin_boundaries]}
        for layer in _learners(owner)
    ]


def fits(owner: keras.Layer, learned: list[dict[str, Any]] | None) -> bool:
    """Whether those are of the same kinds of layer."""
    kinds = [isinstance(layer, Lookup) for layer in _learners(owner)]
    return not (learned and kinds) or kinds == ["boundaries" not in own for own in learned]


def relearn(owner: keras.Layer, learned: list[dict[str, Any]] | None) -> None:
    """Put them back. None is a checkpoint from before they held any."""
    layers = _learners(owner)
    for layer, own in zip(layers, [None] * len(layers) if learned is None else learned, strict=False):
        if isinstance(layer, Lookup):
            layer.relearn(own)
        elif own and own["boundaries"]:
            layer.bin_boundaries = own["boundaries"]


def _learners(owner: keras.Layer) -> list[Any]:
    return [
        layer
        for layer in keras_trainer.all_layers(owner)
        if isinstance(layer, Lookup) or (isinstance(layer, keras.layers.Discretization) and layer.num_bins is not None)
    ]
