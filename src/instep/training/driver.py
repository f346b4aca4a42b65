"""Drive one Keras model's `fit`, `evaluate`, `predict` and `*_on_batch` over a strategy's replicas."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.errors import InputError
from instep.base.frames import call_site
from instep.cluster import progress
from instep.data.keras_input import for_a_step, rows_in
from instep.engine.executor import as_local
from instep.engine.site import Site
from instep.state.sharding import requests
from instep.state.sharding.checks import check_variables
from instep.state.sharding.keras_objects import adopt
from instep.state.sharding.policy import PLAIN, needs_other_workers, sharding_of
from instep.training.agreement import Agreement
from instep.training.backup import Backup
from instep.training.backup_settings import backup_for
from instep.training.callbacks import JointCallbacks
from instep.training.input import feed
from instep.training.predictions import Predictions
from instep.training.pruning import holding_zeros, pruning_among
from instep.training.stateful import StatefulStep, has_tensorflow_steps
from instep.training.steps import Step

import jax
import keras


@dataclass
class _Call:
    """One of the model's methods, while it runs."""

    method: str
    site: Site
    agreement: Agreement
    steps: int | None = None
    backup: Backup | None = None
    callbacks: JointCallbacks | None = None
    predictions: Predictions = field(default_factory=Predictions)


