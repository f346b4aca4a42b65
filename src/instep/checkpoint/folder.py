"""A folder of checkpoints. Each is written in place, since a bucket cannot rename.

An empty file marks one as unfinished until its manifest is written. Only the files that it lists are ever deleted.
"""

import contextlib
import itertools
import os
import re
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from instep.base import observer, storage
from instep.base.errors import BucketError, InputError
from instep.base.storage import AnyPath, BucketPath
from instep.checkpoint import manifest
from instep.checkpoint.sharing import names_in
from instep.cluster.lease import Lease

UNFINISHED = "instep-unfinished"
_DAMAGED = "instep-damaged"
_DELETING = "deleting.json"
_PROBE = ".instep-partial-"
_STEP = re.compile(r"step-(\d+)(?:\.(\d+))?")
_FROM_A_HELPER = re.compile(r"arrays/array_\d+/c(/\d+)*|worker-\d+\.(json|done|failed-\w+)")


class Entry(NamedTuple):
    step: int
    version: int  # A step that is saved again gets the next.
    path: AnyPath


class Health(NamedTuple):
    """What a manifest says about values that are not finite."""

    flaws: Mapping[str, int] | None = None
    ruin: str | None = None


class Folder:
    """There is one for each path, since a lease belongs to the whole process."""

    def __init__(self, path: AnyPath) -> None:
        self.path = path
        self.pending: Future[None] | None = None  # the save that is under way
        self.damaged: set[AnyPath] = set()
        self.ruined: set[AnyPath] = set()  # Training has gone back behind these.
        self._health: dict[AnyPath, Health] = {}
        self._lease = Lease(path / "instep.lock")
        weakref.finalize(self, storage.when_dropped, self._lease.release)

    def entries(self) -> list[Entry]:
        """The checkpoints, whole or not, with the newest first."""
        found = self._named()
        return list(itertools.compress(found, self._each(_is_checkpoint, found)))

    def newest(self, step: int | None = None) -> Iterator[Entry]:
        """The same, or those of one step, with a look into each only when it is asked for."""
        return filter(_is_checkpoint, (entry for entry in self._named() if step in (None, entry.step)))

    def explained(self, what: str) -> contextlib.AbstractContextManager[None]:
        """A block whose trouble with the storage is the user's to repair."""
        if isinstance(self.path, BucketPath):
            return storage.explained(what, "Run again", "Files pass through TMPDIR, so set that to a larger disk")
        return storage.explained(
            what, "Use another folder", "Free some space, keep fewer checkpoints, or use another folder"
        )

    def last_sound(self) -> tuple[int | None, Mapping[str, int] | None]:
        """The step and the flaws of the newest checkpoint that training had not ruined."""
        entry = next((entry for entry in self.newest() if not self._health_of(entry).ruin), None)
        return (None, None) if entry is None else (entry.step, self._health_of(entry).flaws)

    def claim(self) -> None:
        """Become the folder's one writer, and clear away what a killed one left half done."""
        if self._lease.is_held():
            return
        self.path.mkdir(parents=True, exist_ok=True)
        self._lease.take()
        self._health.clear()
        if isinstance(self.path, BucketPath):
            self.path.bucket.abort_uploads(f"{self.path.prefix}step-", is_prefix=True)
        self._each(self._clear_away, list(self.path.iterdir()))

    def tidy(self) -> None:
        """Clear a bucket of what a job has left that is known to be dead. Nobody may ever save here again."""
        with contextlib.suppress(InputError):  # It may be allowed only to read, or a new job may have come.
            if isinstance(self.path, BucketPath) and not self._lease.is_held() and self._lease.is_abandoned():
                self.claim()

    def release(self) -> None:
        """Let another job write here."""
        self._lease.release()

    def stage(self, step: int | None) -> AnyPath:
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

    def discard(self, staging: AnyPath) -> None:
        """Delete an unfinished checkpoint. Its mark goes last, so that no kill leaves it for a damaged one."""
        if isinstance(staging, BucketPath):
            with contextlib.suppress(BucketError):  # The next claim does the rest.
                if not _is_finished(names_in(staging)):
                    staging.remove_all(last=UNFINISHED)
            return
        if _is_finished(names := names_in(staging)):
            return
        for name in sorted(names, key=UNFINISHED.__eq__):
            with contextlib.suppress(OSError):
                (shutil.rmtree if (staging / name).is_dir() else os.unlink)(staging / name)
        with contextlib.suppress(OSError):
            staging.rmdir()

    def commit(self, staging: AnyPath, content: Mapping[str, Any]) -> None:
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

    def _named(self) -> list[Entry]:
        found = []
        with (
            self.explained(f"{self.path} cannot be read as a folder of checkpoints"),
            contextlib.suppress(FileNotFoundError),
        ):
            for path in self.path.iterdir():
                if name := _STEP.fullmatch(path.name):
                    found.append(Entry(int(name[1]), int(name[2] or 0), path))
        return sorted(found, reverse=True)

    def _each(self, function: Callable[[Any], Any], items: list[Any]) -> list[Any]:
        return storage.each(function, items) if isinstance(self.path, BucketPath) else list(map(function, items))

    def _clear_away(self, path: AnyPath) -> None:
        inside = names_in(path) if path.name.startswith("step-") and not path.is_symlink() else []
        if path.name.startswith(_PROBE) or UNFINISHED in inside:
            self.discard(path)
        elif _DELETING in inside:
            _delete_listed(path)
        elif inside and manifest.NAME not in inside and _is_from_helpers(path):
            self.discard(path)

    def _place_for(self, step: int) -> AnyPath:
        """First the checkpoints that a restore has passed over make way."""
        for path in self.damaged:
            if isinstance(path, Path):
                with contextlib.suppress(OSError):
                    path.rename(_free(self.path / f"damaged-{path.name}"))
            if path.exists():
                _mark(path, _DAMAGED)
        for path in self.ruined:
            self._delete(path)
        self.damaged, self.ruined = set(), set()
        first = max((entry.version + 1 for entry in self.newest(step)), default=0)
        with contextlib.suppress(OSError):  # A kill may have left it empty.
            (self.path / f"step-{step}").rmdir()
        return _free(self.path / f"step-{step}", first)

    def _health_of(self, entry: Entry) -> Health:
        if entry.path not in self._health:
            content: dict[str, Any] = {}
            with contextlib.suppress(manifest.Damaged, manifest.TooNew):
                content = manifest.read(entry.path / manifest.NAME)
            self._health[entry.path] = Health(content.get("flaws"), content.get("ruin"))
        return self._health[entry.path]

    def _delete(self, path: AnyPath) -> None:
        self._health.pop(path, None)
        # Without its list, nobody knows which files are ours.
        with contextlib.suppress(manifest.Damaged, manifest.TooNew):
            if not path.is_symlink():
                manifest.read(path / manifest.NAME)
                _mark(path, _DELETING)
                _delete_listed(path)


