"""Find the layer that takes each input of a model, so that the host can apply it before the step."""

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from instep.base.adapters import keras_text, keras_trainer
from instep.base.errors import InputError
from instep.data.layers import host_layer
from instep.data.layers.host_layer import HostLayer

import jax
import keras

_traced: weakref.WeakKeyDictionary[keras.Model, dict[Any, list[HostLayer | None]]] = weakref.WeakKeyDictionary()


class Leaf(NamedTuple):
    """One array among a model's inputs."""

    path: tuple[Any, ...]
    shape: tuple[int, ...]  # of a row
    dtype: str  # "string" for text


def host_layers_in(operation: Any) -> list[HostLayer]:
    """Those that take tokens, at any depth."""
    layers = keras_trainer.all_layers(operation)
    return [layer for layer in layers if isinstance(layer, HostLayer) and (layer.takes_text or layer.takes_integers)]


def only_taker(entry: keras_text.Entry) -> HostLayer | None:
    """The layer, if a graph gives the input to one of those and to nothing else."""
    first = entry.takers[0] if len({id(taker) for taker in entry.takers}) == 1 else None
    return first if isinstance(first, HostLayer) and (first.takes_text or first.takes_integers) else None


def routes(model: keras.Model, structure: Any, leaves: Sequence[Leaf]) -> list[HostLayer | None]:
    """For each input, the layer that converts it. Integers that have none enter the step as they are."""
    entries, found = keras_text.entries(model), []
    for position, leaf in enumerate(leaves):
        entry = None if entries is None else keras_text.entry_for(entries, position, leaf.path)
        near = host_layers_in(model) if entry is None else [own for t in entry.takers for own in host_layers_in(t)]
        layer = None if entry is None else only_taker(entry)
        if layer is None and any(_takes(own, leaf) for own in near):
            layer = _by_tracing(model, structure, leaves)[position]
        if layer is None and leaf.dtype == "string":
            layer = _the_only_one(model, leaf, position, near or host_layers_in(model))
        found.append(layer)
    return found


def _takes(layer: HostLayer, leaf: Leaf) -> bool:
    return layer.takes_text if leaf.dtype == "string" else layer.takes_integers and "int" in leaf.dtype


def _the_only_one(model: keras.Model, leaf: Leaf, position: int, near: list[HostLayer]) -> HostLayer:
    """Text that is sliced or reshaped on its way can still be looked up first."""
    layers = list({id(layer): layer for layer in near if layer.takes_text}.values())
    if len(layers) == 1 and layers[0].is_elementwise:
        return layers[0]
    raise InputError(
        f"Input {'.'.join(map(str, leaf.path)) or position} of {model.name} is text, and goes straight to no single "
        f"one of its {len(layers)} layer(s) for text. Give each text input as it is to one layer. Or convert the text "
        "first, as in dataset.map(lambda x, y: (layer(x), y))."
    )


def _by_tracing(model: keras.Model, structure: Any, leaves: Sequence[Leaf]) -> list[HostLayer | None]:
    """The layer of each input that one layer takes, and that no operation uses."""
    known, key = _traced.setdefault(model, {}), (structure, tuple(leaves))
    if key not in known:
        takers: list[list[HostLayer]] = [[] for _ in leaves]

        def call(arrays: list[Any]) -> Any:
            token = host_layer.takers.set({id(array): own for array, own in zip(arrays, takers, strict=True)})
            try:
                return model.call(structure.unflatten(arrays))
            finally:
                host_layer.takers.reset(token)

        specs = [jax.ShapeDtypeStruct((1, *leaf.shape), _on_a_device(leaf.dtype)) for leaf in leaves]
        used = [True] * len(leaves)
        with contextlib.suppress(Exception):  # It may have only a train_step. Any other error comes again in the step.
            used = keras_text.used_arguments(model, call, specs)
        known[key] = [
            own[0] if not is_used and len(set(map(id, own))) == 1 else None
            for own, is_used in zip(takers, used, strict=True)
        ]
    return known[key]


def _on_a_device(dtype: str) -> Any:
    return "int32" if dtype == "string" else jax.dtypes.canonicalize_dtype(jax.numpy.dtype(dtype))
