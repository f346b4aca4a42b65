"""Ready-made recipes: a dataset, a model and a schedule. `run` and the models load Keras on first use."""

import importlib
from typing import Any

_MODULES = {
    "Config": "config",
    "cifar_resnet": "resnet",
    "digits_cnn": "models",
    "imagenet_resnet": "resnet",
    "load_pretrained": "pretrained",
    "mnist_cnn": "models",
    "run": "runner",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"instep.zoo has no {name}. It has: {', '.join(_MODULES)}.")
    return getattr(importlib.import_module(f"instep.tools.zoo.{_MODULES[name]}"), name)
