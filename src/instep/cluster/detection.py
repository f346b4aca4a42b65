"""Find out from the environment what started this process. Nothing here asks a metadata server."""

import os

from instep.base.frames import warn
from instep.base.processes import status_of
from instep.cluster import network
from instep.cluster.kubernetes import IndexedJobClusterResolver
from instep.cluster.mpi import OpenMPIClusterResolver
from instep.cluster.resolvers import ClusterResolver, TFConfigClusterResolver, number_in
from instep.cluster.slurm import SlurmClusterResolver

_SRUN = "Start the program with srun, and do not clear its variables."
_SPECIAL_STEPS = 0xFFFFFFF0  # Slurm numbers a batch script, and the shell of salloc, from here on.


def find_cluster() -> ClusterResolver:
    """TF_CONFIG if it is set, even to {}, and otherwise the scheduler's cluster."""
    if os.environ.get("TF_CONFIG", "").strip():
        return TFConfigClusterResolver()
    resolver = _scheduled_cluster()
    if resolver is None and not _is_slurm_step() and number_in("SLURM_NTASKS", _SRUN, 1) > 1:
        where = "runs in the shell of one" if "SLURM_PTY_PORT" in os.environ else "is none of them"
        warn(
            f"The Slurm job has {os.environ['SLURM_NTASKS']} tasks, but this process {where}, so it trains alone. Put "
            "srun before the command to use them all."
        )
    return resolver or TFConfigClusterResolver()


def _scheduled_cluster() -> ClusterResolver | None:
    """The cluster of the innermost scheduler. mpirun may run under Slurm, and either of them in a pod."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
        return OpenMPIClusterResolver() if os.environ.get("OMPI_COMM_WORLD_SIZE") != "1" else None
    if _is_slurm_step():
        if os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("SLURM_NTASKS")) == "1":
            return None
        # Steps that share a node must not share ports.
        step = number_in("SLURM_JOB_ID", _SRUN, 0) * 37 + number_in("SLURM_STEP_ID", _SRUN, 0)
        return SlurmClusterResolver(port_base=number_in("MASTER_PORT", "Unset it.", network.port_of_job(step)))
    return IndexedJobClusterResolver() if "JOB_COMPLETION_INDEX" in os.environ else None


def is_one_of_several() -> bool:
    """Whether other workers were started with this one. It waits for none of them."""
    if os.environ.get("TF_CONFIG", "").strip():
        jobs = TFConfigClusterResolver().cluster_spec().as_dict()
        return sum(len(tasks) for job, tasks in jobs.items() if job != "evaluator") > 1
    counts = {
        "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_SIZE" in os.environ,
        "SLURM_STEP_NUM_TASKS": _is_slurm_step(),
        "WORLD_SIZE": "JOB_COMPLETION_INDEX" in os.environ,
    }
    return next((os.environ.get(name, "1") != "1" for name, applies in counts.items() if applies), False)


def _is_slurm_step() -> bool:
    """Whether srun started this program in each of its tasks. A batch script has SLURM_PROCID too, where it is 0."""
    if os.environ.get("SLURM_PROCID", "0") != "0":
        return True
    has_step = any(name in os.environ for name in ("SLURM_STEP_NUM_TASKS", "SLURM_STEP_NODELIST"))
    return has_step and number_in("SLURM_STEP_ID", _SRUN, 0) < _SPECIAL_STEPS and not _is_typed_in_a_task()


def _is_typed_in_a_task() -> bool:
    """Under `srun --pty bash` only the first task has a terminal, and the other shells have ended.

    An srun that is typed there passes the variable on, but its tasks have no terminal. And a shell with a prompt gives
    each command a process group of its own, unlike a script.
    """
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    task = status_of(os.environ.get("SLURM_TASK_PID", "none"))
    return task is None or (bool(task.terminal) and task.group != os.getpgrp())
