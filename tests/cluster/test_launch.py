"""`instep launch`, with scripts that need no JAX."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from instep.cluster import resources
from instep.cluster.launch.output import Console, Relay

import psutil
import pytest
from helpers import INSTEP, launch, run, script

PREAMBLE = """
    import json, os, pathlib, signal, socket, subprocess, sys, time
    config = json.loads(os.environ["TF_CONFIG"])
    worker = config["task"]["index"]

    def linger():
        child = subprocess.Popen(["sleep", "600"])
        pathlib.Path(f"{os.getpid()}-{child.pid}.pids").touch()
        time.sleep(600)

    def wait_for(pattern, count):
        while len(list(pathlib.Path().glob(pattern))) < count:
            time.sleep(0.02)
"""


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def survivors():
    started = {int(pid) for path in Path().glob("*.pids") for pid in path.stem.split("-")}
    assert started
    return [p for p in psutil.process_iter(["status"]) if p.pid in started and p.info["status"] != "zombie"]


def test_arguments_reach_each_worker_unchanged_and_output_is_labelled():
    Path("my jobs").mkdir()
    script("NAME = 'neighbour'", name="my jobs/beside.py")
    body = "import beside; print(__name__, beside.NAME, sys.argv[1:]); print('note', end='', file=sys.stderr)"
    arguments = ["--workers", "9", "--help", "a b", "$HOME;ls", "", "é"]
    done = launch(2, script(PREAMBLE, body, name="my jobs/a job.py"), *arguments)
    assert sorted(done.stdout.splitlines()) == [f"[worker {n}] __main__ neighbour {arguments}" for n in (0, 1)]
    assert sorted(done.stderr.splitlines()) == ["[worker 0] note", "[worker 1] note"]


def test_the_script_is_still_the_main_module_in_an_exit_handler():
    body = """
        import atexit, pickle
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own())))))
    """
    assert launch(1, script(body)).stdout == "[worker 0] <class '__main__.Own'>\n"


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system cannot pin a process")
@pytest.mark.parametrize("extra", [0, 1])
def test_workers_get_their_own_cores_while_there_are_enough(extra):
    cores = sorted(os.sched_getaffinity(0))[:2]
    program = script("import os; print(sorted(os.sched_getaffinity(0)))")
    done = run(
        ["taskset", "-c", ",".join(map(str, cores)), *INSTEP, "launch", "--workers", len(cores) + extra, program]
    )
    shares = sorted(json.loads(line.partition("] ")[2]) for line in done.stdout.splitlines())
    assert shares == ([cores] * (len(cores) + 1) if extra else [[core] for core in cores])


def test_gpus_are_divided_between_workers(monkeypatch):
    monkeypatch.setattr(resources, "usable_gpus", lambda: ["0", "1", "4", "5"])
    assert resources.share_gpus(2) == [["0", "1"], ["4", "5"]]
    with pytest.raises(ValueError, match="Start 4 on this machine, or set JAX_PLATFORMS=cpu"):
        resources.share_gpus(5)


def test_two_jobs_at_once_get_different_ports():
    body = """
        host, port = config["cluster"]["worker"][worker].split(":")
        with socket.create_server((host, int(port))):
            pathlib.Path(f"{host}-{port}.open").touch()
            wait_for("127.0.0.1-*.open", 4)
    """
    jobs = [subprocess.Popen([*INSTEP, "launch", "--workers", "2", script(PREAMBLE, body, name=n)]) for n in "ab"]
    assert [job.wait(60) for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("ending", "code", "report"),
    [
        ("raise KeyError('lost')", 1, "KeyError: 'lost'"),
        ("sys.exit(7)", 7, "worker 1 exited with code 7"),
        ("os._exit(9)", 9, "worker 1 exited with code 9"),
        ("os.kill(os.getpid(), signal.SIGKILL)", 1, "worker 1 was killed by signal 9"),
    ],
)
def test_a_failed_worker_ends_the_job(ending, code, report):
    body = f"""
        if worker == 0:
            linger()
        wait_for("*.pids", 1)
        {ending}
    """
    assert launch(2, script(PREAMBLE, body), code=code, timeout=60).stderr.count(report) == 1
    eventually(lambda: not survivors())


def test_an_error_on_every_worker_is_shown_once():
    error = launch(3, script("def divide():\n    return 1 / 0\ndivide()"), code=1).stderr
    assert (error.count("Traceback"), error.count("ZeroDivisionError")) == (1, 1)
    assert 'script.py", line 2, in divide' in error
    assert "runpy" not in error


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_launcher(number, code):
    body = """
        if worker == 1:
            signal.signal(signal.SIGINT, signal.SIG_IGN), signal.signal(signal.SIGTERM, signal.SIG_IGN)
        linger()
    """
    job = subprocess.Popen([*INSTEP, "launch", "--workers", "2", script(PREAMBLE, body)], stderr=subprocess.PIPE)
    eventually(lambda: len(list(Path().glob("*.pids"))) == 2)
    job.send_signal(number)
    assert b"Traceback" not in job.communicate(timeout=60)[1]
    assert job.returncode == code
    eventually(lambda: not survivors())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--workers", "2", "absent.py"], "absent.py does not exist"),
        (["--workers", "2", "."], "is a folder"),
        (["--workers", "0", "absent.py"], "--workers"),
        (["absent.py", "--workers", "2"], "'--workers'. It goes before the script"),
        (["--workers", "2", "cells.ipynb"], "nbconvert --to script cells.ipynb"),
    ],
)
def test_bad_usage_exits_2(arguments, message):
    Path("cells.ipynb").write_text("{}")
    error = run([*INSTEP, "launch", *arguments], code=2).stderr
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize("terminal", [False, True])
def test_a_progress_bar_redraws_on_a_terminal_and_is_one_line_elsewhere(terminal):
    screen = type("Screen", (io.BytesIO,), {"isatty": lambda self: terminal})()
    console = Console(screen, screen)
    chief, other = Relay(console, screen, "0", may_draw=True), Relay(console, screen, "1", may_draw=False)
    for relay, data in [(chief, b"\r1/2"), (other, b"hel"), (other, b"lo\r\n"), (chief, b"\b\b\b\r2/2\n")]:
        relay.feed(data)
    assert [line.rpartition(b"\x1b[K")[2] for line in screen.getvalue().split(b"\n")] == [b"[1] hello", b"[0] 2/2", b""]
    assert (b"1/2" in screen.getvalue()) == terminal


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["launch", "--workers", "1", "script.py"]])
def test_the_command_starts_without_jax_or_keras(arguments):
    script("pass")
    imports = run([sys.executable, "-X", "importtime", "-m", "instep", *arguments]).stderr
    packages = {line.rpartition("|")[2].strip().partition(".")[0] for line in imports.splitlines()}
    assert "click" in packages
    assert not packages & {"jax", "keras", "numpy"}
