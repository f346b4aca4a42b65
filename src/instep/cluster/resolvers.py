"""Find the cluster, and this process's task in it."""

import json
import os

from instep.base.errors import InputError
from instep.cluster.spec import ClusterSpec

_EXAMPLE = '{"cluster": {"worker": ["host1:2222", "host2:2222"]}, "task": {"type": "worker", "index": 0}}'


class ClusterResolver:
    """A cluster and one task. Subclass it, or use one of the resolvers below."""

    task_type: str | None = None
    task_id: int | None = None
    rpc_layer: str | None = None
    origin = "cluster_resolver"  # for messages
    # Whether tasks that were left on the same cores, or with the same GPUs, divide them.
    shares_cores, shares_gpus = False, True

    def cluster_spec(self) -> ClusterSpec:
        """The cluster, which is empty for a job of one process."""
        raise NotImplementedError(f"{type(self).__name__} must define cluster_spec().")

    def master(self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None) -> str:
        """The address of a task, this one by default. It is empty where there is no cluster."""
        cluster = self.cluster_spec()
        if not cluster:
            return ""
        task_type = self.task_type if task_type is None else task_type
        task_id = self.task_id if task_id is None else task_id
        if task_type is None or task_id is None:
            raise InputError("The cluster names no task for this process. Pass task_type and task_id.")
        address = cluster.task_address(task_type, task_id)
        rpc_layer = rpc_layer or self.rpc_layer
        return f"{rpc_layer}://{address}" if rpc_layer else address


class SimpleClusterResolver(ClusterResolver):
    """A cluster and a task given in the program."""

    def __init__(
        self,
        cluster_spec: ClusterSpec,
        *,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        self._cluster = ClusterSpec(cluster_spec)
        self.task_type = task_type
        self.task_id = task_id
        self.rpc_layer = rpc_layer

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster


class UnionResolver(SimpleClusterResolver):
    """The jobs of several resolvers, with the tasks of a job in their order. The task is by default the first one's."""

    def __init__(
        self,
        *resolvers: ClusterResolver,
        task_type: str | None = None,
        task_id: int | None = None,
        rpc_layer: str | None = None,
    ) -> None:
        if not resolvers or not all(isinstance(resolver, ClusterResolver) for resolver in resolvers):
            raise InputError(f"UnionResolver got {resolvers!r}. Give one or more of instep's cluster resolvers.")
        jobs: dict[str, list[str]] = {}
        for resolver in resolvers:
            for job, tasks in resolver.cluster_spec().as_dict().items():
                jobs.setdefault(job, []).extend(tasks)
        first = resolvers[0]
        super().__init__(
            ClusterSpec(jobs),
            task_type=task_type or first.task_type,
            task_id=first.task_id if task_id is None else task_id,
            rpc_layer=rpc_layer or first.rpc_layer,
        )
        self.shares_cores, self.shares_gpus = first.shares_cores, first.shares_gpus


class TFConfigClusterResolver(ClusterResolver):
    """The cluster in the TF_CONFIG variable, read once. An argument wins over the variable's field."""

    origin = "TF_CONFIG"

    def __init__(self, task_type: str | None = None, task_id: int | None = None, rpc_layer: str | None = None) -> None:
        try:
            self._cluster, task, config_layer = _parse(os.environ.get("TF_CONFIG", ""))
        except InputError as error:
            raise InputError(f"TF_CONFIG is malformed: {error}") from None
        self.task_type = task[0] if task_type is None else task_type
        self.task_id = task[1] if task_id is None else task_id
        self.rpc_layer = rpc_layer or config_layer

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster


def number_in(variable: str, repair: str, default: int | None = None) -> int:
    """The whole number in an environment variable."""
    text = os.environ.get(variable, "").strip()
    if text.isdecimal():
        return int(text)
    if text or default is None:
        raise InputError(f"{variable} is {f'{text!r}, not a whole number' if text else 'not set'}. {repair}")
    return default


def _parse(text: str) -> tuple[ClusterSpec, tuple[str | None, int | None], str | None]:
    try:
        config = json.loads(text.strip() or "{}")
    except json.JSONDecodeError as error:
        raise InputError(f"it is not JSON ({error}). Write it with json.dumps, in this form: {_EXAMPLE}") from None
    if config == []:
        config = {}
    if not isinstance(config, dict):
        raise InputError(f"it holds {config!r}, not an object. Use this form: {_EXAMPLE}")
    cluster = ClusterSpec(config.get("cluster", {}))
    task = config.get("task", {})
    if not isinstance(task, dict) or not isinstance(task.get("type", ""), str):
        raise InputError(f'"task" is {task!r}. Use this form: {{"type": "worker", "index": 0}}.')
    index = task.get("index")
    if index is not None and not str(index).isdecimal():
        raise InputError(f'"index" of "task" is {index!r}. Give a whole number, counting from 0.')
    if not cluster and (index not in (None, 0, "0") or (config.keys() and not config.keys() & {"cluster", "task"})):
        raise InputError(f'it has no "cluster". Use this form: {_EXAMPLE}')
    return cluster, (task.get("type"), None if index is None else int(index)), config.get("rpc_layer")
