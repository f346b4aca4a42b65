"""Train models with instep and its peers, in turns, and print how they compare. See docs/performance.md."""

import json
import math
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
from typing import TextIO

from instep.cluster.resources import usable_gpus

import click
from contenders.workload import BATCH, SHAPES
from starts import CONTENDERS, INSTALLED, ON_CPU

FIGURES = {"step_ms": "step, ms", "first_step_s": "first step, s", "peak_mib": "peak memory, MiB"}
MODELS = {"cpu": ["mlp", "cnn", "resnet20", "transformer", "lstm", "recommender"]}
MODELS["gpu"] = ["resnet50", "gpt2"]
PEERS = {
    "cpu": ["instep-global", "ddp", "ddp-compiled", "tensorflow", "keras-distribution"],
    "gpu": ["ddp", "ddp-compiled", "keras-distribution"],
}
Results = dict[str, list[dict[str, float]]]  # by contender, one entry for each round


@click.command()
@click.option("--model", "models", type=click.Choice(list(SHAPES)), multiple=True, help="Repeatable.")
@click.option("--ours", type=click.Choice(list(CONTENDERS)), default="instep", help="Compare this with the others.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Run these peers alone. Repeatable.")
@click.option("--workers", type=click.Choice([1, 2, 4, 8, 16]), help="[default: one for each GPU, or else 2]")
@click.option("--batch", type=click.IntRange(1), help=f"Rows, over all workers. [default: {BATCH}; gpt2, 8 a worker]")
@click.option("--precision", type=click.Choice(["float32", "mixed"]), help="[default: mixed on a GPU]")
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Runs of each contender.")
@click.option("--installed-peers", is_flag=True, help="Take the peers from this environment, and install nothing.")
@click.option("--json", "json_file", type=click.File("w", encoding="utf-8"), help="Also write every run's figures.")
def main(
    models: tuple[str, ...],
    ours: str,
    only: tuple[str, ...],
    workers: int | None,
    batch: int | None,
    precision: str | None,
    rounds: int,
    installed_peers: bool,
    json_file: TextIO | None,
) -> None:
    """Compare step time, time to the first step and peak memory. A ratio below 1 means that instep is ahead.

    It uses the GPUs if JAX has any. Mixed precision is bfloat16.
    """
    gpus = len(usable_gpus())
    workers, device = workers or gpus or 2, "gpu" if gpus else "cpu"
    if (batch or BATCH) % workers:
        raise click.UsageError(f"{workers} workers cannot share a batch of {batch or BATCH} equally. Change --batch.")
    os.environ.update({} if gpus else ON_CPU, BENCHMARK_DEVICE=device)
    os.environ[INSTALLED] = "1" * installed_peers
    chosen = [name for name in CONTENDERS if name in (ours, *(only or PEERS[device]))]
    print(f"Processor: {_processor()}")
    for name in chosen:
        CONTENDERS[name].python()
    everything = {}
    for model in models or MODELS[device]:
        os.environ["BENCHMARK_PRECISION"] = own = precision or ("mixed" if gpus else "float32")
        os.environ["BENCHMARK_BATCH"] = rows = str(batch or (8 * workers if model == "gpt2" else BATCH))
        # Only the ResNets have batch statistics, so the other models run the same step under both settings.
        names = [name for name in chosen if name != "instep-global" or "resnet" in model or name == ours]
        everything[model] = _measure(model, names, workers, rounds)
        print(f"\n{model}, {own}: {workers} {device} worker(s), batch {rows}, median (range) of {rounds} runs\n")
        print(_table(everything[model], ours), flush=True)
    if json_file is not None:
        json.dump(everything, json_file, indent=2)


def _processor() -> str:
    listing = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"] if usable_gpus() else ["lscpu"]
    text = subprocess.run(listing, capture_output=True, text=True).stdout if shutil.which(listing[0]) else ""
    return next(iter(re.findall(r"Model name:\s*(.+)", text) or text.splitlines()), platform.processor())


def _measure(model: str, names: list[str], workers: int, rounds: int) -> Results:
    results: Results = {name: [] for name in names}
    for turn in range(rounds):
        first = turn % len(names)  # so that no contender always follows the same one
        for name in names[first:] + names[:first]:
            results[name].append(CONTENDERS[name].measure(model, workers))
            print(f"{model}, round {turn + 1}, {name}: {results[name][-1]['step_ms']:.2f} ms", file=sys.stderr)
    runs = [run for runs in results.values() for run in runs]
    if len({run["parameters"] for run in runs}) != 1 or not all(math.isfinite(run["loss"]) for run in runs):
        sys.exit(f"The contenders did not all train the same {model}: {results}")
    return results


def _table(results: Results, ours: str) -> str:
    rows = [["", *(cell for title in FIGURES.values() for cell in (title, f"{ours} / this"))]]
    for name, runs in results.items():
        rows.append([name])
        for figure in FIGURES:
            values = [run[figure] for run in runs]
            median, digits = statistics.median(values), 0 if min(values) >= 100 else 1
            ratio = statistics.median(run[figure] for run in results[ours]) / median
            spread = f"{min(values):.{digits}f} to {max(values):.{digits}f}"
            rows[-1] += [f"{median:.{digits}f} ({spread})", "" if name == ours else f"{ratio:.2f}"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


if __name__ == "__main__":
    main()
