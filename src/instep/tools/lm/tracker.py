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

    held_out: str  # the identity of the rows that the scores are of
    losses: list[float] = field(default_factory=list)
    scores: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    timed_steps: int = 0
    timed_tokens: float = 0
    seconds: float = 0.0
    first_seconds: float = 0.0  # which count only in a run of one step


class Tracker(Watcher):
    """Runs on every worker, and the chief prints. `least_seconds` is a step's time at the devices' peak FLOPs."""

    def __init__(self, config: Config, steps: int, least_seconds: float, held_out: str, bar: Bar) -> None:
        super().__init__()
        self.history, self.bar = History(held_out), bar
        self._config, self._steps, self._least_seconds = config, steps, least_seconds
        self._began = 0.0
        self._clock: float | None = None  # at the latest step

    def get_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self.history)

    def set_state(self, state: dict[str, Any]) -> None:
        saved, own = History(**copy.deepcopy(state)), self.history.held_out
        self.history = saved if saved.held_out == own else dataclasses.replace(saved, held_out=own, scores=[])

    def on_train_begin(self, logs: Any = None) -> None:
        self._began = time.perf_counter()

    def after_save(self, step: int) -> None:
        """A checkpoint's time is no step's."""
        self._clock = self._clock and time.perf_counter()

    def after_step(self, batch: int, logs: Any) -> None:
        history, now, step = self.history, time.perf_counter(), len(self.history.losses) + 1
        loss, tokens = float(logs["nats"]) / max(float(logs["labels"]), 1), int(logs["tokens"])
        history.losses.append(_finite(loss, step))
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
        loss = _finite(sums.nats / sums.labels, step)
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

    def __init__(self, tracker: Tracker, held_out: Batches, every: int) -> None:
        super().__init__()
        self._tracker, self._held_out, self._every = tracker, held_out, every

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if (step := int(self.model.optimizer.iterations)) % self._every == 0:
            self._tracker.score(self.model, self._held_out, step)


def _finite(loss: float, step: int) -> float:
    if not math.isfinite(loss):
        raise InputError(f"The loss is {loss} at step {step}. Give a lower --learning-rate, with --no-resume.")
    return loss


class _Sums(Watcher):
    def __init__(self, bar: Bar) -> None:
        super().__init__()
        self._bar, self.nats, self.labels = bar, 0.0, 0.0

    def after_step(self, batch: int, logs: Any) -> None:
        self.nats, self.labels = self.nats + float(logs["nats"]), self.labels + float(logs["labels"])
        self._bar.draw("Scoring", batch + 1, self.params["steps"], [])
