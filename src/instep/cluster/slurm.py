"""The cluster of a step that `srun` has started."""

import itertools
import os
import re
from collections.abc import Mapping

from instep.base.errors import InputError
from instep.cluster.resolvers import ClusterResolver, number_in
from instep.cluster.spec import DEFAULT_PORT, ClusterSpec

_REPAIR = "Start the program with srun, and do not clear its variables."


class SlurmClusterResolver(ClusterResolver):
    """One task for each task of the Slurm step, node by node.

    Args:
        jobs: Job names and their numbers of tasks, in order. By default all are "worker".
        port_base: The port of each node's first task. The others count up from it.
        gpus_per_node: With `gpus_per_task`, how a node's GPUs are divided. By default tasks that see the same GPUs
            share them evenly.
        gpus_per_task: See `gpus_per_node`.
        tasks_per_node: One number for all nodes, or one for each node's name, in place of Slurm's own.
        auto_set_gpu: False leaves CUDA_VISIBLE_DEVICES alone.
        rpc_layer: The prefix of `master()`.
    """

    origin = "Slurm"

    def __init__(
        self,
        jobs: Mapping[str, int] | None = None,
        port_base: int = DEFAULT_PORT,
        gpus_per_node: int | None = None,
        gpus_per_task: int | None = None,
        tasks_per_node: int | Mapping[str, int] | None = None,
        auto_set_gpu: bool = True,
        rpc_layer: str | None = "grpc",
    ) -> None:
        nodes = _nodes(tasks_per_node)
        places = [(node, local) for node, count in nodes.items() for local in range(count)]
        declared = number_in("SLURM_STEP_NUM_TASKS", _REPAIR, len(places))
        jobs = {"worker": declared} if jobs is None else jobs
        if not len(places) == declared == sum(jobs.values()):
            raise InputError(
                f"Slurm started {declared} task(s), the nodes {nodes} hold {len(places)}, and jobs={dict(jobs)} asks "
                f"for {sum(jobs.values())}. Make them agree, or leave out jobs and tasks_per_node."
            )
        rank = _rank(list(nodes), places)
        tasks = [(job, index) for job, count in jobs.items() for index in range(count)]
        # On one node nothing need listen beyond loopback.
        addresses = iter(f"{node if len(nodes) > 1 else '127.0.0.1'}:{port_base + local}" for node, local in places)
        self._cluster = ClusterSpec({job: list(itertools.islice(addresses, count)) for job, count in jobs.items()})
        self.task_type, self.task_id = tasks[rank]
        self.rpc_layer = rpc_layer
        is_explicit = bool(gpus_per_node or gpus_per_task)
        self.shares_cores, self.shares_gpus = True, auto_set_gpu and not is_explicit
        if is_explicit:
            gpus = _own_gpus(places[rank][1], max(nodes.values()), gpus_per_node, gpus_per_task)
            os.environ.update({"CUDA_VISIBLE_DEVICES": gpus} if auto_set_gpu else {})

    def cluster_spec(self) -> ClusterSpec:
        return self._cluster

    def get_task_info(self) -> tuple[str | None, int | None]:
        """This task's job name and index."""
        return self.task_type, self.task_id


def expand_hosts(text: str) -> list[str]:
    """The names in a list such as "rack[1-2]-node[08-10,12],login"."""
    if not re.fullmatch(r"(?:[^\[\]\s]|\[\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*\])+", text):
        raise InputError(f'Slurm\'s node list is {text!r}, which is not of the form "node[1-3,7],other". {_REPAIR}')
    names = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", text):
        parts = [_numbers(part) if odd % 2 else [part] for odd, part in enumerate(re.split(r"[\[\]]", entry))]
        names += ["".join(choice) for choice in itertools.product(*parts)]
    return names


def _numbers(ranges: str) -> list[str]:
    ends = [part.split("-") for part in ranges.split(",")]
    return [str(n).zfill(len(own[0])) for own in ends for n in range(int(own[0]), int(own[-1]) + 1)]


def _nodes(tasks_per_node: int | Mapping[str, int] | None) -> dict[str, int]:
    if isinstance(tasks_per_node, Mapping):
        return dict(tasks_per_node)
    # The step may be smaller than the job, so its own variables come first.
    prefix = "SLURM_STEP_" if os.environ.get("SLURM_STEP_NODELIST") else "SLURM_"
    listed = os.environ.get(f"{prefix}NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not listed:
        raise InputError(f"SLURM_STEP_NODELIST is not set, so the other tasks cannot be found. {_REPAIR}")
    names = expand_hosts(listed)
    if tasks_per_node is not None:
        return dict.fromkeys(names, tasks_per_node)
    if text := os.environ.get(f"{prefix}TASKS_PER_NODE"):
        runs = [re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", run) for run in text.split(",")]
        counts = [int(run[1]) for run in runs if run for _ in range(int(run[2] or 1))]
        if None in runs or len(counts) != len(names):
            raise InputError(f"{prefix}TASKS_PER_NODE is {text!r}, which does not fit the nodes {listed}. {_REPAIR}")
        return dict(zip(names, counts, strict=True))
    tasks = number_in("SLURM_STEP_NUM_TASKS" if "SLURM_STEP_NUM_TASKS" in os.environ else "SLURM_NTASKS", _REPAIR)
    if tasks % len(names):
        raise InputError(
            f"{prefix}TASKS_PER_NODE is not set, and {listed} cannot share {tasks} tasks evenly. {_REPAIR}"
        )
    return dict.fromkeys(names, tasks // len(names))


def _rank(nodes: list[str], places: list[tuple[str, int]]) -> int:
    """SLURM_PROCID counts node by node only under a block distribution.

    In a heterogeneous job SLURM_NODEID counts component by component, while the list of nodes is sorted.
    """
    if (name := os.environ.get("SLURMD_NODENAME")) in nodes and "SLURM_LOCALID" in os.environ:
        if (place := (str(name), number_in("SLURM_LOCALID", _REPAIR))) in places:
            return places.index(place)
    elif "SLURM_NODEID" in os.environ and "SLURM_LOCALID" in os.environ:
        node, local = number_in("SLURM_NODEID", _REPAIR), number_in("SLURM_LOCALID", _REPAIR)
        if node < len(nodes) and (nodes[node], local) in places:
            return places.index((nodes[node], local))
    if (rank := number_in("SLURM_PROCID", _REPAIR)) >= len(places):
        raise InputError(f"SLURM_PROCID is {rank}, and the step has {len(places)} task(s). {_REPAIR}")
    return rank


def _own_gpus(local: int, tasks: int, per_node: int | None, per_task: int | None) -> str:
    each = per_task or (per_node or 0) // tasks
    if not each or each * tasks > (per_node or each * tasks):
        raise InputError(f"A node's {per_node} GPU(s) cannot give {tasks} tasks {each or 1} each. Ask for fewer.")
    return ",".join(map(str, range(local * each, (local + 1) * each)))
