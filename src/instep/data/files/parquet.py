"""Parquet, through pyarrow. A block is a row group, or a part of a large one."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base import storage
from instep.base.errors import InputError
from instep.data.files.blocks import Block, Content, File, Format
from instep.data.files.tables import Choice, Gap, TableRows

import pyarrow as pa
import pyarrow.parquet

_PART_BYTES, _PART_ROWS = 2**22, 2**16


class Parquet(Format):
    """The footers of all its files are read at once."""

    unit = "row"

    def __init__(self, files: Sequence[File], choice: Choice) -> None:
        self._footers = dict(zip(files, storage.each(_footer, files), strict=True))
        self._parts = {file: list(_parts_of(footer)) for file, footer in self._footers.items()}
        self.rows: int = sum(self._footers[file].num_rows for file in files)
        schemas = {file: _without_index(footer.schema.to_arrow_schema()) for file, footer in self._footers.items()}
        groups = (footer.row_group(n) for footer in self._footers.values() for n in range(footer.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        with_gaps = list({own.path_in_schema for own in chunks if own.is_stats_set and own.statistics.null_count})
        first = schemas[files[0]]
        self._schema = choice.schema(first, with_gaps, files[0].path)
        for file, schema in schemas.items():
            if misfit := choice.misfit(self._schema, schema.names, files[0].path):
                raise InputError(f"{file.path} {misfit}")
            for name in (name for name in self._schema.names if name not in choice.types):
                own, wanted = schema.field(name).type, first.field(name).type
                if own != wanted and not _are_alike(own, wanted):
                    raise InputError(
                        f"{file.path} has the column {name!r} as {own}, and {files[0].path} as {wanted}. Give it one "
                        "type, with types={...}."
                    )

    def extent(self, file: File) -> int:
        return len(self._parts[file])

    def step(self, files: Sequence[File]) -> int:
        return 1

    def continues(self, file: File, start: int) -> bool:
        return start < self.extent(file) and self._parts[file][start][1] > 0

    def read(self, content: Content, start: int, stop: int, is_exact: bool) -> Block:
        if start >= self.extent(content.file):
            return Block(start, stop)
        group, part, rows = self._parts[content.file][start]
        try:
            content.open = content.open or itertools.islice(self._batches(content.file, group, rows), part, None)
            table = next(content.open)
            return Block(start, stop, table.num_rows, rows=TableRows.of(table, self._schema))
        except (pa.ArrowException, Gap, OSError) as error:
            if isinstance(error, OSError) and error.errno:
                raise
            return Block(
                start, fault=(f"begins a part that cannot be read: {error}. Write it again, or give types=.", 0)
            )

    def _batches(self, file: File, group: int, rows: int) -> Iterator[pa.Table]:
        """Of that many rows each, although pyarrow's may be shorter."""
        with file.path.open("rb", buffering=0) as opened:
            options = {"buffer_size": _PART_BYTES // 4, "pre_buffer": False, "page_checksum_verification": True}
            reader = pyarrow.parquet.ParquetFile(opened, metadata=self._footers[file], **options)
            left: list[pa.RecordBatch] = []
            for batch in reader.iter_batches(rows, [group], self._schema.names, use_threads=False):
                table = pa.Table.from_batches([*left, batch])
                if table.num_rows >= rows:
                    yield table.slice(0, rows)
                left = table.slice(rows if table.num_rows >= rows else 0).to_batches()
            if any(own.num_rows for own in left):
                yield pa.Table.from_batches(left)


def _parts_of(footer: Any) -> Iterator[tuple[int, int, int]]:
    """For each, its group, its number in that, and the most rows that those parts have."""
    for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
        rows = min(max(group.num_rows * _PART_BYTES // max(group.total_byte_size, 1), 1), _PART_ROWS)
        yield from ((number, part, rows) for part in range(-(-group.num_rows // rows)))


def _footer(file: File) -> Any:
    with storage.explained(f"{file.path} cannot be read"), file.path.open("rb", buffering=0) as opened:
        try:
            return pyarrow.parquet.read_metadata(opened)
        except pa.ArrowException as error:
            raise InputError(f"{file.path} is cut short, or no Parquet file ({error}). Copy it again.") from None


def _without_index(schema: pa.Schema) -> pa.Schema:
    """pandas saves the labels of a filtered frame's rows."""
    return pa.schema([field for field in schema if not field.name.startswith("__index_level_")])


def _are_alike(own: pa.DataType, first: pa.DataType) -> bool:
    """Writers choose between these by a file's content."""
    kinds = {kind.value_type if pa.types.is_dictionary(kind) else kind for kind in (own, first)}
    return kinds <= {pa.string(), pa.large_string()} or pa.types.is_null(own)
