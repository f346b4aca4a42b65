"""The partitioning mode of a step that computes on the global batch."""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Graph, in_place_of, replay
from instep.engine.kernels import collectives
from instep.engine.passes.dimensions import follow_rows
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.sharded_loops import run_sharded
from instep.engine.passes.shardings import Shardings
from instep.engine.replicas.traced import JOIN
from instep.state.mesh import DeviceMesh
from instep.state.replica_group import ReplicaGroup


class GlobalBatch(Partitioner):
    """Rows lead each of `batches`. Without any, and on one device, XLA alone divides the work."""

    def __init__(self, graph: Graph, group: ReplicaGroup | None, batches: Iterable[Slot] = ()) -> None:
        operations = with_joins(graph.operations, group.mesh) if group else graph.operations
        self.graph, self._group = dataclasses.replace(graph, operations=operations), group
        self._rows = follow_rows(operations, batches)

    def is_spread(self, slot: Slot) -> bool:
        return slot in self._rows

    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        group = self._group
        if group is None or (len(group.mesh.devices) == 1 and not group.parallelism.remat) or not self._rows:
            return replay(operations, inputs, outputs, values)
        graph = dataclasses.replace(self.graph, operations=list(operations), outputs=list(outputs))
        shardings = Shardings(group.mesh, self._rows)
        shardings.note_padding(graph)
        shardings.follow_model_axes(graph)
        replay((), inputs, (), values)
        return run_sharded(graph, shardings, group.gradient_bucketing)


def with_joins(operations: Iterable[Operation], mesh: DeviceMesh) -> list[Operation]:
    """With a way to make the global batch from its pieces on this mesh."""
    return [
        in_place_of(op, functools.partial(_join, mesh, op.params["counts"])) if op.name == JOIN else op
        for op in operations
    ]


def _join(mesh: DeviceMesh, counts: Sequence[int], stacked: Any) -> list[Any]:
    return [collectives.join_rows(mesh, stacked, counts)]
