"""`batch_statistics="replica"`: normalise each replica's rows by themselves."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from instep.base.adapters.keras_hooks import intercept_in_subclasses
from instep.state import context
from instep.state.mesh import split_rows

import jax
import jax.numpy as jnp
import keras


@intercept_in_subclasses(keras.layers.BatchNormalization, "call")
def _call(stock: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    """On the global batch. Inside `run` a replica has its own rows anyway."""
    batch = context.global_batch()
    if batch is None or batch.group.batch_statistics != "replica" or batch.group.size == 1 or layer.synchronized:
        return stock(layer, *args, **kwargs)
    with context.at(context.here(), batch=None):
        return _call_in_pieces(layer, functools.partial(stock, layer), batch.rows, batch.group.size, *args, **kwargs)


def _call_in_pieces(
    layer: keras.Layer, call: Callable[..., Any], rows: int, replicas: int, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not layer.trainable or not (kwargs.get("training") or (args and args[0])):
        return call(inputs, *args, **kwargs)
    by_row = {"mask": kwargs.pop("mask")} if kwargs.get("mask") is not None else {}
    before = [(variable, variable.value) for variable in layer.variables]
    moving = layer.non_trainable_variables

    def on_piece(piece: Any, extras: dict[str, Any]) -> Any:
        with keras.StatelessScope(before) as scope:
            outputs = call(piece, *args, **kwargs, **extras)
        return outputs, [scope.get_current_value(variable) for variable in moving]

    outputs, updates = [], []
    for start, pieces, size in _runs(inputs.shape[0], rows, replicas):
        cut = functools.partial(_cut, start=start, pieces=pieces, size=size)
        normalised, values = jax.vmap(on_piece)(*jax.tree.map(cut, (inputs, by_row)))
        outputs.append(normalised.reshape(pieces * size, *normalised.shape[2:]))
        updates.append(values)
    for variable, *values in zip(moving, *updates, strict=True):
        copies = jnp.concatenate(values)
        variable.assign(copies.mean(axis=0) if jnp.issubdtype(copies.dtype, jnp.floating) else copies[0])
    return jnp.concatenate(outputs)


def _runs(length: int, rows: int, replicas: int) -> list[tuple[int, int, int]]:
    """Split a first dimension as evenly as whole rows allow, as runs of equal pieces: (start, pieces, size)."""
    per_row = length // rows if length % rows == 0 else 1  # a model may have folded time into the rows
    runs = (list(own) for size, own in itertools.groupby(split_rows(length // per_row, replicas), len) if size)
    return [(own[0].start * per_row, len(own), len(own[0]) * per_row) for own in runs]


def _cut(array: Any, start: int, pieces: int, size: int) -> Any:
    return array[start : start + pieces * size].reshape(pieces, size, *array.shape[1:])
