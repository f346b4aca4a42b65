"""Open one connection between each pair of workers."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Sequence
from typing import Any

from instep.base.errors import ClusterError
from instep.cluster import keys, network, progress, transport
from instep.cluster.membership import Membership
from instep.cluster.wire import Wire

START_TIMEOUT_SECONDS = 120.0
_PATIENCE_SECONDS = 10.0
_REDIAL_SECONDS = 0.05


class NeverCame(ClusterError):
    """Some workers did not join. `cause` is what is known of the reason, in whole sentences."""

    def __init__(self, text: str, ranks: Sequence[int] = (), cause: str = "") -> None:
        super().__init__(text)
        self.ranks, self.cause = list(ranks), cause


def connect(members: Membership, timeout: float, peers: Sequence[int] | None = None) -> tuple[str, dict[int, Wire]]:
    """Dial the `peers` of lower rank, answer those of higher rank, and name any that stay away. By default all are.

    Returns this worker's IP address, and its connections by rank.
    """
    start, key = time.monotonic(), keys.job_key()
    with progress.waiting():
        ip = network.own_ip(members.addresses, members.rank, timeout)
        server = transport.bind(ip, members.addresses[members.rank].port, members.names[members.rank])
        with transport.Listener(server, key) as listener:
            meeting, has_said = _Meeting(members, listener, key, peers), False
            try:
                while missing := meeting.missing():
                    waited = time.monotonic() - start
                    absent = ", ".join(f"{members.names[rank]} ({members.addresses[rank]})" for rank in missing)
                    if waited > timeout:
                        raise NeverCame(_never_came(absent, timeout, meeting.cause()), missing, meeting.cause())
                    if waited > _PATIENCE_SECONDS and not has_said:
                        print(f"instep: waiting up to {timeout:g} s for {absent}", file=sys.stderr, flush=True)
                        has_said = True
                    meeting.advance()
            except BaseException:
                meeting.close()
                raise
    return ip, meeting.links


class _Meeting:
    """The caller says which cluster it is in and which rank it has, and the other answers likewise."""

    def __init__(
        self, members: Membership, listener: transport.Listener, key: str, peers: Sequence[int] | None
    ) -> None:
        self.links: dict[int, Wire] = {}
        self._peers = range(len(members.names)) if peers is None else peers
        self._members, self._listener, self._key = members, listener, key
        self._cluster = hashlib.sha256(repr(members.addresses).encode()).hexdigest()
        self._dialled: dict[int, Wire] = {}  # open, and yet to be answered
        self._has_met_a_misfit = False

    def missing(self) -> list[int]:
        return [rank for rank in self._peers if rank != self._members.rank and rank not in self.links]

    def advance(self) -> None:
        addresses, own = self._members.addresses, self._members.rank
        for rank in self.missing():
            is_due = rank < own and rank not in self._dialled
            if is_due and (wire := transport.dial(addresses[rank], addresses, self._key, [self._cluster, own])):
                self._dialled[rank] = wire
        seconds = _REDIAL_SECONDS / 10 if self._dialled else _REDIAL_SECONDS
        while self.missing() and (arrival := self._listener.accept(seconds)):
            with contextlib.suppress(OSError):
                arrival[0].send([self._cluster, own], seconds=_PATIENCE_SECONDS)
            self._settle(*arrival, [rank for rank in self.missing() if rank > own])
            seconds = 0
        for rank, wire in list(self._dialled.items()):
            try:
                if (answer := wire.receive(0)) is not None:
                    self._settle(self._dialled.pop(rank), answer, [rank])
            except OSError:
                self._dialled.pop(rank).close()

    def cause(self) -> str:
        if self._has_met_a_misfit:
            return "A worker with another cluster or a repeated task index did answer."
        return self._listener.refusal or f"This one listened on {self._listener.address}."

    def close(self) -> None:
        for wire in (*self.links.values(), *self._dialled.values()):
            wire.close()

    def _settle(self, wire: Wire, greeting: Any, expected: Sequence[int]) -> None:
        if (rank := next((rank for rank in expected if greeting == [self._cluster, rank]), None)) is None:
            self._has_met_a_misfit = True
            wire.close()
        else:
            self.links[rank] = wire


def _never_came(absent: str, timeout: float, cause: str) -> str:
    return (
        f'{absent} did not join within {timeout:g} s. {cause} Start every task, with the same "cluster" in TF_CONFIG '
        "and ports that the others can reach. To wait longer, pass CommunicationOptions(timeout_seconds=...)."
    )
