"""Keep a second job out of a folder, with a file that its one writer makes and renews.

The system's locks will not do. Lustre and NFS may be mounted without them, or with ones that hold on one host only, and
so are buckets. In a bucket itself each write of the file is conditional on what it held, so no two jobs both succeed.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from instep.base.errors import BucketError, InputError
from instep.base.storage import AnyPath
from instep.cluster import progress

NAME = "instep.lock"
_RENEWAL_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0  # for a sign of life from another host
_EXPIRY_SECONDS = 600.0  # by two hosts' clocks


class Lease:
    """A job that has been taken for dead finds that out before it next writes."""

    def __init__(self, folder: AnyPath) -> None:
        self._path = folder / NAME
        self._note: dict[str, Any] = {}
        self._guard, self._is_over = threading.RLock(), threading.Event()

    def is_held(self) -> bool:
        """Whether the file is this job's. It raises if another job has taken its place."""
        with self._guard:
            found = _parse(self._read()) if self._note else {}
            if found and found["token"] != self._note["token"]:
                self._end()
                raise self._taken(found)
            return bool(found)

    def take(self) -> None:
        """Make the file, once any other job that has made it is known to be gone."""
        with self._guard:
            self._end()
            if (text := self._read()) is not None and self._is_alive(text):
                raise self._taken(_parse(text))
            note = {
                "holder": f"process {os.getpid()} on {socket.gethostname()}",
                "token": uuid.uuid4().hex,
                "folder": str(self._path.parent),
                "system": _system(),
                "pid": os.getpid(),
                "started": _start_of(os.getpid()),
            }
            # The other job may have ended well meanwhile.
            if not self._write(note, text) and not (text is not None and self._write(note, None)):
                raise self._taken(_parse(self._read()))
            self._note, self._is_over = note, threading.Event()
            threading.Thread(target=self._renew, args=(self._is_over,), name="instep-lease", daemon=True).start()

    def is_abandoned(self) -> bool:
        """Whether there is a file whose job is known, without waiting, to be gone."""
        return (text := self._read()) is not None and self._is_known_alive(text) is False

    def release(self) -> None:
        """Let another job take it. A forked process leaves it to its parent."""
        if self._note.get("pid") == os.getpid():
            with self._guard, contextlib.suppress(OSError, InputError):
                try:
                    if self.is_held():
                        self._path.unlink()
                finally:
                    self._end()

    def _end(self) -> None:
        self._note = {}
        self._is_over.set()

    def _renew(self, is_over: threading.Event) -> None:
        while not is_over.wait(_RENEWAL_SECONDS):
            with self._guard, contextlib.suppress(OSError, BucketError):
                text = self._read()
                # A renewal on a full disk may have left it empty.
                if not is_over.is_set() and (text == b"" or _parse(text).get("token") == self._note["token"]):
                    self._write(self._note, text)

    def _is_known_alive(self, text: bytes) -> bool | None:
        note = _parse(text)
        if note and note["system"] and note["system"] == _system():
            is_copy = note["folder"] != str(self._path.parent) and not _is_same(note["folder"], self._path.parent)
            return not is_copy and note["pid"] != os.getpid() and _start_of(note["pid"]) == note["started"]
        return False if text and time.time() - note.get("time", 0) > _EXPIRY_SECONDS else None

    def _is_alive(self, text: bytes) -> bool:
        if (is_alive := self._is_known_alive(text)) is not None:
            return is_alive
        waited, last = 0.0, time.monotonic()
        with progress.slow_work():
            while (now := self._read()) == text and waited < _PATIENCE_SECONDS:
                time.sleep(0.1)
                # While the storage is out, the other job cannot give a sign.
                waited, last = waited + min(time.monotonic() - last, 1.0), time.monotonic()
        return now not in (text, None)

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _write(self, note: dict[str, Any], old: bytes | None) -> bool:
        """In place of `old`. Return False if another job was quicker."""
        data = json.dumps(note | {"time": time.time()}).encode("ascii")
        if not isinstance(self._path, Path):
            return self._path.swap(old, data)
        is_renewal = note is self._note
        if old is not None and not is_renewal:
            self._path.unlink(missing_ok=True)
        try:
            with self._path.open("wb" if is_renewal else "xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def _taken(self, note: dict[str, Any]) -> InputError:
        holder = f" ({note['holder']})" if note else ""
        return InputError(
            f"Another job{holder} saves its checkpoints in {self._path.parent}. Stop it, or use another folder."
        )


def _parse(text: bytes | None) -> dict[str, Any]:
    kinds = {"holder": str, "token": str, "folder": str, "system": str, "pid": int, "started": str, "time": float}
    with contextlib.suppress(ValueError, AttributeError):
        note: dict[str, Any] = json.loads(text or b"")
        if all(isinstance(note.get(name), kind) for name, kind in kinds.items()):
            return note
    return {}


def _is_same(first: str, second: AnyPath) -> bool:
    return isinstance(second, Path) and os.path.exists(first) and os.path.samefile(first, second)


def _system() -> str:
    """The same for processes that know each other by their numbers. It is empty where that cannot be told."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _start_of(pid: int) -> str:
    """When a process started, which tells it from a later one with its number. It is empty if it has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if state in (b"Z", b"X") else fields[18].decode()
