"""TLS connections between holders of the job's key. Every port of instep's own is a `Listener`."""

import collections
import contextlib
import dataclasses
import queue
import selectors
import socket
import ssl
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

from instep.base.errors import InputError
from instep.cluster import keys, network
from instep.cluster.spec import Address
from instep.cluster.wire import Wire

_ATTEMPT_SECONDS = 2.0
_HANDSHAKE_SECONDS = 10.0
_MOST_CALLERS = 128  # that have yet to show the key
# What the caller says of a certificate that is not its own, and what OpenSSL says here of the caller's.
_OTHER_KEY = ("ALERT_UNKNOWN_CA", "ALERT_DECRYPT_ERROR", "ALERT_BAD_CERTIFICATE", "CERTIFICATE_VERIFY_FAILED")


def bind(ip: str, port: int, name: str) -> socket.socket:
    """A socket for the `Listener` of the process called `name`."""
    try:
        return socket.create_server((ip, port), family=network.family(ip), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise InputError(
            f"{name} cannot listen on {network.address_of(ip, port)}: {error.strerror}. "
            "Stop what is using that port, check that no two processes have the same task index, or choose another."
        ) from None


def dial(
    address: Address, job: Sequence[Address], key: str, greeting: Any, seconds: float = _HANDSHAKE_SECONDS
) -> Wire | None:
    """A connection on which the JSON `greeting` has been sent, or None if nobody answers yet."""
    for ip in network.locate(address.host, job):
        with contextlib.suppress(OSError), contextlib.ExitStack() as unless_kept:
            plain = unless_kept.enter_context(
                socket.create_connection((ip, address.port), min(seconds, _ATTEMPT_SECONDS))
            )
            _tune(plain)
            plain.settimeout(seconds)
            try:
                wire = Wire(unless_kept.enter_context(keys.tls_context(key, False).wrap_socket(plain)))
            except ssl.SSLCertVerificationError:
                raise InputError(f"The process at {address} has another key. {keys.how_to_share()}") from None
            wire.send(greeting, seconds=seconds)
            unless_kept.pop_all()
            return wire
    return None


@dataclasses.dataclass(eq=False)
class _Caller:
    link: ssl.SSLSocket
    ip: str
    deadline: float
    has_spoken: bool = False
    wire: Wire | None = None  # once it has shown the key


class Listener:
    """A thread takes all callers through the handshake side by side, so none of them can hold up another."""

    def __init__(self, server: socket.socket, key: str) -> None:
        self.address = network.address_of(*server.getsockname()[:2])
        self.refusal = ""  # a sentence about a caller with another key, if there has been one
        self._server, self._context = server, keys.tls_context(key, True)
        self._callers: list[_Caller] = []  # the oldest first
        self._admitted: queue.SimpleQueue[tuple[Wire, Any]] = queue.SimpleQueue()
        self._closing, self._closed = socket.socketpair()
        self._selector = selectors.DefaultSelector()
        server.setblocking(False)
        for source in (server, self._closed):
            self._selector.register(source, selectors.EVENT_READ)
        self._thread = threading.Thread(target=self._serve, name="instep-listener", daemon=True)
        self._thread.start()

    def __enter__(self) -> "Listener":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def accept(self, seconds: float) -> tuple[Wire, Any] | None:
        """The next holder of the key and its greeting, or None if there is none in that time."""
        try:
            return self._admitted.get(timeout=seconds)
        except queue.Empty:
            return None

    def close(self) -> None:
        """Close the port, and the connections that `accept` has not handed out."""
        if self._thread.is_alive():
            self._closing.send(b"!")
            self._thread.join()
        while arrival := self.accept(0):
            arrival[0].close()
        for own in (*(caller.link for caller in self._callers), self._server, self._closing, self._closed):
            own.close()
        self._selector.close()

    def _serve(self) -> None:
        while True:
            for ready, _ in self._selector.select(1):
                if ready.fileobj is self._closed:
                    return
                if ready.fileobj is self._server:
                    self._take_call()
                elif ready.data in self._callers:
                    self._advance(ready.data)
            while self._callers and self._callers[0].deadline < time.monotonic():
                self._forget(self._callers[0]).close()

    def _take_call(self) -> None:
        with contextlib.suppress(OSError):  # The caller may have gone already.
            plain, (ip, *_) = self._server.accept()
            with plain:
                _tune(plain)
                plain.setblocking(False)
                link = self._context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False)
            self._callers.append(caller := _Caller(link, ip, time.monotonic() + _HANDSHAKE_SECONDS))
            self._selector.register(link, selectors.EVENT_READ, caller)
        if len(self._callers) > _MOST_CALLERS:
            # A flood pushes out its own connections: the oldest silent one from the busiest address goes.
            calls = collections.Counter(own.ip for own in self._callers)
            self._forget(max(self._callers[:-1], key=lambda own: (calls[own.ip], not own.has_spoken))).close()

    def _advance(self, caller: _Caller) -> None:
        caller.has_spoken = True
        try:
            if caller.wire is None:
                caller.link.do_handshake()
                caller.wire = Wire(caller.link)
            greeting = caller.wire.receive_frame(0)
        except (ssl.SSLWantReadError, ssl.SSLWantWriteError):  # A handshake is smaller than any socket's buffer.
            return
        except OSError as error:
            if str(getattr(error, "reason", "")).endswith(_OTHER_KEY) and not self.refusal:
                self.refusal = f"A process at {caller.ip} was refused, since it has another key. {keys.how_to_share()}"
                with contextlib.suppress(OSError):
                    print(f"instep: {self.refusal}", file=sys.stderr, flush=True)
            self._forget(caller).close()
            return
        if greeting is not None:
            self._forget(caller)
            self._admitted.put((caller.wire, greeting.value))

    def _forget(self, caller: _Caller) -> socket.socket:
        self._callers.remove(caller)
        self._selector.unregister(caller.link)
        return caller.link


def _tune(link: socket.socket) -> None:
    """Send at once, and notice within a minute that the other machine or the way to it has gone."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 60_000}.items():
        if hasattr(socket, option):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
