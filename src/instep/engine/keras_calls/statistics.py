"""Batch normalisation in a replica: the moments of the rows of all replicas, unless the strategy asks for its own."""

from collections.abc import Callable
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.adapters.keras_hooks import intercept
from instep.engine.keras_calls.call_trace import CallTrace
from instep.engine.replicas.collectives import ReduceOp
from instep.engine.replicas.replica_context import all_reduce
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context

import jax.numpy as jnp
import keras

_Stock = Callable[..., Any]
_MOST_REPLICAS = 32  # for one collective. Each gets every replica's means, so the message grows with their number.
_PLACE = 'batch normalisation with batch_statistics="global"'


@intercept("new_batch_normalization")
def _new_batch_normalization(stock: _Stock, layer: keras.Layer, *args: Any, **kwargs: Any) -> None:
    """Keras refuses `synchronized` on JAX."""
    synchronized = kwargs.pop("synchronized", False)
    stock(layer, *args, **kwargs)
    layer.synchronized = synchronized


@intercept("moments")
def _moments(stock: _Stock, x: Any, axes: Any, keepdims: bool = False, synchronized: bool = False) -> Any:
    """Outside a replica the array is the whole batch, so its plain moments are the synchronized ones."""
    if not synchronized or not _has_own_rows(across=True):
        return stock(x, axes, keepdims)
    axes = tuple(axis % x.ndim for axis in (axes if isinstance(axes, tuple | list) else (axes,)))
    return tuple(own if keepdims else jnp.squeeze(own, axes) for own in _in_replica(x, None, axes, across=True))


@intercept("batch_moments")
def _batch_moments(stock: _Stock, layer: keras.Layer, x: Any, mask: Any) -> Any:
    thread = context.here().thread
    across = thread is not None and (layer.synchronized or thread.group.batch_statistics == "global")
    if not _has_own_rows(across):
        return stock(layer, x, mask)
    axes = tuple(axis for axis in range(x.ndim) if axis != layer.axis % x.ndim)
    mask = None if mask is None else mask[..., None].astype(bool)
    return tuple(jnp.squeeze(moment, axes) for moment in _in_replica(x, mask, axes, across))


def _has_own_rows(across: bool) -> bool:
    """Whether this is one of several replicas, with only its piece. In a layer's loop it cannot meet the others."""
    call = context.here().call
    if call is None or context.here().building:
        return context.replica_thread() is not None
    return call.plan is not None and (not across or jax_tracing.plain_trace() is call.trace)


def _in_replica(x: Any, mask: Any, axes: tuple[int, ...], across: bool) -> tuple[Any, Any]:
    place = context.here()
    if isinstance(place.call, CallTrace):
        if across:
            place.call.take_statistics()
        shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
        return jnp.ones(shape, x.dtype), jnp.ones(shape, x.dtype)
    count, mean, variance = _own_moments(x.astype(jnp.promote_types(x.dtype, "float32")), mask, axes)
    if across:
        assert place.thread is not None
        mean, variance = _pooled(place.thread, count, mean, variance)
    return mean.astype(x.dtype), variance.astype(x.dtype)


def _own_moments(x: Any, mask: Any, axes: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """The count, the mean and the variance. Those of nothing are 0."""
    if mask is None and x.size:
        mean, variance = keras.ops.moments(x, axes, keepdims=True)
        return jnp.full_like(mean, x.size // mean.size), mean, variance

    def total(array: Any) -> Any:
        return jnp.sum(jnp.where(True if mask is None else mask, array, 0), axes, keepdims=True)

    count = total(jnp.ones_like(x))
    mean = total(x) / jnp.maximum(count, 1)
    return count, mean, total(jnp.square(x - mean)) / jnp.maximum(count, 1)


def _pooled(thread: ReplicaThread, count: Any, mean: Any, variance: Any) -> tuple[Any, Any]:
    def totals(*arrays: Any) -> list[Any]:
        return all_reduce(thread, _PLACE, ReduceOp.SUM, arrays)

    if thread.group.size > _MOST_REPLICAS:
        total, weighted = totals(count, count * mean)
        total = jnp.maximum(total, 1)
        return weighted / total, totals(count * (variance + jnp.square(mean - weighted / total)))[0] / total
    is_own = (jnp.arange(thread.group.size) == thread.backend.replica_id(thread.ids)).reshape(-1, *[1] * mean.ndim)
    counts, means, squares = totals(jnp.where(is_own, count, 0), jnp.where(is_own, mean, 0), count * variance)
    total = jnp.maximum(counts.sum(0), 1)
    pooled = (counts * means).sum(0) / total
    return pooled, (squares + (counts * jnp.square(means - pooled)).sum(0)) / total
