"""Take away the two differences that a program may ask for, so that they can hide no others."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import keras_hooks
from instep.base.adapters.patching import wrap
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context
from instep.tools.verification.side import Side
from instep.training.strategies.base import Strategy

import jax
import keras
import numpy as np

_DRAWS = ("bernoulli", "beta", "binomial", "gamma", "gumbel", "normal", "randint", "truncated_normal", "uniform")
_RANDOM = (
    "Expected: the program gives each replica random numbers of its own. For the comparison, each got its rows of one "
    "draw."
)
_STATISTICS = (
    "Expected: each replica normalises its own rows, so batch normalisation differs from that of one device. For the "
    'comparison, it used the whole batch. To train that way, leave out batch_statistics="replica".'
)


def install(side: Side, pieces: Callable[[], Sequence[int]]) -> None:
    """`pieces` gives each replica's rows in the present step."""
    _take_global_statistics(side)
    with_own_keys: weakref.WeakSet[ReplicaThread] = weakref.WeakSet()
    ids: dict[int, Any] = {}

    @keras_hooks.intercept("next_seed")
    def shared_seed(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with_own_keys.update(filter(None, [context.replica_thread()]))
        with context.at(context.here(), building=True):  # as outside the replicas
            return stock(*args, **kwargs)

    def noted_id(stock: Any, thread: ReplicaThread) -> Any:
        value = stock(thread)
        ids[id(value)] = value
        return value

    def without_the_id(stock: Any, key: Any, data: Any) -> Any:
        if id(data) not in ids:
            return stock(key, data)
        with_own_keys.update(filter(None, [context.replica_thread()]))
        return stock(key, 0)

    def own_rows(stock: Any, *args: Any, **kwargs: Any) -> Any:
        thread, bound = context.replica_thread(), inspect.signature(stock).bind(*args, **kwargs)
        if thread is None or jax.random.key_data(bound.arguments["key"]).shape[-1:] == (3,):  # That is for its rows.
            return stock(*args, **kwargs)
        shape = tuple(np.atleast_1d(bound.arguments.get("shape") or ()).tolist())
        is_mask, rows = stock.__name__ == "bernoulli", pieces() if len(pieces()) == thread.group.size else []
        is_for_rows = shape[:1] == tuple(rows[thread.ids[0] :][:1])
        if thread not in with_own_keys:
            side.has_common_noise |= is_for_rows and bool(shape)
            return stock(*args, **kwargs)
        side.outcome.note(_RANDOM)
        sizes = shape and _sizes(shape[0], rows, thread.ids[0], is_mask, thread.group.size)
        parameters = [value for name, value in bound.arguments.items() if name not in ("key", "shape")]
        is_for_a_weight = not (is_for_rows or is_mask) and shape in side.variables.shapes
        if not sizes or is_for_a_weight or any(getattr(own, "ndim", 0) == len(shape) for own in parameters):
            return stock(*args, **kwargs)
        bound.arguments["shape"] = (sum(sizes), *shape[1:])
        start = jax.numpy.asarray(np.cumsum([0, *sizes]))[thread.backend.replica_id(thread.ids)]
        return jax.lax.dynamic_slice_in_dim(stock(*bound.args, **bound.kwargs), start, shape[0])

    wrap(ReplicaThread, "visible_id", noted_id)
    wrap(jax.random, "fold_in", without_the_id)
    for name in _DRAWS:
        wrap(jax.random, name, own_rows)


def _take_global_statistics(side: Side) -> None:
    asked = set()

    def with_global(stock: Any, strategy: Strategy, *, batch_statistics: str = "global", **options: Any) -> None:
        asked.add(batch_statistics)
        stock(strategy, batch_statistics=batch_statistics.replace("replica", "global"), **options)

    @keras_hooks.intercept("batch_moments")
    def noting(stock: Any, layer: keras.Layer, *args: Any) -> Any:
        if "replica" in asked and not layer.synchronized:
            side.outcome.note(_STATISTICS)
        return stock(layer, *args)

    wrap(Strategy, "__init__", with_global)


def _sizes(size: int, rows: Sequence[int], replica: int, is_mask: bool, replicas: int) -> list[int]:
    """Each replica's first dimension of a draw, of which this one's is `size`. Empty if all rows share the draw."""
    if rows and size == rows[replica]:
        return list(rows)
    if rows and is_mask and rows[replica] and not size % rows[replica]:  # Time is folded into the rows.
        return [own * size // rows[replica] for own in rows]
    return [size] * replicas if size > 1 else []
