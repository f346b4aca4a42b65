"""Put aside whatever the program writes or deletes through Python, so that its own files stay as they are."""

import builtins
import hashlib
import io
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from instep.base.adapters.patching import wrap
from instep.base.buckets.client import Bucket, Facts
from instep.base.storage import AnyPath
from instep.cluster import program_cache

import h5py

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_stat, _mkdir = os.stat, os.mkdir


class _Overlay:
    def __init__(self, root: Path, spared: Sequence[Path | str]) -> None:
        self._root, self._spared = str(root), tuple(os.path.join(os.path.realpath(path), "") for path in spared)

    def aside(self, path: Any, resolve: Callable[[str], str] = os.path.realpath) -> str | None:
        """Where a change to `path` goes. None means to the path itself."""
        if not isinstance(path, str | bytes | os.PathLike) or os.path.abspath(os.fsdecode(path)).startswith("/dev/"):
            return None
        real = resolve(os.fsdecode(path))
        return None if os.path.join(real, "").startswith(self._spared) else self._root + real

    def to_read(self, path: Any) -> Any:
        """A file's copy if it has one. A folder that exists stays itself."""
        copy = self.aside(path)
        if copy is None or (kind := _kind(copy)) is None:
            return path
        return path if kind == "folder" and _kind(path) else copy

    def to_write(self, path: Any, keeps_content: bool = False) -> Any:
        if (copy := self.aside(path)) is None:
            return path
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        if keeps_content and _kind(path) == "file" and not _kind(copy):
            shutil.copyfile(path, copy)
        return copy

    def for_mode(self, path: Any, mode: str) -> Any:
        return self.to_write(path, "w" not in mode) if set(mode) & set("wax+") else self.to_read(path)

    def open(self, stock: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return stock(self.for_mode(file, mode), mode, *args, **kwargs)

    def open_hdf5(self, stock: Any, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        stock(file, self.for_mode(name, mode), mode, *args, **kwargs)

    def open_descriptor(self, stock: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.to_write(path, not flags & os.O_TRUNC) if flags & _WRITING else self.to_read(path)
        return stock(path, flags, *args, **kwargs)

    def look(self, stock: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return stock(path if kwargs.get("dir_fd") is not None else self.to_read(path), *args, **kwargs)

    def change(self, stock: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(path if kwargs.get("dir_fd") is not None else self.to_write(path, True), *args, **kwargs)

    def make_folder(self, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        stock(path if _kind(path) else self.to_write(path), *args, **kwargs)

    def delete(self, stock: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        copy = None if kwargs.get("dir_fd") is not None else self.aside(path)
        if copy is None or _kind(copy) or not _kind(path):
            stock(copy or path, *args, **kwargs)

    def move(self, stock: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self.to_write(src, True)
        if _kind(src) == "folder" and not _kind(source):
            _mkdir(source)
        stock(source, self.to_write(dst), **kwargs)

    def link(self, stock: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        """A copy stands in for the target, since a write through the link would reach the original."""
        stock(self.to_write(os.path.join(os.path.dirname(dst), src), True), self.to_write(dst), *args, **kwargs)

    def put_object(self, _: Any, bucket: Bucket, key: str, content: bytes | Path) -> None:
        (copy := self._object(bucket, key)).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(content) if isinstance(content, bytes) else shutil.copyfile(content, copy)

    def read_object(self, stock: Any, bucket: Bucket, key: str, *span: int) -> Any:
        if not (copy := self._object(bucket, key)).is_file():
            return stock(bucket, key, *span)
        return copy.read_bytes()[slice(*span or [None])]

    def look_at_object(self, stock: Any, bucket: Bucket, key: str) -> Any:
        if not (copy := self._object(bucket, key)).is_file():
            return stock(bucket, key)
        return Facts((own := copy.stat()).st_size, own.st_mtime, str(own.st_mtime_ns))

    def delete_object(self, _: Any, bucket: Bucket, key: str) -> None:
        self._object(bucket, key).unlink(missing_ok=True)

    def _object(self, bucket: Bucket, key: str) -> Path:
        return Path(self._root, "objects", hashlib.sha256(os.fsencode(f"{bucket.url}/{key}")).hexdigest())

    def guard(self, event: str, arguments: tuple[Any, ...]) -> None:
        """For code that has got hold of the stock `open` earlier."""
        if event == "open" and arguments[2] & _WRITING and self.aside(arguments[0]):
            raise PermissionError(f"instep verify does not let the program write {arguments[0]}")


def install(root: Path, spared: Sequence[Path]) -> Callable[[AnyPath], str | None]:
    """The copies go in `root`, and the caches are spared. Returns a function that says where a change goes."""
    caches = [os.environ.get("XDG_CACHE_HOME") or "~/.cache", os.environ.get("HF_HOME"), program_cache.own_folder()]
    caches.append(os.environ.get("KERAS_HOME") or "~/.keras")
    overlay = _Overlay(root, [*spared, "/proc", *(os.path.expanduser(own) for own in caches if own)])
    sys.dont_write_bytecode = True
    for owner, names, replacement in (
        (builtins, "open", overlay.open),
        (io, "open", overlay.open),
        (h5py.File, "__init__", overlay.open_hdf5),
        (os, "open", overlay.open_descriptor),
        (os, "stat listdir scandir access chdir", overlay.look),
        (os, "truncate chmod utime", overlay.change),
        (os, "mkdir", overlay.make_folder),
        (os, "remove unlink rmdir", overlay.delete),
        (shutil, "rmtree", overlay.delete),
        (os, "rename replace", overlay.move),
        (os, "link symlink", overlay.link),
        (Bucket, "write upload", overlay.put_object),
        (Bucket, "read", overlay.read_object),
        (Bucket, "facts", overlay.look_at_object),
        (Bucket, "delete", overlay.delete_object),
    ):
        for name in names.split():
            wrap(owner, name, replacement)
    sys.addaudithook(overlay.guard)
    return overlay.aside


def _kind(path: Any) -> str | None:
    try:
        return "folder" if _stat(path).st_mode & 0o40000 else "file"
    except (OSError, ValueError):
        return None
