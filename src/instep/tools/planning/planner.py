"""`instep.plan`."""

import math
import re
from dataclasses import dataclass
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.state.dtensor.mesh import num_global_devices
from instep.state.sharding.sharded_state import dimension_for
from instep.tools.planning import report
from instep.tools.planning.blueprint import Blueprint, draw_up
from instep.tools.planning.costs import Cost, Costs
from instep.tools.planning.options import Option, Split
from instep.tools.planning.rules import rules_for
from instep.training.strategies.base import Strategy

MOST_DEVICES = 16384


@dataclass(frozen=True, repr=False)
class Plan:
    """The ways to train a model on some devices. Print it to see them."""

    model: str
    parameters: int
    optimizer: str
    batch_size: int
    devices: int
    memory: int
    options: list[Option]
    devices_needed: int | None  # where no option fits, the next count on which one does

    @property
    def recommended(self) -> Option | None:
        """Of the options that fit, the one that spends least on communication."""
        return min((option for option in self.options if option.fits), key=lambda option: option.price, default=None)

    @property
    def code(self) -> str:
        """The recommended strategy, as lines to paste."""
        return self._chosen().code

    def strategy(self) -> Strategy:
        """The recommended strategy. Make the model in its scope."""
        return self._chosen().strategy()

    def as_dict(self) -> dict[str, Any]:
        """What `instep plan --json` prints."""
        options = [option.as_dict() for option in self.options]
        return {**vars(self), "options": options, "recommended": self.recommended and self.recommended.as_dict()}

    def _chosen(self) -> Option:
        if self.recommended is None:
            raise InputError(self._shortfall())
        return self.recommended

    def _shortfall(self) -> str:
        least = min((option for option in self.options if not option.obstacle), key=lambda option: option.total_bytes)
        repair = f"It would fit on {self.devices_needed} devices."
        if self.devices_needed is None:
            repair = f"Nor would it on {MOST_DEVICES:,} devices. Use devices with more memory, or a smaller model."
        memory, needed = report.size(self.memory), report.size(least.total_bytes)
        return f"Nothing fits in {memory}: the least is {needed}, with {least.name}. {repair}"

    def __repr__(self) -> str:
        lines = [
            f"{report.printable(self.model)}: {self.parameters:,} parameters; optimizer {self.optimizer}",
            f"Batches of {self.batch_size} on {self.devices} device(s) of {report.size(self.memory)}",
            "",
            *report.table(self.options, self.recommended),
            "",
        ]
        if (best := self.recommended) is None:
            return "\n".join([*lines, self._shortfall()])
        code = [f"    {line}" for line in best.code.splitlines()]
        return "\n".join(
            [*lines, f"Recommended: {best.name}", "", *code, "", *report.mesh(best), "", *report.splits(best)]
        )


def plan(model: Any, batch_size: int, devices: int, memory: int | str, *, input_shape: Any = None) -> Plan:
    """Compare replication, sharding and tensor-parallel meshes, without the devices and without allocating weights.

    Args:
        model: A function that returns the model, "module:function", the path of a .keras file, or a model. If it is not
            compiled, the optimizer is taken to be Adam.
        batch_size: The global batch size.
        devices: The number of devices, on all workers.
        memory: What one device can spare, in bytes or as in "16GiB".
        input_shape: The shape of one row, or a structure of `keras.Input`s, for a model that does not fix it.
    """
    batch_size = whole_number("batch_size", batch_size, 1, 2**31 - 1)
    devices, limit = whole_number("devices", devices, 1, MOST_DEVICES), _bytes(memory)
    num_global_devices()  # A worker must join its job before Keras makes anything.
    blueprint = draw_up(model, batch_size, input_shape)
    costs = Costs(blueprint)

    def fits(cost: Cost) -> bool:
        return cost.obstacle is None and cost.total_bytes <= limit

    options = [_option(blueprint, costs, cost, fits(cost)) for cost in costs.on(devices)]
    more = () if any(option.fits for option in options) else range(devices + 1, MOST_DEVICES + 1)
    needed = next((count for count in more if any(map(fits, costs.on(count)))), None)
    parameters = sum(math.prod(w.shape) for w in blueprint.weights if not w.path.endswith("seed_generator_state"))
    return Plan(blueprint.name, parameters, blueprint.optimizer, batch_size, devices, limit, options, needed)


def _option(blueprint: Blueprint, costs: Costs, cost: Cost, fits: bool) -> Option:
    cuts = costs.replica(cost.model_axis).cuts.weights
    found = {weight: cuts.get(weight.slot) for weight in blueprint.weights}
    if cost.shard in ("optimizer", "parameters"):
        chosen = [w for w in blueprint.weights if w.is_shardable and (w.is_trained or cost.shard == "parameters")]
        found = {weight: dimension_for(weight.shape, cost.replicas) for weight in chosen}
    dimensions = {weight: dimension for weight, dimension in found.items() if dimension is not None}
    splits = [Split(w.path, w.shape, w.bytes, dimensions.get(w)) for w in blueprint.weights]
    return Option(
        **vars(cost), fits=fits, layouts={} if cost.shard else rules_for(blueprint, dimensions), splits=splits
    )


def _bytes(memory: Any) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(memory).lower().replace("_", ""))
    unit = (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1) if found and found[2] else 1
    if not found or not 1024 <= float(found[1]) * unit < 2**60:
        raise InputError(
            f'memory is {memory!r}. Give the memory of one device with its unit, as in "16GiB" or "500MB".'
        )
    return int(float(found[1]) * unit)
