"""The strategy that is in effect outside every scope."""

from collections.abc import Sequence

from instep.cluster.devices import Device
from instep.strategies.base import Strategy, innermost_scope

import jax


class DefaultStrategy(Strategy):
    """One replica on JAX's first local device. Another strategy's scope may be entered inside this one's."""

    _yields_to_others = True

    @property
    def _devices(self) -> Sequence[Device]:
        # Asked late: once JAX has listed its devices, no cluster can start.
        return list(jax.local_devices()[:1])

    @property
    def num_replicas_in_sync(self) -> int:
        return 1


DEFAULT = DefaultStrategy()


def get_strategy() -> Strategy:
    """The strategy whose scope this thread is in, or else the default strategy."""
    return innermost_scope() or DEFAULT


def has_strategy() -> bool:
    """Whether this thread is in the scope of a strategy other than the default."""
    return get_strategy() is not DEFAULT
