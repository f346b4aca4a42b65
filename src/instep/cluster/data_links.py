"""Collectives between CPU hosts that run beside the computation, which gloo's cannot.

Each message has a tag, so the order in which they leave does not matter. The connections are opened with the job's key,
and then carry plain bytes, as gloo's do.
"""

import collections
import contextlib
import itertools
import os
import socket
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future

from instep.base.errors import PeerError
from instep.cluster import links
from instep.cluster.membership import Membership
from instep.cluster.process_group import ProcessGroup

import numpy as np

MOST_WORKERS = 32  # Each has four threads for every other.
_HEAD = struct.Struct("!4Q")  # the tag, the stage and the length
_SMALL = 2**16  # bytes. Such a message has a connection of its own, and so does not queue behind the gradients.
_DIRECT = 2  # in place of the stage of a collective
Tag = tuple[int, int]
Blocks = Future[list[np.ndarray]]


class _Outbox:
    """What the socket does not take at once is left to a thread, so that no sender ever waits."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._unsent = link, collections.deque[memoryview]()
        self._changed = threading.Condition()
        threading.Thread(target=self._drain, name="instep-sender", daemon=True).start()

    def put(self, head: bytes, data: memoryview) -> None:
        """The link's receiver reports its loss."""
        with self._changed:
            sent = 0
            if not self._unsent:
                with contextlib.suppress(OSError):
                    sent = self._link.sendmsg([head, data], (), socket.MSG_DONTWAIT)
            if rest := [own for own in (memoryview(head)[sent:], data[max(sent - len(head), 0) :]) if own]:
                self._unsent += rest
                self._changed.notify()

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
            with contextlib.suppress(OSError):
                self._link.sendall(self._unsent[0])
            self._unsent.popleft()


class DataLinks:
    """Two connections to each other worker. The arrays are flat, and must not change once they are handed over."""

    def __init__(
        self, names: Sequence[str], rank: int, small: Mapping[int, socket.socket], large: Mapping[int, socket.socket]
    ) -> None:
        self._names, self._rank = names, rank
        self._outboxes = {other: (_Outbox(small[other]), _Outbox(large[other])) for other in large}
        self._arrived: dict[tuple[int, ...], dict[int, np.ndarray]] = collections.defaultdict(dict)
        self._awaited: dict[tuple[int, ...], tuple[Blocks, np.ndarray, Sequence[int]]] = {}
        self._counts: dict[tuple[int, int], Iterator[int]] = collections.defaultdict(itertools.count)
        self._gone: set[int] = set()
        self._lock = threading.Lock()
        self.sent_bytes = 0
        for other, link in (*small.items(), *large.items()):
            os.register_at_fork(after_in_child=link.close)
            threading.Thread(target=self._receive, args=(other, link), name="instep-receiver", daemon=True).start()

    def all_to_all(self, tag: Tag, blocks: Sequence[np.ndarray], stage: int = 0) -> Blocks:
        """Send each worker its block. The result is what each has sent to this one, in rank order."""
        for other in sorted(self._outboxes, key=lambda other: (other - self._rank) % len(blocks)):
            self._put((*tag, stage), other, blocks[other])
        return self._await((*tag, stage), blocks[self._rank], range(len(self._names)))

    def send(self, other: int, data: np.ndarray) -> None:
        """To one worker, which calls `receive` as often."""
        self._put((self._rank, next(self._counts[self._rank, other]), _DIRECT), other, data)

    def receive(self, other: int) -> Blocks:
        """The bytes of that worker's next `send`, as the one item of a list."""
        return self._await((other, next(self._counts[other, self._rank]), _DIRECT), np.empty(0, "uint8"), [other])

    def all_reduce(self, tag: Tag, part: np.ndarray, add: Callable[[Sequence[np.ndarray]], np.ndarray]) -> Blocks:
        """Arrays that add up to the sum of the workers' parts, and are the same on each.

        Of a large sum over more than two, each worker adds up one stretch and hands it round.
        """
        count, result = len(self._names), Blocks()
        if count == 2 or part.nbytes * count <= _SMALL:
            return self.all_to_all(tag, [part] * count)

        def hand_round(stretches: list[np.ndarray]) -> None:
            totals = self.all_to_all(tag, [add(stretches)] * count, stage=1)
            then(totals, lambda found: result.set_result([np.concatenate(found)]), result.set_exception)

        then(self.all_to_all(tag, np.array_split(part, count)), hand_round, result.set_exception)
        return result

    def _put(self, key: tuple[int, ...], other: int, block: np.ndarray) -> None:
        data = block.view("uint8")
        self.sent_bytes += data.size
        self._outboxes[other][data.size > _SMALL].put(_HEAD.pack(*key, data.size), data.data)

    def _await(self, key: tuple[int, ...], own: np.ndarray, senders: Sequence[int]) -> Blocks:
        with self._lock:
            self._awaited[key] = (result := Blocks()), own, senders
        self._settle(key)
        return result

    def _receive(self, other: int, link: socket.socket) -> None:
        try:
            while True:
                *key, size = _HEAD.unpack(_read(link, _HEAD.size).data)
                data = _read(link, size)
                with self._lock:
                    self._arrived[tuple(key)][other] = data
                del data
                self._settle(tuple(key))
        except (OSError, MemoryError):
            with self._lock:
                self._gone.add(other)
                keys = list(self._awaited)
            for own in keys:
                self._settle(own)

    def _settle(self, key: tuple[int, ...]) -> None:
        with self._lock:
            if key not in self._awaited:
                return
            missing = set(self._awaited[key][2]) - {self._rank, *self._arrived[key]}
            if missing and not missing & self._gone:
                return
            (result, own, senders), arrived = self._awaited.pop(key), self._arrived.pop(key)
        if missing:
            name = self._names[min(missing & self._gone)]
            result.set_exception(PeerError(f"{name} has gone. Its own output has the cause."))
        else:
            result.set_result([arrived[n].view(own.dtype) if n in arrived else own for n in senders])


def then(blocks: Blocks, use: Callable[[list[np.ndarray]], None], fail: Callable[[BaseException], None]) -> None:
    """Call `use` once they are there, or `fail` with the error of either."""

    def when_done(done: Blocks) -> None:
        try:
            use(done.result())
        except BaseException as error:  # A future would only log it.
            fail(error)

    blocks.add_done_callback(when_done)


def open_data_links(
    members: Membership, workers: ProcessGroup, timeout: float, peers: Sequence[int] | None = None
) -> DataLinks:
    """On the ports through which the workers have met. With only some `peers`, they serve no collective."""
    opened = []
    for _ in range(2):
        _, wires = links.connect(members, timeout, peers)
        workers.gather("the links for arrays")  # Nothing of TLS is on its way any longer, and no port is still open.
        opened.append({rank: socket.socket(fileno=wire.link.detach()) for rank, wire in wires.items()})
        for link in opened[-1].values():
            link.setblocking(True)
    return DataLinks(workers.names, workers.rank, *opened)


def _read(link: socket.socket, size: int) -> np.ndarray:
    data, filled = np.empty(size, "uint8"), 0
    while filled < size:
        if not (count := link.recv_into(data[filled:].data, 0, socket.MSG_WAITALL)):
            raise ConnectionError("the connection closed")
        filled += count
    return data
