"""Give calls to the workers, and their updates to the servers. Replace whatever dies or sticks.

A worker returns its updates to the coordinator as references, so the arrays travel from worker to server, while the
coordinator alone decides that they count. An update is therefore whole and applied once, whoever fails when.
"""

import collections
import contextlib
import functools
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from instep.base.errors import CancelledError, ClusterError, UnavailableError
from instep.cluster import progress
from instep.servers import drift
from instep.servers import worker as protocol
from instep.servers.actors import Requests, Servers
from instep.servers.calls import Call
from instep.servers.ledger import RESTORE, Ledger
from instep.servers.seats import Seat
from instep.servers.worker import Answer, Order

import ray

_SHUT_DOWN = "The strategy has been shut down. Give a model another with instep.distribute(model, strategy)."
_TICK_SECONDS = 0.5
_START_SECONDS = 300.0  # for a server, or for any worker
_MOST_LOSSES = 8  # of workers to one call, or of processes in a row that never start


class Scheduler:
    """One thread handles all events, under the ledger's lock."""

    def __init__(self, workers: int, servers: int, ledger: Ledger, max_staleness: float | None, timeout: float) -> None:
        """Without a `max_staleness`, the drift of the weights that a call trains sets its bound."""
        self._ledger, self._timeout, self.max_staleness = ledger, timeout, max_staleness
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._queue: collections.deque[Call] = collections.deque()
        self._commits = self._failed_starts = self._started = 0
        self._seed = protocol.random_seed()
        self._had_a_worker = self._looked = time.monotonic()
        self._requests = Requests(workers)
        self.failure: Exception | None = None  # why it has stopped for good
        self.servers = Servers(servers, ledger, self._requests)
        self.seats = [self._hire(index) for index in range(workers)]
        self._thread = threading.Thread(target=self._serve, name="instep-scheduler", daemon=True)
        self._thread.start()

    @property
    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, call: Call) -> None:
        with self._ledger.lock:
            if self.failure is not None:
                raise self.failure
            self._queue.append(call)
        if any(seat.call is None for seat in self.seats):
            self._events.put(self._dispatch)

    def cancel(self, is_meant: Callable[[Call], bool]) -> bool:
        """Take calls that have not begun off the queue. Return whether there were any."""
        with self._ledger.lock:
            meant = list(filter(is_meant, self._queue))
            self._queue = collections.deque(call for call in self._queue if not is_meant(call))
            for call in meant:
                call.fail(CancelledError(f"{call.name} was cancelled before it ran, by an error or a shutdown."))
        return bool(meant)

    def await_calls(self) -> None:
        """Return when those that have been submitted have ended, well or not."""
        with self._ledger.lock:
            calls = [*(seat.call for seat in self.seats if seat.call), *self._queue]
        wait([call.future for call in calls])

    def commit_held(self, call: Call) -> None:
        """Apply the updates of a call that `holds` them."""
        with self._ledger.lock:
            if call.report.updates:
                self.servers.commit(call.updates, 0, call.report.written)

    def release(self, kind: str, number: int) -> None:
        """Let the workers forget a shipment or a per-worker value. A finalizer may call this, in any thread."""
        for seat in self.seats:
            seat.release(kind, number)

    def stop(self) -> None:
        """End the actors and the thread."""
        self._events.put(functools.partial(self._give_up, ClusterError(_SHUT_DOWN)))
        if not self.is_this_thread:
            self._thread.join(5)

    def _serve(self) -> None:
        due = 0.0
        while self.failure is None:
            event: Callable[[], None] = self._look_around
            if (left := due - time.monotonic()) > 0:
                with contextlib.suppress(queue.Empty):
                    event = self._events.get(timeout=left)
            if event == self._look_around:
                due = time.monotonic() + _TICK_SECONDS
            with self._ledger.lock:
                try:
                    if not ray.is_initialized():
                        raise ClusterError("Ray has been shut down, and the parameter servers with it.")
                    event()
                except Exception as error:
                    self._give_up(error)
            del event

    def _give_up(self, error: Exception) -> None:
        self.failure = error
        self._fail_all(error)
        if ray.is_initialized():
            self.servers.stop()
            for seat in self.seats:
                ray.kill(seat.actor)

    def _fail_all(self, error: Exception) -> None:
        calls = [*(seat.call for seat in self.seats if seat.call), *self._queue]
        self._queue.clear()
        for seat in self.seats:
            seat.call = None
        for call in calls:
            call.fail(error)

    def _when_ready(self, reference: Any, handle: Callable[[Future[Any]], None]) -> None:
        events = self._events
        reference.future().add_done_callback(lambda future: events.put(functools.partial(handle, future)))

    def _hire(self, index: int) -> Seat:
        self._started += 1
        seat = Seat(index, self._requests.worker(self._seed + self._started))
        self._when_ready(seat.actor.describe.remote(), functools.partial(self._greet, seat))
        return seat

    def _greet(self, seat: Seat, answer: Future[Any]) -> None:
        if seat is not self.seats[seat.index]:
            return
        if (error := answer.exception()) is None:
            seat.description, self._failed_starts = answer.result(), 0
        else:
            self._failed_starts += 1
            if self._failed_starts >= _MOST_LOSSES * len(self.seats) or "exception in the creation" in str(error):
                raise ClusterError(f"The workers cannot start. Install this instep on every node. Ray says: {error}")
            self._replace(seat, "died as it started")
        self._dispatch()

    def _dispatch(self) -> None:
        """Start all that may start."""
        idle = [seat for seat in self.seats if seat.description and (seat.is_paused or seat.call is None)]
        for seat in sorted(idle, key=lambda own: (not own.is_paused, -own.heard)):
            call = seat.call or next(iter(self._queue), None)
            if call is None or not self._admits(call):
                break
            if seat.call is None:
                self._queue.popleft()
                if lost := self._ledger.lost_among(call.variables):
                    call.fail(UnavailableError(f"The value of {lost.path} was lost with a server. {RESTORE}"))
                    self._events.put(self._dispatch)
                    continue
            self._start(seat, call)
        self.servers.flush()

    def _running(self) -> list[Seat]:
        """The workers that have pulled, and are yet to commit."""
        return [seat for seat in self.seats if seat.call and not (seat.is_paused or seat.call.holds)]

    def _admits(self, call: Call) -> bool:
        """Whether every running call would keep within the bound, even if all the others commit before it does."""
        running = self._running()
        return call.holds or all(self._commits - seat.began + len(running) <= self._bound(seat) for seat in running)

    def _bound(self, seat: Seat) -> float:
        if self.max_staleness is not None:
            return self.max_staleness
        assert seat.call is not None
        return drift.staleness_for(seat.call.habits.momenta, self.servers.drifts)

    def _start(self, seat: Seat, call: Call) -> None:
        order = seat.order_for(call, self._ledger, self.servers.actors)
        wanted = call.habits.wanted & call.variables
        seat.foreseen = leads = call.habits.leads(len(self._running()))
        shards = self.servers.advance(wanted - seat.has, leads, call.habits.momenta)
        seat.has |= wanted
        data, call.offered = ((), call.offered) if seat.is_paused else (call.data, 0)
        seat.call, seat.is_paused, seat.began = call, False, self._commits
        seat.stirred = seat.advanced = time.monotonic()
        self._ask(seat, order, data, shards)

    def _ask(self, seat: Seat, order: Order | None, data: Any, shards: Sequence[Any]) -> None:
        seat.heard = time.monotonic()
        report, *updates = seat.actor.run.options(num_returns=1 + len(shards)).remote(order, data, *shards)
        self._when_ready(report, functools.partial(self._hear, seat, updates))

    def _hear(self, seat: Seat, updates: list[Any], answer: Future[Any]) -> None:
        call = seat.call
        if seat is not self.seats[seat.index] or call is None:
            return
        progress.report_progress()
        seat.heard = now = time.monotonic()
        if (error := answer.exception()) is not None:
            # If a server is the cause, the next look around finds it.
            self._replace(seat, None if isinstance(error, ray.exceptions.RayTaskError) else "has died")
            return self._dispatch()
        report: Answer = answer.result()
        if report.kind == protocol.RUNNING:
            has_stepped, computes = report.value
            seat.advanced = now if has_stepped else seat.advanced
            seat.stirred = now if has_stepped or computes else seat.stirred
            return self._ask(seat, None, (), [None] * len(updates))
        if report.kind == protocol.UNBUILT:
            return self._build(seat, call, *report.value)
        seat.has = (seat.has | report.wanted) - report.written
        seat.is_paused = report.kind == protocol.PAUSED
        seat.call, call.report = call if seat.is_paused else None, report
        if report.kind in (protocol.DONE, protocol.PAUSED):
            call.habits.wanted, call.habits.momenta = report.wanted, report.momenta or {}
        skipped = max(call.delivered - call.offered, 0)
        if call.holds and not seat.is_paused:
            call.updates = updates
        elif report.updates > skipped:
            self.servers.commit(updates, skipped, report.written)
            self._commits += 1
        call.offered += report.updates
        call.delivered = max(call.delivered, call.offered)
        self._conclude(seat, call, report)
        self._dispatch()

    def _conclude(self, seat: Seat, call: Call, report: Answer) -> None:
        if report.kind == protocol.SERVER_LOST:
            self._retry(call, f"could not reach a server ({report.value})", seat)
            self._events.put(self._look_around)
        elif report.kind != protocol.PAUSED:
            if report.kind == protocol.FAILED:  # Its copies may be half made.
                seat.release("shipment", call.shipment.number)
            call.conclude()

    def _build(self, seat: Seat, call: Call, optimizer: int, variables: Sequence[int]) -> None:
        try:
            call.shipment.build(optimizer, variables)
        except Exception as error:
            seat.call = None
            call.fail(error)
            return self._replace(seat, None)
        self._ask(seat, Order((), payloads=seat.take_payloads(call)), (), self.servers.advance())

    def _retry(self, call: Call, what: str, seat: Seat) -> None:
        call.losses += 1
        if call.losses < _MOST_LOSSES:
            self._queue.appendleft(call)
        else:
            advice = "If it is only slow, call instep.report_progress() in it, or raise the strategy's stall_timeout."
            text = f"{call.name} has cost {call.losses} workers. The last, worker {seat.index}, {what}."
            call.fail(
                ClusterError(f"{text} {advice if 'stuck' in what else 'It may need more memory than they have.'}")
            )

    def _replace(self, seat: Seat, what: str | None) -> None:
        ray.kill(seat.actor)
        self.seats[seat.index] = self._hire(seat.index)
        if what is not None:
            rest = f"{seat.call.name} goes to another, and a new one starts" if seat.call else "A new one starts"
            print(f"instep: worker {seat.index} {what}. {rest}.", file=sys.stderr)
        if seat.call is not None:
            self._retry(seat.call, what or "lost a server", seat)

    def _look_around(self) -> None:
        servers, now = self.servers, time.monotonic()
        was_away, self._looked = now - self._looked > 4 * _TICK_SECONDS, now  # Answers may be waiting to be read.
        timeout = math.inf if was_away else 2 * self._timeout if servers.have_answered else _START_SECONDS
        if fault := servers.find_fault(timeout):
            self._lose_servers(fault)
        for seat in self.seats:
            if was_away or servers.silence > 2 * _TICK_SECONDS:  # The workers wait for a slow server.
                seat.heard = seat.stirred = now
            if what := seat.complaint(now, self._timeout):
                self._replace(seat, what)
        if any(seat.description for seat in self.seats) or not self._queue:
            self._had_a_worker = now
        elif now - self._had_a_worker > _START_SECONDS:
            self._fail_all(ClusterError(f"No worker has started in {_START_SECONDS:g} s. Free some of Ray's CPUs."))
        self._dispatch()

    def _lose_servers(self, fault: str) -> None:
        self._failed_starts += not self.servers.have_answered
        if "not started" in fault or self._failed_starts >= _MOST_LOSSES * len(self.seats):
            raise ClusterError(f"The parameter {fault}. Install this instep on every node.")
        is_costly = self._ledger.note_empty_servers()
        self.servers.replace()
        print(f"instep: parameter {fault}. New ones start.", file=sys.stderr)
        for seat in self.seats:
            if seat.call is not None:
                self._replace(seat, None)
        if is_costly:
            self._fail_all(UnavailableError(f"The parameter {fault}, and the latest values are lost. {RESTORE}"))
