"""What a step costs one device, in memory and in time, under any settings."""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from instep.base.adapters.jaxprs import Slot
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.engine.passes.dimensions import Dimensions
from instep.engine.passes.remat import with_remat
from instep.engine.passes.tensor import tensor_cuts
from instep.state.parallelism import Parallelism
from instep.state.sharding.sharded_state import dimension_for
from instep.tools.planning import machines
from instep.tools.planning.blueprint import Blueprint
from instep.tools.planning.cuts import follow_cuts
from instep.tools.planning.flow import Flow
from instep.tools.planning.kernels import flops_of, fuse, work_of
from instep.tools.planning.machines import Machine
from instep.tools.planning.program import Form, Program
from instep.tools.planning.schedule import Buffer

import numpy as np

_WITH_GAPS = 1.08  # XLA gives each temporary one place in one block of memory, which leaves gaps.


@dataclass(frozen=True)
class Cost:
    """Each figure grows linearly with a model's depth."""

    weight_bytes: float
    optimizer_bytes: float
    # The most temporaries up to the middle of the backward pass, and from there on.
    early_bytes: float
    late_bytes: float
    traffic_bytes: float
    collectives: float
    compute_seconds: float
    communication_seconds: float

    def towards(self, other: "Cost", times: float) -> "Cost":
        """So many times as far from this as `other` is."""
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Cost(*(own + times * max(theirs - own, 0) for own, theirs in pairs))


