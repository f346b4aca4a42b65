"""Train on the cluster's workers, and evaluate their checkpoints as they come."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.checks import check_seconds, whole_number
from instep.base.errors import ClusterError, InputError
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.compat.estimator.estimator import Estimator, InputFn, latest_call, train
from instep.compat.estimator.reports import describe
from instep.training.strategies.base import workers_of

import keras

_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class TrainSpec:
    """The arguments of `Estimator.train`."""

    input_fn: InputFn
    max_steps: int | None = None
    hooks: Sequence[keras.callbacks.Callback] | None = None

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            whole_number("max_steps", self.max_steps, 1)


@dataclass(frozen=True)
class EvalSpec:
    """The arguments of `Estimator.evaluate`, and when to call it. The last checkpoint is always evaluated, at once.

    Args:
        start_delay_secs: No evaluation before this much time has passed.
        throttle_secs: The least time between the starts of two.
        timeout_secs: An evaluator task fails after so long without a new checkpoint.
    """

    input_fn: InputFn
    steps: int | None = 100
    name: str | None = None
    hooks: Sequence[keras.callbacks.Callback] | None = None
    start_delay_secs: float = 120
    throttle_secs: float = 600
    timeout_secs: float = 3600

    def __post_init__(self) -> None:
        if not callable(self.input_fn):
            raise InputError(f"input_fn is {self.input_fn!r}. Give a function that returns the dataset.")
        if self.steps is not None:
            whole_number("steps", self.steps, 1)
        for name in ("start_delay_secs", "throttle_secs", "timeout_secs"):
            check_seconds(name, getattr(self, name))


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[dict[str, Any] | None, list[Any]]:
    """Do this task's part. Without an evaluator task in the cluster, those that train also evaluate.

    It returns the last evaluation, or None if another task makes it, and an empty list where TensorFlow has exports.
    """
    for value, kind in ((estimator, Estimator), (train_spec, TrainSpec), (eval_spec, EvalSpec)):
        if not isinstance(value, kind):
            raise InputError(f"train_and_evaluate got {value!r}. Give an instep.estimator.{kind.__name__} there.")
    config, judge = estimator.config, _Judge(estimator, eval_spec, train_spec.max_steps)
    if config.task_type == "evaluator":
        judge.follow()
        return judge.scores, []
    is_left_to_evaluator = config.has_task and bool(config.cluster_spec.as_dict().get("evaluator"))
    after_save = (lambda step: None) if is_left_to_evaluator else judge.after_save
    train(estimator, train_spec.input_fn, train_spec.hooks, None, train_spec.max_steps, after_save)
    if not is_left_to_evaluator:
        judge.evaluate()
    return judge.scores, []


class _Judge:
    def __init__(self, estimator: Estimator, spec: EvalSpec, max_steps: int | None) -> None:
        self._max_steps = max_steps
        self.scores: dict[str, Any] | None = None
        self.step = -1
        self.workers = workers_of(estimator._strategy)
        self._estimator, self._spec = estimator, spec
        self._due = time.monotonic() + spec.start_delay_secs

    def evaluate(self) -> None:
        spec, config = self._spec, self._estimator.config
        self._due = time.monotonic() + spec.throttle_secs
        self.scores = self._estimator.evaluate(spec.input_fn, spec.steps, spec.hooks, name=spec.name)
        self.step = self.scores["global_step"]
        if config.log_step_count_steps and (config.is_chief or config.task_type == "evaluator"):
            scores = {name: value for name, value in self.scores.items() if name != "global_step"}
            print(f"evaluation of step {self.step}: {describe(scores)}", file=sys.stderr)

    def after_save(self, step: int) -> None:
        if self.workers.gather("the choice to evaluate", self._is_due(step))[0]:
            self._estimator._manager.wait(self.workers)
            self.evaluate()

    def _is_due(self, step: int) -> bool:
        """The last step's turn comes when training is over."""
        return self.step < step < (self._max_steps or math.inf) and time.monotonic() >= self._due

    def follow(self) -> None:
        seen, step, changed = None, 0, time.monotonic()
        while True:
            if (newest := self._estimator.latest_checkpoint()) != seen:
                step, call = latest_call(self._estimator, ProcessGroup(), takes_ruined=True)
                seen, changed = newest, time.monotonic()
                is_ours = call.get("asked") == [None, self._max_steps]
                if call.get("is_over") if is_ours else step >= (self._max_steps or math.inf):
                    self.evaluate()
                    return
            if seen and self._is_due(step):
                self.evaluate()
                changed = time.monotonic()
            elif time.monotonic() - changed > self._spec.timeout_secs:
                raise ClusterError(
                    f"The evaluator has seen no new checkpoint in {self._estimator.model_dir} for "
                    f"{self._spec.timeout_secs:g} s. See whether the workers run and share that folder, or raise "
                    "EvalSpec(timeout_secs=...)."
                )
            else:
                progress.report_progress()
                time.sleep(_POLL_SECONDS)
