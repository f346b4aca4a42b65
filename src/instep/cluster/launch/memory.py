"""The files in which a host's workers leave their snapshots. The launcher holds them, and never reads them.

They have no names, so they go when the launcher does, however it ends. A worker empties those that are superseded.
"""

import contextlib
import os
import resource
import tempfile
from typing import IO, Any

from instep.cluster.nameless import nameless_file, path_of

_SLOTS = 4  # for each worker: two for each of two loops that run at once
_MOST_STARTS = 4  # whose snapshots are kept, should none be superseded


class HostMemory:
    def __init__(self) -> None:
        self._starts: list[list[IO[bytes]]] = []

    def begin(self) -> list[str]:
        """Workers are about to start. Return the files in which earlier ones have left something."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**14)), hard))
        used = [own for files in self._starts if (own := [f for f in files if os.fstat(f.fileno()).st_size])]
        kept = used[-_MOST_STARTS:]
        for file in (file for files in self._starts for file in files if not any(file in own for own in kept)):
            file.close()
        self._starts = [*kept, []]
        return [path_of(file.fileno()) for files in kept for file in files]

    def new_files(self) -> dict[str, Any]:
        """Those of one worker, as fields of its `Terms`. There are none where the system has no such files."""
        slots = [nameless_file("instep-snapshot") for _ in range(_SLOTS)]
        self._starts[-1] += [open(slot, "rb", buffering=0) for slot in slots if slot >= 0]  # noqa: SIM115
        if min(slots) < 0:
            return {}
        files: dict[str, Any] = {"slots": list(map(path_of, slots))}
        with contextlib.suppress(OSError):  # The disk may be full.
            self._starts[-1].append(archive := tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            files["archive"] = path_of(archive.fileno())
        return files

    def close(self) -> None:
        for file in (file for files in self._starts for file in files):
            file.close()
