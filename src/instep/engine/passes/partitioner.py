"""What the executor asks of a partitioning mode."""

import abc
from collections.abc import Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Graph


class Partitioner(abc.ABC):
    """A graph, and the passes that spread it over a mesh."""

    graph: Graph
    results_are_stacked = False  # whether a spread result stays spread, as blocks

    @abc.abstractmethod
    def is_spread(self, slot: Slot) -> bool:
        """Whether the replicas hold different parts of this value."""

    def needs_replicas(self, operation: Operation) -> bool:
        """Whether the operation cannot run on one device by itself."""
        return any(map(self.is_spread, (*operation.inputs, *operation.outputs)))

    @abc.abstractmethod
    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        """Under `jax.jit`, run the graph's operations on the mesh. Central storage asks for some at a time."""
