"""Kill, freeze or terminate random workers at random moments, and compare each job with an unbroken one."""

import collections
import contextlib
import itertools
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
import psutil

SCRIPT = Path(__file__).resolve().parent / "contenders" / "under_faults.py"
JOBS = [("fit", "none"), ("fit", "parameters"), ("loop", "none"), ("loop", "optimizer")]
SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "terminate": signal.SIGTERM}
FAULTS_A_JOB, SAVE_EVERY, STALL_SECONDS, HANG_SECONDS = 4, 15, 4, 120


class Job:
    """One `instep launch` of two workers, in a folder of its own."""

    def __init__(self, folder: Path, kind: tuple[str, str]) -> None:
        flags = ["--workers", "2", "--max-restarts", str(FAULTS_A_JOB), "--stall-timeout", str(STALL_SECONDS)]
        self.folder, self.seen, self.ports = folder, set(), set()
        with (folder / "output.log").open("w") as output:
            command = [sys.executable, "-m", "instep", "launch", *flags, str(SCRIPT), *kind]
            self.launcher = psutil.Popen(command, cwd=folder, stdout=output, stderr=subprocess.STDOUT)

    def steps(self) -> list[tuple[int, int, float]]:
        """The start, the number and the time of each step so far."""
        path = self.folder / "steps.log"
        rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [(int(start), int(step), float(moment)) for start, step, moment in rows]

    def wait_until(self, condition, pause: float = 0.02) -> None:
        deadline = time.monotonic() + HANG_SECONDS
        while not condition():
            if time.monotonic() > deadline or self.launcher.poll() is not None:
                raise TimeoutError
            time.sleep(pause)

    def new_workers(self) -> list[psutil.Process]:
        def find() -> list[psutil.Process]:
            return [child for child in self.launcher.children() if child not in self.seen]

        self.wait_until(lambda: len(find()) == 2)
        self.seen.update(workers := sorted(find(), key=lambda worker: worker.pid))
        return workers

    def disturb(self, start: int, moment: str, fault: str, dice: random.Random) -> float:
        """Inject one fault into that start of the workers, and return when."""
        worker, part, steps = dice.choice(self.new_workers()), dice.random(), dice.randint(1, 40)
        if moment == "start-up":
            time.sleep(2.5 * part)
        else:
            self.wait_until(lambda: sum(own == start for own, _, _ in self.steps()) >= steps)
            self.ports.update(link.laddr.port for link in worker.net_connections() if link.status == "LISTEN")
        if moment == "save":
            self.wait_until(lambda: any(self.folder.glob("backup/step-*/instep-unfinished")), pause=0.001)
            time.sleep(0.01 * part)
        worker.send_signal(SIGNALS[fault])
        return time.time()

    def finish(self) -> tuple[str | None, int]:
        """The result, and how many processes and ports are left."""
        with contextlib.suppress(psutil.TimeoutExpired):
            self.launcher.wait(HANG_SECONDS)
        is_well = self.launcher.poll() == 0
        left = [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(self.folder)]
        ports = self.ports & {link.laddr.port for link in psutil.net_connections() if link.status == "LISTEN"}
        for process in left:
            process.kill()
        return (self.folder / "result.json").read_text() if is_well else None, len(left) + len(ports)


@click.command()
@click.option("--faults", type=click.IntRange(1), default=100, show_default=True)
@click.option("--seed", type=int, default=0, show_default=True)
def main(faults: int, seed: int) -> None:
    """See docs/performance.md. The exit code is 1 if any job hangs, differs, leaves something or redoes too much."""
    dice, expected = random.Random(seed), {}
    tally, redone, recoveries, failures = collections.Counter(), [], collections.defaultdict(list), 0
    for number, first in enumerate(range(0, faults, FAULTS_A_JOB)):
        kind = JOBS[number % len(JOBS)]
        plan = [
            (dice.choice(["start-up", "step", "save"]), dice.choice(list(SIGNALS)), random.Random(dice.random()))
            for _ in range(min(FAULTS_A_JOB, faults - first))
        ]
        with tempfile.TemporaryDirectory() as scratch:
            if kind not in expected:
                (Path(scratch) / "unbroken").mkdir()
                expected[kind] = Job(Path(scratch).resolve() / "unbroken", kind).finish()[0]
            job, moments = Job(Path(scratch).resolve(), kind), []
            with contextlib.suppress(TimeoutError):
                for start, fault in enumerate(plan):
                    moments.append(job.disturb(start, *fault))
                    tally[fault[:2]] += 1
            (result, left), steps = job.finish(), job.steps()
            own = [before[1] + 1 - after[1] for before, after in itertools.pairwise(steps) if before[0] != after[0]]
            for start, moment in enumerate(moments):
                # The compiled step is in the cache once a start has got as far as a step.
                following = next((at for own_start, _, at in steps if own_start == start + 1), None)
                if following and plan[start][0] != "start-up":
                    recoveries[plan[start][1]].append(following - moment)
            is_equal = result is not None and result == expected[kind]
            is_well = is_equal and not left and len(moments) == len(plan) and max(own, default=0) <= 2 * SAVE_EVERY + 2
            failures, redone = failures + (not is_well), redone + own
            faults_text = ", ".join(f"{fault} in {moment}" for moment, fault, _ in plan)
            print(f"{' '.join(kind)}: {faults_text}. Equal: {is_equal}; redone: {own}; left: {left}", flush=True)
            if not is_well:
                print((job.folder / "output.log").read_text(), flush=True)
    print(f"\n{tally.total()} faults: {dict(sorted(tally.items()))}\n{failures} job(s) failed.")
    print(f"Steps redone, saving every {SAVE_EVERY}: at most {max(redone, default=0)}")
    for fault, seconds in sorted(recoveries.items()):
        median, most = statistics.median(seconds), max(seconds)
        print(f"From a {fault} to the next step: median {median:.1f} s, most {most:.1f} s, of {len(seconds)}")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
