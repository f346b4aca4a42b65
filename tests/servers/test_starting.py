"""The commands, on a private Ray and on a cluster of two nodes."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

from instep.cluster.network import free_port
from instep.tools.cli.main import main

import numpy as np
import psutil
import pytest
from click.testing import CliRunner
from helpers import INSTEP, assert_same, launch, run, script
from training.parts import eventually

COUNTING = """
    import sys, time, instep
    from helper import STEP
    strategy = instep.create_strategy(sys.argv[1])
    coordinator, count = instep.coordinator.ClusterCoordinator(strategy), instep.Variable(0)
    def add():
        import helper
        count.assign_add(helper.STEP)
        print("on a worker")
    for _ in range(5):
        coordinator.schedule(add)
    coordinator.join()
    print(strategy, count.numpy(), flush=True)
"""
TRAINING = """
    import json, pathlib, sys, time, instep, keras, numpy as np
    from helper import STEP
    strategy, folder = instep.create_strategy(**json.loads(sys.argv[2])), pathlib.Path(sys.argv[1])
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(40, 3))
    with strategy.scope():
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(STEP)])
        model.compile("adam", "mse")
    def wait(epoch, logs):
        if epoch == 2 and not (folder / "go").exists():
            (folder / "waiting").touch()
            while not (folder / "go").exists():
                time.sleep(0.05)
    callbacks = [instep.callbacks.BackupAndRestore(folder / "backup")]
    callbacks.append(keras.callbacks.LambdaCallback(on_epoch_begin=wait))
    model.fit(x, x[:, :STEP], 8, 40, verbose=0, shuffle=False, callbacks=callbacks)
    if strategy.is_chief:
        print("weights", json.dumps(model.get_weights()[0].tolist()))
