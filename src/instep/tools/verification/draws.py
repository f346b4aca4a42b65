"""Make the program's random numbers the same in both runs.

JAX and NumPy tell nobody of a draw, and Keras and Flax draw on the program's behalf. So this module replaces public
functions: NumPy's `default_rng`, and `fold_in` and the samplers of `jax.random`.
"""

import inspect
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters.patching import wrap
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context
from instep.tools.verification.side import Side

import jax
import keras
import numpy as np

_SAMPLERS = ("bernoulli", "beta", "binomial", "gamma", "gumbel", "normal", "randint", "truncated_normal", "uniform")
_RANDOM = (
    "Expected: the program gives each replica random numbers of its own. For the comparison, each got its rows of one "
    "draw."
)


def seed(first: int) -> None:
    """Seed the global generators, and each of NumPy's that the program makes without a seed."""
    seeds = ([first, number] for number in itertools.count())
    keras.utils.set_random_seed(first)
    wrap(np.random, "default_rng", lambda stock, seed=None: stock(next(seeds) if seed is None else seed))


class Draws:
    """A replica that asks for a key of its own gets the common one, and then its rows of one device's draw."""

    def __init__(self, side: Side, pieces: Callable[[], Sequence[int]]) -> None:
        """`pieces` gives each replica's rows in the present step."""
        self._side, self._pieces = side, pieces
        self._with_own_keys: weakref.WeakSet[ReplicaThread] = weakref.WeakSet()
        self._ids: dict[int, Any] = {}
        wrap(jax.random, "fold_in", self._without_the_id)
        for name in _SAMPLERS:
            wrap(jax.random, name, self._own_rows)

    def note_own_key(self) -> None:
        self._with_own_keys.update(filter(None, [context.replica_thread()]))

    def note_replica_id(self, value: Any) -> None:
        self._ids[id(value)] = value

    def _without_the_id(self, stock: Any, key: Any, data: Any) -> Any:
        if id(data) not in self._ids:
            return stock(key, data)
        self.note_own_key()
        return stock(key, 0)

    def _own_rows(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        thread, bound = context.replica_thread(), inspect.signature(stock).bind(*args, **kwargs)
        if thread is None or jax.random.key_data(bound.arguments["key"]).shape[-1:] == (3,):  # That is for its rows.
            return stock(*args, **kwargs)
        side, shape = self._side, tuple(np.atleast_1d(bound.arguments.get("shape") or ()).tolist())
        is_mask, rows = (
            stock.__name__ == "bernoulli",
            self._pieces() if len(self._pieces()) == thread.group.size else [],
        )
        is_for_rows = shape[:1] == tuple(rows[thread.ids[0] :][:1])
        if thread not in self._with_own_keys:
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


def _sizes(size: int, rows: Sequence[int], replica: int, is_mask: bool, replicas: int) -> list[int]:
    """Each replica's first dimension of a draw, of which this one's is `size`. Empty if all rows share the draw."""
    if rows and size == rows[replica]:
        return list(rows)
    if rows and is_mask and rows[replica] and not size % rows[replica]:  # Time is folded into the rows.
        return [own * size // rows[replica] for own in rows]
    return [size] * replicas if size > 1 else []
