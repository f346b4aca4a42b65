"""Keep other machines away from gloo's port, which asks for no key and stays open for as long as the worker lives.

Linux lets any process put a packet filter on its own sockets. This one looks at the sender's address.
"""

import contextlib
import ctypes
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterable, Iterator

from instep.base.frames import warn
from instep.cluster import network

_ATTACH_FILTER = 26
_LOAD_WORD, _SKIP_UNLESS_EQUAL, _RETURN = 0x20, 0x15, 0x06  # classic BPF
_IP_HEADER, _SENDER = 2**32 - 0x100000, {socket.AF_INET: 12, socket.AF_INET6: 8}
_INSTRUCTION = struct.Struct("HBBI")


@contextlib.contextmanager
def admitting(own_ip: str, senders: Iterable[str]) -> Iterator[None]:
    """The ports that the block opens on `own_ip` answer only those addresses."""
    if sys.platform != "linux" or network.is_loopback(own_ip):
        yield
        return
    earlier = {server.getsockname() for server in _servers(own_ip)}
    yield
    code = _program(network.family(own_ip), senders)
    memory = ctypes.create_string_buffer(code)
    program = struct.pack("HP", len(code) // _INSTRUCTION.size, ctypes.addressof(memory))
    for server in _servers(own_ip):
        try:
            if server.getsockname() not in earlier:
                server.setsockopt(socket.SOL_SOCKET, _ATTACH_FILTER, program)
        except OSError as error:
            warn(f"This system cannot keep gloo's port to the job's hosts ({error.strerror}). Use a firewall for that.")


def _servers(ip: str) -> Iterator[socket.socket]:
    """This process's sockets that listen there, each on loan until the next."""
    for name in os.listdir("/proc/self/fd"):
        try:
            own = socket.socket(fileno=int(name), type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except OSError:  # It is no socket, or has been closed.
            continue
        try:
            is_server = own.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if is_server and own.family == network.family(ip) and own.getsockname()[0] == ip:
                yield own
        finally:
            own.detach()


def _program(family: socket.AddressFamily, senders: Iterable[str]) -> bytes:
    """For each address: compare it word by word, and keep the packet if all are equal. Then drop the packet."""
    code = []
    for ip in sorted({ip for ip in senders if network.family(ip) == family}):
        words = [word for (word,) in struct.iter_unpack("!I", ipaddress.ip_address(ip).packed)]
        for index, word in enumerate(words):
            code.append((_LOAD_WORD, 0, 0, _IP_HEADER + _SENDER[family] + 4 * index))
            code.append((_SKIP_UNLESS_EQUAL, 0, 2 * (len(words) - index) - 1, word))
        code.append((_RETURN, 0, 0, 2**32 - 1))
    return b"".join(_INSTRUCTION.pack(*instruction) for instruction in [*code, (_RETURN, 0, 0, 0)])
