"""One job of three hosts under a seeded series of faults."""

import collections
import contextlib
import os
import random
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fleet import Fleet, hosts, jobs

HOSTS, ROWS, STEPS_AN_EPOCH, EPOCHS, STEPS_APART, TIMEOUT = 3, 160, 10, 50, 10, 2
INCIDENTS = 36  # in a job. The steps after them leave time for the last host to come back.
KINDS = [("fit", "none"), ("backup", "parameters"), ("loop", "optimizer"), ("fit", "optimizer"), ("backup", "none")]
KINDS += [("loop", "none"), ("fit", "parameters")]
WEIGHTS = {"kill a worker": 30, "kill a launcher": 4, "kill a host": 4, "SIGTERM": 3, "two at once": 18}
WEIGHTS |= {"one during recovery": 16, "freeze a worker": 5, "freeze a host": 3, "partition": 5, "flip a bit": 9}
WEIGHTS |= {"full disk": 5}


class Outcome(NamedTuple):
    faults: collections.Counter
    redone: list[tuple[str, int]]  # steps, after each kind of incident
    gap: float


def plan(seed: int) -> list[tuple[str, int]]:
    """Each incident, with the seed of its victims and its moment."""
    dice, has_saves = random.Random(seed), KINDS[seed % len(KINDS)][0] != "fit"
    weights = {name: weight for name, weight in WEIGHTS.items() if has_saves or name != "full disk"}
    return [(name, dice.getrandbits(32)) for name in dice.choices(list(weights), list(weights.values()), k=INCIDENTS)]


def faults_in(incident: str) -> int:
    return 2 if incident in ("two at once", "one during recovery") else 1


@contextlib.contextmanager
def _small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "instep", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def run(seed: int, expected: dict) -> Outcome:
    """It raises for a wrong result, a hang, or a process that is left. `expected` has the result of each kind."""
    kind, shard = KINDS[seed % len(KINDS)]
    flags = ["--min-workers", 2, "--max-workers", HOSTS, "--host-timeout", TIMEOUT]
    faults, starts = collections.Counter(), {}
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        work, fleet = stack.enter_context(_small_disk(folder / "work")), stack.enter_context(hosts(HOSTS))
        job = stack.enter_context(fleet.job(folder, flags, [jobs.PROGRAM, kind, shard, ROWS, EPOCHS], work))
        job.allow(STEPS_APART)
        job.start(*range(HOSTS))
        before = -1
        for number, (name, own_seed) in enumerate(plan(seed), 1):
            job.wait_until(
                lambda step=number * STEPS_APART, start=before: (s := job.last()).number >= step and s.start > start
            )
            _check_launchers(job)
            before = job.last().start
            starts[before] = name
            job.allow(max(job.last().number, number * STEPS_APART) + STEPS_APART)
            _Incident(job, fleet, random.Random(own_seed)).happen(name)
            faults[name] += faults_in(name)
        job.wait_for(after=before)
        time.sleep(1)  # A launcher that came after the end would begin the job anew.
        _check_launchers(job)
        gap = jobs.gap(job.finish(), expected[kind])
        ended = sorted({step.start for step in job.steps()})
        return Outcome(
            faults, [(starts.get(start, "a join"), n) for start, n in zip(ended, job.redone(), strict=False)], gap
        )


def _check_launchers(job: jobs.Job) -> None:
    assert all(launcher.poll() is None for launcher in job.launchers.values()), "A launcher has given up."


class _Incident:
    def __init__(self, job: jobs.Job, fleet: Fleet, dice: random.Random) -> None:
        self._job, self._fleet, self._dice = job, fleet, dice
        order = dice.sample(range(HOSTS), HOSTS)
        self._victims = sorted(order, key=lambda host: not self._is_training(host))  # A host may be on its way back.

    def happen(self, name: str) -> None:
        job, dice, (first, second, _) = self._job, self._dice, self._victims
        time.sleep(dice.uniform(0, 0.03))
        if name in ("kill a worker", "two at once", "one during recovery"):
            pids = [job.worker(host) for host in range(HOSTS) if self._has_run(host)]
            is_host = dice.random() < 0.25
            if name == "two at once" and is_host and dice.random() < 0.3:
                return self._kill_hosts(first, second)
            self._signal_worker(first, signal.SIGKILL)
            if name == "one during recovery":
                job.wait_until(lambda: self._is_training(second) and job.worker(second) not in pids)
                time.sleep(dice.uniform(0, 1))
            if name != "kill a worker":
                self._kill_hosts(second) if is_host else self._signal_worker(second, signal.SIGKILL)
        elif name in ("kill a launcher", "SIGTERM"):
            job.launchers[first].send_signal(signal.SIGTERM if name == "SIGTERM" else signal.SIGKILL)
            job.launchers[first].wait(jobs.HANG_SECONDS)
            job.start(first)
        elif name == "kill a host":
            self._kill_hosts(first)
        elif name == "freeze a worker":
            self._signal_worker(first, signal.SIGSTOP)
        elif name == "freeze a host":
            frozen = job.signal_host(first, signal.SIGSTOP)
            time.sleep(TIMEOUT * dice.uniform(1.1, 2.5))
            job.signal(frozen, signal.SIGCONT)
        elif name == "partition":
            self._fleet.plug(first, False)
            time.sleep(TIMEOUT * dice.uniform(1.1, 2.5))
            self._fleet.plug(first, True)
        elif name == "flip a bit":
            (job.folder / f"flip-{first}").write_text(f"{dice.randrange(13)} {dice.randrange(32)}")
        else:
            self._fill_disk(first)

    def _has_run(self, host: int) -> bool:
        return (self._job.folder / f"pid-{host}").exists()

    def _is_training(self, host: int) -> bool:
        return self._has_run(host) and bool(pid := self._job.worker(host)) and Path(f"/proc/{pid}").exists()

    def _signal_worker(self, host: int, number: int) -> None:
        """The next one, if the host is between two."""
        self._job.wait_until(lambda: self._is_training(host))
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._job.worker(host), number)

    def _kill_hosts(self, *victims: int) -> None:
        for host in victims:
            self._job.signal_host(host, signal.SIGKILL)
        time.sleep(self._dice.uniform(0, 0.5))
        self._job.start(*victims)

    def _fill_disk(self, host: int) -> None:
        job, filler = self._job, Path(self._job.work, "filler")
        before = job.output(host).count("No space left")
        with filler.open("wb", buffering=0) as file:

            def has_failed() -> bool:
                with contextlib.suppress(OSError):  # Old checkpoints make room.
                    while file.write(bytes(2**16)):
                        pass
                return job.output(host).count("No space left") > before

            job.wait_until(has_failed)
        filler.unlink()
