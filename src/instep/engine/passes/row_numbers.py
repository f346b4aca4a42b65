"""Recognise `x[arange(len(x)), chosen]` and its gradient, which use each row's number to stay within that row."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing
from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.splits import Split, scattered

import jax
import numpy as np

_DEEPEST = 12  # operations that make the numbers


class OwnRows(NamedTuple):
    """A way to split such a lookup, in which one `column` of the indices must count the block's rows."""

    split: Split
    column: int

    def renumbered(self, values: Sequence[Any]) -> list[Any]:
        """The operands of one block."""
        table, indices, *others = values
        numbers = jax.lax.broadcasted_iota(indices.dtype, indices.shape[:-1], self.split.operands[1] or 0)
        return [table, indices.at[..., self.column].set(numbers), *others]


def own_rows(operation: Operation, makers: Mapping[Slot, Operation]) -> list[OwnRows]:
    """Those of a gather or a scatter. Any other operation has none."""
    is_gather = operation.name == "gather"
    if not (is_gather or operation.name.startswith("scatter")):
        return []
    (table, indices, *_), numbers = operation.inputs, operation.params["dimension_numbers"]
    indexed = numbers.start_index_map if is_gather else numbers.scatter_dims_to_operand_dims
    single = numbers.collapsed_slice_dims if is_gather else numbers.inserted_window_dims
    joiner, found = makers.get(indices), []
    if (
        joiner is None
        or joiner.name != "concatenate"
        or [s.shape[-1] for s in joiner.inputs] != [1] * indices.shape[-1]
    ):
        return []
    for column, (dimension, slot) in enumerate(zip(indexed, joiner.inputs, strict=True)):
        value = _constant(slot, makers, _DEEPEST) if dimension in single else None
        for own, size in enumerate(indices.shape[:-1]):
            if (
                value is not None
                and size == table.shape[dimension]
                and np.all(np.moveaxis(value, own, -1) == np.arange(size))
            ):
                if is_gather:
                    looked_up = [d for d in range(len(operation.outputs[0].shape)) if d not in numbers.offset_dims]
                    found.append(OwnRows(Split((dimension, own), (looked_up[own],)), column))
                else:
                    found.append(OwnRows(Split((dimension, own, scattered(operation)[own]), (dimension,)), column))
    return found


def _constant(slot: Slot, makers: Mapping[Slot, Operation], depth: int) -> np.ndarray | None:
    """The value, if it follows from constants alone."""
    if (maker := makers.get(slot)) is None:
        return None if slot.value is None or jax_tracing.is_traced(slot.value) else slot.value
    values = []
    for source in maker.inputs if depth and not maker.has_effects else [None]:
        if source is None or (value := _constant(source, makers, depth - 1)) is None:
            return None
        values.append(value)
    with jax_tracing.use_trace(jax_tracing.EAGER):
        return np.asarray(maker.apply(*values)[maker.outputs.index(slot)])
