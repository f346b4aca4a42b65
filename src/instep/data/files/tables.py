"""What CSV, JSON Lines and Parquet share: a table's columns, and its rows as dicts."""

from collections.abc import Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.data import elements

import numpy as np
import pyarrow as pa


class Gap(ValueError):
    """A column that cannot show a missing value has one."""


class TableRows(Sequence[dict[str, Any]]):
    """A missing number is NaN, and missing text is empty."""

    def __init__(self, columns: Mapping[str, Any], count: int) -> None:
        self._columns, self._count = {name: _values(name, column) for name, column in columns.items()}, count

    @classmethod
    def of(cls, table: pa.Table, schema: pa.Schema) -> "TableRows":
        """Those of the schema's columns, in its types."""
        columns = {field.name: table[field.name].combine_chunks().cast(field.type) for field in schema}
        return cls(columns, table.num_rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return {name: values[index] for name, values in self._columns.items()}


class Choice:
    """The columns and the types that the user has asked for."""

    def __init__(self, columns: Sequence[str] | None, types: Mapping[str, Any] | None) -> None:
        if isinstance(columns, str) or (columns is not None and not len(columns)):
            raise InputError(f"columns is {columns!r}. Give a list of names, or leave it out.")
        self.columns = None if columns is None else list(columns)
        self.types = {name: _arrow_type(name, kind) for name, kind in (types or {}).items()}

    def schema(self, found: pa.Schema, with_gaps: Sequence[str], path: Any) -> pa.Schema:
        """From that of the first file. Whole numbers with gaps become floats."""
        if missing := [name for name in (*(self.columns or ()), *self.types) if name not in found.names]:
            raise InputError(f"{path} has no column {missing[0]!r}. Its columns are {found.names}.")

        def kind(name: str) -> pa.DataType:
            own = found.field(name).type
            has_gaps = name in with_gaps and (pa.types.is_integer(own) or pa.types.is_boolean(own))
            if pa.types.is_list(own) and name in self.types:
                return pa.list_(self.types[name])
            return self.types.get(name, pa.float64() if has_gaps else pa.string() if pa.types.is_null(own) else own)

        return pa.schema([(name, kind(name)) for name in self.columns or found.names])

    def misfit(self, wanted: pa.Schema, names: Sequence[str], first: Any) -> str | None:
        """How a file's columns differ from those of the `first`, in words that follow its name."""
        lacking = [name for name in wanted.names if name not in names]
        extra = [] if self.columns else [name for name in names if name not in wanted.names]
        if not lacking and not extra:
            return None
        what = f"lacks the column {lacking[0]!r}, which {first} has" if lacking else ""
        what = what or f"has the column {extra[0]!r}, which {first} lacks"
        return f"{what}. Give all files the same columns, or name those that they share, with columns=[...]."


def _arrow_type(name: str, kind: Any) -> pa.DataType:
    try:
        return pa.string() if kind in (str, "string", "str") else pa.from_numpy_dtype(np.dtype(kind))
    except (TypeError, pa.ArrowException):
        raise InputError(f'types has {kind!r} for {name!r}. Give "string", or a type such as "float32".') from None


def _values(name: str, column: pa.Array) -> Any:
    kind, is_a = column.type, pa.types
    if is_a.is_dictionary(kind):
        return _values(name, column.dictionary_decode())
    if is_a.is_string(kind) or is_a.is_large_string(kind) or is_a.is_binary(kind) or is_a.is_large_binary(kind):
        return column.fill_null("").to_pylist()
    if is_a.is_struct(kind):
        return TableRows(dict(zip((field.name for field in kind), column.flatten(), strict=True)), len(column))
    if is_a.is_list(kind) or is_a.is_large_list(kind) or is_a.is_fixed_size_list(kind):
        items, ends = _values(name, column.flatten()), np.cumsum(column.value_lengths().fill_null(0).to_numpy())
        return _Lists(items, [0, *ends.tolist()])
    if column.null_count and (is_a.is_integer(kind) or is_a.is_boolean(kind)):
        raise Gap(f"the column {name!r} holds {kind}, and has no value there")
    return (column.cast(pa.float64()) if is_a.is_decimal(kind) else column).to_numpy(zero_copy_only=False)


class _Lists:
    def __init__(self, items: Any, bounds: list[int]) -> None:
        self._items, self._bounds = items, bounds

    def __getitem__(self, index: int) -> Any:
        start, stop = self._bounds[index : index + 2]
        if isinstance(self._items, np.ndarray):
            return self._items[start:stop].copy()
        items = [self._items[own] for own in range(start, stop)]
        if items and isinstance(items[0], dict):
            return elements.map_arrays(lambda *own: elements.to_rows(list(own)), *items)
        return elements.to_rows(items) if items else np.array([], str)
