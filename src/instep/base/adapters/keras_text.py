"""Let Keras models take text and 64-bit ids, which the host turns into numbers before JAX sees them."""

import contextvars
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from instep.base.adapters import keras_data, keras_trainer
from instep.base.adapters.patching import wrap

import jax
import keras
import numpy as np
from keras.src import backend
from keras.src.backend.jax import trainer as jax_trainer
from keras.src.layers.preprocessing import feature_space
from keras.src.models.functional import Functional
from keras.src.saving import serialization_lib
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing


class Converter(Protocol):
    """From a model's inputs to the same with numbers in place of tokens. Numbers stay as they are."""

    def batch(self, inputs: Any, is_a_piece: bool = False) -> Any:
        """Convert a batch, or one replica's piece of it."""

    def arrays(self, inputs: Any) -> Any:
        """Convert those of the whole arrays that need not wait until they are batches."""

    def is_done(self, inputs: Any) -> bool:
        """Whether none had to wait."""


class Entry(NamedTuple):
    """One input of a functional or sequential model."""

    name: str
    path: tuple[Any, ...]
    takers: list[Any]  # the operations that take it, and None if the model also returns it


class Changes(NamedTuple):
    """How what arrives at an input may differ from what the model declares."""

    in_type: bool
    in_shape: bool


_running: contextvars.ContextVar[Converter | None] = contextvars.ContextVar("converter", default=None)


class FeatureSpace(feature_space.FeatureSpace):
    """Keras's, whose constructor takes its crossing layers from `make_crosser`."""

    def _cross_to_crosser(self, cross: Any) -> Any:
        return self.make_crosser(cross)


def entries(model: keras.Model) -> list[Entry] | None:
    """The inputs of a model that has a graph, in Keras's order."""
    graph = getattr(model, "_functional", None) or model
    if not isinstance(graph, Functional):
        return [Entry("", (), model.layers[:1])] if isinstance(model, keras.Sequential) else None
    takers: dict[int, list[Any]] = {id(x): [None] * any(x is y for y in graph.outputs) for x in graph.inputs}
    for nodes in graph._nodes_by_depth.values():
        for node in nodes:
            for x in node.input_tensors:
                takers.get(id(x), []).append(node.operation)
    return [Entry(x.name, tuple(path), takers[id(x)]) for path, x in keras.tree.flatten_with_path(graph._inputs_struct)]


def entry_for(known: Sequence[Entry], position: int, path: tuple[Any, ...]) -> Entry | None:
    """The input that gets an array, by its path, its name or its position."""
    by_path = [entry for entry in known if entry.path == path] or [entry for entry in known if (entry.name,) == path]
    if len(known) == 1 and not known[0].name and path:  # An unbuilt Sequential hands all to its first layer.
        return None
    return next(iter(by_path or known[position : position + 1]), None)


def used_arguments(model: keras.Model, function: Callable[[list[Any]], Any], specs: list[Any]) -> list[bool]:
    """Trace a function that calls the model, as Keras does to build it, and say which arrays it computes with."""
    found: list[bool] = []

    def trace() -> None:
        jaxpr = jax.make_jaxpr(function)(specs).jaxpr
        used = {id(value) for value in (*jaxpr.outvars, *(own for equation in jaxpr.eqns for own in equation.invars))}
        found.extend(id(value) in used for value in jaxpr.invars)

    with model._open_name_scope():
        backend.compute_output_spec(trace)
    return found


def take_inputs_as_given(layer: keras.Layer) -> None:
    """Stop Keras from converting the layer's inputs to JAX arrays."""
    layer._convert_input_args = False
    layer._allow_non_tensor_positional_args = True


def is_looked_up(value: Any) -> bool:
    """Whether it has the type in which the numbers of integer tokens travel. Keras casts it to no other by itself."""
    return str(getattr(value, "dtype", "")) == "complex64"


def is_loading_safely() -> bool:
    """Whether a saved model is being made, and may not reach outside its archive."""
    return bool(serialization_lib.in_safe_mode())


