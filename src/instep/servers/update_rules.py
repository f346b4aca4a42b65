"""An update as a server computes it: value by value, so that it holds for any shard and any choice of rows."""

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from instep.servers.partitions import Address

import jax
import jax.numpy as jnp
import numpy as np

_PLAIN = (
    "abs add bitcast_convert_type ceil clamp convert_element_type cos div eq erf exp exp2 expm1 floor ge gt "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg pow rem rsqrt select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh"
)
# By the name of a JAX primitive, the function of jax.lax that computes it.
ELEMENTWISE = {
    **{name: name for name in _PLAIN.split()},
    **{name: f"bitwise_{name}" for name in ("and", "not", "or", "xor")},
    "add_any": "add",
    "copy": "stop_gradient",
    "stop_gradient": "stop_gradient",
}
PARAMETERS = ("new_dtype", "y")  # the only ones that change a value


class UpdateRule(NamedTuple):
    """Its values are numbered: the variables, the pushed arrays, the constants, and then each operation's result."""

    constants: tuple[np.ndarray, ...]
    operations: tuple[tuple[str, dict[str, Any], tuple[int, ...]], ...]
    results: tuple[int, ...]


class Change(NamedTuple):
    """An update rule for one shard. Without one, the pushed arrays are the new values."""

    rule: bytes | None  # pickled once, and so cheap to send and to look up
    read: tuple[Address, ...]
    written: tuple[Address, ...]
    pushed: Sequence[np.ndarray]
    rows: np.ndarray | None = None  # counted within the shard


# From (now, new, old): add what a worker has added. If nobody else has, that is `new` to the last bit.
MERGE = pickle.dumps(
    UpdateRule((), (("sub", {}, (1, 2)), ("add", {}, (0, 3)), ("eq", {}, (0, 2)), ("select_n", {}, (5, 4, 1))), (6,))
)


@functools.lru_cache(256)
def compiled(rules: tuple[bytes, ...]) -> Callable[[list[list[Any]]], list[list[jax.Array]]]:
    """One program, from the variables and the pushed arrays of each rule to its results."""
    loaded = list(map(pickle.loads, rules))
    return jax.jit(lambda inputs: [_evaluate(rule, own) for rule, own in zip(loaded, inputs, strict=True)])


def _evaluate(rule: UpdateRule, inputs: Sequence[Any]) -> list[jax.Array]:
    values = [*inputs, *map(jnp.asarray, rule.constants)]
    for name, parameters, operands in rule.operations:
        values.append(getattr(jax.lax, name)(*jnp.broadcast_arrays(*(values[n] for n in operands)), **parameters))
    return [jnp.broadcast_to(values[result], inputs[0].shape) for result in rule.results]
