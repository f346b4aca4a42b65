"""Run a step's work on rows in a loop over slices of the batch, and the rest once.

The step was traced on the whole batch, so its divisors and its random draws are the whole batch's. Sums over rows add
up across the slices. Where work on rows needs such a sum, as a gradient needs the count of tokens, an earlier loop
computes that sum alone.
"""

import collections
import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, prune, trace
from instep.base.errors import InputError
from instep.engine.graph import Graph, renamed
from instep.engine.passes.loops import MICRO_BATCHES
from instep.engine.passes.remat import learned_from
from instep.engine.passes.slice_loops import SliceLoop
from instep.engine.passes.slicing import Slicing
from instep.engine.passes.splits import PART
from instep.engine.replicas.traced import CHOOSE, JOIN


class Interaction(InputError):
    """A step cannot run in slices."""

    def __init__(self, culprit: Operation) -> None:
        self.cause = (
            f"its rows interact{culprit.place} ({culprit.name}), as in batch normalisation or a contrastive loss, or "
            "are joined or reordered there in a way that cannot be followed"
        )
        super().__init__(
            f"micro_batch cannot run this step in slices, because {self.cause}. Leave micro_batch out, and save memory "
            "with remat=True or shard=; or use a layer that treats each row by itself, such as LayerNormalization or "
            "GroupNormalization."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return InputError, self.args


def with_micro_batches(graph: Graph, batches: Collection[Slot], replicas: int, most: int) -> Graph:
    """`batches` are the arguments that hold the replicas' pieces, of which each is to take `most` rows at a time."""
    for slots, sharing in batches_in(graph, batches, replicas):
        if slots[0].shape[0] > most * sharing:
            graph = _in_slices(graph, slots, most * sharing, learned_from(graph, batches))
    return graph


def batches_in(graph: Graph, batches: Collection[Slot], replicas: int) -> list[tuple[list[Slot], int]]:
    """The values that the step takes for its batch, by their number of rows, and how many replicas share each."""
    blocks = {*batches, *(op.outputs[0] for op in graph.operations if op.name == "slice" and op.inputs[0] in batches)}
    kinds = collections.defaultdict(list)
    for operation in graph.operations:
        if operation.name in (JOIN, CHOOSE) and operation.outputs[0].shape and blocks.issuperset(operation.inputs):
            rows, sharing = operation.outputs[0].shape[0], replicas if operation.name == JOIN else 1
            kinds[rows, sharing, operation.params.get("groups")].append(operation.outputs[0])
    for slot in batches if replicas == 1 and not kinds else ():  # One replica's batch may come as an ordinary array.
        kinds[slot.shape[0], 1, None].append(slot)
    return [(slots, sharing) for (_, sharing, _), slots in kinds.items()]


def loops_of(graph: Graph, slicing: Slicing, learned: set[Slot]) -> list[list[Slot]]:
    """The results of each loop over the slices, in order."""
    outside = [operation for operation in graph.operations if operation not in slicing.splits]

    def made_in_slices(wanted: Sequence[Slot], effects: bool) -> list[Slot]:
        used = (slot for operation in prune(outside, wanted, effects) for slot in operation.inputs)
        return list(filter(slicing.is_made_in_slices, dict.fromkeys([*wanted, *used])))

    # Each result comes from the last loop that can give it, so that the forward pass need not run twice.
    loops = [made_in_slices(graph.outputs, effects=True)]
    while loops[-1]:
        given = slicing.work_for((slot, slicing.rows.get(slot)) for slot in loops[-1]).given
        loops.append(made_in_slices([slot for slot, _ in given], effects=False))
        if len(loops) == 2:
            _refuse_interaction(graph, slicing, learned, prune(graph.operations, [s for s, _ in given], effects=False))
    found: list[list[Slot]] = []
    for results in reversed(loops):
        done = {slot for earlier in found for slot in earlier}
        found.append([slot for slot in results if slot not in done])
    return list(filter(None, found))


def _in_slices(graph: Graph, batch: Sequence[Slot], at_once: int, learned: set[Slot]) -> Graph:
    count = batch[0].shape[0]
    slicing = Slicing(graph.operations, graph.outputs, dict.fromkeys(batch, 0), count)
    outside = [operation for operation in graph.operations if operation not in slicing.splits]
    operations: dict[Operation, None] = {}
    done: dict[Slot, Slot] = {}
    for results in loops_of(graph, slicing, learned):
        loop = SliceLoop(slicing, results, count, at_once, MICRO_BATCHES)
        own, outputs = trace(loop.run, loop.inputs)
        operations.update(dict.fromkeys([*prune(outside, loop.inputs, effects=False), *own]))
        done.update(zip(results, outputs, strict=True))
    operations.update(dict.fromkeys(outside))
    graph = dataclasses.replace(graph, gradients=frozenset(done.get(slot, slot) for slot in graph.gradients))
    return graph.with_operations(renamed(operations, done), [done.get(slot, slot) for slot in graph.outputs])


def _refuse_interaction(graph: Graph, slicing: Slicing, learned: set[Slot], earlier: Sequence[Operation]) -> None:
    """Each such place would need one more pass over the batch, or all rows' activations at once."""
    needed, mixing = set(earlier), set(slicing.mixing)
    once = prune(
        [op for op in graph.operations if op not in slicing.splits], graph.outputs[: len(graph.written)], False
    )
    kept = {slot for operation in once for slot in operation.inputs}  # in variables, as moving statistics are
    culprit = next((op for op in slicing.mixing if op in needed and not learned.isdisjoint(op.inputs)), None)
    pooled: dict[Slot, Operation] = {}  # the values that follow from a sum over activations, and that sum
    for operation in (own for own in graph.operations if not own.is_backward and culprit is None):
        split, origin = slicing.splits.get(operation), next(filter(None, map(pooled.get, operation.inputs)), None)
        is_sum = operation in mixing or (split is not None and PART in split.outputs)
        if is_sum and not (kept.isdisjoint(operation.outputs) and learned.isdisjoint(operation.inputs)):
            origin = origin or operation
        elif split is not None and origin is not None:
            weights = (slot for slot in operation.inputs if slot in learned and slot not in pooled)
            culprit = origin if any(slicing.rows.get(slot) is None and slot.shape for slot in weights) else None
        pooled.update(dict.fromkeys(operation.outputs if origin else (), origin))  # type: ignore[arg-type]
    if culprit is not None:
        raise Interaction(culprit)
