"""Tell state that training has ruined from state that may hold infinities or NaN on purpose."""

import collections
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

INFINITE, NAN = 1, 2
Flaws = dict[str, int]  # by the name of an array that is not finite, the worse of those two


class Roles(NamedTuple):
    """What the arrays of some state are for, as far as that is known."""

    weights: Collection[str]  # trainable variables
    plain: Mapping[str, int]  # the size of each array that is no variable, and may be a weight or only a statistic
    size_of_weights: int


def flaws_of(arrays: Mapping[str, Any]) -> Flaws:
    """In this worker's part of each array."""
    found: Flaws = {}
    for name, array in arrays.items():
        for part in map(np.asarray, _parts(array)) if jnp.issubdtype(array.dtype, jnp.inexact) else ():
            if not np.isfinite(part).all():
                found[name] = max(NAN if np.isnan(part).any() else INFINITE, found.get(name, 0))
    return found


def start_scan(arrays: Mapping[str, jax.Array]) -> Callable[[], Flaws]:
    """`flaws_of`, on the devices. A step may use up the arrays before the returned function is called."""
    by_device: dict[Any, dict[str, jax.Array]] = collections.defaultdict(dict)
    for name, array in arrays.items():
        for shard in array.addressable_shards if jnp.issubdtype(array.dtype, jnp.inexact) else ():
            by_device[shard.device][name] = shard.data
    scans = [(list(parts), _scan(list(parts.values()))) for parts in by_device.values()]
    return lambda: worst(*(dict(zip(names, np.asarray(found).tolist(), strict=True)) for names, found in scans))


def worst(*several: Mapping[str, int]) -> Flaws:
    """Those of several parts together."""
    names = dict.fromkeys(name for flaws in several for name, flaw in flaws.items() if flaw)
    return {name: max(flaws.get(name, 0) for flaws in several) for name in names}


def cause_in(flaws: Flaws, roles: Roles, earlier: Mapping[str, int] | None) -> str | None:
    """Why the state is ruined: a trainable weight is NaN, or an array is worse than in an `earlier`, sound state."""
    known = worst(*({_unnumbered(name): flaw} for name, flaw in (earlier or {}).items()))
    # Divergence spreads to most of the state, where a ratio of two zeros does not.
    flawed = sum(size for name, size in roles.plain.items() if name in flaws)
    has_spread = 2 * flawed > max(sum(roles.plain.values()), roles.size_of_weights)
    for name, flaw in (item for item in flaws.items() if has_spread or item[0] not in roles.plain):
        if (flaw == NAN and name in roles.weights) or (earlier is not None and flaw > known.get(_unnumbered(name), 0)):
            return f"{name} is {'NaN' if flaw == NAN else 'infinite'}"
    return None


def _unnumbered(name: str) -> str:
    """The number in a name that Keras has made up depends on what else the program has made."""
    return re.sub(r"_\d+(?=[^/]*$)", "", name) if "/" in name else name


def _parts(array: Any) -> list[Any]:
    if not isinstance(array, jax.Array):
        return [array]
    return [shard.data for shard in array.addressable_shards][: 1 if array.is_fully_replicated else None]


@jax.jit
def _scan(parts: list[jax.Array]) -> jax.Array:
    return jnp.stack([jnp.where(jnp.isnan(part).any(), NAN, jnp.isinf(part).any() * INFINITE) for part in parts])
