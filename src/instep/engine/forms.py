"""The two ways in which a traced function is spread over devices."""

import abc
import itertools
from collections.abc import Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.bucketing import run_packed
from instep.engine.passes.rows import follow_rows
from instep.engine.site import Site
from instep.engine.tracing import Graph


class Form(abc.ABC):
    """A graph, with the knowledge of which of its values are spread over the devices."""

    graph: Graph
    results_are_stacked = False  # whether a spread result stays spread, as blocks

    @abc.abstractmethod
    def is_spread(self, slot: Slot) -> bool:
        """Whether the devices hold different parts of this value."""

    def needs_replicas(self, operation: Operation) -> bool:
        """Whether the operation cannot run on one device by itself."""
        return any(map(self.is_spread, (*operation.inputs, *operation.outputs)))

    @abc.abstractmethod
    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        """Under `jax.jit`, run some of the graph's operations on the replicas."""


class WholeBatch(Form):
    """The trace computes on the global batch, and XLA divides the work by rows. Without a site, one device does it."""

    def __init__(self, graph: Graph, site: Site | None, has_rows: Sequence[bool] = ()) -> None:
        self.graph, self._site = graph, site
        self._rows = follow_rows(graph.operations, itertools.compress(graph.arguments, has_rows))

    def is_spread(self, slot: Slot) -> bool:
        return slot in self._rows

    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        if self._site is None or self._site.mesh.replicas == 1:
            return replay(operations, inputs, outputs, values)
        for slot, value in zip(inputs, values, strict=True):
            slot.value = value
        rows = {slot: self._rows[slot] for slot in inputs if slot in self._rows}
        site, graph = self._site, self.graph
        return run_packed(operations, outputs, rows, site.mesh, site.bucketing, graph.sharded, graph.whole)


def replay(
    operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
) -> list[Any]:
    """Run the operations in order, on one device."""
    for slot, value in zip(inputs, values, strict=True):
        slot.value = value
    for operation in operations:
        operation.run()
    return [slot.value for slot in outputs]
