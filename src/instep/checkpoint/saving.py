"""Write a checkpoint in the background. The workers tell the chief that their parts are done through the folder."""

import contextlib
import errno
import fcntl
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.errors import BucketError, ClusterError, InputError
from instep.base.storage import FULL, AnyPath, BucketPath
from instep.checkpoint import arrays, divergence, manifest, sharing
from instep.checkpoint.capture import Capture
from instep.checkpoint.folder import UNFINISHED, Folder
from instep.cluster import heap, progress
from instep.cluster.process_group import ProcessGroup, exit_now

ATTEMPTS = 3  # at one save, in a folder that someone deletes
_DELETION_SECONDS = 0.3  # for someone's deletion of a checkpoint to end
_unfinished: set[Folder] = set()


class Vanished(ClusterError):
    """A checkpoint was deleted while it was being written, and cannot be written again from what is at hand."""


def try_out(folder: Folder, workers: ProcessGroup) -> bool:
    """Claim the folder, and see that all workers share it. Return whether its files can be locked and renamed."""
    with folder.explained(f"Checkpoints cannot be saved in {folder.path}"):
        own = folder.stage(None) if workers.is_chief else None
    try:
        name, is_posix = workers.gather("the start of a checkpoint", own and [own.name, _is_posix(own)])[0]
        sharing.check_shared(folder.path, workers, probe := folder.path / name, must_open=False)
        if isinstance(probe, BucketPath):
            with folder.explained(f"Checkpoints cannot be saved in {folder.path}"):
                _try_writing(probe, workers)
            workers.gather("a write to the checkpoints' bucket")
    finally:
        if own is not None:
            folder.discard(own)
    return bool(is_posix)


def start(folder: Folder, workers: ProcessGroup, step: int, keep: int | None, capture: Capture, is_posix: bool) -> None:
    """Copy the state, and return while it is being written."""
    index, tree = arrays.snapshot(capture.arrays, capture.shapes, workers.is_chief)
    if not (waits := arrays.is_worth_waiting_for(tree)):
        capture.keep()
    with folder.explained(f"Checkpoints cannot be saved in {folder.path}"):
        own = folder.stage(step) if workers.is_chief else None
    try:
        told = workers.gather(f"the checkpoint of step {step}", [capture.nodes, index, own and own.name])
        _check_alike([theirs[1] for theirs in told], workers)
        if not tree:
            return
        content = {"step": step, "arrays": index, "workers": [theirs[0] for theirs in told]}
        with folder.explained(f"Step {step} could not be saved in {folder.path}"):
            save = _Save(folder, workers, folder.path / told[0][2], content, tree, capture, is_posix)
    except BaseException:
        if own is not None:
            folder.discard(own)
        raise

    def work() -> None:
        with folder.explained(f"Step {step} could not be saved in {folder.path}"):
            try:
                save.lead(keep) if workers.is_chief else save.help()
            finally:
                save.local.close()

    thread = ThreadPoolExecutor(1, "instep-checkpoint", _give_way)
    folder.pending = thread.submit(work)
    thread.shutdown(wait=False)
    _unfinished.add(folder)
    if waits:
        folder.pending.exception()  # Whoever waits next raises it.
        heap.tidy()


