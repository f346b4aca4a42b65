"""The cluster of a job that Open MPI's `mpirun` has started. Only its variables are used, and no MPI library."""

import contextlib
import functools
import os
import socket
import time
import zlib

from instep.base.errors import ClusterError, InputError
from instep.cluster import keys, links, network, progress, transport
from instep.cluster.resolvers import ClusterResolver, number_in
from instep.cluster.spec import Address, ClusterSpec

_REPAIR = "Start the program with mpirun, and do not clear its variables."
_ANSWER_SECONDS = 10.0


class OpenMPIClusterResolver(ClusterResolver):
    """One worker for each rank. `mpirun` lists no hosts, so the ranks tell rank 0 where they are."""

    origin = "Open MPI"
    task_type = "worker"
    shares_cores = True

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
        if (ips := network.resolve(host)) and network.is_loopback(ips[0]) and not network.is_loopback(host):
            raise InputError(
                f"MASTER_ADDR is {host}, which stands for {ips[0]} on this host, where the others cannot reach it. "
                "Give the first host's address on the cluster's network."
            )
        self._job = os.environ.get("PMIX_NAMESPACE", "")
        self._meeting = network.address_of(
            host.strip("[]"), number_in("MASTER_PORT", "Unset it.", network.port_of_job(zlib.crc32(self._job.encode())))
        )

    def cluster_spec(self) -> ClusterSpec:
        assert self.task_id is not None
        return ClusterSpec({"worker": _meet(self._meeting, self._job, self.task_id, self._size)})


@functools.cache
def _meet(meeting: Address, job: str, rank: int, size: int) -> list[str]:
    deadline = time.monotonic() + links.START_TIMEOUT_SECONDS
    with progress.waiting():
        return _report(meeting, job, rank, deadline) if rank else _collect(meeting, job, size, deadline)


def _collect(meeting: Address, job: str, size: int, deadline: float) -> list[str]:
    addresses, wires = {0: str(meeting)}, []
    server = transport.bind(network.own_ip([meeting], 0, links.START_TIMEOUT_SECONDS), meeting.port, "rank 0")
    with contextlib.ExitStack() as stack:
        with server, transport.Listener(server, keys.job_key()) as listener:
            while absent := [str(rank) for rank in range(size) if rank not in addresses]:
                if time.monotonic() > deadline:
                    raise _never_came(", ".join(absent), meeting, listener.refusal)
                if arrival := listener.accept(1):
                    wire, greeting = arrival
                    stack.callback(wire.close)
                    with contextlib.suppress(OSError, TypeError, ValueError):
                        theirs, rank = greeting
                        if theirs == job and 0 < rank < size and (address := wire.receive(_ANSWER_SECONDS)):
                            addresses[rank] = address
                            wires.append(wire)
        everyones = [addresses[rank] for rank in range(size)]
        for wire in wires:
            with contextlib.suppress(OSError):  # The workers' own meeting names a rank that has gone.
                wire.send(everyones, seconds=_ANSWER_SECONDS)
    return everyones


def _report(meeting: Address, job: str, rank: int, deadline: float) -> list[str]:
    key = keys.job_key()
    while time.monotonic() < deadline:
        if (wire := transport.dial(meeting, [meeting], key, [job, rank])) is not None:
            ip = wire.link.getsockname()[0]
            # The port stays taken until all have one, so that no two ranks get the same.
            with wire.link, socket.socket(network.family(ip)) as own, contextlib.suppress(OSError):
                own.bind((ip, 0))
                wire.send(str(network.address_of(ip, own.getsockname()[1])), seconds=_ANSWER_SECONDS)
                if addresses := wire.receive(deadline - time.monotonic()):
                    return list(addresses)
        time.sleep(0.05)
    raise _never_came("0", meeting)


def _never_came(ranks: str, meeting: Address, cause: str = "") -> ClusterError:
    cause = cause or (
        "MASTER_ADDR must be rank 0's host, and every rank must create the strategy. -x MASTER_PORT=N chooses another "
        "port."
    )
    return ClusterError(f"Rank {ranks} did not come to {meeting} within {links.START_TIMEOUT_SECONDS:g} s. {cause}")
