"""What each way to spread a model costs one device."""

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from instep.engine.passes.buffers import BUCKET_BYTES
from instep.state.sharding.sharded_state import LARGEST_WHOLE, dimension_for
from instep.tools.planning.blueprint import Blueprint, Weight
from instep.tools.planning.cuts import Cuts, cut
from instep.tools.planning.memory import Lifetimes

LONGEST_MODEL_AXIS = 64
# A link sends about this much in the time that it takes to start a collective, be it Ethernet or NVLink.
BYTES_PER_COLLECTIVE = 2**20


@dataclass(frozen=True)
class Cost:
    """Bytes on one device, and what that device sends in a step."""

    shard: str | None  # None for a mesh
    replicas: int
    model_axis: int
    weight_bytes: int
    optimizer_bytes: int
    temporary_bytes: int
    traffic_bytes: int
    collectives: int
    obstacle: str | None = None  # why it cannot be used at all

    @property
    def total_bytes(self) -> int:
        """The weights, the optimizer's state and the temporaries."""
        return self.weight_bytes + self.optimizer_bytes + self.temporary_bytes

    @property
    def price(self) -> int:
        """What the planner minimises: the traffic, with an allowance for the latency of each collective."""
        return self.traffic_bytes + self.collectives * BYTES_PER_COLLECTIVE


class _Replica(NamedTuple):
    """One device of a replica that a model axis divides."""

    cuts: Cuts
    weight_bytes: int
    optimizer_bytes: int
    gradient_bytes: int
    temporaries_per_row: float
    traffic_per_row: float
    other_traffic: float


class Costs:
    """The costs of one model, on any number of devices."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._blueprint, self._lifetimes = blueprint, Lifetimes(blueprint)
        self.replica = functools.cache(self._replica)
        alike = collections.defaultdict(list)
        for weight in blueprint.weights:
            alike[weight.shape, weight.bytes, weight.optimizer_bytes, weight.is_trained, weight.is_shardable].append(
                weight
            )
        self._kinds = [(weights[0], len(weights)) for weights in alike.values()]
        self._largest = max(blueprint.weights, key=lambda weight: weight.bytes)

    def on(self, devices: int) -> Iterator[Cost]:
        """Replication, both kinds of sharding, and each mesh whose model axis can cut a large weight."""
        yield self._on_mesh(devices, 1, "none")
        if devices > 1:
            yield from (self._sharded(devices, shard) for shard in ("optimizer", "parameters"))
        large = [weight for weight, _ in self._kinds if 16 * weight.bytes >= self._largest.bytes]
        for length in range(2, LONGEST_MODEL_AXIS + 1):
            divides = not devices % length and any(dimension_for(weight.shape, length) is not None for weight in large)
            if divides and self.replica(length).weight_bytes < self.replica(1).weight_bytes:
                yield self._on_mesh(devices // length, length, None)

    def _replica(self, length: int) -> _Replica:
        blueprint, cuts = self._blueprint, cut(self._blueprint, length)
        shares = [(w, 1 if cuts.weights.get(w.slot) is None else length) for w in blueprint.weights]
        sent = [
            (slot, times * slot.nbytes * (length - 1) / length)
            for times, slots in ((2, cuts.sums), (1, cuts.gathers))
            for slot in slots
        ]
        return _Replica(
            cuts,
            sum(weight.bytes // share for weight, share in shares),
            sum(weight.optimizer_bytes // share for weight, share in shares) + blueprint.other_optimizer_bytes,
            sum(weight.bytes // share for weight, share in shares if weight.is_trained),
            self._lifetimes.peak(cuts.values, length),
            sum(size for slot, size in sent if slot in blueprint.rows) / blueprint.batch_size,
            sum(size for slot, size in sent if slot not in blueprint.rows),
        )

    def _on_mesh(self, replicas: int, length: int, shard: str | None) -> Cost:
        own, rows = self.replica(length), math.ceil(self._blueprint.batch_size / replicas)
        # Replicas add up their gradients in a buffer, which is a second copy.
        temporaries = own.temporaries_per_row * rows + own.gradient_bytes * (2 if replicas > 1 else 1)
        traffic = own.traffic_per_row * rows + own.other_traffic + 2 * own.gradient_bytes * (replicas - 1) / replicas
        collectives = len(own.cuts.sums) + len(own.cuts.gathers) + (replicas > 1)
        return Cost(
            shard, replicas, length, own.weight_bytes, own.optimizer_bytes, int(temporaries), int(traffic), collectives
        )

    def _sharded(self, replicas: int, shard: str) -> Cost:
        def applies(weight: Weight) -> bool:
            return weight.is_shardable and (weight.is_trained or shard == "parameters")

        whole, rows = self.replica(1), math.ceil(self._blueprint.batch_size / replicas)
        split = [(w, count) for w, count in self._kinds if applies(w) and dimension_for(w.shape, replicas) is not None]
        stuck = [
            w
            for w, _ in self._kinds
            if applies(w) and w.bytes > LARGEST_WHOLE and dimension_for(w.shape, replicas) is None
        ]
        weights, state = (
            sum(size(w) * count for w, count in split) for size in (lambda w: w.bytes, lambda w: w.optimizer_bytes)
        )
        gradients = sum(w.bytes * count for w, count in split if w.is_trained)
        buckets = sum(count if w.bytes >= BUCKET_BYTES // 4 else count * w.bytes / BUCKET_BYTES for w, count in split)
        # Weights that do not fit in one bucket are gathered again for the backward pass.
        gathers = 2 if shard == "parameters" and weights > BUCKET_BYTES else 1
        in_transit = min(weights + gradients, 4 * max([BUCKET_BYTES, *(w.bytes for w, _ in split)]))
        others = whole.gradient_bytes - gradients
        return Cost(
            shard,
            replicas,
            1,
            whole.weight_bytes - (weights - weights // replicas) * (shard == "parameters"),
            whole.optimizer_bytes - (state - state // replicas),
            int(whole.temporaries_per_row * rows + in_transit + gradients / replicas + 2 * others),
            int((gathers * weights + gradients + 2 * others) * (replicas - 1) / replicas),
            1 + (gathers + 1) * math.ceil(buckets),
            f"{replicas} divides no dimension of {stuck[0].path} {stuck[0].shape}" if stuck else None,
        )
