"""The cluster of a job that Open MPI's `mpirun` has started. Only its variables are used, and no MPI library."""

import contextlib
import functools
import os
import socket
import time
import zlib

from instep.cluster import links, progress
from instep.cluster.resolvers import ClusterResolver, number_in
from instep.cluster.spec import Address, ClusterSpec
from instep.cluster.wire import Wire
from instep.errors import ClusterError, InputError

_REPAIR = "Start the program with mpirun, and do not clear its variables."


class OpenMPIClusterResolver(ClusterResolver):
    """One worker for each rank. `mpirun` lists no hosts, so the ranks tell rank 0 where they are."""

    origin = "Open MPI"
    task_type = "worker"
    shares_cores = shares_gpus = True

    def __init__(self) -> None:
        self._size, self.task_id = (number_in(f"OMPI_COMM_WORLD_{name}", _REPAIR) for name in ("SIZE", "RANK"))
        if self.task_id >= self._size:
            raise InputError(f"OMPI_COMM_WORLD_RANK is {self.task_id}, and there are {self._size} rank(s). {_REPAIR}")
        is_local = number_in("OMPI_COMM_WORLD_LOCAL_SIZE", _REPAIR, 0) == self._size or self._size == 1
        host = "127.0.0.1" if is_local else os.environ.get("MASTER_ADDR")
        if not host:
            raise InputError(
                f"mpirun has started {self._size} ranks on several hosts, and does not say where rank 0 is. Add "
                "-x MASTER_ADDR=HOST to mpirun, with the first host's name or address."
            )
        self._job = os.environ.get("PMIX_NAMESPACE", "")
        self._meeting = Address(
            host, number_in("MASTER_PORT", "Unset it.", links.port_of_job(zlib.crc32(self._job.encode())))
        )

    def cluster_spec(self) -> ClusterSpec:
        assert self.task_id is not None
        return ClusterSpec({"worker": _meet(self._meeting, self._job, self.task_id, self._size)})


@functools.cache
def _meet(meeting: Address, job: str, rank: int, size: int) -> list[str]:
    deadline = time.monotonic() + links.START_TIMEOUT_SECONDS
    with progress.waiting():
        addresses = _report(meeting, job, rank, deadline) if rank else _collect(meeting, job, size, deadline)
    if absent := [str(rank) for rank in range(size) if str(rank) not in addresses]:
        raise ClusterError(
            f"Rank {', '.join(absent[:1] if rank else absent)} did not come to {meeting} within "
            f"{links.START_TIMEOUT_SECONDS:g} s. MASTER_ADDR must be rank 0's host, and every rank must create the "
            "strategy. -x MASTER_PORT=N chooses another port."
        )
    return [addresses[str(rank)] for rank in range(size)]


def _collect(meeting: Address, job: str, size: int, deadline: float) -> dict[str, str]:
    addresses, wires = {"0": str(meeting)}, []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(links.listen([meeting], 0, "rank 0"))
        listener.settimeout(1)
        while len(addresses) < size and time.monotonic() < deadline:
            with contextlib.suppress(OSError, TypeError, ValueError):
                wire = Wire(stack.enter_context(listener.accept()[0]))
                theirs, rank, address = wire.receive(2)
                if theirs == job and 0 < rank < size:
                    addresses[str(rank)] = address
                    wires.append(wire)
        listener.close()
        for wire in wires if len(addresses) == size else ():
            wire.send(addresses)
    return addresses


def _report(meeting: Address, job: str, rank: int, deadline: float) -> dict[str, str]:
    while time.monotonic() < deadline:
        if (link := links.dial(meeting)) is not None:
            host = links.host_of(link.getsockname())
            # The port stays taken until all have one, so that no two ranks get the same.
            with (
                link,
                socket.create_server((host.strip("[]"), 0), family=link.family) as own,
                contextlib.suppress(OSError),
            ):
                wire = Wire(link)
                wire.send([job, rank, f"{meeting.host if links.is_loopback(host) else host}:{own.getsockname()[1]}"])
                return dict(wire.receive(deadline - time.monotonic()) or {})
        time.sleep(0.05)
    return {}
