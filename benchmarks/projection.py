"""Project a step to many devices, from its collectives as lowered for CUDA. See docs/performance.md."""

import bisect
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
    """Each device keeps its rows. A sum goes round a ring once its bucket is ready, beside the rest of the step."""
    sums = _collectives(model)
    print(f"{len(sums)} collective(s) a step, of {sum(size for _, size in sums):,} bytes. Projected efficiency:")
    for count in DEVICES:
        end = 0.0
        for share, size in sums:
            hop = latency_us / 1e3 + size / count * 8 / (gigabits * 1e6)
            end = max(end, share * step_ms) + 2 * (count - 1) * hop
        print(f"{count:4} devices: {step_ms / max(step_ms, end):.0%}")


def _collectives(name: str) -> list[tuple[float, int]]:
    """For each, the share of the step's products that come before it, and its bytes."""
    instep.set_logical_cpus(2)
    strategy = instep.MirroredStrategy(["CPU:0", "CPU:1"], batch_statistics="replica")
    strategy._group.mesh.platform = "gpu"  # so that the step takes the path that it would there
    with strategy.scope():
        model = keras_models.build(keras, name)
    rows = (np.zeros((2, *model.input_shape[1:]), model.input.dtype), np.zeros(2, "int32"))
    step = keras_models.custom_step(instep, strategy, model)
    text = step.export("cuda", next(iter(strategy.distribute_dataset([rows])))).mlir_module()
    if others := re.findall(r"all_gather|all_to_all|collective_permute|reduce_scatter|@instep_\w+", text):
        sys.exit(f"The program has more than sums: {set(others)}")
    products = [match.start() for match in re.finditer(r"stablehlo\.(convolution|dot_general)", text)]
    found = re.finditer(r'"stablehlo\.all_reduce".*?\}\) : \(tensor<([\dx]*)[a-z]+(\d+)>\)', text, re.DOTALL)
    return [
        (
            bisect.bisect(products, own.start()) / len(products),
            math.prod(map(int, own[1].split("x")[:-1])) * int(own[2]) // 8,
        )
        for own in found
    ]


if __name__ == "__main__":
    main()
