"""Layers that turn tokens into numbers on the host, since a device holds neither text nor 64-bit integers.

A model's inputs go through `for_a_step` before its step sees them. Where integers could also be tokens, the numbers
travel as complex ones, which no token is. Integers that still reach a layer in compiled code go to the host from there.
"""

import contextvars
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_text
from instep.base.errors import InputError
from instep.data.layers.tokens import is_text

import jax
import jax.numpy as jnp
import keras
import numpy as np

MOST_BINS = 2**31 - 1
_HALF = 2**16  # A float holds 24 bits, so each part of a complex number takes half of the 32.
_OLD_MODES = {"binary": "multi_hot", "tf-idf": "tf_idf"}
# While a model is traced to see where its inputs go: the layers that have taken each, by its id.
takers: contextvars.ContextVar[dict[int, list["HostLayer"]] | None] = contextvars.ContextVar("takers", default=None)


class HostLayer(keras.Layer):
    """A subclass says what number each token has, and how many numbers there are."""

    takes_text = takes_integers = False
    is_elementwise = True  # whether each token gives one number, so that a step gets the input's own shape
    is_ragged = False  # whether that shape depends on the other rows of the batch
    is_bulky = False  # whether a step gets too much for all of an array's rows to be converted at once

    def __init__(self, output_mode: str, modes: Sequence[str], sparse: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.output_mode, self.sparse = _OLD_MODES.get(output_mode, output_mode), sparse
        if self.output_mode not in modes:
            raise InputError(f"output_mode is {output_mode!r}. Use one of {tuple(modes)}.")
        if sparse:
            raise InputError("sparse=True needs Keras's TensorFlow backend. Leave it out, for the same values.")
        keras_text.take_inputs_as_given(self)

    def find(self, tokens: Any) -> np.ndarray:
        """The tokens' numbers, on the host. Outside mode "int" a mask token gets -1."""
        raise NotImplementedError

    def for_a_step(self, inputs: Any) -> Any:
        """What a model's step gets in place of these inputs. The layer gives the same for both."""
        if id(inputs) in (seen := takers.get() or {}):
            seen[id(inputs)].append(self)
            return jnp.zeros(self._shape_for_a_step(inputs.shape), "complex64" if self.takes_integers else "int32")
        if not self._are_tokens(inputs) or jax_tracing.is_traced(inputs):
            return inputs
        numbers = self._from_tokens(inputs)
        return (numbers % _HALF + 1j * (numbers // _HALF)).astype("complex64") if self.takes_integers else numbers

    def call(self, inputs: Any) -> Any:
        inputs = self.for_a_step(inputs) if takers.get() else inputs
        if self._are_tokens(inputs):
            return self._encoded(on_the_host(self._from_tokens, inputs))
        numbers = inputs if isinstance(inputs, jax.Array) else np.asarray(inputs)
        if numbers.dtype == "complex64":
            numbers = numbers.real.astype("int32") + numbers.imag.astype("int32") * _HALF
        return self._encoded(numbers.astype("int32"))

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        shape = tuple(input_shape)
        if self.output_mode == "int":
            return shape
        keeps_last = self.output_mode == "one_hot" and (len(shape) < 2 or shape[-1] != 1)
        return (*((shape or (1,)) if keeps_last else shape[:-1]), self._width())

    def compute_output_spec(self, inputs: Any) -> keras.KerasTensor:
        shape = keras.tree.flatten(inputs)[0].shape
        return keras.KerasTensor(self.compute_output_shape(shape), self._result_type())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's own work at a call costs many times that of a row, and suits neither threads nor long lists."""
        is_stock = type(self).__module__.startswith("instep.")
        if is_stock and len(args) == 1 and not kwargs and not isinstance(_first(args), jax.Array | keras.KerasTensor):
            return self.call(*args)
        return super().__call__(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Keras would write an archive, which holds only registered classes and functions."""
        return type(self).from_config, (self.get_config(),)

    def _width(self) -> int:
        raise NotImplementedError

    def _are_tokens(self, inputs: Any) -> bool:
        return not keras_text.is_looked_up(inputs) if self.takes_integers else is_text(inputs)

    def _from_tokens(self, tokens: Any) -> np.ndarray:
        return self.find(tokens)

    def _shape_for_a_step(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape

    def _result_type(self) -> str:
        return "int32" if self.output_mode == "int" else str(keras.config.floatx())

    def _encoded(self, numbers: Any) -> Any:
        """NumPy's arrays stay NumPy's, so that a dataset needs no device."""
        if self.output_mode == "int":
            return numbers
        shape = self.compute_output_shape(numbers.shape)
        numbers = numbers.reshape(*shape[:-1], 1 if self.output_mode == "one_hot" else math.prod(numbers.shape[-1:]))
        return self._from_counts(counts_of(numbers, self._width()))

    def _from_counts(self, counts: Any) -> Any:
        return (counts > 0 if self.output_mode == "multi_hot" else counts).astype(self._result_type())


def counts_of(numbers: Any, width: int) -> Any:
    """How often each number from 0 to `width` occurs along the last dimension."""
    if isinstance(numbers, jax.Array):
        return (numbers[..., None] == jnp.arange(width)).sum(axis=-2)
    counts, places = np.zeros((*numbers.shape[:-1], width), "int32"), np.nonzero((numbers >= 0) & (numbers < width))
    np.add.at(counts, (*places[:-1], numbers[places]), 1)
    return counts


def on_the_host(function: Callable[..., np.ndarray], *arrays: Any) -> Any:
    """An elementwise function that gives 32-bit integers. For JAX's arrays, traced or not, so is its result."""
    if any(map(jax_tracing.is_traced, arrays)):
        result = jax.ShapeDtypeStruct(arrays[0].shape, "int32")
        arrays = jax.lax.stop_gradient(arrays)
        return jax.pure_callback(functools.partial(function), result, *arrays, vmap_method="broadcast_all")
    numbers = function(*arrays)
    return jnp.asarray(numbers) if isinstance(arrays[0], jax.Array) else numbers


def _first(value: Any) -> Any:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return value
