"""checkpoint.json: what a checkpoint holds, and the size and the checksum of each of its other files."""

import json
import os
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from instep.base.errors import InputError

FORMAT = 1
NAME = "checkpoint.json"


class Damaged(Exception):
    """A checkpoint is not as it was written."""


def write(folder: Path, content: Mapping[str, Any]) -> None:
    """Write it through to the disk."""
    text = json.dumps(content, allow_nan=False)
    with (folder / NAME).open("x", encoding="ascii") as file:
        file.write(f'{{"format": {FORMAT}, "crc32": {zlib.crc32(text.encode())}, "content": {text}}}\n')
        file.flush()
        os.fsync(file.fileno())


def read(path: Path) -> dict[str, Any]:
    """The content of a manifest that is whole."""
    try:
        found = json.loads(path.read_bytes())
        if found["format"] > FORMAT:
            raise InputError(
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
        if found != [size, checksum]:
            raise Damaged(f"{name} is altered" if found[0] == size else f"{name} has {found[0]} bytes of {size}")


def _measure(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**18):
            checksum = zlib.crc32(block, checksum)
        return [file.tell(), checksum]


def _is_inside(name: str) -> bool:
    parts = PurePosixPath(name).parts
    return parts[:1] == ("arrays",) and ".." not in parts
