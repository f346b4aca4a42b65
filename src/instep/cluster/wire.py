"""Frames on a socket. A frame is JSON and raw bytes, so reading one never runs code."""

import json
import math
import select
import socket
import ssl
import struct
import threading
import time
from typing import Any, NamedTuple

LONGEST_FRAME = 2**22
_SIZES = struct.Struct("!QQ")  # of the JSON, and of the bytes
_PIECE = 2**16  # more than a record of TLS, so that OpenSSL keeps nothing back
_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Frame(NamedTuple):
    value: Any
    data: bytes


class Decoder:
    """Cuts a stream into frames. It holds only what has come, whatever size a frame claims."""

    def __init__(self, longest: float = LONGEST_FRAME) -> None:
        self.longest = longest
        self._unread = bytearray()

    def feed(self, data: bytes) -> None:
        self._unread += data

    def take(self) -> Frame | None:
        """The next frame, if all of it has come."""
        if len(self._unread) < _SIZES.size:
            return None
        text, data = _SIZES.unpack_from(self._unread)
        if text + data > self.longest:
            raise ConnectionError("the other end has sent too long a frame")
        middle, end = _SIZES.size + text, _SIZES.size + text + data
        if len(self._unread) < end:
            return None
        try:
            with memoryview(self._unread) as view:
                frame = Frame(json.loads(bytes(view[_SIZES.size : middle])), bytes(view[middle:end]))
        except (ValueError, RecursionError):
            raise ConnectionError("the other end is not instep") from None
        del self._unread[:end]
        return frame


class Wire:
    """One thread may receive while others send. Each raises OSError once the other end has gone, or sends nonsense."""

    def __init__(self, link: socket.socket, longest: float = LONGEST_FRAME) -> None:
        link.setblocking(False)
        self.link, self.decoder = link, Decoder(longest)
        # OpenSSL's state is for one thread at a time, so a thread never waits for the socket while it uses that.
        self._using, self._sending = threading.Lock(), threading.Lock()

    def send(self, value: Any, data: bytes = b"", seconds: float = math.inf) -> None:
        """Raises TimeoutError if the other end has not taken it in that time."""
        text, deadline = json.dumps(value).encode(), time.monotonic() + seconds
        head = _SIZES.pack(len(text), len(data)) + text
        with self._sending:
            for part in [head + data] if len(data) < _PIECE else [head, data]:
                unsent = memoryview(part)
                while unsent:
                    try:
                        with self._using:
                            unsent = unsent[self.link.send(unsent) :]
                    except _NOT_NOW:
                        if not self._await(select.POLLOUT, deadline):
                            raise TimeoutError("the other end does not read") from None

    def receive(self, seconds: float) -> Any:
        """The next frame's value, or None if it has not come in that time."""
        frame = self.receive_frame(seconds)
        return frame and frame.value

    def await_frame(self) -> Frame:
        """The next frame, however long it takes."""
        frame = self.receive_frame(math.inf)
        assert frame is not None
        return frame

    def receive_frame(self, seconds: float) -> Frame | None:
        """What has come beyond it is in `decoder`, or else shows on the socket."""
        deadline = time.monotonic() + seconds
        while (frame := self.decoder.take()) is None:
            try:
                with self._using:
                    data = self.link.recv(_PIECE)
            except _NOT_NOW:
                if seconds > 0 and self._await(select.POLLIN, deadline):
                    continue
                return None
            if not data:
                raise ConnectionError("the connection closed")
            self.decoder.feed(data)
        return frame

    def close(self) -> None:
        self.link.close()

    def _await(self, event: int, deadline: float) -> bool:
        if self.link.fileno() < 0:
            raise ConnectionError("the connection closed")
        poll = select.poll()
        poll.register(self.link, event)
        while (left := deadline - time.monotonic()) > 0:
            if poll.poll(1000 * min(left, 3600)):
                return True
        return False
