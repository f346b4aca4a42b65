"""One device's kernels and collectives, in order, for one way of treating state. Sizes are left open."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.engine.passes.overlap import anchors_of
from instep.tools.planning import machines
from instep.tools.planning.flow import Flow, size_of
from instep.tools.planning.kernels import Kernel, copied_by, flops_of
from instep.tools.planning.schedule import Buffer, Task, lifetimes, ordered, with_loop

_TAKES = ("gather", "slice", "dynamic_slice")


class Form(NamedTuple):
    """The settings that change which tasks there are."""

    shard: str
    has_replicas: bool
    has_turns: bool
    has_anchors: bool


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
    """It follows what the engine's passes do to a step: its gathers, its sums and the fences between them."""

    def __init__(
        self, flow: Flow, kernels: Sequence[Kernel], shown: dict[Slot, Slot], form: Form, platform: str
    ) -> None:
        self._flow, self._kernels, self._shown, self._form, self._platform = flow, kernels, shown, form, platform
        self._tasks: list[Task] = []
        self.messages: list[Message] = []
        self.moved: list[Move] = []
        self._buffers = {slot: self._buffer(slot, is_state=True) for slot in flow.graph.inputs}
        self._new_state = {shown.get(new, new): old for old, new in flow.graph.changes}
        self._parts: dict[Slot, Buffer] = {}  # a replica's part of each sum that has yet to be sent
        self._awaited: list[Buffer] = []  # and of each that rows wait for
        self._phases: set[int] = set()  # that have begun
        self._unfenced: list[Buffer] = []
        self._fences: dict[Operation, Buffer] = {}
        self._needs = list(map(self._shards_for, kernels))
        self._gathered: dict[Slot, Buffer] = {}
        self._kept: set[Slot] = set()  # gathered for the whole of a block that is computed again
        self._anchor: list[Buffer] = []
        self._gathers: list[tuple[Task, list[Slot]]] = []  # One may precede the cast of a weight that it takes.
        shards = set(itertools.chain(*self._needs))
        self._largest = max([BUCKET_BYTES, *(slot.nbytes for slot in shards)])
        self._shards_each_turn = form.has_turns and sum(slot.nbytes for slot in shards) > BUCKET_BYTES
        has_anchors = form.has_anchors and platform == "cpu" and (self._shards_each_turn or not form.has_turns)
        once = (operation for operation in flow.operations if flow.repeats[operation] == 1)
        self._anchors = anchors_of(once, flow.rows) if has_anchors else {}
        self._passed: list[Task] = []  # the anchors so far
        self._ready_at: dict[Buffer, float] = {}  # for a sum and what follows from it, the number of an anchor
        for index in range(len(kernels)):
            self._add_kernel(index)
        self._send(list(self._parts))
        for task, slots in self._gathers:
            task.reads = self._stored(slots)
        self.order = ordered(self._tasks, [*self._stored(flow.graph.outputs), *self._gather_new_weights()], platform)
        self.order, loop = with_loop(self.order) if form.has_turns else (self.order, range(0))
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

    def _stored(self, slots: Iterable[Slot], only_rows: bool = False) -> list[Buffer]:
        found = (self._buffers.get(self._shown.get(slot, slot)) for slot in slots)
        return [buffer for buffer in found if buffer is not None and (buffer.has_rows or not only_rows)]

    def _add(self, task: Task, times: int = 1) -> None:
        self._tasks.append(task)
        self.moved += [Move(buffer, times, task.in_turns) for buffer in (*task.reads, *task.writes)]

    def _add_kernel(self, index: int) -> None:
        flow, kernel = self._flow, self._kernels[index]
        root, has_rows = kernel.root, flow.has_rows(kernel.root)
        if self._awaited and flow.phase[root] not in self._phases:
            self._end_phase()
        self._phases.add(flow.phase[root])
        for barrier in kernel.barriers:
            self._pass(barrier, index)
        if root in self._anchors:
            self._pass_anchor(self._anchors[root])
        if not self._gathered.keys() >= set(self._needs[index]):
            self._gather(index)
        wholes = self._gathered if has_rows else {}
        reads = [wholes.get(slot) or self._buffers[slot] for slot in dict.fromkeys(kernel.reads)]
        for slot in copied_by(root) if self._platform == "cpu" else ():
            for source in (own for own in self._stored([slot]) if own in reads):
                reads[reads.index(source)] = copy = self._buffer(slot)
                self._add(Task([source], [copy], has_rows), flow.repeats[root])
        writes = [self._result(slot, has_rows) for slot in root.outputs]
        is_product = flops_of(root) > 0
        task = Task(list(reads), writes, has_rows, kernel.is_elementwise, has_rows, root.is_backward and is_product)
        task.follows = [self._fences[barrier] for barrier in kernel.barriers]
        if has_rows:
            task.follows += [buffer for anchor in self._passed[-1:] for buffer in anchor.writes]
        elif (ready := max((self._ready_at.get(own, -1) for own in reads), default=-1)) >= 0:
            self._ready_at.update(dict.fromkeys(writes, ready))
            if ready < math.inf and root.outputs[0] in self._new_state and root.outputs[0] not in flow.feeds_rows:
                self._passed[int(ready)].follows += writes
        # A loop makes all its results at once, and holds its inputs until then.
        for loop in dict.fromkeys(flow.loops[slot] for slot in kernel.reads if slot in flow.loops):
            task.follows += self._stored(loop.outputs, only_rows=True)
        if has_rows and root.outputs[0] in flow.loops:
            task.reads += self._stored(flow.loops[root.outputs[0]].inputs, only_rows=True)
        self._tasks.append(task)
        # Of a table or a stack, a kernel reads only what it takes.
        taken = {self._shown.get(op.inputs[0], op.inputs[0]): op for op in kernel.operations if op.name in _TAKES}
        arrays = [self._buffer(taken[own.like].outputs[0]) if own.like in taken else own for own in reads]
        self.moved += [Move(own, flow.repeats[root], has_rows, is_product) for own in (*arrays, *writes)]

    def _result(self, slot: Slot, has_rows: bool) -> Buffer:
        """What a kernel writes. For a sum over rows that is this replica's part, in at least float32."""
        flow, form, is_total = self._flow, self._form, has_rows and slot not in self._flow.rows
        self._buffers[slot] = result = self._buffer(slot, slot in self._new_state and not is_total)
        if form.shard == "optimizer" and result.is_state and self._new_state[slot] in flow.of_state:
            result.is_state, result.is_shard = False, True
        if not is_total:
            return result
        self._ready_at.update({} if slot in flow.feeds_rows else {result: math.inf})
        if not form.has_replicas and not form.has_turns:
            self._unfenced.append(result)
            return result
        result.size = max(result.size, 4 * size_of(slot))
        part = Buffer(slot, result.size)
        if slot in flow.feeds_rows:
            self._tasks.append(Task([part], [result], in_turns=True))
            self._awaited += [part] * form.has_replicas
            return part
        total = part
        if form.has_turns and not (self._shards_each_turn and result.is_shard):
            total = self._accumulate(part, Buffer(slot, part.size) if form.has_replicas else result)
        self._parts.update({slot: total} if form.has_replicas else {})
        self._unfenced.append(total)
        return part

    def _accumulate(self, part: Buffer, total: Buffer) -> Buffer:
        total.over = zeros = Buffer(total.like, total.size, is_shard=total.is_shard)
        self._add(Task([], [zeros]))
        self._add(Task([part, zeros], [total], in_turns=True))
        return total

    def _end_phase(self) -> None:
        """The other sums that are ready leave too: the whole ones in the same buffer."""
        whole = [] if self._form.has_turns else [total for total in self._parts if not self._buffers[total].is_shard]
        parts = list(map(self._parts.pop, whole))
        self._tasks += [Task([part], self._stored([part.like])) for part in parts]
        self.messages.append(Message(machines.SUM, [*self._awaited, *parts], True))
        self._awaited = []
        self._send([] if self._form.has_turns else list(self._parts))

    def _send(self, totals: Sequence[Slot]) -> None:
        whole = [total for total in totals if not self._buffers[total].is_shard]
        shards = [total for total in totals if self._buffers[total].is_shard]
        for kind, packs in ((machines.SUM, [whole] * bool(whole)), (machines.SCATTER, list(_packs(shards)))):
            in_turns = self._shards_each_turn and kind == machines.SCATTER
            for pack in packs:
                given, results = list(map(self._parts.pop, pack)), self._stored(pack)
                if len(given) > 1 and kind == machines.SCATTER:
                    self._add(Task(given, given := [Buffer(own.like, own.size) for own in given], in_turns))
                received = [Buffer(own.like, own.size, is_shard=True) for own in results] if in_turns else results
                self._tasks.append(Task(given, received, in_turns))
                self.messages.append(Message(kind, given, in_turns))
                self._unfenced += list(map(self._accumulate, received, results)) if in_turns else results

    def _fence(self) -> list[Buffer]:
        """On the CPU, a barrier or a gather waits for the sums before it, and sends them if they are worth it."""
        if self._platform != "cpu":
            return []
        leaving = [total for total in self._parts if self._buffers[total].is_shard]
        may_leave = self._shards_each_turn or not self._form.has_turns
        if may_leave and sum(self._parts[total].size for total in leaving) >= BUCKET_BYTES // 2:
            self._send(leaving)
        awaited, self._unfenced = self._unfenced, []
        return awaited

    def _pass_anchor(self, anchor: Slot) -> None:
        """It waits for the sums before it. Those that fill a bucket leave, and it waits for their updates too."""
        form = self._form
        if not form.has_turns and sum(part.size for part in self._parts.values()) >= BUCKET_BYTES // 2:
            self._ready_at.update(dict.fromkeys(self._stored(self._parts), len(self._passed)))
            self._send(list(self._parts))
        elif not form.has_replicas and not form.has_turns:
            self._ready_at.update(dict.fromkeys(self._unfenced, len(self._passed)))
        follows = [*self._stored([anchor]), *self._fence()]
        self._passed.append(task := Task([], [Buffer(anchor, 0)], True, follows=follows))
        self._tasks.append(task)

    def _pass(self, barrier: Operation, index: int) -> None:
        if barrier in self._fences:
            return
        self._fences[barrier] = passed = Buffer(barrier.outputs[0], 0)
        self._tasks.append(Task([], [passed], True, follows=[*self._stored(barrier.inputs, True), *self._fence()]))
        ahead = range(index, len(self._kernels))
        block = itertools.takewhile(lambda n: self._fences.keys() >= self._kernels[n].barriers.keys(), ahead)
        kept = {slot for n in block for slot in self._needs[n]}
        self._kept = kept if sum(slot.nbytes for slot in kept) <= 4 * self._largest else set()

    def _shards_for(self, kernel: Kernel) -> list[Slot]:
        if self._form.shard != "parameters" or not self._flow.has_rows(kernel.root):
            return []
        return [slot for slot in kernel.reads if slot in self._flow.of_state and slot not in self._flow.rows]

    def _gather(self, index: int) -> None:
        """A bucket has what this kernel needs, and what fits of what the next ones do."""
        bucket = dict.fromkeys(self._needs[index])
        size = sum(slot.nbytes for slot in bucket)
        for needed in filter(None, itertools.islice(self._needs, index + 1, None)):
            size += (more := sum(slot.nbytes for slot in needed if slot not in bucket))
            is_ready = all(slot in self._buffers for slot in self._flow.late.intersection(needed))
            if not is_ready or (size > BUCKET_BYTES and more > BUCKET_BYTES // 256):
                break
            bucket.update(dict.fromkeys(needed))
        new = {slot: Buffer(slot, slot.nbytes) for slot in bucket if slot not in self._gathered}
        self._gathered = {s: own for s, own in (self._gathered | new).items() if s in bucket or s in self._kept}
        awaited, in_turns = [*self._anchor, *self._fence()], self._shards_each_turn
        for slots in _packs(list(new)):
            wholes = [new[slot] for slot in slots]
            packed = [Buffer(slot, slot.nbytes) for slot in slots if len(slots) > 1]
            self._tasks.append(task := Task([], packed or wholes, in_turns, follows=awaited))
            self._gathers.append((task, slots))
            self._tasks += [Task(packed, [whole], in_turns) for whole in wholes if packed]
            self.moved += [Move(own, 3, in_turns) for own in packed]
            self.messages.append(Message(machines.GATHER, wholes, in_turns))
        self._anchor = self._stored(self._kernels[index].reads, only_rows=True)[:1]

    def _gather_new_weights(self) -> Iterator[Buffer]:
        new = [slot for slot, old in self._new_state.items() if old in self._flow.of_state and slot in self._buffers]
        for slots in _packs(new) if self._form.shard == "optimizer" else ():
            wholes = [Buffer(slot, slot.nbytes, is_state=True) for slot in slots]
            self._tasks.append(Task(self._stored(slots), wholes))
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