class Costs:
    """Those of one traced step on one kind of machine."""

    def __init__(self, blueprint: Blueprint, machine: Machine) -> None:
        self.blueprint, self._machine = blueprint, machine
        self.cuts = functools.cache(self._cuts)
        self._step = functools.cache(functools.partial(_Step, blueprint, machine, self.cuts))
        self._state_bytes = functools.cache(self._count_state)

    @property
    def flops(self) -> float:
        """Those of the products in a step, on all devices, without any that are computed twice."""
        flow = self._step(False).flow
        return sum(flops_of(operation, "needed") * flow.repeats[operation] for operation in flow.operations)

    @property
    def kernels(self) -> int:
        """Those of a step on one device."""
        return self._step(False).kernels

    @property
    def product(self) -> str:
        """The kind that has most of them."""
        work = self._step(False).work
        return max((machines.SINGLE, machines.HALF), key=lambda kind: sum(own[1] for own in work if own[0] == kind))

    def of(self, settings: Parallelism, devices: int, batch_size: int) -> Cost:
        """For a batch of this size."""
        machine, step, tensor = self._machine, self._step(settings.remat), settings.tensor
        replicas = devices // tensor
        group = 1 if settings.shard == "none" else settings.shard_group or replicas
        rows = math.ceil(batch_size / replicas)
        turns = math.ceil(rows / (settings.micro_batch or rows))
        share = min(rows, settings.micro_batch or rows) / self.blueprint.rows
        table = step.table(
            Form(settings.shard if group > 1 else "none", replicas > 1, turns > 1, devices > 1 or settings.remat)
        )
        sizes = table.sizes(step, share, tensor, group)
        taken = np.bincount(table.firsts, sizes[: len(table.firsts)], table.length)
        freed = np.bincount(table.ends, sizes[: len(table.firsts)], table.length)
        profile = _WITH_GAPS * (taken - freed).cumsum()
        outside = rows * sum(slot.nbytes / max(slot.shape[0], 1) for slot in self.blueprint.batch)
        moving = (machine.byte_seconds, machine.operand_seconds) @ (table.moved @ sizes) @ np.array([1, turns])
        without_rows, with_rows = step.work_seconds(tensor)
        compute = moving + with_rows * share * turns + without_rows / group
        compute += (table.tasks @ (1, turns)) * machine.kernel_seconds + profile.max() * machine.scratch_seconds

        messages = []
        for (kind, in_turns), (count, arrays) in table.messages.items():
            times = turns if in_turns else 1
            size, members = times * (arrays @ sizes), replicas if kind == machines.SUM else group
            messages.append((kind, size, times * count, members, tensor))
            if kind == machines.SCATTER:
                messages.append((machines.SUM, size / group, times * count, replicas // group, tensor * group))
        count, size = np.sum(step.exchanges(tensor) * [(1, 1), (turns, turns * share)], axis=0)
        messages.append((machines.TENSOR_SUM, size, count, tensor, 1))
        messages = [message for message in messages if message[3] > 1]
        if tensor == 1 and replicas > 1 and machine.sums_in_shared_memory:
            sums = sum(arrays @ sizes for (kind, _), (_, arrays) in table.messages.items() if kind == machines.SUM)
            outside += min(sums, 2 * BUCKET_BYTES)
        return Cost(
            *self._state_bytes(tensor, group, settings.shard == "parameters"),
            outside + profile[: table.middle + 1].max(),
            outside + profile[table.middle :].max(),
            sum(machines.sent(kind, size, members) for kind, size, _, members, _ in messages),
            sum(message[2] for message in messages),
            compute,
            sum(machine.collective_seconds(*message) for message in messages),
        )

    def _cuts(self, tensor: int) -> Dimensions:
        """The dimension of each weight that the devices of a replica divide. It raises if they cannot."""
        graph, weights = self.blueprint.graph, [own.slot for own in self.blueprint.weights if own.is_shardable]
        found = tensor_cuts(graph.operations, self.blueprint.batch, weights, tensor) if tensor > 1 else {}
        return {slot: dimension for slot, dimension in found.items() if dimension is not None}

    def _count_state(self, tensor: int, group: int, shards_weights: bool) -> tuple[int, int]:
        cuts, weights = self.cuts(tensor), self.blueprint.weights
        shardable = {weight.slot for weight in weights if weight.is_shardable}
        shardable.update(slot for slot, like in self.blueprint.state.items() if like is slot)

        def piece(slot: Slot, like: Slot | None, pieces: int) -> int:
            if like not in shardable or like is None or like.shape != slot.shape:
                return slot.nbytes
            return _elements(slot.shape, cuts.get(like), tensor, pieces) * int(slot.dtype.itemsize)

        return (
            sum(piece(weight.slot, weight.slot, group if shards_weights else 1) for weight in weights),
            sum(piece(slot, like, group) for slot, like in self.blueprint.state.items()),
        )


@functools.lru_cache(4096)
def _elements(shape: tuple[int, ...], cut: int | None, tensor: int, group: int) -> int:
    """Of one device's piece, with its padding."""
    sizes = [-(-size // tensor) if d == cut else size for d, size in enumerate(shape)]
    dimension = dimension_for([0 if d == cut else size for d, size in enumerate(sizes)], group)
    dimension = dimension_for(sizes, group, pads=False) if dimension is None else dimension
    return math.prod(-(-size // group) if d == dimension else size for d, size in enumerate(sizes))


class _Step:
    """The kernels, with or without recomputation."""

    def __init__(self, blueprint: Blueprint, machine: Machine, cuts: Callable[[int], Dimensions], remat: bool) -> None:
        self.flow = flow = Flow(blueprint, with_remat(blueprint.graph, blueprint.batch) if remat else blueprint.graph)
        self._machine, fused = machine, fuse(flow, machine.platform)
        self.kernels = len(fused[0])
        found = ((work_of(operation), operation) for kernel in fused[0] for operation in kernel.operations)
        self.work = [(own[0], own[1] * flow.repeats[operation], operation) for own, operation in found if own]
        self.table = functools.cache(lambda form: _Table(Program(flow, *fused, form, machine.platform)))
        self.cuts = functools.cache(lambda tensor: follow_cuts(flow, cuts(tensor)))
        self.work_seconds, self.exchanges = functools.cache(self._work_seconds), functools.cache(self._exchanges)

    def _work_seconds(self, tensor: int) -> tuple[float, float]:
        """For the work without rows, and that on the traced rows."""
        values, seconds = self.cuts(tensor)[0], [0.0, 0.0]
        for kind, amount, operation in self.work:
            pieces = tensor if any(slot in values for slot in (*operation.inputs, *operation.outputs)) else 1
            seconds[self.flow.has_rows(operation)] += amount * self._machine.seconds[kind] / pieces
        return seconds[0], seconds[1]

    def _exchanges(self, tensor: int) -> np.ndarray:
        """Their number and their bytes: for those without rows, and for those on the traced rows."""
        found = np.zeros((2, 2))
        for slot, times, share in self.cuts(tensor)[1]:
            found[int(slot in self.flow.rows)] += times, times * share * slot.nbytes
        return found


class _Table:
    """A program as arrays, with a column for each buffer. The temporaries come first."""

    def __init__(self, program: Program) -> None:
        others = [*(own[0] for own in program.moved), *(own for message in program.messages for own in message.arrays)]
        self._buffers: Sequence[Buffer] = list(dict.fromkeys([*program.spans, *others]))
        columns = {buffer: index for index, buffer in enumerate(self._buffers)}
        self._sizes, self._has_rows, self._is_shard = np.array([(b.size, b.has_rows, b.is_shard) for b in columns]).T
        self._is_cut: dict[int, np.ndarray] = {}
        self.firsts, lasts = np.array(list(program.spans.values()), int).reshape(-1, 2).T
        self.ends, self.length = lasts + 1, len(program.order) + 1
        backward = [index for index, task in enumerate(program.order) if task.is_backward_product]
        self.middle = backward[len(backward) // 2] if backward else 0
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

    def sizes(self, step: _Step, share: float, tensor: int, group: int) -> np.ndarray:
        """Each buffer's bytes on a device that has this share of the traced rows."""
        if tensor not in self._is_cut:
            values = step.cuts(tensor)[0]
            self._is_cut[tensor] = np.array([buffer.like in values for buffer in self._buffers])
        scale = np.where(self._has_rows, share, 1.0) / np.where(self._is_shard, group, 1)
        return np.asarray(self._sizes * scale / np.where(self._is_cut[tensor], tensor, 1))
