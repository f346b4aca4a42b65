"""A step's operations with its loops opened, and what each value is: rows, a sum over rows, or made of state."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, trace
from instep.engine.graph import Graph, sources_of
from instep.engine.passes.dimensions import Dimensions, carry, carry_back, follow_rows, touches
from instep.engine.passes.remat import learned_from
from instep.engine.passes.scheduling import phases
from instep.tools.planning.blueprint import Blueprint

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun


class Flow:
    """A loop stands in it as one turn. `graph` is the blueprint's, or what a pass has made of that."""

    def __init__(self, blueprint: Blueprint, graph: Graph) -> None:
        self.blueprint, self.graph = blueprint, graph
        self.repeats: dict[Operation, int] = {}
        self.loops: dict[Slot, Operation] = {}  # by each of their results
        self.operations = list(self._opened(graph.operations, 1))
        self.of_state = self._made_of_state()
        self.learned = learned_from(dataclasses.replace(graph, operations=self.operations), blueprint.batch)
        self.rows = self._follow_rows()
        self.feeds_rows = sources_of(self.operations, self.has_rows)
        found = phases(
            self.operations, lambda own: [s for s in own.outputs if s not in self.rows and self.has_rows(own)]
        )
        self.phase = {operation: number for number, own in enumerate(found) for operation in own}
        # What rows need of weights that have met a sum over rows, as in batch normalisation.
        self.late: set[Slot] = set()
        for operation in (own for own in self.operations if not self.has_rows(own)):
            if any(slot in self.of_state for slot in operation.inputs):
                late = [slot for slot in operation.outputs if slot in self.feeds_rows and slot not in self.of_state]
                self.late.update(slot for slot in late if size_of(slot) > 1)
                self.of_state |= self.late.intersection(late)

    def has_rows(self, operation: Operation) -> bool:
        """Whether it reads or makes any."""
        return touches(operation, self.rows)

    def _made_of_state(self) -> set[Slot]:
        """The large weights, and what is computed from them alone without growing."""
        found = {weight.slot for weight in self.blueprint.weights if weight.is_shardable}
        from_batch = set(self.blueprint.batch)
        for operation in self.operations:
            if not from_batch.isdisjoint(operation.inputs):
                from_batch.update(operation.outputs)
            elif sizes := [size_of(slot) for slot in operation.inputs if slot in found]:
                found.update(slot for slot in operation.outputs if 1 < size_of(slot) <= sum(sizes) and slot.shape)
        return found

    def _follow_rows(self) -> Dimensions:
        """XLA also divides what does not come from the batch but only meets it, such as a dropout's mask."""
        inputs, count = {*self.graph.inputs, *self.of_state}, self.blueprint.rows

        def accepts(slot: Slot, dimension: int) -> bool:
            return slot not in inputs and not slot.shape[dimension] % count

        rows = follow_rows(self.operations, self.blueprint.batch)
        for _ in range(2 * (count > 1)):
            carry(self.operations, carry_back(self.operations, rows, accepts))
        return rows

    def _opened(self, operations: Sequence[Operation], times: int) -> Iterator[Operation]:
        for operation in operations:
            if operation.name not in ("scan", "while", "cond"):
                self.repeats[operation] = times
                yield operation
                continue
            inner, results = trace(functools.partial(_one_turn, operation), operation.inputs)
            renamed = dict(zip(results, operation.outputs, strict=True))
            last = [own for own in inner if own.outputs[0] in renamed]
            body = [dataclasses.replace(own, is_backward=operation.is_backward) for own in inner if own not in last]
            yield from self._opened(body, times * operation.params.get("length", 1))
            self.loops.update(dict.fromkeys(operation.outputs, operation))
            ends = [dataclasses.replace(own, outputs=[renamed[own.outputs[0]]]) for own in last]
            yield from self._opened(ends, times)


def size_of(slot: Slot) -> int:
    """Its elements."""
    return int(slot.nbytes // max(getattr(slot.dtype, "itemsize", 1), 1))


def _one_turn(operation: Operation, *values: Any) -> list[Any]:
    """Of a branch that is the longest, and a `while` counts once. Each result comes from an operation of its own."""
    params = operation.params
    if operation.name == "cond":
        results = jaxpr_as_fun(max(params["branches"], key=lambda branch: len(branch.eqns)))(*values[1:])
    elif operation.name == "while":
        results = jaxpr_as_fun(params["body_jaxpr"])(*values[params["cond_nconsts"] :])
    else:
        fixed = sum(operation.loop_counts)
        results = jaxpr_as_fun(params["jaxpr"])(*values[:fixed], *(own[0] for own in values[fixed:]))
    return [
        jnp.copy(result) if jnp.shape(result) == slot.shape else jax.lax.broadcast(result, slot.shape[:1])
        for result, slot in zip(results, operation.outputs, strict=True)
    ]
