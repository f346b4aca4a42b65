"""Add up the devices' parts of several products first, and then send one sum along the model axes.

The input of attention's queries, keys and values gets a gradient from each of the three. Each is a sum over the heads,
which would cost three collectives. With this a transformer block needs two forward and two backward.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, prune
from instep.engine.graph import Custom
from instep.engine.passes.blocks import Blocks, as_product, map_blocks
from instep.engine.passes.shardings import Shardings
from instep.state.sharding.padding import cropped

import jax

LABEL = "instep_partial_sums"


def with_partial_sums(
    operations: Sequence[Operation], outputs: Sequence[Slot], shardings: Shardings
) -> list[Operation]:
    """Each product that sums along a model axis, or each sum of such products, becomes one operation."""
    if not shardings.mesh.model_axes:
        return list(operations)
    uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])
    terms: dict[Slot, tuple[list[Blocks], list[Slot]]] = {}  # of a value: its products, and its other terms
    found: list[Operation] = []
    for operation in operations:
        own = [slot for slot in operation.inputs if slot in terms and uses[slot] == 1]
        output = next(iter(operation.outputs), None)
        if (blocks := as_product(operation, shardings)) is not None and blocks.summed and output:
            terms[output] = [blocks], []
        elif own and output and operation.name in ("add", "add_any") and _is_plain_sum(operation, shardings):
            products = [blocks for slot in own for blocks in terms[slot][0]]
            if len({(blocks.summed, *blocks.cut.items()) for blocks in products}) == 1:
                others = [term for slot in operation.inputs for term in (terms[slot][1] if slot in own else [slot])]
                terms[output] = products, others
        found.append(_summing(output, *terms[output], shardings) if output in terms else operation)
    return prune(found, outputs)


def _is_plain_sum(operation: Operation, shardings: Shardings) -> bool:
    return len({(slot.shape, shardings.rows.get(slot)) for slot in (*operation.inputs, *operation.outputs)}) == 1


def _summing(output: Slot, products: list[Blocks], others: list[Slot], shardings: Shardings) -> Custom:
    mesh, operands = shardings.mesh, [slot for blocks in products for slot in blocks.operands]

    def add_up(parts: list[Any]) -> list[Any]:
        total = functools.reduce(jax.lax.add, parts)
        # Between accelerators the sum travels in the type of the computation. A CPU would widen it again.
        total = total if mesh.platform == "cpu" else total.astype(output.dtype)
        return [jax.lax.psum(total, products[0].summed).astype(output.dtype)]

    def run(*values: Any) -> list[Any]:
        given = (Slot(slot.shape, slot.dtype, value) for slot, value in zip(operands, values, strict=False))
        work = [dataclasses.replace(own, operands=[next(given) for _ in own.operands], summed=()) for own in products]
        (total,) = map_blocks(work, add_up, mesh, [mesh.spec(shardings.rows[output], products[0].cut)])
        return [sum(values[len(operands) :], cropped(total, output.shape))]

    return Custom(None, [*operands, *others], [output], LABEL, run)  # type: ignore[arg-type]
