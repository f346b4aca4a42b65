"""One form of a step as arrays, from which any settings' costs follow quickly."""

import collections
import functools
from collections.abc import Callable, Sequence

from instep.engine.graph import is_float
from instep.engine.passes.blocks import sums_rows
from instep.engine.passes.dimensions import Dimensions
from instep.engine.passes.resharding import RESHARD
from instep.tools.planning.cuts import follow_cuts
from instep.tools.planning.flow import Flow, size_of
from instep.tools.planning.kernels import fuse, work_of
from instep.tools.planning.machines import Machine
from instep.tools.planning.program import Program
from instep.tools.planning.schedule import Buffer

import numpy as np

_WITH_GAPS = 1.08  # XLA gives each temporary one place in one block of memory, which leaves gaps.


class StepTables:
    """The kernels of one form of the step. Its collectives come as their number and their bytes."""

    def __init__(
        self, flow: Flow, machine: Machine, cuts: Callable[[int, int], Dimensions], banks: Callable[[], Dimensions]
    ) -> None:
        self.flow, self._machine, fused = flow, machine, fuse(flow, machine.platform)
        self.kernels = len(fused[0])
        found = ((work_of(operation), operation) for kernel in fused[0] for operation in kernel.operations)
        self.work = [(own[0], own[1] * flow.repeats[operation], operation) for own, operation in found if own]
        self.table = functools.cache(lambda form: _Table(Program(flow, *fused, form, machine.platform)))
        self.cuts = functools.cache(lambda tensor, expert: follow_cuts(flow, cuts(tensor, expert)))
        self.banks = functools.cache(lambda has_experts: follow_cuts(flow, banks() if has_experts else {}))
        self.work_seconds, self.exchanges = functools.cache(self._work_seconds), functools.cache(self._exchanges)
        self.gradients = functools.cache(self._gradients)

    @functools.cached_property
    def all_to_alls(self) -> np.ndarray:
        """Those around the attentions, on the traced rows."""
        moves = [op for op in self.flow.operations if op.name == RESHARD and len(op.inputs[0].shape) > 3]
        slots = {op.inputs[0] for op in moves} - {op.outputs[0] for op in moves}
        return np.array([len(slots), sum(slot.nbytes for slot in slots if is_float(slot))], float)

    @functools.cached_property
    def routed(self) -> np.ndarray:
        """The sums of the experts' results, on the traced rows. Gathering their inputs costs half as much again."""
        sums = [own for own in self.banks(True)[1] if own.slot in self.flow.rows]
        return np.array([2 * len(sums), 1.5 * sum(own.times * own.share * own.slot.nbytes for own in sums)])

    def _work_seconds(self, tensor: int, expert: int) -> tuple[float, float]:
        """For the work without rows, and that on the traced rows."""
        values, banks, seconds = self.cuts(tensor, expert)[0], self.banks(expert > 1)[0], [0.0, 0.0]
        for kind, amount, operation in self.work:
            slots, has_rows = (*operation.inputs, *operation.outputs), self.flow.has_rows(operation)
            pieces = tensor if any(slot in values for slot in slots) else 1
            pieces *= expert if not has_rows and any(slot in banks for slot in slots) else 1
            seconds[has_rows] += amount * self._machine.seconds[kind] / pieces
        return seconds[0], seconds[1]

    def _exchanges(self, tensor: int, expert: int) -> np.ndarray:
        """The tensor axis's: those without rows, and those on the traced rows."""
        found = np.zeros((2, 2))
        for slot, times, share in self.cuts(tensor, expert)[1]:
            found[int(slot in self.flow.rows)] += times, times * share * slot.nbytes
        return found

    def _gradients(self, tensor: int, expert: int) -> np.ndarray:
        """The sums over rows on one device: those outside the experts, and those of its own."""
        flow, values, banks = self.flow, self.cuts(tensor, expert)[0], self.banks(expert > 1)[0]
        found = np.zeros((2, 2))
        for slot in (s for op in flow.operations if sums_rows(op, flow.rows) for s in op.outputs):
            pieces = (tensor if slot in values else 1) * (expert if slot in banks else 1)
            found[int(slot in banks)] += 1, 4 * size_of(slot) / pieces
        return found


class _Table:
    """A program as arrays, with a column for each buffer. The temporaries come first."""

    def __init__(self, program: Program) -> None:
        others = [*(own[0] for own in program.moved), *(own for message in program.messages for own in message.arrays)]
        self._buffers: Sequence[Buffer] = list(dict.fromkeys([*program.spans, *others]))
        columns = {buffer: index for index, buffer in enumerate(self._buffers)}
        self._sizes, self.has_rows, self._is_shard = np.array([(b.size, b.has_rows, b.is_shard) for b in columns]).T
        self._pieces: dict[tuple[int, int], np.ndarray] = {}
        self.firsts, lasts = np.array(list(program.spans.values()), int).reshape(-1, 2).T
        self.ends, self.length = lasts + 1, len(program.order) + 1
        backward = [index for index, task in enumerate(program.order) if task.is_backward_product]
        self.middle = backward[len(backward) // 2] if backward else 0
        self.turning = backward[0] if backward else 0
        self.tasks = np.bincount([task.in_turns for task in program.order], minlength=2)
        self.moved = np.zeros((2, 2, len(columns)))
        for buffer, times, in_turns, is_operand in program.moved:
            self.moved[int(is_operand), int(in_turns), columns[buffer]] += times
        kinds = collections.defaultdict(list)
        for message in program.messages:
            kinds[message.kind, message.in_turns].append([columns[buffer] for buffer in message.arrays])
        self.messages = {
            key: (len(own), np.bincount(np.concatenate(own), minlength=len(columns))) for key, own in kinds.items()
        }

    def sizes(self, step: StepTables, share: float, tensor: int, expert: int, group: int) -> np.ndarray:
        """Each buffer's bytes on a device that has this share of the traced rows."""
        if (tensor, expert) not in self._pieces:
            values, banks = step.cuts(tensor, expert)[0], step.banks(expert > 1)[0]
            cuts = np.array([(own.like in values, own.like in banks and not own.has_rows) for own in self._buffers])
            self._pieces[tensor, expert] = np.where(cuts, (tensor, expert), 1).prod(1)
        scale = np.where(self.has_rows, share, 1.0) / np.where(self._is_shard, group, 1)
        return np.asarray(self._sizes * scale / self._pieces[tensor, expert])

    def profile(self, sizes: np.ndarray) -> np.ndarray:
        """The bytes of temporaries at each task."""
        taken, freed = (np.bincount(own, sizes[: len(own)], self.length) for own in (self.firsts, self.ends))
        return np.asarray(_WITH_GAPS * (taken - freed).cumsum())
