"""Ready-made recipes: a dataset, a model and a schedule. `run` and the models load Keras on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from instep.zoo.config import Config

if TYPE_CHECKING:
    from instep.zoo.models import digits_cnn, mnist_cnn
    from instep.zoo.pretrained import load_pretrained
    from instep.zoo.resnet import cifar_resnet, imagenet_resnet
    from instep.zoo.runner import run

__all__ = ["Config", "cifar_resnet", "digits_cnn", "imagenet_resnet", "load_pretrained", "mnist_cnn", "run"]

_HOMES = {
    "cifar_resnet": "resnet",
    "digits_cnn": "models",
    "imagenet_resnet": "resnet",
    "load_pretrained": "pretrained",
    "mnist_cnn": "models",
    "run": "runner",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
