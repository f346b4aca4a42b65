"""Image files in folders, with a folder for each class."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.base.storage import AnyPath
from instep.cluster import progress
from instep.tools.zoo.readers import decoding
from instep.tools.zoo.readers.images import Example, Images, Splits, checksum

import numpy as np

TRAIN_NAMES, TEST_NAMES = ("train", "training"), ("val", "validation", "valid", "test", "testing", "eval")
# HEIC cannot be read, but those are photos that nobody wants left out in silence.
_IMAGE_NAME = re.compile(r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|avif|p[bgnp]m|hei[cf])\Z", re.IGNORECASE)
# What systems, archivers and network drives leave among a user's folders, and hidden names.
_LITTER = re.compile(
    r"\..*|__MACOSX|__pycache__|Network Trash Folder|Temporary Items|lost\+found"
    r"|(?i:\$Recycle\.Bin|System Volume Information)|RECYCLER|FOUND\.\d{3}"
    r"|@eaDir|@Recycle|@Recently-Snapshot|#recycle|#snapshot|~snapshot",
    re.DOTALL,
)
_HEADERS_CHECKED, _OBJECTS_CHECKED = 10_000, 1_000
_HELD_OUT = 5
_MOST_SPLITS = 4


class Files(Images):
    """Paths and their labels."""

    def __init__(self, paths: Sequence[str], labels: Sequence[int], root: str = "") -> None:
        self.rows, self._root = len(paths), root
        self._paths = np.array([os.fsencode(path) for path in paths], object)
        self._labels = np.array(labels, np.int32)
        self.identity = f"{self.rows} files #{checksum(zip(paths, labels, strict=True))}"

    def read(self, row: int) -> Example:
        return Example(self.name(row), int(self._labels[row]))

    def name(self, row: int) -> str:
        return os.path.join(self._root, os.fsdecode(self._paths[row]))

    def check_headers(self) -> "Files":
        """Name the files that are no images now, and not hours later. In a large set, look at a sample."""
        is_remote = storage.in_bucket(self._root) is not None
        rows = range(0, self.rows, -(-self.rows // (_OBJECTS_CHECKED if is_remote else _HEADERS_CHECKED)))
        sizes = list((storage.each if is_remote else map)(_size_or_fault, map(self.name, rows)))
        if faults := [fault for fault in sizes if isinstance(fault, str)]:
            more = [f"Nor can {len(faults) - 20} more."] * (len(faults) > 20)
            raise InputError("\n".join([*faults[:20], *more]) + " Replace or remove each such file.")
        self.stamp = checksum(sizes)
        return self


def _size_or_fault(name: str) -> int | str:
    progress.report_progress()
    try:
        with decoding.opened(name):
            return (storage.in_bucket(name) or Path(name)).stat().st_size
    except decoding.UnreadableImage as error:
        return f"{name} cannot be read: {error}."


def is_image_name(name: str) -> bool:
    """Whether a file in a folder is taken for an image."""
    return bool(_IMAGE_NAME.search(name))


def images_below(folder: str, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """The paths of the image files at any depth, relative to `folder`, in the order of their names."""
    if (real := os.path.realpath(folder)) in _above:
        return  # a link to a folder that it lies in
    progress.report_progress()
    for entry in _entries(folder):
        if entry.is_dir():
            yield from (os.path.join(entry.name, path) for path in images_below(entry.path, _above | {real}))
        elif is_image_name(entry.name) and (entry.is_file() or not os.path.exists(entry.path)):
            yield entry.name


def read_splits(root: AnyPath, needs_test: bool) -> Splits | None:
    """train/CLASS/... and val/CLASS/..., or CLASS/... with every fifth image held out. None if it is neither."""
    folders = {name.lower(): name for name in _subfolders(root)}
    if len(folders) <= _MOST_SPLITS and not any(_holds_images(root / name) for name in folders.values()):
        # As in seg_train and test_set.
        folders = {word: name for name in folders.values() for word in re.findall("[a-z]+", name.lower())} | folders
    train, test = (next((folders[n] for n in names if n in folders), None) for names in (TRAIN_NAMES, TEST_NAMES))
    test = None if test == train else test
    # Among other classes, "train" is a vehicle.
    if train and _subfolders(root / train) and (test or not _holds_images(root / train)):
        top = root / train
    elif test and not _holds_images(root / test):
        return None
    else:
        top, test = root, None
    by_class = _by_class(top)
    if not any(by_class.values()):
        return None
    classes = list(by_class)
    if empty := [name for name in classes if not by_class[name]]:
        raise InputError(f"The class folder {top / empty[0]} holds no images. Add some, or move it away.")
    if len(classes) < 2:
        raise InputError(f"{top} has only the class {classes[0]}. Give a folder with a subfolder for each class.")
    if not needs_test:
        return Splits(_files(top, by_class, classes), None, classes)
    if test:
        return Splits(_files(top, by_class, classes), _test_split(root / test, top, classes), classes)
    for other in _subfolders(root) if top != root else ():
        if root / other != top and set(map(_composed, _subfolders(root / other))) & set(classes):
            raise InputError(
                f"{root / other} has classes of {top}, and may be a test split. If it is, rename it to val. Otherwise "
                f"give --data-dir {top}."
            )
    held_out = {name: paths[_HELD_OUT - 1 :: _HELD_OUT] for name, paths in by_class.items()}
    for paths in by_class.values():
        del paths[_HELD_OUT - 1 :: _HELD_OUT]
    scored = _files(top, held_out, classes) if any(held_out.values()) else None
    return Splits(_files(top, by_class, classes), scored, classes)


def _test_split(top: AnyPath, train: AnyPath, classes: list[str]) -> Files:
    by_class = {name: paths for name, paths in _by_class(top).items() if paths}
    if not by_class:
        raise InputError(
            f"{top} has no class folders with images. Sort its images into folders named as in {train}, or use "
            "--skip-eval."
        )
    if unknown := [name for name in by_class if name not in classes]:
        raise InputError(f"{top / unknown[0]} is a class that {train} does not have. Rename it, or move it away.")
    return _files(top, by_class, classes)


def _by_class(top: AnyPath) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in sorted(_subfolders(top), key=_composed):
        found.setdefault(_composed(name), []).extend(os.path.join(name, own) for own in images_below(str(top / name)))
    if any(found.values()) and (loose := _holds_images(top)):
        raise InputError(f"{top / loose} is in no class folder, so it has no label. Move it into one, or away.")
    return found


def _composed(name: str) -> str:
    """macOS writes an accent apart from its letter, and other systems write them as one."""
    return unicodedata.normalize("NFC", name)


def _files(top: AnyPath, by_class: dict[str, list[str]], classes: list[str]) -> Files:
    labels = [label for label, name in enumerate(classes) for _ in by_class.get(name, ())]
    return Files([path for name in classes for path in by_class.get(name, ())], labels, str(top)).check_headers()


def _holds_images(folder: AnyPath) -> str | None:
    """The first image that lies in the folder itself."""
    return next((e.name for e in _entries(str(folder)) if is_image_name(e.name) and e.is_file()), None)


def _subfolders(folder: AnyPath) -> list[str]:
    return [entry.name for entry in _entries(str(folder)) if entry.is_dir()]


def _entries(folder: str) -> list[Any]:
    try:
        visible = [entry for entry in storage.scan(folder) if entry.name and not _LITTER.fullmatch(entry.name)]
    except OSError as error:
        raise InputError(f"{folder} cannot be listed: {error.strerror}. Check its permissions.") from None
    return sorted(visible, key=lambda entry: entry.name)
