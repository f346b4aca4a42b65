"""Know the same call of `fit` in another start, where the script has named no folder for a backup."""

import hashlib
import math
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.frames import call_site
from instep.checkpoint import kinds
from instep.checkpoint.settings import Settings
from instep.cluster import progress
from instep.data.position import Source
from instep.state.exchange import checksum

import keras

ANOTHER_CALL = (
    "this call of fit has other first weights, data or epochs than the one that was broken off, so it starts from its "
    "own beginning. If that is not meant, seed the script, or give fit a BackupAndRestore."
)


def identify(model: keras.Model, source: Source, epochs: Any, settings: Settings) -> tuple[str, str]:
    """What a call of `fit` has in common with the same call in another start, and what may change with the workers.

    The first includes a weight, so a script that has loaded a model of its own since is not led back.
    """
    weights = sorted(model.trainable_variables, key=lambda own: (own.ndim < 2, math.prod(own.shape)))
    layers = [
        (type(layer).__name__, getattr(vars(layer).get("activation"), "__name__", ""))
        for layer in keras_trainer.all_layers(model)
    ]
    start = [checksum(weight.numpy()) for weight in weights[:1]]
    fixed = call_site(), start, layers, [weight.shape for weight in weights], source.sample(), epochs
    owners = [model, *kinds.optimizers_of(model).values()]
    return f"{_digest(fixed)}@{progress.now.step}", _digest([source.description, *map(settings.of, owners)])


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
