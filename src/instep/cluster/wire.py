"""Lines of JSON on a socket, where no read waits longer than it was told to."""

import json
import selectors
import socket
import time
from typing import Any

_LONGEST_LINE = 2**22


class Wire:
    """Both methods raise OSError once the other end has gone, or if it speaks another language."""

    def __init__(self, link: socket.socket) -> None:
        self.link = link
        self._unread = b""

    def send(self, value: Any) -> None:
        self.link.sendall(json.dumps(value).encode() + b"\n")

    def receive(self, seconds: float) -> Any:
        """The next value, or None if it has not come in that time."""
        deadline = time.monotonic() + seconds
        with selectors.PollSelector() as selector:
            selector.register(self.link, selectors.EVENT_READ)
            while b"\n" not in self._unread:
                if not selector.select(deadline - time.monotonic()):
                    return None
                data = self.link.recv(2**16)
                if not data or len(self._unread) > _LONGEST_LINE:
                    raise ConnectionError("the connection closed")
                self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        try:
            return json.loads(line)
        except ValueError:
            raise ConnectionError("the other end is not instep") from None
