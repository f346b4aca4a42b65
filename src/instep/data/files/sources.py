"""From the arguments that name files to their pipelines."""

import os
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.data.files import blocks
from instep.data.files.lines import Lines
from instep.data.files.records import Records
from instep.data.pipeline import Pipeline

import numpy as np

_FORMATS = {
    "csv": (".csv", ".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "parquet": (".parquet", ".pq", ".parq"),
}
_CHECKED_FILES = 256


def names_in(given: Any) -> list[str]:
    """One name or several, as text."""
    names = np.ravel(given).tolist() if isinstance(given, np.ndarray) else given
    try:
        return list(map(os.fsdecode, [names] if isinstance(names, str | bytes | os.PathLike) else names))
    except TypeError:
        raise InputError(f"The files are {given!r}. Give a path, or a list of them.") from None


def matching(patterns: Any) -> list[str]:
    """The files of each pattern in turn, each once. Every pattern must match."""
    found: dict[str, None] = {}
    for pattern in names_in(patterns):
        with storage.explained(f"{pattern} cannot be listed"):
            if not (paths := storage.glob(pattern)):
                folder = (
                    f" For the files of a folder, give {pattern.rstrip('/')}/*." * storage.as_path(pattern).is_dir()
                )
                where = "" if storage.in_bucket(pattern) or os.path.isabs(pattern) else f" from {os.getcwd()}"
                raise InputError(f"No file matches {pattern}{where}.{folder or ' Check the pattern.'}")
        found |= dict.fromkeys(map(str, paths))
    if not found:
        raise InputError("The list of patterns is empty. Give at least one.")
    return list(found)


def read_file(path: Any) -> bytes:
    """All the bytes of a file, on a file system or in a bucket."""
    (name,) = names_in(path)
    with storage.explained(f"{name} cannot be read"):
        return storage.as_path(name).read_bytes()


def lines_of(names: Any, compression_type: str | None, most: int | None) -> Pipeline:
    """That of text files, in blocks of at `most` so many bytes."""
    return blocks.pipeline_of(blocks.files_named(names_in(names), compression_type), Lines(), most=most)


def records_of(names: Any, compression_type: str | None, most: int | None) -> Pipeline:
    """That of TFRecords."""
    files, form = blocks.files_named(names_in(names), compression_type), Records()
    list((storage.each if len(files) > 1 else map)(form.check_end, files[:_CHECKED_FILES]))
    return blocks.pipeline_of(files, form, most=most)


def rows_of(
    patterns: Any,
    kind: str | None,
    columns: Sequence[str] | None,
    types: Mapping[str, Any] | None,
    **dialect: Any,
) -> Pipeline:
    """That of tables."""
    from instep.data.files import csv, json_lines, parquet, tables  # pyarrow is slow to import.

    files, choice = blocks.files_named(names := matching(patterns)), tables.Choice(columns, types)
    kinds = {kind or _format_of(name): name for name in reversed(names)}
    if len(kinds) > 1 or not kinds.keys() <= _FORMATS.keys():
        what = f"format is {kind!r}" if kind else f"{' and '.join(sorted(kinds.values()))} are of different formats"
        raise InputError(f"{what}. Give files of one of {', '.join(_FORMATS)}.")
    if "csv" not in kinds and (given := [name for name in dialect if dialect[name] not in (None, True)]):
        raise InputError(f"{given[0]} is for CSV, and {names[0]} is not. Leave it out.")
    if "parquet" in kinds:
        return blocks.pipeline_of(files, groups := parquet.Parquet(files, choice), groups.rows)
    form = csv.Csv(files, choice, csv.Dialect(**dialect)) if "csv" in kinds else json_lines.JsonLines(files, choice)
    form.examine()
    return blocks.pipeline_of(files, form)


def _format_of(name: str) -> str:
    suffix = PurePath(name.lower().removesuffix(".gz")).suffix
    if kind := next((kind for kind, suffixes in _FORMATS.items() if suffix in suffixes), None):
        return kind
    raise InputError(
        f'The name of {name} does not tell its format. Give format="csv", "jsonl" or "parquet", or a pattern that '
        "leaves it out. For other files, use TextLineDataset or TFRecordDataset."
    )
