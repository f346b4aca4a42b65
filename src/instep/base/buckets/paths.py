"""A place in a bucket, with as much of pathlib's interface as a bucket can honour."""

import dataclasses
import errno
import fnmatch
import functools
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, Any

from instep.base.buckets.client import Bucket, Facts, each
from instep.base.buckets.files import open_object
from instep.base.buckets.gcs import Gcs
from instep.base.buckets.s3 import S3
from instep.base.errors import BucketError

KINDS: dict[str, type[Bucket]] = {"s3": S3, "gs": Gcs}
_EXTRAS = {"s3": "s3", "gs": "gcs"}
WILDCARD = re.compile(r"[*?[]")


@dataclasses.dataclass(frozen=True, order=True, repr=False)
class BucketPath:
    """A folder is there while some object lies in it. A path holds no connection, so it can go to another process."""

    scheme: str
    parts: tuple[str, ...]  # the bucket's name, and those in the key

    def __str__(self) -> str:
        return f"{self.scheme}://{'/'.join(self.parts)}"

    __fspath__ = __str__

    def __repr__(self) -> str:
        return f"BucketPath({str(self)!r})"

    def __truediv__(self, name: str | os.PathLike[str]) -> "BucketPath":
        key = posixpath.normpath(f"/{self.key}/{os.fspath(name)}")
        return BucketPath(self.scheme, (self.parts[0], *filter(None, key.split("/"))))

    @property
    def bucket(self) -> Bucket:
        """This process's connection."""
        kind = KINDS[self.scheme]
        return _connect(kind, self.parts[0], os.getpid(), *map(os.environ.get, kind.SETTINGS))

    @property
    def key(self) -> str:
        return "/".join(self.parts[1:])

    @property
    def prefix(self) -> str:
        """Of the keys in it, as a folder."""
        return self.key and f"{self.key}/"

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> "BucketPath":
        return self / ".."

    def with_name(self, name: str) -> "BucketPath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "BucketPath":
        return self.with_name(self.stem + suffix)

    def relative_to(self, folder: Any) -> PurePosixPath:
        return PurePosixPath(*self.parts).relative_to(PurePosixPath(*folder.parts))

    def resolve(self) -> "BucketPath":
        return self

    absolute = resolve

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Facts:
        """Of a file."""
        return self.bucket.facts(self._file_key())

    def is_file(self) -> bool:
        try:
            self.stat()
        except (FileNotFoundError, IsADirectoryError):
            return False
        return True

    def is_dir(self) -> bool:
        return any(self.bucket.list(self.prefix, is_deep=True, page_size=1)) or not self.key

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def entries(self, is_deep: bool = False, start: str = "") -> Iterator[tuple["BucketPath", Facts | None]]:
        """What lies in it under a name that begins with `start`, with None for a folder. A deep list has only files."""
        for key, facts in self.bucket.list(self.prefix + start, is_deep):
            # Consoles and mounts stand an empty object in for a folder, under a name that ends in a slash.
            if key != self.prefix and not (is_deep and key.endswith("/")):
                path = BucketPath(self.scheme, (self.parts[0], *key.removesuffix("/").split("/")))
                yield path, None if key.endswith("/") else facts

    def iterdir(self) -> Iterator["BucketPath"]:
        return iter(dict.fromkeys(path for path, _ in self.entries()))

    def glob(self, pattern: str) -> Iterator["BucketPath"]:
        """Below `**`, only files match."""
        return iter(dict.fromkeys(path for path, _ in self.matches(pattern.split("/"), with_hidden=True)))

    def rglob(self, pattern: str) -> Iterator["BucketPath"]:
        return self.glob(f"**/{pattern}")

    def matches(self, names: Sequence[str], with_hidden: bool) -> Iterator[tuple["BucketPath", Facts | None]]:
        """The `entries` at any depth that fit a pattern for each level. It lists only where one could be."""
        first, *rest = names
        if first == "**":
            deep = self.entries(is_deep=True)
            yield from (own for own in deep if _fits(own[0].parts[len(self.parts) :], names, with_hidden))
        elif rest and not WILDCARD.search(first):
            yield from (self / first).matches(rest, with_hidden)
        else:
            level = self.entries(start=WILDCARD.split(first)[0])
            found = [(path, facts) for path, facts in level if _fits([path.name], [first], with_hidden)]
            folders = [path for path, facts in found if facts is None and rest]
            below = each(lambda path: list(path.matches(rest, with_hidden)), folders)
            yield from itertools.chain(*below) if rest else found

    def open(self, mode: str = "r", buffering: int = -1, encoding: str | None = None, **text: Any) -> IO[Any]:
        return open_object(self.bucket, self._file_key(), mode, buffering, encoding=encoding, **text)

    def read_bytes(self) -> bytes:
        return self.bucket.read(self._file_key())

    def read_text(self, encoding: str | None = None, errors: str | None = None) -> str:
        with self.open(encoding=encoding, errors=errors) as file:
            return str(file.read())

    def write_bytes(self, data: bytes) -> None:
        self.bucket.write(self._file_key(), data)

    def write_text(self, text: str, encoding: str = "utf-8", errors: str = "strict") -> None:
        self.write_bytes(text.encode(encoding, errors))

    def swap(self, old: bytes | None, new: bytes) -> bool:
        """Write it only if it still holds `old`, or for None is missing. Return whether it now holds `new`."""
        return self.bucket.swap(self._file_key(), old, new)

    def upload(self, source: Path) -> None:
        self.bucket.upload(self._file_key(), source)

    def download(self, target: Path, size: int | None = None) -> None:
        """`size` saves a request."""
        target.parent.mkdir(parents=True, exist_ok=True)
        self.bucket.download(self._file_key(), target, self.stat().st_size if size is None else size)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok:
            self.stat()
        self.bucket.delete(self._file_key())

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """A folder needs no making, but its bucket must be there."""
        self.bucket.check(self.prefix)

    def rmdir(self) -> None:
        """A folder goes with its last object."""

    def remove_all(self, last: str = "") -> None:
        """Delete all that lies in it, and the file `last` only once the rest has gone."""
        self.bucket.abort_uploads(self.prefix, is_prefix=True)
        keys = [key for key, _ in self.bucket.list(self.prefix, is_deep=True)]
        for is_last in (False, True):
            each(self.bucket.delete, [key for key in keys if (key == self.prefix + last) is is_last])

    def _file_key(self) -> str:
        if not self.key:
            self.bucket.check("")
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(self))
        return self.key


@functools.cache
def _connect(kind: type[Bucket], name: str, *circumstances: object) -> Bucket:
    """A forked process cannot use its parent's, and a notebook may correct its credentials."""
    try:
        return kind(name)
    except ImportError as error:
        extra = _EXTRAS[kind.SCHEME]
        raise BucketError(
            f"{kind.SCHEME}://{name} needs {extra}fs, which cannot be imported ({error}). Install instep with its "
            f'extra {extra} on every worker: pip install ".[{extra}]"'
        ) from None


def _fits(names: Sequence[str], patterns: Sequence[str], with_hidden: bool) -> bool:
    if not names or not patterns:
        return not names and not patterns
    is_seen = with_hidden or not names[0].startswith(".") or patterns[0].startswith(".")
    if patterns[0] == "**":
        goes_deeper = is_seen and (len(names) == len(patterns) == 1 or _fits(names[1:], patterns, with_hidden))
        return goes_deeper or _fits(names, patterns[1:], with_hidden)
    return is_seen and fnmatch.fnmatchcase(names[0], patterns[0]) and _fits(names[1:], patterns[1:], with_hidden)
