"""Ready-made recipes: a dataset, a model and a schedule. `run` and the models load Keras on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from instep.zoo.config import Config

if TYPE_CHECKING:
    from instep.zoo.models import digits_cnn, mnist_cnn
    from instep.zoo.runner import run

__all__ = ["Config", "digits_cnn", "mnist_cnn", "run"]

_HOMES = {"digits_cnn": "models", "mnist_cnn": "models", "run": "runner"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
