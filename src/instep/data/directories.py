"""Keras's datasets of a folder with a subfolder for each class, as `Dataset`s of which a worker reads its own rows."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from instep.base.adapters import keras_folders
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.images import UnreadableImage
from instep.data import images
from instep.data.dataset import AUTOTUNE, Dataset

import keras
import numpy as np

_Labels = str | Sequence[int] | None
_Folder = str | os.PathLike[str]


def image_dataset_from_directory(
    directory: _Folder,
    labels: _Labels = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    color_mode: str = "rgb",
    batch_size: int | None = 32,
    image_size: int | Sequence[int] = (256, 256),
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    interpolation: str = "bilinear",
    follow_links: bool = False,
    crop_to_aspect_ratio: bool = False,
    pad_to_aspect_ratio: bool = False,
    data_format: str | None = None,
    format: str = "tf",
    verbose: bool = True,
) -> Any:
    """`keras.utils.image_dataset_from_directory`. The result has `class_names` and `file_paths`."""
    if format != "tf":
        return keras_folders.stock_images(**locals())
    data_format, interpolation = data_format or keras.config.image_data_format(), interpolation.lower()
    _check_choice("color_mode", color_mode, tuple(images.MODES))
    _check_choice("interpolation", interpolation, images.METHODS)
    _check_choice("data_format", data_format, ("channels_last", "channels_first"))
    if crop_to_aspect_ratio and pad_to_aspect_ratio:
        raise InputError("crop_to_aspect_ratio and pad_to_aspect_ratio are both set. Choose one.")
    sides: list[Any] = list(image_size) if isinstance(image_size, Sequence) else [image_size] * 2
    if len(sides) != 2:
        raise InputError(f"image_size is {image_size}. Give (height, width).")
    size = tuple(whole_number("Each side of image_size", side, 1) for side in sides)
    fit = images.cropped if crop_to_aspect_ratio else images.padded if pad_to_aspect_ratio else images.resized
    read = functools.partial(_image, color_mode, functools.partial(fit, size=size, method=interpolation), data_format)  # type: ignore[arg-type]
    listing = _Listing(directory, keras_folders.IMAGE_ENDINGS, labels, label_mode, class_names, shuffle, seed)
    return listing.datasets(read, batch_size, validation_split, subset, follow_links, verbose)


def text_dataset_from_directory(
    directory: _Folder,
    labels: _Labels = "inferred",
    label_mode: str | None = "int",
    class_names: Sequence[str] | None = None,
    batch_size: int | None = 32,
    max_length: int | None = None,
    shuffle: bool = True,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    follow_links: bool = False,
    format: str = "tf",
    verbose: bool = True,
) -> Any:
    """`keras.utils.text_dataset_from_directory`. Each text is a string, of at most `max_length` characters."""
    if format != "tf":
        return keras_folders.stock_texts(**locals())
    read = functools.partial(_text, None if max_length is None else whole_number("max_length", max_length, 0))
    listing = _Listing(directory, (".txt",), labels, label_mode, class_names, shuffle, seed)
    return listing.datasets(read, batch_size, validation_split, subset, follow_links, verbose)


class _Listing:
    def __init__(
        self,
        directory: _Folder,
        endings: tuple[str, ...],
        labels: _Labels,
        label_mode: str | None,
        class_names: Sequence[str] | None,
        shuffle: bool,
        seed: int | None,
    ) -> None:
        _check_choice("label_mode", label_mode, ("int", "categorical", "binary", None))
        if isinstance(labels, str) and labels != "inferred":
            raise InputError(f'labels is {labels!r}. Give "inferred", None, or a list with a number for each file.')
        if not os.path.isdir(directory):
            raise InputError(f"There is no folder {directory}. Give one with a subfolder for each class.")
        self._labels = (
            None if label_mode is None or labels is None else labels if isinstance(labels, str) else [*labels]
        )
        self._directory, self._endings, self._class_names = os.fspath(directory), endings, class_names
        self._mode, self._shuffle, self._seed = label_mode, shuffle, seed

    def datasets(
        self, read: Any, batch_size: int | None, split: float | None, subset: str | None, links: bool, verbose: bool
    ) -> Any:
        keras_folders.check_split(split, subset, self._shuffle, self._seed)
        # Without a seed the workers would each list the files in another order.
        mixes = self._shuffle and self._seed is not None
        paths, labels, names = keras_folders.index_directory(
            self._directory, self._labels, self._endings, self._class_names, mixes, self._seed, links, verbose
        )
        if labels is not None and self._mode == "binary" and len(names) != 2:
            raise InputError(f'label_mode="binary" needs 2 classes, and there are {names}. Use "int".')
        found: list[Dataset] = []
        for part in ("training", "validation") if subset == "both" else (subset,):
            own_paths, own_labels = keras_folders.subset_of(paths, labels, split, part)
            if not own_paths:
                raise InputError(
                    f"{self._directory} has no {part + ' ' if part else ''}files that end in {self._endings}. Put them "
                    "in a subfolder for each class, or pass labels=None."
                )
            dataset = self._rows(own_paths, own_labels, len(names or ()))
            if self._shuffle and not found:
                dataset = dataset.shuffle(len(own_paths), self._seed)
            dataset = dataset.map(read if labels is None else functools.partial(_labelled, read), AUTOTUNE)
            dataset = dataset if batch_size is None else dataset.batch(batch_size)
            found.append(dataset.prefetch(AUTOTUNE))
            vars(found[-1]).update(class_names=names, file_paths=own_paths)
        return found if subset == "both" else found[0]

    def _rows(self, paths: list[str], labels: Any, classes: int) -> Dataset:
        if labels is None:
            return Dataset.from_tensor_slices(np.array(paths))
        labels = np.asarray(labels)
        labels = labels.astype("int32" if labels.dtype.kind in "iu" else "float32")
        if self._mode == "binary":
            labels = labels.astype("float32")[:, None]
        dataset = Dataset.from_tensor_slices((np.array(paths), labels))
        return dataset.map(functools.partial(_one_hot, classes)) if self._mode == "categorical" else dataset


def _one_hot(classes: int, path: Any, label: Any) -> tuple[Any, Any]:
    return path, (np.arange(classes) == label).astype("float32")


def _labelled(read: Callable[[Any], Any], path: Any, label: Any) -> tuple[Any, Any]:
    return read(path), label


def _image(color_mode: str, fit: Callable[[np.ndarray], np.ndarray], data_format: str, path: Any) -> np.ndarray:
    try:
        image = fit(images.decoded(str(path), color_mode))
    except UnreadableImage as error:
        raise InputError(f"{path} cannot be read: {error}. Take it out of the folder.") from None
    return image.transpose(2, 0, 1) if data_format == "channels_first" else image


def _text(max_length: int | None, path: Any) -> str:
    try:
        with Path(str(path)).open(encoding="utf-8-sig") as file:
            return file.read(max_length)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path} cannot be read: {error}. Save it as UTF-8, or take it out of the folder.") from None


def _check_choice(name: str, value: Any, known: tuple[Any, ...]) -> None:
    if value not in known:
        raise InputError(f"{name} is {value!r}. Use one of {known}.")
