"""A strategy's servers and workers, as the coordinator's program uses them."""

import atexit
import contextlib
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.errors import UnavailableError
from instep.cluster import progress
from instep.servers import worker
from instep.servers.calls import Call, Habits
from instep.servers.ledger import RESTORE, Account, Ledger
from instep.servers.partitions import Partition
from instep.servers.payloads import Shipment
from instep.servers.scheduler import Scheduler
from instep.state import context

import jax
import keras
import ray

_MOST_PAYLOADS = 256


class WorkerPool:
    """The actors end when neither the strategy nor any of its variables is left."""

    def __init__(
        self, workers: int, servers: int, partitioner: Any, max_staleness: float | None, stall_timeout: float
    ) -> None:
        self.workers = workers
        self.ledger = Ledger(servers, partitioner)
        self.scheduler = Scheduler(workers, servers, self.ledger, max_staleness, stall_timeout)
        self.ledger.await_calls = self.scheduler.await_calls
        self.stop = weakref.finalize(self, self.scheduler.stop)
        atexit.register(self.stop)  # before Ray's own handler

    def enrol(self, variables: Sequence[keras.Variable]) -> list[tuple[int, Partition]]:
        """Give the variables to the servers. Return their keys and layouts."""
        return [(account.key, account.partition) for account in self.ledger.enrol(variables, self._fetch)]

    def collect(self) -> None:
        """Have the coordinator hold every variable's value too, so that no failure can lose it."""
        for account in self.ledger.accounts.alive().values():
            if account.partition.shape and sum(map(account.partition.bytes_of, account.partition.shards)) > 2**24:
                self._fetch([account])
        self._fetch(list(self.ledger.accounts.alive().values()))

    def shut_down(self) -> None:
        """Cancel the queue, let the running calls end, and keep the variables' values."""
        if self.scheduler.failure is None:
            while self.scheduler.cancel(lambda call: True) or any(seat.call for seat in self.scheduler.seats):
                time.sleep(0.05)
            self.collect()
        self.stop()

    def describe(self) -> list[dict[str, Any]]:
        """Each process that has started."""
        with self.ledger.lock:
            if self.scheduler.failure is not None:
                return []
            self.scheduler.servers.advance()
            asked = [actor.describe.remote() for actor in self.scheduler.servers.actors]
        servers = []
        for index, reference in enumerate(asked):
            with contextlib.suppress(ray.exceptions.RayError):
                servers.append({"job": "ps", "index": index, **ray.get(reference)})
        seats = [seat for seat in self.scheduler.seats if seat.description]
        return [*({"job": "worker", "index": seat.index, **(seat.description or {})} for seat in seats), *servers]

    def _fetch(self, accounts: Sequence[Account]) -> list[Any]:
        """Their values. None is one that has been lost, or one to ask for again."""
        ledger = self.ledger
        with ledger.lock:
            found = {account.key: account.value for account in accounts}
            missing = [account for account in accounts if account.value is None and not account.is_lost]
            if not missing:
                return list(found.values())
            if self.scheduler.failure is not None:
                raise self.scheduler.failure
            asked, clock = self.scheduler.servers.advance(wanted=[account.key for account in missing]), ledger.clock
        try:
            with progress.slow_work():
                shards = {address: value for own in ray.get(asked) for address, value in own.items()}
        except ray.exceptions.RayError:
            if self.scheduler.is_this_thread:
                raise UnavailableError(f"A parameter server has died. {RESTORE}") from None
            time.sleep(0.2)  # The scheduler is about to find the cause.
            return list(found.values())
        for account in missing:
            with context.building():
                parts = [shards[account.key, shard.start] for shard in account.partition.sources]
                found[account.key] = jax.numpy.array(account.partition.join(parts))
            with ledger.lock:
                if ledger.changed[account.key] <= clock:
                    account.value = found[account.key]
        return list(found.values())


class Sender:
    """Packs the calls that share copies of the same models and compiled functions on the workers."""

    def __init__(self, pool: WorkerPool, strategy: Any) -> None:
        self._pool, self._strategy = pool, strategy
        self._habits: dict[Any, Habits] = {}
        self.renew()

    def call(self, name: str, fn: Callable[..., Any], args: Any, kwargs: Any) -> Call:
        """A call that is ready for the scheduler."""
        inner, parts = getattr(fn, "python_function", fn), (self._strategy, fn, args, kwargs)
        habits = self._habits.setdefault(getattr(inner, "__code__", None) or name, Habits())
        with self._pool.ledger.lock:
            alive = self.shipment.objects()  # noqa: F841 - None may go between the check and the call.
            if not self.shipment.is_current or len(self.shipment.payloads) > _MOST_PAYLOADS:
                self.renew()
            packed, names = self.shipment.pack(parts, name)
            return Call(name, self.shipment, packed, names, self._settings, habits, self.shipment.objects())

    def renew(self) -> None:
        """Have later calls send new copies."""
        self.shipment, self._settings = Shipment(self._pool.enrol), worker.capture_settings()
        weakref.finalize(self.shipment, self._pool.scheduler.release, "shipment", self.shipment.number).atexit = False
