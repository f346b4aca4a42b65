"""The shapes of a model's batches, as far as the model and the user tell them."""

from typing import Any

from instep.base.errors import InputError

import jax
import keras


def inputs_of(model: keras.Model, input_shape: Any) -> Any:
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


def labels_for(outputs: Any, losses: Any) -> Any:
    """Class numbers for a sparse loss, and otherwise what the model gives."""
    names = [str(getattr(loss, "name", getattr(loss, "__name__", loss))).lower() for loss in keras.tree.flatten(losses)]
    own = keras.tree.flatten(outputs)
    labels = [
        keras.KerasTensor(output.shape[:-1], "int32")
        if "sparse" in name and len(output.shape) > 1
        else keras.KerasTensor(output.shape, "float32")
        for output, name in zip(own, names if len(names) == len(own) else names[:1] * len(own), strict=True)
    ]
    return keras.tree.pack_sequence_as(outputs, labels)


def sparse_stand_in(labels: Any, outputs: Any) -> Any:
    """The loss of a model that has none."""
    if len(outputs.shape) < 2:
        return keras.ops.square(outputs - labels)
    return keras.losses.sparse_categorical_crossentropy(labels, keras.ops.cast(outputs, "float32"), from_logits=True)


def with_rows(batch: Any, rows: int) -> Any:
    """A structure of arrays, or of anything else with a shape and a type, as one of shapes with so many rows."""

    def resized(own: Any) -> jax.ShapeDtypeStruct:
        if not len(getattr(own, "shape", ())):
            raise InputError(f"batch holds a {type(own).__name__}. Give arrays with rows, as in batch=(x, y).")
        return jax.ShapeDtypeStruct((rows, *own.shape[1:]), jax.dtypes.canonicalize_dtype(own.dtype))

    return jax.tree.map(resized, batch)
