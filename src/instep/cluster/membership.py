"""The workers that train together, in replica order."""

from __future__ import annotations

from dataclasses import dataclass, field

from instep.base.errors import InputError
from instep.cluster.resolvers import ClusterResolver
from instep.cluster.spec import Address

_TRAINING_JOBS = ("chief", "worker")


@dataclass(frozen=True)
class Membership:
    """Every training task's name and address, the chief first, and which of them this process is."""

    names: tuple[str, ...]
    addresses: tuple[Address, ...]
    rank: int
    shares: tuple[bool, bool] = field(default=(False, False), compare=False)  # a machine's cores, and its GPUs

    @classmethod
    def resolve(cls, resolver: ClusterResolver) -> Membership | None:
        """Check the resolver's cluster. None means that this process trains alone."""
        try:
            return cls._resolve(resolver)
        except InputError as error:
            raise InputError(f"The cluster from {resolver.origin} cannot be used. {error}") from None

    @classmethod
    def _resolve(cls, resolver: ClusterResolver) -> Membership | None:
        cluster = resolver.cluster_spec()
        if not cluster or resolver.task_type == "evaluator":
            return None
        jobs = cluster.as_dict()
        for job, tasks in jobs.items():
            if tasks and job not in (*_TRAINING_JOBS, "evaluator"):
                raise InputError(f'It has a job "{job}". Synchronous training takes "chief", "worker" and "evaluator".')
        if len(jobs.get("chief", ())) > 1:
            raise InputError(f'It has {len(jobs["chief"])} "chief" tasks. Keep one, and list the rest under "worker".')
        members = [(job, index) for job in _TRAINING_JOBS for index in range(len(jobs.get(job, ())))]
        if resolver.task_type is None or resolver.task_id is None:
            if len(members) == 1:
                return None
            raise InputError('It names no task for this process. Add "task": {"type": "worker", "index": 0}.')
        cluster.task_address(resolver.task_type, resolver.task_id)
        addresses = tuple(Address.parse(jobs[job][index]) for job, index in members)
        for address in addresses:
            if addresses.count(address) > 1:
                raise InputError(f"It lists {address} twice. Give each task its own port.")
        if len(members) == 1:
            return None
        names = tuple(job if job == "chief" else f"{job} {index}" for job, index in members)
        rank = members.index((resolver.task_type, resolver.task_id))
        return cls(names, addresses, rank, (resolver.shares_cores, resolver.shares_gpus))
