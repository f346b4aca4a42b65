"""`sync_every`: in `fit`, each worker trains a model of its own on its rows of each batch, between outer steps."""

from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import keras_trainer
from instep.data.keras_input import has_rows
from instep.state.replica_group import ReplicaGroup
from instep.training.driver import ModelDriver
from instep.training.input.feed import Batches
from instep.training.outer_loop import OuterLoop
from instep.training.steps import ModelSteps

import jax
import keras


class LocalStepsDriver(ModelDriver):
    """Whatever all workers do with the model meanwhile, such as a validation, they do with their mean."""

    outer: OuterLoop | None = None  # during `fit`

    def run(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        assert self.group.outer_steps is not None
        if method == "train_on_batch":
            raise self.group.outer_steps.refuse(method)
        if method != "fit":
            return super().run(method, stock, arguments)
        earlier, self.outer = self.outer, None
        try:
            return super().run(method, stock, arguments)
        finally:
            self.outer = earlier

    def feed(self, counter: keras_trainer.StepCounter) -> Callable[[], Iterator[Any]]:
        call, settings = self._call, self.group.outer_steps
        if call.method == "fit" and self.outer is None:
            assert call.callbacks is not None and settings is not None
            self.outer = outer = OuterLoop(self._model, self.group, settings)
            call.callbacks.before = {"on_epoch_end": outer.average_logs, "on_train_end": outer.end}
            if call.backup is not None:
                call.backup.extras, call.backup.after_restore = {"sync_every": outer}, outer.restore_own
                call.backup.least_steps = settings.every
        return super().feed(counter)

    def make_function(self, kind: str) -> Callable[[Iterator[Any]], Any]:
        function = super().make_function(kind)

        def on_the_mean(batches: Iterator[Any]) -> Any:
            if self.outer is not None and self._call.group is self.group:
                self.outer.average()
            return function(batches)

        return function if kind == "train" else on_the_mean

    def _make_steps(self, kind: str, group: ReplicaGroup) -> Any:
        return _OwnSteps(self._model, self) if kind == "train" else super()._make_steps(kind, group)


class _OwnSteps(ModelSteps):
    """The batches are the whole job's, and the steps this worker's."""

    def __init__(self, model: keras.Model, driver: LocalStepsDriver) -> None:
        super().__init__(model, "train", driver.group.alone)
        self._driver, self._splits_own, self._splits = driver, self._splits, True
        self._logs: Any = {}

    def _run(self, data: Any) -> Any:
        outer, own = self._driver.outer, Batches.own_rows(data)
        assert outer is not None
        outer.before_step()
        if all(
            len(leaf) for leaf in jax.tree.leaves(own) if has_rows(leaf)
        ):  # A short batch may have no row for this worker.
            taken = Batches(iter([own]), self._group).take(self._splits_own)
            self._logs = super()._run(taken and taken[0])
        outer.after_step(self._variables)
        return self._logs
