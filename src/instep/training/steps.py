"""A model's `train_step`, `test_step` or `predict_step`, on the global batch and the variables themselves."""

import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

from instep.base import observer
from instep.base.adapters import jax_tracing, keras_state, keras_trainer
from instep.cluster import progress
from instep.data.keras_input import rows_in
from instep.engine.kernels.collectives import join_rows
from instep.engine.replicas.values import HostPieces
from instep.engine.residents import as_copies, as_local
from instep.engine.signatures import split_arguments
from instep.engine.step import Step
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.state.scopes import StateScope
from instep.state.sharding.moves import move
from instep.state.sharding.policy import sharding_of
from instep.training.input.feed import Batches

import jax
import keras


class ModelSteps:
    """One kind of step. It runs as the one replica of the default strategy, and so gives the numbers of one device."""

    def __init__(self, model: keras.Model, kind: str, group: ReplicaGroup) -> None:
        self._model, self._kind, self._group = model, kind, group
        self._batches_per_call = model.steps_per_execution
        self._is_compiled = model.jit_compile and not model.run_eagerly
        # A debugger must be able to read every row, so an eager step gets the whole batch on each worker.
        self._splits = self._is_compiled or not (model.run_eagerly or group.home or has_tensorflow_steps(model))
        self._state: Hashable = None
        self._variables: Sequence[keras.Variable] = ()
        self._steps: dict[Any, tuple[Step, bool]] = {}

    def follow(self, variables: Sequence[keras.Variable]) -> None:
        """These are the model's variables now. Steps that were compiled for others, or other layouts, are dropped."""
        if (state := _state_of(variables)) != self._state:
            self._state, self._variables, self._steps = state, variables, {}

    def __call__(self, batches: Batches, most: float = math.inf) -> Any:
        """Run `steps_per_execution` batches, as Keras's loops expect. Predictions come as a list of batches."""
        results: list[Any] = []
        kind = cast(observer.StepName, self._kind)
        while len(results) < min(self._batches_per_call, most) and (taken := batches.take(self._splits)):
            progress.count_steps(int(self._kind == "train"))
            results.append(observer.current.step(kind, self._group, self._run, taken[0]))
        if not results:
            raise StopIteration
        return results if self._kind == "predict" else results[-1]

    def _run(self, data: Any) -> Any:
        if not self._is_compiled:
            return self._run_eagerly(data)
        signature, values = split_arguments(((data,), {}))
        found = self._steps.get(key := (signature, jax_tracing.settings_key()))
        if found is None or not found[0].has_its_options:
            step = Step(self._on_variables, f"{self._kind}_step", signature, self._group)
            step.trace()
            # Copies that are tied to this worker's devices could not meet sharded weights in one operation.
            step.compile(values, as_local if self._group.policy and self._group.mesh.spans_workers else as_copies)
            if not step.has_its_options:
                return self._run(data)
            if not self._steps:  # It may have chosen their layouts.
                self._state = _state_of(self._variables)
            if has_tensorflow_steps(self._model):  # It may have built parts of the model, which changes nothing for it.
                self.follow(keras_trainer.step_variables(self._model, self._kind))
            # The callbacks keep the workers in agreement on the model's own variables. A step may use others too.
            found = self._steps[key] = step, set(map(id, step.variables)) <= set(map(id, self._variables))
        results = found[0]([values], is_agreed=found[1])
        # Predictions pile up until the call ends, so keep one copy of each.
        return jax.tree.map(lambda array: array.addressable_data(0), results) if self._kind == "predict" else results

    def _run_eagerly(self, data: Any) -> Any:
        mesh, scope = self._group.mesh, StateScope()
        self._group.parallelism.warn_if_idle("The model has run_eagerly, or lacks jit_compile")

        def joined(leaf: Any) -> Any:
            if not isinstance(leaf, HostPieces):
                return jax.numpy.asarray(leaf)
            return join_rows(mesh, leaf.stacked(), [shape[0] for shape in leaf.signature()[0]])

        def local(value: Any) -> Any:
            is_spread = self._splits and getattr(value.sharding, "mesh", None) == mesh.jax_mesh
            return as_local(move(value, mesh.replicated), mesh) if is_spread else value

        arrays = jax.tree.map(joined, data)
        batch = context.Batch(rows_in(arrays), self._group)
        with keras_state.use_scope(scope), context.at(context.here(), batch=batch):
            results = self._on_variables(arrays)
        for variable, value in scope.writes.values():
            scope.keep_below(variable, value if sharding_of(variable) else local(value))
        return jax.tree.map(local, results)

    def _on_variables(self, data: Any) -> Any:
        with context.at(context.ExecutionContext(batch=context.here().batch)):
            return jax.tree.map(keras.ops.convert_to_tensor, call_step(self._model, self._kind, data))


def _state_of(variables: Sequence[keras.Variable]) -> Hashable:
    return tuple((id(variable), variable.trainable, sharding_of(variable)) for variable in variables)


def takes_data_alone(model: keras.Model, kind: str) -> bool:
    """Whether the model's step has TensorFlow's signature, and not Keras's `(state, data)` for JAX."""
    parameters = inspect.signature(getattr(model, f"{kind}_step")).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 1 and all(
        parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters
    )


def has_tensorflow_steps(model: keras.Model) -> bool:
    """Whether any of the model's steps `takes_data_alone`."""
    return any(takes_data_alone(model, kind) for kind in ("train", "test", "predict"))


def call_step(model: keras.Model, kind: str, data: Any) -> Any:
    """Call the model's step, in either style, on its variables."""
    step = getattr(model, f"{kind}_step")
    return step(data) if takes_data_alone(model, kind) else _call_with_state(model, kind, step, data)


def _call_with_state(model: keras.Model, kind: str, step: Callable[..., Any], data: Any) -> Any:
    """Call a JAX-style step on the variables' values, and assign those that it changes."""
    with context.building():
        keras_trainer.build_for(model, kind, data)
    groups = keras_trainer.step_groups(model, kind)
    before = tuple([keras_state.current_value(variable) for variable in group] for group in groups)
    results, after = step(tuple(map(list, before)), data)
    for group, old_values, new_values in zip(
        groups, before, (before[0], after) if kind == "predict" else after, strict=True
    ):
        for variable, old, new in zip(group, old_values, new_values, strict=True):
            if new is not old:
                variable.assign(new)
    return results


keras_trainer.accept_steps_without_state(_call_with_state)
