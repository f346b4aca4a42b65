"""Run a graph on sharded state, and likewise the body of each loop that could not hold its weights whole.

Such a loop runs over stacked layers or micro-batches. It gathers within each turn, and its sums leave as shards.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, body_of, prune
from instep.engine.graph import Graph, replay
from instep.engine.passes.bucketing import run_bucketed, totals_in
from instep.engine.passes.buffers import BUCKET_BYTES
from instep.engine.passes.dimensions import carry
from instep.engine.passes.gathering import ShardedLoop, with_gathers
from instep.engine.passes.loops import inside, is_micro_batches
from instep.engine.passes.shardings import Shardings, given
from instep.state.options import Bucketing
from instep.state.sharding.sharded_state import dimension_for

import jax


def run_sharded(graph: Graph, shardings: Shardings, bucketing: Bucketing) -> list[Any]:
    """Under `jax.jit`, the outputs for the values that the inputs' slots have."""
    if known := given(graph, shardings.mesh.shard_group.cutting_axes):
        operations, totals = [], set[Slot]()
        for operation in graph.operations:
            if not shardings.has_rows(operation) or operation.name == "optimization_barrier":
                carry([operation], known)
            elif (first := _first_in_shards(operation, known)) is not None:
                operation = _Loop(operation, first, shardings, bucketing, graph.gradients).operation
                totals.update(slot for slot in operation.outputs if slot not in shardings.rows)
                carry([operation], known, lambda slot, _: slot not in shardings.rows)
            operations.append(operation)
        totals |= totals_in(operations, shardings)
        graph = dataclasses.replace(graph, operations=operations)
        graph = with_gathers(graph, shardings, bucketing, totals, shardings.has_rows)
    run_bucketed(graph, shardings, bucketing)
    return [slot.value for slot in graph.outputs]


def _first_in_shards(operation: Operation, shards: dict[Slot, int]) -> int | None:
    """From which input on a loop takes shards. A recurrent kernel is gathered once, as is what fits a bucket."""
    if operation.name != "scan" or operation.has_effects:
        return None
    first = 0 if is_micro_batches(operation) else operation.loop_counts[0]
    return first if sum(slot.nbytes for slot in operation.inputs[first:] if slot in shards) > BUCKET_BYTES else None


class _Loop:
    def __init__(
        self, scan: Operation, first: int, outer: Shardings, bucketing: Bucketing, gradients: Collection[Slot]
    ) -> None:
        self._gradients = gradients
        self._scan, self._first, self._outer, self._bucketing = scan, first, outer, bucketing
        self._constants, self._carries = scan.loop_counts
        self.operation = ShardedLoop(scan.equation, scan.inputs, scan.outputs, scan.name, self._run, first)

    def _run(self, *values: Any) -> list[Any]:
        scan, constants, carries = self._scan, self._constants, self._carries
        inputs, operations, outputs = body_of(scan.params["jaxpr"])
        inner, stacked = inside(scan, inputs, operations, outputs, self._outer), constants + carries
        # What is carried lies as it does at the end.
        sources = [*scan.inputs[:constants], *scan.outputs[:carries], *scan.inputs[stacked:]]
        taken = [(own, source, n >= stacked) for n, (own, source) in enumerate(zip(inputs, sources, strict=True))]
        made = [(own, total, n >= carries) for n, (own, total) in enumerate(zip(outputs, scan.outputs, strict=True))]
        shardings = {own[0]: found for own in taken[self._first :] if (found := self._sharding(*own, inner))}
        targets = {n: found for n, own in enumerate(made) if (found := self._sharding(*own, inner))}
        gradients = [own for own, total, _ in made if total in self._gradients]
        sums = frozenset(slot for op in prune(operations, gradients, effects=False) for slot in op.outputs)
        body = Graph(operations, [], [], inputs, outputs, shardings, targets, sums)
        inner.note_padding(body)

        def turn(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            replay((), inputs, (), [*values[:constants], *_placed(state, inputs[constants:stacked], shardings), *items])
            own = dataclasses.replace(inner, rows=dict(inner.rows), shards={})
            results = _placed(run_sharded(body, own, self._bucketing), range(len(outputs)), targets)
            return results[:carries], results[carries:]

        items = _placed(values[stacked:], inputs[stacked:], {slot: _stacked(own) for slot, own in shardings.items()})
        params = scan.params
        state, results = jax.lax.scan(
            turn, list(values[constants:stacked]), items, params["length"], params["reverse"], params["unroll"]
        )
        return [*state, *results]

    def _sharding(self, own: Slot, outside: Slot, is_stacked: bool, inner: Shardings) -> Any:
        """Shards that are whole layers are cut anew, within each layer."""
        group, dimension = inner.mesh.shard_group, self._outer.shards.get(outside)
        cut = inner.cut(own)
        if dimension is not None and (dimension := dimension - is_stacked) < 0:
            dimension = dimension_for([0 if d in cut.values() else n for d, n in enumerate(own.shape)], group.replicas)
        return None if dimension is None else jax.NamedSharding(group.jax_mesh, group.spec(dimension, cut))


def _stacked(sharding: Any) -> Any:
    return jax.NamedSharding(sharding.mesh, jax.P(None, *sharding.spec))


def _placed(values: Sequence[Any], keys: Sequence[Any], shardings: dict[Any, Any]) -> list[Any]:
    pairs = zip(values, map(shardings.get, keys), strict=True)
    return [value if own is None else jax.lax.with_sharding_constraint(value, own) for value, own in pairs]
