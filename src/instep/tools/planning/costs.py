"""What a step costs one device, in memory and in time, under any settings."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from instep.base.adapters.jaxprs import Slot
from instep.engine.graph import Graph
from instep.engine.passes.attention import FUSED
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.engine.passes.context import with_context
from instep.engine.passes.dimensions import Dimensions
from instep.engine.passes.experts import expert_cuts
from instep.engine.passes.micro_batches import batches_in
from instep.engine.passes.remat import learned_from, with_remat
from instep.engine.passes.tensor import tensor_cuts
from instep.state.mesh import AXIS, CONTEXT_AXIS, EXPERT_AXIS, PIPELINE_AXIS, TENSOR_AXIS
from instep.state.parallelism import Parallelism
from instep.state.sharding.sharded_state import dimension_for
from instep.tools.planning import machines
from instep.tools.planning.blueprint import Blueprint
from instep.tools.planning.flow import Flow
from instep.tools.planning.kernels import flops_of
from instep.tools.planning.machines import Machine
from instep.tools.planning.program import Form
from instep.tools.planning.tables import StepTables

import numpy as np

AXES = (PIPELINE_AXIS, AXIS, EXPERT_AXIS, CONTEXT_AXIS, TENSOR_AXIS)


@dataclass(frozen=True)
class Cost:
    """Each figure grows linearly with a model's depth."""

    weight_bytes: float
    optimizer_bytes: float
    # The most temporaries up to the middle of the backward pass, and from there on.
    early_bytes: float
    late_bytes: float
    row_bytes: float  # the most of those that have rows
    kept_bytes: float  # of those, what the forward pass leaves for the backward pass
    other_bytes: float  # the most of those without rows
    traffic_bytes: np.ndarray  # along each of AXES
    collectives: float
    # Each for the work that comes once a step, and for that on the micro-batches.
    compute_seconds: np.ndarray
    communication_seconds: np.ndarray
    idle_seconds: float = 0.0

    def towards(self, other: "Cost", times: float) -> "Cost":
        """So many times as far from this as `other` is."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Cost(*(own + times * np.maximum(theirs - own, 0) for own, theirs in pairs))


class _Message(NamedTuple):
    axis: str
    is_in_turns: bool
    kind: str
    size: float
    times: float
    members: int
    stride: int


class Costs:
    """Those of one traced step on one kind of machine."""

    def __init__(self, blueprint: Blueprint, machine: Machine) -> None:
        self.blueprint, self._machine = blueprint, machine
        self.cuts, self._banks = functools.cache(self._cuts), functools.cache(self._expert_cuts)
        self._step = functools.cache(self._make_step)
        self._state_bytes = functools.cache(self._count_state)

    @property
    def flops(self) -> float:
        """Those of the products in a step, on all devices, without any that are computed twice."""
        flow = self._step(False, False).flow
        return sum(flops_of(operation, "needed") * flow.repeats[operation] for operation in flow.operations)

    @property
    def kernels(self) -> int:
        """Those of a step on one device."""
        return self._step(False, False).kernels

    @property
    def product(self) -> str:
        """The kind that has most of them."""
        work = self._step(False, False).work
        return max((machines.SINGLE, machines.HALF), key=lambda kind: sum(own[1] for own in work if own[0] == kind))

    @property
    def experts(self) -> int:
        """A number that divides those of all mixtures. It is 0 without any."""
        return math.gcd(*(slot.shape[dimension] for slot, dimension in self._banks().items()))

    @property
    def heads(self) -> int:
        """The same for the heads of fused attentions, which only their heads can divide."""
        operations = self.blueprint.graph.operations
        return math.gcd(
            *(op.inputs[1].shape[2] for op in operations if op.name.startswith(FUSED) and not op.is_backward)
        )

    @functools.cached_property
    def with_context(self) -> tuple[Graph, list[str]]:
        """The step whose sequences are cut, and what stays whole in it."""
        graph, batch = self.blueprint.graph, self.blueprint.batch
        joined = [slot for slots, _ in batches_in(graph, batch, 1) for slot in slots]
        is_cpu = self._machine.platform == "cpu"
        return with_context(
            graph, joined, learned_from(graph, batch), Parallelism(context=2), self.blueprint.rows, is_cpu
        )

    def of(self, settings: Parallelism, devices: int, batch_size: int) -> Cost:
        """For a batch of this size, as if one stage of a pipeline had the whole model."""
        machine, step, tensor = self._machine, self._step(settings.remat, settings.context > 1), settings.tensor
        replicas, tokens = devices // settings.replica_size, settings.context * settings.expert
        group = 1 if settings.shard == "none" else settings.shard_group or replicas
        rows = math.ceil(batch_size / replicas)
        turns = math.ceil(rows / (settings.micro_batch or rows))
        share = min(rows, settings.micro_batch or rows) / self.blueprint.rows / tokens
        has_anchors = devices > settings.pipeline or settings.remat
        table = step.table(Form(settings.shard if group > 1 else "none", replicas > 1, turns > 1, has_anchors))
        sizes = table.sizes(step, share, tensor, settings.expert, group)
        profile, of_rows = table.profile(sizes), table.profile(sizes * table.has_rows)
        outside = rows * sum(slot.nbytes / max(slot.shape[0], 1) for slot in self.blueprint.batch)
        moving = (machine.byte_seconds, machine.operand_seconds) @ (table.moved @ sizes)
        without_rows, with_rows = step.work_seconds(tensor, settings.expert)
        compute = (moving + table.tasks * machine.kernel_seconds + (without_rows / group, with_rows * share)) * (
            1,
            turns,
        )
        compute[0] += profile.max() * machine.scratch_seconds

        messages, inner = [], tensor * tokens
        for (kind, in_turns), (count, arrays) in table.messages.items():
            times = turns if in_turns else 1
            size, members = times * (arrays @ sizes), replicas if kind == machines.SUM else group
            messages.append(_Message(AXIS, in_turns, kind, size, times * count, members, inner))
            if kind == machines.SCATTER:
                across = machines.SUM, size / group, times * count, replicas // group, inner * group
                messages.append(_Message(AXIS, in_turns, *across))
        messages = [own for own in (*messages, *_within_a_replica(step, settings, share, turns)) if own.members > 1]
        if settings.replica_size == 1 and replicas > 1 and machine.sums_in_shared_memory:
            sums = sum(arrays @ sizes for (kind, _), (_, arrays) in table.messages.items() if kind == machines.SUM)
            outside += min(sums, 2 * BUCKET_BYTES)
        traffic, talking = np.zeros(len(AXES)), np.zeros(2)
        for message in messages:
            traffic[AXES.index(message.axis)] += machines.sent(message.kind, message.size, message.members)
            talking[int(message.is_in_turns)] += machine.collective_seconds(*message[2:])
        return Cost(
            *self._state_bytes(tensor, settings.expert, group, settings.shard == "parameters"),
            outside + profile[: table.middle + 1].max(),
            outside + profile[table.middle :].max(),
            outside + of_rows.max(),
            of_rows[table.turning],
            (profile - of_rows).max(),
            traffic,
            sum(message.times for message in messages),
            compute,
            talking,
        )

    def _make_step(self, remat: bool, cuts_sequences: bool) -> StepTables:
        graph = self.with_context[0] if cuts_sequences else self.blueprint.graph
        flow = Flow(self.blueprint, with_remat(graph, self.blueprint.batch) if remat else graph)
        return StepTables(flow, self._machine, self.cuts, self._banks)

    def _cuts(self, tensor: int, expert: int = 1) -> Dimensions:
        """The dimension of each weight that the tensor axis divides. It raises if it cannot."""
        if tensor == 1:
            return {}
        operations, taken = self.blueprint.graph.operations, self._banks() if expert > 1 else None
        found = tensor_cuts(operations, self.blueprint.batch, self.blueprint.shardable, tensor, None, taken)
        return {slot: dimension for slot, dimension in found.items() if dimension is not None}

    def _expert_cuts(self) -> Dimensions:
        return expert_cuts(self.blueprint.graph.operations, self.blueprint.batch, self.blueprint.shardable)

    def _count_state(self, tensor: int, expert: int, group: int, shards_weights: bool) -> tuple[int, int]:
        cuts, banks = self.cuts(tensor, expert), self._banks() if expert > 1 else {}
        shardable = {*self.blueprint.shardable, *(slot for slot, like in self.blueprint.state.items() if like is slot)}

        def piece(slot: Slot, like: Slot | None, pieces: int) -> int:
            if like not in shardable or like is None or like.shape != slot.shape:
                return slot.nbytes
            shape = tuple(size // expert if d == banks.get(like) else size for d, size in enumerate(slot.shape))
            return _elements(shape, cuts.get(like), tensor, pieces) * int(slot.dtype.itemsize)

        return (
            sum(piece(weight.slot, weight.slot, group if shards_weights else 1) for weight in self.blueprint.weights),
            sum(piece(slot, like, group) for slot, like in self.blueprint.state.items()),
        )


def _within_a_replica(step: StepTables, settings: Parallelism, share: float, turns: int) -> Iterator[_Message]:
    """The devices that share a replica's tokens also add up their gradients, in each turn."""
    tensor, context, expert = settings.tensor, settings.context, settings.expert
    for (count, size), is_in_turns in zip(
        step.exchanges(tensor, expert) * [(1, 1), (turns, turns * share)], (False, True), strict=True
    ):
        yield _Message(TENSOR_AXIS, is_in_turns, machines.TENSOR_SUM, size, count, tensor, 1)
    if context > 1:
        count, size = turns * step.gradients(tensor, expert).sum(0)
        yield _Message(CONTEXT_AXIS, True, machines.TENSOR_SUM, size, count, context, tensor)
        count, size = turns * step.all_to_alls
        yield _Message(CONTEXT_AXIS, True, machines.GATHER, size * share / tensor, count, context, tensor)
    if expert > 1:
        count, size = turns * (step.gradients(tensor, expert)[0] + step.routed * (1, share * expert))
        yield _Message(EXPERT_AXIS, True, machines.TENSOR_SUM, size, count, expert, tensor * context)


@functools.lru_cache(4096)
def _elements(shape: tuple[int, ...], cut: int | None, tensor: int, group: int) -> int:
    """Of one device's piece, with its padding."""
    sizes = [-(-size // tensor) if d == cut else size for d, size in enumerate(shape)]
    dimension = dimension_for([0 if d == cut else size for d, size in enumerate(sizes)], group)
    dimension = dimension_for(sizes, group, pads=False) if dimension is None else dimension
    return math.prod(-(-size // group) if d == dimension else size for d, size in enumerate(sizes))
