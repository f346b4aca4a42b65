"""Take a loop's snapshots, as often as their cost allows, and see that two hosts hold each part."""

import collections
import itertools
import json
import math
import statistics
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.checkpoint import kinds
from instep.checkpoint.capture import Capture
from instep.checkpoint.settings import Settings
from instep.checkpoint.snapshots import corruption, finding, parts
from instep.checkpoint.snapshots.courier import courier_of
from instep.checkpoint.snapshots.files import CHUNK, Slot
from instep.cluster import progress, supervised
from instep.cluster.free_memory import host_room
from instep.cluster.process_group import ProcessGroup
from instep.state.exchange import is_computed_together

import jax
import numpy as np

_SHARE, _SHARE_IF_SENT = 0.015, 0.035  # of the time
_SMALL, _SMALL_IF_SENT = 2**26, 2**22  # bytes of a worker's, copied at each step of an elastic job that looks at each
_serials = itertools.count()
_pairs: dict[tuple[Slot, Slot], "Snapshots | None"] = {}  # with the user of each. The one that was used last is last.


def are_taken(workers: ProcessGroup) -> bool:
    """Whether the launcher keeps snapshots, and these are all of its workers."""
    return bool(supervised.terms.slots) and workers.count == len(supervised.terms.hosts)


class Snapshots:
    """Those of one `topic`, by which the next start finds them. Two slots take turns, so one is always whole."""

    def __init__(self, topic: str, workers: ProcessGroup, settings: Settings) -> None:
        self.topic, self._workers, self._settings = topic, workers, settings
        self.is_watched = False  # whether the program would see a step that is redone
        self.least = 1  # steps apart
        self.saved: int | None = None  # the step of the latest checkpoint that was begun
        self.mark: str | None = None  # of a last snapshot
        self.has_room = True
        self._slots: tuple[Slot, ...] = ()
        self._taken, self._every, self._left = 0, 1, 1
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        self._paces: collections.deque[float] = collections.deque(maxlen=5)  # Some include a validation.
        self._cost, self._began, self._ended = 0.0, 0.0, time.perf_counter()
        self._owners: tuple[Any, Capture, np.ndarray] | None = None
        self._layout: parts.Layout | None = None
        self._view = np.empty(0, "uint8")
        self._holds_shards = False

    def is_due(self) -> bool:
        """Count a step."""
        self._left -= 1
        return self._left <= 0 and self.has_room

    def prepare(self, state: Mapping[str, Any]) -> dict[str, Any] | None:
        """Copy this worker's state to a slot, and return what the others must hear. None means there is no room."""
        owners, text = self._capture_owners(state)
        reading = time.perf_counter()
        values = {name: parts.Value.of(own) for name, own in owners.arrays.items()}
        moving = 2 * (time.perf_counter() - reading)  # A pipeline's state leaves its stages, and must go back.
        jax.block_until_ready([value.array for value in itertools.islice(reversed(values.values()), 1)])
        self._began = time.perf_counter()
        others = {name: own for name, own in state.items() if name not in owners.nodes["state"]}
        rest = Capture(others, self._settings, reads=False)
        compared = {name: own for name, own in rest.watched.items() if is_computed_together(own)}  # small ones too
        values |= {name: parts.Value.of(own) for name, own in (rest.arrays | compared | {finding.OWNERS: text}).items()}
        if self._layout is None or not self._layout.fits(values):
            layout = parts.Layout(values, self._workers.count == 1)
            if not self._make_room(layout):
                return None
            self._layout = layout
        self._view = self._slots[self._taken % 2].begin(self._layout.size)
        names, odd = self._layout.fill(self._view, values)
        pace = max(self._began - self._ended - moving, 0) / max(self._every - self._left, 1)
        return {"nodes": json.dumps(rest.nodes), "parts": names, "odd": odd, "cost": self._cost + moving, "pace": pace}

    def commit(self, offers: Sequence[Any], step: int, leaving: Collection[int]) -> bool:
        """Complete it with each worker's offer, and return whether that could be done. Some ranks are `leaving`."""
        workers, terms, layout = self._workers, supervised.terms, self._layout
        if layout is None or None in offers:
            if workers.is_chief:
                name = workers.names[offers.index(None)]
                print(
                    f"instep: {name} has no room for snapshots, so a failure goes back to a checkpoint.",
                    file=sys.stderr,
                )
            self.has_room = False
            self.clear()
            return False
        names = [offer["parts"] for offer in offers]
        if terms.compares:
            corruption.check(workers, step, names, [offer["odd"] for offer in offers], layout, self._view)
        needed = list(dict.fromkeys([*names[0].values(), *(own[parts.SHARDS] for own in names if parts.SHARDS in own)]))
        held = {name: [layout.spans[kind][0], parts.size_of(name)] for kind, name in names[workers.rank].items()}
        slot, moves = self._slots[self._taken % 2], _moves(needed, names, terms.hosts, leaving)
        end = self._exchange(moves, held, slot, layout.size) if moves else layout.size
        manifest = {"topic": self.topic, "launch": terms.launch, "id": [terms.start, next(_serials)], "step": step}
        manifest |= {"steps": progress.now.step, "saved": self.saved, "mark": self.mark, "needed": needed, "held": held}
        slot.commit(manifest | {"workers": [offer["nodes"] for offer in offers]}, end)
        self._holds_shards = parts.SHARDS in layout.spans or end > layout.size
        self._taken += 1
        if self._taken == 1:
            workers.gather("the first snapshot")
            finding.supersede(self.topic)
            supervised.tell(has_snapshot=True)
        self._plan(offers, sent=max((parts.size_of(name) for name, *_ in moves), default=0))
        return True

    def archive(self) -> None:
        """The loop is over. Keep its last snapshot on this host's disk, so that a later start need not repeat it."""
        terms = supervised.terms
        is_first = terms.hosts.index(terms.hosts[self._workers.rank]) == self._workers.rank
        is_due = self._taken and self._slots and (is_first or self._holds_shards)
        if is_due and not self._slots[(self._taken - 1) % 2].archive(terms.archive):
            print("instep: TMPDIR has no room for the end of this fit, so a failure may repeat it.", file=sys.stderr)

    def clear(self) -> None:
        """Give the memory back."""
        self._view = np.empty(0, "uint8")
        for slot in self._slots:
            slot.clear()
        self.close()

    def close(self) -> None:
        """Let another loop have the slots. Until one does, they keep what they hold."""
        _pairs.update({pair: None for pair, user in _pairs.items() if user is self})
        self._slots, self._layout, self._owners = (), None, None

    def _exchange(self, moves: Sequence[tuple[str, int, int]], held: dict[str, list[int]], slot: Slot, end: int) -> int:
        """Send parts, and put those that come at the slot's `end`. Return its new end."""
        courier, rank = courier_of(self._workers), self._workers.rank
        for name, _, target in (move for move in moves if move[1] == rank):
            data = self._view[held[name][0] :][: held[name][1]]
            courier.send(target, (data[first : first + CHUNK].tobytes() for first in range(0, len(data), CHUNK)))
        for name, source, _ in (move for move in moves if move[2] == rank):
            held[name] = [end, parts.size_of(name)]
            for chunk in courier.receive(source, parts.size_of(name)):
                slot.write(chunk, end)
                end += len(chunk)
        return end

    def _capture_owners(self, state: Mapping[str, Any]) -> tuple[Capture, np.ndarray]:
        """To list a model's variables takes longer than to copy them, so that is done again only for new ones."""
        contents = {n: [own] if kinds.has_state(own) else list(kinds.contents_of(own)) for n, own in state.items()}
        flags = {name: {isinstance(one, kinds.OWNERS) for one in own} for name, own in contents.items()}
        # An optimizer refers to its model's variables, so all such objects must be in one capture.
        names = [] if {True, False} in flags.values() else [name for name in state if flags[name] == {True}]
        key = keras_state.variables_made, [(name, *map(id, contents[name])) for name in names]
        if self._owners is None or self._owners[0] != key:
            capture = Capture({name: state[name] for name in names}, self._settings, reads=False)
            self._owners = key, capture, np.frombuffer(json.dumps(capture.nodes["state"]).encode(), "uint8")
        return self._owners[1:]

    def _make_room(self, layout: parts.Layout) -> bool:
        """Half of what is free may go to two slots, each with another worker's shards."""
        terms = supervised.terms
        start, stop = layout.spans.get(parts.SHARDS, (0, 0))
        more = layout.size - (self._layout.size if self._layout else start - stop)
        if more > CHUNK and 4 * more > host_room(terms.hosts.count(terms.hosts[self._workers.rank])):
            return False
        if not _pairs:
            try:
                slots = list(map(Slot, terms.slots))
            except OSError:  # A sandbox may hide the launcher's files.
                return False
            _pairs.update(dict.fromkeys(zip(slots[::2], slots[1::2], strict=True)))
        if not self._slots and (pair := next((pair for pair, user in _pairs.items() if user is None), None)):
            del _pairs[pair]
            _pairs[pair], self._slots = self, pair
            for slot in pair:
                slot.clear()
        return bool(self._slots)

    def _plan(self, offers: Sequence[Any], sent: int) -> None:
        """All workers come to the same number of steps, since they use only what all have heard."""
        is_small = sum(map(parts.size_of, offers[0]["parts"].values())) < _SMALL and sent < _SMALL_IF_SENT
        self._costs.append(statistics.median_low(offer["cost"] for offer in offers))
        self._paces.append(offers[0]["pace"])
        cost, pace = statistics.median_low(self._costs), max(min(self._paces), 1e-6)
        wanted = math.ceil(cost / (_SHARE_IF_SENT if sent else _SHARE) / pace)
        is_exact = self.is_watched and supervised.terms.is_elastic and is_small
        wanted = 1 if is_exact else min(wanted, 4 * self._every)
        self._every = self._left = supervised.terms.snapshot_every or max(wanted, self.least)
        self._ended = time.perf_counter()
        self._cost = self._ended - self._began


def _moves(
    needed: Sequence[str], names: Sequence[Mapping[str, str]], hosts: Sequence[int], leaving: Collection[int]
) -> list[tuple[str, int, int]]:
    """Each part that too few hosts would hold, with the ranks that send and receive it. It goes to the next host."""
    holders, staying = collections.defaultdict(list), collections.defaultdict(list)
    for rank, own in enumerate(names):
        for name in own.values():
            holders[name].append(rank)
        if rank not in leaving:
            staying[hosts[rank]].append(rank)
    ring, moves = list(dict.fromkeys(hosts)), []
    for name in needed:
        source, having = holders[name][0], {hosts[rank] for rank in holders[name]}
        if (missing := min(2, len(staying)) - len(having & staying.keys())) > 0:
            after = ring.index(hosts[source])
            others = (staying[host] for host in ring[after:] + ring[:after] if host in staying and host not in having)
            moves += [(name, source, ranks[source % len(ranks)]) for ranks in itertools.islice(others, missing)]
    return moves
