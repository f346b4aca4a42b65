"""Measure training with 2 workers and 2 parameter servers. See docs/performance.md."""

import contextlib
import json
import os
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
from starts import COMMON, CONTENDERS, HERE, ON_CPU, free_addresses

SCRIPTS = HERE / "contenders"
LAUNCH = [sys.executable, "-m", "instep", "launch", "--workers", "2"]


@click.group()
def main() -> None:
    os.environ.update(COMMON | ON_CPU)


@main.command()
@click.option("--model", "models", type=click.Choice(["mlp", "embedding"]), multiple=True, default=["mlp", "embedding"])
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--optimizers", type=click.Choice(["legacy", "new"]), default="legacy", help="tf_keras has two kinds.")
def speed(models: tuple[str, ...], rounds: int, optimizers: str) -> None:
    """Steps a second, in turns with TensorFlow's ParameterServerStrategy."""
    python = CONTENDERS["tensorflow"].python()

    def ours(model: str, folder: str) -> None:
        subprocess.run([*LAUNCH, "--ps", "2", SCRIPTS / "with_instep_servers.py", model, folder], check=True)

    def theirs(model: str, folder: str) -> None:
        counts = {"worker": 2, "ps": 2, "chief": 1}
        addresses = free_addresses(sum(counts.values()))
        cluster = {job: [addresses.pop() for _ in range(count)] for job, count in counts.items()}
        with contextlib.ExitStack() as stack, Path(folder, "log").open("w") as log:
            for job, index in [(name, n) for name, count in counts.items() for n in range(count)]:
                config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
                command = [python, SCRIPTS / "with_tensorflow_servers.py", model, folder, optimizers]
                settings = {**os.environ, "TF_CONFIG": config, "TF_USE_LEGACY_KERAS": "1"}
                stack.callback((task := subprocess.Popen(command, env=settings, stdout=log, stderr=log)).kill)
            if task.wait(900):
                sys.exit(Path(folder, "log").read_text(errors="replace"))

    for model in models:
        rates: dict[object, list[float]] = {ours: [], theirs: []}
        for turn in range(rounds):
            for run in (ours, theirs)[:: 1 - 2 * (turn % 2)]:
                with tempfile.TemporaryDirectory() as folder:
                    run(model, folder)
                    rates[run].append(json.loads(Path(folder, "result.json").read_bytes())["steps_per_second"])
        texts = [f"{statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f})" for own in rates.values()]
        ratio = statistics.median(rates[ours]) / statistics.median(rates[theirs])
        print(f"{model}: instep {texts[0]}, TensorFlow {texts[1]} steps a second. Ratio {ratio:.2f}", flush=True)


@main.command()
def tables() -> None:
    """The bytes of a step, and the workers' peak memory, with 100,000 and 1,000,000 rows."""
    for rows in (100_000, 1_000_000):
        subprocess.run([*LAUNCH, "--ps", "2", SCRIPTS / "on_servers.py", "table", str(rows)], check=True)


@main.command()
@click.argument("folder")
@click.option("--seeds", type=click.IntRange(1), default=3, show_default=True)
def accuracy(folder: str, seeds: int) -> None:
    """Train the MLP on the Fashion-MNIST in FOLDER, synchronously and not."""
    for seed in range(seeds):
        for servers in ([], ["--ps", "2"]):
            subprocess.run([*LAUNCH, *servers, SCRIPTS / "on_servers.py", "accuracy", folder, str(seed)], check=True)


@main.command()
@click.option("--workers", default=20, show_default=True, help="How many to kill.")
@click.option("--servers", default=3, show_default=True, help="Likewise.")
@click.option("--seed", default=0, show_default=True)
def kills(workers: int, servers: int, seed: int) -> None:
    """Kill workers and servers at random moments of one `fit`. Check its count of steps, and that nothing is left."""
    dice = random.Random(seed)
    victims = dice.sample(["Worker"] * workers + ["ParameterServer"] * servers, workers + servers)
    with tempfile.TemporaryDirectory() as folder:
        job = psutil.Popen([*LAUNCH, "--ps", "2", SCRIPTS / "on_servers.py", "survive"], cwd=folder)
        seen, mark, began = set(), Path(folder, "moving"), time.monotonic()
        for victim in victims:
            mark.unlink(missing_ok=True)
            while not mark.exists() and job.poll() is None:
                time.sleep(0.05)
            time.sleep(dice.uniform(0.2, 3))
            while not (found := [own for own in job.children(recursive=True) if _is_actor(own, victim)]):
                if job.poll() is not None:
                    sys.exit("The job has ended too early.")
                time.sleep(0.2)
            seen.update(job.children(recursive=True))
            dice.choice(found).send_signal(signal.SIGKILL)
        Path(folder, "enough").touch()
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                seen.update(job.children(recursive=True))
            time.sleep(0.2)
        left = [own for own in psutil.wait_procs(seen, 10)[1] if own.status() != psutil.STATUS_ZOMBIE]
    seconds = time.monotonic() - began
    print(f"Exit code {job.returncode} after {seconds:.0f} s. {len(left)} of {len(seen)} processes are left.")
    sys.exit(job.returncode or bool(left))


def _is_actor(process: psutil.Process, kind: str) -> bool:
    with contextlib.suppress(psutil.Error):
        return "".join(process.cmdline()).startswith(f"ray::{kind}")
    return False


if __name__ == "__main__":
    main()
