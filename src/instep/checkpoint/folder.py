"""A folder of checkpoints. Each is written in place, since a mounted bucket cannot rename.

An empty file marks one as unfinished until its manifest is written. Only the files that it lists are ever deleted.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from instep.base import observer
from instep.base.errors import InputError
from instep.checkpoint import manifest
from instep.checkpoint.lease import Lease
from instep.checkpoint.sharing import names_in

FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
UNFINISHED = "instep-unfinished"
_DAMAGED = "instep-damaged"
_DELETING = "deleting.json"
_PROBE = ".instep-partial-"


class Entry(NamedTuple):
    step: int
    version: int  # A step that is saved again gets the next.
    path: Path


class Health(NamedTuple):
    """What a manifest says about values that are not finite."""

    flaws: Mapping[str, int] | None = None
    ruin: str | None = None


class Folder:
    """There is one for each path, since a lease belongs to the whole process."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.pending: Future[None] | None = None  # the save that is under way
        self.damaged: set[Path] = set()
        self.ruined: set[Path] = set()  # Training has gone back behind these.
        self._health: dict[Path, Health] = {}
        self._lease = Lease(path)
        weakref.finalize(self, self._lease.release)

    def entries(self) -> list[Entry]:
        """The checkpoints, whole or not, with the newest first."""
        found = []
        with (
            explained(f"{self.path} cannot be read as a folder of checkpoints"),
            contextlib.suppress(FileNotFoundError),
        ):
            for path in self.path.iterdir():
                name = re.fullmatch(r"step-(\d+)(?:\.(\d+))?", path.name)
                inside = set(names_in(path)) if name else set()
                is_marked = not inside.isdisjoint((UNFINISHED, _DAMAGED, _DELETING))
                if name and not is_marked and (manifest.NAME in inside or "_METADATA" in names_in(path / "arrays")):
                    found.append(Entry(int(name[1]), int(name[2] or 0), path))
        return sorted(found, reverse=True)

    def last_sound(self) -> tuple[int | None, Mapping[str, int] | None]:
        """The step and the flaws of the newest checkpoint that training had not ruined."""
        entry = next((entry for entry in self.entries() if not self._health_of(entry).ruin), None)
        return (None, None) if entry is None else (entry.step, self._health_of(entry).flaws)

    def claim(self) -> None:
        """Become the folder's one writer, and clear away what a killed one left half done."""
        if self._lease.is_held():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lease.take()
        self._health.clear()
        for path in list(self.path.iterdir()):
            inside = names_in(path) if path.name.startswith("step-") and not path.is_symlink() else []
            if path.name.startswith(_PROBE) or UNFINISHED in inside:
                self.discard(path)
            elif _DELETING in inside:
                _delete_listed(path)

    def release(self) -> None:
        """Let another job write here."""
        self._lease.release()

    def stage(self, step: int | None) -> Path:
        """Claim it, and make the folder of an unfinished checkpoint. Without a step it is only there to be seen."""
        for attempts_left in reversed(range(3)):
            try:
                self.claim()
                staging = self.path / f"{_PROBE}{uuid.uuid4().hex}" if step is None else self._place_for(step)
                staging.mkdir()
                _mark(staging, UNFINISHED)
                break
            except FileNotFoundError:  # Someone is deleting the folder.
                if not attempts_left:
                    raise
        return staging

    def discard(self, staging: Path) -> None:
        """Delete an unfinished checkpoint. Its mark goes last, so that no kill leaves it for a damaged one."""
        for name in sorted(names_in(staging), key=UNFINISHED.__eq__):
            with contextlib.suppress(OSError):
                (shutil.rmtree if (staging / name).is_dir() else os.unlink)(staging / name)
        with contextlib.suppress(OSError):
            staging.rmdir()

    def commit(self, staging: Path, content: Mapping[str, Any]) -> None:
        """Make it the newest."""
        if not self._lease.is_held():
            self.claim()  # This discards it.
        (staging / UNFINISHED).stat()
        manifest.write(staging, content)
        (staging / UNFINISHED).unlink()
        _flush(staging)
        _flush(self.path)
        self._health[staging] = Health(content["flaws"], content["ruin"])

    def prune(self, keep: int | None) -> None:
        """Delete the oldest, so that `keep` steps are left, in two versions at most.

        A ruined checkpoint takes no sound one's place, and stays only while it is the newest.
        """
        entries = self.entries() if keep else []
        sound = [entry for entry in entries if not self._health_of(entry).ruin]
        unwanted = [entry for entry in entries[1:] if entry not in sound]
        for rank, (_, versions) in enumerate(itertools.groupby(sound, lambda entry: entry.step)):
            unwanted += list(versions)[2 if keep and rank < keep else 0 :]
        for entry in unwanted:
            self._delete(entry.path)

    def clear(self) -> None:
        """Delete the checkpoints, and the folder too if that leaves it empty."""
        for entry in reversed(self.entries()):
            self._delete(entry.path)
        self.release()
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def _place_for(self, step: int) -> Path:
        """First the checkpoints that a restore has passed over make way."""
        for path in filter(Path.exists, self.damaged):
            try:
                path.rename(_free(self.path / f"damaged-{path.name}"))
            except OSError:
                _mark(path, _DAMAGED)
        for path in self.ruined:
            self._delete(path)
        self.damaged, self.ruined = set(), set()
        first = max((entry.version + 1 for entry in self.entries() if entry.step == step), default=0)
        with contextlib.suppress(OSError):  # A kill may have left it empty.
            (self.path / f"step-{step}").rmdir()
        return _free(self.path / f"step-{step}", first)

    def _health_of(self, entry: Entry) -> Health:
        if entry.path not in self._health:
            content: dict[str, Any] = {}
            with contextlib.suppress(manifest.Damaged, InputError):
                content = manifest.read(entry.path / manifest.NAME)
            self._health[entry.path] = Health(content.get("flaws"), content.get("ruin"))
        return self._health[entry.path]

    def _delete(self, path: Path) -> None:
        self._health.pop(path, None)
        with contextlib.suppress(manifest.Damaged, InputError):  # Without its list, nobody knows which files are ours.
            if not path.is_symlink():
                manifest.read(path / manifest.NAME)
                _mark(path, _DELETING)
                _delete_listed(path)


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
    return _open.get(path) or _open.setdefault(path, Folder(observer.current.checkpoint_folder(path)))


