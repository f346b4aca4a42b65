"""Run a step written for one device on many, with its sums over rows packed into few collectives.

XLA can partition such a step by itself, but it spends a collective on each sum: one for each gradient and each metric.
Here each replica takes its part of each sum, and parts that are ready together travel in one buffer. That changes only
the order of the additions, so it holds for any model, loss and optimizer.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

from instep.adapters.jaxprs import Operation, Slot, flatten
from instep.compiler.buffers import sum_in_buffers
from instep.compiler.rows import RowSum, as_row_sum, row_dimension
from instep.replica.options import Packing
from instep.replica.placement import AXIS, Placement

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

_Sums = list[tuple[Slot, RowSum]]


def call_packed(
    function: Callable[..., Any], args: Sequence[Any], has_rows: Sequence[Any], placement: Placement, packing: Packing
) -> Any:
    """Under `jax.jit`, compute `function(*args)`. `has_rows` says, for each array in `args`, whether rows lead it."""
    closed, result_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    inputs = [Slot(leaf.shape, leaf.dtype, leaf) for leaf in jax.tree.leaves(args)]
    rows = {slot: 0 for slot, flag in zip(inputs, jax.tree.leaves(has_rows), strict=True) if flag}
    operations, outputs = flatten(closed, inputs)
    run_packed(operations, outputs, rows, placement, packing)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), [slot.value for slot in outputs])


def run_packed(
    operations: Sequence[Operation],
    outputs: Sequence[Slot],
    rows: dict[Slot, int],
    placement: Placement,
    packing: Packing,
) -> None:
    """Under `jax.jit`, run the operations. `rows` has the dimension that runs over rows, for inputs that have one."""
    for local_work, sums in _phases(operations, outputs, dict(rows)):
        for operation in local_work:
            operation.run()
        if sums:
            _add_up(sums, placement, packing)


def _phases(
    operations: Sequence[Operation], outputs: Sequence[Slot], rows: dict[Slot, int]
) -> list[tuple[list[Operation], _Sums]]:
    """Order the work so that each phase does all it can, and then takes every sum that has become possible."""
    phases: list[tuple[list[Operation], _Sums]] = []
    ready_in: dict[Slot, int] = {}
    last_effect = 0
    uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])
    transposes = {op.inputs[0]: op for op in operations if op.name == "transpose" and uses[op.inputs[0]] == 1}
    for operation in operations:
        if operation.name == "transpose" and operation.outputs[0] in ready_in:
            continue  # It became part of a sum.
        phase = max((ready_in.get(slot, 0) for slot in operation.inputs), default=0)
        if operation.has_effects:
            phase = last_effect = max(phase, last_effect)
        if phase == len(phases):
            phases.append(([], []))
        if row_sum := as_row_sum(operation, rows):
            total = operation.outputs[0]
            if total in transposes and row_sum.base is None:
                # JAX transposes a dense kernel's gradient. Beside its product that is free; after the sum it is a copy.
                row_sum, total = row_sum.then(transposes[total]), transposes[total].outputs[0]
            phases[phase][1].append((total, row_sum))
            ready_in[total] = phase + 1
            continue
        phases[phase][0].append(operation)
        for output in operation.outputs:
            ready_in[output] = phase
            if (dimension := row_dimension(operation, output, rows)) is not None:
                rows[output] = dimension
    return phases


def _add_up(sums: _Sums, placement: Placement, packing: Packing) -> None:
    """Fill the slots of `sums`."""

    def on_replica(blocks: list[list[jax.Array]]) -> list[jax.Array]:
        parts = [row_sum.part(*operands) for (_, row_sum), operands in zip(sums, blocks, strict=True)]
        return sum_in_buffers(parts, placement, packing)

    blocks = [
        [_pad(slot.value, d, placement.replicas) for slot, d in zip(row_sum.operands, row_sum.dimensions, strict=True)]
        for _, row_sum in sums
    ]
    specs = [[PartitionSpec(*[None] * d, AXIS) for d in row_sum.dimensions] for _, row_sum in sums]
    totals = jax.shard_map(
        on_replica, mesh=placement.mesh, in_specs=(specs,), out_specs=PartitionSpec(), check_vma=False
    )(blocks)
    for (slot, row_sum), total in zip(sums, totals, strict=True):
        slot.value = total.astype(slot.dtype) if row_sum.base is None else row_sum.base.value + total.astype(slot.dtype)


def _pad(value: jax.Array, dimension: int, replicas: int) -> jax.Array:
    """Append zeros, which add nothing to a sum, until the replicas divide `dimension`."""
    missing = -value.shape[dimension] % replicas
    if not missing:
        return value
    return jnp.pad(value, [(0, missing if d == dimension else 0) for d in range(value.ndim)])
