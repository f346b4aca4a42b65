"""The actor that holds shards of variables. It needs JAX, and nothing of Keras or of the user's program."""

import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from instep.servers.drift import Drift, Gauge
from instep.servers.partitions import Address
from instep.servers.update_rules import Change, compiled

import jax
import numpy as np


class Turn(NamedTuple):
    """What the coordinator asks of a server, in this order."""

    number: int
    skipped: int  # of the worker's updates, those that an earlier attempt has delivered
    dropped: Sequence[int]  # keys
    assigned: Sequence[tuple[Address, np.ndarray]]
    wanted: Sequence[Address]
    leads: Mapping[int, float]  # by key: send it as it would be after so many times its latest change
    momenta: Mapping[int, float]  # of the wanted weights that an optimizer trains, by key


class ParameterServer:
    """Only the coordinator changes it, so all servers see the same updates in the same order."""

    def __init__(self, is_wide: bool) -> None:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_enable_x64", is_wide)
        self._values: dict[Address, np.ndarray] = {}
        self._before: dict[Address, np.ndarray | None] = {}  # the latest change, of those that have had a lead
        self._gauges: dict[Address, Gauge] = {}
        self._turns, self._received, self._sent = 0, 0, 0
        self._failure: BaseException | None = None

    def advance(self, turn: Turn, updates: Sequence[Sequence[Change]] = ()) -> dict[Address, np.ndarray]:
        """Take the next turn, with a worker's updates, and return the wanted shards."""
        if turn.number != self._turns:
            raise self._failure or RuntimeError("An update was lost on its way, with the node that had computed it.")
        try:
            for changes in updates[turn.skipped :]:
                self._apply(changes)
            if turn.dropped:
                for address in [own for own in self._values if own[0] in turn.dropped]:
                    self._values.pop(address), self._before.pop(address, None), self._gauges.pop(address, None)
            for address, value in turn.assigned:
                self._values[address] = np.array(value)
                self._before.pop(address, None)
        except Exception as error:
            self._failure = error
            raise
        self._turns += 1
        found = dict(zip(turn.wanted, self.read([(address, None) for address in turn.wanted]), strict=True))
        for address, value in found.items():
            if address[0] in turn.momenta and address not in self._gauges:
                self._gauges[address] = Gauge(turn.momenta[address[0]])
            if (lead := turn.leads.get(address[0])) and (before := self._before.setdefault(address, None)) is not None:
                found[address] = np.asarray(_extrapolate(value, before, lead))
        return found

    def read(self, wanted: Sequence[tuple[Address, np.ndarray | None]]) -> list[np.ndarray]:
        """Shards, or some of their rows."""
        found = [self._values[own] if rows is None else self._values[own].take(rows, 0) for own, rows in wanted]
        self._received += sum(rows.nbytes for _, rows in wanted if rows is not None)
        self._sent += sum(value.nbytes for value in found)
        return found

    def drifts(self, _turn: object) -> list[tuple[int, Drift]]:
        """The key and the drift of each trained shard that has been updated since the last call."""
        return [(key, drift) for (key, _), gauge in self._gauges.items() if (drift := gauge.read())]

    def describe(self) -> dict[str, Any]:
        held = sum(value.nbytes for value in self._values.values())
        traffic = {"bytes_held": held, "bytes_received": self._received, "bytes_sent": self._sent}
        return {"host": socket.gethostname(), "pid": os.getpid(), **traffic}

    def _apply(self, changes: Sequence[Change]) -> None:
        """Each of its rules reads the values from before the update."""
        computed = [change for change in changes if change.rule is not None]
        groups = [[c for c in computed if c.rows is None], *([c] for c in computed if c.rows is not None)]
        results: list[tuple[Change, list[Any]]]
        results = [(change, list(map(np.array, change.pushed))) for change in changes if change.rule is None]
        for group in filter(None, groups):
            program = compiled(tuple(change.rule for change in group))
            results += zip(group, program(list(map(self._inputs, group))), strict=True)
        for change, values in results:
            self._received += sum(array.nbytes for array in (*change.pushed, change.rows) if array is not None)
            for address, value in zip(change.written, map(np.asarray, values), strict=True):
                if address in self._before:
                    self._before[address] = self._values[address] if change.rows is None and change.rule else None
                if change.rows is None:
                    if address in self._gauges and change.rule:
                        self._gauges[address].note(self._values[address], value)
                    self._values[address] = value
                    continue
                if not self._values[address].flags.writeable:
                    self._values[address] = self._values[address].copy()
                self._values[address][change.rows] = value[: len(change.rows)]

    def _inputs(self, change: Change) -> list[np.ndarray]:
        values, rows = [self._values[address] for address in change.read], change.rows
        if rows is None:
            return [*values, *change.pushed]
        # The last row is repeated up to a power of two, so that few shapes are compiled.
        places = np.minimum(np.arange(max(64, 1 << (len(rows) - 1).bit_length())), len(rows) - 1)
        return [
            *(value.take(rows[places], 0) if value.ndim else value for value in values),
            *(array.take(places, 0) if array.ndim and len(array) > 1 else array for array in change.pushed),
        ]


@jax.jit
def _extrapolate(value: jax.Array, before: jax.Array, lead: float) -> jax.Array:
    return value + (value - before) * lead
