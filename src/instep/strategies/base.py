"""What every strategy offers, and the scope that attaches it to Keras models."""

import abc
import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import TypeVar

from instep.adapters import keras_seam
from instep.cluster.devices import Device, device_name
from instep.cluster.peers import Peers
from instep.cluster.resolvers import ClusterResolver
from instep.errors import InputError
from instep.replica.options import Packing
from instep.replica.placement import Placement
from instep.training.driver import ModelDriver
from instep.training.replication import Replication, check_batch_statistics

import jax
import keras

ModelT = TypeVar("ModelT", bound=keras.Model)


class _Scopes(threading.local):
    def __init__(self) -> None:
        self.entered: list[Strategy] = []


_scopes = _Scopes()


class Strategy(abc.ABC):
    """A way to spread one program over devices and workers."""

    _yields_to_others = False  # whether another strategy's scope may open inside this one's

    def __init__(
        self,
        *,
        peers: Peers | None = None,
        packing: Packing | None = None,
        batch_statistics: str = "global",
        cluster_resolver: ClusterResolver | None = None,
    ) -> None:
        self._peers = peers or Peers()
        self._packing = packing or Packing()
        self._batch_statistics = check_batch_statistics(batch_statistics)
        self._cluster_resolver = cluster_resolver

    @property
    @abc.abstractmethod
    def _devices(self) -> Sequence[Device]:
        """One device for each replica, on all workers, in replica order."""

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas, on all workers, that share each batch."""
        return len(self._devices)

    @property
    def num_workers(self) -> int:
        """The number of processes that train together."""
        return self._peers.count

    @property
    def is_chief(self) -> bool:
        """Whether this is the one worker that should write files and print reports."""
        return self._peers.is_chief

    @property
    def cluster_resolver(self) -> ClusterResolver | None:
        """The cluster and this process's task, for a strategy that spans workers."""
        return self._cluster_resolver

    @contextlib.contextmanager
    def scope(self) -> Iterator["Strategy"]:
        """A block in which each Keras model that is made, loaded or compiled becomes this strategy's.

        The model stays distributed after the block ends. A scope belongs to the thread that entered it.
        """
        outer = innermost_scope()
        if outer is not None and outer is not self and not outer._yields_to_others:
            raise RuntimeError(
                f"The scope of {self!r} cannot be entered inside that of {outer!r}. Leave that one first."
            )
        _scopes.entered.append(self)
        try:
            with jax.default_device(self._local_devices[0]):
                yield self
        finally:
            _scopes.entered.pop()

    @property
    def _local_devices(self) -> list[Device]:
        return [device for device in self._devices if device.process_index == jax.process_index()]

    @functools.cached_property
    def _replication(self) -> Replication:
        return Replication(Placement(self._devices), self._peers, self._packing, self._batch_statistics)

    def __repr__(self) -> str:
        workers = f", {self.num_workers} workers" if self.num_workers > 1 else ""
        return f"{type(self).__name__}({', '.join(device_name(device) for device in self._local_devices)}{workers})"


def innermost_scope() -> Strategy | None:
    """The strategy whose scope this thread is in."""
    return _scopes.entered[-1] if _scopes.entered else None


def peers_of(strategy: Strategy) -> Peers:
    """The strategy's workers, for the parts of instep that must keep them in step."""
    return strategy._peers


def distribute(model: ModelT, strategy: Strategy) -> ModelT:
    """Make an existing model `strategy`'s, with its weights and optimizer state, and return it."""
    if not isinstance(model, keras.Model) or not isinstance(strategy, Strategy):
        raise InputError(
            f"distribute takes a keras.Model and an instep strategy, and got {type(model).__name__} and "
            f"{type(strategy).__name__}. Call instep.distribute(model, instep.create_strategy())."
        )
    driver = keras_seam.driver_of(model)
    if not isinstance(driver, ModelDriver) or driver.replication is not strategy._replication:
        keras_seam.attach(model, ModelDriver(model, strategy._replication))
    return model


def _claim(model: keras.Model) -> None:
    strategy = innermost_scope()
    # Compiling under the default strategy must not take a model away from another.
    if strategy is not None and not (strategy._yields_to_others and keras_seam.driver_of(model)):
        distribute(model, strategy)


keras_seam.install(lambda: any(not strategy._yields_to_others for strategy in _scopes.entered), _claim)
