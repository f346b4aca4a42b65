"""What saving costs, and whether resuming late takes longer than resuming early. See docs/performance.md."""

import contextlib
import io
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import instep

import click

sys.path.insert(0, str(Path(__file__).resolve().parent / "contenders"))


@click.group()
def main() -> None:
    """Each figure is a ratio of runs that alternate."""


@main.command()
@click.option("--rounds", type=click.IntRange(1), default=30, show_default=True)
def saving(rounds: int) -> None:
    """The MLP on two workers, with a checkpoint every 100 steps and without."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "instep", "launch", "--workers", "2", __file__, "saving-worker"]
        subprocess.run([*command, str(rounds), folder], check=True)


@main.command(hidden=True)
@click.argument("rounds", type=int)
@click.argument("folder")
def saving_worker(rounds: int, folder: str) -> None:
    strategy = instep.create_strategy()
    import keras
    import keras_models
    import numpy as np

    with strategy.scope():
        model = keras_models.build(keras, "mlp")
    generator = np.random.default_rng(0)
    x, y = generator.random((128 * 600, 784), dtype=np.float32), generator.integers(0, 10, 128 * 600)

    def seconds(*callbacks: keras.callbacks.Callback) -> float:
        start = time.perf_counter()
        model.fit(x, y, batch_size=128, verbose=0, callbacks=list(callbacks))
        return time.perf_counter() - start

    def pair(number: int) -> tuple[float, float]:
        """Which of the two goes first alternates."""
        backup = instep.callbacks.BackupAndRestore(folder, 100)
        return (seconds(), seconds(backup)) if number % 2 else (seconds(backup), seconds())[::-1]

    pairs = list(map(pair, range(rounds + 1)))[1:]
    ratios = sorted(saved / plain for plain, saved in pairs)
    if strategy.is_chief:
        step = statistics.median(plain for plain, _ in pairs) / 0.6
        spread = f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
        print(f"{step:.1f} ms a step. Saving over not: {statistics.median(ratios):.3f} ({spread})")


class _Stop(Exception):
    pass


@main.command()
@click.option("--rounds", type=click.IntRange(1), default=15, show_default=True)
def resuming(rounds: int) -> None:
    """From the call of `fit` to the end of its first step, with a checkpoint of step 10 and of step 100,000."""
    import keras
    import numpy as np

    x = np.random.default_rng(0).random((400_400, 4), dtype=np.float32)
    rows = instep.data.Dataset.from_tensor_slices((x[:50_000], x[:50_000]))
    inputs = {
        "Arrays, in one long epoch": {"x": x, "y": x, "batch_size": 4},
        "A dataset that repeats and then shuffles": {
            "x": rows.repeat().shuffle(1000).batch(128),
            "steps_per_epoch": 1001,
            "shuffle": False,
        },
    }
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")

    def seconds(folder: str, steps: int, save_freq: int, data: dict) -> float:
        count = itertools.count(1)

        def stop(batch: int, logs: object) -> None:
            if next(count) > steps:
                raise _Stop

        callbacks = [
            instep.callbacks.BackupAndRestore(folder, save_freq),
            keras.callbacks.LambdaCallback(on_train_batch_end=stop),
        ]
        start = time.perf_counter()
        with contextlib.suppress(_Stop), contextlib.redirect_stderr(io.StringIO()):
            model.fit(**data, epochs=1000, verbose=0, callbacks=callbacks)
        return time.perf_counter() - start

    for name, data in inputs.items():
        with tempfile.TemporaryDirectory() as early, tempfile.TemporaryDirectory() as late:
            seconds(early, 10, 10, data), seconds(late, 100_000, 100_000, data)
            times = [[seconds(folder, 0, 10**9, data) for folder in (early, late)] for _ in range(rounds)]
        first, second = map(statistics.median, zip(*times, strict=True))
        print(f"{name}: {first * 1e3:.0f} ms at step 10, {second * 1e3:.0f} ms at 100,000; ratio {second / first:.2f}")


if __name__ == "__main__":
    main()
