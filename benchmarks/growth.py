"""Show how time and memory grow with devices, steps, rows and parameters. See docs/performance.md."""

import multiprocessing
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import instep

import click
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent / "contenders"))
import keras_models
import workload


@click.group()
def main() -> None:
    """Each measurement runs in a fresh process, on logical CPUs."""


@main.command()
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def devices(rounds: int) -> None:
    """The time to ResNet-20's first compiled step of a custom loop, on 2 and on 32 devices."""
    seconds = [[_in_a_process(_first_step, count) for count in (2, 32)] for _ in range(rounds)]
    few, many = map(statistics.median, zip(*seconds, strict=True))
    print(f"2 devices: {few:.1f} s; 32 devices: {many:.1f} s; ratio {many / few:.2f}")


@main.command()
def steps() -> None:
    """Memory and threads over 10,000 small steps on 2 devices, eager and compiled."""
    for mode in ("eager", "compiled"):
        for step, mib, threads in _in_a_process(_many_steps, mode):
            print(f"{mode}, after {step:6,} steps: {mib:.0f} MiB, {threads} threads")


@main.command()
def rows() -> None:
    """An epoch of the MLP through `fit` on 2 devices, with ten times the rows."""
    for count in (25_600, 256_000):
        seconds, mib, data = _in_a_process(_epoch, count)
        print(f"{count:7,} rows: {seconds:.1f} s; {mib:.0f} MiB, of which {mib - data:.0f} are not the data")


@main.command()
def plan() -> None:
    """The time and the memory to plan a transformer of 1.6 billion parameters on 256 devices."""
    started = time.perf_counter()
    text, mib = _in_a_process(_large_plan)
    print(f"{text}\n\n{time.perf_counter() - started:.1f} s; {mib:.0f} MiB")


def _in_a_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def _start(count: int, name: str) -> tuple[Any, Any]:
    instep.set_logical_cpus(count)
    import keras

    strategy = instep.MirroredStrategy([f"CPU:{index}" for index in range(count)])
    with strategy.scope():
        if name in workload.SHAPES:
            return strategy, keras_models.build(keras, name)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(10)])
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return strategy, model


def _data(count: int, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    generator = np.random.default_rng(0)
    return generator.random((count, *shape), dtype=np.float32), generator.integers(0, 10, count)


def _first_step(count: int) -> float:
    strategy, model = _start(count, "resnet20")
    (batch,) = strategy.distribute_dataset([_data(workload.BATCH, workload.SHAPES["resnet20"])])
    started = time.perf_counter()
    float(keras_models.custom_step(instep, strategy, model)(batch))
    return time.perf_counter() - started


def _many_steps(mode: str) -> list[tuple[int, float, int]]:
    strategy, model = _start(2, "small")
    step, process, found = keras_models.custom_step(instep, strategy, model), psutil.Process(), []
    batches = strategy.distribute_dataset(instep.data.Dataset.from_tensors(_data(8, (4,))).repeat(10_000))
    for number, batch in enumerate(batches, 1):
        float((step if mode == "compiled" else step.python_function)(batch))
        if number in (1_000, 5_000, 10_000):
            found.append((number, process.memory_info().rss / 2**20, process.num_threads()))
    return found


def _large_plan() -> tuple[str, float]:
    make = runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "language_model.py"))["make_model"]
    sizes = {"length": 1024, "width": 2048, "heads": 32, "blocks": 28, "vocabulary": 50304}
    return str(instep.plan(lambda: make(**sizes), 256, devices=256, memory="24GiB")), workload.peak_mib()


def _epoch(count: int) -> tuple[float, float, float]:
    _, model = _start(2, "mlp")
    x, y = _data(count, workload.SHAPES["mlp"])
    model.fit(x, y, batch_size=workload.BATCH, steps_per_epoch=1, verbose=0)
    started = time.perf_counter()
    model.fit(x, y, batch_size=workload.BATCH, verbose=0)
    return time.perf_counter() - started, workload.peak_mib(), (x.nbytes + y.nbytes) / 2**20


if __name__ == "__main__":
    main()
