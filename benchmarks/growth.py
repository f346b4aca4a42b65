"""Show how time and memory grow with devices, steps, rows and parameters. See docs/performance.md."""

import contextlib
import multiprocessing
import os
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import instep
from instep.cluster.keys import new_key
from instep.cluster.launch.environment import reserved_address, worker_environment

import click
import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parent / "contenders"))
import keras_models
import workload

_STEPS = 8


@click.group()
def main() -> None:
    """Each measurement runs in a fresh process, on logical CPUs."""


@main.command()
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--model", type=click.Choice(["mlp", "resnet20"]), default="resnet20", show_default=True)
def devices(rounds: int, model: str) -> None:
    """The time to trace and compile a step of `fit`, and the host's time for each step, on 2 to 256 devices."""
    counts = (2, 8, 32, 256)
    found = [[_in_a_process(_compile_and_dispatch, count, model) for count in counts] for _ in range(rounds)]
    for count, own in zip(counts, zip(*found, strict=True), strict=True):
        seconds, milliseconds = map(statistics.median, zip(*own, strict=True))
        print(f"{count:3} devices: compiled in {seconds:.1f} s; the host takes {milliseconds:.2f} ms a step")


@main.command()
def rounds() -> None:
    """A round of the workers' channel, in 64 real processes that form jobs of 2 to 64 workers.

    They share the cores and their caches alike each time, so the processor time of each counts.
    """
    os.environ["INSTEP_KEY"] = new_key()
    command = [sys.executable, Path(__file__).with_name("contenders") / "in_rounds.py"]
    for count in (2, 4, 16, 64):
        with contextlib.ExitStack() as stack:
            jobs = [[stack.enter_context(reserved_address()) for _ in range(count)] for _ in range(64 // count)]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE) | {"stderr": subprocess.DEVNULL}
            environments = [worker_environment(job, index, None) for job in jobs for index in range(count)]
            workers = [stack.enter_context(subprocess.Popen(command, env=own, **pipes)) for own in environments]
            for worker in workers:
                worker.stdout.readline()
            for worker in workers:
                worker.stdin.close()
            times = [float(worker.stdout.read()) for worker in workers]
        print(f"{count:2} workers: {1e6 * statistics.median(times):.0f} µs of a worker's core for a round")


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


def _compile_and_dispatch(count: int, name: str) -> tuple[float, float]:
    """Seconds and milliseconds of this thread alone, since the logical devices share the cores."""
    os.environ["INSTEP_CACHE_DIR"] = ""
    _, model = _start(count, name)
    import jax
    import keras

    spent: list[float] = []
    events = ("jaxpr_to_mlir_module_duration", "backend_compile_duration", "jaxpr_trace_duration")
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, fun_name="", **_: spent.append(
            duration_secs * (event.endswith(events) and ("train_step" in fun_name or fun_name == "enclosing"))
        )
    )
    x, y = _data(256 * _STEPS, workload.SHAPES[name])
    model.fit(x, y, batch_size=256, steps_per_epoch=1, verbose=0)
    seconds, times = sum(spent), []
    hooks = dict.fromkeys(("on_epoch_begin", "on_epoch_end"), lambda *_: times.append(time.thread_time()))
    clock = keras.callbacks.LambdaCallback(**hooks)
    model.fit(x, y, batch_size=256, epochs=2, verbose=0, callbacks=[clock])
    return seconds, 1000 * (times[-1] - times[-2]) / _STEPS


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
