"""`batch_statistics="replica"`: normalise each replica's rows by themselves."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import keras_trainer
from instep.engine.kernels.statistics import cheaper_statistics

import jax
import jax.numpy as jnp
import keras


@contextlib.contextmanager
def statistics_per_replica(model: keras.Model, rows: int, replicas: int) -> Iterator[None]:
    """While a step is traced, have each BatchNormalization work on pieces of the batch."""
    layers = [layer for layer in keras_trainer.all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)]
    layers = [layer for layer in layers if not layer.synchronized]
    own_calls = [vars(layer).get("call") for layer in layers]
    for layer in layers:
        vars(layer)["call"] = functools.partial(_call_in_pieces, layer, layer.call, rows, replicas)
    try:
        yield
    finally:
        for layer, own_call in zip(layers, own_calls, strict=True):
            del vars(layer)["call"]
            if own_call is not None:
                vars(layer)["call"] = own_call


def _call_in_pieces(
    layer: keras.Layer, call: Callable[..., Any], rows: int, replicas: int, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    if not layer.trainable or not (kwargs.get("training") or (args and args[0])):
        return call(inputs, *args, **kwargs)
    by_row = {"mask": kwargs.pop("mask")} if kwargs.get("mask") is not None else {}
    before = [(variable, variable.value) for variable in layer.variables]
    moving = layer.non_trainable_variables

    def on_piece(piece: Any, extras: dict[str, Any]) -> Any:
        with keras.StatelessScope(before) as scope, cheaper_statistics():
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
    size, larger = divmod(length // per_row, replicas)
    runs = [(0, larger, (size + 1) * per_row), (larger * (size + 1) * per_row, replicas - larger, size * per_row)]
    return [run for run in runs if run[1] and run[2]]


def _cut(array: Any, start: int, pieces: int, size: int) -> Any:
    return array[start : start + pieces * size].reshape(pieces, size, *array.shape[1:])
