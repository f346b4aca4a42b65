"""A folder of checkpoints. Each appears by one rename, and only the files that it lists are ever deleted."""

import contextlib
import errno
import fcntl
import itertools
import os
import re
import shutil
import socket
import tempfile
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

from instep.checkpoint import manifest
from instep.errors import InputError
from instep.frames import warn

_LOCK = "instep.lock"
_STAGING = ".instep-partial-"
_DELETING = "deleting.json"


class Entry(NamedTuple):
    step: int
    version: int  # A step that is saved again gets the next.
    path: Path


class Folder:
    """There is one for each path, since a lock belongs to the whole process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending: Future[None] | None = None  # the save that is under way
        self.damaged: set[Path] = set()
        self._unlock: weakref.finalize[..., Folder] | None = None

    def entries(self) -> list[Entry]:
        """The checkpoints, whole or not, with the newest first."""
        found = []
        with (
            explained(f"{self.path} cannot be read as a folder of checkpoints"),
            contextlib.suppress(FileNotFoundError),
        ):
            for path in self.path.iterdir():
                name = re.fullmatch(r"step-(\d+)(?:\.(\d+))?", path.name)
                is_ours = name and any((path / own).exists() for own in (manifest.NAME, "arrays/_METADATA"))
                if name and is_ours and not (path / _DELETING).exists():
                    found.append(Entry(int(name[1]), int(name[2] or 0), path))
        return sorted(found, reverse=True)

    def claim(self) -> None:
        """Become the folder's one writer, and clear away what a killed one left half done."""
        if self._unlock is not None and (self.path / _LOCK).exists():
            return
        self.release()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                holder = os.read(lock, 200).decode(errors="replace")
                os.close(lock)
                raise InputError(
                    f"Another job ({holder}) saves its checkpoints in {self.path}. Stop it, or use another folder."
                ) from None
            warn(f"{self.path} cannot be locked, so a second job in it would go unnoticed.")
        self._unlock = weakref.finalize(self, os.close, lock)
        os.ftruncate(lock, 0)
        os.write(lock, f"process {os.getpid()} on {socket.gethostname()}".encode())
        for staging in self.path.glob(f"{_STAGING}*"):
            shutil.rmtree(staging, ignore_errors=True)
        for listing in self.path.glob(f"step-*/{_DELETING}"):
            _delete_listed(listing)

    def release(self) -> None:
        """Let another job write here."""
        if self._unlock is not None:
            self._unlock()
        self._unlock = None

    def stage(self) -> Path:
        """An empty folder in which to write a checkpoint."""
        staging = Path(tempfile.mkdtemp(prefix=_STAGING, dir=self.path))
        staging.chmod(self.path.stat().st_mode)
        return staging

    def commit(self, staging: Path, step: int, keep: int | None) -> None:
        """Make it the newest. Then delete the oldest, so that `keep` steps are left, in two versions at most."""
        for path in filter(Path.exists, self.damaged):
            path.rename(_free(self.path / f"damaged-{path.name}"))
        self.damaged.clear()
        first = max((entry.version + 1 for entry in self.entries() if entry.step == step), default=0)
        staging.rename(_free(self.path / f"step-{step}", first))
        directory = os.open(self.path, os.O_RDONLY)
        with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
            os.fsync(directory)
        os.close(directory)
        for rank, (_, versions) in enumerate(itertools.groupby(self.entries(), lambda entry: entry.step)):
            for entry in list(versions)[2 if rank < keep else 0 :] if keep else ():
                _delete(entry.path)

    def clear(self) -> None:
        """Delete the checkpoints, and the folder too if that leaves it empty."""
        for entry in reversed(self.entries()):
            _delete(entry.path)
        (self.path / _LOCK).unlink(missing_ok=True)
        self.release()
        with contextlib.suppress(OSError):
            self.path.rmdir()


_open: weakref.WeakValueDictionary[Path, Folder] = weakref.WeakValueDictionary()


def open_folder(directory: str | os.PathLike[str]) -> Folder:
    """The folder, which need not exist."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory) or "://" in os.fspath(directory):
        raise InputError(
            f"The folder for checkpoints is {directory!r}. Give a path on a file system that all workers share. A "
            "bucket must be mounted first."
        )
    path = Path(directory).expanduser().resolve()
    if os.path.isfile(path / manifest.NAME) and os.path.isdir(path / "arrays"):
        raise InputError(
            f"{path} is one checkpoint. Give its folder, {path.parent}, and choose with restore(step=...)."
        )
    return _open.setdefault(path, Folder(path))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """A block whose trouble with the disk is the user's to repair."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        repair = "Free some space, keep fewer checkpoints, or use another folder" if is_full else "Use another folder"
        raise InputError(f"{what}: {cause}. {repair}.") from None


def _free(path: Path, first: int = 0) -> Path:
    names = (path.with_name(f"{path.name}.{n}") if n else path for n in itertools.count(first))
    return next(name for name in names if not os.path.lexists(name))


def _delete(path: Path) -> None:
    with contextlib.suppress(manifest.Damaged, InputError):  # Without its list, nobody knows which files are ours.
        if not path.is_symlink():
            manifest.read(path / manifest.NAME)
            _delete_listed((path / manifest.NAME).rename(path / _DELETING))


def _delete_listed(listing: Path) -> None:
    with contextlib.suppress(manifest.Damaged):
        root = listing.parent.resolve()
        paths = [root / name for name in manifest.read(listing)["files"]]
        for path in paths:
            if path.parent.resolve() == path.parent:
                path.unlink(missing_ok=True)
        listing.unlink()
        folders = {root, *(parent for path in paths for parent in path.parents if root in parent.parents)}
        for folder in sorted(folders, reverse=True):
            with contextlib.suppress(OSError):
                folder.rmdir()
