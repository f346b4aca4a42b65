"""The strategy that is in effect: outside every scope, the default one."""

import contextlib
import functools
import threading
from collections.abc import Sequence

from instep.base.errors import InputError
from instep.cluster.devices import Device
from instep.engine.replicas.replica_context import ReplicaContext
from instep.state import context
from instep.training.strategies.base import Strategy, innermost_scope

import jax


class DefaultStrategy(Strategy):
    """One replica on JAX's first local device. Another strategy's scope may be entered inside this one's."""

    _yields_to_others = True
    _distributes_variables = False

    def __init__(self) -> None:
        super().__init__()

    @functools.cached_property
    def _devices(self) -> Sequence[Device]:  # type: ignore[override]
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


def get_replica_context() -> ReplicaContext | None:
    """The running replica. Outside every scope that is the default strategy's; in a scope it is None."""
    place = context.here()
    return None if place.cross_replica else get_strategy()._replica_context


def set_strategy(strategy: Strategy | None) -> None:
    """Put this thread in `strategy`'s scope until the next call. None leaves it."""
    if strategy is not None and not isinstance(strategy, Strategy):
        raise InputError(f"set_strategy got {strategy!r}. Give a strategy, or None.")
    if context.here().group is not None and context.here() is not _lasting.place:
        raise RuntimeError("set_strategy cannot be called inside a scope or a replica. Leave that first.")
    _lasting.scope.close()
    if strategy is not None:
        _lasting.scope.enter_context(strategy.scope())
    _lasting.place = context.here()


class _Lasting(threading.local):
    def __init__(self) -> None:
        self.scope = contextlib.ExitStack()
        self.place: context.ExecutionContext | None = None


_lasting = _Lasting()
