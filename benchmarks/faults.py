"""Kill, freeze, cut off and corrupt the hosts of elastic jobs. It needs root, Linux and iproute2."""

import collections
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import incidents
from fleet import hosts, jobs
from starts import CONTENDERS

HERE = Path(__file__).resolve().parent / "contenders"
DIGITS, ENDLESS = HERE / "under_faults.py", 10**5  # epochs
TURN_SECONDS = 0.7


@click.group()
def main() -> None:
    """See docs/performance.md."""


@main.command()
def sizes() -> None:
    """4, 3, 2 and 4 workers within one fit, against an unbroken run on one device."""
    rows, epochs = 150, 60
    with tempfile.TemporaryDirectory() as scratch, hosts(4) as fleet:
        expected = jobs.on_one_device(Path(scratch, "unbroken"), "fit", rows, epochs)
        for shard in ("none", "optimizer", "parameters"):
            (folder := Path(scratch, shard)).mkdir()
            flags = ["--min-workers", 2, "--max-workers", 4]
            with fleet.job(folder, flags, [jobs.PROGRAM, "fit", shard, rows, epochs]) as job:
                job.allow(0)
                job.start(0, 1, 2, 3)
                job.wait_for(4, steps=13)
                job.signal_host(0, signal.SIGKILL)
                job.wait_for(3, steps=13)
                job.launchers[2].terminate()
                job.wait_for(2, steps=13)
                job.start(0, 2)
                job.wait_for(4, steps=13)
                gap = jobs.gap(job.finish(), expected)
                counts = [own.workers for own in {step.start: step for step in job.steps()}.values()]
                print(f"shard={shard}: workers {counts}, steps redone {job.redone()}, largest difference {gap:.1e}")


def _seconds_to_recover(job: jobs.Job, kill, workers: int | None = None) -> float:
    before, killed = job.last().start, time.time()
    kill()
    job.wait_for(workers, after=before)
    return next(step.time for step in job.steps() if step.start > before) - killed


