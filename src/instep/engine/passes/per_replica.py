"""Run a trace of one device's work on every device, with the sums that are ready together in one collective."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.forms import Form, replay
from instep.engine.passes import stages
from instep.engine.passes.buffers import sum_in_buffers
from instep.engine.passes.gathers import GATHER, Gather, Sharder
from instep.engine.passes.variation import COLLECTIVES, settle
from instep.engine.replicas.backend import accumulator
from instep.engine.replicas.traced import AGREE, CHOOSE, ID, STACK, SUM
from instep.engine.tracing import Graph
from instep.state.mesh import AXIS, spec_for
from instep.state.replica_group import ReplicaGroup

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

_Replicas = frozenset[int] | None  # None is all of them


class EachReplica(Form):
    """`spread_arguments` and `spread_results` say which of them are stacked arrays, with a block on each device."""

    results_are_stacked = True

    def __init__(
        self, graph: Graph, group: ReplicaGroup, spread_arguments: Sequence[bool], spread_results: Sequence[bool]
    ) -> None:
        self._group = group
        stacked = [slot for slot, flag in zip(graph.arguments, spread_arguments, strict=True) if flag]
        self.graph, self._varying = settle(graph, stacked)
        for slot, flag in zip(self.graph.results, spread_results, strict=False):
            if slot in self._varying and not flag:
                raise RuntimeError(
                    "The function returns an array that a replica made and did not return. Return it from the "
                    "function that strategy.run calls, and use the result of strategy.run."
                )
        self._operations, self._outputs = self.graph.operations, self.graph.outputs
        self._sharded = {} if group.mesh.is_automatic else self.graph.sharded
        if self._sharded:
            totals = {op.outputs[0] for op in self._operations if op.name == SUM}
            sharder = Sharder(group.mesh, group.bucketing, self.needs_replicas, dict.fromkeys(self._varying, 0), totals)
            step = sharder.rewrite(self._operations, self._outputs, self._sharded, self.graph.whole)
            self._operations, self._outputs, self._sharded = step.operations, step.outputs, step.dimensions
        self._runs_on: dict[Operation, _Replicas] = {}
        self._assign_replicas()

    def is_spread(self, slot: Slot) -> bool:
        return slot in self._varying

    def needs_replicas(self, operation: Operation) -> bool:
        return operation.name in (*COLLECTIVES, GATHER) or super().needs_replicas(operation)

    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        if not self._sharded:
            return self._on_replicas(operations, inputs, outputs, values)

        def is_outside(operation: Operation) -> bool | None:
            """XLA partitions the work on sharded state, whatever an optimizer does with it."""
            if self.needs_replicas(operation):
                return False
            return any(slot in self._sharded for slot in operation.inputs) or (False if operation.has_effects else None)

        known = dict(zip(inputs, values, strict=True))
        for stage in stages.split(self._operations, inputs, self._outputs, is_outside):
            run = replay if stage.is_outside else self._on_replicas
            results = run(stage.operations, stage.inputs, stage.outputs, [known[slot] for slot in stage.inputs])
            known.update(zip(stage.outputs, results, strict=True))
        return [known.get(slot, slot.value) for slot in self._outputs]

    def _on_replicas(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])

        # No empty array enters or leaves, since one can crash the partitioner of JAX 0.11.
        given = {slot: value for slot, value in zip(inputs, values, strict=True) if 0 not in slot.shape}
        wanted = [slot for slot in outputs if 0 not in slot.shape]

        def on_device(*blocks: Any) -> list[Any]:
            for slot in (slot for slot in inputs if slot not in given):
                slot.value = jnp.zeros(slot.shape, slot.dtype)
            for slot, block in zip(given, blocks, strict=True):
                slot.value = block if slot in self._sharded else block.reshape(slot.shape)
            for runs, collectives in self._phases(operations):
                for replicas, work in runs:
                    self._run_on(replicas, work, uses)
                self._exchange(collectives)
            return [jnp.asarray(s.value)[None] if self.is_spread(s) and not s.shape else s.value for s in wanted]

        def specs(slots: Iterable[Slot]) -> list[PartitionSpec]:
            return [spec_for(0 if self.is_spread(slot) else self._sharded.get(slot)) for slot in slots]

        results = iter(self._group.mesh.map_replicas(on_device, specs(given), specs(wanted))(*given.values()))
        return [jnp.zeros(slot.shape, slot.dtype) if 0 in slot.shape else next(results) for slot in outputs]

    def _assign_replicas(self) -> None:
        """Where pieces differ in shape, each shape has operations of its own, which only its replicas need to run."""
        valid_on: dict[Slot, frozenset[int]] = {}
        workers = [device.process_index for device in self._group.devices]
        first_on_each_worker = frozenset(map(workers.index, workers))
        for operation in self._operations:
            known = [valid_on[slot] for slot in operation.inputs if slot in valid_on]
            is_joint = operation.name in (*COLLECTIVES, GATHER)
            replicas = frozenset.intersection(*known) if known and not is_joint else None
            if operation.name == CHOOSE:
                replicas = frozenset(replica for ids in operation.params["groups"] for replica in ids)
            elif operation.has_effects and not operation.outputs and self._varying.isdisjoint(operation.inputs):
                replicas = first_on_each_worker  # so that a shared value is printed once
            if replicas is not None and len(replicas) < self._group.size:
                valid_on.update(dict.fromkeys(operation.outputs, replicas))
                self._runs_on[operation] = None if operation.name == CHOOSE else replicas

    def _phases(
        self, operations: Sequence[Operation]
    ) -> list[tuple[list[tuple[_Replicas, list[Operation]]], list[Operation]]]:
        """Each phase does all the work that it can, and then every collective that has become possible."""
        work: dict[int, dict[tuple[int, _Replicas], list[Operation]]] = collections.defaultdict(dict)
        collectives: dict[int, list[Operation]] = collections.defaultdict(list)
        ready: dict[Slot, tuple[int, int, _Replicas]] = {}  # the phase, the turn in it, and who computes it
        last_effect: list[tuple[int, int, _Replicas]] = []
        for operation in operations:
            replicas = self._runs_on.get(operation)
            after = [ready[slot] for slot in operation.inputs if slot in ready] + last_effect * operation.has_effects
            phase, turn = max(((p, t + (theirs != replicas)) for p, t, theirs in after), default=(0, 0))
            if operation.name in COLLECTIVES:
                collectives[phase].append(operation)
                ready[operation.outputs[0]] = (phase + 1, 0, None)
                continue
            work[phase].setdefault((turn, replicas), []).append(operation)
            ready.update(dict.fromkeys(operation.outputs, (phase, turn, replicas)))
            if operation.has_effects:
                last_effect = [(phase, turn, replicas)]
        return [
            ([(key[1], work[phase][key]) for key in sorted(work[phase], key=lambda key: key[0])], collectives[phase])
            for phase in range(max([*work, *collectives], default=0) + 1)
        ]

    def _run_on(self, replicas: _Replicas, work: Sequence[Operation], uses: collections.Counter[Slot]) -> None:
        if replicas is None:
            for operation in work:
                self._run(operation)
            return
        inner_uses = collections.Counter(slot for operation in work for slot in operation.inputs)
        results = [slot for operation in work for slot in operation.outputs if uses[slot] > inner_uses[slot]]

        def compute() -> list[Any]:
            self._run_on(None, work, uses)
            return [slot.value for slot in results]

        values = jax.lax.cond(self._is_among(replicas), compute, lambda: [jnp.zeros(s.shape, s.dtype) for s in results])
        for slot, value in zip(results, values, strict=True):
            slot.value = value

    def _run(self, operation: Operation) -> None:
        if operation.name == ID:
            operation.outputs[0].value = jax.lax.axis_index(AXIS)
        elif operation.name == CHOOSE:
            operation.outputs[0].value = self._own(operation, others_give_zero=False)
        elif isinstance(operation, Gather):
            operation.run_on_device()
        else:
            operation.run()

    def _exchange(self, collectives: Sequence[Operation]) -> None:
        sums = collections.defaultdict(list)
        for operation in collectives:
            if operation.name == STACK:
                operation.outputs[0].value = jax.lax.all_gather(self._own(operation, others_give_zero=False), AXIS)
            else:
                sums[operation.params.get("bucketing") or self._group.bucketing].append(operation)
        for bucketing, operations in sums.items():
            parts = [self._own(operation, others_give_zero=True) for operation in operations]
            wide = [part.astype(accumulator(part.dtype)) for part in parts]
            dimensions = [self._sharded.get(operation.outputs[0]) for operation in operations]
            totals = sum_in_buffers(wide, self._group.mesh, bucketing, dimensions)
            for operation, total in zip(operations, totals, strict=True):
                count = sum(map(len, operation.params["groups"])) if operation.name == AGREE else 1
                operation.outputs[0].value = (total / count if count > 1 else total).astype(operation.outputs[0].dtype)

    def _own(self, marker: Operation, others_give_zero: bool) -> jax.Array:
        """The marker's input that belongs to this device's replica."""
        groups, values = marker.params["groups"], [jnp.asarray(slot.value) for slot in marker.inputs]
        choices = list(zip(groups, values, strict=True))
        is_whole = sum(map(len, groups)) == self._group.size
        own = jnp.zeros_like(values[0]) if others_give_zero and not is_whole else choices.pop()[1]
        for ids, value in choices:
            own = jnp.where(self._is_among(ids), value, own)
        return own

    def _is_among(self, replicas: Any) -> jax.Array:
        return jnp.asarray(np.isin(range(self._group.size), list(replicas)))[jax.lax.axis_index(AXIS)]
