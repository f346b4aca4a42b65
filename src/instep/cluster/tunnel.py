"""Lead every worker to JAX's coordinator, which has neither authentication nor encryption of its own.

The coordinator listens on a Unix socket in a private folder. A worker on another machine gets such a socket too, and
what it sends there travels over TLS. A process of its own does that, at each end: a thread would stop while the program
keeps Python's lock, and JAX would miss the heartbeats.

python -m instep.cluster.tunnel SERVER_FD SOCKET_PATH [CHIEF_ADDRESS] < CREDENTIALS
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator

from instep.cluster import keys, network, transport
from instep.cluster.process_group import ProcessGroup
from instep.cluster.spec import Address
from instep.cluster.wire import Wire

_PLACE = "the start of JAX's coordinator"
_LONGEST_TEMPORARY = 60  # characters. The path of a socket may have 103.
_START_SECONDS = 2.0
_POLL_SECONDS = 0.005


@contextlib.contextmanager
def to_coordinator(workers: ProcessGroup, ips: list[str]) -> Iterator[str]:
    """The path of this worker's socket. After the block, the connections live on and no new one can be made.

    `ips` has each worker's address.
    """
    base, ip = tempfile.gettempdir(), ips[workers.rank]
    with contextlib.ExitStack() as stack:
        folder = tempfile.TemporaryDirectory("", "instep-", base if len(base) <= _LONGEST_TEMPORARY else "/tmp")
        path = os.path.join(stack.enter_context(folder), "jax")
        chiefs = workers.gather(_PLACE, path)[0]
        is_near = ip == ips[0] and os.access(os.path.dirname(chiefs), os.W_OK)
        if not all(workers.gather(_PLACE, is_near)):
            address = None
            if workers.is_chief:
                server = transport.bind(ip, 0, workers.names[0])
                address = str(network.address_of(ip, server.getsockname()[1]))
                stack.enter_context(_process(server, path))
            address = workers.gather(_PLACE, address)[0]
            if not is_near:
                stack.enter_context(_process(socket.create_server(path, family=socket.AF_UNIX), path, address))
        if is_near and not workers.is_chief:
            _await(chiefs)  # JAX would try again only after a second.
        yield chiefs if is_near else path
        workers.gather(_PLACE)


@contextlib.contextmanager
def _process(server: socket.socket, *arguments: str) -> Iterator[None]:
    """It takes connections until its input ends, with the block, and lives until those have ended."""
    command = [sys.executable, "-P", "-m", __name__, str(server.fileno()), *arguments]
    with server:
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, pass_fds=[server.fileno()]
        )
    threading.Thread(target=process.wait, name="instep-tunnel", daemon=True).start()
    assert process.stdin is not None
    with process.stdin:
        process.stdin.write(json.dumps(keys.credentials(keys.job_key())).encode() + b"\n")
        process.stdin.flush()
        yield


def _await(path: str) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def main(descriptor: str, path: str, chief: str | None = None) -> None:
    """Be the chief's end, or else with `chief` a worker's."""
    # A scheduler's signal goes to every process, and the worker needs this one while it saves.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    server, key = socket.socket(fileno=int(descriptor)), keys.job_key()
    keys.credentials(key, json.loads(sys.stdin.buffer.readline()))
    reader = threading.Thread(target=sys.stdin.buffer.read)
    reader.start()
    if chief is None:
        _serve_workers(server, key, path, reader.is_alive)
    else:
        _serve_jax(server, key, Address.parse(chief), reader.is_alive)


def _serve_workers(server: socket.socket, key: str, path: str, is_open: Callable[[], bool]) -> None:
    with transport.Listener(server, key) as listener:
        while is_open():
            if not os.path.exists(path):
                time.sleep(_POLL_SECONDS)
            elif arrival := listener.accept(0.05):
                local = socket.socket(socket.AF_UNIX)
                local.connect_ex(path)  # If that fails, so does the relay, and JAX tries again.
                _relay(local, arrival[0])


def _serve_jax(server: socket.socket, key: str, chief: Address, is_open: Callable[[], bool]) -> None:
    server.settimeout(0.05)
    with server:
        while is_open():
            with contextlib.suppress(TimeoutError):
                local = server.accept()[0]
                wire = transport.dial(chief, [chief], key, "JAX")
                _relay(local, wire) if wire else local.close()


def _relay(local: socket.socket, wire: Wire) -> None:
    """Carry bytes both ways, until either side ends."""

    def outwards() -> None:
        with contextlib.suppress(OSError):
            while data := local.recv(2**16):
                wire.send(None, data)
        with contextlib.suppress(OSError):
            socket.socket.shutdown(wire.link, socket.SHUT_WR)  # `ssl`'s own would go on without TLS.

    def inwards() -> None:
        with contextlib.suppress(OSError):
            while True:
                local.sendall(wire.await_frame().data)
        with contextlib.suppress(OSError):
            local.shutdown(socket.SHUT_RDWR)

    for direction in (outwards, inwards):
        threading.Thread(target=direction).start()


if __name__ == "__main__":
    main(*sys.argv[1:])
