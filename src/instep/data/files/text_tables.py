"""CSV and JSON Lines, through pyarrow. The start of the first file decides the types."""

import abc
import bisect
import codecs
import collections
import csv
import functools
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.data.files.blocks import Content, Fault, File
from instep.data.files.lines import Lines, decoded, without_mark
from instep.data.files.tables import Choice, TableRows

import pyarrow as pa
import pyarrow.csv
import pyarrow.json

_LEAST_SAMPLE = 2**14
_CHECKED_FILES = 256  # before training. The others are checked when they are reached.
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA, _THOUSANDS = re.compile(r"[-+]?\d+(,\d+)?([eE][-+]?\d+)?"), re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class _TextTable(Lines):
    schema: pa.Schema
    _repair: str

    def __init__(self, files: Sequence[File], choice: Choice) -> None:
        self._files, self._choice = files, choice

    def examine(self) -> None:
        """Find the columns and their types, and raise for what the files' beginnings show to be wrong."""
        size = max(self.step(self._files), _LEAST_SAMPLE)
        _with_place(self._files[0], lambda: self._infer(self._start_of(self._files[0], size)))

        def check(file: File) -> None:
            _with_place(file, lambda: self.parse(self._start_of(file, 1), file, True))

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

    @abc.abstractmethod
    def _infer(self, sample: bytes) -> None: ...

    @abc.abstractmethod
    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]: ...


class JsonLines(_TextTable):
    """An object on each line. A key that a line lacks is a missing value."""

    _repair = "Put one object on each line, with the keys and types of the first lines, or give columns= or types=."

    def _infer(self, sample: bytes) -> None:
        decoded(sample)
        if not sample.strip() or sample.lstrip().startswith(b"["):
            what = "begins a JSON list" if sample.strip() else "is empty"
            raise Fault(f"{what}. Put an object on each line, as jq -c '.[]' does.")
        table = self._located(lambda data, is_first: self._table(data, None), sample, True)
        found = pa.schema([field.with_type(_as_written(field.type)) for field in table.schema])
        with_gaps = [name for name in table.column_names if table[name].null_count]
        self.schema = self._choice.schema(found, with_gaps, self._files[0].path)
        # JSON's own types are read first, and then cast.
        plain = dict(zip(self.schema.names, self.schema.types, strict=True))
        own = (field for field in found if field.name in plain)
        self._written = pa.schema(
            [f.with_type(plain[f.name]) if _is_read_as(f.type, plain[f.name]) else f for f in own]
        )

    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]:
        if not data.strip():
            return ()
        table = self._table(data, self._written)
        if is_first and file != self._files[0] and (absent := self._absent(data)):
            raise Fault(absent)
        return TableRows.of(table, self.schema)

    def _absent(self, data: bytes) -> str | None:
        """A file whose first line has none of the columns is of another kind."""
        names = self._table(data.lstrip().partition(b"\n")[0], None).column_names
        is_other = set(names).isdisjoint(self.schema.names)
        return self._choice.misfit(self.schema, names, self._files[0].path) if is_other else None

    def _table(self, data: bytes, schema: pa.Schema | None) -> pa.Table:
        if not data.strip():
            return pa.table({})
        others = "infer" if schema is None else "ignore" if self._choice.columns else "error"
        parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others)
        return pyarrow.json.read_json(pa.BufferReader(data), pyarrow.json.ReadOptions(False, len(data) + 1), parsing)


