"""The cluster that each scheduler's variables describe, and `instep doctor`."""

import json
import os
import shutil
import socket
import sys

import instep
from instep.cluster.detection import find_cluster
from instep.cluster.slurm import expand_hosts
from instep.cluster_resolver import SimpleClusterResolver, SlurmClusterResolver, UnionResolver

import pytest
from helpers import INSTEP, run

STEP = "SLURM_STEP_NODELIST=n[08-10] SLURM_STEP_NUM_TASKS=5 SLURM_STEP_TASKS_PER_NODE=2(x2),1 MASTER_PORT=2000"
FIVE = ["n08:2000", "n08:2001", "n09:2000", "n09:2001", "n10:2000"]


@pytest.fixture
def given(monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "train-1.pods.team.svc.cluster.local")
    return lambda text: [monkeypatch.setenv(*pair.split("=", 1)) for pair in text.split()]


@pytest.mark.parametrize(
    ("variables", "workers", "index"),
    [
        (f"{STEP} SLURM_PROCID=3", FIVE, 3),
        (f"{STEP} SLURM_PROCID=3 SLURM_NODEID=0 SLURM_LOCALID=1", FIVE, 1),  # a cyclic distribution
        (f"{STEP} SLURM_PROCID=0 SLURM_JOB_NODELIST=n[01-20] SLURM_NTASKS=40", FIVE, 0),
        ("SLURM_NODELIST=a,b SLURM_NTASKS=2 SLURM_PROCID=1 MASTER_PORT=2000", ["a:2000", "b:2000"], 1),
        (
            f'{STEP} SLURM_PROCID=3 TF_CONFIG={{"cluster":{{"worker":["a:1"]}},"task":{{"type":"worker","index":0}}}}',
            ["a:1"],
            0,
        ),
        (f"{STEP} SLURM_PROCID=3 TF_CONFIG={{}}", None, None),
        (f"{STEP} SLURM_PROCID=3 OMPI_COMM_WORLD_SIZE=1", None, None),
        ("SLURM_JOB_ID=5", None, None),
        ("JOB_COMPLETION_INDEX=1 WORLD_SIZE=2", [f"train-{n}.pods.team.svc.cluster.local:8888" for n in (0, 1)], 1),
    ],
)
def test_the_cluster_of(given, variables, workers, index):
    given(variables)
    resolver = find_cluster()
    assert (resolver.cluster_spec().as_dict().get("worker"), resolver.task_id) == (workers, index)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("SLURM_PROCID=1", "SLURM_STEP_NODELIST is not set"),
        (f"{STEP} SLURM_PROCID=5", "SLURM_PROCID is 5, and the step has 5"),
        (f"{STEP} SLURM_PROCID=0 SLURM_STEP_TASKS_PER_NODE=2,3", "does not fit the nodes"),
        (f"{STEP} SLURM_PROCID=0 SLURM_STEP_NODELIST=n[1-", "node list"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK is not set"),
        ("OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", "-x MASTER_ADDR=HOST"),
        ("JOB_COMPLETION_INDEX=1", "WORLD_SIZE is not set"),
        ("JOB_COMPLETION_INDEX=0 WORLD_SIZE=2", "headless Service"),
    ],
)
def test_a_partial_environment_names_what_is_missing(given, variables, message):
    given(variables)
    with pytest.raises(instep.InputError, match=message):
        find_cluster()


def test_a_batch_script_without_srun_trains_alone_and_says_so(given):
    given("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_JOB_NODELIST=a,b")
    with pytest.warns(UserWarning, match="Put srun before"):
        assert not find_cluster().cluster_spec()


def test_slurms_lists_of_hosts():
    assert expand_hosts("r[1-2]n[09-10],login,g[7,9]") == ["r1n09", "r1n10", "r2n09", "r2n10", "login", "g7", "g9"]


def test_the_slurm_resolver_divides_jobs_and_gpus_and_joins_a_union(given):
    given(f"{STEP} SLURM_PROCID=3 CUDA_VISIBLE_DEVICES=")
    slurm = SlurmClusterResolver({"ps": 1, "worker": 4}, 2000, gpus_per_node=4, gpus_per_task=2)
    assert (slurm.get_task_info(), slurm.master(), os.environ["CUDA_VISIBLE_DEVICES"]) == (
        ("worker", 2),
        "grpc://n09:2001",
        "2,3",
    )
    union = UnionResolver(slurm, SimpleClusterResolver(instep.ClusterSpec({"worker": ["x:1"]})))
    assert (union.cluster_spec().as_dict(), union.task_id) == ({"ps": FIVE[:1], "worker": [*FIVE[1:], "x:1"]}, 2)


@pytest.mark.parametrize("starter", ["instep", "mpirun"])
def test_the_doctor_joins_two_workers_and_times_an_all_reduce(starter):
    if starter == "mpirun" and not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo", "-n", 2]
    done = run([*mpirun, *INSTEP, "doctor"] if starter == "mpirun" else [*INSTEP, "doctor", "--workers", 2])
    origin = "Open MPI" if starter == "mpirun" else "TF_CONFIG"
    for finding in (
        f"Python {sys.version.split()[0]}",
        f"from {origin}",
        "Reached    worker 1",
        "over 2 devices",
        "No problem",
    ):
        assert done.stdout.count(finding) == 1


def test_the_doctor_names_a_worker_that_does_not_answer():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        workers = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in (one, other)]
    config = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": 0}})
    done = run([*INSTEP, "doctor", "--timeout", 1], code=1, env={**os.environ, "TF_CONFIG": config})
    assert "Reached    nobody" in done.stdout
    assert f"worker 1 ({workers[1]}) did not answer within 1 s. Run instep doctor on every task" in done.stdout
