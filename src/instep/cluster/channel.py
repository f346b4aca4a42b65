"""Ordered messages between the workers' hosts, beside the devices' own collectives."""

import collections
import contextlib
import itertools
import math
import os
import selectors
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from instep.base.errors import ClusterError, PeerError
from instep.cluster.wire import Wire

GONE = "gone"  # the kind of the message that stands for a closed connection
_MAIL, _LAST = "mail", -1  # the kind of a `Mailbox`'s messages, and the tag of its last


class Message(NamedTuple):
    kind: str
    body: Any = None
    data: bytes = b""


class Channel:
    """An inbox for each other worker, filled by one thread so that sending never waits on a busy worker.

    That thread shows each message to `on_arrival`, which says whether it is to go in.
    """

    def __init__(self, links: Mapping[int, Wire], on_arrival: Callable[[int, Message], bool]) -> None:
        self._links = dict(links)
        for link in links.values():
            link.decoder.longest = math.inf  # Whole weights travel here.
        self._inboxes: dict[int, collections.deque[Message]] = {rank: collections.deque() for rank in links}
        self._arrived = threading.Condition()
        self._on_arrival = on_arrival
        self._boxes: dict[int, Mailbox] = {}
        self._gone: set[int] = set()
        self._numbers = itertools.count()
        # A forked data loader must not keep a dead worker's connections open.
        os.register_at_fork(after_in_child=self._close)
        threading.Thread(target=self._receive, name="instep-channel", daemon=True).start()

    def send(self, message: Message, to: Iterable[int] | None = None) -> None:
        """Send `to` some workers, or to every other. One that has gone shows as GONE in its inbox."""
        for rank in self._links if to is None else to:
            with contextlib.suppress(OSError):
                self._links[rank].send([message.kind, message.body], message.data)

    def peek(self, rank: int, timeout: float | None = None) -> Message | None:
        """Wait for a worker's next message and leave it in the inbox. None means that the time ran out."""
        inbox = self._inboxes[rank]
        with self._arrived:
            return inbox[0] if self._arrived.wait_for(lambda: inbox, timeout) else None

    def drop(self, rank: int) -> None:
        """Discard the message that `peek` returned. GONE stays for ever."""
        if self._inboxes[rank][0].kind != GONE:
            self._inboxes[rank].popleft()

    def open_mailbox(self, names: Sequence[str], rank: int, timeout: float | None) -> "Mailbox":
        """It takes mail from now on."""
        box = Mailbox(self, next(self._numbers), names, rank, timeout)
        self._boxes[box.number] = box
        return box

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
        if message.kind == _MAIL:
            if (box := self._boxes.get(message.body[0])) is not None:
                box.take_in((rank, message.body[1]), (message.body[2], message.data))
            return
        if message.kind == GONE:
            self._gone.add(rank)
            for box in list(self._boxes.values()):
                box.take_in((rank, _LAST), (None, b""))
        if not self._on_arrival(rank, message):
            return
        with self._arrived:
            self._inboxes[rank].append(message)
            self._arrived.notify_all()

    def _close(self) -> None:
        for link in self._links.values():
            link.close()


class Mailbox:
    """Tagged messages beside the rounds, which any thread may post and collect.

    `addresses` must first get the `number` of each worker's box.
    """

    def __init__(self, channel: Channel, number: int, names: Sequence[str], rank: int, timeout: float | None) -> None:
        self._channel, self.number, self._names, self._timeout = channel, number, names, timeout
        self.rank, self.count = rank, len(names)
        self.addresses: Sequence[int] = ()
        self._mail: dict[tuple[int, int], tuple[Any, bytes]] = {}
        self._arrived, self._is_open = threading.Condition(), True

    def post(self, rank: int, tag: int, value: Any, data: bytes = b"") -> None:
        """`value` is JSON. A box that is closed drops it."""
        with contextlib.suppress(OSError):
            self._channel._links[rank].send([_MAIL, [self.addresses[rank], tag, value]], data)

    def collect(self, rank: int, tag: int, error_of: Callable[[Any], Exception]) -> tuple[Any, bytes]:
        """Wait for a message. If its sender has closed its box first, raise the `error_of` its reason."""
        gone, name = self._channel._gone, self._names[rank]

        def is_settled() -> bool:
            return (rank, tag) in self._mail or (rank, _LAST) in self._mail or rank in gone or not self._is_open

        with self._arrived:
            if not self._arrived.wait_for(is_settled, self._timeout):
                raise ClusterError(
                    f"{name} did not send its part of the data within {self._timeout:g} s. See what it is doing, or "
                    "raise CommunicationOptions(timeout_seconds=...)."
                )
            if (rank, tag) in self._mail:
                return self._mail.pop((rank, tag))
            if (reason := self._mail.get((rank, _LAST), [None])[0]) is not None:
                raise error_of(reason)
        if rank in gone:
            raise PeerError(f"{name} has gone. Its own output has the cause.")
        raise ClusterError(f"{name} has come to the end of its data, and this worker has not. Give all the same data.")

    def take_in(self, key: tuple[int, int], message: tuple[Any, bytes]) -> None:
        """Keep what has come from a rank, with a tag."""
        with self._arrived:
            self._mail.setdefault(key, message)
            self._arrived.notify_all()

    def close(self, reason: Any = None) -> None:
        """End any wait, here and for this worker."""
        with self._arrived:
            was_open, self._is_open = self._is_open, False
            self._arrived.notify_all()
        self._channel._boxes.pop(self.number, None)
        for rank in self._channel._links if was_open and self.addresses else ():
            # The collector of garbage may close it, in a thread that is in the middle of sending.
            threading.Thread(target=self.post, args=(rank, _LAST, reason), daemon=True).start()
