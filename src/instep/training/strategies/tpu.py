"""One replica on each chosen TPU core."""

from collections.abc import Iterable, Sequence

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import job
from instep.cluster.detection import find_cluster
from instep.cluster.devices import Device, resolve_device, tpu_cores, worker_of
from instep.cluster.resolvers import ClusterResolver
from instep.state.options import OuterSteps
from instep.state.parallelism import Parallelism
from instep.training.strategies.base import Strategy

import jax


class DeviceAssignment:
    """The core of each replica, in replica order. A core is its index among all of the job's, or a local device."""

    def __init__(self, core_assignment: Iterable[int | str | Device]) -> None:
        self.core_assignment = tuple(core_assignment)
        if not self.core_assignment:
            raise InputError("A DeviceAssignment needs at least one core, as in DeviceAssignment([0]).")

    @classmethod
    def build(cls, num_replicas: int = 1) -> "DeviceAssignment":
        """The first `num_replicas` cores."""
        return cls(range(num_replicas))

    @property
    def num_replicas(self) -> int:
        """The number of cores."""
        return len(self.core_assignment)


class TPUStrategy(Strategy):
    """Train on the TPU cores of this machine, or of all the hosts of a slice.

    Args:
        tpu_cluster_resolver: The slice's hosts and this process's task. By default they come from TF_CONFIG, and
            without that this machine works alone. Every host runs the program.
        device_assignment: A `DeviceAssignment`, or its list of cores. By default, all cores.
        steps_per_run: The `steps` of an `instep.function` that has none of its own, when it is called with an iterator
            over one of this strategy's datasets.
        batch_statistics: "global" or "replica", as for `MirroredStrategy`.
        shard: "none", "optimizer" or "parameters", likewise, as are all the later options.
    """

    def __init__(
        self,
        tpu_cluster_resolver: ClusterResolver | None = None,
        device_assignment: DeviceAssignment | Iterable[int | str | Device] | None = None,
        *,
        steps_per_run: int | None = None,
        batch_statistics: str = "global",
        shard: str = "none",
        tensor: int = 1,
        pipeline: int = 1,
        context: int = 1,
        expert: int = 1,
        split_points: Sequence[str] | None = None,
        parallel: str | None = None,
        shard_group: int | None = None,
        micro_batch: int | None = None,
        remat: bool = False,
        gradient_dtype: str | None = None,
        sync_every: int | None = None,
        outer_learning_rate: float | None = None,
        outer_momentum: float | None = None,
    ) -> None:
        resolver = find_cluster() if tpu_cluster_resolver is None else tpu_cluster_resolver
        if not isinstance(resolver, ClusterResolver):
            raise InputError(f"tpu_cluster_resolver is {resolver!r}. Give one of instep's cluster resolvers, or None.")
        self.steps_per_run = None if steps_per_run is None else whole_number("steps_per_run", steps_per_run, 1)
        super().__init__(
            batch_statistics=batch_statistics,
            gradient_dtype=gradient_dtype,
            outer_steps=OuterSteps.of(sync_every, outer_learning_rate, outer_momentum),
            parallelism=Parallelism(
                shard, tensor, shard_group, micro_batch, remat, pipeline, context, expert, split_points, parallel
            ),
            cluster_resolver=resolver,
        )
        self._workers = job.join(resolver)
        if device_assignment is not None and not isinstance(device_assignment, DeviceAssignment):
            device_assignment = DeviceAssignment(device_assignment)
        self._devices = (
            tpu_cores() if device_assignment is None else list(map(_core, device_assignment.core_assignment))
        )
        self._check_cores()
        self._divide(self._devices)

    def _check_cores(self) -> None:
        if len(set(self._devices)) < len(self._devices):
            raise InputError("A core is repeated in device_assignment. List each once: it is one replica.")
        hosts = list(map(worker_of, self._devices))
        if self.num_workers == 1 and jax.process_count() > 1:
            raise InputError(
                f"This TPU slice has {jax.process_count()} hosts, and the strategy knows of one. List them all in "
                "TF_CONFIG or in tpu_cluster_resolver, and run the program on each."
            )
        if hosts != sorted(hosts) or len(set(hosts)) != self.num_workers:
            raise InputError(
                f"device_assignment has cores on the hosts {hosts}. List at least one core of each of the "
                f"{self.num_workers} hosts, host by host."
            )


def _core(core: int | str | Device) -> Device:
    if not isinstance(core, int):
        return resolve_device(core)
    cores = tpu_cores()
    if not 0 <= core < len(cores):
        raise InputError(f"device_assignment names core {core}, and the TPU has {len(cores)}. Count them from 0.")
    return cores[core]
