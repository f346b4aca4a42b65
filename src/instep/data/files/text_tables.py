"""What CSV and JSON Lines share. The start of the first file with rows decides the types."""

import abc
import bisect
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.data.files.blocks import Content, Fault, File
from instep.data.files.lines import Lines, decoded, without_mark
from instep.data.files.tables import Choice

import pyarrow as pa

_LEAST_SAMPLE = 2**14
_CHECKED_FILES = 256  # before training. The others are checked when they are reached.


class TextTable(Lines):
    """Its rows are dicts."""

    schema: pa.Schema  # of the rows
    _written: pa.Schema  # in which pyarrow reads them
    _repair: str

    def __init__(self, files: Sequence[File], choice: Choice) -> None:
        self._files, self._choice, self._first = files, choice, files[0]

    def examine(self) -> None:
        """Find the columns and their types, and raise for what the files' beginnings show to be wrong."""
        size = max(self.step(self._files), _LEAST_SAMPLE)
        for file in self._files:
            self._first = file
            if with_place(self._first, lambda: self._infer(self._start_of(self._first, size))):
                break
        else:
            others = f" So are the other {len(self._files) - 1} file(s)." * (len(self._files) > 1)
            raise InputError(f"{self._files[0].path} is empty of rows.{others} Give files that have some.")

        def check(file: File) -> None:
            with_place(file, lambda: self.parse(self._start_of(file, 1), file, True))

        list(storage.each(check, self._files[:_CHECKED_FILES]))

    def parse(self, data: bytes, file: File, is_first: bool) -> tuple[Sequence[Any], int]:
        data = without_mark(data) if is_first else data
        decoded(data)
        read = functools.partial(self._rows, file=file)
        return self._located(read, data, is_first), data.count(b"\n")

    def _located(self, read: Any, data: bytes, is_first: bool) -> Any:
        """`read` of the data. pyarrow does not tell the line that it refuses, so that is found by halving."""

        def attempt(end: int) -> Any:
            try:
                return read(data[:end], is_first=is_first)
            except InputError:
                raise
            except (pa.ArrowException, ValueError) as error:
                return error

        if not isinstance(found := attempt(len(data)), Exception):
            return found
        ends = list(self._ends(data))
        place = min(bisect.bisect(ends, False, key=lambda end: isinstance(attempt(end), Exception)), len(ends) - 1)
        cause = re.sub(r" in row \d+|Row #\d+: ", "", str(attempt(ends[place]))).rstrip(".")
        raise Fault(f"cannot be read: {cause[:300]}. {self._repair}", data.count(b"\n", 0, place and ends[place - 1]))

    def _ends(self, data: bytes) -> Iterator[int]:
        """Those of its records."""
        yield from (found.end() for found in re.finditer(rb"\n(?!\Z)", data))
        yield len(data)

    def _start_of(self, file: File, size: int) -> bytes:
        """Whole records, of which one at least is not blank."""
        content = Content(file)
        while True:
            data = self.whole_records(content, content.read(0, size), 0, size)
            if without_mark(data).strip() or len(data) < size:
                return without_mark(data)
            size = 2 * len(data)

    def _adopt(self, table: pa.Table) -> None:
        """Take the types of a sample."""
        found = pa.schema([field.with_type(_as_written(field.type)) for field in table.schema])
        self._choice.types |= {
            n: pa.string() for n in table.column_names if n not in self._choice.types and _is_an_id(table[n])
        }
        self.schema = self._choice.schema(
            found, [n for n in table.column_names if table[n].null_count], self._first.path
        )
        kinds = ((field, found.field(field.name)) for field in self.schema)
        self._written = pa.schema([wanted if self._reads_as(own.type, wanted.type) else own for wanted, own in kinds])

    @abc.abstractmethod
    def _reads_as(self, found: pa.DataType, wanted: pa.DataType) -> bool:
        """Whether pyarrow can read the one as the other. Otherwise it is cast."""

    @abc.abstractmethod
    def _infer(self, sample: bytes) -> bool:
        """`_adopt` that of the first file, and return True, unless it has no rows."""

    @abc.abstractmethod
    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]: ...


def _as_written(kind: pa.DataType) -> pa.DataType:
    """Dates stay text."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_written(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _is_an_id(column: pa.ChunkedArray) -> bool:
    """Whole numbers that would become floats, and are too long for those."""
    if not (pa.types.is_floating(column.type) or (pa.types.is_integer(column.type) and column.null_count)):
        return False
    values = [own for own in column.to_pylist() if own is not None]
    return all(own % 1 == 0 for own in values) and 2**53 < max(map(abs, values), default=0) < 2**65


def with_place(file: File, work: Any) -> Any:
    """Work on the start of a file."""
    try:
        with storage.explained(f"{file.path} cannot be read"):
            return work()
    except Fault as fault:
        raise fault.at(file, "line", 0) from None
