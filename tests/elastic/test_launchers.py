"""Elastic jobs whose workers only count steps, and so need no JAX."""

import json
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from elastic.jobs import Job
from instep.cluster.lease import Lease

import pytest
from helpers import INSTEP, launch, run, script

# The chief writes the steps down, and the next start goes on from the last.
COUNTER = """
    import json, os, pathlib, sys, time
    from instep.cluster import progress, supervised
    config, log = json.loads(os.environ["TF_CONFIG"]), pathlib.Path("steps")
    worker, workers, start = config["task"]["index"], len(config["cluster"]["worker"]), os.environ["INSTEP_RESTARTS"]
    pathlib.Path(f"pid-{os.environ.get('HOST')}").write_text(str(os.getpid()))
    progress.resume_at(int(log.read_text().split()[-3]) if log.exists() else 0)
    progress.now.saves_when_stopped = 1
    if os.environ.get("BROKEN"):
        raise ValueError("no data here")
    while not pathlib.Path("allowed").exists():
        time.sleep(0.02)
        progress.count_steps(1)
        if not worker:
            with log.open("a") as file:
                file.write(f"{start} {progress.now.step} {workers} {time.time()}\\n")
        if supervised.wishes.hands_over:
            supervised.tell(handed_over=True)
            sys.exit(143)
    pathlib.Path("result").write_text("{}")
"""


def job_of(*flags, least=1, most=3):
    return Job(".", ["--min-workers", least, "--max-workers", most, "--host-timeout", 2, *flags], [script(COUNTER)])


def test_hosts_come_and_go_and_the_job_outlives_each_leader():
    with job_of(most=2) as job:
        job.start(0, 1)
        job.wait_for(2)
        job.start(2)
        job.wait_until(lambda: len(job.processes(2)) == 1 and time.sleep(1) is None)
        assert job.last().start == 0  # It stands by.
        job.signal_host(0, signal.SIGKILL)
        start = job.wait_for(2, after=0, steps=20).start
        (status,) = [own for own in json.loads(run([*INSTEP, "status", "--json"]).stdout) if is_in(own, job)]
        assert [own["host"] for own in status["workers"]] == ["host 1 (127.0.0.2)", "host 2 (127.0.0.3)"]
        leader = next(host for host in (1, 2) if "takes the lead" in job.output(host))
        job.launchers[leader].terminate()
        assert job.launchers[leader].wait(60) == 143
        start = job.wait_for(1, after=start).start
        job.start(0)
        job.wait_for(2, after=start, steps=20)
        job.finish()
    report = run([*INSTEP, "status", *Path().glob(".instep/job-*")]).stdout
    assert all(words in report for words in ("ended with exit code 0", "useful time", "on SIGTERM", "0.1) joins at"))


def is_in(status, job):
    """Other tests run jobs too."""
    return any("takes the lead" in event["text"] for event in status["events"]) and status["step"] <= job.last().number


def test_a_leader_that_is_frozen_is_replaced_and_its_workers_stop_first():
    with job_of(least=2) as job:
        job.start(0, 1, 2)
        job.wait_for(3)
        job.launchers[0].send_signal(signal.SIGSTOP)
        start = job.wait_for(2).start
        job.launchers[0].send_signal(signal.SIGCONT)
        job.wait_for(3, after=start)
        job.finish()  # It fails if two chiefs have written in turns.


def test_a_joiner_that_does_not_fit_is_refused_by_name_and_the_job_goes_on():
    other = [script(COUNTER, "print('more')", name="other.py")]
    joiners = [
        ({"program": other}, "It has the script, with the checksum", "refusing host 2 (127.0.0.3)"),
        ({"INSTEP_KEY": "x" * 40}, "has another key", "since it has another key"),
        ({"BROKEN": "1"}, "ValueError: no data here", "refusing host 2 (127.0.0.3), since the job had run without"),
    ]
    with job_of(least=2) as job:
        job.start(0, 1)
        job.wait_for(2, steps=20)
        for options, its_words, leaders_words in joiners:
            job.start(2, **options)
            assert job.launchers[2].wait(60) == 2
            assert its_words in job.output(2)
            job.wait_until(lambda words=leaders_words: words in job.output(0))
        job.wait_for(2, after=1)
        job.finish()


