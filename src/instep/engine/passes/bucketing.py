"""Run a graph of the global batch on a mesh, with its sums over rows in few collectives.

XLA can partition such a graph by itself, but it spends a collective on each sum: one for each gradient and each metric.
Here each replica takes its part of each sum, and parts that are ready together travel in one bucket along the data
axes. That changes only the order of the additions, so it holds for any model, loss and optimizer.
"""

import collections
import dataclasses
import functools
from collections.abc import Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Graph
from instep.engine.kernels import transfers
from instep.engine.passes.blocks import Blocks, in_parts, map_blocks
from instep.engine.passes.buffers import start_sums
from instep.engine.passes.fences import is_fence
from instep.engine.passes.loops import IN_PARTS, Work, as_parts, divide
from instep.engine.passes.overlap import Buckets, Flight, Late, Prefetch, anchors_of, slots_of
from instep.engine.passes.partial_sums import with_partial_sums
from instep.engine.passes.scheduling import phases
from instep.engine.passes.shardings import Shardings
from instep.state.options import Bucketing

from jax.sharding import PartitionSpec


def totals_in(operations: Sequence[Operation], shardings: Shardings) -> set[Slot]:
    """The values that are sums over the replicas."""
    return {total for operation in operations for total, _ in divide(operation, shardings).sums}


def run_bucketed(graph: Graph, shardings: Shardings, bucketing: Bucketing) -> None:
    """Under `jax.jit`, fill the slots. The `bucketing`'s type is that of the gradients alone."""
    operations = with_partial_sums(graph.operations, graph.outputs, shardings)
    work, anchors = _divide_all(operations, graph.outputs, shardings), anchors_of(operations, shardings.rows)

    def totals(operation: Operation) -> list[Slot]:
        return [total for total, _ in work[operation].sums]

    late = Late(list(work), graph.outputs, lambda operation: shardings.has_rows(operation) or operation.has_effects)
    sums, awaited = [total for operation in late.early for total in totals(operation)], late.awaited
    late.missing.update(sums)
    # A vector that the rows wait for is a batch statistic's.
    gradients = {total for total in sums if total in graph.gradients and (total not in awaited or total.shape[1:])}
    buckets = _Buckets(shardings, bucketing, sums, late, gradients)
    found = phases(late.early, totals) or [[]]
    in_order = [operation for phase in found for operation in phase]
    prefetch = Prefetch(in_order if transfers.serves(shardings.mesh.shard_group) else (), late, shardings.rows)
    for phase in found:
        for operation in phase:
            if operation in anchors:
                buckets.pass_anchor(anchors[operation], anchors[operation].nbytes // shardings.mesh.replicas)
            run, own = work[operation]
            if is_fence(operation):
                buckets.pass_fence(prefetch.for_now(operation))
            elif run is not None:
                run()
            buckets.add(own)
            buckets.note(operation)
            prefetch.look_ahead(operation)
        buckets.end_phase(phase is found[-1])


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
    kept = {op.inputs[0]: op for op in operations if op.name == IN_PARTS}
    work.update((op, Work(functools.partial(_keep_parts, op, None, shardings), [])) for op in kept.values())
    for _, sums in list(work.values()) if kept else ():
        for total, blocks in [own for own in sums if own[0] in kept and uses[own[0]] == 1]:
            sums.remove((total, blocks))
            work[kept[total]] = Work(functools.partial(_keep_parts, kept[total], blocks, shardings), [])
    return work


def _keep_parts(operation: Operation, blocks: Blocks | None, shardings: Shardings) -> None:
    """Where the operand is these `blocks` of a sum over rows, nothing need travel."""
    (total,), (result,), mesh = operation.inputs, operation.outputs, shardings.mesh
    if blocks is None:
        result.value = as_parts(total.value, mesh)
        return
    parts = in_parts({total: blocks}, mesh)[total].operands[0].value.astype(result.dtype)
    result.value = parts if blocks.base is None else parts + as_parts(blocks.base.value, mesh)


class _Buckets(Buckets[Blocks]):
    def __init__(
        self,
        shardings: Shardings,
        bucketing: Bucketing,
        sums: Sequence[Slot],
        late: Late,
        gradients: Collection[Slot],
    ) -> None:
        super().__init__(shardings.mesh, bucketing, sum(total.nbytes for total in sums), late, shardings.shards)
        self._shardings, exact = shardings, dataclasses.replace(bucketing, dtype=None)
        self._bucketings = {total: bucketing if total in gradients else exact for total in sums}

    def _compute(self, parts: dict[Slot, Blocks]) -> list[Slot]:
        new = in_parts({total: own for total, own in parts.items() if not own.is_in_parts}, self._shardings.mesh)
        parts.update(new)
        return [own.operands[0] for own in new.values()]

    def _send(self, parts: dict[Slot, Blocks]) -> Flight:
        """Where a total is to lie in shards, each replica gets its own alone."""
        mesh, dimensions = self._shardings.mesh, list(map(self._shardings.shards.get, parts))
        specs = [mesh.shard_group.spec(d, own.cut) for d, own in zip(dimensions, parts.values(), strict=True)]
        bucketings, is_split, ends = [self._bucketings[total] for total in parts], transfers.serves(mesh), []

        def start(blocks: list[Any]) -> Any:
            pending = start_sums(blocks, mesh, bucketings, dimensions)
            ends.append(pending.finish)
            return [pending.values] if is_split else pending.wait()

        def fill(values: Sequence[Any]) -> None:
            for (total, own), value in zip(parts.items(), values, strict=True):
                total.value = own.finish(value, total)

        found = map_blocks(list(parts.values()), start, mesh, [PartitionSpec()] if is_split else specs)
        if not is_split:
            fill(found)
            return Flight(list(parts), list(parts))
        tickets, finish = slots_of(found[0]), mesh.map_devices(ends[-1], [PartitionSpec()], specs)
        return Flight(list(parts), tickets, lambda: fill(finish([ticket.value for ticket in tickets])))
