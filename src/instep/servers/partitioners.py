"""Rules that split a large variable between parameter servers. Each gives the number of shards along each dimension."""

import abc
import math
from collections.abc import Sequence
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError

import ml_dtypes  # noqa: F401 - It teaches NumPy the name bfloat16.
import numpy as np


class Partitioner(abc.ABC):
    """The base of the rules. A function of (shape, dtype) that returns such a list works too."""

    def __call__(self, shape: Sequence[int], dtype: Any, axis: int = 0) -> list[int]:
        if not -len(shape) <= axis < len(shape):
            raise InputError(f"The shape {tuple(shape)} has no dimension {axis} to split. Give one that it has.")
        counts = [1] * len(shape)
        counts[axis] = max(1, min(shape[axis], self._shards(shape[axis], math.prod(shape), np.dtype(dtype))))
        return counts

    @abc.abstractmethod
    def _shards(self, rows: int, size: int, dtype: np.dtype[Any]) -> int: ...


class FixedShardsPartitioner(Partitioner):
    """`num_shards` shards, or one for each row if there are fewer rows."""

    def __init__(self, num_shards: int) -> None:
        self._count = whole_number("num_shards", num_shards, 1)

    def _shards(self, rows: int, size: int, dtype: np.dtype[Any]) -> int:
        return self._count


class MinSizePartitioner(Partitioner):
    """A shard for each `min_shard_bytes` or part of that, and at most `max_shards`.

    A value of text counts as `bytes_per_string`.
    """

    def __init__(self, min_shard_bytes: int = 256 << 10, max_shards: int = 1, bytes_per_string: int = 16) -> None:
        self._bytes, self._most = (
            whole_number("min_shard_bytes", min_shard_bytes, 1),
            whole_number("max_shards", max_shards, 1),
        )
        self._text = whole_number("bytes_per_string", bytes_per_string, 1)

    def _shards(self, rows: int, size: int, dtype: np.dtype[Any]) -> int:
        return min(self._most, math.ceil(size * _item_bytes(dtype, self._text) / self._bytes))


class MaxSizePartitioner(Partitioner):
    """The fewest shards of at most `max_shard_bytes`, but at most `max_shards`. A row is never split.

    A value of text counts as `bytes_per_string`.
    """

    def __init__(self, max_shard_bytes: int, max_shards: int | None = None, bytes_per_string: int = 16) -> None:
        self._bytes = whole_number("max_shard_bytes", max_shard_bytes, 1)
        self._most = None if max_shards is None else whole_number("max_shards", max_shards, 1)
        self._text = whole_number("bytes_per_string", bytes_per_string, 1)

    def _shards(self, rows: int, size: int, dtype: np.dtype[Any]) -> int:
        row_bytes = size // max(rows, 1) * _item_bytes(dtype, self._text)
        return min(self._most or rows, math.ceil(rows / max(1, self._bytes // max(row_bytes, 1))))


def _item_bytes(dtype: np.dtype[Any], text: int) -> int:
    return text if dtype.kind in "OUS" else dtype.itemsize
