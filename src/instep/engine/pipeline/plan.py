"""Turn a step into runs of programs on the stages: those of the micro-batches, and those before and after them."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from instep.base.adapters.jaxprs import Operation, Slot, copy_of, prune
from instep.engine.graph import Graph, in_order, renamed
from instep.engine.passes.bucketing import totals_in
from instep.engine.passes.dimensions import follow_rows
from instep.engine.passes.gathering import follow_shards
from instep.engine.passes.micro_batches import Interaction, batches_in, loops_of
from instep.engine.passes.remat import learned_from, with_remat
from instep.engine.passes.shardings import Shardings
from instep.engine.passes.slice_loops import Slices
from instep.engine.passes.slicing import Slicing
from instep.engine.pipeline.loop import LoopBuilder
from instep.engine.pipeline.placement import place
from instep.engine.pipeline.schedule import rows_at_once
from instep.engine.pipeline.tasks import Loop, Run, Task
from instep.state.mesh import DeviceMesh
from instep.state.parallelism import Parallelism
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.stages import on_stage

from jax.sharding import PartitionSpec


@dataclass(frozen=True)
class Plan:
    """The runs lead from the graph's inputs to `outputs`. An input or output without a home is on every stage."""

    runs: list[Run]
    inputs: list[Slot]
    outputs: list[Slot]
    homes: Mapping[Slot, int]
    shardings: Shardings  # on the first stage's mesh
    given: Mapping[Slot, PartitionSpec]  # the layouts that are not the passes' to choose
    gradients: frozenset[Slot]

    def spec_of(self, slot: Slot) -> PartitionSpec:
        """How a value lies on the devices of a stage."""
        return self.given[slot] if slot in self.given else self.shardings.of(slot).spec


def plan_step(graph: Graph, batches: Sequence[Slot], homes: Mapping[Slot, int], group: ReplicaGroup) -> Plan:
    """`batches` are the arguments that hold the replicas' pieces. `homes` has the stage of each variable with one."""
    mesh, options, first = group.mesh, group.parallelism, group.mesh.stages[0]
    shardings = {slot: on_stage(own, first) for slot, own in graph.shardings.items()}
    targets = {position: on_stage(own, first) for position, own in graph.targets.items()}
    graph = dataclasses.replace(graph, shardings=shardings, targets=targets)
    batch, _ = max(batches_in(graph, batches, mesh.replicas), key=lambda own: own[0][0].shape[0], default=([], 0))
    count = batch[0].shape[0] if batch else 0
    usual = rows_at_once(math.ceil(count / mesh.replicas), options.pipeline, options.expert)
    at_once = mesh.replicas * (options.micro_batch or usual)
    if count > at_once:
        try:
            return _Planner(graph, batches, homes, first, options).in_slices(batch, Slices.of(count, at_once))
        except Interaction as error:
            if options.micro_batch:
                raise
            group.warn_once(f"A step has one micro-batch, so the stages take turns, because {error.cause}.")
    return _Planner(with_remat(graph, batches) if options.remat else graph, batches, homes, first, options).finish()


