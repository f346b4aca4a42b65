"""Rewrite a step for sharded state: keep it in shards where that is possible, and gather it only for a moment.

Work that needs no rows, such as an optimizer's update, runs on the shards. Work on rows gets whole weights, a bucket at
a time, and the backward pass gathers them again.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Custom, Graph, sources_of
from instep.engine.kernels.transfers import Pending
from instep.engine.passes.buffers import BUCKET_BYTES, start_gathers
from instep.engine.passes.dimensions import carry
from instep.engine.passes.fences import GATHER, after
from instep.engine.passes.shardings import Shardings, given
from instep.state.mesh import dimension_of
from instep.state.options import Bucketing
from instep.state.sharding.padding import cropped, with_padding

import jax
import jax.numpy as jnp


@dataclass(eq=False, slots=True)
class Gather(Custom):
    """From shards to values that the data axes do not cut. An input beyond the shards is one that it must wait for."""

    on_device: Callable[..., Sequence[Any]]  # as `function`, inside `map_devices`
    start: Callable[..., Pending]  # as `function` for the shards alone, where `transfers` serve the mesh


@dataclass(eq=False, slots=True)
class ShardedLoop(Custom):
    """A scan that takes its inputs from position `first` on as shards, and gathers them within each turn."""

    first: int


def with_gathers(
    graph: Graph,
    shardings: Shardings,
    bucketing: Bucketing,
    totals: Collection[Slot],
    needs_replicas: Callable[[Operation], bool],
) -> Graph:
    """Also fills `shardings.shards`. Each of the `totals` in that is a sum which is to leave each replica its shard."""
    take_wholes = follow_shards(graph, shardings, totals, needs_replicas)
    gatherer, axes = _Gatherer(shardings, bucketing), shardings.mesh.shard_group.cutting_axes
    whole = {n for n in range(len(graph.outputs)) if dimension_of(graph.targets.get(n), axes) is None}
    last = gatherer.gather([graph.outputs[n] for n in sorted(whole) if graph.outputs[n] in shardings.shards], None)
    found = dict(zip(last.inputs, last.outputs, strict=True))
    operations = gatherer.before_use(graph.operations, take_wholes) + [last] * bool(found)
    outputs = [found.get(slot, slot) if n in whole else slot for n, slot in enumerate(graph.outputs)]
    return dataclasses.replace(graph, operations=operations, outputs=outputs)


def follow_shards(
    graph: Graph, shardings: Shardings, totals: Collection[Slot], needs_replicas: Callable[[Operation], bool]
) -> set[Operation]:
    """Find the values that are in shards, and return the operations that need their inputs whole."""
    axes, take_wholes = shardings.mesh.shard_group.cutting_axes, set(filter(needs_replicas, graph.operations))
    take_wholes -= {operation for operation in take_wholes if operation.name == "optimization_barrier"}
    feeds_rows, shards = sources_of(graph.operations, take_wholes.__contains__), shardings.shards
    shards.update(given(graph, axes))
    loops = [operation for operation in graph.operations if isinstance(operation, ShardedLoop)]
    wanted = shardings.wanted(graph, axes, take_wholes.__contains__)
    for loop in reversed(loops):  # One that adds to another's totals wants those as its own are.
        constants, carried = loop.loop_counts
        wanted.update(
            (a, wanted[b]) for a, b in zip(loop.inputs[constants:], loop.outputs[:carried], strict=False) if b in wanted
        )
    for slot, dimension in wanted.items():
        # A vector that the rows wait for, such as a batch statistic, would need a second collective in their way.
        if slot in totals and (len(slot.shape) > 1 or slot not in feeds_rows):
            shards[slot] = dimension
    for operation in graph.operations:
        if isinstance(operation, ShardedLoop):  # What it stacks of its weights for the backward pass stays in shards.
            stacked = set(operation.outputs[operation.loop_counts[1] :]) - shardings.rows.keys()
            found = carry([operation], dict(shards), shardings.divides(axes))
            shards.update((slot, found[slot]) for slot in stacked if slot in found)
        elif operation not in take_wholes and any(slot in shards for slot in operation.inputs):
            carry([operation], shards, shardings.divides(axes))
            is_lost = not any(slot in shards for slot in operation.outputs)
            # A bias that is broadcast to the shape of the rows travels before that.
            grows = operation.name == "broadcast_in_dim" and operation.outputs[0].nbytes > operation.inputs[0].nbytes
            if (is_lost or grows) and any(slot in feeds_rows and slot.shape for slot in operation.outputs):
                take_wholes.add(operation)
                shards.pop(operation.outputs[0], None)
    return take_wholes


@dataclass(frozen=True)
class _Gatherer:
    shardings: Shardings
    bucketing: Bucketing

    def before_use(self, operations: Sequence[Operation], take_wholes: set[Operation]) -> list[Operation]:
        # What is computed from the state alone, such as a cast, moves ahead of the work on rows, to share a bucket.
        early: list[Operation] = []
        later: list[Operation] = []
        made_at: dict[Slot, int] = {}
        for operation in operations:
            is_fixed = operation in take_wholes or operation.has_effects or operation.name == "optimization_barrier"
            if is_fixed or any(slot in made_at for slot in operation.inputs):
                made_at.update(dict.fromkeys(operation.outputs, len(later)))
                later.append(operation)
            else:
                early.append(operation)
        needs = [self._needs(operation) if operation in take_wholes else [] for operation in later]
        largest = max((slot.nbytes for needed in needs for slot in needed), default=0)
        again: set[Slot] = set()  # what a block that is being computed again needs for its backward pass too
        live: dict[Slot, Slot] = {}
        anchor: Slot | None = None
        latest: Slot | None = None
        for index, (operation, needed) in enumerate(zip(later, needs, strict=True)):
            if operation.name == "optimization_barrier":
                block = itertools.takewhile(
                    lambda n: later[n].name != "optimization_barrier", range(index + 1, len(later))
                )
                again = {slot for n in block for slot in needs[n]}
                again = again if sum(slot.nbytes for slot in again) <= 4 * max(largest, BUCKET_BYTES) else set()
            if not live.keys() >= set(needed):
                bucket = _bucket(filter(None, needs[index:]), made_at, index)
                gather = self.gather([slot for slot in bucket if slot not in live], anchor)
                live = {slot: whole for slot, whole in live.items() if slot in bucket or slot in again}
                live.update(zip(gather.inputs, gather.outputs, strict=False))
                early.append(gather)
                # The next bucket may travel while this one is in use, and no sooner.
                anchor = next(filter(self._can_anchor, operation.inputs), latest)
            latest = next(filter(self._can_anchor, operation.outputs), latest)
            inputs = [live[slot] if slot in needed else slot for slot in operation.inputs]
            early.append(dataclasses.replace(operation, inputs=inputs) if needed else operation)
        return early

    def gather(self, slots: Sequence[Slot], anchor: Slot | None) -> Gather:
        shardings, mesh = self.shardings, self.shardings.mesh
        dimensions = {slot: shardings.shards[slot] for slot in slots}
        wholes = [Slot(slot.shape, slot.dtype) for slot in dimensions]
        for shard, whole in zip(dimensions, wholes, strict=True):
            for axis, dimension in shardings.cut(shard).items():
                shardings.model[axis][whole] = dimension
        dimensions.update({} if anchor is None else {anchor: shardings.rows[anchor]})
        count, cut = len(wholes), list(dimensions.values())

        inputs, specs = list(map(shardings.of, dimensions)), [shardings.of(slot).spec for slot in wholes]

        def unpadded(values: Sequence[Any]) -> list[Any]:
            found = zip(values, wholes, cut, strict=False)
            return [jax.lax.slice_in_dim(v, 0, min(v.shape[d], slot.shape[d]), axis=d) for v, slot, d in found]

        def on_device(*values: Any) -> list[Any]:
            shards = after(values[count], values[:count]) if values[count:] else values
            return unpadded(start_gathers(shards, cut[:count], mesh, self.bucketing).wait())

        def on_mesh(*values: Any) -> list[Any]:
            mapped = mesh.map_devices(on_device, [own.spec for own in inputs], specs)
            return list(map(cropped, mapped(*map(with_padding, values, inputs)), (slot.shape for slot in wholes)))

        def start(*shards: Any) -> Pending:
            def begin(*blocks: Any) -> Any:
                tickets, end = start_gathers(blocks, cut[:count], mesh, self.bucketing)
                ends.append(end)
                return [tickets]

            ends: list[Any] = []
            mapped = mesh.map_devices(begin, [own.spec for own in inputs[:count]], [mesh.spec()])
            (tickets,) = mapped(*map(with_padding, shards, inputs))
            return Pending(tickets, mesh.map_devices(lambda own: unpadded(ends[-1](own)), [mesh.spec()], specs))

        return Gather(None, list(dimensions), wholes, GATHER, on_mesh, on_device, start)  # type: ignore[arg-type]

    def _needs(self, operation: Operation) -> list[Slot]:
        inputs = operation.inputs[: operation.first] if isinstance(operation, ShardedLoop) else operation.inputs
        return [slot for slot in inputs if slot in self.shardings.shards]

    def _can_anchor(self, slot: Slot) -> bool:
        return slot in self.shardings.rows and bool(math.prod(slot.shape)) and jnp.issubdtype(slot.dtype, jnp.number)


def _bucket(needs: Iterator[list[Slot]], made_at: Mapping[Slot, int], now: int) -> list[Slot]:
    """What the first operation needs, and as much for the next ones as exists by now and fits. A bias always does."""
    bucket = dict.fromkeys(next(needs))
    size = sum(slot.nbytes for slot in bucket)
    for needed in needs:
        new = [slot for slot in dict.fromkeys(needed) if slot not in bucket]
        size += (more := sum(slot.nbytes for slot in new))
        if any(made_at.get(slot, -1) >= now for slot in new) or (size > BUCKET_BYTES and more > BUCKET_BYTES // 256):
            break
        bucket.update(dict.fromkeys(new))
    return list(bucket)
