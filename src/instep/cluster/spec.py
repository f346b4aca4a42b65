"""The tasks of a cluster and their addresses."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from instep.base.errors import InputError

DEFAULT_PORT = 8888


class Address(NamedTuple):
    """Where a task listens. An IPv6 host keeps its brackets."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: object) -> Address:
        host, _, port = text.removeprefix("grpc://").rpartition(":") if isinstance(text, str) else ("", "", "")
        if not host or not port.isdecimal() or not 0 < int(port) < 65536:
            raise InputError(f'{text!r} is not an address. Write a host and a port, such as "localhost:12345".')
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class ClusterSpec:
    """Job names mapped to their tasks' addresses, as in `ClusterSpec({"worker": ["a:2222", "b:2222"]})`."""

    def __init__(self, cluster: ClusterSpec | Mapping[str, Sequence[str]]) -> None:
        jobs = cluster.as_dict() if isinstance(cluster, ClusterSpec) else cluster
        if not isinstance(jobs, Mapping):
            raise InputError(f'"cluster" is {jobs!r}. Map job names to addresses: {{"worker": ["host:port"]}}.')
        for job, tasks in jobs.items():
            if not isinstance(tasks, list | tuple):
                raise InputError(f'"cluster" gives job "{job}" as {tasks!r}. Give a list of addresses: ["host:port"].')
            for task in tasks:
                Address.parse(task)
        self._jobs = {job: tuple(tasks) for job, tasks in jobs.items()}

    @property
    def jobs(self) -> list[str]:
        """The job names."""
        return list(self._jobs)

    def as_dict(self) -> dict[str, list[str]]:
        """The mapping that builds an equal spec."""
        return {job: list(tasks) for job, tasks in self._jobs.items()}

    def job_tasks(self, job_name: str) -> list[str]:
        """The addresses of a job's tasks, in task order."""
        if job_name not in self._jobs:
            raise InputError(f'The cluster has no job "{job_name}". Use one of {self.jobs}.')
        return list(self._jobs[job_name])

    def num_tasks(self, job_name: str) -> int:
        """The number of tasks in a job."""
        return len(self.job_tasks(job_name))

    def task_indices(self, job_name: str) -> list[int]:
        """The indices of a job's tasks."""
        return list(range(self.num_tasks(job_name)))

    def task_address(self, job_name: str, task_index: int) -> str:
        """The address of one task."""
        tasks = self.job_tasks(job_name)
        if not 0 <= task_index < len(tasks):
            raise InputError(
                f'Task index {task_index} is out of range: job "{job_name}" has {len(tasks)} task(s). '
                "Count from 0, or add the task's address to the cluster."
            )
        return tasks[task_index]

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ClusterSpec) and self._jobs == other._jobs

    def __hash__(self) -> int:
        return hash(frozenset(self._jobs.items()))

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()})"
