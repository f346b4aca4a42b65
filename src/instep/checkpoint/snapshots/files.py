"""A snapshot in a file: a head, the parts, and a manifest. An archive holds one after another.

Only the workers of one job read them, so the format is free to change.
"""

import contextlib
import json
import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

_HEAD = struct.Struct("!3Q")  # the manifest's place, size and checksum
START = 64  # of the first part
CHUNK = 2**22  # bytes that are read or sent at a time


class Slot:
    """A file in memory that this worker fills again and again. Its head is written last."""

    def __init__(self, path: str) -> None:
        self._file = os.open(path, os.O_RDWR)
        self._view = np.empty(0, "uint8")
        self._size = 0  # of the snapshot that it holds

    def begin(self, size: int) -> np.ndarray:
        """Give up the snapshot that it holds, and return its first bytes to fill."""
        os.pwrite(self._file, bytes(_HEAD.size), 0)
        if len(self._view) < size:
            os.ftruncate(self._file, size)
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            self._view = np.frombuffer(mmap.mmap(self._file, size, flags), "uint8")
        return self._view

    def write(self, data: bytes, place: int) -> None:
        """Beyond those bytes."""
        _write(self._file, data, place)

    def commit(self, manifest: Mapping[str, Any], place: int) -> None:
        text = json.dumps(manifest).encode()
        self.write(text, place)
        self.write(_HEAD.pack(place, len(text), google_crc32c.value(text)), 0)
        self._size = place + len(text)

    def archive(self, path: str) -> bool:
        """Add its snapshot to that file, unless that would take more than half of the room on the disk."""
        with contextlib.suppress(OSError), open(path, "r+b", buffering=0) as file:
            disk, end = os.fstatvfs(file.fileno()), file.seek(0, os.SEEK_END)
            if end + 2 * self._size > disk.f_bavail * disk.f_frsize:
                return False
            try:
                for first in range(0, self._size, CHUNK):
                    _write(file.fileno(), os.pread(self._file, min(CHUNK, self._size - first), first), end + first)
            except OSError:
                file.truncate(end)
                raise
            return True
        return False

    def clear(self) -> None:
        """Give the memory back."""
        self._view = np.empty(0, "uint8")
        os.ftruncate(self._file, 0)


class Stored(NamedTuple):
    """A snapshot that an earlier worker has left."""

    file: int
    start: int
    manifest: dict[str, Any]

    def chunks(self, part: str, first: int = 0, size: int | None = None) -> Iterator[bytes]:
        """Some bytes of one of its parts, or all."""
        place, whole = self.manifest["held"][part]
        place, count = self.start + place + first, whole if size is None else size
        return (os.pread(self.file, min(CHUNK, count - done), place + done) for done in range(0, count, CHUNK))


def stored_in(file: int) -> Iterator[Stored]:
    """Those that were written to their end."""
    start = 0
    while len(head := os.pread(file, _HEAD.size, start)) == _HEAD.size:
        place, size, checksum = _HEAD.unpack(head)
        if not 0 < size <= os.fstat(file).st_size - start - place:
            return
        if google_crc32c.value(text := os.pread(file, size, start + place)) != checksum:
            return
        yield Stored(file, start, json.loads(text))
        start += place + size


def _write(file: int, data: bytes, place: int) -> None:
    done = os.pwrite(file, data, place)
    while done < len(data):
        done += os.pwrite(file, data[done:], place + done)
