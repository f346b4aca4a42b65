"""Lay a worker's arrays end to end in three parts. A part is named by its content, whoever holds it.

It begins with the length of its table, and that table, which lists its pieces as JSON.
"""

import ctypes
import json
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import jax_arrays, keras_state
from instep.checkpoint.snapshots.files import START
from instep.state.exchange import is_computed_together
from instep.state.sharding import shards

import google_crc32c
import jax
import keras
import numpy as np

SHARED = "shared"  # what all workers must have alike
SHARDS = "shards"  # this worker's pieces of the arrays that are cut across workers
OTHERS = "others"  # the rest, of which the chief's counts
LENGTH = struct.Struct("!Q")


class Piece(NamedTuple):
    """A block of an array. Padding lies beyond the array's shape."""

    name: str
    dtype: str
    shape: Sequence[int]
    corner: Sequence[int]
    block: Sequence[int]
    place: int  # after the table
    size: int


class Value(NamedTuple):
    array: Any
    shape: tuple[int, ...]  # without padding
    is_shared: bool

    @classmethod
    def of(cls, value: Any) -> "Value":
        """A variable's array, as it lies. The next step may still reuse its memory."""
        if not isinstance(value, keras.Variable):
            return cls(value, value.shape, is_computed_together(value))
        if (array := getattr(held := keras_state.held(value), "array", None)) is None:
            held = keras_state.computed(value)
            array = held.array if hasattr(held, "array") else keras_state.own_value(value)
        return cls(array, value.shape, getattr(held, "is_shared", False))

    @property
    def form(self) -> Any:
        """A layout holds while this is the same."""
        if isinstance(self.array, np.ndarray):
            return self.array.shape, self.array.dtype
        return self.array.aval, self.array.sharding, self.is_shared


class _Copy(NamedTuple):
    block: int  # its number among the array's local ones
    start: int
    stop: int
    is_first: bool  # of the devices that hold it


class Layout:
    """Where each block of each array goes in a slot."""

    def __init__(self, values: Mapping[str, Value], is_alone: bool) -> None:
        self._forms = [(name, value.form) for name, value in values.items()]
        self._copies: dict[str, list[_Copy]] = {name: [] for name in values}
        self._on_cpu = {name: _is_on_cpu(value.array) for name, value in values.items()}
        self._heads: dict[str, bytes] = {}
        self.spans: dict[str, tuple[int, int]] = {}
        self.size = START
        by_kind: dict[str, list[str]] = {}
        for name, value in values.items():
            by_kind.setdefault(_kind_of(value, is_alone), []).append(name)
        for kind, names in by_kind.items():
            self._add(kind, {name: values[name] for name in names})

    def fits(self, values: Mapping[str, Value]) -> bool:
        return self._forms == [(name, value.form) for name, value in values.items()]

    def fill(self, slot: np.ndarray, values: Mapping[str, Value]) -> tuple[dict[str, str], str | None]:
        """Return the name of each kind of part, and that of an array whose copies on this worker's devices differ."""
        odd, base = None, slot.ctypes.data
        blocks = [_blocks(value.array, self._on_cpu[name]) for name, value in values.items()]
        for (name, copies), own in zip(self._copies.items(), blocks, strict=True):
            for block, start, stop, is_first in copies:
                target = slot if is_first else np.empty(stop - start, "uint8")
                if self._on_cpu[name]:
                    place = base + start if is_first else target.ctypes.data
                    ctypes.memmove(place, jax_arrays.address_of(own[block]), stop - start)
                else:
                    target[start * is_first :][: stop - start] = np.ravel(np.asarray(own[block])).view("uint8")
                if not is_first and google_crc32c.value(target) != google_crc32c.value(slot[start:stop]):
                    odd = name
        names = {}
        for kind, (start, stop) in self.spans.items():
            head = self._heads[kind]
            slot[start : start + len(head)] = np.frombuffer(head, "uint8")
            names[kind] = f"{google_crc32c.value(head)}-{stop - start}-{google_crc32c.value(slot[start:stop])}"
        return names, odd

    def arrays_in(self, kind: str, slot: np.ndarray) -> list[tuple[str, np.ndarray]]:
        """The pieces of a part, with their arrays' names."""
        first = self.spans[kind][0] + len(self._heads[kind])
        return [
            (piece.name, slot[first + piece.place :][: piece.size].view(jax.numpy.dtype(piece.dtype)))
            for piece in pieces_in(self._heads[kind][LENGTH.size :])
        ]

    def _add(self, kind: str, values: Mapping[str, Value]) -> None:
        pieces: dict[Any, Piece] = {}
        found, size = [], 0
        for name, (array, shape, _) in values.items():
            for number, (corner, block) in enumerate(_boxes(array)):
                if is_first := (name, corner) not in pieces:
                    own = math.prod(block) * array.dtype.itemsize
                    pieces[name, corner] = Piece(name, array.dtype.name, shape, corner, block, size, own)
                    size += own
                found.append((name, number, pieces[name, corner], is_first))
        table = json.dumps(list(pieces.values())).encode()
        self._heads[kind] = LENGTH.pack(len(table)) + table
        first = self.size + len(self._heads[kind])
        for name, number, piece, is_first in found:
            if piece.size:
                start = first + piece.place
                self._copies[name].append(_Copy(number, start, start + piece.size, is_first))
        self.spans[kind], self.size = (self.size, first + size), first + size


def pieces_in(table: bytes | str) -> list[Piece]:
    return [Piece(*own) for own in json.loads(table)]


def table_of(name: str) -> str:
    """What two parts have in common if they hold the same blocks of the same arrays."""
    return name.rpartition("-")[0]


def size_of(name: str) -> int:
    return int(name.split("-")[1])


def checksum_of(name: str) -> int:
    return int(name.split("-")[2])


def _kind_of(value: Value, is_alone: bool) -> str:
    if isinstance(value.array, jax.Array) and shards.is_joint(value.array.sharding):
        return SHARDS
    return SHARED if value.is_shared or is_alone or shards.is_on_workers(value.array) else OTHERS


def _is_on_cpu(array: Any) -> bool:
    """And so in plain memory, which types of less than a byte are not."""
    is_plain = isinstance(array, jax.Array) and jax.dtypes.itemsize_bits(array.dtype) % 8 == 0
    return is_plain and next(iter(array.sharding.device_set)).platform == "cpu"


def _blocks(array: Any, is_on_cpu: bool) -> Sequence[Any]:
    """An accelerator's are then all on their way to the host at once."""
    if not (is_on_cpu or isinstance(array, jax.Array)):
        return [np.asarray(array, array.dtype.name)]
    blocks = jax_arrays.blocks_of(array)
    for block in () if is_on_cpu else blocks:
        block.copy_to_host_async()
    return blocks


def _boxes(array: Any) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    if not isinstance(array, jax.Array):
        return [((0,) * array.ndim, array.shape)]
    return [(tuple(own.start or 0 for own in shard.index), shard.data.shape) for shard in array.addressable_shards]
