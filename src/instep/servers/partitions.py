"""Which server holds which rows of a variable."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.errors import InputError

import numpy as np

Address = tuple[int, int]  # a variable's key, and the first row of one of its shards


class Shard(NamedTuple):
    """The rows of a variable from `start` up to `stop`, and the server that holds them."""

    server: int
    start: int
    stop: int


class Partition(NamedTuple):
    """A variable's shards, in order. Every server has a copy of a scalar, since updates of any weight read it."""

    shape: tuple[int, ...]
    dtype: Any
    shards: tuple[Shard, ...]

    @property
    def sources(self) -> tuple[Shard, ...]:
        """The shards that a read needs."""
        return self.shards if self.shape else self.shards[:1]

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The value, from those of `sources`."""
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def spans(self, rows: np.ndarray) -> Iterator[tuple[Shard, slice]]:
        """The shards that hold any of these sorted rows, and where theirs are among them."""
        ends = np.searchsorted(rows, [shard.stop for shard in self.shards]).tolist()
        for shard, start, stop in zip(self.shards, [0, *ends], ends, strict=False):
            if start < stop:
                yield shard, slice(start, stop)

    def bytes_of(self, shard: Shard) -> int:
        return (shard.stop - shard.start) * math.prod(self.shape[1:]) * int(self.dtype.itemsize)


def partition_for(
    name: str, shape: tuple[int, ...], dtype: Any, partitioner: Callable[..., Any] | None, loads: Sequence[int]
) -> Partition:
    """Split a variable, and give its shards in turn to the servers that hold the fewest bytes."""
    if not shape:
        return Partition(shape, dtype, tuple(Shard(server, 0, 1) for server in range(len(loads))))
    count = 1 if partitioner is None else _count(name, shape, partitioner(shape, dtype))
    size, longer = divmod(shape[0], count)
    starts = [index * size + min(index, longer) for index in range(count + 1)]
    servers = itertools.cycle(sorted(range(len(loads)), key=loads.__getitem__))
    return Partition(shape, dtype, tuple(Shard(next(servers), *rows) for rows in itertools.pairwise(starts)))


def _count(name: str, shape: tuple[int, ...], counts: Any) -> int:
    is_list = isinstance(counts, Sequence) and len(counts) == len(shape)
    if not (
        is_list and all(isinstance(n, numbers.Integral) for n in counts) and counts[0] > 0 and {*counts[1:]} <= {1}
    ):
        raise InputError(
            f"variable_partitioner returned {counts!r} for {name} of shape {shape}. Return a number of shards for each "
            f"dimension, as in {[2, *[1] * (len(shape) - 1)]}: only the first can be split."
        )
    return max(1, min(int(counts[0]), shape[0]))
