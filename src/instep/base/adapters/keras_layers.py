"""Mend how Keras's layers run in a large model. Importing this patches them."""

import functools
import string
from typing import Any

from instep.base.adapters import keras_state
from instep.base.adapters.patching import wrap

import jax.numpy as jnp
import keras


def _low_rank(stock: Any, layer: Any, inputs: Any, training: Any = None) -> Any:
    """Keras adds LoRA's factors to the kernel, which makes a copy of it, and a gradient of that size."""
    is_stock = type(layer).kernel in (keras.layers.Dense.kernel, keras.layers.EinsumDense.kernel)
    is_plain = is_stock and layer.quantization_mode is None and isinstance(inputs, jnp.ndarray)
    if not (layer.lora_enabled and is_plain and keras_state.is_compiling()):
        return stock(layer, inputs, training)
    equation = getattr(layer, "equation", "...a,ab->...b").replace(" ", "")
    source, kernel, result = equation.replace("->", ",").split(",")
    rank = next(letter for letter in string.ascii_letters if letter not in equation)
    own = (layer._kernel, layer.lora_kernel_a, layer.lora_kernel_b)
    base, first, second = (keras.ops.cast(variable, layer.compute_dtype) for variable in own)
    change = jnp.einsum(
        f"{source},{kernel[:-1]}{rank},{rank}{kernel[-1]}->{result}",
        inputs,
        first,
        second * (layer.lora_alpha / layer.lora_rank),
    )
    x = keras.ops.einsum(equation, inputs, base) + change
    x = x if layer.bias is None else keras.ops.add(x, layer.bias)
    return x if layer.activation is None else layer.activation(x)


def _with_static_flags(stock: Any, layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
    """In a `RematScope`, Keras would trace a flag such as `reverse=True`, on which the layer then cannot branch."""
    flags = {name: value for name, value in kwargs.items() if isinstance(value, bool)}

    @functools.wraps(call)
    def with_flags(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **{**kwargs, **flags})

    return stock(layer, with_flags if flags and layer._remat_mode else call, *args, **kwargs)


wrap(keras.layers.Dense, "call", _low_rank)
wrap(keras.layers.EinsumDense, "call", _low_rank)
wrap(keras.Layer, "rematerialized_call", _with_static_flags)
