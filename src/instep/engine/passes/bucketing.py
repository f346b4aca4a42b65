"""Run a step written for one device on many, with its sums over rows packed into few collectives.

XLA can partition such a step by itself, but it spends a collective on each sum: one for each gradient and each metric.
Here each replica takes its part of each sum, and parts that are ready together travel in one buffer. That changes only
the order of the additions, so it holds for any model, loss and optimizer.
"""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, flatten
from instep.engine.kernels.rewriting import with_kernels
from instep.engine.kernels.statistics import cheaper_statistics
from instep.engine.passes.buffers import sum_in_buffers
from instep.engine.passes.gathers import GATHER, Dimensions, Sharder
from instep.engine.passes.loops import Sums, Work, divide
from instep.engine.passes.rows import map_blocks
from instep.state.mesh import DeviceMesh, spec_for
from instep.state.options import Bucketing

import jax


def call_packed(
    function: Callable[..., Any],
    args: Sequence[Any],
    has_rows: Sequence[Any],
    dimensions: Sequence[int | None],
    mesh: DeviceMesh,
    bucketing: Bucketing,
) -> Any:
    """Under `jax.jit`, compute `function(state, data) -> (results, state)`.

    `has_rows` says, for each array in `args`, whether rows lead it. `dimensions` has, for each array of the state, the
    dimension along which it is sharded.
    """
    with cheaper_statistics(1 if mesh.is_automatic else mesh.replicas):
        closed, result_shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    inputs = [Slot(leaf.shape, leaf.dtype, leaf) for leaf in jax.tree.leaves(args)]
    rows = {slot: 0 for slot, flag in zip(inputs, jax.tree.leaves(has_rows), strict=True) if flag}
    operations, outputs = flatten(with_kernels(closed), inputs)
    sharded = {slot: d for slot, d in zip(inputs, dimensions, strict=False) if d is not None}
    whole = {i for i, d in enumerate(dimensions, len(outputs) - len(dimensions)) if d is None}
    values = run_packed(operations, outputs, rows, mesh, bucketing, sharded, whole)
    return jax.tree.unflatten(jax.tree.structure(result_shapes), values)


def run_packed(
    operations: Sequence[Operation],
    outputs: Sequence[Slot],
    rows: dict[Slot, int],
    mesh: DeviceMesh,
    bucketing: Bucketing,
    sharded: Dimensions,
    whole: Collection[int],
) -> list[Any]:
    """Under `jax.jit`, run the operations and return the outputs.

    `rows` has the dimension that runs over rows, for inputs that have one, and `sharded` that of each sharded input.
    `whole` has the positions of the outputs that are replicated state.
    """
    if mesh.is_automatic or mesh.replicas == 1:
        for operation in operations:
            operation.run()
        return [slot.value for slot in outputs]
    if sharded:
        spread = dict(rows)
        totals = {total for _, sums in _phases(operations, outputs, spread, mesh) for total, _ in sums}

        def needs_replicas(operation: Operation) -> bool:
            return any(slot in spread for slot in (*operation.inputs, *operation.outputs))

        sharder = Sharder(mesh, bucketing, needs_replicas, spread, totals)
        step = sharder.rewrite(operations, outputs, sharded, whole)
        operations, outputs, sharded = step.operations, step.outputs, step.dimensions
    for local_work, sums in _phases(operations, outputs, dict(rows), mesh):
        for run in local_work:
            run()
        if sums:
            _add_up(sums, mesh, bucketing, [sharded.get(total) for total, _ in sums])
    return [slot.value for slot in outputs]


def _phases(
    operations: Sequence[Operation], outputs: Sequence[Slot], rows: dict[Slot, int], mesh: DeviceMesh
) -> list[tuple[list[Callable[[], None]], Sums]]:
    """Order the work so that each phase does all it can, and then takes every sum that has become possible."""
    phases: list[tuple[list[Callable[[], None]], Sums]] = []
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
        work = Work(operation.run, []) if operation.name == GATHER else divide(operation, rows, mesh)
        if work.run is not None:
            phases[phase][0].append(work.run)
        ready_in.update(dict.fromkeys(operation.outputs, phase))
        for total, row_sum in work.sums:
            if total in transposes and row_sum.base is None:
                # JAX transposes a dense kernel's gradient. Beside its product that is free; after the sum it is a copy.
                row_sum, total = row_sum.then(transposes[total]), transposes[total].outputs[0]
            phases[phase][1].append((total, row_sum))
            ready_in[total] = phase + 1
    return phases


def _add_up(sums: Sums, mesh: DeviceMesh, bucketing: Bucketing, dimensions: Sequence[int | None]) -> None:
    """Fill the slots of `sums`, with a shard where there is a dimension."""
    add = functools.partial(sum_in_buffers, mesh=mesh, bucketing=bucketing, dimensions=dimensions)
    totals = map_blocks([row_sum for _, row_sum in sums], add, mesh, list(map(spec_for, dimensions)))
    for (slot, row_sum), total in zip(sums, totals, strict=True):
        slot.value = row_sum.finish(total, slot.dtype)
