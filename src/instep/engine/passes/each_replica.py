"""The partitioning mode of a step that calls `strategy.run`: each replica runs a graph of one replica's work."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, flatten
from instep.engine.graph import Graph, in_place_of, replay
from instep.engine.kernels.rewriting import with_kernels
from instep.engine.passes.dimensions import follow_rows
from instep.engine.passes.fences import GATHER, is_fence, run_after
from instep.engine.passes.gathering import Gather, with_gathers
from instep.engine.passes.global_batch import GlobalBatch
from instep.engine.passes.marked_sums import GRADIENTS, MarkedSums
from instep.engine.passes.overlap import Late, anchors_of
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.scheduling import phases, stages
from instep.engine.passes.shardings import Shardings, given
from instep.engine.passes.variation import COLLECTIVES, settle
from instep.engine.replicas.traced import AGREE, CHOOSE, ID, STACK, SUM
from instep.state.mesh import AXIS
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.padding import cropped
from instep.state.sharding.shards import pad_to_divide

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

_Replicas = frozenset[int] | None  # None is all of them


class EachReplica(Partitioner):
    """`spread_arguments` and `spread_results` say which of them are stacked arrays, with a block on each device."""

    results_are_stacked = True

    def __init__(
        self, graph: Graph, group: ReplicaGroup, spread_arguments: Sequence[bool], spread_results: Sequence[bool]
    ) -> None:
        self._group, self._mesh = group, group.mesh
        self._axes = AXIS if group.mesh.model_axes else group.mesh.data_axes
        stacked = [slot for slot, flag in zip(graph.arguments, spread_arguments, strict=True) if flag]
        self.graph, self._varying = settle(graph, stacked)
        for slot, flag in zip(self.graph.results, spread_results, strict=False):
            if slot in self._varying and not flag:
                raise RuntimeError(
                    "The function returns an array that a replica made and did not return. Return it from the "
                    "function that strategy.run calls, and use the result of strategy.run."
                )
        step, shardings = self.graph, Shardings(self._mesh, dict.fromkeys(self._varying, 0))
        if not self._mesh.model_axes and given(step, self._mesh.shard_group.cutting_axes):
            shardings.note_padding(step)
            totals = {operation.outputs[0] for operation in step.operations if operation.name == SUM}
            step = with_gathers(step, shardings, group.bucketing, totals, self.needs_replicas)
        self._operations, self._outputs, self._sharded = step.operations, step.outputs, shardings.shards
        self._rows = follow_rows(self.graph.operations, stacked)
        self._runs_on: dict[Operation, _Replicas] = {}
        self._assign_replicas()

    def is_spread(self, slot: Slot) -> bool:
        return slot in self._varying

    def needs_replicas(self, operation: Operation) -> bool:
        return operation.name in (*COLLECTIVES, GATHER) or super().needs_replicas(operation)

    def call(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        if self._mesh.model_axes:
            return self._as_global_batch(inputs, values)
        if not self._sharded:
            return self._on_replicas(operations, inputs, outputs, values)

        def is_outside(operation: Operation) -> bool | None:
            """XLA partitions the work on sharded state, whatever an optimizer does with it."""
            if self.needs_replicas(operation):
                return False
            return any(slot in self._sharded for slot in operation.inputs) or (False if operation.has_effects else None)

        known = dict(zip(inputs, values, strict=True))
        for stage in stages(self._operations, inputs, self._outputs, is_outside):
            run = replay if stage.is_outside else self._on_replicas
            results = run(stage.operations, stage.inputs, stage.outputs, [known[slot] for slot in stage.inputs])
            known.update(zip(stage.outputs, results, strict=True))
        return [known.get(slot, slot.value) for slot in self._outputs]

    def _as_global_batch(self, inputs: Sequence[Slot], values: Sequence[Any]) -> list[Any]:
        """Where a replica is several devices, the replicas become a dimension of one graph, as rows are."""
        graph, slots = self.graph, [Slot(value.shape, value.dtype) for value in values]
        traced = jax.make_jaxpr(lambda *own: self._on_replicas(graph.operations, inputs, graph.outputs, own))
        operations, outputs = flatten(with_kernels(traced(*values)), slots)
        shardings = {
            new: graph.shardings[old] for old, new in zip(inputs, slots, strict=True) if old in graph.shardings
        }
        whole = dataclasses.replace(graph, operations=operations, inputs=slots, outputs=outputs, shardings=shardings)
        gradients = frozenset(slot for op in operations if GRADIENTS in op.scope for slot in op.outputs)
        whole = dataclasses.replace(whole, gradients=gradients)
        batches = itertools.compress(slots, map(self.is_spread, inputs))
        return GlobalBatch(whole, self._group, batches).call(operations, slots, outputs, values)

    def _on_replicas(
        self, operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
    ) -> list[Any]:
        uses = collections.Counter([*outputs, *(slot for operation in operations for slot in operation.inputs)])

        # No empty array enters or leaves, since one can crash the partitioner of JAX 0.11.
        taken = {slot: value for slot, value in zip(inputs, values, strict=True) if 0 not in slot.shape}
        wanted = [slot for slot in outputs if 0 not in slot.shape]

        def on_device(*blocks: Any) -> list[Any]:
            for slot in (slot for slot in inputs if slot not in taken):
                slot.value = jnp.zeros(slot.shape, slot.dtype)
            for slot, block in zip(taken, blocks, strict=True):
                slot.value = block if slot in self._sharded else block.reshape(slot.shape)
            self._run_in_phases(operations, outputs, uses)
            return [jnp.asarray(s.value)[None] if self.is_spread(s) and not s.shape else s.value for s in wanted]

        def specs(slots: Iterable[Slot]) -> list[PartitionSpec]:
            group = self._mesh.shard_group
            return [self._mesh.spec(0) if self.is_spread(s) else group.spec(self._sharded.get(s)) for s in slots]

        mapped = self._mesh.map_devices(on_device, specs(taken), specs(wanted))
        if self._mesh.model_axes:
            mapped = self._vectorized(on_device, taken, wanted)
        pieces = self._mesh.shard_group.replicas
        padded = [pad_to_divide(v, self._sharded[s], pieces) if s in self._sharded else v for s, v in taken.items()]
        found = zip(mapped(*padded), wanted, strict=True)
        results = (cropped(value, slot.shape) if slot in self._sharded else value for value, slot in found)
        return [jnp.zeros(slot.shape, slot.dtype) if 0 in slot.shape else next(results) for slot in outputs]

    def _run_in_phases(
        self, operations: Sequence[Operation], outputs: Sequence[Slot], uses: collections.Counter[Slot]
    ) -> None:
        def totals(operation: Operation) -> list[Slot]:
            return operation.outputs * (operation.name in COLLECTIVES)

        def is_early(operation: Operation) -> bool:
            return self.needs_replicas(operation) or operation.has_effects or self._runs_on.get(operation) is not None

        late = Late(operations, outputs, is_early, self._run)
        early, markers = late.early, [operation for operation in late.early if operation.name in (SUM, AGREE)]
        buckets = MarkedSums(self._group, markers, late, self._sharded, self._own)
        anchors = {} if self._mesh.model_axes else anchors_of(early, self._rows)
        for phase in (found := phases(early, totals) or [[]]):
            sums = [operation for operation in phase if operation.name in (SUM, AGREE)]
            of_one_part = {op.inputs[0]: op for op in sums if len(op.inputs) == 1}  # These can leave early.
            for replicas, work in self._turns([op for op in phase if op.name not in COLLECTIVES]):
                if replicas is not None:
                    self._run_on(replicas, work, uses)
                for operation in work if replicas is None else ():
                    if operation in anchors:
                        buckets.pass_anchor(anchors[operation], anchors[operation].nbytes)
                    if is_fence(operation) and not isinstance(operation, Gather):
                        buckets.pass_fence(operation)
                    else:
                        self._run(operation)
                    buckets.note_parts(
                        operation, self._rows, [of_one_part[s] for s in operation.outputs if s in of_one_part]
                    )
            for marker in (operation for operation in phase if operation.name == STACK):
                marker.outputs[0].value = jax.lax.all_gather(self._own(marker, others_give_zero=False), self._axes)
            buckets.add_rest(sums)
            buckets.end_phase(phase is found[-1])

    def _vectorized(self, on_device: Any, inputs: Iterable[Slot], outputs: Iterable[Slot]) -> Any:
        """As `map_devices`, with a dimension for the replicas."""
        count = self._group.size
        in_axes, out_axes = ([0 if self.is_spread(slot) else None for slot in own] for own in (inputs, outputs))
        mapped = jax.vmap(on_device, tuple(in_axes), out_axes, axis_name=AXIS, axis_size=count)

        def call(*values: Any) -> list[Any]:
            pairs = zip(values, in_axes, strict=True)
            blocks = [v if axis is None else v.reshape(count, len(v) // count, *v.shape[1:]) for v, axis in pairs]
            pairs = zip(mapped(*blocks), out_axes, strict=True)
            return [value if axis is None else jax.lax.collapse(value, 0, 2) for value, axis in pairs]

        return call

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

    def _turns(self, operations: Sequence[Operation]) -> list[tuple[_Replicas, list[Operation]]]:
        """The operations in runs, each for one set of replicas."""
        turns: dict[tuple[int, _Replicas], list[Operation]] = collections.defaultdict(list)
        made_in: dict[Slot, tuple[int, _Replicas]] = {}
        last_effect: list[tuple[int, _Replicas]] = []
        for operation in operations:
            replicas = self._runs_on.get(operation)
            after = [
                made_in[slot] for slot in operation.inputs if slot in made_in
            ] + last_effect * operation.has_effects
            turn = (max((number + (theirs != replicas) for number, theirs in after), default=0), replicas)
            turns[turn].append(operation)
            made_in.update(dict.fromkeys(operation.outputs, turn))
            last_effect = [turn] if operation.has_effects else last_effect
        return [(turn[1], turns[turn]) for turn in sorted(turns, key=lambda turn: turn[0])]

    def _run_on(self, replicas: _Replicas, work: Sequence[Operation], uses: collections.Counter[Slot]) -> None:
        if replicas is None:
            sums: list[Slot] = []
            for operation in work:
                if sums and self._mesh.platform == "cpu" and operation.name != GATHER and is_fence(operation):
                    run_after(operation, sums)
                    sums = []
                    continue
                self._run(operation)
                if operation.is_backward and not self._rows.keys().isdisjoint(operation.inputs):
                    sums += [slot for slot in operation.outputs if slot not in self._rows]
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
            operation.outputs[0].value = jax.lax.axis_index(self._axes)
        elif operation.name == CHOOSE:
            operation.outputs[0].value = self._own(operation, others_give_zero=False)
        elif isinstance(operation, Gather):
            in_place_of(operation, operation.on_device).run()
        else:
            operation.run()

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
        return jnp.asarray(np.isin(range(self._group.size), list(replicas)))[jax.lax.axis_index(self._axes)]
