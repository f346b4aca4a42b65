"""The coordinator's account of the variables: where each lies, and whose copy of it is current."""

import collections
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.errors import UnavailableError
from instep.base.numbering import Numbering
from instep.servers.partitions import Address, Partition, partition_for
from instep.state.sharding.keras_objects import reference_of

import jax
import keras
import numpy as np

RESTORE = "Restore a checkpoint: give fit a BackupAndRestore callback, or call restore() on an instep.Checkpoint."


class Account(keras_state.Keeper):
    """One variable. The coordinator keeps a value that it has read or assigned, until a worker changes the variable."""

    is_elsewhere = True

    def __init__(self, ledger: "Ledger", path: str, partition: Partition, fetch: Callable[..., Any]) -> None:
        self.ledger, self.path, self.partition, self._fetch = ledger, path, partition, fetch
        self.value: Any = None
        self.is_lost = False
        self.key = ledger.accounts.add(self)

    def keep(self, variable: keras.Variable, value: Any) -> Any:
        with self.ledger.lock:
            self.value, self.is_lost = value, False
            self.ledger.note_assigned(self)
        return _Remote(self)

    def settle(self) -> None:
        self.ledger.await_calls()

    def read(self) -> Any:
        while (value := self.value) is None:
            if self.is_lost:
                raise UnavailableError(f"The value of {self.path} was lost with a parameter server. {RESTORE}")
            if (value := self._fetch([self])[0]) is not None:
                break
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the variable is an ordinary one."""
        return type(None), ()


class _Remote(keras_state.Held):
    def __init__(self, account: Account) -> None:
        self._account = account

    def read(self) -> Any:
        return self._account.read()

    def signature(self) -> Any:
        return jax.ShapeDtypeStruct(self._account.partition.shape, self._account.partition.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return jax.numpy.asarray, (self.read(),)


class Ledger:
    """Its methods need `lock`. A variable that the program has let go leaves the servers too."""

    def __init__(self, servers: int, partitioner: Callable[..., Any] | None) -> None:
        self.lock = threading.RLock()
        self.await_calls: Callable[[], None] = lambda: None  # It needs no lock.
        self.clock = 0
        self.changed: dict[int, int] = {}  # by key, when
        self.partitions: dict[int, Partition] = {}
        self.accounts: Numbering[Account] = Numbering()
        self._servers, self._partitioner = servers, partitioner
        self._unsent: dict[int, np.ndarray] = {}
        self._released: collections.deque[int] = collections.deque()

    def enrol(self, variables: Sequence[keras.Variable], fetch: Callable[..., Any]) -> list[Account]:
        """Place those that are new, the largest first. An optimizer's state lies with its weight."""
        families: dict[int, list[keras.Variable]] = collections.defaultdict(list)
        for variable in variables:
            if self.account_of(variable) is None:
                families[id(self._leader(variable))].append(variable)
        values = {id(own): keras_state.own_value(own) for family in families.values() for own in family}
        with self.lock:
            loads = self.loads()
            for family in sorted(families.values(), key=lambda own: -sum(values[id(v)].nbytes for v in own)):
                first, leader = values[id(family[0])], self._leader(family[0])
                known = self.account_of(leader)
                shared = (
                    known.partition
                    if known
                    else partition_for(leader.path, first.shape, first.dtype, self._partitioner, loads)
                )
                for variable in family:
                    partition = shared._replace(dtype=values[id(variable)].dtype)
                    self._add(variable, values[id(variable)], partition, fetch)
                    for shard in partition.shards:
                        loads[shard.server] += partition.bytes_of(shard)
        return [keras_state.keeper_of(variable) for variable in variables]  # type: ignore[misc]

    def account_of(self, variable: keras.Variable) -> Account | None:
        keeper = keras_state.keeper_of(variable)
        return keeper if isinstance(keeper, Account) and keeper.ledger is self else None

    def loads(self) -> list[int]:
        """The bytes on each server."""
        loads = [0] * self._servers
        for partition in self.partitions.values():
            for shard in partition.shards:
                loads[shard.server] += partition.bytes_of(shard)
        return loads

    @property
    def has_assignments(self) -> bool:
        """Whether any are yet to be sent."""
        return bool(self._unsent)

    def note_assigned(self, account: Account) -> None:
        if not account.is_lost:  # A view on the host, which stays valid if a step takes the array's memory.
            self._unsent[account.key] = np.asarray(account.value, account.partition.dtype)
        self.clock += 1
        self.changed[account.key] = self.clock

    def note_updated(self, keys: Iterable[int]) -> None:
        """The servers are going to change these."""
        self.clock += 1
        for key in keys:
            if (account := self.accounts.get(key)) is not None:
                account.value, self.changed[key] = None, self.clock

    def note_empty_servers(self) -> bool:
        """The servers are new. Return whether that has cost any value."""
        accounts = list(self.accounts.alive().values())
        lost = [account for account in accounts if account.value is None and not account.is_lost]
        for account in accounts:
            account.is_lost = account.value is None
            self.note_assigned(account)
        return bool(lost)

    def lost_among(self, keys: Iterable[int]) -> Account | None:
        return next(
            (account for key in keys if (account := self.accounts.get(key)) is not None and account.is_lost), None
        )

    def take_news(self) -> tuple[list[int], list[list[tuple[Address, np.ndarray]]]]:
        """The keys to drop, and for each server the shards that the coordinator has assigned."""
        dropped = [self._released.popleft() for _ in range(len(self._released))]
        for key in dropped:
            del self.partitions[key], self.changed[key]
        assigned: list[list[tuple[Address, np.ndarray]]] = [[] for _ in range(self._servers)]
        for key, value in self._unsent.items():
            for server, start, stop in self.partitions[key].shards if key in self.partitions else ():
                assigned[server].append(((key, start), value[start:stop] if value.ndim else value))
        self._unsent.clear()
        return dropped, assigned

    def addresses(self, keys: Iterable[int]) -> list[list[Address]]:
        """For each server, what a read of these variables needs."""
        found: list[list[Address]] = [[] for _ in range(self._servers)]
        for key in keys:
            for shard in self.partitions[key].sources if key in self.partitions else ():
                found[shard.server].append((key, shard.start))
        return found

    def _leader(self, variable: keras.Variable) -> keras.Variable:
        reference = reference_of(variable)
        return reference if reference is not None and reference.shape == variable.shape else variable

    def _add(self, variable: keras.Variable, value: Any, partition: Partition, fetch: Callable[..., Any]) -> None:
        account = Account(self, variable.path, partition, fetch)
        self.partitions[account.key] = partition
        weakref.finalize(account, self._released.append, account.key).atexit = False
        keras_state.set_keeper(variable, account)
        keras_state.set_own_value(variable, value)
