"""See that the workers share a folder, on file systems that are slow to show what another host has made.

NFS remembers that a name was missing until it next asks about the folder above, which may take a minute. Opening that
folder makes it ask at once, so a new name is looked for in a listing.
"""

import contextlib
import os
import time
from pathlib import Path

from instep.base.errors import InputError
from instep.base.storage import AnyPath
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup

_LISTING_SECONDS = 10.0  # for a new name to be listed
_LOOKUP_SECONDS = 120.0  # for a name that is listed to be found too


def check_shared(folder: AnyPath, workers: ProcessGroup, path: AnyPath, must_open: bool) -> None:
    """Raise on all workers unless each has what the chief has at `path`, and if so asked, can open it by now."""
    told = workers.gather("a look at the checkpoints' folder", workers.is_chief or reveal(folder, path, must_open))
    if blind := [name for name, sees in zip(workers.names, told, strict=True) if not sees]:
        repair = "Use one on a file system that all of them mount, or in a bucket"
        raise InputError(
            f"{', '.join(blind)} cannot see what {workers.names[0]} has in {folder}, so the hosts do not share that "
            f"folder. {repair if isinstance(folder, Path) else f'Give them all the same {folder.bucket.ENDPOINT}'}."
        )


def reveal(folder: AnyPath, path: AnyPath, must_open: bool) -> bool:
    """Wait for a path that another host has made in `folder`, and return whether it has come."""
    if not isinstance(path, Path):
        return path.is_dir()  # A bucket shows an object as soon as it is written.
    began = time.monotonic()
    with progress.slow_work():
        while (missing := _first_missing(path)) is not None:
            is_listed = missing.name in names_in(missing.parent)
            if is_listed and not must_open and not os.path.lexists(missing):
                return True  # Only a file system that is shared lists a name which it then cannot find.
            if time.monotonic() - began > (_LOOKUP_SECONDS if is_listed else _LISTING_SECONDS):
                return False
            if not is_listed:
                with contextlib.suppress(OSError):  # No cache answers an attempt to make it.
                    folder.mkdir(parents=True)
            time.sleep(0.05)
    return True


def names_in(folder: AnyPath) -> list[str]:
    """There are none if it cannot be listed. A bucket that fails still raises."""
    try:
        return os.listdir(folder) if isinstance(folder, Path) else [path.name for path in folder.iterdir()]
    except OSError:
        return []


def _first_missing(path: Path) -> Path | None:
    for own in reversed([path, *path.parents]):
        if not own.exists() and not (own.name in names_in(own.parent) and own.exists()):
            return own
    return None
