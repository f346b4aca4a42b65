"""Ordered messages between the workers' hosts, beside the devices' own collectives."""

import collections
import contextlib
import math
import os
import selectors
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from instep.cluster.wire import Wire

GONE = "gone"  # the kind of the message that stands for a closed connection


class Message(NamedTuple):
    kind: str
    body: Any = None
    data: bytes = b""


class Channel:
    """An inbox for each other worker, filled by one thread so that sending never waits on a busy worker."""

    def __init__(self, links: Mapping[int, Wire], on_arrival: Callable[[int, Message], None]) -> None:
        self._links = dict(links)
        for link in links.values():
            link.decoder.longest = math.inf  # Whole weights travel here.
        self._inboxes: dict[int, collections.deque[Message]] = {rank: collections.deque() for rank in links}
        self._arrived = threading.Condition()
        self._on_arrival = on_arrival
        # A forked data loader must not keep a dead worker's connections open.
        os.register_at_fork(after_in_child=self._close)
        threading.Thread(target=self._receive, name="instep-channel", daemon=True).start()

    def send(self, message: Message, to: Container[int] | None = None) -> None:
        """Send to every other worker, with the data only `to` some. One that has gone shows as GONE in its inbox."""
        for rank, link in self._links.items():
            with contextlib.suppress(OSError):
                link.send([message.kind, message.body], message.data if to is None or rank in to else b"")

    def peek(self, rank: int, timeout: float | None = None) -> Message | None:
        """Wait for a worker's next message and leave it in the inbox. None means that the time ran out."""
        inbox = self._inboxes[rank]
        with self._arrived:
            return inbox[0] if self._arrived.wait_for(lambda: inbox, timeout) else None

    def drop(self, rank: int) -> None:
        """Discard the message that `peek` returned. GONE stays for ever."""
        if self._inboxes[rank][0].kind != GONE:
            self._inboxes[rank].popleft()

    def _receive(self) -> None:
        selector = selectors.DefaultSelector()
        for rank, link in self._links.items():
            selector.register(link.link, selectors.EVENT_READ, rank)
        ready = list(selector.get_map().values())  # A first message may have come with the greeting.
        while selector.get_map():
            for key in ready or [key for key, _ in selector.select()]:
                link = self._links[key.data]
                try:
                    frame = link.receive_frame(0)
                    while frame is not None:
                        (kind, body), data = frame
                        self._deliver(key.data, Message(kind, body, data))
                        frame = link.decoder.take()
                except OSError:
                    selector.unregister(key.fd)
                    self._deliver(key.data, Message(GONE))
            ready = []

    def _deliver(self, rank: int, message: Message) -> None:
        self._on_arrival(rank, message)
        with self._arrived:
            self._inboxes[rank].append(message)
            self._arrived.notify_all()

    def _close(self) -> None:
        for link in self._links.values():
            link.close()
