"""Write TensorBoard's events without TensorFlow."""

import atexit
import functools
import os
import time
from collections.abc import Mapping
from typing import Any

from instep.base import storage

import numpy as np

_LARGEST_UPLOAD = 2**18  # bytes. An object cannot grow, so each write sends all of its file.


def forget_summaries(folder: str, step: int) -> None:
    """Have TensorBoard drop what an earlier run wrote from `step` on."""
    from tensorboardX.proto.event_pb2 import SessionLog

    _write(folder, step, [{"session_log": SessionLog(status=SessionLog.START)}])


def write_summary(folder: str, step: int, scores: Mapping[str, Any]) -> None:
    """Add the single numbers to the folder's events."""
    from tensorboardX.summary import scalar  # slow to import

    _write(folder, step, [{"summary": scalar(name, float(v))} for name, v in scores.items() if not np.ndim(v)])


def _write(folder: str, step: int, contents: list[dict[str, Any]]) -> None:
    from tensorboardX.proto.event_pb2 import Event

    (path := storage.as_path(folder)).mkdir(parents=True, exist_ok=True)
    events = _events(path.absolute(), 0 if isinstance(path, storage.BucketPath) else path.stat().st_ino)
    events.add([Event(wall_time=time.time(), step=step, **content) for content in contents])


class _Events:
    def __init__(self, folder: storage.AnyPath) -> None:
        self._folder, self._files = folder, 0
        self._begin_file()

    def add(self, events: list[Any]) -> None:
        for event in events:
            self._writer.write_event(event)
        self._writer.flush()
        self._mirror.push()
        is_uploaded = isinstance(self._folder, storage.BucketPath)
        if is_uploaded and sum(file.stat().st_size for file in self._mirror.path.iterdir()) > _LARGEST_UPLOAD:
            self.close()
            self._begin_file()

    def _begin_file(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter

        self._mirror, self._files = storage.Mirror(self._folder), self._files + 1
        self._writer = EventsWriter(str(self._mirror.path / "events"), f".{os.getpid()}.{self._files:06}")

    def close(self) -> None:
        self._writer.close()


@functools.lru_cache(8)
def _events(folder: storage.AnyPath, inode: int) -> _Events:
    """A folder that has been made anew needs a new file."""
    events = _Events(folder)
    atexit.register(events.close)
    return events
