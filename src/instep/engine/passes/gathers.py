"""Rewrite a step for sharded state: keep it in shards where that is possible, and gather it only for a moment.

Work that needs no rows, such as an optimizer's update, runs on the shards. Work on rows gets whole weights, a bucket at
a time, and the backward pass gathers them again. As with rows, a wrong guess costs only speed and memory.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.buffers import BUCKET_BYTES, gather_in_buffers
from instep.state.mesh import DeviceMesh, spec_for
from instep.state.options import Bucketing
from instep.state.sharding.shards import pad_to_divide

import jax.numpy as jnp

GATHER = "instep_gather"
Dimensions = Mapping[Slot, int]  # for each sharded value, the dimension that is cut


@dataclass(eq=False, slots=True)
class Gather(Operation):
    """From shards to whole values. An input beyond the shards is a value that it must wait for."""

    dimensions: list[int]
    mesh: DeviceMesh
    bucketing: Bucketing

    @property
    def name(self) -> str:
        return GATHER

    @property
    def has_effects(self) -> bool:
        return False

    def run(self) -> None:
        pairs = zip(self.inputs, self.dimensions, strict=True)
        values = [pad_to_divide(slot.value, d, self.mesh.replicas) for slot, d in pairs]
        specs = list(map(spec_for, self.dimensions))
        self._fill(self.mesh.map_replicas(self._gather, specs, [spec_for(None)] * len(self.outputs))(*values))

    def run_on_device(self) -> None:
        """As `run`, inside `jax.shard_map`."""
        self._fill(self._gather(*(slot.value for slot in self.inputs)))

    def _gather(self, *values: Any) -> list[Any]:
        count = len(self.outputs)
        shards = self.mesh.after(values[count], values[:count]) if values[count:] else values
        return gather_in_buffers(shards, self.dimensions[:count], self.mesh, self.bucketing)

    def _fill(self, values: Sequence[Any]) -> None:
        for slot, value in zip(self.outputs, values, strict=True):
            slot.value = value


@dataclass(frozen=True)
class Sharded:
    """A rewritten step. Each sum whose total is in `dimensions` is to leave each replica its shard alone."""

    operations: list[Operation]
    outputs: list[Slot]
    dimensions: dict[Slot, int]


@dataclass(frozen=True)
class Sharder:
    """Rewrites the steps of one mesh. `needs_replicas` tells the work on rows, and `totals` its sums."""

    mesh: DeviceMesh
    bucketing: Bucketing
    needs_replicas: Callable[[Operation], bool]
    rows: Dimensions
    totals: Collection[Slot]

    def rewrite(
        self, operations: Sequence[Operation], outputs: Sequence[Slot], inputs: Dimensions, whole: Collection[int]
    ) -> Sharded:
        """`whole` has the positions of the outputs that each replica needs in full."""
        dimensions, take_wholes = self._follow(operations, inputs)
        rewritten = self._gather_before_use(operations, dimensions, take_wholes)
        last = self._gather([outputs[i] for i in whole if outputs[i] in dimensions], dimensions, None)
        found = dict(zip(last.inputs, last.outputs, strict=True))
        results = [found.get(slot, slot) if i in whole else slot for i, slot in enumerate(outputs)]
        return Sharded(rewritten + [last] * bool(found), results, dimensions)

    def _follow(self, operations: Sequence[Operation], inputs: Dimensions) -> tuple[dict[Slot, int], set[Operation]]:
        """The values that are sharded, and the operations that need their inputs whole."""
        by_shape = {slot.shape: dimension for slot, dimension in inputs.items()}
        take_wholes = set(filter(self.needs_replicas, operations))
        feeds_rows: set[Slot] = set()
        for operation in reversed(operations):
            if operation in take_wholes or not feeds_rows.isdisjoint(operation.outputs):
                feeds_rows.update(operation.inputs)
        dimensions = dict(inputs)
        for operation in operations:
            sharded = {} if operation in take_wholes else {s.shape: s for s in operation.inputs if s in dimensions}
            for slot in operation.outputs:
                if slot in self.totals:
                    # Batch statistics have the shape of a weight, and every replica needs them at once.
                    if slot.shape in by_shape and (len(slot.shape) > 1 or slot not in feeds_rows):
                        dimensions[slot] = by_shape[slot.shape]
                elif sharded and operation.name == "transpose":
                    dimensions[slot] = list(operation.params["permutation"]).index(dimensions[operation.inputs[0]])
                elif slot.shape in sharded:
                    dimensions[slot] = dimensions[sharded[slot.shape]]
            is_lost = sharded and not any(slot in dimensions for slot in operation.outputs)
            if is_lost and any(slot in feeds_rows and slot.shape for slot in operation.outputs):
                take_wholes.add(operation)  # such as the broadcast of a bias
        return dimensions, take_wholes

    def _gather_before_use(
        self, operations: Sequence[Operation], dimensions: Dimensions, take_wholes: set[Operation]
    ) -> list[Operation]:
        # What is computed from the state alone, such as a cast, moves ahead of the work on rows, to share a bucket.
        early: list[Operation] = []
        later: list[Operation] = []
        made_at: dict[Slot, int] = {}
        for operation in operations:
            if operation in take_wholes or operation.has_effects or any(slot in made_at for slot in operation.inputs):
                made_at.update(dict.fromkeys(operation.outputs, len(later)))
                later.append(operation)
            else:
                early.append(operation)
        needs = [[slot for slot in op.inputs if slot in dimensions and op in take_wholes] for op in later]
        live: dict[Slot, Slot] = {}
        anchor: Slot | None = None
        latest: Slot | None = None
        for index, (operation, needed) in enumerate(zip(later, needs, strict=True)):
            if not live.keys() >= set(needed):
                bucket = _bucket(filter(None, needs[index:]), made_at, index)
                gather = self._gather([slot for slot in bucket if slot not in live], dimensions, anchor)
                live = {slot: live[slot] for slot in bucket if slot in live}
                live.update(zip(gather.inputs, gather.outputs, strict=False))
                early.append(gather)
                # The next bucket may travel while this one is in use, and no sooner.
                anchor = next(filter(self._can_anchor, operation.inputs), latest)
            latest = next(filter(self._can_anchor, operation.outputs), latest)
            inputs = [live.get(slot, slot) for slot in operation.inputs]
            early.append(Operation(operation.equation, inputs, operation.outputs) if needed else operation)
        return early

    def _can_anchor(self, slot: Slot) -> bool:
        return slot in self.rows and bool(math.prod(slot.shape)) and jnp.issubdtype(slot.dtype, jnp.number)

    def _gather(self, shards: Sequence[Slot], dimensions: Dimensions, anchor: Slot | None) -> Gather:
        cut = {slot: dimensions[slot] for slot in shards}
        wholes = [Slot(slot.shape, slot.dtype) for slot in cut]
        cut.update({} if anchor is None else {anchor: self.rows[anchor]})
        return Gather(None, list(cut), wholes, list(cut.values()), self.mesh, self.bucketing)  # type: ignore[arg-type]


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
