"""The file that `instep predict` writes. It appears whole or not at all."""

import csv
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

from instep.base import storage
from instep.base.errors import InputError
from instep.base.scratch import Scratch
from instep.base.storage import AnyPath, BucketPath

_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")  # A spreadsheet runs a cell that starts with one.


def check(target: AnyPath, example: str, inputs: Iterable[AnyPath] = ()) -> None:
    """Find out before the work whether it can be written."""
    if target.is_dir() or (target.is_file() and target.resolve() in (own.resolve() for own in inputs)):
        kind = "a folder" if target.is_dir() else "also an input"
        raise InputError(f"--output {target} is {kind}. Give the name of a new file, such as {example}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not is_device(target):
            storage.check_writable(target.resolve().parent)
    except OSError as error:
        raise InputError(f"--output {target} cannot be written: {error.strerror}. Choose another.") from None


def is_device(target: AnyPath) -> bool:
    """Such as /dev/stdout, which must not be replaced."""
    if isinstance(target, BucketPath):
        return False
    return (target.exists() and not target.is_file()) or str(target).startswith(("/dev/std", "/dev/fd/"))


def as_text(cell: str, guard: str) -> str:
    """A cell that no spreadsheet takes for a formula."""
    return guard + cell if cell.lstrip(" ").startswith(_FORMULA) else cell


def write_csv(target: AnyPath, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """With a header."""
    write(target, lambda file: csv.writer(file).writerows([columns, *rows]))


def write(target: AnyPath, fill: Callable[[TextIO], None]) -> None:
    """As UTF-8."""

    def write_to(path: Path) -> None:
        with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            fill(file)

    try:
        if isinstance(target, BucketPath):
            with Scratch() as scratch:
                write_to(scratch / "rows")
                target.upload(scratch / "rows")
            return
        if is_device(target):
            write_to(target)
            return
        with tempfile.TemporaryDirectory(dir=target.resolve().parent, prefix=".partial-") as staging:
            write_to(Path(staging, "rows"))
            Path(staging, "rows").replace(target.resolve())
    except OSError as error:
        raise InputError(f"--output {target} cannot be written: {error.strerror}. Choose another.") from None
