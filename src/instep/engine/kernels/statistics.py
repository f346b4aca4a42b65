"""Softmax, GELU and a normalisation's statistics, in forms with fewer passes over memory and fewer collectives."""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters.keras_hooks import intercept
from instep.state import context

import jax
import jax.numpy as jnp

_MOST_PIECES = 32  # Each replica gets every piece's statistics, so the message grows with their number.
_is_traced = contextvars.ContextVar("is_traced", default=False)


@contextlib.contextmanager
def cheaper_statistics() -> Iterator[None]:
    """A block in which to trace a step."""
    token = _is_traced.set(True)
    try:
        with jax.softmax_custom_jvp(True):
            yield
    finally:
        _is_traced.reset(token)


@intercept("moments")
def _moments(stock: Callable[..., Any], x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False) -> Any:
    batch = context.global_batch()
    pieces = _is_traced.get() and (batch.group.size if batch else 1)
    if synchronized or not (pieces and isinstance(x, jax.Array) and x.size and x.dtype in ("float32", "float64")):
        return stock(x, axes, keepdims, synchronized=synchronized)
    axes = tuple(range(x.ndim)) if axes is None else tuple(jax.tree.leaves(axes))
    is_divided = 1 < pieces <= _MOST_PIECES and 0 in axes and min(axes) >= 0 and not len(x) % pieces
    return _moments_along(stock, axes, pieces if is_divided else 1, bool(keepdims))(x)


@functools.cache
def _moments_along(stock: Callable[..., Any], axes: tuple[int, ...], pieces: int, keepdims: bool) -> Any:
    """Under `jit`, so that layers of one shape are traced and differentiated once."""
    moments = jax.custom_jvp(
        functools.partial(_from_pieces, axes=axes, pieces=pieces)
        if pieces > 1
        else functools.partial(stock, axes=axes, keepdims=True)
    )

    @moments.defjvp
    def with_changes(primals: Any, tangents: Any) -> Any:
        """JAX would keep `x - mean` for the backward pass, and spend a sum over the batch on a term that is zero."""
        (x,), (change,) = primals, tangents
        mean, variance = moments(x)
        of_mean = change.mean(axes, keepdims=True)
        return (mean, variance), (of_mean, 2 * ((x * change).mean(axes, keepdims=True) - mean * of_mean))

    return jax.jit(lambda x: tuple(own if keepdims else jnp.squeeze(own, axes) for own in moments(x)))


@intercept("batch_normalization")
def _normalise(
    stock: Callable[..., Any], x: Any, mean: Any, variance: Any, axis: Any, *args: Any, **kwargs: Any
) -> Any:
    arrays = (x, mean, variance, *args, *kwargs.values())
    if not (
        _is_traced.get() and isinstance(axis, int) and all(isinstance(a, jax.Array | float | None) for a in arrays)
    ):
        return stock(x, mean, variance, axis, *args, **kwargs)
    return _traced_once(stock)(x, mean, variance, axis, *args, **kwargs)


@functools.cache
def _traced_once(normalise: Callable[..., Any]) -> Any:
    return jax.jit(normalise, static_argnums=3)


@intercept("gelu")
def _gelu(stock: Callable[..., Any], x: Any, approximate: bool = True) -> Any:
    is_plain = _is_traced.get() and isinstance(x, jax.Array) and x.dtype == "float32" and not approximate
    return _exact_gelu(x) if is_plain else stock(x, approximate)


@jax.custom_jvp
def _exact_gelu(x: jax.Array) -> jax.Array:
    """JAX's own takes erfc, which is three kernels and two more arrays."""
    return x * _below(x)


@_exact_gelu.defjvp
def _with_slope(primals: Any, tangents: Any) -> Any:
    (x,), (change,) = primals, tangents
    below = _below(x)
    return x * below, change * (below + x * jnp.exp(-0.5 * x * x) * (2 * math.pi) ** -0.5)


def _below(x: jax.Array) -> jax.Array:
    """The normal distribution's share below `x`."""
    return 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5)


def _from_pieces(x: jax.Array, axes: tuple[int, ...], pieces: int) -> tuple[jax.Array, jax.Array]:
    """The variance need not wait for the batch's mean, so both travel in one collective."""
    blocks, within = x.reshape(pieces, -1, *x.shape[1:]), tuple(axis + 1 for axis in axes)
    is_own = jnp.eye(pieces, dtype=bool).reshape(pieces, pieces, *[1] * x.ndim)
    means = jnp.where(is_own, blocks.mean(within, keepdims=True)[:, None], 0).sum(0)
    return means.mean(0), blocks.var(within, keepdims=True).mean(0) + means.var(0)
