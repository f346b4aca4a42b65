"""Carry the shardings of a graph's inputs and outputs to every value between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Graph
from instep.engine.passes.dimensions import Dimensions, carry_back, touches
from instep.engine.passes.resharding import RESHARD, carry_axis
from instep.state.mesh import CONTEXT_AXIS, TOKEN_AXES, Cut, DeviceMesh, axes_of, dimension_of

from jax.sharding import NamedSharding


@dataclass
class Shardings:
    """How the values lie. The data axes cut either a value's rows or, as state, its shards."""

    mesh: DeviceMesh
    rows: Dimensions
    shards: Dimensions = field(default_factory=dict)
    model: dict[str, Dimensions] = field(default_factory=dict)  # for each model axis
    uneven: set[tuple[int, int]] = field(default_factory=set)  # the pieces and the size of each cut that is padded

    def has_rows(self, operation: Operation) -> bool:
        """Whether it reads or makes any."""
        return touches(operation, self.rows)

    def cut(self, slot: Slot) -> Cut:
        """The model axes that cut the value, as far as they divide it together."""
        found: dict[str, int] = {}
        for axis, dimensions in self.model.items():
            is_on_rows = (dimension := dimensions.get(slot)) == self.rows.get(slot)
            if dimension is not None and (axis in TOKEN_AXES or not is_on_rows):
                axes = [axis, *(other for other, d in found.items() if d == dimension)]
                if is_on_rows:
                    fits = not slot.shape[dimension] % (self.mesh.size_of(axes) * self.mesh.replicas)
                elif self.shards.get(slot) == dimension:  # Padding within each block would not be at the end.
                    fits = not slot.shape[dimension] % (self.mesh.size_of(axes) * self.mesh.shard_group.replicas)
                    fits &= axis not in TOKEN_AXES
                else:
                    fits = self.divides(axes)(slot, dimension)
                found.update({axis: dimension} if fits else {})
        return dict(sorted(found.items(), key=lambda own: own[0] in TOKEN_AXES))

    def of(self, slot: Slot) -> NamedSharding:
        """The value's sharding."""
        mesh, dimensions = (self.mesh, self.rows) if slot in self.rows else (self.mesh.shard_group, self.shards)
        return NamedSharding(mesh.jax_mesh, mesh.spec(dimensions.get(slot), self.cut(slot)))

    def copy(self, source: Slot, target: Slot, shift: int = 0) -> None:
        """Have `target` lie as `source` does. It has `shift` more dimensions in front."""
        for known in (self.rows, self.shards, *self.model.values()):
            known.update({target: known[source] + shift} if source in known else {})

    def note_padding(self, graph: Graph) -> None:
        """Allow those uneven cuts that the graph's state has."""
        outputs = [(graph.outputs[position], own) for position, own in graph.targets.items()]
        for slot, sharding in (*graph.shardings.items(), *outputs):
            counts = zip(map(self.mesh.size_of, axes_of(sharding)), slot.shape, strict=False)
            self.uneven.update((pieces, size) for pieces, size in counts if size % pieces)

    def note_sequences(self, operations: Sequence[Operation]) -> None:
        """Allow the context axis to cut sequences of any length."""
        for operation in operations:
            if operation.name == RESHARD and operation.params["axis"] == CONTEXT_AXIS:
                sizes = [n for d, n in enumerate(operation.outputs[0].shape) if d == operation.params["dimension"]]
                self.uneven.update((self.mesh.size_of([CONTEXT_AXIS]), size) for size in sizes)

    def follow_model_axes(self, graph: Graph) -> None:
        """A sum over rows lies as the state that it updates, and anything else as its inputs do."""
        sums = [slot for op in graph.operations if self.has_rows(op) for slot in op.outputs if slot not in self.rows]
        for axis in self.mesh.model_axes:
            wanted = self.wanted(graph, [axis], self.has_rows)
            self.model[axis] = given(graph, [axis]) | {slot: wanted[slot] for slot in sums if slot in wanted}
        self.carry_model_axes(graph.operations)

    def carry_model_axes(self, operations: Sequence[Operation]) -> None:
        """Extend `model` over these operations. The user's own constraints outrank the inputs."""
        self.note_sequences(operations)
        constraints = {op.outputs[0]: op.params["sharding"] for op in operations if op.name == "sharding_constraint"}
        for axis, known in self.model.items():
            known.update({s: d for s, own in constraints.items() if (d := dimension_of(own, [axis])) is not None})
            carry_axis((op for op in operations if op.name != "sharding_constraint"), known, axis, self.divides([axis]))

    def wanted(self, graph: Graph, axes: Sequence[str], stops_at: Callable[[Operation], bool]) -> Dimensions:
        """How `axes` would have to cut each value for the outputs to lie as they must, with nothing moved."""
        targets = {graph.outputs[position]: dimension_of(own, axes) for position, own in graph.targets.items()}
        known = {slot: dimension for slot, dimension in targets.items() if dimension is not None}
        return carry_back([op for op in graph.operations if not stops_at(op)], known, self.divides(axes))

    def divides(self, axes: Sequence[str]) -> Callable[[Slot, int], bool]:
        """A test of whether `axes` can cut a value along a dimension."""
        pieces = self.mesh.size_of(axes)
        return lambda slot, dimension: self.can_cut(pieces, slot.shape[dimension])

    def can_cut(self, pieces: int, size: int) -> bool:
        """Whether a dimension of this size may lie in so many pieces."""
        return bool(size) and (not size % pieces or (pieces, size) in self.uneven)


def given(graph: Graph, axes: Sequence[str]) -> Dimensions:
    """The inputs that `axes` cut."""
    found = {slot: dimension_of(sharding, axes) for slot, sharding in graph.shardings.items()}
    return {slot: dimension for slot, dimension in found.items() if dimension is not None}
