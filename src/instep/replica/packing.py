"""Run a step written for one device on many, with its sums over rows packed into few collectives.

XLA can partition such a step by itself, but it spends a collective on each sum: one for each gradient and each metric.
Here each replica takes its part of each sum, and parts that are ready together travel in one buffer. That changes only
the order of the additions, so it holds for any model, loss and optimizer.
"""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.adapters.jaxprs import Operation, Slot, flatten
from instep.replica.options import Packing
from instep.replica.placement import AXIS, Placement
from instep.replica.rows import RowSum, as_row_sum, row_dimension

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
    for local_work, sums in _phases(operations, outputs, rows):
        for operation in local_work:
            operation.run()
        for pack in _packs(sums, packing):
            _add_up(pack, placement)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), [slot.value for slot in outputs])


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


def _packs(sums: _Sums, packing: Packing) -> list[_Sums]:
    by_type = collections.defaultdict(list)
    for entry in sums:
        by_type[_travels_as(entry[0].dtype)].append(entry)
    return [
        [entries[index] for index in group]
        for dtype, entries in by_type.items()
        for group in packing.split([math.prod(slot.shape) * dtype.itemsize for slot, _ in entries])
    ]


def _travels_as(dtype: Any) -> Any:
    return jnp.promote_types(dtype, "float32") if jnp.issubdtype(dtype, jnp.floating) else dtype


def _add_up(pack: _Sums, placement: Placement) -> None:
    """Fill the slots of `pack` through one all-reduce."""

    def on_replica(blocks: list[list[jax.Array]]) -> jax.Array:
        parts = [row_sum.part(*operands) for (_, row_sum), operands in zip(pack, blocks, strict=True)]
        return placement.all_sum(placement.join([part.ravel().astype(_travels_as(part.dtype)) for part in parts]))

    blocks = [
        [_pad(slot.value, d, placement.replicas) for slot, d in zip(row_sum.operands, row_sum.dimensions, strict=True)]
        for _, row_sum in pack
    ]
    specs = [[PartitionSpec(*[None] * d, AXIS) for d in row_sum.dimensions] for _, row_sum in pack]
    totals = jax.shard_map(
        on_replica, mesh=placement.mesh, in_specs=(specs,), out_specs=PartitionSpec(), check_vma=False
    )(blocks)
    start = 0
    for slot, row_sum in pack:
        stop = start + math.prod(slot.shape)
        total = jax.lax.slice(totals, (start,), (stop,)).reshape(slot.shape).astype(slot.dtype)
        slot.value = total if row_sum.base is None else row_sum.base.value + total
        start = stop


def _pad(value: jax.Array, dimension: int, replicas: int) -> jax.Array:
    """Append zeros, which add nothing to a sum, until the replicas divide `dimension`."""
    missing = -value.shape[dimension] % replicas
    if not missing:
        return value
    return jnp.pad(value, [(0, missing if d == dimension else 0) for d in range(value.ndim)])
