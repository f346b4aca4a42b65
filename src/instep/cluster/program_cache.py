"""Keep compiled programs on disk, so that a second run, or a restart, need not compile them again."""

import contextlib
import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable
from pathlib import Path

from instep.base.frames import warn
from instep.cluster.resources import usable_threads

VARIABLE = "INSTEP_CACHE_DIR"
MAX_BYTES, MAX_FILES = 1 << 30, 10_000
_SUFFIX = ".program"


class ProgramCache:
    """A file for each program. Any number of processes may share the folder, and any of them may be killed."""

    def __init__(self, folder: Path, worker: Callable[[], int]) -> None:
        self.folder, self._worker = folder, worker
        self._room = 0

    def get(self, key: str) -> bytes | None:
        """The program, unless it is missing or damaged."""
        try:
            content = (path := self._path_of(key)).read_bytes()
            os.utime(path)
        except OSError:
            return None
        digest, program = content[:32], content[32:]
        return program if hashlib.sha256(program).digest() == digest else None

    def put(self, key: str, program: bytes) -> None:
        """A program that cannot be stored is compiled again next time."""
        with contextlib.suppress(OSError):
            self._room -= len(program)
            if self._room < 0:
                self._prune()
            with tempfile.NamedTemporaryFile(dir=self.folder, suffix=_SUFFIX, delete=False) as file:
                file.write(hashlib.sha256(program).digest() + program)
            os.replace(file.name, self._path_of(key))

    def _path_of(self, key: str) -> Path:
        # XLA builds for one kind of processor, one number of threads and one worker, and JAX's key leaves that out.
        whole = f"{_processor()} {usable_threads()} {self._worker()} {key}"
        return self.folder / (hashlib.sha256(whole.encode()).hexdigest() + _SUFFIX)

    def _prune(self) -> None:
        """Remove those that were used longest ago, until a tenth of the room is free."""
        self._room, total = MAX_BYTES // 10, 0
        files = [(path.stat(), path) for path in self.folder.glob(f"*{_SUFFIX}")]
        for count, (status, path) in enumerate(sorted(files, key=lambda file: -file[0].st_mtime), 1):
            total += status.st_size
            if total > MAX_BYTES - self._room or count > MAX_FILES:
                path.unlink(missing_ok=True)


@functools.cache
def own_folder() -> Path | None:
    """None if the cache is turned off, or has no folder that this user alone can write to."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "instep")
    if not (name := os.environ.get(VARIABLE, str(default) if default.is_absolute() else "")):
        return None
    folder = Path(os.path.expanduser(name)).absolute()
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except OSError as error:
        if VARIABLE in os.environ:
            warn(f"{VARIABLE} cannot be used ({error}), so each run compiles anew.")
        return None
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        warn(
            f"Other users can write to {folder}, and a compiled program is code, so instep keeps none there. Set "
            f"{VARIABLE} to a folder of your own with mode 700."
        )
        return None
    return folder


@functools.cache
def _processor() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.node()} {platform.machine()}"
    return " ".join(line for line in lines if line.startswith(("model", "flags", "Features", "CPU part")))
