"""Keep the activations between blocks, and compute those within a block again when its backward pass begins.

The blocks come from the graph and not from the model's layers: they end where few values cross, as on a transformer's
residual stream. The same operations run on the same values, random draws too, so no number changes.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, barrier
from instep.base.host_arrays import is_typed_key
from instep.engine.graph import Graph
from instep.engine.passes.dimensions import follow_rows
from instep.engine.passes.variation import COLLECTIVES
from instep.engine.replicas.traced import CHOOSE, ID, JOIN

import jax.numpy as jnp
import numpy as np

_SMALL = 64  # bytes, such as a seed's
_ONCE = {*COLLECTIVES, CHOOSE, ID, JOIN}
_SLACK = 1.25  # A shorter block gathers fewer weights at once, which is worth this much more memory for activations.


def with_remat(graph: Graph, batches: Iterable[Slot], waits: bool = False) -> Graph:
    """Rows lead each of `batches`. Unless the backward pass `waits` for other work, the last block is kept."""
    rewrite = _Rewrite(graph, list(batches), waits)
    for is_backward, run in itertools.groupby(graph.operations, lambda operation: operation.is_backward):
        (rewrite.backward if is_backward else rewrite.forward)(list(run))
    return graph.with_operations(rewrite.operations, graph.outputs)


def learned_from(graph: Graph, batches: Iterable[Slot]) -> set[Slot]:
    """The values that depend on weights, which are any inputs of real numbers other than the batches."""
    found = {slot for slot in set(graph.inputs) - set(batches) if jnp.issubdtype(slot.dtype, jnp.inexact)}
    for operation in graph.operations:
        if not found.isdisjoint(operation.inputs):
            found.update(operation.outputs)
    return found


class _Rewrite:
    def __init__(self, graph: Graph, batches: Sequence[Slot], waits: bool) -> None:
        self.operations: list[Operation] = []
        self._waits = waits
        self._rows, self._learned = follow_rows(graph.operations, batches), learned_from(graph, batches)
        self._from_data = set(batches)
        for operation in graph.operations:
            self._from_data.update(() if self._from_data.isdisjoint(operation.inputs) else operation.outputs)
        self._order = {operation: number for number, operation in enumerate(graph.operations)}
        self._makers: dict[Slot, Operation] = {}  # of the values that may be computed again
        self._blocks: dict[Slot, list[Slot]] = {}  # for each value that is dropped, those that are dropped with it
        self._again: dict[Slot, Slot] = {}
        # Replicas whose pieces differ in shape have operations of their own, which must not wait for each other.
        self._owners: dict[Slot, Any] = {}
        for operation in (own for own in graph.operations if own.name not in COLLECTIVES):
            owner = next(filter(None, map(self._owners.get, operation.inputs)), None)
            self._owners.update(
                dict.fromkeys(operation.outputs, operation.params["groups"] if operation.name == CHOOSE else owner)
            )
        self._gradients: dict[Slot, None] = {}  # of the rows, as far as the backward pass has yet to use them
        self._last_users = {slot: op for op in graph.operations if op.is_backward for slot in op.inputs}

    def forward(self, operations: Sequence[Operation]) -> None:
        self.operations += operations
        activations = self._learned & self._from_data
        last_use = {slot: n for n, operation in enumerate(operations) for slot in operation.inputs}
        crossing, saved = np.zeros(len(operations) + 1), np.zeros(len(operations) + 1)
        for number, operation in enumerate(operations):
            for slot in operation.outputs:
                saved[number + 1] += slot.nbytes * (slot in self._last_users and slot in self._rows)
                if slot in activations and slot in last_use:
                    crossing[number + 1] += slot.nbytes
                    crossing[last_use[slot] + 1] -= slot.nbytes
        ends = _ends(crossing.cumsum(), saved.cumsum())
        for start, end in itertools.pairwise([0, *ends, *[len(operations)] * self._waits]):
            dropped: dict[Any, list[Slot]] = collections.defaultdict(list)
            for operation in operations[start:end]:
                for slot in () if operation.has_effects or operation.name in _ONCE else operation.outputs:
                    is_mask = slot not in self._learned and (slot.nbytes > _SMALL or is_typed_key(slot))
                    if is_mask or (slot in activations and last_use.get(slot, 0) < end):
                        self._makers[slot] = operation
                        dropped[self._owners.get(slot)] += [slot] * (slot in self._last_users)
            self._blocks.update((slot, own) for own in dropped.values() for slot in own)

    def backward(self, operations: Sequence[Operation]) -> None:
        for operation in operations:
            for slot in operation.inputs:
                if slot in self._blocks and slot not in self._again:
                    self._compute_again(self._blocks[slot])
            inputs = [self._again.get(slot, slot) for slot in operation.inputs]
            self.operations.append(dataclasses.replace(operation, inputs=inputs))
            self._gradients = {slot: None for slot in self._gradients if self._last_users[slot] is not operation}
            self._gradients.update((s, None) for s in operation.outputs if s in self._rows and s in self._last_users)

    def _compute_again(self, dropped: Sequence[Slot]) -> None:
        needed, pending = set[Operation](), list(dropped)
        while pending:
            if (maker := self._makers.get(pending.pop())) is not None and maker not in needed:
                needed.add(maker)
                pending += maker.inputs
        operations = sorted(needed, key=self._order.__getitem__)
        sources = dict.fromkeys(slot for operation in operations for slot in operation.inputs)
        is_weight = self._learned - self._from_data
        kept = [slot for slot in sources if slot not in self._makers and slot not in is_weight and slot.value is None]
        # The barrier keeps XLA from using the first results, and from beginning before the gradient has come this far.
        gradients = [slot for slot in self._gradients if self._owners.get(slot) == self._owners.get(dropped[0])]
        start = barrier([*kept, *(self._again.get(slot, slot) for slot in gradients)])
        start.is_backward = True
        own = dict(zip(kept, start.outputs, strict=False))
        self._again.update(zip(gradients, start.outputs[len(kept) :], strict=True))
        self.operations += [start] * bool(start.inputs)
        for operation in operations:
            inputs = [own.get(slot, slot) for slot in operation.inputs]
            outputs = [Slot(slot.shape, slot.dtype) for slot in operation.outputs]
            own.update(zip(operation.outputs, outputs, strict=True))
            self.operations.append(dataclasses.replace(operation, inputs=inputs, outputs=outputs, is_backward=True))
        self._again.update((slot, own[slot]) for slot in dropped)


def _ends(crossing: np.ndarray, saved: np.ndarray) -> list[int]:
    """Where the blocks end, but for the last. Before each operation, so many bytes cross and have been saved."""
    if not saved[-1]:
        return []
    choices: list[tuple[float, list[int]]] = []
    for most in saved[-1] * 0.9 ** np.arange(64):
        ends, start, kept, peak = [], 0, 0.0, 0.0
        while (limit := int(np.searchsorted(saved, saved[start] + most, "right"))) < len(saved):
            # The latest of the narrowest places, once the block has some of what it may hold.
            first = min(int(np.searchsorted(saved, saved[start] + most / 4, "right")), limit)
            window = crossing[max(first, start + 1) : limit + 1]
            end = limit - int(np.argmin(window[::-1]))
            peak, kept = max(peak, kept + saved[end] - saved[start]), kept + crossing[end]
            ends.append(start := end)
        choices.append((max(peak, kept + saved[-1] - saved[start]), ends))
    least = min(peak for peak, _ in choices)
    return max((ends for peak, ends in choices if peak <= _SLACK * least), key=len)
