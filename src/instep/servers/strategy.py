"""Variables on parameter servers, and steps on workers that do not wait for each other."""

import functools
import math
import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from instep.base import observer
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import ray_session
from instep.cluster.resolvers import ClusterResolver, TFConfigClusterResolver
from instep.servers import per_worker
from instep.servers.partitions import Shard
from instep.training.driver import ModelDriver
from instep.training.strategies.base import Strategy

import jax
import keras

if TYPE_CHECKING:
    from instep.servers.pool import WorkerPool

_LOCAL_DEFAULT = (2, 1)  # workers and servers


class ParameterServerStrategy(Strategy):
    """Keep the variables on server processes, and run each step on whichever worker is free. It needs Ray.

    The program runs once, as the coordinator. It uses the Ray that it has connected to, or that of RAY_ADDRESS, or else
    starts a private one on this machine.

    Args:
        cluster_resolver: Its numbers of "worker" and "ps" tasks count, and Ray places them. By default they come from
            TF_CONFIG, which `instep launch --ps` sets, or else there are 2 workers and 1 server.
        variable_partitioner: One of `instep.partitioners`, to split large variables between the servers.
        max_staleness: The most updates that may come between a step's reading of the variables and its own update.
            With 0, steps run one at a time and give the numbers of one device. None is no bound. With "auto", training
            steps overlap only as far as they move the weights little enough for that to cost no accuracy.
        stall_timeout: The seconds after which a worker that neither answers nor computes is replaced.
    """

    _distributes_variables = False
    _counts: tuple[int, int]

    def __init__(
        self,
        cluster_resolver: ClusterResolver | None = None,
        variable_partitioner: Callable[..., Sequence[int]] | None = None,
        *,
        max_staleness: int | Literal["auto"] | None = "auto",
        stall_timeout: float = 30.0,
    ) -> None:
        observer.current.created(self)
        if per_worker.values is not None:
            raise InputError(
                "A worker is creating a ParameterServerStrategy, as it does when it imports a module that makes one. "
                'Make it in a function, or under `if __name__ == "__main__":`.'
            )
        resolver = TFConfigClusterResolver() if cluster_resolver is None else cluster_resolver
        counts = _counts(resolver)
        if variable_partitioner is not None and (
            isinstance(variable_partitioner, type) or not callable(variable_partitioner)
        ):
            raise InputError(
                f"variable_partitioner is {variable_partitioner!r}. Give one such as "
                "instep.partitioners.MinSizePartitioner(max_shards=2), or None."
            )
        if not (isinstance(stall_timeout, numbers.Real) and 1 <= stall_timeout < math.inf):
            raise InputError(f"stall_timeout is {stall_timeout!r}. Give 1 second or more.")
        staleness = None if max_staleness == "auto" else math.inf
        if max_staleness not in ("auto", None):
            staleness = whole_number('max_staleness, unless it is "auto" or None,', max_staleness, 0)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # A worker here needs the GPU's memory.
        script = getattr(sys.modules["__main__"], "__file__", None)
        is_own = script is not None and getattr(sys.modules["__main__"], "__spec__", None) is None
        ray_session.connect(os.environ.get("RAY_ADDRESS"), os.path.dirname(os.path.abspath(script)) if is_own else None)
        from instep.servers.pool import WorkerPool

        super().__init__(cluster_resolver=resolver)
        self._counts, self._devices = counts, jax.local_devices()[:1]
        self._pool: WorkerPool | None = WorkerPool(*counts, variable_partitioner, staleness, float(stall_timeout))

    @property
    def num_workers(self) -> int:
        return self._counts[0]

    @property
    def num_servers(self) -> int:
        """The number of parameter servers."""
        return self._counts[1]

    def shards_of(self, variable: keras.Variable) -> tuple[Shard, ...]:
        """The `server`, `start` and `stop` of each of the variable's shards. That places it, if nothing has yet."""
        return pool_of(self).enrol([variable])[0][1].shards

    def tasks(self) -> list[dict[str, Any]]:
        """The `job`, `index`, `host` and `pid` of each process that has started.

        A server has `bytes_held` too, and `bytes_received` and `bytes_sent`, which count arrays.
        """
        return pool_of(self).describe()

    def shutdown(self) -> None:
        """End the workers and the servers, once the running calls have. The variables keep their values."""
        pool_of(self).shut_down()

    def _make_driver(self, model: keras.Model) -> ModelDriver:
        if self._pool is None:
            return super()._make_driver(model)
        from instep.servers.driver import ServerDriver

        return ServerDriver(model, self._group, self._pool, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _on_a_worker, (self._counts,)

    def __repr__(self) -> str:
        return f"ParameterServerStrategy({self.num_workers} worker(s), {self.num_servers} server(s))"


def pool_of(strategy: ParameterServerStrategy) -> "WorkerPool":
    """The strategy's processes."""
    if strategy._pool is None:
        raise InputError("Only the coordinator can do that, and this is a worker. Move it out of the function.")
    return strategy._pool


@functools.cache
def _on_a_worker(counts: tuple[int, int]) -> ParameterServerStrategy:
    """The strategy that a scheduled function sees: one replica, on the worker's device."""
    strategy = object.__new__(ParameterServerStrategy)
    Strategy.__init__(strategy)
    strategy._counts, strategy._devices, strategy._pool = counts, jax.local_devices()[:1], None
    return strategy


def _counts(resolver: ClusterResolver) -> tuple[int, int]:
    if not isinstance(resolver, ClusterResolver):
        raise InputError(f"Expected one of instep's ClusterResolver objects, received {resolver!r}.")
    jobs = {job: len(tasks) for job, tasks in resolver.cluster_spec().as_dict().items() if tasks}
    if not jobs:
        return _LOCAL_DEFAULT
    where = f"The cluster from {resolver.origin}"
    if other := jobs.keys() - {"chief", "worker", "ps", "evaluator"}:
        raise InputError(f'{where} has a job "{other.pop()}". Use "chief", "worker" and "ps".')
    if not (jobs.get("worker") and jobs.get("ps")) or jobs.get("chief", 0) > 1:
        raise InputError(
            f'{where} has the tasks {jobs}. Give it at least one "worker" and one "ps", and at most one "chief", as '
            "`instep launch --workers 2 --ps 2` does."
        )
    task = (resolver.task_type, resolver.task_id or 0)
    if task[0] not in (None, "chief") and (task != ("worker", 0) or "chief" in jobs):
        raise InputError(
            f"{where} makes this process {task[0]} {task[1]}. Start the script only once, as the chief: it starts the "
            "workers and the servers through Ray."
        )
    return jobs["worker"], jobs["ps"]
