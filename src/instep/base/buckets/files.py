"""An object as a Python file."""

import io
import os
import shutil
from typing import IO, Any

from instep.base.buckets.client import Bucket, when_dropped
from instep.base.scratch import Scratch

_READ_AHEAD_BYTES = 2**20


def open_object(bucket: Bucket, key: str, mode: str, buffering: int, **text: Any) -> IO[Any]:
    """One that is written is uploaded whole at each flush, since an object cannot grow."""
    file: Any
    if (kind := mode.replace("b", "").replace("t", "")) == "r":
        file = _Reader(bucket, key)
        file = io.BufferedReader(file, buffering if buffering > 1 else _READ_AHEAD_BYTES) if buffering else file
    elif kind in ("w", "a"):
        file = _Writer(bucket, key, appends=kind == "a")
    else:
        raise ValueError(f"A file in a bucket opens with the mode r, w or a, and not {mode}.")
    return file if "b" in mode else io.TextIOWrapper(file, **text)


class _Reader(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str) -> None:
        self.name, self.mode = f"{bucket.url}/{key}", "rb"
        self._bucket, self._key, self._place = bucket, key, 0
        self._size = bucket.facts(key).st_size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        place = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._place, os.SEEK_END: self._size}[whence]
        if place < 0:
            raise OSError(f"{self.name} has no byte {place}")
        self._place = place
        return place

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self._next(len(view))
        view[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._size)

    def _next(self, count: int) -> bytes:
        stop = min(self._place + count, self._size)
        data = self._bucket.read(self._key, self._place, stop) if stop > self._place else b""
        self._place += len(data)
        return data


class _Writer(io.BufferedIOBase):
    _is_changed = False

    def __init__(self, bucket: Bucket, key: str, appends: bool) -> None:
        bucket.check(key)
        self.name, self._bucket, self._key = f"{bucket.url}/{key}", bucket, key
        self._scratch = Scratch()
        self._copy = self._scratch.path / "file"
        with self._copy.open("wb") as copy:
            try:
                if appends:
                    shutil.copyfileobj(_Reader(bucket, key), copy, 8 * _READ_AHEAD_BYTES)
            except FileNotFoundError:
                appends = False
        self._is_changed = not appends

    def __del__(self) -> None:
        when_dropped(self.close)

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        if self.closed:
            raise ValueError(f"{self.name} is closed.")
        with self._copy.open("ab") as copy:
            self._is_changed = True
            return copy.write(data)

    def flush(self) -> None:
        if self._is_changed:
            self._bucket.upload(self._key, self._copy)
            self._is_changed = False
