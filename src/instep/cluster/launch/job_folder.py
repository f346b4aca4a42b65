"""The folder in which the launchers of an elastic job agree on a leader, and where that one leaves the record."""

import contextlib
import shutil
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from instep.base import storage
from instep.base.digests import short_digest
from instep.base.errors import InputError
from instep.cluster.launch.record import Record
from instep.cluster.lease import Lease

RECORD = "job.json"
_UNUSABLE = (OSError, InputError)


class JobFolder:
    """Only the holder of its lease writes here, and the workers that it has started."""

    def __init__(self, given: str | None, hosts: Sequence[str], program: str, patience: float) -> None:
        """`program` tells apart the jobs of one host, and what each has saved."""
        name = short_digest(hosts if hosts[1:] else program)
        self.path = storage.as_path(given or Path(".instep", f"job-{name}")).resolve()
        self.saves = self.path / f"saved-{short_digest(program)}"
        self.pause = 0.05 if isinstance(self.path, Path) else 1.0  # seconds between looks, which a bucket charges for
        self._lease = Lease(self.path / "leader.lock", patience)
        self._unwritten: str | None = None
        self._writer: threading.Thread | None = None

    def check(self) -> None:
        """Raise now what a later write would."""
        with storage.explained(f"The job's folder {self.path} cannot be used", "Give another as --job-dir"):
            storage.check_writable(self.path)

    @property
    def is_held(self) -> bool:
        return self._lease.is_valid

    def try_lead(self, may_be_first: bool) -> bool:
        """Take the lease if it has expired, or if there is none and this host `may_be_first`."""
        with contextlib.suppress(*_UNUSABLE):
            self.path.mkdir(parents=True, exist_ok=True) if may_be_first else None
            return self._lease.try_take(may_be_first)
        return False

    def read(self) -> Record | None:
        """None unless it is there and whole."""
        with contextlib.suppress(*_UNUSABLE):
            return Record.parse((self.path / RECORD).read_bytes())
        return None

    def publish(self, record: Record) -> None:
        """In the background, since storage may stall."""
        self._unwritten = record.as_text()
        if self._writer is None or not self._writer.is_alive():
            self._writer = threading.Thread(target=self._catch_up, name="instep-record", daemon=True)
            self._writer.start()

    def flush(self, seconds: float) -> None:
        """Return when that is done, or the time is over."""
        deadline = time.monotonic() + seconds
        while self._writer is not None and self._writer.is_alive() and time.monotonic() < deadline:
            self._writer.join(0.1)

    def write(self, record: Record) -> None:
        """At once. A job of one host needs no lease for it."""
        self._store(record.as_text())

    def release(self) -> None:
        """Let another host lead."""
        self._lease.release()

    def tidy(self, keeps_record: bool) -> None:
        """The job has ended well. A host that was cut off learns that from the record."""
        with contextlib.suppress(*_UNUSABLE):
            shutil.rmtree(self.saves) if isinstance(self.saves, Path) else self.saves.remove_all()
        with contextlib.suppress(*_UNUSABLE):
            if not keeps_record:
                (self.path / RECORD).unlink(missing_ok=True)
                self.path.rmdir()
                self.path.parent.rmdir() if self.path.parent.name == ".instep" else None

    def _catch_up(self) -> None:
        while (text := self._unwritten) is not None and self.is_held:
            self._unwritten = None
            self._store(text)

    def _store(self, text: str) -> None:
        with contextlib.suppress(*_UNUSABLE):
            (self.path / RECORD).write_text(text)
