"""Pack documents into rows of one length, in a file that each worker reads its own rows from."""

import bisect
import math
from collections.abc import Iterator
from typing import Any, BinaryIO

from instep.base import storage
from instep.data.columns import Column
from instep.data.dataset import Dataset
from instep.data.pipeline import Pipeline
from instep.data.readers import Table
from instep.data.stages import Pass, Shuffle

import numpy as np

# A cell of a row is a token's id, shifted left past these bits. Padding is a document for each cell, with no other bit.
_LEARNED, _BEGINS, _REAL, _BITS = 1, 2, 4, 3
_WINDOW = 2**22  # tokens that wait to be packed together


class Packer:
    """Puts the longest document first, each into the fullest row that has room for it."""

    def __init__(self, file: BinaryIO, length: int) -> None:
        self._file, self._length = file, length
        self._waiting: list[np.ndarray] = []
        self._tokens_waiting = 0
        self.counts = dict.fromkeys(("documents", "tokens", "labels", "rows"), 0)

    def add(self, ids: np.ndarray, learned: np.ndarray) -> None:
        """Take a document that fits a row."""
        cells = ids << _BITS | _REAL | learned
        cells[0] |= _BEGINS
        self._waiting.append(cells)
        self._tokens_waiting += len(ids)
        for name, gain in (("documents", 1), ("tokens", len(ids)), ("labels", int(learned[1:].sum()))):
            self.counts[name] += gain
        if self._tokens_waiting >= _WINDOW:
            self.flush()

    def flush(self) -> None:
        """Write all that waits."""
        rows: list[np.ndarray] = []
        rooms: list[tuple[int, int]] = []  # the free cells of a row, and its number
        for cells in sorted(self._waiting, key=len, reverse=True):
            if (place := bisect.bisect_left(rooms, (len(cells), 0))) == len(rooms):
                rooms.append((self._length, len(rows)))
                rows.append(np.full(self._length, _BEGINS, "<u4"))
            room, number = rooms.pop(place)
            rows[number][self._length - room :][: len(cells)] = cells
            if room > len(cells):
                bisect.insort(rooms, (room - len(cells), number))
        self._file.writelines(row.tobytes() for row in rows)
        self.counts["rows"] += len(rows)
        self._waiting, self._tokens_waiting = [], 0


class Batches:
    """A file's rows. Empty rows fill the last batch, so that it needs no compilation of its own.

    With a `seed`, the order follows from it and the epoch.
    """

    def __init__(
        self, path: storage.AnyPath, length: int, batch_size: int, identity: str, seed: int | None = None
    ) -> None:
        self._path, self._length, self._batch_size = path, length, batch_size
        self._latest: tuple[list[int], list[bytes]] = ([], [])  # The three columns ask for the same rows in turn.
        self.rows = path.stat().st_size // (4 * length)
        self._epochs = None if seed is None else Shuffle(self.rows, seed, reshuffle=True)
        ids, positions, labels = (Column(read, self.rows + 1) for read in (self._ids, self._positions, self._labels))
        for column in (ids, positions, labels):
            column.fingerprint, column.checksum = identity, int(identity[:8], 16)  # It would read the rows for those.
        self.dataset = Dataset(
            Pipeline(
                self._start,
                math.ceil(self.rows / batch_size),
                f"{self.rows} rows, in batches of {batch_size}",
                (self._epochs,) if self._epochs else (),
                Table(({"token_ids": ids, "positions": positions}, labels)),
            )
        )

    def _start(self, at: Pass, skip: int) -> Iterator[np.ndarray]:
        order = np.arange(self.rows)
        if self._epochs is not None:
            np.random.default_rng([self._epochs.seed, at.numbers[self._epochs]]).shuffle(order)
        order = np.append(order, np.full(-self.rows % self._batch_size, self.rows))
        return iter(order.reshape(-1, self._batch_size)[skip:])

    def _cells(self, rows: Any) -> np.ndarray:
        rows = np.arange(self.rows + 1)[rows] if isinstance(rows, slice) else np.asarray(rows)
        cells = np.full((len(rows), self._length), _BEGINS, "<u4")
        if (latest := self._latest)[0] != (numbers := rows.tolist()):
            read = storage.each if isinstance(self._path, storage.BucketPath) else map
            self._latest = latest = numbers, list(read(self._row, numbers))
        for place, data in enumerate(latest[1]):
            cells[place, : len(data) // 4] = np.frombuffer(data, "<u4")
        return cells

    def _row(self, number: int) -> bytes:
        size = 4 * self._length
        return storage.read_range(self._path, size * number, size * min(number + 1, self.rows))

    def _ids(self, rows: Any) -> np.ndarray:
        return np.asarray(self._cells(rows) >> _BITS, "int32")

    def _positions(self, rows: Any) -> np.ndarray:
        """Padding has -1."""
        cells, places = self._cells(rows), np.arange(self._length, dtype="int32")
        positions = places - np.maximum.accumulate(np.where(cells & _BEGINS, places, 0), axis=1)
        return np.where(cells & _REAL, positions, -1)

    def _labels(self, rows: Any) -> np.ndarray:
        following = np.roll(self._cells(rows), -1, axis=1)  # A row's first cell begins a document.
        return np.where(following & (_BEGINS | _LEARNED) == _LEARNED, (following >> _BITS).astype("int32"), -1)
