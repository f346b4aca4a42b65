"""Carry the bytes of snapshots from one worker to another."""

import collections
import functools
from collections.abc import Iterable, Iterator

from instep.base.errors import PeerError
from instep.checkpoint.snapshots.files import CHUNK
from instep.cluster.process_group import ProcessGroup


class Courier:
    """Two workers must send and receive in the same order. Sending waits for nobody."""

    def __init__(self, workers: ProcessGroup) -> None:
        box, _ = workers.open_mailbox("the exchange of snapshots")
        assert box is not None
        self._box, self._sent, self._received = box, collections.Counter[int](), collections.Counter[int]()

    def send(self, rank: int, chunks: Iterable[bytes]) -> None:
        """All but the last must have the size CHUNK."""
        for chunk in chunks:
            self._sent[rank] += 1
            self._box.post(rank, self._sent[rank], None, chunk)

    def receive(self, rank: int, size: int) -> Iterator[bytes]:
        for _ in range(0, size, CHUNK):
            self._received[rank] += 1
            yield self._box.collect(rank, self._received[rank], PeerError)[1]


@functools.cache
def courier_of(workers: ProcessGroup) -> Courier:
    """All workers must first ask at the same place in the program."""
    return Courier(workers)
