"""One replica on each device of each worker."""

from collections.abc import Sequence

from instep.base.errors import InputError
from instep.base.frames import warn
from instep.cluster import job
from instep.cluster.detection import find_cluster
from instep.cluster.devices import by_worker
from instep.cluster.resolvers import ClusterResolver
from instep.state.options import Bucketing, CommunicationImplementation, CommunicationOptions, OuterSteps
from instep.state.parallelism import Parallelism
from instep.training.strategies.base import Strategy

import jax


class MultiWorkerMirroredStrategy(Strategy):
    """Train one model on several processes that all run the same program. Without a cluster it uses this one.

    Make it before any Keras object or JAX array. It returns once every worker has joined.

    Args:
        cluster_resolver: The cluster and this process's task. By default they come from TF_CONFIG, which
            `instep launch` sets, or else from Open MPI, Slurm or Kubernetes.
        communication_options: The bucketing of gradients, and how long to wait for another worker.
        batch_statistics: "global" or "replica", as for `MirroredStrategy`.
        shard: "none", "optimizer" or "parameters", likewise, as are all the later options.
    """

    def __init__(
        self,
        cluster_resolver: ClusterResolver | None = None,
        communication_options: CommunicationOptions | None = None,
        *,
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
        resolver = find_cluster() if cluster_resolver is None else cluster_resolver
        options = CommunicationOptions() if communication_options is None else communication_options
        for value, expected in ((resolver, ClusterResolver), (options, CommunicationOptions)):
            if not isinstance(value, expected):
                raise InputError(f"Expected one of instep's {expected.__name__} objects, received {value!r}.")
        super().__init__(
            bucketing=Bucketing(bytes_per_pack=options.bytes_per_pack),
            batch_statistics=batch_statistics,
            gradient_dtype=gradient_dtype,
            outer_steps=OuterSteps.of(sync_every, outer_learning_rate, outer_momentum),
            parallelism=Parallelism(
                shard, tensor, shard_group, micro_batch, remat, pipeline, context, expert, split_points, parallel
            ),
            cluster_resolver=resolver,
        )
        self._workers = job.join(resolver, options.timeout_seconds or None)
        devices = jax.local_devices() if self._workers.count == 1 else jax.devices()
        self._divide(by_worker(devices))
        _warn_of_other_transport(options.implementation, devices[0].platform)


def _warn_of_other_transport(expected: CommunicationImplementation, platform: str) -> None:
    actual = {"cpu": "RING", "gpu": "NCCL"}.get(platform, "its own links")
    if expected.value not in ("AUTO", actual):
        warn(
            f"CommunicationOptions asks for {expected.value}, but a {platform.upper()} job uses {actual}. "
            "Use AUTO to silence this."
        )
