"""Repeat a micro-batch's tasks for all, with each sum over rows as a running total."""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, copy_of, trace
from instep.engine.graph import is_float
from instep.engine.passes.dimensions import carry
from instep.engine.passes.shardings import Shardings
from instep.engine.passes.slice_loops import Slices, first_total, has_rows
from instep.engine.passes.slicing import Slicing
from instep.engine.passes.splits import PART, REDUCTIONS
from instep.engine.pipeline.body import Body
from instep.engine.pipeline.schedule import one_forward_one_backward
from instep.engine.pipeline.tasks import Loop, Run
from instep.state.parallelism import Parallelism

import jax
import jax.numpy as jnp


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
            body = Body(self._slicing, work, forms, slices, self._stages, self._shardings, self._options, self._made)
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

    def _repeat(self, body: Body, slices: Slices, totals: dict[Slot, Slot], runs: list[Run]) -> list[dict[Slot, Slot]]:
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


def _unstacked(slices: Slices, dimension: Any, *blocks: Any) -> list[Any]:
    return [slices.unstacked(jnp.stack(blocks), dimension)]


def _ended(slot: Slot, dimension: int | None, is_in_parts: bool, *values: Any) -> list[Any]:
    if has_rows((slot, dimension)):
        return [jnp.concatenate(values, dimension)]
    return [(values[0].sum(0) if is_in_parts else values[0]).astype(slot.dtype)]
