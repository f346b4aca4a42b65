"""What every contender trains, and how it reports. It needs NumPy alone, so it runs in each environment."""

import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import numpy as np

BATCH = int(os.environ.get("BENCHMARK_BATCH", 128))
IS_MIXED = os.environ.get("BENCHMARK_PRECISION") == "mixed"  # bfloat16, with weights in float32
ON_GPU = os.environ.get("BENCHMARK_DEVICE") == "gpu"
LINK = os.environ.get("BENCHMARK_LINK")  # a file that says in how many seconds a link is to carry the gradients
RATE, MOMENTUM = 0.01, 0.9
EPOCHS = int(os.environ.get("BENCHMARK_EPOCHS", 4))  # the first warms up, and is not counted
SHAPES = {
    "mlp": (784,),
    "cnn": (28, 28, 1),
    "resnet20": (32, 32, 3),
    "transformer": (64,),
    "deep": (128,),
    "deep-wide": (128,),
    "wide": (784,),
    "resnet50": (224, 224, 3),
    "lstm": (64,),
    "recommender": (8,),
    "gpt2": (int(os.environ.get("BENCHMARK_LENGTH", 1024)),),
}
# In an epoch.
STEPS = {"mlp": 200, "cnn": 20, "resnet20": 8, "transformer": 8, "wide": 2, "resnet50": 2, "lstm": 16}
STEPS |= {"recommender": 100, "gpt2": 2, "deep": 2, "deep-wide": 1}
GPU_STEPS = 20  # times as many
STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # ResNet-50's filters and blocks
TOKENS, WIDTH, HEADS = 1000, 128, 4
TRANSFORMERS = {"transformer": (WIDTH, 2), "deep": (256, 8), "deep-wide": (512, 8)}  # their widths and blocks
UNITS = 256  # of the LSTM, whose embedding is the transformer's
TABLE, RANKER = (1_000_000, 64), [256, 128]  # The recommender's rows, and the layers that follow. It takes Adagrad.
WHOLE_NUMBERS = {"resnet50": (256, "uint8"), "recommender": (TABLE[0], "int32")}  # Other inputs are floats.
GPT2 = {"tokens": 50304, "width": 768, "blocks": 12, "heads": 12}  # Each place has a label.
WHOLE_NUMBERS |= dict.fromkeys((*TRANSFORMERS, "lstm"), (TOKENS, "int32")) | {"gpt2": (GPT2["tokens"], "int32")}
HIDDEN = {"mlp": [512] * 2, "wide": [4096] * 7}


def peak_mib() -> float:
    """The most memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def options() -> dict[str, object]:
    """The arguments of the form name=JSON."""
    return {name: json.loads(value) for name, _, value in (own.partition("=") for own in sys.argv[5:]) if value}


class Run:
    """One worker's part in one measurement. The command line is: MODEL WORKERS RESULT_FOLDER START_TIME."""

    def __init__(self) -> None:
        self.model, workers, self._folder, started = sys.argv[1:5]
        self.workers, self._started = int(workers), float(started)
        self.steps = STEPS[self.model] * (GPU_STEPS if ON_GPU and self.model != "mlp" else 1)
        self._first_step = self._epoch_began = 0.0
        self._epoch_seconds: list[float] = []

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """An epoch of random images or tokens, and labels, the same on every worker."""
        generator = np.random.default_rng(0)
        shape = (BATCH * self.steps, *SHAPES[self.model])
        limit, dtype = WHOLE_NUMBERS.get(self.model, (0, "float32"))
        x = generator.integers(0, limit, shape, dtype) if limit else generator.random(shape, dtype)
        return x, np.roll(x, -1, 1).astype("int64") if self.model == "gpt2" else generator.integers(0, 10, len(x))

    def first_step_done(self) -> None:
        self._first_step = time.time() - self._started

    def begin_epoch(self, *_: object) -> None:
        if LINK:  # The link is limited in every second epoch, by default to the backward pass of the one before.
            backward = 2 / 3 * sum(self._epoch_seconds[-1:]) / self.steps
            seconds = 0 if len(self._epoch_seconds) % 2 else float(os.environ.get("BENCHMARK_SECONDS", backward))
            Path(LINK).write_text(str(seconds), encoding="utf-8")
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
        if LINK:
            result["epochs_ms"] = [1000 * seconds / self.steps for seconds in self._epoch_seconds[1:]]
        Path(self._folder, f"{worker}.json").write_text(json.dumps(result), encoding="utf-8")
