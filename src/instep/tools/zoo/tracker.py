"""Follow a run: score it between epochs, show its progress, and keep its history for the report."""

import copy
import dataclasses
import math
import time
from typing import Any

from instep.cluster.process_group import ProcessGroup
from instep.tools.zoo.bar import Bar, Pace, ScoringBar, rate
from instep.tools.zoo.config import RECIPES, Config
from instep.tools.zoo.history import METRICS, Figures, History
from instep.tools.zoo.loaders import Loader
from instep.tools.zoo.scoring import Scorer, Scores
from instep.training.callbacks import Watcher
from instep.training.summaries import forget_summaries, write_summary

_CURVE_POINTS = 100


class Tracker(Watcher):
    """Runs on every worker. The chief prints and writes."""

    def __init__(self, config: Config, train: Loader, scorer: Scorer | None, workers: ProcessGroup) -> None:
        super().__init__()
        self.history = History()
        self.scores: Scores | None = None  # of the latest scoring in this process
        self._config, self._train, self._scorer, self._workers = config, train, scorer, workers
        self._batches = len(train.dataset)
        self._steps = config.steps(self._batches)
        self._epochs = math.ceil(self._steps / self._batches)
        self._events = str(config.model_folder) if config.enable_tensorboard and workers.is_chief else None
        self._bar, self._pace = Bar(workers.is_chief), Pace()
        self._epoch, self._clock, self._waited = 0, 0.0, 0.0
        self._logs: Any = None  # of the latest step, until they are added to the history

    def get_state(self) -> dict[str, Any]:
        self._add_logs()
        return dataclasses.asdict(self.history)

    def set_state(self, state: dict[str, Any]) -> None:
        self.history = History(**copy.deepcopy(state))

    def on_train_begin(self, logs: Any = None) -> None:
        for split in ("train", "validation")[: 1 + bool(self._scorer)] if self._events else ():
            forget_summaries(f"{self._events}/{split}", self.history.step + 1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._clock = epoch, time.perf_counter()

    def after_step(self, batch: int, logs: Any) -> None:
        history, now = self.history, time.perf_counter()
        step = history.step = min(self._epoch * self._batches + min(batch + 1, self._batches), self._steps)
        history.add({"seconds": now - self._clock, "waited": self._train.waited - self._waited})
        self._clock, self._waited, self._logs = now, self._train.waited, logs
        pace = self._pace.describe(step, self._steps, self._train.batch_size)
        if history.is_due("curve", math.ceil(self._steps / _CURVE_POINTS)) or step == self._steps:
            self._add_logs()
            history.curve.append(history.end("curve"))
        if history.is_due("log", self._config.log_steps):
            self._add_logs()
            figures = history.end("log")
            self._bar.print(f"Step {step}/{self._steps}: {', '.join([_describe(figures), *pace])}")
            self._write("train", "", figures)
        loss = [f"loss {point['loss']:.3f}" for point in history.curve[-1:]]
        self._bar.draw(f"Epoch {self._epoch + 1}/{self._epochs}", step, self._steps, [*loss, *pace])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._add_logs()
        own = self.history.sums["epoch"]["waited"]  # The slowest worker's input holds them all up.
        self.history.add({"waited": max(self._workers.gather("the input's times", own)) - own}, ["epoch", "run"])
        self.history.epochs.append(figures := self.history.end("epoch"))
        self._write("train", "epoch_", figures)
        line = f"Epoch {epoch + 1}/{self._epochs}: {_describe(figures)}, {rate(figures['examples_per_second'])}"
        every = self._config.epochs_between_evals or RECIPES[self._config.recipe].epochs_between_evals
        if self._scorer and ((epoch + 1) % every == 0 or epoch + 1 == self._epochs):
            line += f"; test {_describe(self.score(self._scorer))}"
        self._bar.print(line)

    def score(self, scorer: Scorer) -> Figures:
        """Score the model as it is now."""
        self.scores = scorer.scores([ScoringBar(self._bar, "Scoring", scorer.batches.batch_size)])
        figures = {"step": self.history.step, **scorer.figures(self.scores)}
        earlier = [test for test in self.history.tests if test["step"] < self.history.step]
        if earlier == self.history.tests:
            self._write("validation", "epoch_", figures)
        self.history.tests = [*earlier, figures]
        return figures

    def _add_logs(self) -> None:
        """Keras's logs are means over the epoch so far. Reading them is left until they are needed."""
        if self._logs is not None:
            sums = self.history.sums["epoch"]
            rows = min((self.history.step - sums["first"]) * self._train.batch_size, self._train.rows or math.inf)
            now = {"rows": rows, **{name: rows * float(self._logs[name]) for name in METRICS}}
            self.history.add({name: value - sums[name] for name, value in now.items()})
            self._logs = None

    def _write(self, split: str, prefix: str, figures: Figures) -> None:
        if self._events:
            scalars = {prefix + name: value for name, value in figures.items() if name != "step"}
            write_summary(f"{self._events}/{split}", self.history.step, scalars)


def _describe(figures: Figures) -> str:
    return f"loss {figures['loss']:.4f}, top-1 {figures['accuracy']:.4f}, top-5 {figures['top_5_accuracy']:.4f}"
