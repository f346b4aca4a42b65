"""Open one TCP connection between each pair of workers."""

import hashlib
import ipaddress
import select
import socket
import struct
import sys
import time
from collections.abc import Sequence

from instep.cluster import progress
from instep.cluster.membership import Membership
from instep.cluster.spec import Address
from instep.errors import ClusterError, InputError

START_TIMEOUT_SECONDS = 120.0
_HELLO = struct.Struct("!6s16sI")  # a mark, a digest of the cluster, the sender's rank
_MARK = b"instep"
_PATIENCE_SECONDS = 10.0
_ATTEMPT_SECONDS = 2.0


class NeverCame(ClusterError):
    """Some workers did not join."""

    def __init__(self, text: str, ranks: Sequence[int] = ()) -> None:
        super().__init__(text)
        self.ranks = list(ranks)


def connect(members: Membership, timeout: float) -> dict[int, socket.socket]:
    """Dial the workers of lower rank, answer those of higher rank, and name any that stay away."""
    digest = hashlib.sha256(repr(members.addresses).encode()).digest()[:16]
    hello = _HELLO.pack(_MARK, digest, members.rank)
    links: dict[int, socket.socket] = {}
    dialled: dict[socket.socket, int | None] = {}  # open, but yet to say who they are
    strangers = False
    start, warned = time.monotonic(), False
    with listen(members.addresses, members.rank, members.names[members.rank]) as listener, progress.waiting():
        while missing := [rank for rank in range(len(members.names)) if rank != members.rank and rank not in links]:
            waited = time.monotonic() - start
            absent = ", ".join(f"{members.names[rank]} ({members.addresses[rank]})" for rank in missing)
            if waited > timeout:
                for link in (*links.values(), *dialled):
                    link.close()
                raise NeverCame(_never_came(absent, timeout, strangers), missing)
            if waited > _PATIENCE_SECONDS and not warned:
                print(f"instep: waiting up to {timeout:g} s for {absent}", file=sys.stderr, flush=True)
                warned = True
            for rank in missing:
                if rank < members.rank and rank not in dialled.values() and (new := dial(members.addresses[rank])):
                    dialled[new] = rank
                    _greet(new, hello)
            for ready in select.select([listener, *dialled], [], [], 0.05)[0]:
                if ready is listener:
                    new = listener.accept()[0]
                    dialled[new] = None
                    _greet(new, hello)
                    continue
                del dialled[ready]
                mark, their_digest, rank = _read_hello(ready)
                if (mark, their_digest) == (_MARK, digest) and rank in missing and rank not in links:
                    ready.settimeout(None)
                    _tune(ready)
                    links[rank] = ready
                else:
                    strangers |= mark == _MARK
                    ready.close()
                    time.sleep(0.05)
    for link in dialled:
        link.close()
    return links


def host_of(endpoint: tuple[str, int]) -> str:
    """The host of a socket's end, in the form that precedes `:port`."""
    return f"[{endpoint[0]}]" if ":" in endpoint[0] else endpoint[0]


def await_listener(address: Address, seconds: float = 2.0) -> None:
    """Return once something listens there, or the time is up."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        if (link := dial(address)) is not None:
            return link.close()
        time.sleep(0.01)


def free_port(host: str) -> int:
    """A port that nothing on `host` listens on now."""
    with socket.create_server((host.strip("[]"), 0), family=family(host)) as probe:
        return int(probe.getsockname()[1])


def port_of_job(number: int) -> int:
    """The first of 16 ports that other numbers seldom get. They lie below those that Linux hands out by itself."""
    return 16384 + number % 1009 * 16


def family(host: str) -> socket.AddressFamily:
    """IPv6 for such an address, and IPv4 for the rest."""
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_here(host: str) -> bool:
    """Whether the name or the address is this machine's."""
    try:
        return bool(free_port(host))
    except OSError:
        return False


def is_loopback(host: str) -> bool:
    """Whether it is plain from the name that only this machine can reach it."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def listen(addresses: Sequence[Address], rank: int, name: str) -> socket.socket:
    """Listen on the port of one of a job's addresses. A job on loopback stays there."""
    own = addresses[rank]
    # Across machines, the name that others use may belong to a proxy or map to loopback here.
    host = own.host.strip("[]") if all(is_loopback(address.host) for address in addresses) else ""
    try:
        return socket.create_server((host, own.port), family=family(own.host), backlog=len(addresses) + 8)
    except OSError as error:
        raise InputError(
            f"{name} cannot listen on {own}: {error.strerror}. "
            "Stop what is using that port, check that no two processes have the same task index, or choose another."
        ) from None


def dial(address: Address) -> socket.socket | None:
    """A connection, or None if nobody answers yet."""
    link = socket.socket(family(address.host))
    link.settimeout(_ATTEMPT_SECONDS)
    try:
        link.connect((address.host.strip("[]"), address.port))
    except OSError:  # The worker, or its name, may not exist yet.
        link.close()
        return None
    return link


def _tune(link: socket.socket) -> None:
    """Send at once, and notice within a minute that the other machine or the way to it has gone."""
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_NODELAY": 1, "TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_USER_TIMEOUT": 60_000}.items():
        if hasattr(socket, option):
            link.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _greet(link: socket.socket, hello: bytes) -> None:
    link.settimeout(_ATTEMPT_SECONDS)
    try:
        link.sendall(hello)
    except OSError:  # Reading its hello fails next, and drops it.
        return


def _read_hello(link: socket.socket) -> tuple[bytes, bytes, int]:
    try:
        mark, digest, rank = _HELLO.unpack(link.recv(_HELLO.size, socket.MSG_WAITALL))
    except (OSError, struct.error):
        return b"", b"", -1
    return mark, digest, rank


def _never_came(absent: str, timeout: float, strangers: bool) -> str:
    cause = "A worker with another cluster or a repeated task index did answer. " if strangers else ""
    return (
        f'{absent} did not join within {timeout:g} s. {cause}Start every task, with the same "cluster" in TF_CONFIG '
        "and ports that the others can reach. To wait longer, pass CommunicationOptions(timeout_seconds=...)."
    )
