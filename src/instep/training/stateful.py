"""A step on the variables themselves: a TensorFlow-style `train_step(data)`, or any under central storage."""

import functools
import inspect
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.adapters.jax_tracing import on_device
from instep.engine.executor import Program
from instep.engine.forms import WholeBatch
from instep.engine.site import Site
from instep.engine.tracing import Recorder, Recording
from instep.state import context
from instep.state.scopes import StateScope
from instep.training.input.feed import Placed
from instep.training.steps import Step

import jax
import keras


def takes_data_alone(model: keras.Model, kind: str) -> bool:
    """Whether the model's step has TensorFlow's signature, and not Keras's `(state, data)` for JAX."""
    parameters = inspect.signature(getattr(model, f"{kind}_step")).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 1 and all(
        parameter.kind is not parameter.VAR_POSITIONAL for parameter in parameters
    )


def has_tensorflow_steps(model: keras.Model) -> bool:
    """Whether any of the model's steps `takes_data_alone`."""
    return any(takes_data_alone(model, kind) for kind in ("train", "test", "predict"))


class StatefulStep(Step):
    """It sees the global batch as the one replica of the default strategy, and so gives the numbers of one device.

    Keras's loop carries no state for it. It may use variables that the model does not list, as a second optimizer's.
    """

    def __init__(self, model: keras.Model, kind: str, site: Site) -> None:
        super().__init__(model, kind, site)
        self._split = self._compiled
        self.programs: dict[Any, tuple[Program, Any]] = {}

    def _run(self, state: Any, batch: Placed) -> Any:
        leaves, structure = jax.tree.flatten(batch.data)
        if not self._compiled:
            return self._run_eagerly(jax.tree.unflatten(structure, map(self._site.mesh.localize, leaves)), batch), state
        key = (structure, batch.rows, batch.split, *((leaf.shape, leaf.dtype) for leaf in leaves))
        if key not in self.programs:
            self.programs[key] = self._compile(batch)
        program, results = self.programs[key]
        return results.unflatten(program([leaves])), state

    def _run_eagerly(self, data: Any, batch: Placed) -> Any:
        scope, home = StateScope(), self._site.home or self._site.mesh.local.devices[0]
        with keras_state.use_scope(scope), jax.default_device(home):
            results = self._on_variables(jax.tree.map(functools.partial(on_device, device=home), data), batch)
        scope.commit()
        return jax.tree.map(jax.numpy.asarray, results)

    def _compile(self, batch: Placed) -> tuple[Program, Any]:
        leaves, structure = jax.tree.flatten(batch.data)
        structures = []

        def traced(_: Recorder, *arrays: Any) -> list[Any]:
            results, own = jax.tree.flatten(self._on_variables(jax.tree.unflatten(structure, arrays), batch))
            structures.append(own)
            return list(map(keras.ops.convert_to_tensor, results))

        recording = Recording()
        recording.record(traced, [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves])
        *initializers, main = (
            Program(WholeBatch(graph, self._site, batch.split), self._site, f"{self._kind}_step")
            for graph in (*recording.initializers, recording.graph)
        )
        for initializer in initializers:
            initializer([leaves])
        return main, structures[-1]

    def _on_variables(self, padded: Any, batch: Placed) -> Any:
        data = batch._replace(data=padded).unpadded()
        with context.at(context.ExecutionContext()), self._statistics(sum(batch.rows)):
            return call_step(self._model, self._kind, data)


def call_step(model: keras.Model, kind: str, data: Any) -> Any:
    """Call the model's step, in either style, on its variables."""
    step = getattr(model, f"{kind}_step")
    return step(data) if takes_data_alone(model, kind) else call_with_state(model, kind, step, data)


def call_with_state(model: keras.Model, kind: str, step: Any, data: Any) -> Any:
    """Call a JAX-style step on the variables' values, and assign those that it changes."""
    with context.building():
        keras_trainer.build_for(model, kind, data)
    groups = keras_trainer.step_groups(model, kind)
    before = tuple([keras_state.current_value(variable) for variable in group] for group in groups)
    results, after = step(before, data)
    for group, old_values, new_values in zip(
        groups, before, (before[0], after) if kind == "predict" else after, strict=True
    ):
        for variable, old, new in zip(group, old_values, new_values, strict=True):
            if new is not old:
                variable.assign(new)
    return results


keras_trainer.accept_steps_without_state(call_with_state)
