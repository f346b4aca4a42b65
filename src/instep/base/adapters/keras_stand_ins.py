"""Put instep's layers and functions where Keras's own would only ask for TensorFlow.

This module loads as soon as Keras has, and the stand-ins when one is first used.
"""

import functools
import importlib
import importlib.util
import sys
from types import ModuleType
from typing import Any

from instep.base.adapters.patching import wrap

import keras
from keras.src.saving import serialization_lib

_READERS = ("image_dataset_from_directory", "text_dataset_from_directory")
NAMES = {
    "layers": ("HashedCrossing", "Hashing", "IntegerLookup", "StringLookup", "TextVectorization"),
    "preprocessing": _READERS,
    "utils": ("FeatureSpace", *_READERS),
}
HAS_TENSORFLOW = sys.modules.get("tensorflow") is not None or importlib.util.find_spec("tensorflow") is not None


def stand_in(name: str) -> Any:
    """One of NAMES."""
    layers = importlib.import_module("instep.layers")
    return getattr(importlib.import_module("instep.data.directories") if name in _READERS else layers, name)


def _attribute(module: ModuleType, names: tuple[str, ...], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
    return vars(module).setdefault(name, stand_in(name))


def _saved_class(
    stock: Any, name: str, registered_name: str | None, module: str | None, *args: Any, **kwargs: Any
) -> Any:
    """A model that instep or Keras saved opens after `import instep` alone."""
    is_of_keras = not HAS_TENSORFLOW and module in ("keras.layers", "keras.utils")
    if name in (*NAMES["layers"], "FeatureSpace") and (is_of_keras or registered_name == f"instep>{name}"):
        return stand_in(name)
    return stock(name, registered_name, module, *args, **kwargs)


def _adapt(stock: Any, layer: keras.Layer, data: Any, *args: Any, **kwargs: Any) -> None:
    if HAS_TENSORFLOW and not type(data).__module__.startswith("instep."):
        stock(layer, data, *args, **kwargs)
    else:
        importlib.import_module("instep.data.layers.statistics").adapt(layer, data, *args, **kwargs)


def _replace(module: ModuleType, names: tuple[str, ...]) -> None:
    public = [name for name in vars(module) if not name.startswith("_")]
    for name in names:
        delattr(module, name)
    vars(module).update(__getattr__=functools.partial(_attribute, module, names), __all__=public)
    vars(module)["__dir__"] = lambda: sorted({*vars(module), *names})


wrap(serialization_lib, "_retrieve_class_or_fn", _saved_class)
wrap(keras.layers.Normalization, "adapt", _adapt)
wrap(keras.layers.Discretization, "adapt", _adapt)
for _place, _names in () if HAS_TENSORFLOW else NAMES.items():
    _replace(getattr(keras, _place), _names)
