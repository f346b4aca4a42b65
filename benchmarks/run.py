"""Train models with instep and its peers, in turns, and print how they compare. See docs/benchmarks.md."""

import json
import math
import statistics
import sys
from typing import TextIO

import click
from contenders.workload import BATCH, SHAPES
from starts import CONTENDERS

FIGURES = {"step_ms": "step, ms", "first_step_s": "first step, s", "peak_mib": "peak memory, MiB"}
Results = dict[str, list[dict[str, float]]]  # by contender, one entry for each round


@click.command()
@click.option(
    "--model", "models", type=click.Choice(list(SHAPES)), multiple=True, help="Repeatable. [default: all but wide]"
)
@click.option("--ours", type=click.Choice(list(CONTENDERS)), default="instep", help="Compare this with the others.")
@click.option("--only", type=click.Choice(list(CONTENDERS)), multiple=True, help="Run these peers alone. Repeatable.")
@click.option("--workers", type=click.Choice([2, 4, 8, 16]), default=2, show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True, help="Runs of each contender.")
@click.option("--json", "json_file", type=click.File("w", encoding="utf-8"), help="Also write every run's figures.")
def main(
    models: tuple[str, ...], ours: str, only: tuple[str, ...], workers: int, rounds: int, json_file: TextIO | None
) -> None:
    """Compare step time, time to the first step and peak memory. A ratio below 1 means that instep is ahead."""
    chosen = [name for name in CONTENDERS if not only or name in (ours, *only)]
    for name in chosen:
        CONTENDERS[name].python()
    everything = {}
    for model in models or ("mlp", "cnn", "resnet20", "transformer"):
        # Only ResNet-20 has batch statistics, so the other models run the same step under both settings.
        names = [name for name in chosen if name != "instep-global" or model == "resnet20" or name == ours]
        everything[model] = _measure(model, names, workers, rounds)
        print(f"\n{model}: {workers} workers, global batch {BATCH}, median (least to most) of {rounds} runs\n")
        print(_table(everything[model], ours), flush=True)
    if json_file is not None:
        json.dump(everything, json_file, indent=2)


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
