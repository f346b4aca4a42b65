"""Find which values of a trace differ between the replicas, and settle each demand that they agree."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.base.errors import InputError
from instep.engine.graph import Graph
from instep.engine.replicas.merging import would_differ
from instep.engine.replicas.traced import AGREE, CHOOSE, ID, STACK, SUM
from instep.state.exchange import checksum

import numpy as np

COLLECTIVES = (SUM, STACK, AGREE)


def settle(graph: Graph, spread_inputs: Sequence[Slot]) -> tuple[Graph, set[Slot]]:
    """The graph without the agreements that hold by construction, and its values that may differ between replicas."""
    varying, expressions = set(spread_inputs), _Expressions()
    aliases: dict[Slot, Slot] = {}
    operations = []
    for traced in graph.operations:
        inputs = [aliases.get(slot, slot) for slot in traced.inputs]
        operation = dataclasses.replace(traced, inputs=inputs)
        varies = not varying.isdisjoint(inputs)
        if operation.name == AGREE:
            if not varies and expressions.are_alike(inputs):
                aliases[operation.outputs[0]] = inputs[0]
                continue
            if operation.params["complaint"]:
                raise InputError(operation.params["complaint"])
        elif operation.name in (ID, CHOOSE) or (varies and operation.name not in COLLECTIVES):
            varying.update(operation.outputs)
        elif operation.name not in COLLECTIVES:
            expressions.note(operation)
        operations.append(operation)
    outputs = [aliases.get(slot, slot) for slot in graph.outputs]
    for variable, slot in zip(graph.written, outputs, strict=False):
        if slot in varying:
            raise InputError(would_differ(variable))
    return graph.with_operations(operations, outputs), varying


def sources_of_state(graph: Graph, needs_replicas: Callable[[Operation], bool]) -> list[Slot]:
    """The inputs and constants that reach a variable without the replicas' help."""
    needed = dict.fromkeys(graph.outputs[: len(graph.written)])
    for operation in reversed(graph.operations):
        if any(slot in needed for slot in operation.outputs):
            for slot in operation.outputs:
                needed.pop(slot, None)
            if not needs_replicas(operation):
                needed.update(dict.fromkeys(operation.inputs))
    return list(needed)


class _Expressions:
    """Tells whether several passes through the user's code computed a value in the same way."""

    def __init__(self) -> None:
        self._pending: list[Operation] = []
        self._numbers: dict[Slot, int] = {}
        self._known: dict[Hashable, int] = {}

    def note(self, operation: Operation) -> None:
        self._pending.append(operation)

    def are_alike(self, slots: Sequence[Slot]) -> bool:
        if len(set(slots)) == 1:
            return True
        for operation in self._pending:
            expression = (operation.name, str(operation.params), *map(self._number, operation.inputs))
            for position, output in enumerate(operation.outputs):
                self._numbers[output] = self._known.setdefault((expression, position), len(self._known))
        self._pending.clear()
        return len(set(map(self._number, slots))) == 1

    def _number(self, slot: Slot) -> int:
        if slot not in self._numbers:
            self._numbers[slot] = self._known.setdefault(constant_key(slot) or slot, len(self._known))
        return self._numbers[slot]


def constant_key(slot: Slot) -> tuple[Any, ...] | None:
    """What identifies a constant by its content. None means that the slot is no constant."""
    try:
        return None if slot.value is None else (str(slot.dtype), slot.shape, checksum(np.asarray(slot.value)))
    except TypeError:  # a random key, or an array that an earlier replay left behind
        return None
