"""The files of Keras's own BackupAndRestore, which a run without a strategy may have left."""

import json
import os

from instep.base.storage import AnyPath

import keras

_WEIGHTS, _METADATA = "latest.weights.h5", "training_metadata.json"


def is_in(folder: AnyPath) -> bool:
    """Whether the folder holds such a backup."""
    return (folder / _WEIGHTS).is_file()


def restore(model: keras.Model, folder: AnyPath) -> int:
    """Load the weights and the optimizer, and return the number of epochs that were done. It holds no more."""
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    model.load_weights(os.fspath(folder / _WEIGHTS))
    return int(json.loads((folder / _METADATA).read_bytes())["epoch"]) if (folder / _METADATA).exists() else 0


def delete(folder: AnyPath) -> None:
    """Only those files."""
    for name in (_WEIGHTS, _METADATA):
        for path in (folder / name, folder / f"{name}.bkp"):
            path.unlink(missing_ok=True)
