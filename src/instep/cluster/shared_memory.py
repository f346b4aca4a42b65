"""Memory that the workers of one machine can all read. It has no name, so it goes when they do, however they end."""

import contextlib
import mmap
import os
import secrets
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instep.base.errors import ClusterError
from instep.cluster.nameless import has_label, nameless_file, path_of
from instep.cluster.process_group import ProcessGroup

import numpy as np

_PAGE = mmap.ALLOCATIONGRANULARITY


class Ticket(NamedTuple):
    """Where a worker has put something."""

    worker: int
    start: int  # in pages
    pages: int
    serial: int  # counts the uses of that block


class SharedMemory:
    """Each worker writes to blocks of its own. A block's first page has its serial, and the last that each reader saw.

    Nothing here waits. The writer sends a ticket by other means, and takes a new block if no old one has been read.
    """

    def __init__(self, files: Sequence[int], rank: int) -> None:
        self._files, self._rank = files, rank
        self._own: dict[tuple[int, int], int] = {}  # the readers of each block, by its start and its pages
        self._mapped: dict[tuple[int, ...], np.ndarray] = {}
        self._lock = threading.Lock()

    def take(self, size: int, readers: int) -> tuple[Ticket, np.ndarray]:
        """`size` bytes to fill, which stay untouched until `readers` have each been `reading` them."""
        pages = 1 + (1 << (size // _PAGE).bit_length())  # Few sizes then occur, and an unused page costs nothing.
        with self._lock:
            free = [place for place, count in self._own.items() if place[1] >= pages and self._is_read(place, count)]
            place = min(free, key=lambda place: place[1], default=(sum(own[1] for own in self._own), pages))
            if place not in self._own:
                os.ftruncate(self._files[self._rank], sum(place) * _PAGE)
            self._own[place] = readers
            head, content = self._block(self._rank, *place)
            head[0] = (head[0] + 1) % 2**30
            return Ticket(self._rank, *place, int(head[0])), content[:size]

    @contextlib.contextmanager
    def reading(self, tickets: Sequence[Ticket], reader: int) -> Iterator[list[np.ndarray]]:
        """The bytes behind each ticket. Readers are numbered from 0."""
        blocks = [self._block(*ticket[:3]) for ticket in tickets]
        yield [content for _, content in blocks]
        for ticket, (head, _) in zip(tickets, blocks, strict=True):
            if head[0] != ticket.serial:
                raise ClusterError(f"Worker {ticket.worker} has reused shared memory that was still being read.")
            head[1 + reader] = ticket.serial

    def _is_read(self, place: tuple[int, int], readers: int) -> bool:
        serial, *seen = self._block(self._rank, *place)[0][: 1 + readers].tolist()
        return all(own == serial for own in seen)

    def _block(self, worker: int, start: int, pages: int) -> tuple[np.ndarray, np.ndarray]:
        if (key := (worker, start)) not in self._mapped:
            memory = mmap.mmap(self._files[worker], pages * _PAGE, offset=start * _PAGE)
            self._mapped[key] = np.frombuffer(memory, "uint8")
        return self._mapped[key][:_PAGE].view("int32"), self._mapped[key][_PAGE:]


def share_memory(workers: ProcessGroup, own_host: str) -> SharedMemory | None:
    """None unless all workers have one address, run on Linux, and may open each other's files."""
    name, files = f"instep-{secrets.token_hex(16)}", []
    with contextlib.ExitStack() as unless_kept:
        path = None
        if (own := nameless_file(name)) >= 0:
            unless_kept.callback(os.close, own)
            path = path_of(own)
        for host, their_path, their_name in workers.gather("the sharing of memory", [own_host, path, name]):
            with contextlib.suppress(OSError):
                if host == own_host and their_path and has_label(their_path, their_name):
                    files.append(os.open(their_path, os.O_RDWR))
                    unless_kept.callback(os.close, files[-1])
        if not all(workers.gather("the sharing of memory", len(files) == workers.count)):
            return None
        unless_kept.pop_all()
    return SharedMemory(files, workers.rank)
