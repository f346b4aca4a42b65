"""One device's kernels and collectives, in order, for one way of treating state. Sizes are left open."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instep.base.adapters.jaxprs import Slot
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.tools.planning import machines
from instep.tools.planning.flow import Flow, size_of
from instep.tools.planning.kernels import Kernel, copied_by, flops_of
from instep.tools.planning.schedule import Buffer, Task, lifetimes, ordered

_TAKES = ("gather", "slice", "dynamic_slice")


class Form(NamedTuple):
    """The settings that change which tasks there are."""

    shard: str
    has_replicas: bool
    has_turns: bool


class Message(NamedTuple):
    """A collective, on whole arrays."""

    kind: str
    arrays: list[Buffer]
    in_turns: bool


class Move(NamedTuple):
    """A read or a write of a whole buffer."""

    buffer: Buffer
    times: int
    in_turns: bool
    is_operand: bool = False  # of a product


class Program:
    """It follows what the engine's passes do to a step."""

    def __init__(
        self, flow: Flow, kernels: Sequence[Kernel], shown: dict[Slot, Slot], form: Form, platform: str
    ) -> None:
        self._flow, self._shown, self._form, self._platform = flow, shown, form, platform
        self._tasks: list[Task] = []
        self._parts: list[tuple[Buffer, Slot]] = []  # a replica's part of each sum that no row waits for
        self.messages: list[Message] = []
        self.moved: list[Move] = []
        self._buffers = {slot: self._buffer(slot, is_state=True) for slot in flow.graph.inputs}
        self._new_state = {shown.get(new, new): old for old, new in flow.graph.changes}
        self._gathered: dict[Slot, Buffer] = {}
        self._anchor: list[Buffer] = []
        self._late_reads: list[tuple[Task, list[Slot]]] = []  # A gather may precede the cast of a weight that it takes.
        self._needs = [self._shards_for(kernel) for kernel in kernels]
        for index, kernel in enumerate(kernels):
            self._add_kernel(index, kernel)
        self._add_sums()
        outputs = [self._buffers[own] for slot in flow.graph.outputs if (own := shown.get(slot, slot)) in self._buffers]
        outputs += self._gather_new_weights()
        self.order = ordered(self._tasks, outputs, platform)
        loop = range(0)
        if form.has_turns:
            self.order, loop = _with_loop(self.order)
        self.spans = lifetimes(self.order, loop)

    def _buffer(self, slot: Slot, is_state: bool = False) -> Buffer:
        flow, shard = self._flow, self._form.shard
        if slot in flow.rows or shard == "none" or size_of(slot) < 2:
            is_shard = False
        elif slot in flow.feeds_rows or (is_state and slot not in flow.blueprint.state):
            is_shard = shard == "parameters" and slot in flow.of_state
        else:
            is_shard = True
        return Buffer(slot, slot.nbytes, slot in flow.rows, is_shard, is_state)

    def _shards_for(self, kernel: Kernel) -> list[Slot]:
        if self._form.shard != "parameters" or not self._flow.has_rows(kernel.root):
            return []
        return [slot for slot in kernel.reads if slot in self._flow.of_state and slot not in self._flow.rows]

    def _add_kernel(self, index: int, kernel: Kernel) -> None:
        flow, root = self._flow, kernel.root
        has_rows = flow.has_rows(root)
        if not self._gathered.keys() >= set(self._needs[index]):
            self._gather(index, kernel)
        wholes = self._gathered if has_rows else {}
        reads = [wholes.get(slot) or self._buffers[slot] for slot in dict.fromkeys(kernel.reads)]
        for slot in copied_by(root) if self._platform == "cpu" else ():
            if (source := self._buffers.get(self._shown.get(slot, slot))) in reads and source is not None:
                reads[reads.index(source)] = copy = self._buffer(slot)
                self._add(Task([source], [copy], has_rows), flow.repeats[root])
        writes = []
        for slot in root.outputs:
            is_total = has_rows and slot not in flow.rows
            self._buffers[slot] = own = self._buffer(slot, slot in self._new_state and not is_total)
            if self._form.shard == "optimizer" and own.is_state and self._new_state[slot] in flow.of_state:
                own.is_state, own.is_shard = False, True
            writes.append(self._part_of(slot) if is_total else own)
        task = Task(reads, writes, has_rows, kernel.is_elementwise, has_rows, root.is_backward and flops_of(root) > 0)
        self._tasks.append(task)
        task.follows = self._rows_among(kernel.follows)
        # A loop makes all its results at once, and holds its inputs until then.
        for loop in dict.fromkeys(flow.loops[slot] for slot in kernel.reads if slot in flow.loops):
            task.follows += self._rows_among(loop.outputs)
        if has_rows and root.outputs[0] in flow.loops:
            task.reads = [*reads, *self._rows_among(flow.loops[root.outputs[0]].inputs)]
        # Of a table or a stack, a kernel reads only what it takes.
        taken = {self._shown.get(op.inputs[0], op.inputs[0]): op for op in kernel.operations if op.name in _TAKES}
        arrays = [self._buffer(taken[own.like].outputs[0]) if own.like in taken else own for own in reads]
        self.moved += [Move(own, flow.repeats[root], has_rows, flops_of(root) > 0) for own in (*arrays, *writes)]

    def _rows_among(self, slots: Sequence[Slot]) -> list[Buffer]:
        stored = (self._buffers.get(self._shown.get(slot, slot)) for slot in slots)
        return [buffer for buffer in stored if buffer is not None and buffer.has_rows]

    def _add(self, task: Task, times: int = 1) -> None:
        self._tasks.append(task)
        self.moved += [Move(buffer, times, task.in_turns) for buffer in (*task.reads, *task.writes)]

    def _part_of(self, total: Slot) -> Buffer:
        """What a kernel writes for a sum over rows. The replicas add up at least float32."""
        form, result = self._form, self._buffers[total]
        if not form.has_replicas and not form.has_turns:
            return result
        result.size = max(result.size, 4 * size_of(total))
        part = Buffer(total, result.size)
        if total not in self._flow.feeds_rows:
            self._parts.append((part, total))
        else:
            self._tasks.append(Task([part], [result], in_turns=True))
            self.messages += [Message(machines.SUM, [part], True)] * form.has_replicas
        return part

    def _gather(self, index: int, kernel: Kernel) -> None:
        """A bucket has what this kernel needs, and what fits of what the next ones do."""
        bucket = dict.fromkeys(self._needs[index])
        size = sum(slot.nbytes for slot in bucket)
        for needed in filter(None, itertools.islice(self._needs, index + 1, None)):
            size += (more := sum(slot.nbytes for slot in needed if slot not in bucket))
            if size > BUCKET_BYTES and more > BUCKET_BYTES // 256:
                break
            bucket.update(dict.fromkeys(needed))
        new = {slot: Buffer(slot, slot.nbytes) for slot in bucket if slot not in self._gathered}
        self._gathered = {slot: own for slot, own in (self._gathered | new).items() if slot in bucket}
        for slots in _packs(list(new)):
            wholes = [new[slot] for slot in slots]
            received = [Buffer(slot, slot.nbytes) for slot in slots[: len(slots) * (len(slots) > 1)]]
            task = Task([], received or wholes, in_turns=True, follows=self._anchor)
            self._tasks.append(task)
            self._late_reads.append((task, slots))
            for packed, whole in zip(received, wholes, strict=False):
                self._tasks.append(Task(received, [whole], in_turns=True))
                self.moved += [Move(packed, 3, True)]
            self.messages.append(Message(machines.GATHER, wholes, True))
        self._anchor = [self._buffers[slot] for slot in kernel.reads if slot in self._flow.rows][:1]

    def _add_sums(self) -> None:
        form = self._form
        scatters_each_turn = form.has_turns and form.shard == "parameters"
        parts = {total: part for part, total in self._parts}
        whole = [total for total in parts if not self._buffers[total].is_shard]
        shards = [total for total in parts if self._buffers[total].is_shard]
        for kind, packs in ((machines.SUM, [whole] * bool(whole)), (machines.SCATTER, list(_packs(shards)))):
            in_turns = scatters_each_turn and kind == machines.SCATTER
            for totals in packs:
                given, results = [parts[total] for total in totals], [self._buffers[total] for total in totals]
                if form.has_turns and not in_turns:
                    given = list(map(self._accumulate, given, [None] * len(given) if form.has_replicas else results))
                if not form.has_replicas:
                    continue
                if len(given) > 1 and kind == machines.SCATTER:
                    self._add(Task(given, given := [Buffer(own.like, own.size) for own in given], in_turns))
                received = [Buffer(own.like, own.size, is_shard=True) for own in results] if in_turns else results
                self._tasks.append(Task(given, received, in_turns))
                self.messages.append(Message(kind, given, in_turns))
                for own, result in zip(received, results, strict=True) if in_turns else ():
                    self._accumulate(own, result)
        for task, slots in self._late_reads:
            task.reads = [self._buffers[slot] for slot in slots]

    def _accumulate(self, part: Buffer, total: Buffer | None) -> Buffer:
        total = total or Buffer(part.like, part.size)
        self._tasks.append(Task([], [zeros := Buffer(total.like, total.size, is_shard=total.is_shard)]))
        total.over = zeros
        self._add(Task([part, zeros], [total], in_turns=True))
        return total

    def _gather_new_weights(self) -> Iterator[Buffer]:
        new = [slot for slot, old in self._new_state.items() if old in self._flow.of_state and slot in self._buffers]
        for slots in _packs(new) if self._form.shard == "optimizer" else ():
            wholes = [Buffer(slot, slot.nbytes, is_state=True) for slot in slots]
            self._tasks.append(Task([self._buffers[slot] for slot in slots], wholes))
            self.messages.append(Message(machines.GATHER, wholes, False))
            self.moved += [Move(whole, 3, False) for whole in wholes if len(wholes) > 1]
            yield from wholes


def _packs(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """A large array travels alone, and the others together."""
    small: list[Slot] = []
    size = 0
    for slot in slots:
        if slot.nbytes >= BUCKET_BYTES // 4:
            yield [slot]
            continue
        small.append(slot)
        if (size := size + slot.nbytes) >= BUCKET_BYTES:
            yield small
            small, size = [], 0
    yield from [small] * bool(small)


def _with_loop(order: Sequence[Task]) -> tuple[list[Task], range]:
    """What the turns need comes before them all, and the rest after."""
    needed: set[Buffer] = set()
    early: set[Task] = set()
    for task in reversed(order):
        if task.in_turns or not needed.isdisjoint(task.writes):
            needed.update(task.reads)
            early.add(task)
    made: set[Buffer] = set()
    before, inside, after = list[Task](), list[Task](), list[Task]()
    for task in order:
        is_inside = task in early and (task.in_turns or not made.isdisjoint(task.reads))
        made.update(task.writes if is_inside else ())
        (inside if is_inside else before if task in early else after).append(task)
    return [*before, *inside, *after], range(len(before), len(before) + len(inside))
