"""The servers' variables as one worker sees them: what it has pulled, and what it has yet to hand in."""

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.adapters.keras_hooks import is_in_a_stock_update, running_metric_method
from instep.base.adapters.keras_state import is_compiling
from instep.servers.partitions import Address, Partition
from instep.servers.update_rules import MERGE, Change
from instep.state import context
from instep.state.variables.variable import Variable

import jax
import jax.numpy as jnp
import keras
import numpy as np


class ServerLost(BaseException):
    """It passes through the user's handlers, since the coordinator must hear of it."""


class Copies:
    """`hand_in` gives the updates so far to the coordinator, and returns once the servers have them."""

    def __init__(self, hand_in: Callable[[], None]) -> None:
        self.actors: Sequence[Any] = ()
        self.partitions: dict[int, Partition] = {}
        self.wanted: set[int] = set()  # the variables that this call has read whole
        self.updates: list[list[list[Change]]] = []  # each has a list for each server
        self.written: set[int] = set()
        # Whether what it pushed, and whether its results, depend on the pulled value of a variable that it changes.
        self.reads_changes = (False, False)
        self.momenta: dict[int, float] = {}  # of the weights that this call has trained
        self._hand_in = hand_in
        self._values: dict[int, Any] = {}
        self._shown: dict[int, Any] = {}  # to code that is not compiled, the last time that it asked

    @property
    def servers(self) -> int:
        return len(self.actors)

    def begin(self, actors: Sequence[Any]) -> None:
        """A call starts."""
        self.actors, self.wanted, self.reads_changes, self._shown = actors, set(), (False, False), {}
        self.momenta = {}

    def refresh(self, stale: Iterable[int], shards: Mapping[Address, np.ndarray]) -> None:
        """Begin anew, with what the coordinator has had the servers send."""
        for key in (*stale, *self.written):
            self._values.pop(key, None)
        self.updates, self.written = [], set()
        for key in {key for key, _ in shards}:
            self._keep(key, [shards[key, shard.start] for shard in self.partitions[key].sources])

    def pull(self, wanted: Sequence[tuple[int, Partition]]) -> list[Any]:
        """Whole variables."""
        self.wanted.update(key for key, _ in wanted)
        if any(key in self.written and key not in self._values for key, _ in wanted):
            self._hand_in()
        missing = [(key, partition) for key, partition in wanted if key not in self._values]
        parts = iter(self._read([(s.server, (key, s.start), None) for key, own in missing for s in own.sources]))
        for key, partition in missing:
            self._keep(key, [next(parts) for _ in partition.sources])
        return [self._values[key] for key, _ in wanted]

    def show(self, key: int) -> Any:
        """A variable, for code that is not compiled."""
        (self._shown[key],) = self.pull([(key, self.partitions[key])])
        return self._shown[key]

    def pull_rows(self, wanted: Sequence[tuple[int, Partition, np.ndarray, int]]) -> list[np.ndarray]:
        """For each variable these sorted rows, with zeros after them up to that length."""
        if any(key in self.written for key, *_ in wanted):
            self._hand_in()
        found = [np.zeros((length, *partition.shape[1:]), partition.dtype) for _, partition, _, length in wanted]
        requests, places = [], []
        for (key, partition, rows, _), array in zip(wanted, found, strict=True):
            for shard, span in partition.spans(rows):
                requests.append((shard.server, (key, shard.start), rows[span] - shard.start))
                places.append(array[span])
        for place, part in zip(places, self._read(requests), strict=True):
            place[...] = part
        return found

    def push(self, changes: list[list[Change]], written: set[int], reads_changes: Sequence[bool]) -> None:
        """Add an update, which the servers are going to apply as one."""
        if written:
            self.updates.append(changes)
            self.written |= written
            self.reads_changes = (self.reads_changes[0] or reads_changes[0], self.reads_changes[1] or reads_changes[1])
        for key in written:
            self._values.pop(key, None)

    def assign(self, key: int, value: Any, is_increment: bool) -> None:
        """Add an assignment that was not compiled. An increment adds to whatever the servers have by then."""
        partition, old = self.partitions[key], self._shown.pop(key, None)
        merges = is_increment and old is not None and partition.dtype != bool
        arrays = [np.asarray(array, partition.dtype) for array in ((value, old) if merges else (value,))]
        changes: list[list[Change]] = [[] for _ in self.actors]
        for shard in partition.shards:
            address, own = ((key, shard.start),), [a[shard.start : shard.stop] if a.ndim else a for a in arrays]
            changes[shard.server].append(Change(MERGE if merges else None, address, address, own))
        self.push(changes, {key}, (True, True))
        self._values[key] = value

    def _keep(self, key: int, parts: list[np.ndarray]) -> None:
        value = self.partitions[key].join(parts)
        self._values[key] = value if jax.default_backend() == "cpu" else jax.device_put(value)

    def _read(self, requests: Sequence[tuple[int, Address, np.ndarray | None]]) -> list[np.ndarray]:
        import ray  # It is an extra, and every strategy's factory loads this module.

        by_server = collections.defaultdict(list)
        for server, address, rows in requests:
            by_server[server].append((address, rows))
        try:
            asked = [self.actors[server].read.remote(own) for server, own in by_server.items()]
            answers = ray.get(asked) if asked else []
        except ray.exceptions.RayError as error:
            raise ServerLost(str(error)) from None
        found = dict(zip(by_server, map(iter, answers), strict=True))
        return [next(found[server]) for server, _, _ in requests]


class Proxy(keras_state.Keeper, keras_state.Held):
    """What a variable holds on a worker."""

    is_elsewhere = True

    def __init__(self, copies: Copies, key: int, partition: Partition) -> None:
        self.key, self.partition, self._copies = key, partition, copies
        self.is_replaced = False  # since its last value was kept
        self.is_optimizer_state = False
        copies.partitions[key] = partition

    def read(self) -> Any:
        with context.building():
            return jnp.asarray(self._copies.show(self.key))

    def signature(self) -> Any:
        return jax.ShapeDtypeStruct(self.partition.shape, self.partition.dtype)

    def keep(self, variable: keras.Variable, value: Any) -> Any:
        if value is not self:
            self._copies.assign(self.key, value, not self.is_replaced)
        self.is_replaced = False
        return self


class WorkerVariable(Variable):
    """It notes whether code that is not compiled sets its value, or moves it as an optimizer or a metric does."""

    _instep_from_keras = True

    def assign(self, value: Any) -> Any:
        moves = context.here().updating
        if self.synchronization == "on_read" and running_metric_method():
            # Keras's own metrics add, also where they assign. Another may keep a maximum.
            moves = is_in_a_stock_update()
        if not (moves or is_compiling()):
            proxy_of(self).is_replaced = True  # type: ignore[union-attr]
        return super().assign(value)

    def _scatter(self, how: str, slices: Any) -> Any:
        proxy_of(self).is_replaced |= not is_compiling()  # type: ignore[union-attr]
        return super()._scatter(how, slices)


def proxy_of(variable: keras.Variable) -> Proxy | None:
    """None if the variable is this worker's own."""
    keeper = keras_state.keeper_of(variable)
    return keeper if isinstance(keeper, Proxy) else None
