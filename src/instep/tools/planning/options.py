"""One way to spread a model, as figures, as a strategy and as code."""

from dataclasses import dataclass, field
from typing import Any

from instep.base.errors import InputError
from instep.cluster import job
from instep.state.dtensor.layout_map import LayoutMap
from instep.state.dtensor.mesh import create_mesh, job_devices
from instep.tools.planning.costs import Cost
from instep.tools.planning.rules import Specs
from instep.training.strategies.base import Strategy
from instep.training.strategies.factory import create_strategy
from instep.training.strategies.mesh import MeshStrategy


@dataclass(frozen=True)
class Split:
    """How one weight lies on the devices."""

    path: str
    shape: tuple[int, ...]
    bytes: int
    dimension: int | None  # None if it is whole on each device


@dataclass(frozen=True, kw_only=True)
class Option(Cost):
    """Sizes are for one device. The temporaries, the traffic and the collectives are estimates."""

    fits: bool
    layouts: dict[str, Specs]  # the rules of a mesh's LayoutMap
    splits: list[Split] = field(repr=False)

    @property
    def name(self) -> str:
        """Such as `shard="optimizer"` or `mesh 2x4`."""
        names = {None: f"mesh {self.replicas}x{self.model_axis}", "none": "replicated"}
        return names.get(self.shard, f'shard="{self.shard}"')

    @property
    def mesh(self) -> dict[str, int]:
        """The length of each axis."""
        return {"batch": self.replicas, "model": self.model_axis}

    @property
    def code(self) -> str:
        """Lines that make the strategy, in a program that is started on the planned devices."""
        if self.shard is not None:
            return f'strategy = instep.create_strategy(shard="{self.shard}")'
        return "\n".join(
            [
                f"mesh = instep.dtensor.create_mesh({self.mesh})",
                "layout_map = instep.dtensor.LayoutMap(mesh)",
                *(f"layout_map[{_literal(rule)}] = {specs}" for rule, specs in self.layouts.items()),
                "strategy = instep.MeshStrategy(mesh, layout_map)",
            ]
        )

    def strategy(self) -> Strategy:
        """The strategy, on this job's devices. Of one worker's devices it takes the first that it needs."""
        devices, count = job_devices(None), self.replicas * self.model_axis
        if len(devices) < count or (len(devices) > count and job.workers().count > 1):
            raise InputError(
                f"The plan is for {count} devices, and this job has {len(devices)}. Start it on {count}, plan for "
                f"{len(devices)}, or try it on the CPU with instep.set_logical_cpus({count})."
            )
        if self.shard is not None:
            chosen: dict[str, Any] = {} if job.workers().count > 1 else {"devices": devices[:count]}
            return create_strategy(shard=self.shard, **chosen)
        layout_map = LayoutMap(mesh := create_mesh(self.mesh, devices=devices[:count]))
        layout_map.update(self.layouts)
        return MeshStrategy(mesh, layout_map)

    def as_dict(self) -> dict[str, Any]:
        """As JSON holds it."""
        sizes = ("weight_bytes", "optimizer_bytes", "temporary_bytes", "total_bytes", "traffic_bytes", "collectives")
        names = ("name", "shard", "mesh", *sizes, "fits", "obstacle", "code")
        layouts = {rule: list(specs) for rule, specs in self.layouts.items()}
        return {**{name: getattr(self, name) for name in names}, "layouts": layouts}


def _literal(text: str) -> str:
    is_plain = text.isprintable() and "'" not in text and not text.endswith("\\")
    return f"r'{text}'" if is_plain else repr(text)
