"""CSV, as programs and spreadsheets write it."""

import codecs
import collections
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.data.files.blocks import Content, Fault, File
from instep.data.files.lines import decoded
from instep.data.files.tables import Choice, TableRows
from instep.data.files.text_tables import TextTable, with_place

import pyarrow as pa
import pyarrow.csv

_DELIMITERS = ",;\t|"
_NUMBER, _WITH_A_COMMA = re.compile(r"[-+]?\d*[.,]?\d+"), re.compile(r"[-+]?\d+(\.\d{3})*(,\d+)?([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
# A number as a spreadsheet shows it, one of its errors, or a mark for a missing one.
_FORMATTED = re.compile(r"[-+\u2212($€£¥ ]*(\d{1,3}([,'\s]\d{3})+|\d+)([.,\uff0e]\d+)?[-)%$€£¥\s]*|#[A-Z/0]+[!?]|[-?]")


class Dialect(NamedTuple):
    """What the user has said of the files."""

    delimiter: str | None = None
    decimal: str | None = None
    column_names: Sequence[str] | None = None
    use_quotes: bool = True


class _Header(NamedTuple):
    delimiter: str
    names: list[str]
    is_spaced: bool  # whether a space follows each delimiter


class Csv(TextTable):
    """Its first line names the columns. Each file may have them in another order, and its own delimiter."""

    _repair = (
        "The first line must be the header, and each other a row. Correct it, or give the column another type, as in "
        'types={"name": "float32"} or "string".'
    )

    def __init__(self, files: Sequence[File], choice: Choice, dialect: Dialect) -> None:
        delimiter, decimal, self._names, self._uses_quotes = dialect
        if delimiter is not None and (len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n'):
            raise InputError(f'delimiter is {delimiter!r}. Give one character, such as ";".')
        if decimal not in (None, ".", ","):
            raise InputError(f'decimal is {decimal!r}. Give "." or ",".')
        if isinstance(self._names, str):
            raise InputError(f"column_names is {self._names!r}. Give a list of names.")
        super().__init__(files, choice)
        self._delimiter, self._decimal = delimiter, decimal
        self._headers: dict[File, _Header] = {}
        self._untyped: list[str] = []  # the columns that were empty in the sample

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
        if not self._uses_quotes:
            return iter(())
        delimiters = self._delimiter or (self._headers[file].delimiter if file in self._headers else _DELIMITERS)
        before = re.escape(delimiters).encode() + rb"\r\n" + codecs.BOM_UTF8[-1:] * data.startswith(codecs.BOM_UTF8)
        start = rb"(?<![^%s])" % before
        if file in self._headers and self._headers[file].is_spaced:
            start += rb"|(?<=%s )" % re.escape(delimiters).encode()
        return re.finditer(rb'(?:%s)"[^"]*+(?:""[^"]*+)*+("|\Z)' % start, data)

    def _ends(self, data: bytes, file: File | None = None) -> Iterator[int]:
        spans = collections.deque(found.span() for found in self._quoted(data, file))
        for end in super()._ends(data):
            while spans and spans[0][1] < end:
                spans.popleft()
            if not spans or spans[0][0] >= end or end == len(data):
                yield end

    def read(self, content: Content, start: int, stop: int, is_exact: bool) -> Any:
        with_place(content.file, lambda: self._header(content.file))
        return super().read(content, start, stop, is_exact)

    def _header(self, file: File) -> _Header:
        if file not in self._headers:
            text = decoded(self._start_of(file, 1).lstrip(b"\r\n "))
            quoting = csv.QUOTE_MINIMAL if self._uses_quotes else csv.QUOTE_NONE
            ways = {
                own: next(csv.reader(io.StringIO(text, newline=""), delimiter=own, quoting=quoting), [])  # type: ignore[arg-type]
                for own in self._delimiter or _DELIMITERS
            }
            fitting = [own for own, names in ways.items() if len(names) > 1] or list(ways)[:1]
            fitting = ["\t"] if "\t" in fitting and re.search(r"(?i)\.t(sv|ab)\b", file.path.name) else fitting
            if len(fitting) > 1:
                raise Fault(
                    f"could have its columns parted by {fitting[0]!r} or by {fitting[1]!r}. Give delimiter=.", 0
                )
            cells = ways[fitting[0]]
            names = list(self._names or _checked([name.strip() for name in cells]))
            is_spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            self._headers[file] = _Header(fitting[0], names, is_spaced)
        return self._headers[file]

    def _infer(self, sample: bytes) -> bool:
        if not decoded(sample).strip():
            return False
        table = self._located(lambda data, is_first: self._table(data, self._first, True, None), sample, True)
        if not table.num_rows:
            return False
        if self._decimal is None and self._has_decimal_commas(table):
            self._decimal = ","
            table = self._table(sample, self._first, True, None)
        self._refuse_formatted_numbers(table)
        self._untyped = [field.name for field in table.schema if pa.types.is_null(field.type)]
        self._adopt(table)
        return True

    def _reads_as(self, found: pa.DataType, wanted: pa.DataType) -> bool:
        return not pa.types.is_boolean(found) or wanted == pa.string()

    def _chosen(self, table: pa.Table) -> list[str]:
        return [name for name in self._choice.columns or table.column_names if name in table.column_names]

    def _texts(self, table: pa.Table) -> dict[str, list[str]]:
        """The cells of the columns that would be text, although nobody has asked for that."""
        names = (n for n in self._chosen(table) if table[n].type == pa.string() != self._choice.types.get(n))
        return {name: _cells(table[name]) for name in names}

    def _refuse_formatted_numbers(self, table: pa.Table) -> None:
        missing = set(pyarrow.csv.ConvertOptions().null_values)
        for name, texts in self._texts(table).items():
            cells = [cell for cell in texts if cell not in missing]
            are_numbers = all(map(_FORMATTED.fullmatch, cells)) and any(re.search(r"\d", cell) for cell in cells)
            if are_numbers and (cell := next(itertools.filterfalse(_is_plain, cells), None)):
                raise Fault(
                    f"has {cell!r} in the column {name!r}, which could be numbers or text. Save plain numbers, "
                    f'and leave missing ones empty, or keep the text with types={{{name!r}: "string"}}.'
                )

    def _has_decimal_commas(self, table: pa.Table) -> bool:
        """Only beside semicolons is that plain."""
        numbers = {name: own for name, own in self._texts(table).items() if all(map(_WITH_A_COMMA.fullmatch, own))}
        if not (cells := [(name, cell) for name, own in numbers.items() for cell in own if "," in cell]):
            return False
        has_points = any(pa.types.is_floating(table[n].type) for n in self._chosen(table))
        has_points = has_points or any("." in cell for _, cell in cells)
        if (
            has_points
            or self._header(self._first).delimiter != ";"
            or all(_THOUSANDS.fullmatch(cell) for _, cell in cells)
        ):
            raise Fault(
                f"has {cells[0][1]!r} in the column {cells[0][0]!r}, whose comma could mark decimals, thousands or a "
                'list. Give decimal=",", or keep the text with decimal=".". Save numbers without marks for thousands.'
            )
        return True

    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]:
        if not data.strip():
            return ()
        if misfit := self._choice.misfit(self.schema, self._header(file).names, self._first.path):
            raise Fault(misfit)
        if not (table := self._table(data, file, is_first, self._written)).num_rows:
            return ()
        for name in set(self._untyped).intersection(table.column_names) - self._choice.types.keys():
            if (cells := _cells(table[name])) and all(map(_NUMBER.fullmatch, cells)):
                raise ValueError(f"the column {name!r} has a number, and was empty in the rows that decided its type")
        return TableRows.of(table, self.schema)

    def _table(self, data: bytes, file: File, has_header: bool, schema: pa.Schema | None) -> pa.Table:
        delimiter, names, is_spaced = self._header(file)
        blank = rb"[%s ]*\r?" % re.escape(delimiter).encode()
        has_header = has_header and not self._names
        ending = re.compile(rb" *(?:[\r\n%s]|\Z)" % re.escape(delimiter).encode())
        for quoted in self._quoted(data, file) if b'"' in data else ():
            if not quoted[1] or not ending.match(data, quoted.end()):
                raise ValueError("a cell's quote does not end with it. If quotes are text, give use_quotes=False")
        # Spreadsheets save an empty row as delimiters.
        if has_header or re.search(rb"\n(?!\r?\n|\r?\Z)%s(?:\n|\Z)" % blank, b"\n" + data):
            if b"\n" not in data.rstrip():
                data = data.replace(b"\r", b"\n")
            ends = list(self._ends(data, file))
            records = (data[start:end] for start, end in zip([0, *ends], ends, strict=False))
            data = b"".join([own for own in records if not re.fullmatch(blank + rb"\n?", own)][has_header:])
        if not data.strip():
            return pa.table({name: pa.nulls(0) for name in names})
        if is_spaced:
            edges = [0, *(edge for quoted in self._quoted(data, file) for edge in quoted.span()), len(data)]
            pieces = [data[start:end] for start, end in itertools.pairwise(edges)]
            pieces[::2] = [own.replace(f"{delimiter} ".encode(), delimiter.encode()) for own in pieces[::2]]
            data = b"".join(pieces)
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter, quote_char=self._uses_quotes and '"', newlines_in_values=True
            ),
            pyarrow.csv.ConvertOptions(
                column_types=schema or {n: own for n, own in self._choice.types.items() if own == pa.string()},
                include_columns=schema.names if schema else None,
                decimal_point=self._decimal or ".",
            ),
        )


def _cells(column: pa.ChunkedArray) -> list[str]:
    return [own.strip() for own in column.to_pylist() if own.strip()]


def _is_plain(cell: str) -> bool:
    return cell.isascii() and bool(_NUMBER.fullmatch(cell) or _WITH_A_COMMA.fullmatch(cell))


def _checked(names: list[str]) -> list[str]:
    """A header. Years and the numbers of columns are names too."""
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    is_data = (
        not all(map(str.isdigit, numbers)) if len(numbers) < len(names) else names != list(map(str, range(len(names))))
    )
    if is_data and 2 * len(numbers) >= len(names):
        raise Fault("has numbers, so it is no header. Name the columns in a first line, or with column_names=.", 0)
    if twice := [name for name in names if names.count(name) > 1]:
        raise Fault(f"names the column {twice[0]!r} twice. Rename one, or without a header give column_names=.", 0)
    return names