class Csv(_TextTable):
    """Its first line names the columns. Each file may have them in another order, and its own delimiter."""

    _repair = 'Correct the line, or give the column another type, as in types={"name": "float32"} or "string".'

    def __init__(self, files: Sequence[File], choice: Choice, delimiter: str | None, decimal: str | None) -> None:
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise InputError(f'delimiter is {delimiter!r}. Give one character, such as ";".')
        if decimal not in (None, ".", ","):
            raise InputError(f'decimal is {decimal!r}. Give "." or ",".')
        super().__init__(files, choice)
        self._delimiter, self._decimal = delimiter, decimal
        self._headers: dict[File, tuple[str, list[str]]] = {}

    def find_end(self, data: bytes, least: int, file: File) -> int:
        if b'"' not in data:
            return super().find_end(data, least, file)
        end = data.find(b"\n", least - 1)
        for quoted in self._quoted(data, file) if end >= 0 else ():
            if quoted.start() > end:
                break
            if quoted.end() > end and (end := data.find(b"\n", quoted.end())) < 0:
                break
        return end + 1 or self.further(data, least)

    def _quoted(self, data: bytes, file: File | None) -> Iterator[re.Match[bytes]]:
        """The cells in quotes, which may hold the end of a line. Any other quote is a character like the rest."""
        delimiters = self._delimiter or (self._headers[file][0] if file in self._headers else _DELIMITERS)
        before = re.escape(delimiters).encode() + rb"\r\n" + codecs.BOM_UTF8[-1:] * data.startswith(codecs.BOM_UTF8)
        return re.finditer(rb'(?<![^%s])"[^"]*+(?:""[^"]*+)*+("|\Z)' % before, data)

    def _ends(self, data: bytes, file: File | None = None) -> Iterator[int]:
        spans = collections.deque(found.span() for found in self._quoted(data, file))
        for end in super()._ends(data):
            while spans and spans[0][1] < end:
                spans.popleft()
            if not spans or spans[0][0] >= end or end == len(data):
                yield end

    def read(self, content: Content, start: int, stop: int, is_exact: bool) -> Any:
        _with_place(content.file, lambda: self._header(content.file))
        return super().read(content, start, stop, is_exact)

    def _header(self, file: File) -> tuple[str, list[str]]:
        if file not in self._headers:
            data = self._start_of(file, 1).lstrip(b"\r\n ")
            if not (text := decoded(data)).strip():
                raise Fault("is empty. Fill it, or leave it out.")
            ways = {
                own: next(csv.reader(io.StringIO(text, newline=""), delimiter=own))
                for own in self._delimiter or _DELIMITERS
            }
            fitting = [own for own, names in ways.items() if len(names) > 1] or list(ways)[:1]
            if len(fitting) > 1:
                raise Fault(
                    f"could have its columns parted by {fitting[0]!r} or by {fitting[1]!r}. Give delimiter=.", 0
                )
            names = [name.strip() for name in ways[fitting[0]]]
            if twice := [name for name in names if names.count(name) > 1]:
                raise Fault(f"names the column {twice[0]!r} twice. The first line must give each a name of its own.", 0)
            if all(re.fullmatch(r"[-+]?\d*[.,]?\d+", name) for name in names) and names != list(
                map(str, range(len(names)))
            ):
                raise Fault("has only numbers, so it is no header. Add a line with the names of the columns.", 0)
            self._headers[file] = fitting[0], names
        return self._headers[file]

    def _infer(self, sample: bytes) -> None:
        first = self._files[0]
        self._header(first)
        decoded(sample)
        table = self._located(lambda data, is_first: self._table(data, first, True, None), sample, True)
        if self._decimal is None and self._has_decimal_commas(table):
            self._decimal = ","
            table = self._table(sample, first, True, None)
        found = pa.schema([field.with_type(_as_written(field.type)) for field in table.schema])
        self.schema = self._choice.schema(found, [n for n in table.column_names if table[n].null_count], first.path)

    def _has_decimal_commas(self, table: pa.Table) -> bool:
        chosen = [name for name in self._choice.columns or table.column_names if name in table.column_names]
        texts = {
            n: [own.strip() for own in table[n].to_pylist() if own.strip()]
            for n in chosen
            if table[n].type == pa.string()
        }
        numbers = {name: own for name, own in texts.items() if own and all(map(_DECIMAL_COMMA.fullmatch, own))}
        numbers = {name: own for name, own in numbers.items() if self._choice.types.get(name) != pa.string()}
        cells = [(name, cell) for name, own in numbers.items() for cell in own if "," in cell]
        has_points = any(pa.types.is_floating(table[name].type) for name in chosen)
        if cells and (has_points or all(_THOUSANDS.fullmatch(cell) for _, cell in cells)):
            raise Fault(
                f"has {cells[0][1]!r} in the column {cells[0][0]!r}, whose comma could mark decimals or thousands. "
                'Give decimal=",", or save the numbers without separators, or keep the text with decimal=".".'
            )
        return bool(cells)

    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]:
        if misfit := self._choice.misfit(self.schema, self._header(file)[1], self._files[0].path):
            raise Fault(misfit)
        table = self._table(data, file, is_first, self.schema)
        return TableRows.of(table, self.schema) if table.num_rows else ()

    def _table(self, data: bytes, file: File, has_header: bool, schema: pa.Schema | None) -> pa.Table:
        delimiter, names = self._header(file)
        blank = rb"[%s ]*\r?" % re.escape(delimiter).encode()
        if b'"' in data and any(not last[1] for last in collections.deque(self._quoted(data, file), 1)):
            raise ValueError("a quote begins there, and never ends")
        if has_header or re.search(
            rb"\n(?!\r?\n|\r?\Z)%s(?:\n|\Z)" % blank, b"\n" + data
        ):  # Spreadsheets save an empty row as delimiters.
            if b"\n" not in data.rstrip():
                data = data.replace(b"\r", b"\n")
            ends = list(self._ends(data, file))
            records = (data[start:end] for start, end in zip([0, *ends], ends, strict=False))
            data = b"".join([own for own in records if not re.fullmatch(blank + rb"\n?", own)][has_header:])
        if not data.strip():
            return pa.table({name: pa.nulls(0) for name in names})
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=schema or self._choice.types,
                include_columns=schema.names if schema else None,
                decimal_point=self._decimal or ".",
            ),
        )


def _as_written(kind: pa.DataType) -> pa.DataType:
    """Dates stay text."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_as_written(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    return pa.string() if pa.types.is_temporal(kind) else kind


def _is_read_as(found: pa.DataType, wanted: pa.DataType) -> bool:
    def is_number(kind: pa.DataType) -> bool:
        return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))

    return pa.types.is_null(found) or (is_number(found) and is_number(wanted))


def _with_place(file: File, work: Any) -> None:
    """Work on the start of a file."""
    try:
        with storage.explained(f"{file.path} cannot be read"):
            work()
    except Fault as fault:
        raise fault.at(file, "line", 0) from None
