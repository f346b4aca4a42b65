"""Random numbers in a replica: its own rows of what one device would draw for the whole batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.base import observer
from instep.base.adapters import keras_state
from instep.base.adapters.keras_hooks import intercept
from instep.base.host_arrays import is_typed_key
from instep.engine.keras_calls.arguments import Rows
from instep.engine.keras_calls.call_trace import CallTrace
from instep.engine.keras_calls.dependence import Kind, plain_kind, row_dimensions
from instep.engine.kernels.threefry import bits_at, positions
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.extend import random as prng

_Stock = Callable[..., Any]
_Draw = Callable[[tuple[Any, ...], Any], Any]  # from a shape and a seed
_SEED_STRIDE = 0x3C6EF372  # far from any step that a seed generator takes


@intercept("next_seed")
def _next_seed(stock: _Stock, generator: keras.random.SeedGenerator, ordered: bool = True) -> Any:
    """In the user's own code, the generator's state stays the same everywhere, and each replica gets another seed."""
    seed, thread = stock(generator, ordered), context.replica_thread()
    if thread is None:
        return seed
    own = seed.at[0].add(thread.backend.replica_id(thread.ids).astype(seed.dtype) * _SEED_STRIDE)
    return observer.current.seed(seed, own)


@intercept("sample")
def _sample(stock: _Stock, shape: Any, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
    if context.here().thread is None or not isinstance(shape, tuple | list):
        return stock(shape, *args, seed=seed, **kwargs)
    return _by_rows(tuple(shape), seed, lambda shape, seed: stock(shape, *args, seed=seed, **kwargs), True)


@intercept("dropout")
def _dropout(stock: _Stock, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None) -> Any:
    if context.here().thread is None or rate in (0, 1):
        return stock(inputs, rate, noise_shape, seed)
    shape = (
        inputs.shape
        if noise_shape is None
        else [inputs.shape[d] if n is None else n for d, n in enumerate(noise_shape)]
    )
    return _by_rows(tuple(shape), seed, lambda shape, seed: stock(inputs, rate, shape, seed), False)


@intercept("categorical")
def _categorical(stock: _Stock, logits: Any, num_samples: int, dtype: Any = "int32", seed: Any = None) -> Any:
    if context.replica_thread() is None:
        return stock(logits, num_samples, dtype, seed)
    return _by_rows(jnp.shape(logits), seed, lambda _, seed: stock(logits, num_samples, dtype, seed), False)


def _by_rows(shape: tuple[Any, ...], seed: Any, draw: _Draw, gives_shape: bool) -> Any:
    place = context.here()
    call, thread = place.call, context.replica_thread()
    if place.building or (call is None and thread is None):
        return draw(shape, seed)
    if isinstance(call, CallTrace):
        planned = call.shape(shape)
        if plain_kind(planned) is Kind.MIXED or not _counts_entries(seed):
            return draw(shape, seed)
        call.draw(planned)
        # One row's draw stands for those of all, so that the trace shows no dependence between them.
        result = draw(tuple(1 if d in row_dimensions(planned) else size for d, size in enumerate(shape)), seed)
        return result + jnp.zeros(shape, result.dtype) if gives_shape else result
    if call is not None:
        thread, rows, dimension = call.thread, call.rows, call.rows_of_draw(shape)
    else:
        assert thread is not None
        rows = Rows((), thread.batch_rows or ())
        if rows.counts and not shape:  # One number for the batch.
            with context.at(place, thread=None):
                return draw(shape, seed)
        is_for_rows = rows.counts and shape[:1] == (rows.counts[thread.ids[0]],) and not isinstance(seed, jax.Array)
        dimension = 0 if is_for_rows and _counts_entries(seed) else None
    if dimension is None:
        return draw(shape, seed)
    with context.at(place, thread=None):
        key = seed if isinstance(seed, jax.Array) else keras_state.draw_seed(seed)
    return draw(shape, _key_for_own_rows(thread, rows, key, shape, dimension))


def _counts_entries(seed: Any) -> bool:
    """Whether each number depends on its position in the array alone, as under JAX's default settings."""
    settings: Any = jax.config
    generator = str(jax.random.key_impl(seed)) if is_typed_key(seed) else settings.jax_default_prng_impl
    return bool(settings.jax_threefry_partitionable) and generator == "threefry2x32"


def _key_for_own_rows(thread: ReplicaThread, rows: Rows, key: Any, shape: Sequence[int], dimension: int) -> Any:
    per_row = shape[dimension] // max(rows.counts[thread.ids[0]], 1)
    start = rows.start(thread, per_row).astype("uint32")
    data = jnp.concatenate([jax.random.key_data(key), start[None]])
    return jax.random.wrap_key_data(data, impl=_window(dimension, sum(rows.counts) * per_row))


@functools.cache
def _window(dimension: int, length: int) -> Any:
    """Threefry for a part of an array whose `dimension` has that length. A key's third number is the part's start."""
    threefry = prng.threefry_prng_impl

    def with_start(keys: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.concatenate([keys, jnp.broadcast_to(key[2], (*keys.shape[:-1], 1))], axis=-1)

    def random_bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
        whole = [length if d == dimension else size for d, size in enumerate(shape)]
        if math.prod(whole) >= 2**32:  # The position needs two words.
            return jax.lax.dynamic_slice_in_dim(
                threefry.random_bits(key[:2], width, tuple(whole)), key[2], shape[dimension], dimension
            )
        position = positions(shape, whole) + key[2] * np.uint32(math.prod(whole[dimension + 1 :]))
        if width < 64:
            return bits_at(key, np.uint32(0), position).astype(f"uint{width}")
        high, low = prng.threefry2x32_p.bind(key[0], key[1], jnp.zeros_like(position), position)
        return high.astype("uint64") << 32 | low.astype("uint64")  # type: ignore[no-any-return]

    return prng.define_prng_impl(
        key_shape=(3,),
        seed=lambda seed: jnp.pad(threefry.seed(seed), (0, 1)),
        split=lambda key, shape: with_start(threefry.split(key[:2], shape), key),
        fold_in=lambda key, data: with_start(threefry.fold_in(key[:2], data), key),
        random_bits=random_bits,
        name=f"threefry_rows_{dimension}_{length}",
        tag=f"rows_{dimension}_{length}",
    )
