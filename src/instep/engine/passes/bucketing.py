"""Run a graph of the global batch on a mesh, with its sums over rows in few collectives.

XLA can partition such a graph by itself, but it spends a collective on each sum: one for each gradient and each metric.
Here each replica takes its part of each sum, and parts that are ready together travel in one bucket along the data
axes. That changes only the order of the additions, so it holds for any model, loss and optimizer.
"""

import collections
import functools
from collections.abc import Sequence

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.blocks import map_blocks
from instep.engine.passes.buffers import BUCKET_BYTES, sum_in_buffers
from instep.engine.passes.fences import is_fence, run_after
from instep.engine.passes.loops import Sums, Work, divide
from instep.engine.passes.partial_sums import with_partial_sums
from instep.engine.passes.scheduling import phases
from instep.engine.passes.shardings import Shardings
from instep.state.options import Bucketing


def totals_in(operations: Sequence[Operation], shardings: Shardings) -> set[Slot]:
    """The values that are sums over the replicas."""
    return {total for operation in operations for total, _ in divide(operation, shardings).sums}


def run_bucketed(
    operations: Sequence[Operation], outputs: Sequence[Slot], shardings: Shardings, bucketing: Bucketing
) -> None:
    """Under `jax.jit`, fill the slots."""
    work = _divide_all(with_partial_sums(operations, outputs, shardings), outputs, shardings)
    for phase in phases(list(work), lambda operation: [total for total, _ in work[operation].sums]):
        sums: Sums = []
        sent: list[Slot] = []
        for operation in phase:
            run, own = work[operation]
            if sums and shardings.mesh.platform == "cpu" and is_fence(operation):
                sums, sent = _fence(operation, sums, sent, shardings, bucketing)
            elif run is not None:
                run()
            sums += own
        if sums:
            _add_up(sums, shardings, bucketing)


def _fence(
    fence: Operation, sums: Sums, sent: list[Slot], shardings: Shardings, bucketing: Bucketing
) -> tuple[Sums, list[Slot]]:
    """Send the sums that leave as shards if they are worth it, and compute the others' parts. Return both.

    Those that were `sent` at the fence before wait for this one, by when their weights have been read for the last
    time. XLA would otherwise copy each weight, for fear that its update comes first.
    """
    leaving = [pair for pair in sums if pair[0] in shardings.shards]
    if sum(total.nbytes for total, _ in leaving) >= BUCKET_BYTES // 2:
        _add_up(leaving, shardings, bucketing)
        sums = [pair for pair in sums if pair[0] not in shardings.shards]
    else:
        leaving = []
    parts = [(total, blocks.in_parts(total, shardings.mesh)) for total, blocks in sums]
    new = [own.operands[0] for (_, own), (_, blocks) in zip(parts, sums, strict=True) if own is not blocks]
    run_after(fence, [*sent, *(total for total, _ in leaving), *new])
    return parts, [total for total, _ in leaving]


def _divide_all(
    operations: Sequence[Operation], outputs: Sequence[Slot], shardings: Shardings
) -> dict[Operation, Work]:
    """JAX transposes a dense kernel's gradient. Beside its product that is free, whereas after the sum it is a copy."""
    work = {operation: divide(operation, shardings) for operation in operations}
    uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])
    transposes = {op.inputs[0]: op for op in operations if op.name == "transpose" and uses[op.inputs[0]] == 1}
    for _, sums in list(work.values()):
        for index, (total, blocks) in enumerate(sums):
            if total in transposes and blocks.base is None:
                sums[index] = transposes[total].outputs[0], blocks.transposed(transposes[total])
                del work[transposes[total]]
    return work


def _add_up(sums: Sums, shardings: Shardings, bucketing: Bucketing) -> None:
    """Where a total is to lie in shards, each replica gets its own alone."""
    mesh, dimensions = shardings.mesh, [shardings.shards.get(total) for total, _ in sums]
    add = functools.partial(sum_in_buffers, mesh=mesh, bucketing=bucketing, dimensions=dimensions)
    specs = [
        mesh.shard_group.spec(dimension, blocks.cut) for dimension, (_, blocks) in zip(dimensions, sums, strict=True)
    ]
    for (slot, blocks), total in zip(sums, map_blocks([blocks for _, blocks in sums], add, mesh, specs), strict=True):
        slot.value = blocks.finish(total, slot)
