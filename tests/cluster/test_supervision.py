"""Restarts and the watchdog, with scripts that count steps and need no JAX."""

import json
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from helpers import INSTEP, launch, run, script
from training.parts import eventually

PREAMBLE = """
    import json, os, pathlib, signal, sys, time
    from instep.cluster import progress
    config = json.loads(os.environ["TF_CONFIG"])
    worker, workers = config["task"]["index"], len(config["cluster"]["worker"])
    start = int(os.environ["INSTEP_RESTARTS"])
    pathlib.Path(f"{start}-{worker}-of-{workers}.start").touch()

    def steps(count):
        for _ in range(count):
            progress.count_steps(1)
            time.sleep(0.01)

    def all_have_started():
        while len(list(pathlib.Path().glob(f"{start}-*.start"))) < workers:
            progress.report_progress()
            time.sleep(0.01)

    all_have_started()
"""


def starts():
    """The number of workers in each."""
    return [int(path.stem.rpartition("-")[2]) for path in sorted(Path().glob("*-0-of-*.start"))]


def test_a_failed_job_starts_again_as_often_as_it_may():
    program = script(PREAMBLE, "if worker == 1 and start < 2: sys.exit(7)", "time.sleep(0 if start == 2 else 60)")
    done = launch(2, "--max-restarts", 1, program, code=7)
    assert done.stderr.splitlines() == [
        "instep: worker 1 exited with code 7.",
        "instep: restart 1 of 1.",
        "instep: worker 1 exited with code 7.",
        "instep: giving up after 1 restart(s).",
    ]
    launch(2, "--max-restarts", 5, program)
    assert starts() == [2, 2, 2]


def test_bad_input_is_not_tried_again():
    launch(1, "--max-restarts", 3, script(PREAMBLE, "import instep; raise instep.InputError('no such file')"), code=2)
    assert starts() == [1]


def test_a_worker_that_keeps_failing_is_dropped_down_to_the_least_number():
    program = script(PREAMBLE, "if worker == 1: os.kill(os.getpid(), 9)", "time.sleep(60 * (workers > 1))")
    done = launch(3, "--max-restarts", 2, "--min-workers", 2, program, code=1)
    assert (starts(), "dropping worker 1, and going on with 2." in done.stderr) == ([3, 3, 2, 2], True)


@pytest.mark.parametrize(
    ("stop", "report"),
    [
        ("time.sleep(600)", "has stalled at step 5"),
        ("while True: pass", "has stalled at step 5"),
        ("time.sleep(0.5); os.kill(os.getpid(), signal.SIGSTOP); time.sleep(600)", "is frozen at step 5"),
    ],
)
def test_a_worker_that_stops_stepping_is_named_with_its_step_and_its_stack(stop, report):
    body = f"""
        def culprit():
            {stop}
        steps(5)
        if not start:
            culprit() if worker == 1 else (steps(1), time.sleep(600))
    """
    done = launch(2, "--max-restarts", 1, "--stall-timeout", 2, script(PREAMBLE, body))
    assert f"instep: worker 1 {report}" in done.stderr
    assert ("in culprit" in done.stderr, starts()) == (True, [2, 2])


def test_slow_work_and_reported_progress_are_no_stall():
    body = """
        import instep
        if worker:
            sys.setswitchinterval(100)  # The heartbeat's thread cannot run.
            time.sleep(0.3)
            end = time.monotonic() + 3
            while time.monotonic() < end:
                pass
            sys.setswitchinterval(0.005)
        steps(2)
        if worker:
            with progress.slow_work():
                time.sleep(3)
            for _ in range(10):
                time.sleep(0.3)
                instep.report_progress()
            pathlib.Path("done").touch()
        while not pathlib.Path("done").exists():
            time.sleep(0.05)
    """
    assert launch(2, "--stall-timeout", 2, script(PREAMBLE, body)).stderr == ""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-workers 3", "--min-workers is 3, and the job has 2"),
        ("--stall-timeout 0.1", "Give 1 second or more"),
        ("--stall-timeout nan", "--stall-timeout"),
        ("--host-index 1", "Add --hosts"),
        ("--hosts 127.0.0.1,127.0.0.1", "2 of --hosts are this machine"),
    ],
)
def test_bad_flags(flags, message):
    assert message in launch(2, *flags.split(), script(""), code=2).stderr


def on_two_hosts(program, *flags):
    """Two launchers, which take two loopback addresses for two machines."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = f"127.0.0.1:{probe.getsockname()[1]},127.0.0.2"
    commands = [
        [*INSTEP, "launch", "--workers", str(n + 1), "--hosts", hosts, "--host-index", str(n), *flags, program]
        for n in (0, 1)
    ]
    return [
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) for command in commands
    ]


def test_launchers_on_two_hosts_make_one_cluster_and_restart_together():
    body = """
        if not start:
            sys.exit(3) if worker == 2 else time.sleep(600)
        print(json.dumps([address.partition(":")[0] for address in config["cluster"]["worker"]]))
    """
    launchers = on_two_hosts(script(PREAMBLE, body), "--max-restarts", "1")
    for launcher, last in zip(launchers, (0, 2), strict=True):
        output = launcher.communicate(timeout=120)[0]
        assert (launcher.returncode, "worker 2 exited with code 3" in output) == (0, True)
        assert f"[worker {last}] {json.dumps(['127.0.0.1', '127.0.0.2', '127.0.0.2'])}" in output


def test_the_job_goes_on_without_a_host_that_has_gone():
    program = script(PREAMBLE, "time.sleep(600 * (workers > 1))")
    first, second = on_two_hosts(program, "--min-workers", "1", "--join-timeout", "5")
    eventually(lambda: len(list(Path().glob("*.start"))) == 3)
    second.send_signal(signal.SIGKILL)
    output = first.communicate(timeout=120)[0]
    second.communicate()
    assert (first.returncode, starts(), "going on without host 1 (127.0.0.2)" in output) == (0, [3, 1], True)


def test_a_host_that_never_comes_is_named():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        hosts = f"127.0.0.1:{probe.getsockname()[1]},127.0.0.2"
    for index, absent in ((0, "host 1 (127.0.0.2) did not join"), (1, "host 0 (127.0.0.1) did not answer")):
        flags = ["--hosts", hosts, "--host-index", index, "--join-timeout", 0.3]
        assert absent in run([*INSTEP, "launch", "--workers", 1, *flags, script("")], code=1).stderr
