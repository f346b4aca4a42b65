"""The buckets of a step that calls `strategy.run`, whose trace has a marker for each sum."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import accumulator
from instep.engine.kernels import transfers
from instep.engine.passes.buffers import start_sums
from instep.engine.passes.overlap import Buckets, Flight, Late, slots_of
from instep.engine.replicas.traced import AGREE
from instep.state.mesh import AXIS
from instep.state.replica_group import ReplicaGroup

import jax

GRADIENTS = "instep_gradients"  # the scope of their sums, on a mesh with model axes


class MarkedSums(Buckets[Operation]):
    """The parts are the markers. `own(marker, others_give_zero)` is this replica's input of one."""

    def __init__(
        self,
        group: ReplicaGroup,
        markers: Sequence[Operation],
        late: Late,
        shards: Mapping[Slot, int],
        own: Callable[[Operation, bool], jax.Array],
    ) -> None:
        super().__init__(group.mesh, group.bucketing, sum(op.outputs[0].nbytes for op in markers), late, shards)
        self._group, self._dimensions, self._own = group, shards, own
        self._added: set[Operation] = set()
        self._computed: list[Slot] = []  # sums over a replica's rows, for which no anchor has waited yet

    def note_parts(self, operation: Operation, rows: Collection[Slot], markers: Sequence[Operation]) -> None:
        """It has run, and has made the parts of these."""
        if operation.is_backward and any(slot in rows for slot in operation.inputs):
            self._computed += [slot for slot in operation.outputs if slot not in rows]
        self.note(operation)
        self.add_rest(markers if not self._group.mesh.model_axes else ())

    def add_rest(self, markers: Sequence[Operation]) -> None:
        """Those that have not been added."""
        self.add((marker.outputs[0], marker) for marker in markers if marker not in self._added)
        self._added.update(markers)

    def _compute(self, parts: dict[Slot, Operation]) -> list[Slot]:
        computed, self._computed = self._computed, []
        return computed

    def _send(self, parts: dict[Slot, Operation]) -> Flight:
        mesh, markers = self._group.mesh, list(parts.values())
        wide = [(own := self._own(marker, True)).astype(accumulator(own.dtype)) for marker in markers]
        bucketings = [marker.params.get("bucketing") or self._group.bucketing for marker in markers]
        self._computed = [slot for slot in self._computed if all(slot not in marker.inputs for marker in markers)]

        def fill(totals: Sequence[jax.Array]) -> None:
            for (slot, marker), total in zip(parts.items(), totals, strict=True):
                count = sum(map(len, marker.params["groups"])) if marker.name == AGREE else 1
                slot.value = (total / count if count > 1 else total).astype(slot.dtype)

        if mesh.model_axes:
            fill([_as_plain_sum(part, bool(own.dtype)) for part, own in zip(wide, bucketings, strict=True)])
            return Flight(list(parts), list(parts))
        pending = start_sums(wide, mesh, bucketings, list(map(self._dimensions.get, parts)))
        if not transfers.serves(mesh):
            fill(pending.wait())
            return Flight(list(parts), list(parts))
        tickets = slots_of(pending.values)
        return Flight(list(parts), tickets, lambda: fill(pending.finish([ticket.value for ticket in tickets])))


def _as_plain_sum(part: jax.Array, is_gradient: bool) -> jax.Array:
    """One over a dimension, which the later passes put in a bucket."""
    with jax.named_scope(GRADIENTS) if is_gradient else contextlib.nullcontext():
        return jax.lax.all_gather(part, AXIS).sum(0, dtype=part.dtype)  # type: ignore[no-any-return]
