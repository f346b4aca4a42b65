"""What the planner knows of a model: its state, and the graph of one training step on one device."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters import keras_names, keras_state, keras_trainer
from instep.base.adapters.jaxprs import Slot
from instep.base.errors import InputError
from instep.engine.graph import Graph, sources_of
from instep.engine.passes.dimensions import follow_rows
from instep.engine.replicas.traced import JOIN, join
from instep.engine.step import Step
from instep.engine.tracing import Recording
from instep.state.sharding.keras_objects import reference_of
from instep.state.sharding.sharded_state import is_shardable
from instep.tools.planning import attention
from instep.tools.planning.batches import inputs_of, labels_for, sparse_stand_in, with_rows
from instep.tools.planning.machines import Machine
from instep.tools.planning.sources import make_model, without_weights
from instep.training.steps import call_step

import jax
import keras


@dataclass(frozen=True, eq=False)
class Weight:
    """One variable of the model."""

    path: str
    slot: Slot
    is_trained: bool
    is_shardable: bool
    attributes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Blueprint:
    """A step without its values."""

    graph: Graph
    batch: list[Slot]
    rows: int  # that the graph computes on
    weights: list[Weight]
    state: dict[Slot, Slot | None]  # the optimizer's, each with the weight that it lies like
    name: str = "the model"
    optimizer: str = ""
    generated_names: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)  # what had to be assumed

    @property
    def shardable(self) -> list[Slot]:
        """The weights that the options apply to."""
        return [weight.slot for weight in self.weights if weight.is_shardable]


def state_among(variables: dict[Slot, keras.Variable], weights: Sequence[Weight]) -> dict[Slot, Slot | None]:
    """The variables that are none of the weights, each with the weight that it belongs to."""
    slots, own = {id(variable): slot for slot, variable in variables.items()}, {weight.slot for weight in weights}
    references = {slot: reference_of(variable) for slot, variable in variables.items() if slot not in own}
    return {slot: slots.get(id(getattr(weight, "stands_for", weight))) for slot, weight in references.items()}


def draw_up(source: Any, rows: int, input_shape: Any, batch: Any, machine: Machine) -> Blueprint:
    """Trace the model's step at this batch size, as it would be on that machine."""
    notes: list[str] = []
    with without_weights():
        model = make_model(source)
        if batch is None:
            inputs = inputs_of(model, input_shape)
        else:
            first = keras.utils.unpack_x_y_sample_weight(with_rows(batch, rows))[0]
            inputs = jax.tree.map(lambda x: keras.Input(x.shape[1:], dtype=x.dtype.name), first)
        if not model.built or not model.weights:
            model(inputs)
        if not model.trainable_weights:
            raise InputError(f"{model.name} has no trainable weights, so it has no training to plan.")
        with attention.as_on(machine, notes):
            graph = _trace_somehow(model, model is not source, inputs, batch, rows, notes)
    slots = {id(variable): slot for slot, variable in graph.variables.items()}
    attributes, trained = keras_names.attribute_paths([model]), set(map(id, model.trainable_variables))
    weights = [
        Weight(
            v.path,
            slots.get(id(v)) or Slot(v.shape, jax.numpy.dtype(keras_state.own_dtype(v))),
            id(v) in trained,
            is_shardable(v),
            attributes.get(id(v), []),
        )
        for v in (*model.trainable_variables, *model.non_trainable_variables)
    ]
    generated = {layer.name for layer in keras_trainer.all_layers(model) if keras_names.has_generated_name(layer)}
    optimizer = getattr(model, "optimizer", None)
    name = type(optimizer).__name__ if optimizer else "Adam, assumed since the model is not compiled"
    state = state_among(graph.variables, weights)
    return Blueprint(graph, graph.arguments, rows, weights, state, model.name, name, generated, notes)


def of_step(step: Step) -> Blueprint:
    """That of a step that the engine has compiled. In plain JAX, the state is among the arguments."""
    graph = step.recording.graph
    updated = [graph.arguments[position] for position in step.updates.values()]
    batch = list(itertools.compress(graph.arguments, step.signature.stacked))
    if not batch and (plain := [slot for slot in graph.arguments if slot.shape and slot not in updated]):
        batch = [slot for slot in plain if slot.shape[0] == plain[-1].shape[0]]
    batch = [slot for slot in batch if slot.shape]
    joined = [operation.outputs[0] for operation in graph.operations if operation.name == JOIN]
    rows = follow_rows(graph.operations, batch)
    used = sources_of(graph.operations, lambda operation: not rows.keys().isdisjoint(operation.inputs))
    weights = [
        Weight(variable.path, slot, variable.trainable, is_shardable(variable))
        for slot, variable in graph.variables.items()
        if slot in used and reference_of(variable) is None
    ]
    weights += [
        Weight("", slot, True, slot in updated) for slot in graph.arguments if slot in used and slot not in batch
    ]
    state = state_among(graph.variables, weights) | {slot: slot for slot in updated if slot not in used}
    return Blueprint(graph, batch, max((slot.shape[0] for slot in joined or batch), default=1), weights, state)


class _Trainer(keras.Model):
    """Trains a model that has no optimizer, or that is the user's own and so must stay as it is."""

    def __init__(self, model: keras.Model, loss: Any) -> None:
        super().__init__()
        self.model, self.built = model, True
        optimizer = getattr(model, "optimizer", None) or keras.optimizers.Adam()
        self.compile(type(optimizer).from_config(optimizer.get_config()), loss, auto_scale_loss=False)
        # State for the weights themselves would be sharded as they are, and so would take memory.
        stand_ins = [keras.Variable("zeros", weight.shape, weight.dtype) for weight in model.trainable_variables]
        for stand_in, weight in zip(stand_ins, model.trainable_variables, strict=True):
            keras_state.rename(stand_in, weight.path)
            stand_in.stands_for = weight
        self.optimizer.build(stand_ins)

    def call(self, x: Any, training: bool = False) -> Any:
        return self.model(x, training=training)


def _trace_somehow(model: keras.Model, is_copy: bool, inputs: Any, batch: Any, rows: int, notes: list[str]) -> Graph:
    """With the model's own step and loss, if that takes the labels which the loss suggests."""
    loss, is_compiled = getattr(model, "loss", None), getattr(model, "optimizer", None) is not None
    if is_compiled and is_copy and batch is not None:
        return _trace(model, with_rows(batch, rows))
    outputs = model(inputs)
    if is_compiled and (is_copy or loss is not None):
        guess = keras.utils.pack_x_y_sample_weight(inputs, None if loss is None else labels_for(outputs, loss))
        try:
            return _trace(
                model if is_copy else _Trainer(model, loss), with_rows(guess if batch is None else batch, rows)
            )
        except Exception as error:  # It is the user's code, on a guess.
            notes.append(f"The model's own step failed on guessed labels ({type(error).__name__}). Give batch=(x, y).")
    notes.append("The loss is taken to be a cross-entropy.")
    return _trace(_Trainer(model, sparse_stand_in), with_rows((inputs, labels_for(outputs, "sparse")), rows))


def _trace(model: keras.Model, batch: Any) -> Graph:
    shapes, structure = jax.tree.flatten(batch)

    def step(_: Any, *arrays: Any) -> list[Any]:
        results = call_step(model, "train", jax.tree.unflatten(structure, [join(own, (own.shape,)) for own in arrays]))
        return list(map(keras.ops.convert_to_tensor, jax.tree.leaves(results)))

    recording = Recording()
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
    recording.record(step, shapes)
    recording.release()
    return dataclasses.replace(recording.graph, shardings={}, targets={})
