"""CIFAR-10's binary files. A record is a byte for the label, and then the red, the green and the blue plane."""

import gzip
import lzma
import os
import re
import tarfile
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, NamedTuple

from instep.base.errors import InputError
from instep.base.storage import AnyPath, local_copy
from instep.tools.zoo.readers.images import FETCH_AGAIN, Example, Images, Splits, check_label
from instep.tools.zoo.readers.search import find_files

import numpy as np

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
MAX_UNPACKED_BYTES = 4 << 30
_RECORD = 1 + 3 * 32 * 32
_TRAIN, _TEST, _NAMES = [f"data_batch_{n}.bin" for n in range(1, 6)], "test_batch.bin", "batches.meta.txt"
_MEMBER = re.compile(r"data_batch_\d+(\.bin)?|test_batch(\.bin)?|batches\.meta\.txt", re.IGNORECASE)
_ARCHIVE = re.compile(r"cifar-?10.*\.(tar|tar\.gz|tgz|zip)", re.IGNORECASE)
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError)


class _File(NamedTuple):
    name: str  # for messages
    content: IO[bytes]


def read_splits(source: AnyPath, needs_test: bool) -> Splits:
    """From a folder, from the archive, or from a folder that holds the archive."""
    try:
        files = _open(source)
    except _DAMAGE as error:
        raise InputError(f"{source} holds a truncated or damaged archive ({error}). {FETCH_AGAIN}") from None
    except OSError as error:
        raise InputError(f"{error.filename or source} cannot be read: {error.strerror}. Check it.") from None
    if missing := [name for name in [*_TRAIN, *[_TEST] * needs_test] if name not in files]:
        _close(list(files.values()))
        if "data_batch_1" in files:
            raise InputError(
                f"{source} holds CIFAR-10's Python version, which is pickled, and loading a pickle can run code. Use "
                "the binary version, cifar-10-binary.tar.gz."
            )
        raise InputError(
            f"{source} has no {', '.join(missing)}. Give --data-dir the folder cifar-10-batches-bin, a folder up to "
            "two levels above it, or the archive cifar-10-binary.tar.gz."
        )
    train = sorted((name for name in files if re.fullmatch(r"data_batch_\d+\.bin", name)), key=lambda n: (len(n), n))
    try:
        return Splits(
            _Records([files.pop(name) for name in train]),
            _Records([files.pop(_TEST)]) if needs_test else None,
            _class_names(files[_NAMES]) if _NAMES in files else CLASSES,
        )
    finally:
        _close(list(files.values()))


class _Records(Images):
    def __init__(self, files: list[_File]) -> None:
        self._files, crc, counts = files, 0, [0]
        weakref.finalize(self, _close, files)
        for name, content in files:
            records, rest = divmod(content.seek(0, os.SEEK_END), _RECORD)
            if rest or not records:
                raise InputError(
                    f"{name} is truncated, or not CIFAR-10: after {records:,} records of {_RECORD:,} bytes, {rest:,} "
                    f"bytes are left. {FETCH_AGAIN}"
                )
            content.seek(0)
            for first in range(0, records, 1024):
                crc = zlib.crc32(piece := content.read(1024 * _RECORD), crc)
                labels = np.frombuffer(piece, np.uint8)[::_RECORD]
                check_label(int(labels.max()), len(CLASSES), f"record {first + labels.argmax() + 1} of {name}")
            counts.append(records)
        self._firsts = np.cumsum(counts)
        self.rows = sum(counts)
        self.identity = f"{self.rows} records #{crc:08x}"

    def read(self, row: int) -> Example:
        file, number = self._place(row)
        record = os.pread(file.content.fileno(), _RECORD, number * _RECORD)
        if len(record) < _RECORD:
            raise InputError(f"{file.name} has become shorter during the run. Put it back, and run again to resume.")
        return Example(np.frombuffer(record, np.uint8, offset=1).reshape(3, 32, 32).transpose(1, 2, 0), record[0])

    def name(self, row: int) -> str:
        file, number = self._place(row)
        return f"record {number + 1} of {file.name}"

    def _place(self, row: int) -> tuple[_File, int]:
        index = int(self._firsts.searchsorted(row, "right")) - 1
        return self._files[index], row - int(self._firsts[index])


def _open(source: AnyPath) -> dict[str, _File]:
    """By name, in lower case. The binary files win over an archive, and a binary archive over any other."""
    paths = find_files(source, _MEMBER) if source.is_dir() else []
    if source.is_dir() and not any(path.suffix.lower() == ".bin" for path in paths):
        archives = sorted(find_files(source, _ARCHIVE), key=lambda path: "binary" not in path.name.lower())
        source = archives[0] if archives else source
    found = (_File(str(path), local_copy(path).open("rb")) for path in paths) if source.is_dir() else _unpacked(source)
    files: dict[str, _File] = {}
    for file in found:
        if (other := files.setdefault(PurePosixPath(file.name).name.lower(), file)) is not file:
            raise InputError(f"{other.name} and {file.name} are two copies. Give --data-dir the folder of one.")
    return files


def _unpacked(archive: AnyPath) -> Iterator[_File]:
    """Copies without names on the disk, so that no member can be written to a path of its choice."""
    total = 0
    for name, member in _members(archive):
        copy = tempfile.TemporaryFile()  # noqa: SIM115
        while piece := member.read(1 << 20):
            if (total := total + copy.write(piece)) > MAX_UNPACKED_BYTES:
                raise InputError(f"{archive} holds more than the limit of 4 GiB. Unpack it, and give the folder.")
        copy.flush()
        yield _File(f"{archive}/{name}", copy)


def _members(archive: AnyPath) -> Iterator[tuple[str, IO[bytes]]]:
    if zipfile.is_zipfile(local := local_copy(archive)):
        with zipfile.ZipFile(local) as zipped:
            for name in zipped.namelist():
                if _MEMBER.fullmatch(PurePosixPath(name).name):
                    yield name, zipped.open(name)
        return
    if not tarfile.is_tarfile(local):
        raise InputError(
            f"{archive} is not a tar or zip archive. Give --data-dir the folder that holds {_TRAIN[0]}, or "
            "cifar-10-binary.tar.gz."
        )
    with tarfile.open(local) as tar:
        for member in tar:
            if _MEMBER.fullmatch(PurePosixPath(member.name).name) and member.isfile():
                yield member.name, tar.extractfile(member)  # type: ignore[misc]
        while tar.fileobj.read(1 << 20):  # gzip compares its checksum at the very end.
            pass


def _class_names(file: _File) -> list[str]:
    file.content.seek(0)
    try:
        names = [line.strip() for line in file.content.read(1 << 16).decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        raise InputError(f"{file.name} is not UTF-8 text. Save it as that, or remove it.") from None
    if len(names) != len(CLASSES):
        raise InputError(f"{file.name} has {len(names)} names. Give it a line for each of 10 classes, or remove it.")
    return names


def _close(files: list[_File]) -> None:
    for file in files:
        file.content.close()
