"""Write a checkpoint in the background. The workers tell the chief that their parts are done through the folder."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from instep.checkpoint import arrays, manifest
from instep.checkpoint.capture import Capture
from instep.checkpoint.folder import Folder, explained
from instep.cluster import progress
from instep.cluster.peers import Peers, exit_now
from instep.errors import InputError

_SEEING_SECONDS = 10.0  # for a network file system to show a new folder
_unfinished: set[Folder] = set()


def stage(folder: Folder, peers: Peers, must_share: bool) -> Path:
    """Claim the folder, and make a place in it to write. If `must_share`, see that all workers find that place."""
    with explained(f"Checkpoints cannot be saved in {folder.path}"):
        if peers.is_chief:
            folder.claim()
        name = folder.stage().name if peers.is_chief else None
    staging: Path = folder.path / peers.gather("the start of a checkpoint", name)[0]
    if must_share:
        try:
            check_shared(folder, peers, staging)
        except InputError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
    return staging


def check_shared(folder: Folder, peers: Peers, path: Path) -> None:
    """Raise on all workers unless each can see what the chief has at `path`."""
    deadline = time.monotonic() + _SEEING_SECONDS
    with progress.slow_work():
        while not path.exists() and not peers.is_chief and time.monotonic() < deadline:
            time.sleep(0.1)
    told = peers.gather("a look at the checkpoints' folder", peers.is_chief or path.exists())
    if blind := [name for name, sees in zip(peers.names, told, strict=True) if not sees]:
        raise InputError(
            f"{', '.join(blind)} cannot see what {peers.names[0]} has in {folder.path}, so the hosts do not share that "
            "folder. Use one on a file system that all of them mount."
        )


def start(folder: Folder, peers: Peers, staging: Path, step: int, keep: int | None, capture: Capture) -> None:
    """Copy the state, and return while it is being written."""
    index, tree = arrays.snapshot(capture.arrays, peers.is_chief)
    told = peers.gather(f"the checkpoint of step {step}", [capture.nodes, index])
    for name, (_, theirs) in zip(peers.names, told, strict=True):
        for array, entry in theirs.items():
            if any(told[0][1].get(array, {}).get(fact) != entry[fact] for fact in ("shape", "dtype")):
                raise InputError(
                    f"{name} has {array} as {entry['dtype']}{entry['shape']}, and {peers.names[0]} has not. Only the "
                    "chief's variables and large arrays are saved, so give every worker the same."
                )
    if not tree:
        return
    content = {"step": step, "arrays": index, "workers": [nodes for nodes, _ in told]}
    helpers = range(1, peers.count if any(map(arrays.is_shared_work, tree.values())) else 1)
    write = arrays.start_writing(staging / "arrays", tree)

    def lead() -> None:
        try:
            write()
            files = {}
            for rank in helpers:
                files.update(_hear(staging, rank, peers))
            if helpers:
                arrays.finish(staging / "arrays")
            others = [path for path in staging.rglob("*") if path.relative_to(staging).as_posix() not in files]
            manifest.write(staging, {**content, "files": files | manifest.describe(staging, others)})
            folder.commit(staging, step, keep)
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def work() -> None:
        with explained(
            f"Step {step} could not be saved in {folder.path}, where the earlier checkpoints are as they were"
        ):
            lead() if peers.is_chief else _help(staging, peers.rank, write)

    thread = ThreadPoolExecutor(1, "instep-checkpoint", _give_way)
    folder.pending = thread.submit(work)
    thread.shutdown(wait=False)
    _unfinished.add(folder)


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


def _help(staging: Path, rank: int, write: Callable[[], None]) -> None:
    note = staging / f"worker-{rank}.partial"
    try:
        write()
        note.write_text(json.dumps(manifest.describe(staging, arrays.own_files(staging / "arrays"))))
        note.rename(note.with_suffix(".done"))
    except OSError as error:
        note.with_suffix(f".failed-{error.errno}").touch()  # A name takes no room on a full disk.
        raise


def _hear(staging: Path, rank: int, peers: Peers) -> dict[str, list[int]]:
    note = staging / f"worker-{rank}.done"
    while not note.exists():
        if peers.has_lost_one or any(staging.glob(f"worker-{rank}.failed-*")):
            raise OSError(None, f"{peers.names[rank]} did not write its shards")
        time.sleep(0.005)
    files: dict[str, list[int]] = json.loads(note.read_text())
    note.unlink()
    return files


def finish_all() -> None:
    """The program is over. A save that fails now must still fail the job."""
    for folder in list(_unfinished):
        try:
            wait(folder)
        except InputError as error:
            print(f"instep: {error}", file=sys.stderr)
            if not hasattr(sys, "last_value"):
                exit_now(2)


# Orbax uses pools of threads, which Python closes before it calls the usual exit handlers.
threading._register_atexit(finish_all)  # type: ignore[attr-defined]
