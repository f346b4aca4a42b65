"""Divide the work on one micro-batch into tasks, such as a stage's forward pass, and repeat them for all."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Operation, Slot, copy_of, define_primitive, prune, trace
from instep.engine.graph import Custom, Graph, accumulator, is_float
from instep.engine.passes.dimensions import carry, carry_back
from instep.engine.passes.loops import IN_PARTS
from instep.engine.passes.remat import with_remat
from instep.engine.passes.shardings import Shardings
from instep.engine.passes.slice_loops import Slices, first_total, has_rows, next_total
from instep.engine.passes.slicing import Form, Slicing, Work
from instep.engine.passes.splits import PART, REDUCTIONS, Split
from instep.engine.pipeline.residuals import with_fewer_residuals
from instep.engine.pipeline.schedule import one_forward_one_backward
from instep.state.parallelism import Parallelism

import jax
import jax.numpy as jnp

_in_parts = define_primitive(IN_PARTS, lambda value, count: ((count, *value.shape), accumulator(value.dtype)))
_Step = tuple[Operation, Split]


@dataclass(eq=False)
class Task:
    """What becomes one program. It may write over the inputs that it `reuses`."""

    stage: int
    operations: list[Operation]
    inputs: list[Slot] = dataclasses.field(default_factory=list)
    outputs: list[Slot] = dataclasses.field(default_factory=list)
    reuses: Collection[Slot] = ()


class Run(NamedTuple):
    """One call of a task."""

    task: Task
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass(eq=False, slots=True)
class Loop(Custom):
    """All of the micro-batches' runs, in order, as one operation of the step."""

    runs: list[Run]


