"""Draw initial weights with few, quickly compiled programs, and get the numbers that Keras would.

XLA takes seconds to compile a random array of several short dimensions, such as a convolution's kernel, and does so for
each shape. JAX's numbers depend only on their place in the flattened array, so the start of a longer row is the same.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.adapters.jax_lowerings import unrolled_random_bits
from instep.base.adapters.keras_hooks import intercept

import jax
import numpy as np

_ROWS = (2**16, 2**20)  # A longer draw has its own shape, since cutting it would copy it.
_thread = threading.local()


@contextlib.contextmanager
def drawing_in_rows() -> Iterator[None]:
    """A block in which an initializer runs."""
    outer, _thread.is_on = getattr(_thread, "is_on", False), True
    try:
        with unrolled_random_bits():
            yield
    finally:
        _thread.is_on = outer


@intercept("draw")
def _draw(stock: Callable[..., Any], shape: Any, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
    is_on = getattr(_thread, "is_on", False)
    settings = [value for value in (*args, *kwargs.values()) if not isinstance(value, str | None)]
    if not (is_on and _depends_on_place_alone(seed) and isinstance(shape, tuple) and all(map(np.isscalar, settings))):
        return stock(shape, *args, seed=seed, **kwargs)
    size = math.prod(shape)
    if jax_tracing.current_trace() is not jax_tracing.EAGER:
        if size > _ROWS[0]:  # It may be sharded, and then each device draws only its part.
            return stock(shape, *args, seed=seed, **kwargs)
        return stock(_ROWS[:1], *args, seed=seed, **kwargs)[:size].reshape(shape)
    if size > _ROWS[-1]:
        return stock(shape, *args, seed=seed, **kwargs)
    row = stock((next(row for row in _ROWS if row >= size),), *args, seed=seed, **kwargs)
    return jax.device_put(np.asarray(row)[:size].reshape(shape).copy())


@intercept("fill")
def _fill(stock: Callable[..., Any], shape: Any, dtype: Any = None) -> Any:
    """XLA would compile a program for each shape."""
    is_eager = jax_tracing.current_trace() is jax_tracing.EAGER
    if not (is_eager and isinstance(shape, tuple) and dtype == "float32" and math.prod(shape) <= _ROWS[-1]):
        return stock(shape, dtype)
    return jax.device_put(getattr(np, stock.__name__)(shape, dtype), may_alias=False)


def _depends_on_place_alone(seed: Any) -> bool:
    settings: Any = jax.config
    is_default = settings.jax_threefry_partitionable and settings.jax_default_prng_impl == "threefry2x32"
    return bool(is_default) and not isinstance(seed, jax.Array)
