"""The cluster that each scheduler's variables describe, and `instep doctor`."""

import json
import os
import pty
import shutil
import socket
import subprocess
import sys

import instep
from instep.cluster.detection import find_cluster, is_one_of_several
from instep.cluster.network import free_port
from instep.cluster.slurm import expand_hosts
from instep.cluster_resolver import SimpleClusterResolver, SlurmClusterResolver, UnionResolver

import pytest
from helpers import INSTEP, launch, run, script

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
        # As Slurm 22.05 has it for `srun -n1 -w n10 a : -n4 -w n08,n09 b`, whose first node is the last in the list.
        (f"{STEP} SLURM_HET_SIZE=2 SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0 SLURMD_NODENAME=n10", FIVE, 4),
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


@pytest.mark.parametrize(
    "variables",
    [
        "SLURM_JOB_NODELIST=a,b",  # a batch script
        f"{STEP} SLURM_PTY_PORT=4000",  # the shell of srun --pty
        "SLURM_STEP_ID=4294967290 SLURM_STEP_NODELIST=a SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000",  # that of salloc
    ],
)
def test_a_program_that_srun_did_not_start_trains_alone_and_says_so(given, variables):
    given(f"SLURM_PROCID=0 SLURM_NTASKS=5 {variables}")
    with pytest.warns(UserWarning, match="trains alone. Put srun before"):
        assert not find_cluster().cluster_spec()
    assert not is_one_of_several()


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
@pytest.mark.parametrize(
    ("shell", "has_terminal", "jobs"), [("-mc", True, ""), ("-c", True, "worker"), ("-mc", False, "worker")]
)
def test_a_tasks_prompt_is_told_from_its_script_and_from_an_srun_that_was_typed_there(given, shell, has_terminal, jobs):
    given(f"{STEP} SLURM_PROCID=0 SLURM_PTY_PORT=4000")
    body = "from instep.cluster import detection; print(*detection.find_cluster().cluster_spec().jobs)"
    task = ["bash", shell, f"SLURM_TASK_PID=$$ {sys.executable} {script(body)} > jobs; true"]
    near, far = pty.openpty()
    with open(near), open(far) as terminal:
        streams = dict.fromkeys(("stdin", "stderr"), terminal if has_terminal else subprocess.DEVNULL)
        subprocess.run(["setsid", "--wait", *["--ctty"] * has_terminal, *task], timeout=60, check=True, **streams)
    with open("jobs") as found:
        assert found.read().strip() == jobs


def test_launchers_in_the_tasks_of_tf_config_make_one_job_and_leave_the_evaluator_apart():
    hosts = {"chief": "127.0.0.1", "worker": "127.0.0.2", "evaluator": "127.0.0.3"}
    cluster = {job: [f"{host}:{free_port(host)}"] for job, host in hosts.items()}
    command = [*INSTEP, "launch", "--workers", "2", script("import os; print(os.environ['TF_CONFIG'])")]
    configs = [{"cluster": cluster, "task": {"type": job, "index": 0}} for job in cluster]
    pods = [
        subprocess.Popen(command, env={**os.environ, "TF_CONFIG": json.dumps(own)}, stdout=subprocess.PIPE, text=True)
        for own in configs
    ]
    lines = [line for pod in pods for line in sorted(pod.communicate(timeout=120)[0].splitlines())]
    *workers, evaluator = (json.loads(line.partition("] ")[2]) for line in lines)
    assert ([pod.returncode for pod in pods], evaluator) == ([0, 0, 0], configs[2])
    assert [own["task"] for own in workers] == [{"type": "worker", "index": index} for index in range(4)]
    for own in workers:
        assert own["cluster"] == {"worker": workers[0]["cluster"]["worker"], "evaluator": cluster["evaluator"]}
        assert [address[:9] for address in own["cluster"]["worker"]] == ["127.0.0.1"] * 2 + ["127.0.0.2"] * 2


@pytest.mark.parametrize(
    ("variables", "flag"),
    [
        ('TF_CONFIG={"cluster":{"worker":["a:1","b:1"]},"task":{"type":"worker","index":0}}', "--ps=1"),
        (f"{STEP} SLURM_PROCID=1", "--ray=auto"),
        ("JOB_COMPLETION_INDEX=1 WORLD_SIZE=2", "--ps=1"),
    ],
)
def test_several_launchers_do_not_each_start_a_job_on_ray(given, variables, flag):
    given(variables)
    assert "each would train a model of its own" in launch(1, flag, script(""), code=2).stderr


def test_a_launcher_that_a_worker_starts_stays_on_its_machine():
    inner = script("print('inner')", name="inner.py")
    outer = script(f"import subprocess; subprocess.run({[*INSTEP, 'launch', '--workers', '1', inner]}, check=True)")
    assert sorted(launch(2, outer).stdout.splitlines()) == [f"[worker {n}] [worker 0] inner" for n in (0, 1)]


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
@pytest.mark.every_count(cases="mpirun")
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


@pytest.mark.every_count
def test_the_doctor_names_a_worker_that_does_not_answer():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        workers = [f"127.0.0.1:{probe.getsockname()[1]}" for probe in (one, other)]
    config = json.dumps({"cluster": {"worker": workers}, "task": {"type": "worker", "index": 0}})
    done = run([*INSTEP, "doctor", "--timeout", 1], code=1, env={**os.environ, "TF_CONFIG": config})
    assert "Reached    nobody" in done.stdout
    assert f"worker 1 ({workers[1]}) did not answer within 1 s. Run instep doctor on every task" in done.stdout
