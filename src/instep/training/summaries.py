"""Write TensorBoard's events without TensorFlow."""

import atexit
import functools
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np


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

    os.makedirs(folder, exist_ok=True)
    writer = _writer(os.path.abspath(folder), os.stat(folder).st_ino)
    for content in contents:
        writer.write_event(Event(wall_time=time.time(), step=step, **content))
    writer.flush()


@functools.lru_cache(8)
def _writer(folder: str, inode: int) -> Any:
    """A folder that has been made anew needs a new file."""
    from tensorboardX.event_file_writer import EventsWriter

    writer = EventsWriter(os.path.join(folder, "events"), f".{os.getpid()}")
    atexit.register(writer.close)
    return writer
