"""Go through the settings of `create_strategy`, and find what each costs."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.engine.passes.experts import expert_cuts, no_experts
from instep.engine.passes.micro_batches import with_micro_batches
from instep.engine.pipeline.schedule import rows_at_once
from instep.state.mesh import CONTEXT_AXIS, EXPERT_AXIS, PIPELINE_AXIS, TENSOR_AXIS
from instep.state.parallelism import MODEL_AXES, SHARDS, Parallelism
from instep.tools.planning.blueprint import Blueprint
from instep.tools.planning.costs import AXES, Cost, Costs
from instep.tools.planning.machines import Machine
from instep.tools.planning.options import Option
from instep.tools.planning.rules import Specs, rules_for
from instep.tools.planning.stages import Stages

MOST_DEVICES = 16384
_WIDEST_TENSOR, _MOST_STAGES = 64, 32
_WIDEST_BESIDE_OTHERS = 16  # a tensor axis, where the mesh has another model axis
_SHORTEST_CONTEXT = 64  # tokens of a sequence on one device
_Axes = dict[str, int]  # the length of each model axis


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
        self._layouts, self._can_cut = functools.cache(self._find_layouts), functools.cache(self._is_worth_cutting)
        self._stages = Stages(blueprints, reach, machine)
        self.product = self._costs[0].product
        self.flops = self._deepened([costs.flops for costs in self._costs]) * batch_size / blueprints[0].rows
        self.kernels = round(self._deepened([costs.kernels for costs in self._costs]))
        self.parameters = round(self._deepened(list(map(_parameters, blueprints))))

    def options(self, devices: int) -> list[Option]:
        """The plainest come first."""
        found = sorted(self._settings(devices), key=_plainness)
        return [self.option(settings, devices) for settings in found]

    def all_options(self, devices: int) -> list[Option]:
        """As `options`, but it raises if the fixed settings allow none."""
        if self._fixed.get(EXPERT_AXIS, 1) > 1:
            blueprint, pieces = self._costs[0].blueprint, self._fixed[EXPERT_AXIS]
            if not expert_cuts(blueprint.graph.operations, blueprint.batch, blueprint.shardable, pieces):
                raise no_experts(pieces)
        if not (options := self.options(devices)):
            names = [name for name in (*MODEL_AXES, "shard_group") if (self._fixed.get(name) or 1) > 1]
            size = " x ".join(name for name in names if name in MODEL_AXES) or TENSOR_AXIS
            raise InputError(
                f"{devices} device(s) cannot have {', '.join(f'{name}={self._fixed[name]}' for name in names)}. {size} "
                f"must divide the devices, and shard_group the replicas, which are the devices / {size}."
            )
        return options

    def option(self, settings: Parallelism, devices: int, batch_size: int | None = None) -> Option:
        """What these settings cost."""
        batch_size, run = batch_size or self._batch_size, settings
        rows = math.ceil(batch_size / (devices // settings.replica_size))
        if settings.pipeline > 1 and not settings.micro_batch and self._can_slice:
            run = dataclasses.replace(settings, micro_batch=rows_at_once(rows, settings.pipeline, settings.expert))
        first, *deeper = (costs.of(run, devices, batch_size) for costs in self._costs)
        cost: Cost = first.towards(deeper[0], self._reach) if deeper else first
        cost = self._stages.cost(cost, run, devices, rows) if settings.pipeline > 1 else cost
        sizes = cost.weight_bytes, cost.optimizer_bytes, self.correction * max(cost.early_bytes, cost.late_bytes)
        weights, optimizer, temporaries = map(round, sizes)
        talking = float(cost.communication_seconds.sum())
        return Option(
            settings,
            devices,
            weights,
            optimizer,
            temporaries,
            dict(zip(AXES, map(round, cost.traffic_bytes), strict=True)),
            round(cost.collectives),
            math.ceil(rows / (run.micro_batch or rows)),
            float(cost.compute_seconds.sum() + talking + cost.idle_seconds),
            talking,
            float(cost.idle_seconds),
            weights + optimizer + temporaries <= self.memory,
            self._layouts(settings.tensor),
        )

    def devices_needed(self, devices: int) -> int | None:
        """The next count on which something fits."""
        needed = MOST_DEVICES + 1
        for axes in self._meshes([1, 2, 4, 8], [2**n for n in range(6)]):
            step = math.prod(axes.values()) * (self._fixed.get("shard_group") or 1)
            more, fits = range((devices // step + 1) * step, needed, step), functools.partial(self._fits_somehow, axes)
            if more and fits(more[-1]):
                needed = more[bisect.bisect(more, False, key=fits)]
        if needed > MOST_DEVICES:
            return None
        while needed > devices + 1 and any(option.fits for option in self.options(needed - 1)):
            needed -= 1
        return needed

    def _fits_somehow(self, axes: _Axes, devices: int) -> bool:
        tried = reversed(list(self._on_a_mesh(devices, axes, [None])))
        return any(self.option(settings, devices).fits for settings in tried)

    def _settings(self, devices: int) -> Iterator[Parallelism]:
        for axes in self._meshes(_divisors(devices, _WIDEST_TENSOR), _divisors(devices, devices)):
            replicas, left = divmod(devices, math.prod(axes.values()))
            parts = [n for n in _divisors(replicas, replicas - 1)[1:] if replicas <= 32 or n.bit_count() == 1]
            is_plain = math.prod(axes.values()) == axes[TENSOR_AXIS]
            yield from () if left else self._on_a_mesh(devices, axes, [None, *parts * is_plain])

    def _meshes(self, tensors: Sequence[int], others: Sequence[int]) -> Iterator[_Axes]:
        """Those with axes of such lengths that can serve the model. The plainest come first."""
        costs, tried = self._costs[0], self._tried
        length = min((slot.shape[1] for slot in costs.blueprint.batch if slot.shape[1:]), default=1)
        for pipeline, context, expert, tensor in itertools.product(
            tried(PIPELINE_AXIS, (n for n in others if n <= min(max(len(self._stages.layers), 1), _MOST_STAGES))),
            tried(
                CONTEXT_AXIS, (n for n in others if n == 1 or (n * _SHORTEST_CONTEXT <= length and self._has_sequences))
            ),
            tried(EXPERT_AXIS, (n for n in others if n == 1 or (costs.experts and not costs.experts % n))),
            tried(TENSOR_AXIS, filter(self._can_cut, tensors)),
        ):
            is_wide = (
                pipeline * context * expert > 1 and tensor > _WIDEST_BESIDE_OTHERS and TENSOR_AXIS not in self._fixed
            )
            has_heads = context == 1 or CONTEXT_AXIS in self._fixed or not costs.heads % (context * tensor)
            if has_heads and not is_wide:
                yield {PIPELINE_AXIS: pipeline, CONTEXT_AXIS: context, EXPERT_AXIS: expert, TENSOR_AXIS: tensor}

    def _on_a_mesh(self, devices: int, axes: _Axes, groups: Sequence[int | None]) -> Iterator[Parallelism]:
        tried, replicas = self._tried, devices // math.prod(axes.values())
        rows = math.ceil(self._batch_size / replicas)
        powers = [2**n for n in range(rows.bit_length())]
        turns = sorted({math.ceil(rows / n) for n in powers} | {n for n in powers if not rows % n}, reverse=True)
        turns = [n for n in turns[1:] if not n % axes[EXPERT_AXIS]]  # Each of those devices takes whole rows.
        for shard, group, micro_batch, remat in itertools.product(
            tried("shard", SHARDS[: None if replicas > 1 or self._fixed.get("shard_group") else 1]),
            tried("shard_group", groups),
            [n for n in tried("micro_batch", [None, *turns]) if (n or rows) >= rows or self._can_slice],
            tried("remat", [False, True]),
        ):
            if group is None or (shard != "none" and not replicas % group):
                others = {"shard_group": group, "micro_batch": micro_batch, "remat": remat, **axes}
                yield Parallelism(shard, split_points=self._fixed.get("split_points"), **others)

    @functools.cached_property
    def _has_sequences(self) -> bool:
        """Whether the context axis would divide all of the work."""
        return not self._costs[0].with_context[1]

    def _tried(self, name: str, values: Any) -> list[Any]:
        return [self._fixed[name]] if name in self._fixed else list(values)

    def _is_worth_cutting(self, tensor: int) -> bool:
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
        settings.model_axes and settings.shard != "none",
        *(axis != TENSOR_AXIS for axis in settings.model_axes),
    )
    return sum(map(bool, extras)), settings.replica_size, SHARDS.index(settings.shard)
