"""A process that has loaded the libraries, and forks a worker when one is needed. It never touches a device."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from instep.base.processes import status_of
from instep.cluster import keys, resources

FLAG = "--spare"
_NAMES = ("create_strategy", "callbacks", "function", "Checkpoint", "data")
_PID = struct.Struct("q")
_SET_SUBREAPER, _GET_SUBREAPER = 36, 37
_LOADING_SECONDS = 60.0


class Spare:
    """The launcher's end."""

    def __init__(
        self, command: Sequence[str], environment: Mapping[str, str], cores: Sequence[int], program: Sequence[str]
    ) -> None:
        """`environment` is that in which the script imports the libraries."""
        self._link, far_end = socket.socketpair()
        self._is_ready = self._is_closed = False
        with far_end:
            self._popen = subprocess.Popen(
                [*command, FLAG, json.dumps([far_end.fileno(), cores]), " " * len(os.fsencode(" ".join(program)))],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,
            )

    @property
    def has_ended(self) -> bool:
        return self._popen.poll() is not None

    @property
    def was_killed(self) -> bool:
        """From outside."""
        return not self._is_closed and self._popen.poll() == -signal.SIGKILL

    def is_loading(self, seconds: float = 0) -> bool:
        """After waiting so long for it."""
        if not (self._is_ready or self._is_closed) and select.select([self._link], [], [], seconds)[0]:
            self._is_ready = bool(self._link.recv(1))
            return False
        return not (self._is_ready or self._is_closed)

    def fork(self, descriptors: Sequence[int]) -> int | None:
        """A child of this process, whose first files are these. None if there is none to be had."""
        with contextlib.suppress(OSError, struct.error), _adopting():
            self._link.settimeout(_LOADING_SECONDS / 6)
            if not self.is_loading(_LOADING_SECONDS) and self._is_ready:
                socket.send_fds(self._link, [b"!"], descriptors)
                # The worker answers, and so does the spare, once the process between the two has gone.
                return max(_PID.unpack(self._link.recv(_PID.size))[0] for _ in range(2)) or None
        self.close()
        return None

    def close(self) -> None:
        self._is_closed = True
        self._popen.kill()
        self._popen.wait()
        self._link.close()


@contextlib.contextmanager
def _adopting() -> Iterator[None]:
    """A block in which an orphan becomes this process's child, so that a worker does not depend on the spare."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    if prctl(_SET_SUBREAPER, 1, 0, 0, 0):
        raise OSError("the system does not allow it")
    try:
        yield
    finally:
        prctl(_SET_SUBREAPER, before.value, 0, 0, 0)


def serve(arguments: str) -> tuple[list[int], dict[str, str]]:
    """Be the spare. It returns in each worker, with its files and the variables that the libraries have set."""
    descriptor, cores = json.loads(arguments)
    if cores:
        os.sched_setaffinity(0, cores)
    before, link = dict(os.environ), socket.socket(fileno=descriptor)
    _load()
    added = {name: value for name, value in os.environ.items() if before.get(name) != value}
    with link, contextlib.suppress(OSError):
        link.send(b"!")
        while descriptors := socket.recv_fds(link, 1, 16)[1]:
            if not (between := os.fork()):
                if os.fork():
                    os._exit(0)
                os.setsid()
                link.send(_PID.pack(os.getpid()))
                return descriptors, added
            os.waitpid(between, 0)
            link.send(_PID.pack(0))
            for own in descriptors:
                os.close(own)
    os._exit(0)


def show_as(words: Sequence[str]) -> None:
    """Have `ps` show a worker's own command, in the room that the spare's took."""
    room = status.arguments if (status := status_of("self")) else range(0)
    if 0 < len(text := os.fsencode("\0".join(words))) < len(room):
        ctypes.memmove(room.start, text.ljust(len(room), b"\0"), len(room))


def _load() -> None:
    package: Any = sys.modules["instep"]
    for name in _NAMES:
        getattr(package, name)
    for module in ("orbax.checkpoint", "numpy.random", "encodings.idna"):
        importlib.import_module(module)
    importlib.import_module("instep.base.adapters.jax_runtime").load_lowering()
    resources.has_cuda_plugin()
    for is_server in (False, True):
        keys.tls_context(keys.job_key(), is_server)
    gc.freeze()  # The collector would write to each page, which each worker would then have to copy.
