"""What every contender trains, and how it reports. It needs NumPy alone, so it runs in each environment."""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

BATCH = 128
RATE, MOMENTUM = 0.01, 0.9
EPOCHS = 4  # the first warms up, and is not counted
SHAPES = {"mlp": (784,), "cnn": (28, 28, 1), "resnet20": (32, 32, 3), "transformer": (64,), "wide": (784,)}
STEPS = {"mlp": 200, "cnn": 20, "resnet20": 8, "transformer": 8, "wide": 2}  # in an epoch
TOKENS, WIDTH, HEADS, BLOCKS = 1000, 128, 4, 2  # of the transformer
HIDDEN = {"mlp": [512] * 2, "wide": [4096] * 7}


def peak_mib() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


class Run:
    """One worker's part in one measurement. The command line is: MODEL WORKERS RESULT_FOLDER START_TIME."""

    def __init__(self) -> None:
        self.model, workers, self._folder, started = sys.argv[1:5]
        self.workers, self._started = int(workers), float(started)
        self.steps = STEPS[self.model]
        self._first_step = self._epoch_began = 0.0
        self._epoch_seconds: list[float] = []

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """An epoch of random images or tokens, and labels, the same on every worker."""
        generator = np.random.default_rng(0)
        shape = (BATCH * self.steps, *SHAPES[self.model])
        is_text = self.model == "transformer"
        x = generator.integers(0, TOKENS, shape, np.int32) if is_text else generator.random(shape, np.float32)
        return x, generator.integers(0, 10, len(x))

    def first_step_done(self) -> None:
        self._first_step = time.time() - self._started

    def begin_epoch(self, *_: object) -> None:
        self._epoch_began = time.perf_counter()

    def end_epoch(self, *_: object) -> None:
        self._epoch_seconds.append(time.perf_counter() - self._epoch_began)

    def report(self, worker: int, parameters: int, loss: float) -> None:
        result = {
            "step_ms": 1000 * statistics.median(self._epoch_seconds[1:]) / self.steps,
            "first_step_s": self._first_step,
            "peak_mib": peak_mib(),
            "parameters": parameters,
            "loss": loss,
        }
        Path(self._folder, f"{worker}.json").write_text(json.dumps(result), encoding="utf-8")
