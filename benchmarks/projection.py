"""Project a step to many devices, from its collectives as lowered for CUDA. See docs/performance.md."""

import math
import re
import sys
from pathlib import Path

import instep

import click
import keras
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent / "contenders"))
import keras_models
import workload

DEVICES = (8, 32, 64, 256)


@click.command()
@click.option("--model", type=click.Choice(list(workload.SHAPES)), required=True)
@click.option("--step-ms", type=click.FloatRange(0, min_open=True), required=True, help="One device's step, alone.")
@click.option("--gigabits", type=click.FloatRange(0, min_open=True), default=100, show_default=True, help="A second.")
@click.option("--latency-us", type=click.FloatRange(0), default=10, show_default=True, help="Of one hop.")
def main(model: str, step_ms: float, gigabits: float, latency_us: float) -> None:
    """Each device keeps its rows, each sum goes round a ring, and nothing overlaps."""
    sizes = _collectives(model)
    print(f"{len(sizes)} collective(s) a step, of {sum(sizes):,} bytes. Projected efficiency:")
    for count in DEVICES:
        seconds = sum(2 * (count - 1) * (latency_us / 1e6 + size / count * 8 / (gigabits * 1e9)) for size in sizes)
        print(f"{count:4} devices: {step_ms / (step_ms + 1000 * seconds):.0%}")


def _collectives(name: str) -> list[int]:
    """The bytes of each."""
    instep.set_logical_cpus(2)
    strategy = instep.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        model = keras_models.build(keras, name)
    rows = (np.zeros((2, *model.input_shape[1:]), model.input.dtype), np.zeros(2, "int32"))
    step = keras_models.custom_step(instep, strategy, model)
    text = step.export("cuda", next(iter(strategy.distribute_dataset([rows])))).mlir_module()
    if others := re.findall(r"all_gather|all_to_all|collective_permute|reduce_scatter|@instep_\w+", text):
        sys.exit(f"The program has more than sums: {set(others)}")
    found = re.findall(r'"stablehlo\.all_reduce".*?\}\) : \(tensor<([\dx]*)[a-z]+(\d+)>\)', text, re.DOTALL)
    return [math.prod(map(int, shape.split("x")[:-1])) * int(bits) // 8 for shape, bits in found]


if __name__ == "__main__":
    main()
