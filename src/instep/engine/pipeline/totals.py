"""On one CPU, add each micro-batch's gradient of a kernel to its total within the product that makes it."""

import collections
import functools
from collections.abc import Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, prune
from instep.engine.graph import Custom
from instep.engine.kernels.products import add_product, is_large


def with_added_products(
    operations: Sequence[Operation], totals: Collection[Slot], outputs: Sequence[Slot]
) -> list[Operation]:
    """That spares writing the product and reading it again."""
    uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])
    makers = {slot: op for op in operations for slot in op.outputs if uses[slot] == 1 and not isinstance(op, Custom)}

    def fused(addition: Operation) -> Operation:
        total, part = addition.inputs
        order = list(range(len(part.shape)))
        while (maker := makers.get(part)) is not None and maker.name in ("transpose", "copy"):
            order = [maker.params["permutation"][d] for d in order] if maker.name == "transpose" else order
            (part,) = maker.inputs
        if (
            maker is None
            or total.shape != addition.inputs[1].shape
            or maker.name != "dot_general"
            or maker.params["precision"] is not None
        ):
            return addition
        numbers, types = maker.params["dimension_numbers"], {own.dtype.name for own in (total, *maker.inputs)}
        if types != {"float32"} or not is_large(maker.inputs[0].shape, maker.inputs[1].shape, numbers):
            return addition
        add = functools.partial(_add, numbers=numbers, order=order)
        return Custom(addition.equation, [total, *maker.inputs], addition.outputs, "add_product", add)

    return prune([fused(op) if op.name == "add" and op.inputs[0] in totals else op for op in operations], outputs)


def _add(*operands: Any, **how: Any) -> list[Any]:
    return [add_product(*operands, **how)]