def test_below_the_minimum_it_waits_and_then_says_who_is_missing():
    with job_of("--join-timeout", 3, least=2, most=2) as job:
        job.start(0, 1)
        job.wait_for(2)
        job.signal_host(1, signal.SIGKILL)
        job.wait_until(lambda: "1 worker(s) are left, and --min-workers is 2" in job.output(0))
        job.start(2)
        job.wait_for(2, after=0)
        job.signal_host(2, signal.SIGKILL)
        assert job.launchers[0].wait(60) == 1
        assert "host 1 (127.0.0.2), host 2 (127.0.0.3) did not join within 3 s" in job.output(0)


def test_a_host_that_comes_after_the_end_does_not_run_the_job_again():
    with job_of("--job-dir", "shared", "--join-timeout", 1, most=1) as job:
        job.start(1)
        job.wait_for(1)
        job.finish()
        job.start(0)
        assert (job.launchers[0].wait(60), Path("pid-0").exists()) == (0, False)


def test_a_worker_that_alone_keeps_raising_is_dropped():
    body = """
        import json, os, time
        from instep.cluster import progress
        config = json.loads(os.environ["TF_CONFIG"])
        progress.count_steps(7)
        assert config["task"]["index"] < 2, "an uncorrectable error"
        time.sleep(60 * (len(config["cluster"]["worker"]) > 2))
    """
    done = run([*INSTEP, "launch", "--min-workers", 2, "--max-workers", 3, script(body)])
    assert "dropping worker 2, and going on with 2." in done.stderr


def test_hosts_that_do_not_share_their_job_dir_are_told_so():
    with job_of(most=1) as job:
        job.flags += ["--job-dir", "one"]
        job.start(0)
        job.wait_for(1)
        job.flags[-1] = "another"
        job.start(1)
        assert (job.launchers[1].wait(60), "Give a --job-dir that all hosts share" in job.output(1)) == (2, True)
        job.finish()


@pytest.mark.parametrize(
    ("failure", "starts", "words"),
    [("raise ValueError(object())", 2, "so the fault is the program's"), ("os.kill(os.getpid(), 9)", 6, "giving up")],
)
def test_a_failure_that_repeats_is_reported_once(failure, starts, words):
    body = f"""
        import os, time
        from instep.cluster import progress
        open("starts", "a").write("x")
        progress.count_steps(7)
        {failure}
    """
    done = run([*INSTEP, "launch", "--max-workers", 1, script(body)], code=1)
    assert len(Path("starts").read_text()) in (starts, starts + 1)
    assert (done.stderr.count("instep: worker 0"), words in done.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--min-workers 3 --max-workers 2", "Give at least as many"),
        ("--job-dir here", "is for an elastic job"),
        ("--snapshot-every 5", "Add --max-workers or --max-restarts"),
        ("--max-workers 2 --job-dir script.py/below", "cannot be used"),
        ("--host-timeout 0", "Give 1 second or more"),
        ("--image trainer", "is for --kubernetes"),
    ],
)
def test_bad_flags(flags, message):
    assert message in launch(2, *flags.split(), script(""), code=2).stderr


def test_status_says_when_there_is_no_job_in_a_folder():
    assert "holds no job.json" in run([*INSTEP, "status", "."], code=2).stderr


def test_of_many_who_find_a_lease_stale_one_takes_it(tmp_path):
    dead = "import sys, os, pathlib; from instep.cluster.lease import Lease; Lease(pathlib.Path(sys.argv[1])).take()"
    subprocess.run([sys.executable, "-c", dead, tmp_path / "lock"], check=True)
    stale = (tmp_path / "lock").read_bytes()
    for _ in range(30):
        (tmp_path / "lock").write_bytes(stale)
        leases, barrier = [Lease(tmp_path / "lock", 60) for _ in range(8)], threading.Barrier(8)

        def take(lease, barrier=barrier):
            barrier.wait()
            lease._replace(stale)

        threads = [threading.Thread(target=take, args=(lease,)) for lease in leases]
        for method in ("start", "join"):
            for thread in threads:
                getattr(thread, method)()
        (winner,) = [lease for lease in leases if lease.is_valid]
        winner.release()
