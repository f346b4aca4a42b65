"""The recipes' data, as raw pixels with one channel and integer labels."""

import importlib.resources
import os
from pathlib import Path

from instep.errors import InputError
from instep.zoo import idx
from instep.zoo.config import Config

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]


def load(config: Config) -> tuple[Split, Split]:
    """The training split and the test split."""
    if config.recipe == "digits":
        train, test = _digits()
    elif config.data_dir:
        folder = Path(os.path.expanduser(config.data_dir))
        train, test = (idx.read_split(folder, split, (28, 28), classes=10) for split in ("train", "t10k"))
    else:
        train, test = _download_mnist()
    return (train[0][..., None], train[1]), (test[0][..., None], test[1])


def _digits() -> tuple[Split, Split]:
    """Every fifth row, from the first, is the test split."""
    with importlib.resources.as_file(importlib.resources.files("instep.zoo") / "digits" / "digits.csv.gz") as path:
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    images, labels = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def _download_mnist() -> tuple[Split, Split]:
    try:
        train, test = keras.datasets.mnist.load_data()
    except Exception as error:  # Keras raises a bare Exception when the network fails.
        raise InputError(
            f"Keras could not download MNIST ({error}). Connect to the internet, or pass --data-dir with the IDX files."
        ) from None
    return train, test
