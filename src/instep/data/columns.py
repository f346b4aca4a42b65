"""Rows that are chosen first and read later, so that a worker reads only its own."""

import functools
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from instep.base.host_arrays import check_values, is_narrowed
from instep.cluster import progress

import google_crc32c
import jax
import numpy as np

_SAMPLED_VALUES = 16384
_SAMPLED_ROWS = 64
_BLOCK_BYTES, _MOST_BYTES = 2**20, 2**31  # An array may be a file that takes hours to read.


def fingerprint(array: np.ndarray) -> str:
    """The shape, the type, and a checksum of evenly spaced values."""
    stride = array.size // _SAMPLED_VALUES | 1  # odd, so that it does not stay in one column of an even width
    sample = array.reshape(-1)[::stride]
    data = _text_of(sample) if array.dtype == object else sample.tobytes()
    return f"{array.dtype}{list(array.shape)} #{zlib.crc32(data):08x}"


def sampled_rows(rows: int) -> np.ndarray:
    """The indices of a few, evenly spaced."""
    return np.linspace(0, rows - 1, min(rows, _SAMPLED_ROWS)).astype(int)


def fingerprints(item: Any) -> list[str]:
    """That of each array in an element or a batch."""
    return [fingerprint(leaf.read() if isinstance(leaf, Rows) else np.asarray(leaf)) for leaf in jax.tree.leaves(item)]


def checksum_of(arrays: Iterable[np.ndarray]) -> int:
    """Of every value."""
    total = 0
    for array in arrays:
        total = google_crc32c.extend(total, f"{array.dtype}{array.shape}".encode())
        if array.dtype != object:
            total = google_crc32c.extend(total, array.tobytes())
        else:
            rows = checksum_of(row for row in array.flat if isinstance(row, np.ndarray))
            others = np.fromiter((own for own in array.flat if not isinstance(own, np.ndarray)), object)
            total = google_crc32c.extend(total, b"%d%s" % (rows, _text_of(others)))
    return total


def _text_of(objects: np.ndarray) -> bytes:
    """An object's address differs from run to run."""
    return re.sub(r" at 0x[0-9a-f]+>", ">", repr(objects.tolist())).encode()


@dataclass(eq=False)
class Column:
    """An array, or anything that can be read like one by a slice or by indices."""

    read: Callable[[Any], np.ndarray]
    rows: int
    _is_checked = False

    @functools.cached_property
    def fingerprint(self) -> str:
        """The fingerprint of evenly spaced rows."""
        return f"{self.rows} rows, sampled as {fingerprint(self.read(sampled_rows(self.rows)))}"

    @functools.cached_property
    def checksum(self) -> int:
        """Of all rows, or for more than 2 GiB, of that much in evenly spaced blocks."""
        return checksum_of(self._blocks())

    def check(self) -> None:
        """Refuse now the integers that a step would refuse, in the same rows."""
        if not self._is_checked and self.rows and is_narrowed(self.read(slice(0, 1)).dtype):
            for block in self._blocks():
                check_values(block)
        self._is_checked = True

    def _blocks(self) -> Iterator[np.ndarray]:
        if not self.rows:
            return iter(())
        row_bytes = max(self.read(slice(0, 1)).nbytes, 1)
        size = max(_BLOCK_BYTES // row_bytes, 1)
        blocks = min(-(-self.rows // size), max(_MOST_BYTES // (size * row_bytes), 1))
        starts = np.linspace(0, (self.rows - 1) // size, blocks).round().astype(int) * size
        return (self.read(slice(start, min(start + size, self.rows))) for start in starts.tolist())

    @classmethod
    def of(cls, array: np.ndarray) -> "Column":
        """That of an array."""
        return cls(array.__getitem__, len(array))


class Rows:
    """Some rows of a column, not yet read."""

    is_agreed = False  # whether the workers have compared them already

    def __init__(self, column: Column, indices: slice | np.ndarray) -> None:
        self._column = column
        self._indices = range(column.rows)[indices] if isinstance(indices, slice) else indices

    def __len__(self) -> int:
        return len(self._indices)

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A range of these rows."""
        chosen = self._indices[start:stop]
        return self._column.read(slice(chosen.start, chosen.stop) if isinstance(chosen, range) else chosen)

    @property
    def fingerprint(self) -> str:
        """Equal on two workers when they chose the same rows of the same data."""
        return f"indices {fingerprint(np.asarray(self._indices))} of {self._column.fingerprint}"


def checksum_of_columns(columns: Iterable[Column], *more: object) -> str:
    """One for all of them, and for `more` about them."""
    with progress.slow_work():
        return f"{zlib.crc32(repr([[column.checksum for column in columns], more]).encode()):08x}"


def sample_of(columns: Iterable[Column]) -> str:
    """A checksum of their fingerprints."""
    return f"{zlib.crc32(repr([column.fingerprint for column in columns]).encode()):08x}"
