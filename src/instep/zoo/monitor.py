"""Follow a run: score it between epochs, show its progress, and keep its history for the report."""

import math
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from instep.cluster.peers import Peers
from instep.training.callbacks import Watcher
from instep.training.summaries import forget_summaries, write_summary
from instep.zoo.bar import Bar, Pace, ScoringBar, rate
from instep.zoo.batches import Batches
from instep.zoo.config import RECIPES, Config
from instep.zoo.scoring import Scorer, Scores

_CURVE_POINTS = 100
METRICS = ("loss", "accuracy", "top_5_accuracy")
_Figures = dict[str, float]


@dataclass
class History:
    """It is part of each checkpoint. A list's entries have a "step"."""

    # Over the whole run: the step, the rows, the seconds, those spent waiting, and each metric's sum over the rows.
    totals: _Figures = field(default_factory=lambda: dict.fromkeys(("step", "rows", "seconds", "waited", *METRICS), 0))
    marks: dict[str, _Figures] = field(default_factory=dict)  # the totals when each kind of stretch last began
    curve: list[_Figures] = field(default_factory=list)
    epochs: list[_Figures] = field(default_factory=list)
    tests: list[_Figures] = field(default_factory=list)

    def stretch(self, kind: str) -> _Figures:
        """The means since the last call for this kind."""
        before, self.marks[kind] = self.marks.get(kind, {}), dict(self.totals)
        gain = {name: value - before.get(name, 0) for name, value in self.totals.items()}
        return {
            "step": self.totals["step"],
            **{name: gain[name] / gain["rows"] for name in METRICS},
            "examples_per_second": gain["rows"] / gain["seconds"],
            "input_wait_share": min(gain["waited"] / gain["seconds"], 1),
        }

    def is_due(self, kind: str, every: float) -> bool:
        """Whether a multiple of so many steps has passed since that call."""
        return self.totals["step"] // every > self.marks.get(kind, {}).get("step", 0) // every


class Monitor(Watcher):
    """Runs on every worker. The chief prints and writes."""

    def __init__(self, config: Config, train: Batches, scorer: Scorer | None, peers: Peers) -> None:
        super().__init__()
        self.history, self.scores = History(), None
        self._config, self._train, self._scorer, self._peers = config, train, scorer, peers
        self._batches = len(train.dataset)
        self._steps = config.steps(self._batches)
        self._epochs = math.ceil(self._steps / self._batches)
        self._events = str(config.model_folder) if config.enable_tensorboard and peers.is_chief else None
        self._bar, self._pace = Bar(peers.is_chief), Pace()
        self._epoch, self._clock, self._waited = 0, 0.0, 0.0
        self._logs: Any = None  # of the latest step, until they are added to the totals

    scores: Scores | None  # of the latest scoring in this process

    def get_state(self) -> dict[str, Any]:
        self._add_logs()
        return asdict(self.history)

    def set_state(self, state: dict[str, Any]) -> None:
        self.history = History(**asdict(History(**state)))  # a copy, since the state may be set again

    def on_train_begin(self, logs: Any = None) -> None:
        for split in ("train", "validation")[: 1 + bool(self._scorer)] if self._events else ():
            forget_summaries(f"{self._events}/{split}", int(self.history.totals["step"]) + 1)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._clock = epoch, time.perf_counter()

    def after_step(self, batch: int, logs: Any) -> None:
        history, totals, now = self.history, self.history.totals, time.perf_counter()
        step = min(self._epoch * self._batches + min(batch + 1, self._batches), self._steps)
        totals["seconds"] += now - self._clock
        totals["waited"] += self._train.waited - self._waited
        totals["step"], self._clock, self._waited, self._logs = step, now, self._train.waited, logs
        pace = self._pace.describe(step, self._steps, self._train.batch_size)
        if history.is_due("curve", math.ceil(self._steps / _CURVE_POINTS)) or step == self._steps:
            self._add_logs()
            history.curve.append(history.stretch("curve"))
        if history.is_due("log", self._config.log_steps):
            self._add_logs()
            figures = history.stretch("log")
            self._bar.print(f"Step {step}/{self._steps}: {_describe(figures)}{', ' * bool(pace)}{pace}")
            self._write("train", figures)
        loss = f"loss {history.curve[-1]['loss']:.3f}" if history.curve else ""
        self._bar.draw(
            f"Epoch {self._epoch + 1}/{self._epochs}", step, self._steps, ", ".join(filter(None, (loss, pace)))
        )

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._add_logs()
        # The slowest worker's input holds them all up.
        self.history.totals["waited"] = max(self._peers.gather("the input's times", self.history.totals["waited"]))
        figures = self.history.stretch("epoch")
        self.history.epochs.append(figures)
        self._write("train", {"step": figures["step"]} | {f"epoch_{name}": figures[name] for name in list(figures)[1:]})
        line = f"Epoch {epoch + 1}/{self._epochs}: {_describe(figures)}, {rate(figures['examples_per_second'])}"
        every = self._config.epochs_between_evals or RECIPES[self._config.recipe].epochs_between_evals
        if self._scorer and ((epoch + 1) % every == 0 or epoch + 1 == self._epochs):
            line += f"; test {_describe(self.score(self._scorer))}"
        self._bar.print(line)

    def score(self, scorer: Scorer) -> _Figures:
        """Score the model as it is now."""
        self.scores = scorer.scores([ScoringBar(self._bar, "Scoring", scorer.batches.batch_size)])
        figures = {"step": self.history.totals["step"], **scorer.figures(self.scores)}
        if [test["step"] for test in self.history.tests[-1:]] != [figures["step"]]:
            self._write("validation", {"step": figures["step"]} | {f"epoch_{name}": figures[name] for name in METRICS})
        self.history.tests = [*(test for test in self.history.tests if test["step"] < figures["step"]), figures]
        return figures

    def _add_logs(self) -> None:
        """Keras's logs are means over the epoch so far. Reading them is left until they are needed."""
        if self._logs is not None:
            totals, start = self.history.totals, self.history.marks.get("epoch", {})
            rows = min((totals["step"] - start.get("step", 0)) * self._train.batch_size, self._train.rows or math.inf)
            totals["rows"] = start.get("rows", 0) + rows
            totals |= {name: start.get(name, 0) + rows * float(self._logs[name]) for name in METRICS}
            self._logs = None

    def _write(self, split: str, figures: Mapping[str, float]) -> None:
        if self._events:
            scalars = {name: value for name, value in figures.items() if name != "step"}
            write_summary(f"{self._events}/{split}", int(figures["step"]), scalars)


def _describe(figures: Mapping[str, float]) -> str:
    return f"loss {figures['loss']:.4f}, top-1 {figures['accuracy']:.4f}, top-5 {figures['top_5_accuracy']:.4f}"