def install(
    converter_for: Callable[[keras.Model], Converter | None],
    may_hold_tokens: Callable[[Any], bool],
    changes_of: Callable[[Entry], Changes],
) -> None:
    """Patch Keras, once. `converter_for` gives None for a model that takes no tokens."""

    @functools.wraps(keras.Layer.__call__)
    def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if args and may_hold_tokens(args[0]) and (converter := converter_for(model)) is not None:
            args = (converter.batch(args[0]), *args[1:])
        return super(keras.Model, model).__call__(*args, **kwargs)

    def method(name: str, stock: Any, model: keras.Model, /, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        token = _running.set(converter := converter_for(model))
        try:
            if converter is not None:
                x = converter.batch(x) if name.endswith("_on_batch") else converter.arrays(x)
            return stock(model, x, *args, **kwargs)
        finally:
            _running.reset(token)

    def changes(model: Functional) -> list[Changes] | None:
        """A graph never changes, and this is asked at each call."""
        if "_instep_changes" not in vars(model):
            vars(model)["_instep_changes"] = converter_for(model) and list(map(changes_of, entries(model) or ()))
        return vars(model)["_instep_changes"]  # type: ignore[no-any-return]

    keras.Model.__call__ = call
    for name in keras_trainer.METHODS:
        wrap(jax_trainer.Trainer, name, functools.partial(method, name))
    wrap(data_adapters, "get_data_adapter", _get_data_adapter)
    wrap(array_slicing, "is_float_dtype", lambda stock, dtype: not _is_for_text(dtype) and stock(dtype))
    wrap(Functional, "_convert_inputs_to_tensors", functools.partial(_convert_inputs, changes))
    wrap(Functional, "_adjust_input_rank", functools.partial(_adjust_ranks, changes))
    wrap(Functional, "_assert_input_compatibility", functools.partial(_check_inputs, changes))


def _is_for_text(dtype: Any) -> bool:
    return _running.get() is not None and getattr(dtype, "kind", "f") in "OUST"


def _get_data_adapter(stock: Any, /, x: Any, **arguments: Any) -> Any:
    if (converter := _running.get()) is None:
        return stock(x, **arguments)
    adapter = stock(x := converter.arrays(x), **arguments)
    is_done = keras_data.Arrays.inside(adapter) is not None and converter.is_done(x)
    if not (is_done or keras_data.is_converted(adapter)):
        _convert_batches(adapter, converter)
    return adapter


def _convert_batches(adapter: Any, converter: Converter) -> None:
    group = getattr(getattr(adapter, "dataset", None), "group", None)

    def prepare(batch: Any) -> Any:
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        x = converter.batch(x, is_a_piece=group is not None and group.size > 1)
        return keras.utils.pack_x_y_sample_weight(x, y, sample_weight)

    keras_data.mark_converted(adapter)
    if hasattr(adapter, "prepare"):  # one of instep's own
        first = adapter.prepare
        adapter.prepare = lambda batch: prepare(first(batch))
        return
    stock = adapter.get_numpy_iterator

    def batches(super_batch: int | None = None) -> Any:
        converted = map(prepare, stock())
        return keras_data.super_batch_iterator(converted, super_batch, stack_fn=np.stack) if super_batch else converted

    adapter.get_jax_iterator = batches


def _convert_inputs(changes: Any, stock: Any, model: Functional, inputs: list[Any]) -> Any:
    """An input that is declared as text, or as integers of any size, arrives as numbers."""
    if not (known := changes(model)) and all(declared.dtype != "string" for declared in model._inputs):
        return stock(model, inputs)

    def convert(x: Any, declared: Any, change: Changes) -> Any:
        if x is not None and (declared.dtype == "string" or change.in_type or is_looked_up(x)):
            return keras.ops.convert_to_tensor(x)
        return stock(types.SimpleNamespace(_inputs=[declared]), [x])[0]

    return list(map(convert, inputs, model._inputs, known or [Changes(False, False)] * len(inputs)))


def _adjust_ranks(changes: Any, stock: Any, model: Functional, inputs: list[Any]) -> Any:
    if not any(change.in_shape for change in changes(model) or ()):
        return stock(model, inputs)
    adjusted = stock(model, [None if own.in_shape else x for x, own in zip(inputs, changes(model), strict=False)])
    return [x if new is None else new for x, new in zip(inputs, adjusted, strict=True)]


def _check_inputs(changes: Any, stock: Any, model: Functional, inputs: Any) -> None:
    """A row of text becomes a row of numbers, which the declared shape knows nothing of."""
    if any(change.in_shape for change in changes(model) or ()):
        known, leaves = entries(model) or [], []
        for position, (path, x) in enumerate(keras.tree.flatten_with_path(inputs)):
            entry = entry_for(known, position, tuple(path))
            index = next((index for index, own in enumerate(known) if own is entry), None)
            leaves.append(model._inputs[index] if index is not None and changes(model)[index].in_shape else x)
        inputs = keras.tree.pack_sequence_as(inputs, leaves)
    stock(model, inputs)