class LoopBuilder:
    """`operations` give the loop's results under the names in `results`. Those that need a stage are in `stages`."""

    def __init__(
        self,
        slicing: Slicing,
        stages: dict[Operation, int],
        shardings: Shardings,
        options: Parallelism,
        made: set[Slot],
    ) -> None:
        """The values that some operation or argument has `made` are all but the constants."""
        self._slicing, self._stages, self._shardings, self._options, self._made = (
            slicing,
            stages,
            shardings,
            options,
            made,
        )
        self.operations: list[Operation] = []
        self.results: dict[Slot, Slot] = {}
        self.gradients: set[Slot] = set()
        self._on_stage: dict[tuple[Slot, int], Slot] = {}
        self._free = {slot for slot, maker in slicing.makers.items() if maker not in stages}

    def add(self, results: Sequence[Slot], all_slices: Sequence[Slices], gradients: Collection[Slot]) -> None:
        """One loop over the micro-batches."""
        forms = [(slot, self._slicing.rows.get(slot)) for slot in results]
        work = self._slicing.work_for(forms)
        totals = {slot: self._first_total(slot) for slot, dimension in forms if not has_rows((slot, dimension))}
        firsts, runs, blocks = list(totals.values()), list[Run](), collections.defaultdict[Slot, list[Any]](list)
        for slices in all_slices:
            body = _Body(self._slicing, work, forms, slices, self._stages, self._shardings, self._options, self._made)
            body.build(totals, self._keeps_parts)
            self.gradients |= body.gradients(gradients)
            found = self._repeat(body, slices, totals, runs)
            for slot, dimension in filter(has_rows, forms):
                stack = functools.partial(_unstacked, slices, dimension)
                blocks[slot].insert(0, self._emit(stack, [own[body.values[slot, dimension]] for own in found], slot)[0])
        made = dict.fromkeys(slot for run in runs for slot in run.outputs)
        inputs = list(dict.fromkeys([*firsts, *(slot for run in runs for slot in run.inputs if slot not in made)]))
        self.operations.append(Loop(None, inputs, list(made), "micro-batches", list, runs))  # type: ignore[arg-type]
        for slot, dimension in forms:
            end = functools.partial(_ended, slot, dimension, slot in totals and self._keeps_parts(slot))
            (self.results[slot],) = self._emit(end, [totals[slot]] if slot in totals else blocks[slot], slot)
            self._shardings.copy(slot, self.results[slot])
            self._made.add(self.results[slot])
            self.gradients.update([self.results[slot]] * (slot in gradients))

    def _repeat(
        self, body: "_Body", slices: Slices, totals: dict[Slot, Slot], runs: list[Run]
    ) -> list[dict[Slot, Slot]]:
        """Add the runs, and bring the `totals` up to date. Return what the body's values are in each micro-batch."""
        own: list[dict[Slot, Slot]] = [{} for _ in range(slices.length)]
        pieces = {block: self._blocks(*form, block, slices) for form, block in body.blocks.items()}
        pieces[body.ids] = [self._constant(ids) for ids in slices.ids]
        for number, turn in one_forward_one_backward(body.depths(), slices.length):
            task, values = body.tasks[number], own[turn]
            known = {before: totals[slot] for slot, (before, _) in body.totals.items()} | values
            inputs = [
                known.get(slot) or self._brought(pieces[slot][turn] if slot in pieces else slot, task.stage)
                for slot in task.inputs
            ]
            for slot in task.outputs:
                values[slot] = Slot(slot.shape, slot.dtype)
                self._shardings.copy(slot, values[slot])
            totals.update((slot, values[after]) for slot, (_, after) in body.totals.items() if after in task.outputs)
            runs.append(Run(task, inputs, [values[slot] for slot in task.outputs]))
        return own

    def _keeps_parts(self, slot: Slot) -> bool:
        """Whether the replicas add up their parts of this sum only after the last micro-batch."""
        is_sum = self._slicing.rows.get(slot) == PART and self._slicing.makers[slot].name not in REDUCTIONS
        is_sharded = self._options.shard == "parameters" and slot in self._shardings.shards
        return is_sum and is_float(slot) and self._shardings.mesh.replicas > 1 and not is_sharded

    def _first_total(self, slot: Slot) -> Slot:
        front = (self._shardings.mesh.replicas,) * self._keeps_parts(slot)
        (total,) = self._emit(lambda: [jax.lax.broadcast(first_total(self._slicing, slot), front)], [], None)
        total = self._brought(total, self._stages[self._slicing.makers[slot]])
        self._shardings.copy(slot, total, len(front))
        if front:
            self._shardings.rows[total] = 0
            self._shardings.shards.pop(total, None)
        return total

    def _blocks(self, whole: Slot, dimension: Any, like: Slot, slices: Slices) -> list[Slot]:
        found = self._emit(lambda own: list(slices.stacked(own, dimension)), [whole], None)
        for block in found:
            self._shardings.copy(like, block)
        return found

    def _constant(self, value: Any) -> Slot:
        return Slot(value.shape, value.dtype, value)

    def _brought(self, slot: Slot, stage: int) -> Slot:
        """The value as a task can take it. One that any stage could compute is computed there, before the loop."""
        slot = self.results.get(slot, slot)
        if slot in self._made and slot not in self._free:
            return slot
        if (slot, stage) not in self._on_stage:
            self.operations.append(own := copy_of(slot))
            self._stages[own], self._on_stage[slot, stage] = stage, own.outputs[0]
            self._shardings.copy(slot, own.outputs[0])
        return self._on_stage[slot, stage]

    def _emit(self, function: Callable[..., Sequence[Any]], inputs: Sequence[Slot], like: Slot | None) -> list[Slot]:
        """Operations outside the loop, on the stage that makes `like`."""
        operations, found = trace(function, inputs)
        copies = list(map(copy_of, found))
        operations, outputs = [*operations, *copies], [own.outputs[0] for own in copies]
        self.operations += operations
        self._stages.update(dict.fromkeys(operations, self._stages[self._slicing.makers[like]]) if like else {})
        carry(operations, self._shardings.rows)
        self._shardings.carry_model_axes(operations)
        return outputs


