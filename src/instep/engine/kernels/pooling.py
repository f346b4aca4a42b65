"""The gradient of max-pooling whose windows do not overlap, as comparisons of whole arrays."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from instep.base.adapters.jax_lowerings import Devices

import jax.numpy as jnp

_LARGEST_WINDOW = 16


def scatter_to_largest(devices: Devices, stock: Callable[..., Any], gradient: Any, x: Any, **parameters: Any) -> Any:
    """XLA walks each window in order, and moves on from a value unless it wins the comparison. So does this."""
    window, wins = tuple(parameters["window_dimensions"]), parameters["select_prim"].bind
    is_tiled = window == tuple(parameters["window_strides"]) and not any(map(any, parameters["padding"]))
    if not (is_tiled and 1 < math.prod(window) <= _LARGEST_WINDOW and gradient.size):
        return stock(gradient, x)
    covered = [count * size for count, size in zip(gradient.shape, window, strict=True)]
    tiles = x[tuple(map(slice, covered))].reshape(
        [n for pair in zip(gradient.shape, window, strict=True) for n in pair]
    )
    places = list(itertools.product(*map(range, window)))
    best, chosen = None, jnp.int8(0)
    for number, place in enumerate(places):
        value = tiles[tuple(part for n in place for part in (slice(None), slice(n, n + 1)))]
        stays = False if best is None else wins(best, value)
        best, chosen = jnp.where(stays, value if best is None else best, value), jnp.where(stays, chosen, number)
    numbers = jnp.arange(len(places), dtype="int8").reshape([n for size in window for n in (1, size)])
    spread = jnp.where(chosen == numbers, gradient.reshape(chosen.shape), 0).reshape(covered)
    return jnp.pad(spread, [(0, size - own) for size, own in zip(x.shape, covered, strict=True)])