class _Planner:
    def __init__(
        self, graph: Graph, batches: Sequence[Slot], homes: Mapping[Slot, int], mesh: DeviceMesh, options: Parallelism
    ) -> None:
        self._graph, self._batches, self._homes, self._options = graph, batches, dict(homes), options
        self._shardings = shardings = Shardings(mesh, follow_rows(graph.operations, batches))
        shardings.note_padding(graph)
        shardings.follow_model_axes(graph)
        if options.shard != "none" and mesh.replicas > 1:
            follow_shards(graph, shardings, totals_in(graph.operations, shardings), shardings.has_rows)
        self._stages = place(graph.operations, homes, shardings.rows, options.pipeline - 1)

    def in_slices(self, batch: Sequence[Slot], slices: Sequence[Slices]) -> Plan:
        graph, stages = self._graph, self._stages
        makers = {slot: operation for operation in graph.operations for slot in operation.outputs}
        # The parts of a tied weight's gradient meet once, and not for each micro-batch.
        additions = (operation for operation in graph.operations if operation.name == "add_any")
        apart = {op for op in additions if len({stages.get(makers.get(slot, op)) for slot in op.inputs}) > 1}
        slicing = Slicing(graph.operations, graph.outputs, dict.fromkeys(batch, 0), slices[0].count, apart=apart)
        builder = LoopBuilder(slicing, stages, self._shardings, self._options, {*graph.inputs, *makers})
        for results in loops_of(graph, slicing, learned_from(graph, self._batches)):
            if results := [slot for slot in results if makers[slot] in stages]:
                builder.add(results, slices, graph.gradients)
        before = [*graph.operations, *builder.operations]
        operations = renamed(before, builder.results)
        stages.update((new, stages[old]) for old, new in zip(before, operations, strict=True) if old in stages)
        outputs = [builder.results.get(slot, slot) for slot in graph.outputs]
        self._graph = dataclasses.replace(
            graph, operations=in_order(operations), outputs=outputs, gradients=graph.gradients | builder.gradients
        )
        return self.finish()

    def finish(self) -> Plan:
        graph, stages, homes = self._graph, self._stages, self._homes
        where = homes | {slot: stages[op] for op in graph.operations if op in stages for slot in op.outputs}
        given = {slot: own.spec for slot, own in graph.shardings.items()}
        exits, reused = [], {}
        for position, slot in enumerate(graph.outputs):
            old = graph.inputs[position] if position < len(graph.written) else None
            home = homes.get(old) if old else None
            exits.append(copy_of(slot))
            stages[exits[-1]] = where.get(slot, self._options.pipeline - 1) if home is None else home
            (new,) = exits[-1].outputs
            given[new] = graph.targets[position].spec if position in graph.targets else PartitionSpec()
            if old is not None and home is not None:
                homes[new], reused[new] = home, old
        outputs = [own.outputs[0] for own in exits]
        runs = _in_runs(prune([*graph.operations, *exits], outputs), stages, graph.inputs, outputs)
        last_use = {(slot, run.task.stage): run for run in runs for slot in run.inputs}
        for run in runs:
            own = [reused[slot] for slot in run.outputs if slot in reused]
            run.task.reuses = run.task.reuses or {old for old in own if last_use.get((old, homes[old])) is run}
        return Plan(runs, graph.inputs, outputs, homes, self._shardings, given, graph.gradients)


def _in_runs(
    operations: Sequence[Operation], stages: Mapping[Operation, int], inputs: Sequence[Slot], outputs: Sequence[Slot]
) -> list[Run]:
    """Each operation goes in its stage's last program that will do, so an optimizer's work stays together."""
    depths: dict[Slot, dict[int | None, int]] = collections.defaultdict(dict)  # of its users, by their stages
    groups: dict[tuple[int, int], list[Operation]] = collections.defaultdict(list)
    for operation in reversed(operations):
        stage = None if isinstance(operation, Loop) else stages.get(operation)
        users = [(own, depth) for slot in operation.outputs for own, depth in depths[slot].items()]
        if stage is None and not isinstance(operation, Loop):  # Its users compute it, each for itself.
            asked = users
        else:
            asked = [(stage, max((depth + (own is None or own != stage) for own, depth in users), default=0))]
            groups[-asked[0][1], -1 if stage is None else stage].insert(0, operation)
        for slot in operation.inputs:
            for own, depth in asked:
                depths[slot][own] = max(depths[slot].get(own, 0), depth)
    free = [own for own in operations if own not in stages and not isinstance(own, Loop)]
    order, made = {op: n for n, op in enumerate(operations)}, {s for op in operations for s in op.outputs} | set(inputs)
    runs: list[Run] = []
    wanted = set(outputs)
    for (_, stage), group in sorted(groups.items(), reverse=True):
        if stage < 0:
            found = [run for loop in group if isinstance(loop, Loop) for run in loop.runs]
        else:
            results = [slot for operation in group for slot in operation.outputs if slot in wanted]
            work = sorted([*group, *prune(free, [slot for op in group for slot in op.inputs])], key=order.__getitem__)
            inner = {slot for operation in work for slot in operation.outputs}
            used = dict.fromkeys(slot for op in work for slot in op.inputs if slot in made and slot not in inner)
            found = [Run(Task(stage, work, list(used), results), list(used), results)]
        wanted.update(slot for run in found for slot in run.inputs)
        runs = found + runs
    return runs
