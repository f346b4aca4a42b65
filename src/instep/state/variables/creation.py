"""Making a variable: through creators, once for all replicas, and from a value that may not be computed yet."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.cluster import heap
from instep.state import context
from instep.state.exchange import from_chief
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.policy import ShardingPolicy, offer
from instep.state.sharding.shards import is_on_workers
from instep.state.variables.draws import drawing_in_rows

import jax
import jax.numpy as jnp
import keras


@contextlib.contextmanager
def variable_creator_scope(variable_creator: Callable[..., Any]) -> Iterator[None]:
    """A block in which each variable, Keras's own too, is what `variable_creator(next_creator, **arguments)` returns.

    The arguments are `initial_value`, `name`, `trainable`, `synchronization`, `aggregation`, `dtype` and `shape`, and
    any others of the class. The innermost creator is called first.
    """
    place = context.here()
    with context.at(place, creators=(*place.creators, variable_creator)):
        yield


def through_creators(make: Callable[..., Any], **arguments: Any) -> Any:
    """Call this thread's creators, of which the outermost goes on to `make`."""
    place = context.here()
    for creator in place.creators:
        make = functools.partial(creator, make)
    # A variable that a creator makes for its own purposes does not come back to it.
    with context.at(place, creators=()):
        return make(**arguments)


def shared(key: tuple[Hashable, ...], make: Callable[[], Any]) -> Any:
    """In a replica, the first one's variable for `key`. Elsewhere, a new one."""
    thread = context.here().thread
    if thread is None:
        return make()
    thread.made.append(key)
    numbered = (key, thread.made.count(key))
    if numbered not in thread.created:
        if not thread.is_first:
            raise RuntimeError(
                f"Replica {thread.ids[0]} creates a variable {'/'.join(map(str, filter(None, key[1:])))}, and the "
                "first replica did not. All must create the same variables with the same names; or create them "
                "before the run."
            )
        thread.created[numbered] = make()
    return thread.created[numbered]


def initial_array(value: Any, shape: Sequence[int] | None, dtype: Any, path: str) -> jax.Array:
    """A variable's first value, which is traced only if it has to be."""
    if isinstance(value, keras.Initializer | str):
        if shape is None:
            raise InputError(f"{path} has an initializer and no shape. Give shape=.")
        with context.building():
            value = keras.initializers.get(value)(tuple(shape), dtype=dtype)
    elif callable(value):
        value = value()
    value = jax.tree.map(lambda v: jax_tracing.primal(v.value if isinstance(v, keras.Variable) else v), value)
    is_traced = any(map(jax_tracing.is_traced, jax.tree.leaves(value)))
    with jax_tracing.use_trace(jax_tracing.plain_trace() if is_traced else jax_tracing.EAGER):
        array = jnp.asarray(value, dtype and keras.backend.standardize_dtype(dtype))
        array = jnp.array(array, array.dtype)  # a copy with a firm type
    if shape is not None and tuple(shape) != array.shape:
        raise InputError(f"{path} has shape={tuple(shape)} and a value of shape {array.shape}. Change one.")
    return array


def from_the_chief(group: ReplicaGroup | None, value: jax.Array) -> jax.Array:
    """On several workers, the chief's initial value."""
    if group is None or group.workers.count == 1 or jax_tracing.is_traced(value) or is_on_workers(value):
        return value
    with jax_tracing.use_trace(jax_tracing.EAGER), group.workers.joint_work():
        return jnp.asarray(from_chief(group.workers, "the creation of a variable", value))


def repeated(value: jax.Array, times: int) -> jax.Array:
    """`value` in each of `times` rows."""
    with jax_tracing.use_trace(jax_tracing.plain_trace() if jax_tracing.is_traced(value) else jax_tracing.EAGER):
        return jnp.broadcast_to(value, (times, *value.shape))


def fill(variable: keras.Variable, initializer: Any, settings: dict[str, Any], path: str) -> None:
    """Run Keras's constructor. A traced initial value is computed before the compiled function first runs."""
    scope, initializer = keras_state.current_scope(), jax_tracing.primal(initializer)
    if (created := context.here().created) is not None:
        created.append(variable)
    if (policy := context.here().policy) is not None:
        _offer(variable, policy, initializer, settings, path)
    if scope is None:
        with drawing_in_rows():
            keras_state.initialize(variable, initializer=initializer, **settings)
        heap.after_freeing(4 * math.prod(variable.shape))
        return
    is_traced = jax_tracing.is_traced(initializer)
    with context.building(), drawing_in_rows():
        first = jnp.zeros(initializer.shape, initializer.dtype) if is_traced else initializer
        keras_state.initialize(variable, initializer=first, **settings)
    if is_traced:
        with jax_tracing.use_trace(jax_tracing.plain_trace()):
            scope.root.initialize_later(variable, initializer.astype(variable.dtype))


def _offer(
    variable: keras.Variable, policy: ShardingPolicy, initializer: Any, settings: dict[str, Any], path: str
) -> None:
    shape, dtype = settings.get("shape"), settings.get("dtype")
    if not callable(initializer):
        given = jax.eval_shape(lambda: keras.ops.convert_to_tensor(initializer, dtype))
        shape, dtype = given.shape, given.dtype
    if shape is not None and None not in shape:  # Keras explains the rest.
        kind = {name: settings[name] for name in ("trainable", "synchronization")}
        keras_state.describe(variable, shape, dtype, path, **kind)
        offer(variable, policy)
