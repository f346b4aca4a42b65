"""checkpoint.json: what a checkpoint holds, and the size and the checksum of each of its other files."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import AnyPath

FORMAT = 1
NAME = "checkpoint.json"


class Damaged(Exception):
    """A checkpoint is not as it was written."""


class TooNew(InputError):
    """A checkpoint is of a later format."""


def write(folder: AnyPath, content: Mapping[str, Any]) -> None:
    """Write it through to the disk, and never over another."""
    text = json.dumps(content, allow_nan=False)
    data = f'{{"format": {FORMAT}, "crc32": {zlib.crc32(text.encode())}, "content": {text}}}\n'.encode("ascii")
    if isinstance(path := folder / NAME, Path):
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
    elif not path.swap(None, data):
        raise OSError(None, "another job has saved that step there")


def read(path: AnyPath) -> dict[str, Any]:
    """The content of a manifest that is whole."""
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise TooNew(
                f"{path.parent} has checkpoint format {found['format']}, and this instep reads up to {FORMAT}. "
                "Upgrade instep, or use another folder."
            )
        content: dict[str, Any] = found["content"]
        is_whole = zlib.crc32(json.dumps(content).encode()) == found["crc32"]
        if is_whole and all(map(_is_inside, content["files"])):
            return content
    except FileNotFoundError:
        raise Damaged(f"{NAME} is missing") from None
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise Damaged(f"{NAME} is cut short or altered")


def describe(folder: Path, paths: Iterable[Path]) -> dict[str, list[int]]:
    """The entries for these files."""
    return {path.relative_to(folder).as_posix(): _measure(path) for path in paths if path.is_file()}


def verify(folder: Path, files: Mapping[str, list[int]]) -> None:
    """Raise unless the files fit their entries."""
    for name, (size, checksum) in files.items():
        try:
            found = _measure(folder / name)
        except FileNotFoundError:
            raise Damaged(f"{name} is missing") from None
        check_size(name, found[0], size)
        if found[1] != checksum:
            raise Damaged(f"{name} is altered")


def check_size(name: str, found: int | None, size: int) -> None:
    """None is found for a missing file."""
    if found != size:
        raise Damaged(f"{name} is missing" if found is None else f"{name} has {found} bytes of {size}")


def _measure(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _is_inside(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return parts[:1] == ("arrays",) and ".." not in parts