class _Save:
    """One worker's part. Once it has been made, it needs nothing that is on the devices.

    Orbax writes in `local`, from where a bucket gets the files.
    """

    def __init__(
        self,
        folder: Folder,
        workers: ProcessGroup,
        staging: AnyPath,
        content: dict[str, Any],
        tree: dict[str, Any],
        capture: Capture,
        is_posix: bool,
    ) -> None:
        self._folder, self._workers, self._staging, self._content = folder, workers, staging, content
        shared = {name: array for name, array in capture.arrays.items() if arrays.is_shared_work(array)}
        self._helpers = range(1, workers.count if shared else 1)
        self._merges, self._padded = bool(shared) and is_posix, list(capture.shapes)
        if not workers.is_chief:
            sharing.reveal(folder.path, staging, must_open=True)
        self._watched, self._roles = capture.watched.keys() - shared.keys(), capture.roles
        self._flaws = divergence.flaws_of({n: own for n, own in capture.watched.items() if n not in capture.arrays})
        self._scan = divergence.start_scan({name: shared[name] for name in shared if name in capture.watched})
        self._start_writing(tree)
        self._tree = {key: array for key, array in tree.items() if not arrays.is_shared_work(array)}

    def lead(self, keep: int | None) -> None:
        """The chief's."""
        for attempts_left in reversed(range(1 if self._helpers else ATTEMPTS)):
            try:
                self._commit()
                break
            except OSError as error:
                has_vanished = self._is_from_deletion(error)
                self._folder.discard(self._staging)
                if not has_vanished:
                    raise
            except BaseException:
                self._folder.discard(self._staging)
                raise
            if attempts_left:
                time.sleep(_DELETION_SECONDS)
                self._staging = self._folder.stage(self._content["step"])
                self._start_writing(self._tree)
        else:
            raise Vanished(
                f"Step {self._content['step']} is not saved, since {self._folder.path} was deleted meanwhile."
            )
        with contextlib.suppress(FileNotFoundError):
            self._folder.prune(keep)

    def help(self) -> None:
        """Another worker's."""
        note = self._staging / f"worker-{self._workers.rank}.json"
        try:
            self._write()
            own = arrays.own_files(self.local.path / "arrays", is_private=isinstance(self._staging, BucketPath))
            files = manifest.describe(self.local.path, own)
            self.local.push(own)
            note.write_text(json.dumps([files, self._scan()]))
            if self._has_vanished():
                self._folder.discard(self._staging)  # Writing has made it again.
            else:
                note.with_suffix(".done").write_bytes(b"")
        except OSError as error:
            with contextlib.suppress(OSError):
                note.with_suffix(f".failed-{error.errno}").write_bytes(b"")  # A name takes no room on a full disk.
            if not self._is_from_deletion(error):
                raise
        except BucketError:
            with contextlib.suppress(BucketError):
                note.with_suffix(".failed-bucket").write_bytes(b"")
            raise

    def _start_writing(self, tree: dict[str, Any]) -> None:
        self.local = storage.Mirror(self._staging)
        self._write = arrays.start_writing(self.local.path / "arrays", tree, self._merges)

    def _is_from_deletion(self, error: OSError) -> bool:
        """TensorStore has several errors for a file that has gone, and not all have the system's number."""
        if error.errno is None:
            time.sleep(_DELETION_SECONDS)
        return isinstance(error, FileNotFoundError) or (error.errno not in FULL and self._has_vanished())

    def _has_vanished(self) -> bool:
        return UNFINISHED not in sharing.names_in(self._staging)

    def _commit(self) -> None:
        folder, staging, index = self._folder, self._staging, self._content["arrays"]
        local = self.local.path
        self._write()
        self.local.push(path for path in local.rglob("*") if path.name != "zarr.json")  # `finish` may change those.
        on_host = {name: arrays.find(self._tree, index[name]) for name in index if name in self._watched}
        files: dict[str, list[int]] = {}
        flaws = divergence.worst(divergence.flaws_of(on_host), self._scan(), self._flaws)
        for theirs, their_flaws in map(self._hear, self._helpers):
            files, flaws = files | theirs, divergence.worst(flaws, their_flaws)
        if self._helpers:
            arrays.finish(local / "arrays", self._merges, map(index.__getitem__, self._padded))
        others = [path for path in (local / "arrays").rglob("*") if path.relative_to(local).as_posix() not in files]
        sound_step, earlier = folder.last_sound() if flaws else (None, None)
        ruin = divergence.cause_in(flaws, self._roles, earlier)
        is_news = ruin and sound_step == next((entry.step for entry in folder.newest()), None)
        files |= manifest.describe(local, others)
        self.local.push()
        folder.commit(staging, {**self._content, "files": files, "flaws": flaws, "ruin": ruin})
        progress.note_save(self._content["step"])
        if is_news:
            rest = "start afresh" if sound_step is None else f"resume from step {sound_step}, which is kept"
            print(f"instep: at step {self._content['step']}, {ruin}. The next run will {rest}.", file=sys.stderr)

    def _hear(self, rank: int) -> Any:
        note, began = self._staging / f"worker-{rank}.json", time.monotonic()
        while f"worker-{rank}.done" not in (names := sharing.names_in(self._staging)):
            if UNFINISHED not in names or f"worker-{rank}.failed-{errno.ENOENT}" in names:
                raise FileNotFoundError
            if self._workers.has_lost_one or any(name.startswith(f"worker-{rank}.failed-") for name in names):
                raise OSError(None, f"{self._workers.names[rank]} did not write its shards")
            # Each look at a bucket is a request that is paid for.
            time.sleep(0.005 if isinstance(note, Path) else min(0.02 + (time.monotonic() - began) / 10, 1.0))
        told = json.loads(note.read_bytes())
        note.unlink(missing_ok=True)
        note.with_suffix(".done").unlink(missing_ok=True)
        return told


def wait(folder: Folder) -> None:
    """Return when this worker's part of the latest save is done, or raise its error."""
    if folder.pending is not None:
        with progress.slow_work():
            error = folder.pending.exception()
        folder.pending = None
        _unfinished.discard(folder)
        if error is not None:
            raise error


def _give_way() -> None:
    """Let this thread, and those that it starts, run mostly while training waits. On Linux a priority is a thread's."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(10)


def _try_writing(probe: BucketPath, workers: ProcessGroup) -> None:
    """Each worker has credentials of its own. And a server that knows no conditions may ignore them."""
    (own := probe / f"worker-{workers.rank}").write_bytes(b"first")
    if workers.is_chief and own.swap(None, b"second"):
        raise BucketError(
            f"the server of {own.bucket.url} ignores conditional writes, so it could not keep a second job out. Update "
            "it, or use a folder that the workers share."
        )


def _is_posix(probe: AnyPath) -> bool:
    """Lustre may lack locks, and a bucket lacks renaming too."""
    if isinstance(probe, BucketPath):
        return False
    try:
        with (probe / "file").open("wb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        (probe / "file").rename(probe / "renamed")
    except OSError:
        return False
    return True


def _check_alike(indexes: list[arrays.Index], workers: ProcessGroup) -> None:
    for name, theirs in zip(workers.names, indexes, strict=True):
        for array, entry in theirs.items():
            if any(indexes[0].get(array, {}).get(fact) != entry[fact] for fact in ("shape", "dtype")):
                raise InputError(
                    f"{name} has {array} as {entry['dtype']}{entry['shape']}, and {workers.names[0]} has not. Only the "
                    "chief's variables and large arrays are saved, so give every worker the same."
                )


def finish_all() -> None:
    """The program is over. A save that fails now must still fail the job."""
    for folder in list(_unfinished):
        try:
            wait(folder)
        except (InputError, Vanished) as error:
            print(f"instep: {error}", file=sys.stderr)
            if not hasattr(sys, "last_value"):
                exit_now(2 if isinstance(error, InputError) else 1)


# Orbax uses pools of threads, which Python closes before it calls the usual exit handlers.
threading._register_atexit(finish_all)  # type: ignore[attr-defined]
