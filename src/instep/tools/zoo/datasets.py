"""Find each recipe's data."""

import importlib.resources
import os
from pathlib import Path

from instep.base.errors import InputError
from instep.base.storage import AnyPath, as_path
from instep.tools.zoo.config import Config
from instep.tools.zoo.readers import cifar, folders, idx, tfrecord
from instep.tools.zoo.readers.images import ImageArrays, Splits, imagenet_classes

import keras
import numpy as np

Split = tuple[np.ndarray, np.ndarray]
DIGITS = tuple("0123456789")
_CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
_CIFAR_SHA256 = "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
_SYNTHETIC_BATCHES, _SYNTHETIC_TEST_BATCHES, _SYNTHETIC_IMAGES = 10, 2, 64


def digit_arrays() -> tuple[Split, Split]:
    """The training split and the test split, which is every fifth row from the first."""
    with importlib.resources.as_file(
        importlib.resources.files("instep.tools.zoo") / "digits" / "digits.csv.gz"
    ) as path:
        table = np.loadtxt(path, delimiter=",", dtype=np.uint8)
    images, labels = table[:, :-1].reshape(-1, 8, 8, 1), table[:, -1]
    held_out = np.arange(len(table)) % 5 == 0
    return (images[~held_out], labels[~held_out]), (images[held_out], labels[held_out])


def load_digits(config: Config) -> Splits:
    """They ship in the package."""
    return _in_memory(*digit_arrays())


def load_mnist(config: Config) -> Splits:
    """From IDX files, or from Keras's download."""
    if config.data_dir:
        folder = as_path(config.data_dir)
        train, test = (idx.read_split(folder, split, (28, 28), classes=10) for split in ("train", "t10k"))
        return _in_memory(train, test)
    try:
        train, test = keras.datasets.mnist.load_data()
    except Exception as error:  # Keras raises a bare Exception when the network fails.
        raise InputError(
            f"Keras could not download MNIST ({error}). Connect to the internet, or pass --data-dir with the IDX files."
        ) from None
    return _in_memory(train, test)


def load_cifar10(config: Config) -> Splits:
    """From the binary version, which is downloaded if there is no folder."""
    if config.data_dir:
        source = _existing(config.data_dir, "the folder that holds data_batch_1.bin, or cifar-10-binary.tar.gz")
    else:
        try:
            source = Path(keras.utils.get_file(origin=_CIFAR_URL, file_hash=_CIFAR_SHA256))
        except Exception as error:
            raise InputError(
                f"Keras could not download CIFAR-10 ({error}). Connect to the internet, or pass --data-dir with the "
                "binary version."
            ) from None
    return cifar.read_splits(source, needs_test=not config.skip_eval)


def load_imagenet(config: Config) -> Splits:
    """From TFRecord shards, or else from class folders."""
    wanted = (
        "a folder with TFRecord shards (train-00000-of-01024, validation-00000-of-00128 and so on), with class "
        "folders (train/CLASS/a.jpg and val/CLASS/b.jpg), or with the class folders alone (CLASS/a.jpg)"
    )
    if not config.data_dir:
        raise InputError(f"imagenet cannot download its data. Use --use-synthetic-data, or give --data-dir {wanted}.")
    root = _existing(config.data_dir, wanted)
    shards = tfrecord.find_shards(root)
    if "train" in shards:
        if "validation" not in shards and not config.skip_eval:
            raise InputError(f"{root} has no shards such as validation-00000-of-00128. Add them, or use --skip-eval.")
        test = None if config.skip_eval else tfrecord.Records(shards["validation"])
        return Splits(tfrecord.Records(shards["train"]), test, list(imagenet_classes().values()))
    if not root.is_dir() or (splits := folders.read_splits(root, needs_test=not config.skip_eval)) is None:
        raise InputError(f"--data-dir {root} has no training images. Give {wanted}.")
    names = imagenet_classes()
    return splits._replace(classes=list(names.values())) if list(splits.classes) == list(names) else splits


def synthetic(config: Config, shape: tuple[int, ...], white: int, classes: list[str], real_rows: int) -> Splits:
    """Random images. An epoch has 10 batches, or the real data's rows where `train_steps` ends the run."""
    chance = np.random.default_rng(config.seed)
    images = chance.integers(white + 1, size=(_SYNTHETIC_IMAGES, *shape), dtype=np.uint8)
    labels = chance.integers(len(classes), size=_SYNTHETIC_IMAGES)
    batches = max(real_rows // config.rows_per_step, 1) if config.train_steps else _SYNTHETIC_BATCHES
    train, test = (
        ImageArrays("the synthetic data", images, labels, count * config.rows_per_step)
        for count in (batches, _SYNTHETIC_TEST_BATCHES)
    )
    return Splits(train, test, classes)


def _in_memory(train: Split, test: Split) -> Splits:
    return Splits(ImageArrays("the training split", *train), ImageArrays("the test split", *test), DIGITS)


def _existing(given: str | os.PathLike[str], wanted: str) -> AnyPath:
    if not (path := as_path(given)).exists():
        raise InputError(f"--data-dir {path} does not exist. Give {wanted}.")
    return path
