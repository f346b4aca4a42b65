"""What the coordinator knows of one worker: what it has been sent, and whether it is getting on."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

from instep.servers.calls import Call
from instep.servers.ledger import Ledger
from instep.servers.worker import Order

_LONGEST_COMPUTATION = 1800.0  # seconds, without a step


@dataclasses.dataclass(eq=False)
class Seat:
    """A replacement gets a new one, with the same index."""

    index: int
    actor: Any
    description: dict[str, Any] | None = None  # once it has started
    call: Call | None = None
    is_paused: bool = False
    began: int = 0  # the count of commits when it pulled
    heard: float = 0.0
    stirred: float = 0.0  # when it was last seen to compute
    advanced: float = 0.0  # and to take a step
    has: set[int] = dataclasses.field(default_factory=set)  # the variables of which it keeps a copy
    foreseen: Collection[int] = ()  # those of them that it got with a lead, for one step
    _synced: int = 0  # on the ledger's clock
    _opened: dict[int, int] = dataclasses.field(default_factory=dict)  # by shipment, its number of payloads
    _servers: Sequence[Any] = ()
    _dropped: list[tuple[str, int]] = dataclasses.field(default_factory=list)

    def order_for(self, call: Call, ledger: Ledger, servers: Sequence[Any]) -> Order:
        """What starts the call, or goes on with it. The worker counts as told."""
        stale = [key for key in self.has if ledger.changed.get(key, math.inf) > self._synced or key in self.foreseen]
        self.has.difference_update(stale)
        self._synced = ledger.clock
        if self.is_paused:
            return Order(stale)
        settings = None if call.shipment.number in self._opened else call.settings
        news, self._servers = None if self._servers is servers else servers, servers
        dropped = [self._dropped.pop() for _ in range(len(self._dropped))]
        return Order(stale, call.packed, call.shipment.number, self.take_payloads(call), settings, news, dropped)

    def take_payloads(self, call: Call) -> list[bytes]:
        """Those of the call's shipment that the worker has not had."""
        number, payloads = call.shipment.number, call.shipment.payloads
        opened, self._opened[number] = self._opened.get(number, 0), len(payloads)
        return payloads[opened:]

    def release(self, kind: str, number: int) -> None:
        """Have the worker forget a shipment or a per-worker value."""
        if kind == "shipment":
            self._opened.pop(number, None)
        self._dropped.append((kind, number))

    def complaint(self, now: float, timeout: float) -> str | None:
        """Why it counts as stuck. Each attempt gets twice as long, so a function that is only slow ends in time."""
        if self.call is None or self.is_paused:
            return None
        patience = 2**self.call.losses
        if now - self.heard > timeout * patience + 1:
            return f"is stuck: it has not answered for {now - self.heard:.0f} s"
        if self.heard - self.stirred > timeout * patience:
            return f"is stuck: it has computed nothing for {self.heard - self.stirred:.0f} s"
        if now - self.advanced > max(_LONGEST_COMPUTATION, timeout) * patience:
            return f"is stuck: it has not ended a step for {now - self.advanced:.0f} s"
        return None