def _torchrun(job: jobs.Job, kills: int) -> None:
    """Both workers under one agent, which spares it a rendezvous between hosts."""
    flags = ["--nnodes=1", "--nproc-per-node=2", f"--max-restarts={kills + 1}", "--master-addr=127.0.0.1"]
    python = CONTENDERS["ddp"].python()
    command = [*job.enter(0)[:4], python, "-m", "torch.distributed.run", *flags, HERE / "under_torchrun.py"]
    variables = {"CONTROL": str(job.folder), "HOST": "0", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    job.run(0, command, os.environ | variables)


@main.command()
@click.option("--kills", type=click.IntRange(1), default=8, show_default=True)
@click.option("--before", type=click.Path(exists=True), help="Another checkout's src, to restart with too.")
def recovery(kills: int, before: str | None) -> None:
    """From a worker's kill to the next finished step. The contenders take turns, and the others are paused."""
    versions = {"release": CONTENDERS["release"].processes(2)[0]}
    versions |= {"before": {"PYTHONPATH": os.path.abspath(before)}} if before else {}
    seconds = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:

        def job_of(name: str, flags: list, *arguments: str) -> jobs.Job:
            (folder := Path(scratch, name)).mkdir()
            fleet = stack.enter_context(hosts(2, is_pinned=True))
            return stack.enter_context(fleet.job(folder, flags, [DIGITS, "none", ENDLESS, *arguments]))

        patient = ["--host-timeout", 3600]  # for the pauses
        contenders = {
            "elastic": job_of("elastic", ["--max-workers", 2, *patient]),
            **{name: job_of(name, ["--max-restarts", kills + 1], "backup") for name in versions},
            "torchrun": job_of("torchrun", []),
        }
        for turn in range(kills + 1):  # The first fills the caches.
            for name, job in contenders.items():
                if not turn:
                    _torchrun(job, kills) if name == "torchrun" else job.start(0, 1, **versions.get(name, {}))
                job.wait_for(2, steps=100)
                time.sleep(0 if turn else 4)
                victim = job.worker(turn % 2)
                seconds[name].append(_seconds_to_recover(job, lambda pid=victim: os.kill(pid, signal.SIGKILL)))
                job.wait_for(2, steps=20)
                # Its launchers go on, since they would take each other for lost.
                paused = [own for own in job.processes() if own.pid in (job.worker(0), job.worker(1))]
                job.signal(paused, signal.SIGSTOP)
                following = contenders[list(contenders)[(list(contenders).index(name) + 1) % len(contenders)]]
                job.signal(following.processes(), signal.SIGCONT)
        ours = statistics.median(seconds["elastic"][1:])
        for name, own in seconds.items():
            median = statistics.median(own[1:])
            print(f"{name}: {median:.2f} s ({min(own[1:]):.2f} to {max(own[1:]):.2f}). Ratio {ours / median:.2f}")
        print(f"Steps redone: at most {max(contenders['elastic'].redone())}, and {max(contenders['release'].redone())}")


@main.command()
@click.option("--minutes", type=click.IntRange(1), default=20, show_default=True)
def throughput(minutes: int) -> None:
    """A kill each minute: of a worker, and in turn of a whole host, which is started again at once."""
    with (
        tempfile.TemporaryDirectory() as folder,
        hosts(2, is_pinned=True) as fleet,
        fleet.job(folder, ["--max-workers", 2], [DIGITS, "none", ENDLESS]) as job,
    ):
        job.start(0, 1)
        job.wait_for(2, steps=1000)
        began, kills = time.time(), []
        for minute in range(minutes):
            host = minute // 2 % 2
            kills.append(time.time())
            if minute % 2:
                job.signal_host(host, signal.SIGKILL)
                job.start(host)
            else:
                os.kill(job.worker(host), signal.SIGKILL)
            time.sleep(began + 60 * (minute + 1) - time.time())
        steps, redone, status = job.steps(), job.redone(), [sys.executable, "-m", "instep", "status"]
        print(subprocess.run(status, stdout=subprocess.PIPE, text=True).stdout)

    def reached(moment: float) -> int:
        return max(step.number for step in steps if step.time <= moment)

    # The machine's speed drifts, so each minute is set against its own last 40 s, in which nothing has happened.
    done = [reached(kill + 60) - reached(kill) for kill in kills]
    undisturbed = [(reached(kill + 60) - reached(kill + 20)) * 1.5 for kill in kills]
    assert all(step.workers == 2 for step in steps for kill in kills if kill + 20 < step.time < kill + 60)
    for name, own in (("All minutes", slice(None)), ("A worker", slice(0, None, 2)), ("A host", slice(1, None, 2))):
        print(f"{name}: {sum(done[own]) / (sum(undisturbed[own]) or 1):.1%} of undisturbed throughput")
    print(f"Steps redone: at most {max(redone)}")


@main.command()
@click.option("--model", "models", multiple=True, default=["mlp", "resnet20"], show_default=True)
@click.option("--shard", "shards", multiple=True, default=["none", "parameters"], show_default=True)
@click.option("--rounds", type=click.IntRange(10), default=40, show_default=True)
def overhead(models: list[str], shards: list[str], rounds: int) -> None:
    """An elastic job's time for an epoch over a plain one's. The two take short turns, with all their processes."""
    for model, shard in itertools.product(models, shards):
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            turns: dict[jobs.Job, list[tuple[float, float]]] = {}
            for name, flags in (("elastic", ["--max-workers", 2]), ("plain", [])):
                (folder := Path(scratch, name)).mkdir()
                fleet = stack.enter_context(hosts(2, is_pinned=True))
                job = stack.enter_context(fleet.job(folder, flags, [HERE / "for_ever.py", model, shard]))
                job.start(0, 1)
                turns[job] = []
            for job in turns:
                job.wait_until((job.folder / "ends").exists)
            time.sleep(3)  # for the spares to load
            processes = {job: job.processes() for job in turns}
            jobs.Job.signal(itertools.chain(*processes.values()), signal.SIGSTOP)
            for _, job in itertools.product(range(rounds), turns):
                began = time.time()
                job.signal(processes[job], signal.SIGCONT)
                time.sleep(TURN_SECONDS)
                job.signal(processes[job], signal.SIGSTOP)
                turns[job].append((began, time.time()))
            ours, plain = (_seconds_an_epoch(job, own) for job, own in turns.items())
        print(f"{model}, shard={shard}: {ours:.3f} s over {plain:.3f} s is {ours / plain:.3f}", flush=True)


def _seconds_an_epoch(job: jobs.Job, turns: list[tuple[float, float]]) -> float:
    ends = [end for end in map(float, (job.folder / "ends").read_text().split()) if end > turns[0][0]]
    return sum(max(min(last, ends[-1]) - max(first, ends[0]), 0) for first, last in turns) / (len(ends) - 1)


@main.command("random")
@click.option("--faults", type=click.IntRange(1), default=1000, show_default=True)
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="The first job's. Each has the next."
)
@click.option("--jobs", "at_once", type=click.IntRange(1), default=1, show_default=True, help="Side by side.")
def at_random(faults: int, seed: int, at_once: int) -> None:
    """Seeded faults. To replay one job, give its seed and --faults 1. The exit code is 1 if any job fails."""
    seeds, planned = [], 0
    while planned < faults:
        seeds.append(seed + len(seeds))
        planned += sum(incidents.faults_in(name) for name, _ in incidents.plan(seeds[-1]))
    with tempfile.TemporaryDirectory() as scratch:
        fit, loop = (
            jobs.on_one_device(Path(scratch, own), own, incidents.ROWS, incidents.EPOCHS) for own in ("fit", "loop")
        )

    def run(own: int) -> incidents.Outcome | None:
        began, kind = time.monotonic(), " ".join(incidents.KINDS[own % len(incidents.KINDS)])
        try:
            outcome = incidents.run(own, {"fit": fit, "backup": fit, "loop": loop})
        except (AssertionError, OSError, subprocess.TimeoutExpired):
            print(f"Seed {own}, {kind}: FAILED, in {incidents.plan(own)}\n{traceback.format_exc()}", flush=True)
            return None
        far = [(name, steps) for name, steps in outcome.redone if steps > 1]
        facts = f"{outcome.faults.total()} faults in {time.monotonic() - began:.0f} s, difference {outcome.gap:.1e}"
        print(f"Seed {own}, {kind}: {facts}. More than a step redone: {far}", flush=True)
        return outcome

    with ThreadPoolExecutor(at_once) as pool:
        outcomes = list(filter(None, pool.map(run, seeds)))
    tally = sum((own.faults for own in outcomes), collections.Counter())
    print(f"\n{len(outcomes)} of {len(seeds)} jobs ended well, after {tally.total()} faults: {dict(tally)}")
    redone = collections.Counter(min(steps, 2) for own in outcomes for _, steps in own.redone)
    print(f"Starts that redid no step, one, or more: {redone[0]}, {redone[1]}, {redone[2]}")
    sys.exit(len(outcomes) < len(seeds))


if __name__ == "__main__":
    main()
