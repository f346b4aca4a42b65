"""Send a step's sums in buckets while its backward pass goes on.

An *anchor* is the gradient of an activation, at the moment when a product first takes it. There the sums so far leave,
if they fill a bucket. On a CPU the anchor also waits for them, since XLA would put off every weight's gradient to the
end, and keep every layer's activations until then.
"""

import abc
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Custom, sources_of
from instep.engine.kernels import transfers
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.engine.passes.fences import GATHER, after, hold_together, is_fence, run_after
from instep.engine.passes.gathering import Gather
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing

T = TypeVar("T")
PRODUCTS = ("dot_general", "conv_general_dilated", "scan", "scatter-add")
HELD_BYTES = 2**21  # of gradients of activations on a replica, beyond which the sums that need them are computed
# How many buckets a step should have, and the least and the most bytes of one. A shorter message wastes a GPU's link.
_BETWEEN_HOSTS, _ON_ACCELERATORS = (16, 2**15, BUCKET_BYTES), (8, 2**22, 2**25)


def bucket_bytes(mesh: DeviceMesh, bucketing: Bucketing, total: int) -> float:
    """The size at which a bucket leaves, in a step whose sums have `total` bytes."""
    if not bucketing.is_automatic:
        return bucketing.bytes_per_pack or float("inf")
    if mesh.platform == "cpu" and not transfers.has_links(mesh):
        return BUCKET_BYTES // 2  # The same cores compute and exchange, so this saves memory alone.
    count, least, most = _BETWEEN_HOSTS if mesh.platform == "cpu" else _ON_ACCELERATORS
    return min(max(total // count, least * max(mesh.replicas // 32, 1)), most)  # A longer ring has more hops.


def anchors_of(operations: Iterable[Operation], rows: Collection[Slot]) -> dict[Operation, Slot]:
    """The operations that first take one."""
    unused: set[Slot] = set()
    found = {}
    for operation in (own for own in operations if own.is_backward):
        taken = [slot for slot in operation.inputs if slot in unused] if operation.name in PRODUCTS else []
        if taken:
            found[operation] = max(taken, key=lambda slot: slot.nbytes)
        unused.difference_update(taken)
        unused.update(slot for slot in operation.outputs if slot in rows and slot.nbytes)
    return found


class Late:
    """The operations that no work on rows awaits, such as an optimizer's. `is_early` tells that work."""

    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Collection[Slot],
        is_early: Callable[[Operation], bool],
        run: Callable[[Operation], None] = lambda operation: operation.run(),
    ) -> None:
        self.awaited, self._outputs, self._run = sources_of(operations, is_early), set(outputs), run
        late = {op: None for op in operations if not is_early(op) and self.awaited.isdisjoint(op.outputs)}
        self.early, self.operations = [op for op in operations if op not in late], list(late)
        self.missing = {slot for operation in operations for slot in operation.outputs}

    def run_ready(self) -> list[Slot]:
        """Run those whose inputs are there, and return the large ones of the step's outputs that they have made."""
        made, waiting = [], []
        for operation in self.operations:
            if self.missing.isdisjoint(operation.inputs):
                self._run(operation)
                self.missing.difference_update(operation.outputs)
                made += [
                    slot for slot in operation.outputs if slot in self._outputs and slot.nbytes >= BUCKET_BYTES // 64
                ]
            else:
                waiting.append(operation)
        self.operations = waiting
        return made


@dataclass(eq=False)
class Flight:
    """A bucket that has left. `land` fills the slots of its `totals`, from the values that its `tickets` then have."""

    totals: list[Slot]
    tickets: list[Slot]
    land: Callable[[], None] | None = None  # None if it has landed, and the tickets are the totals


class Buckets(abc.ABC, Generic[T]):
    """The sums of one step, while it is lowered. A partitioning mode says what a sum's part `T` is."""

    def __init__(
        self, mesh: DeviceMesh, bucketing: Bucketing, total: int, late: Late, shards: Collection[Slot]
    ) -> None:
        self._size, self._awaited, self._shards = bucket_bytes(mesh, bucketing, total), late.awaited, shards
        self._late = late
        self._bucketing, self._is_ordered = bucketing, mesh.platform == "cpu"
        self._has_links = transfers.serves(mesh)
        self._parts: dict[Slot, T] = {}  # by their totals, those that have not left
        self._flights: list[Flight] = []
        self._landed: list[Slot] = []  # since the last fence
        self._unused: list[Slot] = []  # since the late operations last ran
        self._held = 0  # bytes of the anchors since parts were last computed
        self._anchor: Slot | None = None

    @abc.abstractmethod
    def _compute(self, parts: dict[Slot, T]) -> list[Slot]:
        """Compute those of the parts that are yet to be, and return where they now are."""

    @abc.abstractmethod
    def _send(self, parts: dict[Slot, T]) -> Flight:
        """Start their collectives."""

    def add(self, parts: Iterable[tuple[Slot, T]]) -> None:
        """These are ready to be computed."""
        self._parts.update(parts)

    def note(self, operation: Operation) -> None:
        """It has run, and its sums have been added."""
        self._late.missing.difference_update(slot for slot in operation.outputs if slot not in self._parts)

    def pass_anchor(self, anchor: Slot, own_bytes: int) -> None:
        """`own_bytes` of it are on each replica."""
        before = self._send_if_full()
        if self._is_ordered:
            if self._held >= HELD_BYTES:
                before += self._compute(self._parts)
            self._held = own_bytes + self._held * (self._held < HELD_BYTES)
            hold_together([anchor, *before] if before else [])
            if sum(total.nbytes for total in self._unused) >= BUCKET_BYTES // 2:
                self._unused, self._landed = [], []
                hold_together([anchor, *self._late.run_ready()])  # The updates free the sums.
        self._anchor = anchor

    def pass_fence(self, fence: Operation) -> None:
        """Run it. Sums that left at the gather before wait for this one, by when their weights have been read.

        XLA would otherwise copy each weight, for fear that its update comes first.
        """
        landed, self._landed = self._landed, []
        before = self._send_if_full()
        if self._is_ordered and (before := [*landed * (fence.name == GATHER), *before, *self._compute(self._parts)]):
            run_after(fence, before)
        else:
            fence.run()

    def end_phase(self, is_last: bool) -> None:
        """Fill the totals that the next phase needs, or all. Other parts are computed while those travel."""
        needed = [total for total in self._parts if is_last or total in self._awaited]
        last = self._leave(needed) if needed else []
        if last and self._has_links and self._parts and self._anchor is not None:
            hold_together([*last, self._anchor])
            hold_together([*last, *self._compute(self._parts)])
        due = [own for own in self._flights if is_last or any(total in self._awaited for total in own.totals)]
        hold_together([ticket for flight in due for ticket in flight.tickets] if due[1:] else [])
        for flight in due:
            self._land(flight)
        if is_last:
            self._late.missing.clear()
            self._late.run_ready()

    def _send_if_full(self) -> list[Slot]:
        totals = list(self._parts)
        if sum(total.nbytes for total in totals) < self._size:
            return []
        if not self._bucketing.is_automatic:
            *packs, last = self._bucketing.split([total.nbytes for total in totals])
            totals = totals if sum(totals[n].nbytes for n in last) >= self._size else totals[: sum(map(len, packs))]
        before = self._leave(totals)
        # Sharded state is there to save memory, so few of its buckets are under way at once.
        sharded = [own for own in self._flights if any(total in self._shards for total in own.totals)]
        while sum(total.nbytes for own in sharded[:-1] for total in own.totals) > 2 * BUCKET_BYTES:
            hold_together([*before, *sharded[0].tickets])
            before = before + self._land(sharded.pop(0))
        return before

    def _leave(self, totals: Sequence[Slot]) -> list[Slot]:
        flight = self._send({total: self._parts.pop(total) for total in totals})
        if flight.land is None:
            self._arrive(flight)
        else:
            self._flights.append(flight)
        return list(flight.tickets)

    def _land(self, flight: Flight) -> list[Slot]:
        assert flight.land is not None
        self._flights.remove(flight)
        flight.land()
        self._arrive(flight)
        return flight.totals

    def _arrive(self, flight: Flight) -> None:
        self._landed += flight.totals
        self._unused += flight.totals
        self._late.missing.difference_update(flight.totals)


class Prefetch:
    """Between CPU hosts, start each gather of weights when the one before has ended. A GPU's scheduler does that."""

    def __init__(self, operations: Sequence[Operation], late: Late, rows: Collection[Slot]) -> None:
        gathers = [operation for operation in operations if isinstance(operation, Gather)]
        self._next = {first: second for first, second in itertools.pairwise(gathers) if is_fence(second)}
        self._late, self._rows = late, rows
        self._latest: list[Slot] = []  # the result of a product
        self._started: dict[Operation, tuple[list[Slot], Any]] = {}

    def for_now(self, operation: Operation) -> Operation:
        """The operation, or for a gather that has started, one that takes its results."""
        if operation not in self._started:
            return operation
        (tickets, finish), anchor = self._started.pop(operation), operation.inputs[len(operation.outputs) :]

        def land(*values: Any) -> Any:
            return finish(after(values[len(tickets) :], values[: len(tickets)]))

        return Custom(operation.equation, [*tickets, *(self._latest or anchor)], operation.outputs, GATHER, land)

    def look_ahead(self, operation: Operation) -> None:
        """It has run."""
        made = [slot for slot in operation.outputs if slot in self._rows and slot.nbytes]
        self._latest = made[:1] if made and operation.name in PRODUCTS else self._latest
        following = self._next.get(operation)  # type: ignore[call-overload]
        if following and self._late.missing.isdisjoint(shards := following.inputs[: len(following.outputs)]):
            pending = following.start(*after(operation.outputs[0].value, [shard.value for shard in shards]))
            self._started[following] = slots_of(pending.values), pending.finish
            hold_together([*self._started[following][0], *operation.outputs])


def slots_of(values: Iterable[Any]) -> list[Slot]:
    """New slots that hold these arrays."""
    return [Slot(value.shape, value.dtype, value) for value in values]
