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
from instep.engine.graph import Graph, accumulator
from instep.engine.passes.loops import MICRO_BATCHES
from instep.engine.passes.remat import learned_from
from instep.engine.passes.slicing import Form, Slicing
from instep.engine.passes.splits import PART, REDUCTIONS
from instep.engine.replicas.traced import CHOOSE, JOIN

import jax
import jax.numpy as jnp
import numpy as np

_COMBINE: dict[Any, Any] = {
    "max": jnp.maximum,
    "min": jnp.minimum,
    "prod": jnp.multiply,
    "and": jnp.bitwise_and,
    "or": jnp.bitwise_or,
}


def with_micro_batches(graph: Graph, batches: Collection[Slot], replicas: int, most: int) -> Graph:
    """`batches` are the arguments that hold the replicas' pieces, of which each is to take `most` rows at a time."""
    blocks = {*batches, *(op.outputs[0] for op in graph.operations if op.name == "slice" and op.inputs[0] in batches)}
    kinds = collections.defaultdict(list)
    for operation in graph.operations:
        if operation.name in (JOIN, CHOOSE) and operation.outputs[0].shape and blocks.issuperset(operation.inputs):
            rows, at_once = operation.outputs[0].shape[0], most * (replicas if operation.name == JOIN else 1)
            kinds[rows, at_once, operation.params.get("groups")].append(operation.outputs[0])
    for slot in batches if replicas == 1 and not kinds else ():  # One replica's batch may come as an ordinary array.
        kinds[slot.shape[0], most, None].append(slot)
    for (rows, at_once, _), slots in kinds.items():
        if rows > at_once:
            graph = _in_slices(graph, slots, at_once, learned_from(graph, batches))
    return graph


def _in_slices(graph: Graph, batch: Sequence[Slot], at_once: int, learned: set[Slot]) -> Graph:
    count = batch[0].shape[0]
    slicing = Slicing(graph.operations, graph.outputs, dict.fromkeys(batch, 0), count)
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
    operations: dict[Operation, None] = {}
    done: dict[Slot, Slot] = {}
    for results in reversed(loops):
        if results := [slot for slot in results if slot not in done]:
            loop = _Loop(slicing, results, count, at_once)
            own, outputs = trace(loop.run, loop.inputs)
            operations.update(dict.fromkeys([*prune(outside, loop.inputs, effects=False), *own]))
            done.update(zip(results, outputs, strict=True))
    operations.update(dict.fromkeys(outside))
    renamed = [dataclasses.replace(op, inputs=[done.get(slot, slot) for slot in op.inputs]) for op in operations]
    graph = dataclasses.replace(graph, gradients=frozenset(done.get(slot, slot) for slot in graph.gradients))
    return graph.with_operations(renamed, [done.get(slot, slot) for slot in graph.outputs])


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
        raise InputError(
            f"micro_batch cannot run this step in slices, because its rows interact{culprit.place} "
            f"({culprit.name}), as in batch normalisation or a contrastive loss, or are joined or reordered there in a "
            "way that cannot be followed. Leave micro_batch out, "
            "and save memory with remat=True or shard=; or use a layer that treats each row by itself, such as "
            "LayerNormalization or GroupNormalization."
        )


class _Loop:
    """The slices' rows are evenly spaced, so that each replica's come from its own. Those left over go first."""

    def __init__(self, slicing: Slicing, results: Sequence[Slot], count: int, at_once: int) -> None:
        self._slicing, self._count, self._at_once = slicing, count, at_once
        self._results: list[Form] = [(slot, slicing.rows.get(slot)) for slot in results]
        self._work = slicing.work_for(self._results)
        self.inputs = list(dict.fromkeys(slot for slot, _ in self._work.given))

    def run(self, *values: Any) -> list[Any]:
        turns, left = divmod(self._count, self._at_once)
        wholes = dict(zip(self.inputs, values, strict=True))
        totals = {slot: self._start(slot) for slot, dimension in self._results if dimension in (PART, None)}
        rows: dict[Slot, list[Any]] = collections.defaultdict(list)
        for start, size, length in [(self._count - left, left, 1)] * bool(left) + [(0, self._at_once, turns)]:
            state, stacked = self._scan(wholes, list(totals.values()), start, size, length)
            totals = dict(zip(totals, state, strict=True))
            for (slot, dimension), value in zip(filter(_has_rows, self._results), stacked, strict=True):
                rows[slot].insert(0, _unstacked(value, dimension, size))
        return [
            totals[slot].astype(slot.dtype) if slot in totals else jnp.concatenate(rows[slot], dimension)
            for slot, dimension in self._results
        ]

    def _scan(self, wholes: dict[Slot, Any], state: list[Any], start: int, size: int, length: int) -> Any:
        def stacked(whole: Any, dimension: Any) -> Any:
            each = whole.shape[dimension] // self._count
            own = jax.lax.slice_in_dim(whole, start * each, (start + size * length) * each, axis=dimension)
            before, after = own.shape[:dimension], own.shape[dimension + 1 :]
            own = jnp.moveaxis(own.reshape(*before, size, length, each, *after), dimension + 1, 0)
            return own.reshape(length, *before, size * each, *after)

        forms = [form for form in self._work.given if _has_rows(form)]

        def turn(state: list[Any], items: Any) -> tuple[list[Any], list[Any]]:
            given: dict[Form, Any] = {(slot, None): value for slot, value in wholes.items()}
            given.update(zip(forms, items[1], strict=True))
            found = list(zip(self._results, self._slicing.run(self._work, given, self._results, items[0]), strict=True))
            parts = [(form, value) for form, value in found if not _has_rows(form)]
            totals = [self._combine(*form, total, part) for (form, part), total in zip(parts, state, strict=True)]
            return totals, [value for form, value in found if _has_rows(form)]

        ids = np.arange(start, start + size * length, dtype="int32").reshape(size, length).T
        with jax.named_scope(MICRO_BATCHES):
            return jax.lax.scan(turn, state, (ids, [stacked(wholes[slot], d) for slot, d in forms]))

    def _start(self, slot: Slot) -> jax.Array:
        how, is_part = REDUCTIONS.get(self._slicing.makers[slot].name), slot in self._slicing.rows
        if how is None or not is_part:
            return jnp.zeros(slot.shape, accumulator(slot.dtype) if is_part else slot.dtype)
        nothing = jnp.zeros((0, *slot.shape), slot.dtype)
        return getattr(jax.lax, f"reduce_{how}")(nothing, (0,))  # type: ignore[no-any-return]

    def _combine(self, slot: Slot, dimension: int | None, total: Any, part: Any) -> Any:
        if dimension is None:  # It is the same in each slice.
            return jnp.asarray(part, total.dtype)
        return _COMBINE.get(REDUCTIONS.get(self._slicing.makers[slot].name), jnp.add)(total, part.astype(total.dtype))


def _has_rows(form: Form) -> bool:
    return form[1] not in (None, PART)


def _unstacked(value: jax.Array, dimension: Any, size: int) -> jax.Array:
    before, after = value.shape[1 : dimension + 1], value.shape[dimension + 2 :]
    each = value.shape[dimension + 1] // size
    own = jnp.moveaxis(value.reshape(len(value), *before, size, each, *after), 0, dimension + 1)
    return own.reshape(*before, size * len(value) * each, *after)
