"""Give one process a right, such as to write in a folder, with a file that it makes and renews.

The system's locks will not do. Lustre and NFS may be mounted without them, or with ones that hold on one host only, and
so are buckets. In a bucket itself each write of the file is conditional on what it held, so no two jobs both succeed.
"""

import contextlib
import json
import math
import os
import socket
import threading
import time
import uuid
import zlib
from pathlib import Path
from typing import Any

from instep.base.errors import BucketError, InputError
from instep.base.processes import status_of
from instep.base.storage import AnyPath
from instep.cluster import progress, supervised

_RENEWAL_SECONDS = 2.0
_PATIENCE_SECONDS = 10.0  # for a sign of life from another host
_EXPIRY_SECONDS = 600.0  # by two hosts' clocks
TRUSTED_SHARE = 0.75  # of the time after which others take a silent process for dead, and in which it relies on itself


class Lease:
    """A process that has been taken for dead finds that out before it next writes.

    Others take the lease once the file has been the same for `patience` seconds, each by its own clock.
    """

    def __init__(self, path: AnyPath, patience: float | None = None) -> None:
        self._path, self._patience = path, patience or _PATIENCE_SECONDS
        self._renewal = patience / 5 if patience else _RENEWAL_SECONDS
        self._note: dict[str, Any] = {}
        self._guard, self._is_over = threading.RLock(), threading.Event()
        self._seen: bytes | None = None  # another's text
        self._unchanged, self._looked = 0.0, 0.0  # for so many seconds, by that time
        self._valid = math.inf, math.inf  # from and until

    @property
    def is_valid(self) -> bool:
        """Whether it was renewed so lately that nobody can have taken it. This waits for nothing."""
        return bool(self._note) and self._valid[0] <= time.monotonic() < self._valid[1]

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
            # The other job may have ended well meanwhile.
            if not self._replace(text) and not (text is not None and self._replace(None)):
                raise self._taken(_parse(self._read()))

    def try_take(self, may_be_first: bool) -> bool:
        """As `take`, for one who asks again and again, and does not wait. A frozen holder counts as gone."""
        with self._guard:
            self._end()
            if (text := self._look()) is None:
                return may_be_first and self._replace(None)
            return (self._is_known_alive(text) is False or self._unchanged >= self._patience) and self._replace(text)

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

    def _replace(self, text: bytes | None) -> bool:
        note = {
            "holder": f"process {os.getpid()} on {socket.gethostname()}",
            "token": uuid.uuid4().hex,
            "folder": str(self._path.parent),
            "system": _system(),
            "pid": os.getpid(),
            "started": _start_of(os.getpid()),
            "launch": [supervised.terms.launch, supervised.terms.start],
        }
        began = time.monotonic()
        if not self._write(note, text):
            return False
        self._note, self._is_over = note, threading.Event()
        self._valid = began, began + TRUSTED_SHARE * self._patience
        threading.Thread(target=self._renew, args=(self._is_over,), name="instep-lease", daemon=True).start()
        return True

    def _renew(self, is_over: threading.Event) -> None:
        while not is_over.wait(self._renewal):
            with self._guard, contextlib.suppress(OSError, BucketError):
                began, text = time.monotonic(), self._read()
                # A renewal on a full disk may have left it empty.
                is_own = not is_over.is_set() and (text == b"" or _parse(text).get("token") == self._note["token"])
                if is_own and self._write(self._note, text):
                    # A late renewal may have overwritten a successor's note, who must first have time to notice.
                    since = self._valid[0] if time.monotonic() < self._valid[1] else time.monotonic() + self._patience
                    self._valid = since, began + TRUSTED_SHARE * self._patience

    def _is_known_alive(self, text: bytes) -> bool | None:
        note, own = _parse(text), supervised.terms
        launch, start = note.get("launch") or (None, own.start)
        if launch == own.launch and start < own.start:
            return False  # The launcher has put this worker in its place.
        if note and note["system"] and note["system"] == _system():
            is_copy = note["folder"] != str(self._path.parent) and not _is_same(note["folder"], self._path.parent)
            return not is_copy and note["pid"] != os.getpid() and _start_of(note["pid"]) == note["started"]
        return False if text and time.time() - note.get("time", 0) > _EXPIRY_SECONDS else None

    def _is_alive(self, text: bytes) -> bool:
        if (is_alive := self._is_known_alive(text)) is not None:
            return is_alive
        self._seen = None
        with progress.slow_work():
            while (now := self._look()) == text and self._unchanged < self._patience:
                time.sleep(0.1)
        return now not in (text, None)

    def _look(self) -> bytes | None:
        began, text = time.monotonic(), self._read()
        # While the storage is out, the holder cannot give a sign.
        passed = began - self._looked + min(time.monotonic() - began, 1.0)
        self._unchanged = self._unchanged + passed if text == self._seen else 0.0
        self._seen, self._looked = text, time.monotonic()
        return text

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
        if note is self._note:
            self._path.write_bytes(data)
            return True
        if old is not None and not self._remove(old):
            return False
        try:
            with self._path.open("xb") as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def _remove(self, old: bytes) -> bool:
        """Of several who have found it stale, one may. Another would otherwise remove that one's new file."""
        claim = self._path.with_name(f"{self._path.name}.{zlib.crc32(old):08x}")
        assert isinstance(claim, Path)
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            with contextlib.suppress(OSError):
                if abs(time.time() - claim.stat().st_mtime) > self._patience:  # Its maker was killed.
                    claim.unlink()
                    return self._remove(old)
            return False
        try:
            if is_stale := self._read() == old:
                self._path.unlink(missing_ok=True)
        finally:
            claim.unlink(missing_ok=True)
        return is_stale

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
    status = status_of(pid)
    return "" if status is None or status.has_ended else str(status.started)
