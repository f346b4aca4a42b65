"""Go through the settings of `create_strategy`, and find what each costs."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.engine.passes.micro_batches import with_micro_batches
from instep.state.parallelism import SHARDS, Parallelism
from instep.tools.planning.blueprint import Blueprint
from instep.tools.planning.costs import Cost, Costs
from instep.tools.planning.machines import Machine
from instep.tools.planning.options import Option
from instep.tools.planning.rules import Specs, rules_for

MOST_DEVICES = 16384
_WIDEST_TENSOR = 64


class Search:
    """Given two blueprints, the model is `reach` times as much deeper than the first as the second is."""

    def __init__(
        self,
        blueprints: Sequence[Blueprint],
        reach: float,
        machine: Machine,
        batch_size: int,
        memory: int,
        fixed: Mapping[str, Any],
    ) -> None:
        self._costs = [Costs(blueprint, machine) for blueprint in blueprints]
        self._reach, self._batch_size, self.memory, self._fixed = reach, batch_size, memory, fixed
        self.correction = 1.0  # of the temporaries, where a real step has shown what they come to
        self.notes: list[str] = []
        self._layouts = functools.cache(self._find_layouts)
        self.product = self._costs[0].product
        self.flops = self._deepened([costs.flops for costs in self._costs]) * batch_size / blueprints[0].rows
        self.kernels = round(self._deepened([costs.kernels for costs in self._costs]))
        self.parameters = round(self._deepened(list(map(_parameters, blueprints))))

    def options(self, devices: int) -> list[Option]:
        """The plainest come first."""
        found = sorted(self._settings(devices), key=_plainness)
        return [self.option(settings, devices) for settings in found]

    def option(self, settings: Parallelism, devices: int, batch_size: int | None = None) -> Option:
        """What these settings cost."""
        first, *deeper = (costs.of(settings, devices, batch_size or self._batch_size) for costs in self._costs)
        cost: Cost = first.towards(deeper[0], self._reach) if deeper else first
        sizes = (
            cost.weight_bytes,
            cost.optimizer_bytes,
            self.correction * max(cost.early_bytes, cost.late_bytes),
            cost.traffic_bytes,
        )
        weights, optimizer, temporaries, traffic = map(round, sizes)
        return Option(
            settings,
            devices,
            weights,
            optimizer,
            temporaries,
            traffic,
            round(cost.collectives),
            float(cost.compute_seconds + cost.communication_seconds),
            float(cost.communication_seconds),
            weights + optimizer + temporaries <= self.memory,
            self._layouts(settings.tensor),
        )

    def devices_needed(self, devices: int) -> int | None:
        """The next count on which something fits."""
        step = self._fixed.get("shard_group") or 1
        tensors = self._tried("tensor", [n for n in (1, 2, 4, 8) if self._can_cut(n)])
        counts: list[int] = []
        for tensor in tensors:
            more = range((devices // (tensor * step) + 1) * tensor * step, MOST_DEVICES + 1, tensor * step)
            place = bisect.bisect(more, False, key=functools.partial(self._fits_somehow, tensor))
            counts += more[place : place + 1]
        if not counts:
            return None
        needed = min(counts)
        while needed > devices + 1 and any(option.fits for option in self.options(needed - 1)):
            needed -= 1
        return needed

    def _fits_somehow(self, tensor: int, devices: int) -> bool:
        tried = self._settings(devices, [tensor], [None])
        return any(self.option(settings, devices).fits for settings in tried)

    def _settings(
        self, devices: int, tensors: Sequence[int] = (), groups: Sequence[int | None] = ()
    ) -> Iterator[Parallelism]:
        tried = self._tried
        for tensor in tensors or tried("tensor", (n for n in _divisors(devices, _WIDEST_TENSOR) if self._can_cut(n))):
            replicas, left = divmod(devices, tensor)
            rows = math.ceil(self._batch_size / max(replicas, 1))
            powers = [2**n for n in range(rows.bit_length())]
            turns = sorted({math.ceil(rows / n) for n in powers} | {n for n in powers if not rows % n}, reverse=True)
            slices = [n for n in tried("micro_batch", [None, *turns[1:]]) if (n or rows) >= rows or self._can_slice]
            parts = [n for n in _divisors(replicas, replicas - 1)[1:] if replicas <= 32 or n.bit_count() == 1]
            for shard, group, micro_batch, remat in itertools.product(
                tried("shard", SHARDS[: None if replicas > 1 or self._fixed.get("shard_group") else 1]),
                tried("shard_group", groups or [None, *parts]),
                slices,
                tried("remat", [False, True]),
            ):
                if not left and (group is None or (shard != "none" and not replicas % group)):
                    yield Parallelism(shard, tensor, group, micro_batch, remat)

    def _tried(self, name: str, values: Any) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else list(values)

    def _can_cut(self, tensor: int) -> bool:
        """Whether that is worth trying: it must cut a tenth of the weights."""
        costs = self._costs[-1]
        size = sum(weight.slot.nbytes for weight in costs.blueprint.weights)
        try:
            return tensor == 1 or 10 * sum(slot.nbytes for slot in costs.cuts(tensor)) > size
        except InputError:  # It does not divide the heads.
            return False

    @functools.cached_property
    def _can_slice(self) -> bool:
        """Whether the engine would run the step in micro-batches. If the user has asked for them, it raises why not."""
        blueprint = self._costs[0].blueprint
        try:
            with_micro_batches(blueprint.graph, blueprint.batch, 1, 1)
        except InputError:
            if self._fixed.get("micro_batch"):
                raise
            self.notes.append("The rows of a batch interact, so micro_batch is left out.")
            return False
        return True

    def _find_layouts(self, tensor: int) -> dict[str, Specs]:
        cuts, blueprint = self._costs[-1].cuts(tensor), self._costs[-1].blueprint
        return rules_for(blueprint, {weight: cuts[weight.slot] for weight in blueprint.weights if weight.slot in cuts})

    def _deepened(self, values: Sequence[float]) -> float:
        return values[0] + self._reach * (values[-1] - values[0])


def _parameters(blueprint: Blueprint) -> int:
    return sum(math.prod(w.slot.shape) for w in blueprint.weights if not w.path.endswith("seed_generator_state"))


def _divisors(count: int, most: int) -> list[int]:
    return [n for n in range(1, min(count, most) + 1) if not count % n]


def _plainness(settings: Parallelism) -> tuple[Any, ...]:
    extras = (
        settings.remat,
        settings.micro_batch,
        settings.shard_group,
        settings.tensor > 1 and settings.shard != "none",
    )
    return sum(map(bool, extras)), settings.tensor, SHARDS.index(settings.shard)
