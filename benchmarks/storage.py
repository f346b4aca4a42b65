"""Kill workers during saves to a failing S3 server on loopback, and compare each job with an unbroken one."""

import collections
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import click
import psutil

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import object_stores

SCRIPT = Path(__file__).resolve().parent / "contenders" / "to_a_bucket.py"
# With each, about the writes and deletions of one save and a half.
JOBS = {("fit", "parameters"): 180, ("loop", "none"): 30, ("fit", "none"): 18, ("loop", "optimizer"): 140}
FAULTS = (500, 503, "drop", "lose", "cut")
KILLS_A_JOB, FAULT_SHARE, OUTAGE_SECONDS, HANG_SECONDS = 10, 0.05, 30, 900


def start(kind: tuple[str, str], folder: str, scratch: Path, environment: dict[str, str]) -> psutil.Popen:
    flags = ["--workers", "2", "--max-restarts", str(KILLS_A_JOB)]
    command = [sys.executable, "-m", "instep", "launch", *flags, str(SCRIPT), *kind, folder]
    (scratch / "tmp").mkdir(exist_ok=True)
    with (scratch / "output.log").open("a") as output:
        environment = os.environ | environment | {"TMPDIR": str(scratch / "tmp")}
        return psutil.Popen(command, cwd=scratch, env=environment, stdout=output, stderr=subprocess.STDOUT)


def result_of(launcher: psutil.Popen, scratch: Path) -> str | None:
    with contextlib.suppress(psutil.TimeoutExpired):
        launcher.wait(HANG_SECONDS)
    if launcher.poll() is None:
        kill([launcher, *launcher.children()])
    return (scratch / "result.json").read_text() if launcher.wait() == 0 else None


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Job:
    """The proxy asks it about each request. A kill comes while the server has yet to answer a request of a save."""

    def __init__(self, server, kind, scratch: Path, kills: int, outage: str | None, dice: random.Random) -> None:
        self.server, self.kind, self.scratch, self.kills, self.outage = server, kind, scratch, kills, outage
        self.dice, self.guard, self.tally = dice, threading.Lock(), collections.Counter()
        self.place, self.killed, self.countdown = object_stores.Place(server), [], dice.randint(1, JOBS[kind])
        self.until_outage = dice.randint(1, 3 * JOBS[kind]) if outage == "alone" else -1
        self.downtime = threading.Timer(OUTAGE_SECONDS, server.start)
        self.place.proxy.fault = self.disturb

    def run(self) -> str | None:
        """A job that is killed whole is run again, as a scheduler would."""
        for _ in range(self.kills + 1):
            self.launcher = start(self.kind, f"{self.place.url}/run", self.scratch, self.place.environment)
            result = result_of(self.launcher, self.scratch)
            with self.guard:
                if self.launcher not in self.killed:
                    break
        if self.downtime.is_alive():
            self.downtime.join()
        return result

    def disturb(self, request: object_stores.Request) -> int | str | None:
        with self.guard:
            self.tally["requests"] += 1
            if request.method in ("PUT", "POST", "DELETE") and "/step-" in request.path:
                self.until_outage -= 1
                if self.until_outage == 0:
                    self.take_server_down()
                self.count_down(request)
            if self.dice.random() >= FAULT_SHARE:
                return None
            self.tally[f"fault: {(fault := self.dice.choice(FAULTS))}"] += 1
            return fault

    def count_down(self, request: object_stores.Request) -> None:
        workers = sorted(self.launcher.children(), key=lambda worker: worker.pid) if self.launcher.is_running() else []
        if not self.kills or len(workers) != 2 or any(worker in self.killed for worker in workers):
            return
        self.countdown -= 1
        if self.countdown:
            return
        everyone = [self.launcher, *workers]
        name, victims = self.dice.choice([("chief", workers[:1]), ("other worker", workers[1:]), ("job", everyone)])
        kill(victims)
        self.killed += [*victims, *workers]
        self.kills, self.countdown = self.kills - 1, self.dice.randint(1, JOBS[self.kind])
        moment = "a deletion" if request.method == "DELETE" else "a write"
        moment = "an upload in parts" if "upload" in request.path.partition("?")[2] else moment
        self.tally.update(["kills", f"kill of the {name}", f"kill in {moment}"])
        if self.outage == "with a kill" and not self.tally["outages"]:
            self.take_server_down()

    def take_server_down(self) -> None:
        self.server.kill()
        self.downtime.start()
        self.tally["outages"] += 1

    def leftovers(self) -> list[str]:
        """`fit` deletes its backup, and the loop keeps two checkpoints."""
        steps = {name.partition("/")[0] for name in self.place.names("run/")}
        extra = sorted(steps ^ (set() if self.kind[0] == "fit" else {"step-45", "step-48"}))
        return [*self.place.orphans("run"), *extra, *map(str, self.scratch.glob("tmp/instep-scratch-*"))]


@click.command()
@click.option("--kills", type=click.IntRange(1, 1000), default=50, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
def main(kills: int, seed: int) -> None:
    """See docs/storage.md. The exit code is 1 if any job fails, differs, misses a kill or leaves something."""
    if not object_stores.program("weed"):
        raise click.UsageError("It needs SeaweedFS, which .ci/run installs.")
    expected, tally, failures, began = {}, collections.Counter(), 0, time.monotonic()
    with object_stores.seal(os.environ), contextlib.closing(object_stores.SeaweedFS()) as server:
        for number, first in enumerate(range(0, kills, KILLS_A_JOB)):
            kind, outage = list(JOBS)[number % len(JOBS)], ("alone", "with a kill", None)[number % 3]
            if kind not in expected:
                with tempfile.TemporaryDirectory() as scratch:
                    expected[kind] = result_of(start(kind, "run", Path(scratch), {}), Path(scratch))
            with tempfile.TemporaryDirectory() as scratch:
                dice = random.Random(f"{seed} {number}")
                job = Job(server, kind, Path(scratch), min(KILLS_A_JOB, kills - first), outage, dice)
                with contextlib.closing(job.place.proxy):
                    result = job.run()
                is_equal, left = result is not None and result == expected[kind], job.leftovers()
                print(f"{' '.join(kind)}: {dict(job.tally)}. Equal: {is_equal}; left: {left}", flush=True)
                if not is_equal or left or job.kills:
                    failures += 1
                    print(Path(scratch, "output.log").read_text(), flush=True)
                tally += job.tally
    print(f"\n{dict(sorted(tally.items()))}\n{failures} job(s) failed, in {time.monotonic() - began:.0f} s.")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
