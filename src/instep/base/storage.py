"""Paths on a file system or in a bucket."""

import contextlib
import errno
import functools
import glob as patterns
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeAlias

from instep.base.buckets.client import each, when_dropped
from instep.base.buckets.paths import KINDS, WILDCARD, BucketPath
from instep.base.errors import BucketError, InputError, NoRoomError
from instep.base.scratch import Scratch

__all__ = ["BucketPath", "each", "when_dropped"]

AnyPath: TypeAlias = Path | BucketPath
FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_URL = re.compile(r"([a-zA-Z][\w+.-]*)://(.*)", re.DOTALL)
_PROBE = ".instep-probe"


def in_bucket(name: object) -> BucketPath | None:
    """Its path, if it names a place in a bucket. Anything else, such as an open file, gives None."""
    if not isinstance(name, str | os.PathLike) or not str(name).startswith(tuple(f"{own}://" for own in KINDS)):
        return None
    return path if isinstance(path := as_path(name), BucketPath) else None


def as_path(name: str | os.PathLike[str]) -> AnyPath:
    """The place that a user has named. It makes no request."""
    if isinstance(name, BucketPath):
        return name
    if (url := _URL.fullmatch(text := os.fspath(name))) is None:
        if (scheme := text.partition(":/")[0]) in KINDS and scheme != text:
            raise InputError(
                f"A path begins with {scheme}:/, and a bucket's begins with {scheme}://. pathlib.Path drops the second "
                "slash, so give it as text."
            )
        return Path(os.path.expanduser(text))
    # Neither error shows the rest, which may hold a password.
    if (scheme := url[1]) not in KINDS:
        raise InputError(f"instep cannot use {scheme}:// paths. Give one on a file system, or with s3:// or gs://.")
    bucket, _, key = url[2].partition("/")
    if not re.fullmatch(r"[a-zA-Z0-9][\w.-]*", bucket, re.ASCII):
        raise InputError(
            f"A path has no bucket's name after {scheme}://. Give {scheme}://BUCKET/FOLDER, with no credentials in it. "
            f"{KINDS[scheme].CREDENTIALS}"
        )
    return BucketPath(scheme, (bucket,)) / key


def glob(pattern: str | os.PathLike[str]) -> list[AnyPath]:
    """The files that match, sorted. `**` stands for any folders, and no wildcard for the dot of a hidden name.

    A file that has the pattern for its name is the only match.
    """
    if (path := as_path(pattern)).is_file():
        return [path]
    if isinstance(path, Path):
        return [own for own in sorted(set(map(Path, patterns.iglob(str(path), recursive=True)))) if own.is_file()]
    if not WILDCARD.search(path.key):
        return []
    found = BucketPath(path.scheme, path.parts[:1]).matches(path.parts[1:], with_hidden=False)
    return [*sorted({own for own, facts in found if facts is not None})]


def read_range(path: AnyPath, start: int, stop: int) -> bytes:
    """Those bytes and no others, or fewer at the end of the file. Any thread may call it."""
    if stop <= start:
        return b""
    if isinstance(path, BucketPath):
        return path.bucket.read(path.key, start, stop)
    descriptor, pieces = os.open(path, os.O_RDONLY), []
    try:
        while start < stop and (piece := os.pread(descriptor, min(stop - start, 2**30), start)):
            pieces.append(piece)
            start += len(piece)
    finally:
        os.close(descriptor)
    return b"".join(pieces)


@contextlib.contextmanager
def explained(what: str, repair: str = "Check the path and its permissions", if_full: str = "") -> Iterator[None]:
    """A block whose trouble with a disk or a bucket is one InputError: "`what`: the cause. The repair." """
    try:
        yield
    except BucketError as error:
        raise InputError(f"{what}: {error}") from None
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
        repair = (if_full or "Free some space") if error.errno in FULL else repair
        raise (NoRoomError if error.errno in FULL else InputError)(f"{what}: {cause}. {repair}.") from None


class Entry(NamedTuple):
    """What `os.DirEntry` tells, for a bucket."""

    name: str
    path: str
    is_folder: bool

    def is_dir(self) -> bool:
        return self.is_folder

    def is_file(self) -> bool:
        return not self.is_folder


def scan(folder: str | os.PathLike[str]) -> list[os.DirEntry[str]] | list[Entry]:
    """What lies in a folder, without a look at each."""
    if (path := in_bucket(folder)) is not None:
        return [Entry(own.name, str(own), facts is None) for own, facts in path.entries()]
    with os.scandir(folder) as entries:
        return list(entries)


def check_writable(folder: AnyPath) -> None:
    """Make the folder, and raise now what a later write would."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(folder, Path):
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"probe")
        return
    (folder / _PROBE).write_bytes(b"")
    with contextlib.suppress(BucketError):  # Writing does not need that right.
        (folder / _PROBE).unlink(missing_ok=True)


def local_copy(path: AnyPath) -> Path:
    """A file on this machine with its content, for a library that needs one. A copy lasts as long as the process."""
    return path if isinstance(path, Path) else _copy(path, path.stat().version).path / path.name


@functools.cache
def _copy(path: BucketPath, version: str) -> Scratch:
    scratch = Scratch()
    with explained(f"{path} cannot be copied to {scratch.path}", if_full="Set TMPDIR to a larger disk"):
        path.download(scratch.path / path.name)
    return scratch


class Mirror:
    """A local folder in which a library writes what is meant for `target`. For a local target it is that itself."""

    def __init__(self, target: AnyPath) -> None:
        self.target, self._sent = target, dict[Path, tuple[int, int]]()
        self._scratch = None if isinstance(target, Path) else Scratch()
        self.path = self._scratch.path if self._scratch else Path(target)

    def push(self, files: Iterable[Path] | None = None) -> None:
        """Upload those of the files, or of all, that have changed."""
        if isinstance(self.target, BucketPath):
            each(functools.partial(self._send, self.target), self.path.rglob("*") if files is None else files)

    def push_in_turn(self, is_last: Callable[[Path], bool]) -> None:
        """`push` all, but some only once the others are there."""
        self.push(file for file in self.path.rglob("*") if not is_last(file))
        self.push()

    def close(self) -> None:
        """Delete the copies."""
        if self._scratch:
            self._scratch.close()

    def _send(self, target: BucketPath, file: Path) -> None:
        if file.is_file() and self._sent.get(file) != (state := ((own := file.stat()).st_size, own.st_mtime_ns)):
            (target / file.relative_to(self.path)).upload(file)
            self._sent[file] = state
