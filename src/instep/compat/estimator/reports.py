"""An estimator's lines of progress and TensorBoard summaries."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from instep.compat.estimator.config import RunConfig
from instep.training.summaries import write_summary

import keras
import numpy as np


class Reporter(keras.callbacks.Callback):
    """Reports the means over a call of `train` so far, and marks that `call` as over at its end."""

    def __init__(self, config: RunConfig, call: dict[str, Any], is_chief: bool) -> None:
        super().__init__()
        self._config, self._call, self._is_chief = config, call, is_chief
        self._step: int | None = None
        self._printed: tuple[int, float] | None = None

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        step = self._call["first"] + batch + 1
        before, self._step = self._step or step - 1, step

        def is_due(every: int | None) -> bool:
            return bool(self._is_chief and every and step // every > before // every)

        if is_due(self._config.save_summary_steps):
            write_summary(str(self._config.model_dir), step, logs)
        if is_due(self._config.log_step_count_steps):
            now, earlier = time.monotonic(), self._printed
            pace = f", {(step - earlier[0]) / (now - earlier[1]):.3g} steps/s" if earlier else ""
            print(f"step {step}: {describe(logs)}{pace}", file=sys.stderr)
            self._printed = step, now

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._call["is_over"] = True
        # `fit` puts an optimizer's averages in place of the weights, but only after the last checkpoint.
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)


def describe(scores: Mapping[str, Any]) -> str:
    """The single numbers among the scores."""
    return ", ".join(f"{name} {float(value):.4g}" for name, value in scores.items() if not np.ndim(value))
