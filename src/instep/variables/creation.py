"""Making a variable: through creators, once for all replicas, and from a value that may not be computed yet."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from instep.adapters import jax_tracing, keras_state
from instep.errors import InputError
from instep.replica import context
from instep.replica.exchange import from_chief
from instep.replica.team import Team
from instep.sharding.arrangement import Arrangement, offer
from instep.sharding.shards import is_on_workers
from instep.variables.draws import drawing_in_rows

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
    lane = context.here().lane
    if lane is None:
        return make()
    lane.made.append(key)
    numbered = (key, lane.made.count(key))
    if numbered not in lane.created:
        if not lane.is_first:
            raise RuntimeError(
                f"Replica {lane.group[0]} creates a variable {'/'.join(map(str, filter(None, key[1:])))}, and the "
                "first replica did not. All must create the same variables with the same names; or create them "
                "before the run."
            )
        lane.created[numbered] = make()
    return lane.created[numbered]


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


def from_the_chief(team: Team | None, value: jax.Array) -> jax.Array:
    """On several workers, the chief's initial value."""
    if team is None or team.peers.count == 1 or jax_tracing.is_traced(value) or is_on_workers(value):
        return value
    with jax_tracing.use_trace(jax_tracing.EAGER), team.peers.joint_work():
        return jnp.asarray(from_chief(team.peers, "the creation of a variable", value))


def repeated(value: jax.Array, times: int) -> jax.Array:
    """`value` in each of `times` rows."""
    with jax_tracing.use_trace(jax_tracing.plain_trace() if jax_tracing.is_traced(value) else jax_tracing.EAGER):
        return jnp.broadcast_to(value, (times, *value.shape))


def fill(variable: keras.Variable, initializer: Any, settings: dict[str, Any], path: str) -> None:
    """Run Keras's constructor. A traced initial value is computed before the compiled function first runs."""
    store, initializer = keras_state.current_store(), jax_tracing.primal(initializer)
    if (births := context.here().births) is not None:
        births.append(variable)
    if (arrangement := context.here().arrangement) is not None:
        _offer(variable, arrangement, initializer, settings, path)
    if store is None:
        with drawing_in_rows():
            keras_state.initialize(variable, initializer=initializer, **settings)
        return
    is_traced = jax_tracing.is_traced(initializer)
    with context.building(), drawing_in_rows():
        first = jnp.zeros(initializer.shape, initializer.dtype) if is_traced else initializer
        keras_state.initialize(variable, initializer=first, **settings)
    if is_traced:
        with jax_tracing.use_trace(jax_tracing.plain_trace()):
            store.root.initialize_later(variable, initializer.astype(variable.dtype))


def _offer(
    variable: keras.Variable, arrangement: Arrangement, initializer: Any, settings: dict[str, Any], path: str
) -> None:
    shape, dtype = settings.get("shape"), settings.get("dtype")
    if not callable(initializer):
        given = jax.eval_shape(lambda: keras.ops.convert_to_tensor(initializer, dtype))
        shape, dtype = given.shape, given.dtype
    if shape is not None and None not in shape:  # Keras explains the rest.
        kind = {name: settings[name] for name in ("trainable", "synchronization")}
        keras_state.describe(variable, shape, dtype, path, **kind)
        offer(variable, arrangement)