@contextlib.contextmanager
def explained(what: str) -> Iterator[None]:
    """A block whose trouble with the disk is the user's to repair."""
    try:
        yield
    except OSError as error:
        is_full = error.errno in FULL
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        repair = "Free some space, keep fewer checkpoints, or use another folder" if is_full else "Use another folder"
        raise InputError(f"{what}: {cause}. {repair}.") from None


def _free(path: Path, first: int = 0) -> Path:
    taken = set(os.listdir(path.parent))
    names = (f"{path.name}.{n}" if n else path.name for n in itertools.count(first))
    return path.with_name(next(name for name in names if name not in taken))


def _mark(folder: Path, name: str) -> None:
    (folder / name).write_bytes(b"")


def _flush(folder: Path) -> None:
    directory = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        os.fsync(directory)
    os.close(directory)


def _delete_listed(checkpoint: Path) -> None:
    root, files = checkpoint.resolve(), []
    for listing in (manifest.NAME, _DELETING):  # The mark may be the manifest itself, under that name.
        with contextlib.suppress(manifest.Damaged):
            files += manifest.read(root / listing)["files"]
    paths = [root / name for name in (*files, manifest.NAME, _DELETING)]
    for path in paths:
        if path.parent.resolve() == path.parent:
            path.unlink(missing_ok=True)
    for folder in sorted({parent for path in paths for parent in path.parents if parent.is_relative_to(root)})[::-1]:
        with contextlib.suppress(OSError):
            folder.rmdir()