"""


def job(text):
    Path("job").mkdir()
    script("STEP = 2", name="job/helper.py")
    return script(text, name="job/train.py")


def assert_all_end(processes):
    left = [own for own in psutil.wait_procs(processes, 10)[1] if own.status() != psutil.STATUS_ZOMBIE]
    assert not left


@pytest.mark.every_count
def test_launch_runs_the_script_once_and_returns_its_code():
    done = launch(1, "--ps", 2, job(COUNTING + "    time.sleep(1); sys.exit(7)"), "auto", code=7)
    assert done.stdout.count("ParameterServerStrategy(1 worker(s), 2 server(s)) 10") == 1
    assert done.stdout.count("on a worker") == 5
    assert done.stderr == "instep: coordinator exited with code 7.\n"


@pytest.mark.every_count
@pytest.mark.parametrize("launcher", [[sys.executable], [*INSTEP, "launch", "--workers", "2", "--ps", "1"]])
def test_a_private_ray_stays_on_loopback_and_ends_when_its_starter_is_killed(launcher):
    command = [*launcher, job(COUNTING + "    time.sleep(999)"), "parameter_server"]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any("(2 worker(s), 1 server(s)) 10" in line for line in process.stdout)
            family = process.children(recursive=True)
            assert not [own for own in family if "dashboard.py" in " ".join(own.cmdline())]
            token = next(own.environ()["RAY_AUTH_TOKEN"] for own in family if own.name() == "gcs_server")
            assert not [own for own in family if token in " ".join(own.cmdline())]
            raylet = next(own.cmdline() for own in family if own.name() == "raylet")
            port = next(flag.partition("=")[2] for flag in raylet if flag.startswith("--gcs-address="))
            asking = f"import ray._raylet as r; r.GcsClient(address={port!r}).internal_kv_keys(b'', None, 5)"
            run([sys.executable, "-c", asking], env={**os.environ, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token})
            assert "Authentication" in run([sys.executable, "-c", asking], code=1).stderr
            hosts = {link.laddr.ip for own in (process, *family) for link in own.net_connections()}
            assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
        finally:
            process.kill()
    assert_all_end(family)


@pytest.mark.every_count
def test_a_recipe_trains_on_servers():
    run([*INSTEP, "train", "digits", "--distribution-strategy", "parameter_server", "--ps", 2, "--model-dir", "run"])
    result = json.loads(Path("run/result.json").read_bytes())
    assert result["accuracy"] > 0.96 and (result["workers"], result["steps"]) == (2, 30 * 23)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ps", "1", "--ray", "127.0.0.1:PORT"], "Ray does not answer at 127.0.0.1"),
        (["--ps", "1", "--ray", "ray://127.0.0.1:PORT"], "on one of Ray's nodes"),
        (["--ps", "1", "--ray", "head"], "is not an address"),
        (["--ray", "127.0.0.1:PORT"], "Ray does not answer"),
        (["--ps", "1", "--min-workers", "1"], "--min-workers does not go with --ps"),
        (["--ray", "auto", "--hosts", "a,b"], "--hosts does not go with --ray"),
        (["--gpus-per-worker", "1"], "Add --ray"),
    ],
)
def test_bad_flags(flags, words):
    flags = [flag.replace("PORT", str(free_port("127.0.0.1"))) for flag in flags]
    result = CliRunner().invoke(main, ["launch", "--workers", "2", *flags, script("")])
    assert (result.exit_code, words in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize("flag", ["--ps=1", "--ray=auto"])
def test_without_ray_the_error_gives_the_command(monkeypatch, flag):
    monkeypatch.setitem(sys.modules, "ray", None)
    result = CliRunner().invoke(main, ["launch", "--workers", "2", flag, script("")])
    assert result.exit_code == 2 and 'pip install "ray>=2.61,<2.62" psutil' in result.stderr


@pytest.fixture
def two_nodes(monkeypatch):
    """A function that starts them with so many CPUs each, and returns their address and the way to give an order."""
    settings = {"ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "USAGE_STATS_ENABLED": "0", "AUTH_MODE": "token"}
    for name, value in {**settings, "AUTH_TOKEN": secrets.token_hex(16)}.items():
        monkeypatch.setenv(f"RAY_{name}", value)
    started = []

    def start(cpus):
        command = [sys.executable, Path(__file__).with_name("two_nodes.py"), str(cpus)]
        started.append(cluster := psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        address = next(line for line in cluster.stdout if line.startswith("address")).split()[1]

        def order(text):
            print(text, file=cluster.stdin, flush=True)
            assert "done\n" in cluster.stdout

        return address, order

    yield start
    family = started[0].children(recursive=True)
    started[0].communicate("")
    assert_all_end(family)


@pytest.mark.every_count
@pytest.mark.parametrize(
    ("cpus", "flags", "options", "says"),
    [
        (1, ["--max-restarts", 1], {}, "restart 1 of 1"),
        (1, ["--min-workers", 1, "--join-timeout", 15], {}, "going on without Ray's place"),
        (1, ["--ps", 2], {"max_staleness": 0}, "goes back to its last checkpoint"),
    ],
)
def test_a_job_on_a_cluster_outlives_a_node(two_nodes, cpus, flags, options, says):
    (address, order), program, folder = two_nodes(cpus), job(TRAINING), Path.cwd()
    command = [*INSTEP, "launch", "--ray", address, "--workers", 2, *flags, program, folder, json.dumps(options)]
    process = psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        eventually(lambda: Path("waiting").exists() or process.poll() is not None)
        family = process.children(recursive=True)
        order("remove")
        if "--max-restarts" in flags:
            order("add")
    finally:
        Path("go").touch()
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0 and says in output, output
    assert_all_end(family)
    alone = run([sys.executable, program, folder, "{}"]).stdout
    assert_same(*(np.array(json.loads(text.partition("weights ")[2].splitlines()[0])) for text in (output, alone)))


# What the supervisor of `ray job submit --working-dir .` does. The real one needs Ray's dashboard.
SUBMITTING = """
    import json, os, subprocess, sys, ray
    ray.init(sys.argv[1], runtime_env={"working_dir": "."})

    @ray.remote(num_cpus=0)
    def supervise(command):
        settings = json.dumps({"runtime_env": dict(ray.get_runtime_context().runtime_env), "metadata": {}})
        environment = {**os.environ, "RAY_JOB_CONFIG_JSON_ENV_VAR": settings}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)

    done = ray.get(supervise.remote(sys.argv[2:]))
    print(done.stdout, done.stderr)
    sys.exit(done.returncode)
"""


@pytest.mark.every_count
def test_both_kinds_of_job_run_from_a_submitted_folder(two_nodes):
    address, counting = two_nodes(1)[0], job(COUNTING)
    Path("data.txt").write_text("rows")
    body = "import instep, helper; print(instep.create_strategy().num_workers, helper.STEP, open('data.txt').read())"
    submit = [sys.executable, script(SUBMITTING), address, *INSTEP, "launch", "--ray", address, "--workers", 2]
    output = run([*submit, script(body, name="job/together.py")]).stdout
    assert (output.count("2 2 rows"), output.count("works in a temporary copy")) == (2, 2)
    assert "(2 worker(s), 1 server(s)) 10" in run([*submit, "--ps", 1, counting, "auto"]).stdout


@pytest.mark.every_count
def test_a_cluster_that_is_too_small_or_has_another_token(two_nodes, monkeypatch):
    address, program = two_nodes(1)[0], job(COUNTING)
    for flags in (["--cpus-per-worker", 2], ["--gpus-per-worker", 1], ["--ps", 1, "--workers", 3]):
        assert "too small" in launch(2, "--ray", address, *flags, program, "auto", code=2).stderr
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 32)
    assert "token" in launch(1, "--ray", address, program, "auto", code=2).stderr
