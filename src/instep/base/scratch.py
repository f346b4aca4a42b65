"""Temporary folders for files on their way to a bucket or from one. Those of a killed process do not pile up."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import weakref
from pathlib import Path


class Scratch:
    """A private folder, which goes when it is closed or dropped. Its process holds a lock on it meanwhile."""

    def __init__(self) -> None:
        prefix = f"instep-scratch-{socket.gethostname()}-"  # A lock may hold on one host only.
        for other in Path(tempfile.gettempdir()).glob(f"{prefix}*/files"):
            _sweep(other.parent)
        root = tempfile.mkdtemp(prefix=prefix)
        lock = os.open(root, os.O_RDONLY)
        self.close = weakref.finalize(self, _remove, root, lock, os.getpid())
        with contextlib.suppress(OSError):  # Where there are no locks, nobody sweeps.
            fcntl.flock(lock, fcntl.LOCK_EX)
        self.path = Path(root, "files")
        self.path.mkdir()

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.close()


def _sweep(root: Path) -> None:
    with contextlib.suppress(OSError):
        lock = os.open(root, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            if os.fstat(lock).st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(root)
        finally:
            os.close(lock)


def _remove(root: str, lock: int, process: int) -> None:
    if os.getpid() == process:
        shutil.rmtree(root, ignore_errors=True)
    os.close(lock)
