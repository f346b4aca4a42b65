"""The names by which Keras knows weights, classes and what they hold."""

import collections
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
from keras.src import api_export
from keras.src.saving import object_registration
from keras.src.utils.naming import to_snake_case

# Keras's own lists of what a layer holds.
_BOOKKEEPING = re.compile(r"_(layers|operations.*|.*nodes.*|.*trainable_variables|metrics|seed_generators|functional)")
# The attributes in which Keras keeps objects of the user's.
HOLDERS = (
    *("_layers", "_fn", "_fn_kwargs", "_learning_rate", "_trainable_variables"),
    *("_compile_loss", "_user_loss", "_user_loss_weights", "_compile_metrics", "_user_metrics"),
)
# Those behind a variable's properties.
VARIABLE_SETTINGS = {"regularizer": "_regularizer", "constraint": "_constraint", "trainable": "_trainable"}


def outermost(layers: Sequence[keras.Layer]) -> list[keras.Layer]:
    """Those that are no part of another."""
    inner = {id(part) for layer in layers for part in getattr(layer, "_layers", ())}
    own = {id(getattr(layer, "_functional", None)) for layer in layers if isinstance(layer, keras.Sequential)}
    return [layer for layer in layers if id(layer) not in inner and id(layer) not in own and hasattr(layer, "_layers")]


def attribute_paths(layers: Sequence[keras.Layer]) -> dict[int, list[str]]:
    """By the id of each weight, paths such as `blocks.0.dense.kernel` from the outermost of these layers."""
    paths = collections.defaultdict(list)

    def walk(value: Any, path: tuple[str, ...], above: tuple[int, ...]) -> None:
        if isinstance(value, keras.Variable):
            paths[id(value)].append(".".join(path))
        elif id(value) not in above:
            for name, part in _parts(value):
                walk(part, (*path, name), (*above, id(value)))

    for layer in outermost(layers):
        walk(layer, (), ())
    return {key: list(dict.fromkeys(own)) for key, own in paths.items()}


def has_generated_name(layer: keras.Layer) -> bool:
    """Whether the name may be one of Keras's `dense`, `dense_1` and so on, which change when a model is made again."""
    return bool(re.fullmatch(rf"{to_snake_case(type(layer).__name__)}(_\d+)?", layer.name))


def stem_of(path: str) -> str:
    """A path without the counts that Keras adds to make names unique."""
    return re.sub(r"_\d+", "", path)


def save_as(subclass: type, cls: type) -> None:
    """Have Keras write `cls` wherever it would write `subclass`."""
    for names in (api_export.REGISTERED_OBJS_TO_NAMES, object_registration.GLOBAL_CUSTOM_NAMES):
        if cls in names:
            names[subclass] = names[cls]


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, keras.Layer):
        named = {name.lstrip("_"): v for name, v in vars(value).items() if not _BOOKKEEPING.fullmatch(name)}
        if isinstance(value, keras.Sequential) or "_operations" in vars(value):
            named["layers"] = value.layers
        yield from named.items()
    elif isinstance(value, dict):
        yield from ((str(key), part) for key, part in value.items())
    elif isinstance(value, list | tuple):
        yield from ((str(index), part) for index, part in enumerate(value))
