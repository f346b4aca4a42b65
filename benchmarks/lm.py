"""Fine-tune a published language model with `instep train lm` and with FSDP2, in turns. See docs/performance.md."""

import json
import math
import os
import random
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

from instep.cluster.resources import usable_gpus

import click
from starts import HERE, ON_CPU, TRANSFORMERS, run_processes

FIGURES = {"tokens_per_second": "tokens a second", "peak_mib": "a worker's peak memory, MiB"}
# Each is one token in every common vocabulary, so a document fills its row exactly, and neither side pads.
WORDS = ("the", "of", "and", "to", "in", "is", "that", "for", "it", "with", "as", "was", "on", "be", "at", "by")


@click.command()
@click.option("--model", default="distilbert/distilgpt2", show_default=True, help="Its tokenizer must add no token.")
@click.option("--workers", type=click.IntRange(1), default=2, show_default=True)
@click.option("--batch", type=click.IntRange(1), default=8, show_default=True, help="Rows, over all workers.")
@click.option("--length", type=click.IntRange(2), default=256, show_default=True, help="Tokens a row.")
@click.option("--steps", type=click.IntRange(2), default=6, show_default=True, help="The first is not timed.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each contender.")
@click.option("--flags", default="--shard parameters", show_default=True, help="For instep train lm.")
@click.option("--peer-python", metavar="FILE", help="One that has PyTorch and transformers. [default: install them]")
def main(rounds: int, peer_python: str | None, **settings: object) -> None:
    """Compare tokens a second and peak memory, in float32 with AdamW, clipping and the model's own dropout.

    instep's memory is that of the whole command, which also writes a checkpoint and the export.
    """
    os.environ.update({} if usable_gpus() else ON_CPU)
    python = peer_python or TRANSFORMERS.python()
    results: dict[str, list[dict[str, float]]] = {"instep": [], "fsdp2": []}
    for turn in range(rounds):
        for name in sorted(results, reverse=bool(turn % 2)):
            results[name].append(own := _measure(python if name == "fsdp2" else None, **settings))
            print(f"round {turn + 1}, {name}: {own['tokens_per_second']:.1f} tokens/s", file=sys.stderr)
    runs = [run for runs in results.values() for run in runs]
    is_alike = len({(run["trainable_parameters"], run["tokens"]) for run in runs}) == 1
    if not is_alike or not all(math.isclose(run["losses"][-1], runs[0]["losses"][-1], rel_tol=0.1) for run in runs):
        sys.exit(f"The contenders did not train the same model on the same tokens: {results}")
    print(f"\n{settings}, median (range) of {rounds} runs. instep ran with {results['instep'][0]['parallelism']}\n")
    print("| | instep | fsdp2 | instep / fsdp2 |\n|---|---|---|---|")
    for figure, title in FIGURES.items():
        values = [[run[figure] for run in runs] for runs in results.values()]
        cells = [f"{statistics.median(own):.0f} ({min(own):.0f} to {max(own):.0f})" for own in values]
        print(f"| {title} | {' | '.join(cells)} | {statistics.median(values[0]) / statistics.median(values[1]):.2f} |")


def _measure(
    peer: str | Path | None, model: str, workers: int, batch: int, length: int, steps: int, flags: str
) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        data, peaks, chance = Path(folder, "data.jsonl"), Path(folder, "peaks"), random.Random(0)
        texts = (" ".join(chance.choices(WORDS, k=length - 1)) for _ in range(batch * steps))
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
        if peer:
            given = json.dumps({"model": model, "data": str(data), "batch": batch, "folder": folder})
            command, processes = (
                [peer, HERE / "contenders" / TRANSFORMERS.script, given],
                TRANSFORMERS.processes(workers),
            )
        else:
            own = {"pretrained": model, "data": data, "model-dir": folder, "workers": workers, "batch-size": batch}
            own |= {"sequence-length": length, "eval-share": 0, "save-every": steps}
            command = [sys.executable, "-m", "instep", "train", "lm", *(f"--{name}={v}" for name, v in own.items())]
            command, processes = command + shlex.split(flags), [{"INSTEP_CACHE_DIR": f"{folder}/programs"}]
        run_processes(
            [sys.executable, HERE / "contenders" / "peak.py", peaks, *command], processes, Path(folder, "log")
        )
        result = json.loads(Path(folder, "results.json").read_bytes())
        return result | {"peak_mib": max(map(float, peaks.read_text(encoding="utf-8").split()))}


if __name__ == "__main__":
    main()
