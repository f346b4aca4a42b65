"""JSON Lines."""

import json
import re
from collections.abc import Sequence
from typing import Any

from instep.data.files.blocks import Fault, File
from instep.data.files.lines import decoded
from instep.data.files.tables import TableRows
from instep.data.files.text_tables import TextTable

import pyarrow as pa
import pyarrow.json

_TEXT_OR_NAN = re.compile(rb'("(?:[^"\\\n]|\\.)*+")|NaN')


class JsonLines(TextTable):
    """An object on each line. A key that a line lacks is a missing value."""

    _repair = (
        "Put one object on each line, with the keys and types of the first lines, or choose among them with columns=."
    )

    def _infer(self, sample: bytes) -> bool:
        if not decoded(sample).strip():
            return False
        if sample.lstrip().startswith(b"["):
            raise Fault("begins a JSON list. Put an object on each line, as jq -c '.[]' does.")
        self._adopt(self._located(lambda data, is_first: self._table(self._chosen(data), None), sample, True))
        return True

    def _chosen(self, data: bytes) -> bytes:
        """pyarrow would find types for the other keys too, which may have none."""
        if (keys := self._choice.columns) is None:
            return data
        objects = [json.loads(line) for line in data.split(b"\n") if line.strip()]
        if not all(isinstance(own, dict) for own in objects):
            raise ValueError("it holds no object")
        return "\n".join(json.dumps({key: own.get(key) for key in keys}) for own in objects).encode()

    def _adopt(self, table: pa.Table) -> None:
        if absent := [
            n for n in self._choice.columns or () if pa.types.is_null(table[n].type) and n not in self._choice.types
        ]:
            raise Fault(
                f"has no value for {absent[0]!r} in its first lines. Check the name, or give its type in types=."
            )
        super()._adopt(table)

    def _reads_as(self, found: pa.DataType, wanted: pa.DataType) -> bool:
        if pa.types.is_list(found):
            return self._reads_as(found.value_type, wanted.value_type)
        are_numbers = all(pa.types.is_integer(own) or pa.types.is_floating(own) for own in (found, wanted))
        return are_numbers or pa.types.is_null(found)

    def _rows(self, data: bytes, file: File, is_first: bool) -> Sequence[Any]:
        if not data.strip():
            return ()
        table = self._table(data, self._written)
        if is_first and file != self._first and (absent := self._absent(data)):
            raise Fault(absent)
        return TableRows.of(table, self.schema)

    def _absent(self, data: bytes) -> str | None:
        """A file whose first line has none of the columns is of another kind."""
        names = list(json.loads(data.lstrip().partition(b"\n")[0]))
        is_other = names and set(names).isdisjoint(self.schema.names)
        return self._choice.misfit(self.schema, names, self._first.path) if is_other else None

    def _table(self, data: bytes, schema: pa.Schema | None) -> pa.Table:
        if not data.strip():
            return pa.table({})
        data = (
            _TEXT_OR_NAN.sub(lambda found: found[1] or b"null", data) if b"NaN" in data else data
        )  # as Python writes it
        others = "infer" if schema is None else "ignore" if self._choice.columns else "error"
        parsing = pyarrow.json.ParseOptions(schema, unexpected_field_behavior=others)
        return pyarrow.json.read_json(pa.BufferReader(data), pyarrow.json.ReadOptions(False, len(data) + 1), parsing)
