"""Files in memory that have no name. On Linux, the user's other processes can open them through their holder."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

_CLOSE_ON_EXEC = 1


def nameless_file(label: str) -> int:
    """A new one, or -1. conda's Python has no `os.memfd_create`, even where the system does."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None)
    return -1 if create is None else int(create(label.encode(), _CLOSE_ON_EXEC))


def path_of(descriptor: int) -> str:
    """Where another process finds one of this one's open files."""
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def has_label(path: str, label: str) -> bool:
    """Whether that is such a file. On another machine, the same path would be some other."""
    return os.readlink(path).startswith(f"/memfd:{label} ")


def all_with_label(label: str) -> Iterator[Path]:
    """Those of all processes that this user may look into."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            for path in process.joinpath("fd").iterdir():
                with contextlib.suppress(OSError):
                    if has_label(str(path), label):
                        yield path
