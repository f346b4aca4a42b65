"""Schedule functions on the workers of a `ParameterServerStrategy`."""

from instep.servers.coordinator import ClusterCoordinator, RemoteValue
from instep.servers.per_worker import PerWorkerValues

__all__ = ["ClusterCoordinator", "PerWorkerValues", "RemoteValue"]
