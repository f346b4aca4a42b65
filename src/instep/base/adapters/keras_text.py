"""Let Keras models take text, which a host function turns into numbers before JAX sees it."""

import contextvars
import functools
import types
from collections.abc import Callable
from typing import Any

from instep.base.adapters import keras_data, keras_trainer
from instep.base.adapters.patching import wrap

import keras
import numpy as np
from keras.src.backend.jax import trainer as jax_trainer
from keras.src.models.functional import Functional
from keras.src.trainers import data_adapters

Convert = Callable[[Any], Any]  # from a model's inputs to the same with numbers in place of text
_running: contextvars.ContextVar[Convert | None] = contextvars.ContextVar("convert", default=None)


def consumers(model: keras.Model) -> list[tuple[str, list[Any]]] | None:
    """For a functional or sequential model, each input's name and the operations that take it."""
    graph = getattr(model, "_functional", None) or model
    if not isinstance(graph, Functional):
        return None
    nodes = [node for nodes in graph._nodes_by_depth.values() for node in nodes]
    return [(x.name, [n.operation for n in nodes if any(t is x for t in n.input_tensors)]) for x in graph.inputs]


def take_inputs_as_given(layer: keras.Layer) -> None:
    """Stop Keras from converting the layer's inputs to JAX arrays."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def install(converter_for: Callable[[keras.Model], Convert | None], has_text: Callable[[Any], bool]) -> None:
    """Patch Keras, once. `converter_for` gives None for a model that takes no text."""

    @functools.wraps(keras.Layer.__call__)
    def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if args and has_text(args[0]) and (convert := converter_for(model)) is not None:
            args = (convert(args[0]), *args[1:])
        return super(keras.Model, model).__call__(*args, **kwargs)

    def method(stock: Any, model: keras.Model, /, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        token = _running.set(convert := converter_for(model))
        try:
            return stock(model, x if convert is None else convert(x), *args, **kwargs)
        finally:
            _running.reset(token)

    keras.Model.__call__ = call
    for name in keras_trainer.METHODS:
        wrap(jax_trainer.Trainer, name, method)
    wrap(data_adapters, "get_data_adapter", _get_data_adapter)
    wrap(Functional, "_convert_inputs_to_tensors", _convert_inputs)


def _get_data_adapter(stock: Any, /, x: Any, **arguments: Any) -> Any:
    if (convert := _running.get()) is None:
        return stock(x, **arguments)
    adapter = stock(convert(x), **arguments)
    if keras_data.Arrays.inside(adapter) is None:
        _convert_batches(adapter, convert)
    return adapter


def _convert_inputs(stock: Any, model: Functional, inputs: list[Any]) -> Any:
    """An input that is declared as text arrives as numbers."""
    if all(declared.dtype != "string" for declared in model._inputs):
        return stock(model, inputs)
    return [
        keras.ops.convert_to_tensor(x) if d.dtype == "string" else stock(types.SimpleNamespace(_inputs=[d]), [x])[0]
        for x, d in zip(inputs, model._inputs, strict=False)
    ]


def _convert_batches(adapter: Any, convert: Convert) -> None:
    def prepare(batch: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        return keras.utils.pack_x_y_sample_weight(convert(x), y, sample_weight)

    if hasattr(adapter, "prepare"):  # one of instep's own
        first = adapter.prepare
        adapter.prepare = lambda batch: prepare(first(batch))
        return
    stock = adapter.get_numpy_iterator

    def batches(super_batch: int | None = None) -> Any:
        converted = map(prepare, stock())
        return keras_data.super_batch_iterator(converted, super_batch, stack_fn=np.stack) if super_batch else converted

    adapter.get_jax_iterator = batches
