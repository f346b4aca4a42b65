"""Drive one Keras model's `fit`, `evaluate`, `predict` and `*_on_batch` over a strategy's replicas."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base import observer
from instep.base.adapters import keras_state, keras_trainer
from instep.base.frames import call_site
from instep.checkpoint.snapshots import taking
from instep.cluster import progress
from instep.data.keras_input import for_a_step, rows_in
from instep.engine import shortage
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding import requests
from instep.state.sharding.keras_objects import adopt
from instep.state.sharding.policy import PLAIN, needs_other_workers, sharding_of
from instep.training.backup import Backup
from instep.training.backup_settings import backup_for
from instep.training.callbacks import JointCallbacks
from instep.training.implicit_backup import ImplicitBackup
from instep.training.input import feed
from instep.training.lockstep import Lockstep
from instep.training.predictions import Predictions
from instep.training.pruning import holding_zeros, pruning_among
from instep.training.steps import ModelSteps, has_tensorflow_steps

import jax
import keras


@dataclass
class _Call:
    """One of the model's methods, while it runs."""

    method: str
    group: ReplicaGroup
    lockstep: Lockstep
    steps: int | None = None
    backup: Backup | None = None
    callbacks: JointCallbacks | None = None
    predictions: Predictions = field(default_factory=Predictions)


class ModelDriver:
    """The `keras_trainer.Driver` of the synchronous strategies."""

    def __init__(self, model: keras.Model, group: ReplicaGroup) -> None:
        self._model = model
        self.group = group
        self._lockstep = Lockstep(model, group.workers)
        self._calls: list[_Call] = []  # a callback may call the model again
        self._loaded: Sequence[keras.Variable] | None = None  # the model's variables, until a step has seen them

    @property
    def _call(self) -> _Call:
        return self._calls[-1] if self._calls else _Call("", self.group, self._lockstep)

    def run(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        with observer.current.keras_loop(method, arguments):
            return self._run_loop(method, stock, arguments)

    def _run_loop(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if keras_trainer.is_validation(arguments):
            with feed.naming_validation_data():
                return stock(**arguments)
        if keras_state.current_scope() is not None:
            raise RuntimeError(
                f"model.{method} distributes its own work, so it cannot be used inside strategy.run, instep.function "
                "or value_and_grad. Call it outside them, or call the model itself: model(x)."
            )
        model, kind = self._model, keras_trainer.METHODS[method]
        keras_trainer.settle(model)
        call = _Call(method, self._call.group, self._call.lockstep)
        # Training needs every worker. Anything else may be the chief's own business, or any one worker's.
        workers = call.group.workers
        if kind != "train" and workers.count > 1 and not workers.all_came(f"{method} at {call_site()}"):
            if call.group.mesh.model_axes or any(map(sharding_of, model.weights)):
                raise requests.alone(f"{method} with a model")
            call.group = call.group.alone
            workers = call.group.workers
            call.lockstep = Lockstep(model, workers)
        with workers.joint_work():
            if method == "fit" and (settings := backup_for(arguments["callbacks"], workers)):
                call.backup = Backup(settings, model, workers, arguments)
            elif method == "fit" and taking.are_taken(workers):
                call.backup = ImplicitBackup(model, workers, arguments)
        pruning = holding_zeros(model, pruning_among(arguments["callbacks"]) if method == "fit" else None)
        if "callbacks" in arguments:
            arguments["callbacks"] = call.callbacks = JointCallbacks(
                model, kind, arguments, lambda: call.steps, workers, call.lockstep, call.backup
            )
        self._calls.append(call)
        try:
            device = call.group.home or call.group.mesh.local.devices[0]
            with call.backup or contextlib.nullcontext(), workers.joint_work(), jax.default_device(device), pruning:
                if method == "train_on_batch":
                    workers.gather(f"the start of {method}")
                adopt(model, call.group.policy or PLAIN)
                if (data := arguments.get("validation_data")) is not None:
                    arguments["validation_data"] = feed.checked_validation_data(data, arguments["validation_steps"])
                if method.endswith("_on_batch"):
                    jax.tree.map(for_a_step, [arguments.get(name) for name in ("x", "y", "sample_weight")])
                result = call.predictions.of(lambda: stock(**arguments))
                # Keras leaves a failed step's values in its logs, and says nothing.
                jax.block_until_ready(getattr(result, "history", result))
                workers.gather(f"the end of {method}")
                return result
        except jax.errors.JaxRuntimeError as error:
            shortage.raise_explained(error, shortage.latest())
        finally:
            if call.callbacks is not None:
                call.callbacks.close()
            keras_trainer.settle(model)
            self._calls.pop()
            progress.pause_steps()

    def feed(self, counter: keras_trainer.StepCounter) -> Callable[[], Iterator[Any]]:
        call, adapter, steps = self._call, counter.data_adapter, counter.steps_per_epoch
        call.steps = steps or adapter.num_batches
        passes = feed.open_input(adapter, steps, call.group)
        if call.backup:
            call.backup.follow(counter, passes)
        return passes

    def build(self, batch: Any, stock: Callable[[], None]) -> None:
        if batch is not None:
            rows_in(batch)
        # Such a model need have no `call`. Its parts are built when its step first uses them.
        if not has_tensorflow_steps(self._model):
            try:
                stock()
            except Exception as error:
                shortage.raise_explained(error, shortage.Unbuilt(self._model, batch, self.group))
        elif self._call.backup and batch is not None:
            self._call.backup.build = functools.partial(self._build_by_a_step, batch)

    def _build_by_a_step(self, batch: Any) -> None:
        self._model.train_function((), iter([batch]))

    def make_function(self, kind: str) -> Callable[[Iterator[Any]], Any]:
        by_group: dict[ReplicaGroup, Any] = {}

        def function(batches: Iterator[Any]) -> Any:
            group, backup = self._call.group, self._call.backup
            if backup and backup.is_repeating:
                return backup.logs
            if group not in by_group:
                by_group[group] = self._make_steps(kind, group)
            steps = by_group[group]
            if self._loaded is not None:
                steps.follow(self._loaded)
                self._loaded = None
            if not isinstance(batches, feed.Batches):
                batches = feed.Batches(
                    observer.current.keras_pass(None, group, feed.agreed(batches, group.workers)), group
                )
            before, backup = batches.taken, backup if kind == "train" else None
            outputs = steps(batches, backup.steps_left if backup else math.inf)
            if backup:
                backup.step += batches.taken - before
            return self._call.predictions.add(outputs) if kind == "predict" else outputs

        return function

    def _make_steps(self, kind: str, group: ReplicaGroup) -> Any:
        return ModelSteps(self._model, kind, group)

    def load(self, variables: Sequence[keras.Variable]) -> None:
        call = self._call
        self._loaded = variables
        if call.method.endswith("_on_batch"):  # The loops agree through their callbacks.
            call.lockstep.begin(keras_trainer.METHODS[call.method], call.method)

    def sync(self) -> None:
        """The variables are always up to date."""

    def write(self, path: str, write: Callable[[], None]) -> None:
        optimizer = getattr(self._model, "optimizer", None)
        variables = [*self._model.weights, *getattr(optimizer, "variables", ())]
        if (is_sharded := any(map(needs_other_workers, variables))) and not requests.is_serving():
            requests.require_all("save a model")
            for variable in variables:  # The chief could not make a first value by itself.
                keras_state.computed(variable)
        write_once = requests.write_once if is_sharded else self._call.group.workers.write_once
        with progress.slow_work():
            write_once(path if "://" in path else os.path.abspath(path), write)
