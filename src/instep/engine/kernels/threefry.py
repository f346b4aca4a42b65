"""JAX's random bits, written out. For a CPU JAX makes a loop of the hash, whose every turn passes over memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters.jax_lowerings import Devices

import jax
import jax.numpy as jnp
import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def is_counted(key: Any, params: Mapping[str, Any]) -> bool:
    """Whether each number of a `random_bits` is `bits_at` its position, as under JAX's default settings."""
    settings: Any = jax.config
    is_plain = params["bit_width"] <= 32 and params.get("num_streams", 1) == 1 and params.get("out_sharding") is None
    return bool(is_plain and str(key.dtype) == "key<fry>" and not key.shape and settings.jax_threefry_partitionable)


def bits_at(key: jax.Array, high: Any, low: jax.Array) -> jax.Array:
    """The 32 bits of Threefry-2x32 that JAX draws at the positions with these upper and lower words."""
    words = [key[0], key[1], key[0] ^ key[1] ^ _PARITY]
    first, second = high + words[0], low + words[1]
    for turn in range(1, 6):
        for distance in _ROTATIONS[1 - turn % 2]:
            first = first + second
            second = (second << np.uint32(distance) | second >> np.uint32(32 - distance)) ^ first
        first, second = first + words[turn % 3], second + (words[(turn + 1) % 3] + np.uint32(turn))
    return first ^ second  # type: ignore[no-any-return]


def positions(shape: Sequence[int], whole: Sequence[int]) -> jax.Array:
    """Those of the first `shape` entries of an array of fewer than 2**32."""
    steps = (np.uint32(math.prod(whole[d + 1 :])) for d in range(len(shape)))
    return sum(
        (jax.lax.broadcasted_iota("uint32", shape, d) * step for d, step in enumerate(steps)),
        jnp.zeros(shape, "uint32"),
    )


def draw(_: Devices, stock: Callable[..., Any], key: Any, **params: Any) -> Any:
    """As `random_bits`."""
    if not is_counted(key, params) or math.prod(shape := params["shape"]) >= 2**32:
        return stock(key)
    bits = bits_at(jax.random.key_data(key), np.uint32(0), positions(shape, shape)).astype(f"uint{params['bit_width']}")
    return [bits] if "num_streams" in params else bits  # JAX 0.10 has no streams.
