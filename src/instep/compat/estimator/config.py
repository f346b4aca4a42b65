"""An estimator's settings, and this process's place in the cluster."""

import dataclasses
import os
from typing import Any

from instep.base.checks import check_seconds, whole_number
from instep.base.errors import InputError
from instep.cluster.detection import find_cluster
from instep.cluster.resolvers import ClusterResolver
from instep.cluster.spec import ClusterSpec
from instep.training.strategies.base import Strategy

_JOBS = ("chief", "worker", "ps", "evaluator")


@dataclasses.dataclass(frozen=True)
class RunConfig:
    """It reads the cluster from TF_CONFIG, or from the scheduler. A process with no task in it trains by itself.

    Args:
        model_dir: Where the checkpoints and the summaries go. By default, a new temporary folder.
        tf_random_seed: Seeds the random generators for each call of `train`.
        save_summary_steps: Steps between TensorBoard summaries. None or 0 writes none.
        save_checkpoints_steps: Steps between checkpoints.
        save_checkpoints_secs: Seconds between them, instead. With neither, that is 600.
        keep_checkpoint_max: How many to keep. None or 0 keeps all.
        log_step_count_steps: Steps between lines of progress. None or 0 prints none.
        train_distribute: The strategy of `train`. By default the cluster's workers, or else one device.
        eval_distribute: The strategy of `evaluate` and `predict`. By default one device.
        experimental_distribute: A `DistributeConfig` with those two.
    """

    model_dir: str | os.PathLike[str] | None = None
    tf_random_seed: int | None = None
    save_summary_steps: int | None = 100
    save_checkpoints_steps: int | None = None
    save_checkpoints_secs: float | None = None
    _: dataclasses.KW_ONLY
    keep_checkpoint_max: int | None = 5
    log_step_count_steps: int | None = 100
    train_distribute: Strategy | None = None
    eval_distribute: Strategy | None = None
    experimental_distribute: Any = None
    cluster_resolver: ClusterResolver = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in (
            "tf_random_seed",
            "save_summary_steps",
            "save_checkpoints_steps",
            "keep_checkpoint_max",
            "log_step_count_steps",
        ):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name), int(name == "save_checkpoints_steps"))
        if self.save_checkpoints_secs is not None:
            check_seconds("save_checkpoints_secs", self.save_checkpoints_secs)
            if self.save_checkpoints_steps is not None:
                raise InputError("RunConfig got both save_checkpoints_steps and save_checkpoints_secs. Give one.")
        if getattr(self.experimental_distribute, "remote_cluster", None) is not None:
            raise InputError("instep cannot drive a remote_cluster. Run the script on each task, with its TF_CONFIG.")
        for name in ("train_distribute", "eval_distribute"):
            strategy = getattr(self, name) or getattr(self.experimental_distribute, name, None)
            if strategy is not None and not isinstance(strategy, Strategy):
                raise InputError(f"{name} is {strategy!r}. Give one of instep's strategies, or None.")
            object.__setattr__(self, name, strategy)
        given = self.train_distribute and self.train_distribute.cluster_resolver
        object.__setattr__(self, "cluster_resolver", given or find_cluster())
        if unknown := [job for job in self.cluster_spec.jobs if job not in _JOBS]:
            raise InputError(f'The "cluster" of {self.cluster_resolver.origin} has a job "{unknown[0]}". Use {_JOBS}.')
        if len(self.cluster_spec.as_dict().get("chief", ())) > 1:
            raise InputError('The "cluster" has several "chief" tasks. Keep one, and list the rest under "worker".')
        if self.has_task and self.cluster_resolver.task_id is None:
            raise InputError('The "task" of TF_CONFIG has no "index". Give one, counting from 0.')
        if self.has_task and (self.task_type != "evaluator" or "evaluator" in self.cluster_spec.jobs):
            self.cluster_spec.task_address(self.task_type, self.task_id)

    def replace(self, **changes: Any) -> "RunConfig":
        """A copy with other settings. One of the two intervals between checkpoints replaces the other."""
        intervals = ("save_checkpoints_steps", "save_checkpoints_secs")
        cleared: dict[str, Any] = dict.fromkeys(intervals) if changes.keys() & intervals else {}
        return dataclasses.replace(self, **cleared | changes)

    @property
    def cluster_spec(self) -> ClusterSpec:
        """The cluster, which may be empty."""
        return self.cluster_resolver.cluster_spec()

    @property
    def has_task(self) -> bool:
        """Whether this process is one of a cluster's tasks."""
        return bool(self.cluster_spec) and self.cluster_resolver.task_type is not None

    @property
    def task_type(self) -> str:
        """ "chief", "worker", "ps" or "evaluator"."""
        return str(self.cluster_resolver.task_type) if self.has_task else "worker"

    @property
    def task_id(self) -> int:
        """The index among the tasks of that type."""
        return (self.cluster_resolver.task_id or 0) if self.has_task else 0

    @property
    def global_id_in_cluster(self) -> int | None:
        """The index among the chief, the workers and the parameter servers. An evaluator has none."""
        if self.task_type == "evaluator":
            return None
        return self.task_id + sum(map(self._count, _JOBS[: _JOBS.index(self.task_type)])) * self.has_task

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the checkpoints."""
        return self.global_id_in_cluster == 0 and self.task_type != "ps"

    @property
    def master(self) -> str:
        """This task's address, if it trains in a cluster."""
        return self.cluster_resolver.master(rpc_layer="grpc") if self.has_task and self.task_type != "evaluator" else ""

    @property
    def num_worker_replicas(self) -> int:
        """The tasks that train, including the chief."""
        return self._count("chief") + self._count("worker") if self.has_task else 1

    @property
    def num_ps_replicas(self) -> int:
        """The parameter servers."""
        return self._count("ps") * self.has_task

    def _count(self, job: str) -> int:
        return len(self.cluster_spec.as_dict().get(job, ()))
