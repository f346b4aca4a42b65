"""What a strategy tells the code that runs its replicas."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.errors import InputError
from instep.base.frames import warn
from instep.base.numbering import Numbering
from instep.cluster.devices import Device, is_local
from instep.cluster.process_group import ProcessGroup
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing, OuterSteps
from instep.state.parallelism import MODEL_AXES, Parallelism


@dataclass(eq=False)
class ReplicaGroup:
    """The replicas of one strategy, on all workers."""

    strategy: Any
    devices: Sequence[Device]
    workers: ProcessGroup
    bucketing: Bucketing
    home: Device | None = None  # where the variables live, unless each replica has a copy
    distributes_variables: bool = True
    is_default: bool = False
    batch_statistics: str = "global"
    gradient_dtype: str | None = None
    outer_steps: OuterSteps | None = None
    policy: Any = None  # how its variables are sharded
    given_mesh: DeviceMesh | None = None  # unless it is one axis. Of each replica's devices, `devices` has one.
    parallelism: Parallelism = field(default_factory=Parallelism)
    kept: dict[str, Any] = field(default_factory=dict)  # the options that `parallel="auto"` must leave as they are
    variables: Numbering[Any] = field(default_factory=Numbering)  # those made in its scope
    warnings: set[str] = field(default_factory=set)  # that it has given

    @property
    def size(self) -> int:
        """The number of replicas."""
        return len(self.devices)

    @property
    def gradient_bucketing(self) -> Bucketing:
        """How gradients travel."""
        return dataclasses.replace(self.bucketing, dtype=self.gradient_dtype)

    @functools.cached_property
    def local(self) -> list[int]:
        """The ids of this worker's replicas."""
        return [index for index, device in enumerate(self.devices) if is_local(device)]

    @property
    def device(self) -> Device:
        """Where this worker computes outside the replicas."""
        return self.home or self.devices[self.local[0]]

    @functools.cached_property
    def mesh(self) -> DeviceMesh:
        """The devices as one compiled program sees them. Eager replicas need none, and so may mix kinds of device."""
        return self.given_mesh or DeviceMesh.of(self.devices)

    @functools.cached_property
    def alone(self) -> "ReplicaGroup":
        """This worker's replicas, for work that the others do not join."""
        mesh = self.mesh.local
        return dataclasses.replace(
            self, devices=mesh.devices, workers=ProcessGroup(), given_mesh=mesh, outer_steps=None
        )

    def keep_replicas(self) -> None:
        """The program counts on them, so the planner must leave one on each device."""
        if self.parallelism.parallel and (axes := [axis for axis in MODEL_AXES if self.kept.setdefault(axis, 1) > 1]):
            raise InputError(
                f'With parallel="auto", {axes[0]} takes effect at the first training step, and this program needs its '
                "replicas before that. Leave parallel out."
            )

    def rearrange(self, devices: Sequence[Device], mesh: DeviceMesh | None, parallelism: Parallelism) -> None:
        """Make other replicas of the same devices."""
        self.given_mesh, self.devices, self.parallelism = mesh, list(devices), parallelism
        for name in ("local", "alone", *["mesh"] * (mesh is not None)):
            vars(self).pop(name, None)

    def warn_once(self, text: str) -> None:
        """Of a slower way, whichever step meets it."""
        if text not in self.warnings:
            self.warnings.add(text)
            warn(text)

    def by_replica(self, by_worker: Sequence[Sequence[Any]]) -> list[Any]:
        """One value for each replica, from each worker's values for its own."""
        if self.given_mesh is None:
            return [value for values in by_worker for value in values]
        pairs = [
            pair for own in zip(self.given_mesh.holdings, by_worker, strict=True) for pair in zip(*own, strict=True)
        ]
        found = dict(reversed(pairs))
        return [found[replica] for replica in range(self.size)]

    def __repr__(self) -> str:
        return repr(self.strategy)


class DistributedValues:
    """The base of everything that has a part on each replica."""

    @property
    def values(self) -> tuple[Any, ...]:
        """The parts on this worker, in replica order."""
        raise NotImplementedError
