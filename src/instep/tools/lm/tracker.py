"""Follow a run: show its loss and its speed, and score the held-out text."""

import copy
import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any

from instep.base.errors import InputError
from instep.tools.lm.config import Config
from instep.tools.lm.packing import Batches
from instep.tools.zoo.bar import Bar, clock
from instep.training.callbacks import Watcher

import keras


@dataclass
class History:
    """It is part of each checkpoint. The timed steps are all but each process's first, which compiles."""

    losses: list[float] = field(default_factory=list)
    scores: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    timed_steps: int = 0
    timed_tokens: float = 0
    seconds: float = 0.0
    first_seconds: float = 0.0  # which count only in a run of one step


class Tracker(Watcher):
    """Runs on every worker, and the chief prints. `least_seconds` is a step's time at the devices' peak FLOPs."""

    def __init__(self, config: Config, steps: int, batches: int, least_seconds: float, bar: Bar) -> None:
        super().__init__()
        self.history, self.bar = History(), bar
        self._config, self._steps, self._batches, self._least_seconds = config, steps, batches, least_seconds
        self._epoch, self._began = 0, 0.0
        self._clock: float | None = None  # at the latest step

    def get_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.history)

    def set_state(self, state: dict[str, Any]) -> None:
        self.history = History(**copy.deepcopy(state))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._began = epoch, time.perf_counter()

    def after_step(self, batch: int, logs: Any) -> None:
        history, now, step = self.history, time.perf_counter(), self._epoch * self._batches + batch + 1
        if step <= len(history.losses):  # A resumed run counts its last step again.
            return
        loss, tokens = float(logs["nats"]) / max(float(logs["labels"]), 1), int(logs["tokens"])
        if not math.isfinite(loss):
            raise InputError(f"The loss is {loss} at step {step}. Give a lower --learning-rate, with --no-resume.")
        history.losses.append(loss)
        history.tokens += tokens
        if self._clock is None:
            history.first_seconds = now - self._began
        else:
            history.timed_steps, history.timed_tokens = history.timed_steps + 1, history.timed_tokens + tokens
            history.seconds += now - self._clock
        self._clock = now
        every = self._config.log_steps
        if step % every == 0 or step in (1, self._steps):
            recent = history.losses[(step - 1) // every * every :]
            figures = [f"loss {sum(recent) / len(recent):.4f}", *self._pace()]
            self.bar.print(f"Step {step}/{self._steps}: {', '.join(figures)}")
        self.bar.draw("Training", step, self._steps, [f"loss {loss:.3f}", *self._pace()])

    def speed(self) -> dict[str, float]:
        """Padding counts as no tokens. Its FLOPs count, since the devices compute them."""
        history = self.history
        steps, tokens, seconds = history.timed_steps, history.timed_tokens, history.seconds
        if not steps:
            steps, tokens, seconds = 1, history.tokens / len(history.losses), history.first_seconds
        return {"tokens_per_second": tokens / seconds, "peak_flops_share": self._least_seconds * steps / seconds}

    def score(self, model: keras.Model, held_out: Batches, step: int) -> None:
        """Add the model's held-out loss, unless the step has one."""
        if any(own["step"] == step for own in self.history.scores):
            return
        started, sums = time.perf_counter(), _Sums(self.bar)
        model.evaluate(held_out.dataset, verbose=0, callbacks=[sums])
        loss = sums.nats / sums.labels
        self.history.scores.append({"step": step, "loss": loss, "perplexity": math.exp(min(loss, 700))})
        self.bar.print(f"Held out at step {step}: loss {loss:.4f}, perplexity {math.exp(min(loss, 700)):.2f}")
        self._clock = self._clock and self._clock + time.perf_counter() - started

    def _pace(self) -> list[str]:
        history, speed = self.history, self.speed()
        if not history.timed_steps:
            return []
        left = (self._steps - len(history.losses)) * history.seconds / history.timed_steps
        share = f"{speed['peak_flops_share']:.1%} of peak FLOPs"
        return [f"{speed['tokens_per_second']:,.0f} tokens/s", share, f"{clock(left)} left"]


class Scoring(keras.callbacks.Callback):
    """Scores every so many steps."""

    def __init__(self, tracker: Tracker, held_out: Batches, batches: int, every: int) -> None:
        super().__init__()
        self._tracker, self._held_out, self._batches, self._every, self._epoch = tracker, held_out, batches, every, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (step := self._epoch * self._batches + batch + 1) % self._every == 0:
            self._tracker.score(self.model, self._held_out, step)


class _Sums(Watcher):
    def __init__(self, bar: Bar) -> None:
        super().__init__()
        self._bar, self.nats, self.labels = bar, 0.0, 0.0

    def after_step(self, batch: int, logs: Any) -> None:
        self.nats, self.labels = self.nats + float(logs["nats"]), self.labels + float(logs["labels"])
        self._bar.draw("Scoring", batch + 1, self.params["steps"], [])
