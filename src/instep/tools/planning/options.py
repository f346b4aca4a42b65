"""One way to train a model on some devices, as figures, as a strategy and as code."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.errors import InputError
from instep.cluster import job
from instep.state.dtensor.mesh import job_devices
from instep.state.mesh import TENSOR_AXIS
from instep.state.parallelism import SHARDS, Parallelism
from instep.tools.planning.rules import Specs
from instep.training.strategies.base import Strategy
from instep.training.strategies.factory import create_strategy

_TINY_BYTES, _BRIEF_SECONDS, _AS_FAST = 2**26, 0.05, 1.05


@dataclass(frozen=True)
class Option:
    """Sizes are for one device. All figures but those of the weights and the optimizer are estimates."""

    parallelism: Parallelism
    devices: int
    weight_bytes: int
    optimizer_bytes: int
    temporary_bytes: int
    traffic: dict[str, int]  # the bytes that the device sends in a step, along each axis
    collectives: int
    micro_batches: int
    step_seconds: float
    communication_seconds: float  # of those
    idle_seconds: float  # of those, while a pipeline fills and drains
    fits: bool
    layouts: dict[str, Specs] = field(repr=False)  # what `tensor` cuts, as the rules of a LayoutMap

    @property
    def total_bytes(self) -> int:
        """The weights, the optimizer's state and the temporaries."""
        return self.weight_bytes + self.optimizer_bytes + self.temporary_bytes

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `create_strategy`, without those that keep their defaults."""
        return self.parallelism.settings

    @property
    def traffic_bytes(self) -> int:
        """Those that the device sends in a step."""
        return sum(self.traffic.values())

    @property
    def arguments(self) -> str:
        """The settings, as in a call."""
        return str(self.parallelism).removeprefix(", ")

    @property
    def mesh(self) -> dict[str, int]:
        """The replicas, the length of the tensor axis, and those of any other model axes."""
        own = self.parallelism
        others = {axis: size for axis, size in own.model_axes.items() if axis != TENSOR_AXIS}
        return {"batch": self.devices // own.replica_size, "model": own.tensor, **others}

    @property
    def name(self) -> str:
        """Such as `replicated`, `shard="optimizer"` or `mesh 2x4, remat=True`."""
        others = str(dataclasses.replace(self.parallelism, tensor=1))
        if self.parallelism.tensor > 1:
            return "mesh {batch}x{model}".format(**self.mesh) + others
        is_whole = self.parallelism.shard == "none" and not self.parallelism.model_axes
        return f"replicated{others}" if is_whole else self.arguments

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
        times = ("step_seconds", "communication_seconds", "idle_seconds")
        names = ("name", "settings", "mesh", *sizes, "traffic", "micro_batches", *times, "fits", "code")
        layouts = {rule: list(specs) for rule, specs in self.layouts.items()}
        return {**{name: getattr(self, name) for name in names}, "shard": self.parallelism.shard, "layouts": layouts}


def best_of_each(options: Sequence[Option], kind: Callable[[Parallelism], Hashable]) -> list[Option]:
    """Of each kind, the fastest that fits, or else the smallest. The best come first."""
    kinds: dict[Hashable, Option] = {}
    for option in sorted(options, key=lambda own: (not own.fits, own.step_seconds if own.fits else own.total_bytes)):
        kinds.setdefault(kind(option.parallelism), option)
    return list(kinds.values())


def preferred(options: Sequence[Option]) -> Option:
    """Timings vary, and a slight lead should not decide how a run rounds. So the plainest of the fastest wins."""

    def plainness(option: Option) -> tuple[int, ...]:
        own = option.parallelism
        return own.replica_size, own.remat, own.micro_batch is not None, own.shard_group is not None

    if not (fitting := [option for option in options if option.fits]):
        return min(options, key=lambda option: option.total_bytes)
    plainest = min(fitting, key=lambda option: (plainness(option), SHARDS.index(option.parallelism.shard)))
    if plainest.total_bytes < _TINY_BYTES and plainest.communication_seconds < _BRIEF_SECONDS:
        return plainest
    fastest = min(option.step_seconds for option in fitting)
    near = (option for option in fitting if option.step_seconds <= _AS_FAST * fastest)
    return min(near, key=lambda option: (plainness(option), option.total_bytes))
