"""What the planner knows of a model: its variables, and the operations of its forward and backward pass."""

import collections
from dataclasses import dataclass
from typing import Any

from instep.base.adapters import keras_names, keras_state, keras_trainer
from instep.base.adapters.jaxprs import Operation, Slot, flatten
from instep.base.errors import InputError
from instep.engine.passes.dimensions import follow_rows
from instep.state.sharding.keras_objects import reference_of
from instep.state.sharding.sharded_state import is_shardable, size_in_bytes
from instep.tools.planning.sources import make_model, without_weights

import jax
import jax.numpy as jnp
import keras


@dataclass(frozen=True, eq=False)
class Weight:
    """One variable of the model."""

    path: str
    attributes: list[str]
    shape: tuple[int, ...]
    bytes: int
    optimizer_bytes: int  # of the state that has its shape
    is_trained: bool
    is_shardable: bool
    slot: Slot


@dataclass(frozen=True)
class Blueprint:
    """A model without its values."""

    name: str
    optimizer: str
    batch_size: int
    weights: list[Weight]
    other_optimizer_bytes: int
    generated_names: set[str]
    operations: list[Operation]
    gradients: list[Slot]
    rows: dict[Slot, int]  # the dimension of each value that runs over the batch


def draw_up(source: Any, batch_size: int, input_shape: Any) -> Blueprint:
    """Trace the model at this batch size."""
    with without_weights():
        model = make_model(source)
        inputs = _inputs(model, input_shape)
        if not model.built or not model.weights:
            model(inputs)
        if not model.trainable_weights:
            raise InputError(f"{model.name} has no trainable weights, so it has no training to plan.")
        optimizer = getattr(model, "optimizer", None)
        state = _optimizer_state(optimizer or keras.optimizers.Adam(), model.trainable_variables)
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        batch = keras.tree.map_structure(lambda x: jax.ShapeDtypeStruct((batch_size, *x.shape[1:]), x.dtype), inputs)
        slots, operations, gradients = _trace(model, variables, batch)
    rows = follow_rows(operations, slots[len(variables) :])
    attributes, trained = keras_names.attribute_paths([model]), set(map(id, model.trainable_variables))
    weights = [
        Weight(
            v.path,
            attributes.get(id(v), []),
            v.shape,
            size_in_bytes(v),
            state[id(v)],
            id(v) in trained,
            is_shardable(v),
            slot,
        )
        for v, slot in zip(variables, slots, strict=False)
    ]
    generated = {layer.name for layer in keras_trainer.all_layers(model) if keras_names.has_generated_name(layer)}
    name = type(optimizer).__name__ if optimizer else "Adam, assumed since the model is not compiled"
    return Blueprint(model.name, name, batch_size, weights, state[None], generated, operations, gradients, rows)


def _inputs(model: keras.Model, input_shape: Any) -> Any:
    """A structure of `keras.Input`s."""
    known = getattr(model, "input", None) if isinstance(model, keras.Function) else getattr(model, "inputs", None)
    known = known[0] if isinstance(model, keras.Sequential) and known and len(known) == 1 else known
    built_for = next(iter((model.get_build_config() or {None: None}).values()))
    if (
        input_shape is not None
        and keras.tree.flatten(input_shape)
        and all(isinstance(x, keras.KerasTensor) for x in keras.tree.flatten(input_shape))
    ):
        found = input_shape
    elif input_shape is not None:
        if not isinstance(input_shape, tuple | list) or not all(type(n) is int and n > 0 for n in input_shape):
            raise InputError(f"input_shape is {input_shape!r}. Give one row's shape, such as (1024,), or keras.Inputs.")
        found = keras.tree.map_structure(
            lambda x: keras.Input(tuple(input_shape), dtype=getattr(x, "dtype", None)), known
        )
    elif known is not None:
        found = known
    else:
        shapes = built_for.get("input_shape", built_for) if isinstance(built_for, dict) else built_for
        found = shapes and keras.tree.map_shape_structure(
            lambda s: keras.Input(s[1:]), keras.tree.lists_to_tuples(shapes)
        )
    if found is None or any(None in x.shape[1:] for x in keras.tree.flatten(found)):
        raise InputError(
            f"{model.name} does not fix the shape of its input, and memory depends on it. Give the shape of one row, "
            "as in input_shape=(1024,) or --input-shape 1024."
        )
    return found


def _optimizer_state(optimizer: keras.Optimizer, weights: list[keras.Variable]) -> collections.Counter[int | None]:
    """By the id of each weight, the bytes of state that has its shape. The rest is under None."""
    stand_ins = [keras.Variable("zeros", weight.shape, weight.dtype) for weight in weights]
    for stand_in, weight in zip(stand_ins, weights, strict=True):
        keras_state.rename(stand_in, weight.path)
    real = dict(zip(map(id, stand_ins), map(id, weights), strict=True))
    copy = type(optimizer).from_config(optimizer.get_config())
    copy.build(stand_ins)
    sizes: collections.Counter[int | None] = collections.Counter()
    for variable in copy.variables:
        sizes[real.get(id(reference_of(variable)))] += size_in_bytes(variable)
    return sizes


def _trace(
    model: keras.Model, variables: list[keras.Variable], batch: Any
) -> tuple[list[Slot], list[Operation], list[Slot]]:
    def loss(trained: list[Any], others: list[Any], x: Any) -> Any:
        """The labels are unknown. This needs about the memory that a cross-entropy does."""
        outputs, _ = model.stateless_call(trained, others, x, training=True)
        return sum(jax.nn.log_softmax(jnp.atleast_2d(y).astype("float32")).mean() for y in jax.tree.leaves(outputs))

    shapes, count = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in variables], len(model.trainable_variables)
    arguments = (shapes[:count], shapes[count:], batch)
    slots = [Slot(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arguments)]
    return slots, *flatten(jax.make_jaxpr(jax.grad(loss))(*arguments), slots)