class _Body:
    """The tasks of one size of micro-batch."""

    def __init__(
        self,
        slicing: Slicing,
        work: Work,
        results: Sequence[Form],
        slices: Slices,
        stages: Mapping[Operation, int],
        shardings: Shardings,
        options: Parallelism,
        made: Collection[Slot],
    ) -> None:
        self._slicing, self._work, self._results, self._made = slicing, work, results, made
        self._stages, self._shardings, self._options = stages, shardings, options
        self.ids = Slot((slices.size,), jnp.dtype("int32"))
        self.blocks = {form: self._block(*form, slices) for form in work.given if has_rows(form)}
        self.values: dict[Form, Slot] = {form: self.blocks.get(form, form[0]) for form in work.given}
        self.totals: dict[Slot, tuple[Slot, Slot]] = {}  # for a result, its total before and after a micro-batch
        self.tasks: list[Task] = []

    def build(self, totals: Mapping[Slot, Slot], keeps_parts: Callable[[Slot], bool]) -> None:
        """`totals` show the shape and the layout of each."""
        positions = self._positions()
        turns = sorted(set(positions.values()))
        groups = [
            self._with_sources([step for step in positions if positions[step] == turn], positions) for turn in turns
        ]
        needs = [self._needs(steps) for steps in groups]
        for number, (turn, steps) in enumerate(zip(turns, groups, strict=True)):
            wanted = {*self._results, *itertools.chain(*needs[number + 1 :])}
            outputs = [form for step in steps if step in positions for form in _outputs(step) if form in wanted]
            operations = self._trace(steps, needs[number], outputs)
            for slot, dimension in (form for form in outputs if form in self._results and not has_rows(form)):
                operations += self._add_up(
                    slot, self.values[slot, dimension], totals[slot], keeps_parts(slot), operations
                )
            for operation in operations:
                operation.is_backward = bool(turn // self._options.pipeline % 2)
            self.tasks.append(Task(self._stage_at(turn), operations))
        self._connect()
        for stage in range(self._options.pipeline):
            self._spare_memory([task for task in self.tasks if task.stage == stage])
        by_stage = itertools.groupby(self.tasks, lambda task: task.stage)
        self.tasks = [Task(stage, [op for task in own for op in task.operations]) for stage, own in by_stage]
        self._connect()
        operations = [operation for task in self.tasks for operation in task.operations]
        carry(operations, self._shardings.rows)
        self._shardings.carry_model_axes(operations)

    def depths(self) -> list[int]:
        """For each task, the length of the longest chain of tasks before it."""
        found: dict[Slot, int] = {}
        depths = []
        for task in self.tasks:
            depths.append(max((found[slot] + 1 for slot in task.inputs if slot in found), default=0))
            found.update(dict.fromkeys(task.outputs, depths[-1]))
        return depths

    def gradients(self, whole: Collection[Slot]) -> set[Slot]:
        """The values on the way to the totals of these."""
        ends = [after for slot, (_, after) in self.totals.items() if slot in whole]
        return {slot for task in self.tasks for op in prune(task.operations, ends, False) for slot in op.outputs}

    def _block(self, whole: Slot, dimension: Any, slices: Slices) -> Slot:
        shape = (size // slices.count * slices.size if d == dimension else size for d, size in enumerate(whole.shape))
        block = Slot(tuple(shape), whole.dtype)
        self._shardings.copy(whole, block)
        self._shardings.shards.pop(block, None)
        self._shardings.rows[block] = dimension
        return block

    def _positions(self) -> dict[_Step, int]:
        """The turn of each step that has a stage. The turns sweep forward over the stages, then back, and so on."""
        count, made_in, found = self._options.pipeline, dict[Slot, int](), {}
        for step in self._work.steps:
            operation = step[0]
            turn = max((made_in[slot] for slot in operation.inputs if slot in made_in), default=None)
            if operation in self._stages and (turn is not None or operation in self._slicing.splits):
                later = itertools.count(max(turn or 0, count * operation.is_backward))
                turn = found[step] = next(own for own in later if self._stage_at(own) == self._stages[operation])
                made_in.update(dict.fromkeys(operation.outputs, turn))
        return found

    def _stage_at(self, turn: int) -> int:
        sweep, place = divmod(turn, self._options.pipeline)
        return self._options.pipeline - 1 - place if sweep % 2 else place

    def _with_sources(self, own: Collection[_Step], placed: Collection[_Step]) -> list[_Step]:
        """With the steps without a stage that these need."""
        wanted, needed, found = set(own), set[Form](), []
        for step in reversed(self._work.steps):
            if step in wanted or (step not in placed and not needed.isdisjoint(_outputs(step))):
                found.append(step)
                needed.update(form for slot, d in _inputs(step) for form in ((slot, d), (slot, None)))
        return found[::-1]

    def _needs(self, steps: Sequence[_Step]) -> list[Form]:
        """What they take from elsewhere. A block may be cut from a whole value."""
        there = {*self._work.given, *(form for step in self._work.steps for form in _outputs(step))}
        own = {form for step in steps for form in _outputs(step)}
        forms = (form if form in there else (form[0], None) for step in steps for form in _inputs(step))
        return [form for form in dict.fromkeys(forms) if form not in own]

    def _trace(self, steps: list[_Step], inputs: Sequence[Form], outputs: Sequence[Form]) -> list[Operation]:
        def run(ids: Any, *values: Any) -> list[Any]:
            return self._slicing.run(Work(steps), dict(zip(inputs, values, strict=True)), outputs, ids)

        operations, found = trace(run, [self.ids, *map(self.values.__getitem__, inputs)])
        for form, slot in zip(outputs, found, strict=True):
            operations.append(copy_of(slot))
            self.values[form] = operations[-1].outputs[0] if form in self._results and has_rows(form) else slot
            self._shardings.rows.update({self.values[form]: form[1]} if has_rows(form) else {})  # type: ignore[dict-item]
        return operations

    def _add_up(
        self, slot: Slot, part: Slot, like: Slot, keeps_parts: bool, earlier: Sequence[Operation]
    ) -> list[Operation]:
        def add(total: Any, own: Any) -> list[Any]:
            own = _in_parts(own, count=len(total)) if keeps_parts else own
            return [next_total(self._slicing, slot, total, own)]

        before, shardings = Slot(like.shape, like.dtype), self._shardings
        operations, (after,) = trace(add, [before, part])
        operations.append(copy_of(after))
        (after,) = operations[-1].outputs
        for own in (before, *(own for operation in operations for own in operation.outputs)):
            shardings.copy(like, own)
        sources = [op for op in prune(earlier, [part], False)[-2:] if op.name == "transpose"]
        for axis, known in shardings.model.items():
            known.update(carry_back(sources, {part: known[slot]}, shardings.divides([axis])) if slot in known else {})
        self.totals[slot] = before, after
        return operations

    def _connect(self) -> None:
        """Find each task's inputs and outputs, and drop what none needs."""
        wanted = {*(self.values[form] for form in self._results if has_rows(form))}
        wanted.update(after for _, after in self.totals.values())
        befores = {before for before, _ in self.totals.values()}
        given = {self.ids, *befores, *self.blocks.values()}
        made = {slot for task in self.tasks for operation in task.operations for slot in operation.outputs}
        for task in reversed(self.tasks):
            task.outputs = [slot for operation in task.operations for slot in operation.outputs if slot in wanted]
            task.operations = prune(task.operations, task.outputs)
            own = {slot for operation in task.operations for slot in operation.outputs}
            used = dict.fromkeys(slot for operation in task.operations for slot in operation.inputs if slot not in own)
            task.inputs = [slot for slot in used if slot in given or slot in made or slot in self._made]
            task.reuses = befores.intersection(task.inputs)
            wanted.update(task.inputs)

    def _spare_memory(self, tasks: Sequence[Task]) -> None:
        """Of a stage with one forward and one backward task, keep less between the two."""
        if [any(op.is_backward for op in task.operations) for task in tasks] != [False, True]:
            return
        forward, backward = tasks
        operations = [*forward.operations, *backward.operations]
        carry(operations, self._shardings.rows)
        waits = forward.stage < self._options.pipeline - 1
        if self._options.remat:
            inputs = [*forward.inputs, *(slot for slot in backward.inputs if slot not in forward.outputs)]
            graph = Graph(operations, [], [], inputs, [*forward.outputs, *backward.outputs])
            batch = [slot for slot in forward.inputs if slot in self._shardings.rows]
            backward.operations = [op for op in with_remat(graph, batch, waits).operations if op.is_backward]
        if waits:
            backward.operations = with_fewer_residuals(forward.operations, backward.operations)


def _inputs(step: _Step) -> list[Form]:
    return list(zip(step[0].inputs, step[1].operands, strict=True))


def _outputs(step: _Step) -> list[Form]:
    return list(zip(step[0].outputs, step[1].outputs, strict=True))


def _unstacked(slices: Slices, dimension: Any, *blocks: Any) -> list[Any]:
    return [slices.unstacked(jnp.stack(blocks), dimension)]


def _ended(slot: Slot, dimension: int | None, is_in_parts: bool, *values: Any) -> list[Any]:
    if has_rows((slot, dimension)):
        return [jnp.concatenate(values, dimension)]
    return [(values[0].sum(0) if is_in_parts else values[0]).astype(slot.dtype)]
