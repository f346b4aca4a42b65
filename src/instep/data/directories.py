"""Keras's datasets of a folder with a subfolder for each class, as `Dataset`s of which a worker reads its own rows."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any

from instep.base import storage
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
        if not storage.as_path(directory).is_dir():
            raise InputError(f"There is no folder {directory}. Give one with a subfolder for each class.")
        self._labels: Any = (
            None if label_mode is None or labels is None else labels if isinstance(labels, str) else [*labels]
        )
        self._directory, self._endings, self._class_names = str(storage.as_path(directory)), endings, class_names
        self._mode, self._shuffle, self._seed = label_mode, shuffle, seed

    def datasets(
        self, read: Any, batch_size: int | None, split: float | None, subset: str | None, links: bool, verbose: bool
    ) -> Any:
        keras_folders.check_split(split, subset, self._shuffle, self._seed)
        with storage.explained(f"The folder {self._directory} cannot be read"):
            paths, labels, names = self._index(links)
        if verbose:
            print(f"Found {len(paths)} files" + ("." if labels is None else f" belonging to {len(names)} classes."))
        if self._shuffle and self._seed is not None:  # Without one, each worker would have another order.
            order = np.random.RandomState(self._seed).permutation(len(paths))
            paths, labels = [paths[index] for index in order], labels and [labels[index] for index in order]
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

    def _index(self, links: bool) -> tuple[list[str], Any, Any]:
        """The files in Keras's order, their labels, and the names of the classes."""
        if self._labels != "inferred":
            paths, labels = _files_in(self._directory, self._endings, links), self._labels
            if self._class_names:
                raise InputError('class_names are the subfolders of labels="inferred". Leave them out.')
            if labels is not None and len(labels) != len(paths):
                raise InputError(f"There are {len(paths)} files and {len(labels)} labels. Give one for each.")
            return paths, labels, labels and list(map(str, sorted(set(labels))))
        entries = storage.scan(self._directory)
        folders = {own.name: own.path for own in entries if own.is_dir() and not own.name.startswith(".")}
        names = sorted(folders) if self._class_names is None else list(self._class_names)
        if missing := [name for name in names if name not in folders]:
            raise InputError(f"{self._directory} has no subfolder {missing[0]!r}. Choose among {sorted(folders)}.")
        files = [_files_in(folders[name], self._endings, links) for name in names]
        return list(itertools.chain(*files)), [label for label, own in enumerate(files) for _ in own], names

    def _rows(self, paths: list[str], labels: Any, classes: int) -> Dataset:
        if labels is None:
            return Dataset.from_tensor_slices(np.array(paths))
        labels = np.asarray(labels)
        labels = labels.astype("int32" if labels.dtype.kind in "iu" else "float32")
        if self._mode == "binary":
            labels = labels.astype("float32")[:, None]
        dataset = Dataset.from_tensor_slices((np.array(paths), labels))
        return dataset.map(functools.partial(_one_hot, classes)) if self._mode == "categorical" else dataset


def _files_in(root: str, endings: tuple[str, ...], links: bool) -> list[str]:
    found, waiting = [], [root]
    while waiting:
        for entry in storage.scan(folder := waiting.pop()):
            if entry.is_dir():
                waiting += [entry.path] * (links or not os.path.islink(entry.path))
            elif entry.name.lower().endswith(endings) and not entry.name.startswith("._"):  # macOS's notes on a file
                found.append((folder, entry.name, entry.path))
    return [path for _, _, path in sorted(found)]


def _one_hot(classes: int, path: Any, label: Any) -> tuple[Any, Any]:
    return path, (np.arange(classes) == label).astype("float32")


def _labelled(read: Callable[[Any], Any], path: Any, label: Any) -> tuple[Any, Any]:
    return read(path), label


def _content(path: Any) -> bytes:
    with storage.explained(f"{path} cannot be read"):
        return storage.as_path(str(path)).read_bytes()


def _image(color_mode: str, fit: Callable[[np.ndarray], np.ndarray], data_format: str, path: Any) -> np.ndarray:
    try:
        image = fit(images.decoded(_content(path), color_mode))
    except UnreadableImage as error:
        raise InputError(f"{path} cannot be read: {error}. Take it out of the folder.") from None
    return image.transpose(2, 0, 1) if data_format == "channels_first" else image


def _text(max_length: int | None, path: Any) -> str:
    try:
        return _content(path).decode("utf-8-sig").replace("\r\n", "\n")[:max_length]
    except UnicodeError as error:
        raise InputError(f"{path} cannot be read: {error}. Save it as UTF-8, or take it out of the folder.") from None


def _check_choice(name: str, value: Any, known: tuple[Any, ...]) -> None:
    if value not in known:
        raise InputError(f"{name} is {value!r}. Use one of {known}.")