_open: weakref.WeakValueDictionary[AnyPath, Folder] = weakref.WeakValueDictionary()


def open_folder(directory: str | os.PathLike[str]) -> Folder:
    """The folder, which need not exist."""
    if not isinstance(directory, str | os.PathLike) or not os.fspath(directory):
        raise InputError(
            f"The folder for checkpoints is {directory!r}. Give a path on a file system that all workers share, or one "
            "such as s3://BUCKET/run or gs://BUCKET/run."
        )
    path = storage.as_path(directory).resolve()
    if {manifest.NAME, "arrays"} <= set(names_in(path)):  # So each worker finds out now if a bucket cannot be used.
        raise InputError(
            f"{path} is one checkpoint. Give its folder, {path.parent}, and choose with restore(step=...)."
        )
    return _open.get(path) or _open.setdefault(path, Folder(observer.current.checkpoint_folder(path)))


def _is_checkpoint(entry: Entry) -> bool:
    inside = set(names_in(entry.path))
    is_marked = not inside.isdisjoint((UNFINISHED, _DAMAGED, _DELETING))
    return not is_marked and (manifest.NAME in inside or "_METADATA" in names_in(entry.path / "arrays"))


def _is_from_helpers(path: AnyPath) -> bool:
    """A worker may have gone on uploading after the chief had given up the save."""
    return isinstance(path, BucketPath) and all(
        _FROM_A_HELPER.fullmatch(str(own.relative_to(path))) for own, _ in path.entries(is_deep=True)
    )


def _is_finished(names: list[str]) -> bool:
    """A job that was taken for dead may find another's checkpoint in the place of its own."""
    return manifest.NAME in names and UNFINISHED not in names


def _free(path: AnyPath, first: int = 0) -> AnyPath:
    paths = (path.with_name(f"{path.name}.{n}") if n else path for n in itertools.count(first))
    if isinstance(path, BucketPath):  # Some servers go on listing a folder that has become empty.
        return next(own for own in paths if not own.is_dir())
    taken = set(os.listdir(path.parent))
    return next(own for own in paths if own.name not in taken)


def _mark(folder: AnyPath, name: str) -> None:
    (folder / name).write_bytes(b"")


def _flush(folder: AnyPath) -> None:
    if isinstance(folder, BucketPath):
        return
    directory = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Some file systems cannot flush a folder.
        os.fsync(directory)
    os.close(directory)


def _delete_listed(checkpoint: AnyPath) -> None:
    root, files = checkpoint.resolve(), []
    for listing in (manifest.NAME, _DELETING):  # The mark may be the manifest itself, under that name.
        with contextlib.suppress(manifest.Damaged):
            files += manifest.read(root / listing)["files"]
    if isinstance(root, BucketPath):
        for names in (files, [manifest.NAME], [_DELETING]):
            storage.each(lambda name: (root / name).unlink(missing_ok=True), names)
        return
    paths = [root / name for name in (*files, manifest.NAME, _DELETING)]
    for path in paths:
        if path.parent.resolve() == path.parent:
            path.unlink(missing_ok=True)
    for folder in sorted({parent for path in paths for parent in path.parents if parent.is_relative_to(root)})[::-1]:
        with contextlib.suppress(OSError):
            folder.rmdir()
