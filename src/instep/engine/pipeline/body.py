"""Divide the work on one micro-batch into tasks, such as a stage's forward pass."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, copy_of, define_primitive, prune, trace
from instep.engine.graph import Graph, accumulator
from instep.engine.passes.dimensions import carry, carry_back
from instep.engine.passes.loops import IN_PARTS
from instep.engine.passes.remat import with_remat
from instep.engine.passes.shardings import Shardings
from instep.engine.passes.slice_loops import Slices, has_rows, next_total
from instep.engine.passes.slicing import Form, Slicing, Work
from instep.engine.passes.splits import Split
from instep.engine.pipeline.residuals import with_fewer_residuals
from instep.engine.pipeline.tasks import Task
from instep.state.parallelism import Parallelism

import jax.numpy as jnp

_in_parts = define_primitive(IN_PARTS, lambda value, count: ((count, *value.shape), accumulator(value.dtype)))
_Step = tuple[Operation, Split]


class Body:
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
