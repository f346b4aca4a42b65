"""Rows that are chosen first and read later, so that a worker reads only its own."""

import functools
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

_SAMPLED_VALUES = 16384
_SAMPLED_ROWS = 64


def fingerprint(array: np.ndarray) -> str:
    """The shape, the type, and a checksum of evenly spaced values."""
    stride = array.size // _SAMPLED_VALUES | 1  # odd, so that it does not stay in one column of an even width
    sample = array.reshape(-1)[::stride]
    data = repr(sample.tolist()).encode() if array.dtype == object else sample.tobytes()
    return f"{array.dtype}{list(array.shape)} #{zlib.crc32(data):08x}"


@dataclass(eq=False)
class Column:
    """An array, or anything that can be read like one by a slice or by indices."""

    read: Callable[[Any], np.ndarray]
    rows: int

    @functools.cached_property
    def fingerprint(self) -> str:
        """The fingerprint of evenly spaced rows."""
        sample = np.linspace(0, self.rows - 1, min(self.rows, _SAMPLED_ROWS)).astype(int)
        return f"{self.rows} rows, sampled as {fingerprint(self.read(sample))}"


class Rows:
    """Some rows of a column, not yet read."""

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


def sample_of(columns: Iterable[Column]) -> str:
    """A checksum of their fingerprints."""
    return f"{zlib.crc32(repr([column.fingerprint for column in columns]).encode()):08x}"