class ModelDriver:
    """The `keras_trainer.Driver` of the synchronous strategies."""

    def __init__(self, model: keras.Model, site: Site) -> None:
        self._model = model
        self.site = site
        self._agreement = Agreement(model, site.workers)
        self._calls: list[_Call] = []  # a callback may call the model again
        self._loaded: Sequence[Sequence[keras.Variable]] | None = None  # the state, until a step has seen it

    @property
    def _call(self) -> _Call:
        return self._calls[-1] if self._calls else _Call("", self.site, self._agreement)

    def run(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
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
        call = _Call(method, self._call.site, self._call.agreement)
        # Training needs every worker. Anything else may be the chief's own business, or any one worker's.
        workers = call.site.workers
        if kind != "train" and workers.count > 1 and not workers.all_came(f"{method} at {call_site()}"):
            if call.site.mesh.is_automatic or any(map(sharding_of, model.weights)):
                raise requests.alone(f"{method} with a model")
            call.site = call.site.alone()
            workers = call.site.workers
            call.agreement = Agreement(model, workers)
        with workers.joint_work():
            if method == "fit" and (settings := backup_for(arguments["callbacks"], workers)):
                call.backup = Backup(settings, model, workers, arguments)
        pruning = holding_zeros(model, pruning_among(arguments["callbacks"]) if method == "fit" else None)
        if "callbacks" in arguments:
            arguments["callbacks"] = call.callbacks = JointCallbacks(
                model, kind, arguments, lambda: call.steps, workers, call.agreement, call.backup
            )
        self._calls.append(call)
        try:
            device = call.site.home or call.site.mesh.local.devices[0]
            with call.backup or contextlib.nullcontext(), workers.joint_work(), jax.default_device(device), pruning:
                if method == "train_on_batch":
                    workers.gather(f"the start of {method}")
                adopt(model, call.site.policy)
                if (data := arguments.get("validation_data")) is not None:
                    arguments["validation_data"] = feed.checked_validation_data(data, arguments["validation_steps"])
                if method.endswith("_on_batch"):
                    jax.tree.map(for_a_step, [arguments.get(name) for name in ("x", "y", "sample_weight")])
                result = call.predictions.of(lambda: stock(**arguments))
                workers.gather(f"the end of {method}")
                return result
        finally:
            if call.callbacks is not None:
                call.callbacks.close()
            keras_trainer.settle(model)
            self._calls.pop()
            progress.pause_steps()

    def feed(self, counter: keras_trainer.StepCounter) -> Callable[[], Iterator[Any]]:
        call, adapter, steps = self._call, counter.data_adapter, counter.steps_per_epoch
        call.steps = steps or adapter.num_batches
        passes = feed.open_input(adapter, steps, call.site.mesh, call.site.workers)
        if call.backup:
            call.backup.follow(counter, passes)
        return passes

    def build(self, batch: Any, stock: Callable[[], None]) -> None:
        if batch is not None:
            rows_in(batch)
        # Such a model need have no `call`. Its parts are built when its step first uses them.
        if not has_tensorflow_steps(self._model):
            stock()
        elif self._call.backup and batch is not None:
            self._call.backup.build = functools.partial(self._build_by_a_step, batch)

    def _build_by_a_step(self, batch: Any) -> None:
        self._model.train_function(([], [], [], []), iter([batch]))

    @functools.cached_property
    def _is_stateful(self) -> bool:
        return self.site.home is not None or has_tensorflow_steps(self._model)

    def make_function(self, kind: str) -> Callable[[Any, Iterator[Any]], Any]:
        steps: dict[Any, Step] = {}

        def function(state: Any, batches: Iterator[Any]) -> Any:
            site, backup = self._call.site, self._call.backup
            if backup and backup.is_repeating:
                return backup.logs, state
            mesh = site.mesh
            if mesh not in steps:
                steps[mesh] = self._make_step(kind, site)
            if self._loaded is not None:
                steps[mesh].lay_out(self._loaded)
                self._loaded = None
            if not isinstance(batches, feed.Batches):
                batches = feed.Batches(feed.agreed(batches, site.workers), mesh)
            before, backup = batches.taken, backup if kind == "train" else None
            outputs, state = steps[mesh](state, batches, backup.steps_left if backup else math.inf)
            if backup:
                backup.step += batches.taken - before
            return self._call.predictions.add(outputs) if kind == "predict" else outputs, state

        return function

    def _make_step(self, kind: str, site: Site) -> Step:
        return (StatefulStep if self._is_stateful else Step)(self._model, kind, site)

    def load(self, groups: Sequence[Sequence[keras.Variable]]) -> tuple[list[Any], ...]:
        call = self._call
        if self._is_stateful:
            return tuple([] for _ in groups)
        check_variables([variable for group in groups for variable in group], call.site.mesh.jax_mesh)
        self._loaded = groups
        if call.method.endswith("_on_batch"):  # The loops agree through their callbacks.
            call.agreement.begin(keras_trainer.METHODS[call.method], call.method)
        loaded = {id(variable) for group in groups for variable in group}
        # After `fit` with use_ema, each weight has the array of its average.
        others = [v for v in getattr(getattr(self._model, "optimizer", None), "variables", ()) if id(v) not in loaded]
        seen = {id(keras_state.held(variable)) for variable in others}

        def place(variable: keras.Variable) -> Any:
            if isinstance(variable.value, jax.Array) and variable.value.is_deleted():
                raise InputError(
                    f"{variable.path} shared its array with a variable of another model, whose step has used it up. "
                    "Assign a copy, as in other.set_weights(model.get_weights())."
                )
            # A step reuses the memory of its state, so two variables must not share an array.
            value = variable.value.copy() if id(variable.value) in seen else variable.value
            seen.add(id(variable.value))
            return value if sharding_of(variable) else call.site.mesh.replicate(value)

        return tuple(list(map(place, group)) for group in groups)

    def store(self, variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
        call = self._call
        mesh = call.site.mesh
        # Copies that are tied to this worker's devices could not meet sharded weights in one operation.
        is_mixed = call.site.policy is not PLAIN and mesh.local is not mesh
        for variable, value in zip(variables, values, strict=False):
            if not sharding_of(variable):
                value = as_local(value, mesh) if is_mixed else mesh.localize(value)
            variable.assign(value)
        call.agreement.note_shared(variables)

    def write(self, path: str, write: Callable[[], None]) -> None:
        optimizer = getattr(self._model, "optimizer", None)
        is_sharded = any(map(needs_other_workers, [*self._model.weights, *getattr(optimizer, "variables", ())]))
        write_once = requests.write_once if is_sharded else self._call.site.workers.write_once
        with progress.slow_work():
            write_once(path if "://" in path else os.path.abspath(path), write)
