"""One scheduled call, from the queue to its result."""

import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from instep.servers import worker as protocol
from instep.servers.payloads import Shipment
from instep.servers.worker import Answer


@dataclasses.dataclass
class Habits:
    """What a function's last call read whole. The servers send that with the next, which saves a round trip."""

    wanted: frozenset[int] = frozenset()
    momenta: Mapping[int, float] = dataclasses.field(default_factory=dict)  # by key, of the weights that it trained

    def leads(self, others: int) -> dict[int, float]:
        """How far momentum alone moves each weight while so many other steps commit, counted in its latest change.

        A gradient that is taken there is about as good as a fresh one.
        """
        return {key: sum(own**n for n in range(1, others + 1)) for key, own in self.momenta.items() if own and others}


@dataclasses.dataclass(eq=False)
class Call:
    name: str
    shipment: Shipment
    packed: bytes
    names: frozenset[int]  # of the lasting objects in it
    settings: Mapping[str, Any]
    habits: Habits
    kept: Sequence[Any]  # alive, since a variable that the program lets go leaves the servers
    data: tuple[Any, ...] = ()  # more arguments, which are plain arrays
    holds: bool = False  # Its updates wait for `commit_held`.
    future: Future[Any] = dataclasses.field(default_factory=Future)
    report: Answer = Answer(protocol.RUNNING)  # noqa: RUF009
    updates: Sequence[Any] = ()
    losses: int = 0  # of workers
    offered: int = 0  # updates, by this attempt
    delivered: int = 0  # updates, by all attempts. A later one starts again, and so many of its own are left out.

    @property
    def variables(self) -> frozenset[int]:
        """The keys of those that it can reach."""
        return self.shipment.variables_of(self.names)

    def conclude(self) -> None:
        """Take the result, or the error, from its last report."""
        try:
            value = pickle.loads(self.report.value)
        except Exception as error:
            self.fail(error)
        else:
            self.fail(value) if self.report.kind == protocol.FAILED else self.future.set_result(value)

    def fail(self, error: BaseException) -> None:
        self.future.set_exception(error)
