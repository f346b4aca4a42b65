"""One way to train a model on some devices, as figures, as a strategy and as code."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from instep.base.errors import InputError
from instep.cluster import job
from instep.state.dtensor.mesh import job_devices
from instep.state.parallelism import Parallelism
from instep.tools.planning.rules import Specs
from instep.training.strategies.base import Strategy
from instep.training.strategies.factory import create_strategy


@dataclass(frozen=True)
class Option:
    """Sizes are for one device. All figures but those of the weights and the optimizer are estimates."""

    parallelism: Parallelism
    devices: int
    weight_bytes: int
    optimizer_bytes: int
    temporary_bytes: int
    traffic_bytes: int  # that the device sends in a step
    collectives: int
    step_seconds: float
    communication_seconds: float  # of those
    fits: bool
    layouts: dict[str, Specs] = field(repr=False)  # what `tensor` cuts, as the rules of a LayoutMap

    @property
    def total_bytes(self) -> int:
        """The weights, the optimizer's state and the temporaries."""
        return self.weight_bytes + self.optimizer_bytes + self.temporary_bytes

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `create_strategy`, without those that keep their defaults."""
        defaults = dataclasses.asdict(Parallelism())
        return {name: value for name, value in dataclasses.asdict(self.parallelism).items() if value != defaults[name]}

    @property
    def arguments(self) -> str:
        """The settings, as in a call."""
        return str(self.parallelism).removeprefix(", ")

    @property
    def mesh(self) -> dict[str, int]:
        """The replicas, and the devices of each."""
        return {"batch": self.devices // self.parallelism.tensor, "model": self.parallelism.tensor}

    @property
    def name(self) -> str:
        """Such as `replicated`, `shard="optimizer"` or `mesh 2x4, remat=True`."""
        others = str(dataclasses.replace(self.parallelism, tensor=1))
        if self.parallelism.tensor > 1:
            return "mesh {batch}x{model}".format(**self.mesh) + others
        return f"replicated{others}" if self.parallelism.shard == "none" else self.arguments

    @property
    def code(self) -> str:
        """The line that makes the strategy, in a program that is started on the planned devices."""
        return f"strategy = instep.create_strategy({self.arguments})"

    def strategy(self) -> Strategy:
        """The strategy, on this job's devices. Of one worker's devices it takes the first that it needs."""
        devices, count = job_devices(None), self.devices
        if len(devices) < count or (len(devices) > count and job.workers().count > 1):
            raise InputError(
                f"The plan is for {count} devices, and this job has {len(devices)}. Start it on {count}, plan for "
                f"{len(devices)}, or try it on the CPU with instep.set_logical_cpus({count})."
            )
        chosen: dict[str, Any] = {} if job.workers().count > 1 else {"devices": devices[:count]}
        return create_strategy(**self.settings, **chosen)

    def as_dict(self) -> dict[str, Any]:
        """As JSON holds it."""
        sizes = ("weight_bytes", "optimizer_bytes", "temporary_bytes", "total_bytes", "traffic_bytes", "collectives")
        names = ("name", "settings", "mesh", *sizes, "step_seconds", "communication_seconds", "fits", "code")
        layouts = {rule: list(specs) for rule, specs in self.layouts.items()}
        return {**{name: getattr(self, name) for name in names}, "shard": self.parallelism.shard, "layouts": layouts}
