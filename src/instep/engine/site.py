"""Where a compiled step runs."""

import dataclasses
from dataclasses import dataclass, field

from instep.cluster.devices import Device
from instep.cluster.process_group import ProcessGroup
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.policy import PLAIN, ShardingPolicy


@dataclass(frozen=True)
class Site:
    """The devices, the workers that hold them, and how they combine their work."""

    mesh: DeviceMesh
    workers: ProcessGroup = field(default_factory=ProcessGroup)
    bucketing: Bucketing = field(default_factory=Bucketing)
    home: Device | None = None  # the device of the variables, unless every replica has a copy
    policy: ShardingPolicy = PLAIN
    batch_statistics: str = "global"
    has_replicas: bool = True  # A function may use a mesh and no strategy. Its results then lie as they come.

    @classmethod
    def of(cls, group: ReplicaGroup) -> "Site":
        return cls(
            group.mesh, group.workers, group.bucketing, group.home, group.policy or PLAIN, group.batch_statistics
        )

    def alone(self) -> "Site":
        """This worker's part, for work that the others do not join."""
        return dataclasses.replace(self, mesh=self.mesh.local, workers=ProcessGroup())
