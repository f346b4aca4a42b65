"""What every reader gives, and the images that are in memory."""

import abc
import importlib.resources
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.data.columns import Column, checksum_of_columns, fingerprint

import numpy as np

Picture = np.ndarray | bytes | str  # pixels, the content of an image file, or its path
FETCH_AGAIN = "Download or copy it again."


class Example(NamedTuple):
    picture: Picture
    label: int


class Images(abc.ABC):
    """One split. Several threads may read it at once."""

    rows: int
    identity: str  # An unfinished run cannot go on with data that has another.
    stamp = ""  # changes with the content, also where a file was only repaired
    dtype = np.dtype("uint8")  # of the batches
    is_in_memory = False
    is_anonymous = False  # if other data may have the same identity

    def content(self) -> str:
        """A checksum of what else can be had quickly. An unfinished run cannot go on with another either."""
        return ""

    @abc.abstractmethod
    def read(self, row: int) -> Example:
        """That row, not yet decoded."""

    @abc.abstractmethod
    def name(self, row: int) -> str:
        """Where a person finds it."""


class Splits(NamedTuple):
    train: Any
    test: Any | None
    classes: Sequence[str]


class ImageArrays(Images):
    """An array of images, and one of labels. With more `rows` than they have, they repeat."""

    is_in_memory = True

    def __init__(self, what: str, images: np.ndarray, labels: np.ndarray, rows: int | None = None) -> None:
        self.images, self.labels, self._what = images, labels, what
        self.rows = rows or len(labels)
        self.identity = f"{self.rows} rows, {fingerprint(images)}, {fingerprint(labels)}"
        self.dtype = batch_type(images[0])

    def content(self) -> str:
        return checksum_of_columns(map(Column.of, (self.images, self.labels)))

    def read(self, row: int) -> Example:
        return Example(self.images[row % len(self.labels)], int(self.labels[row % len(self.labels)]))

    def name(self, row: int) -> str:
        return f"row {row} of {self._what}"


def batch_type(picture: Picture) -> np.dtype[Any]:
    """Bytes stay bytes until they are on the device."""
    return np.dtype("float32" if isinstance(picture, np.ndarray) and picture.dtype != np.uint8 else "uint8")


def check_label(label: int, classes: int, where: str, first: int = 0) -> int:
    """The label, counted from 0."""
    if not first <= label < first + classes:
        raise InputError(
            f"{where} has the label {label}, and this recipe has {classes} classes. Use labels from {first} to "
            f"{first + classes - 1}."
        )
    return label - first


def checksum(texts: Iterable[Any]) -> str:
    """Eight digits that depend on each of the values."""
    total = 0
    for text in texts:
        total = zlib.crc32(ascii(text).encode(), total)
    return f"{total:08x}"


def imagenet_classes() -> dict[str, str]:
    """The name of each of ImageNet's 1,000 synsets, in the order of their labels."""
    table = (importlib.resources.files("instep.tools.zoo") / "imagenet" / "classes.tsv").read_text(encoding="utf-8")
    return dict(line.split("\t") for line in table.splitlines())
