"""The address and the variables that a worker starts with."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence

from instep.cluster import links
from instep.cluster.heap import allocator_settings
from instep.cluster.spec import Address

LOOPBACK = "127.0.0.1"
MAX_WORKERS = 256  # on one machine


@contextlib.contextmanager
def reserved_address(host: str = LOOPBACK) -> Iterator[str]:
    """A free port. On Linux it stays bound, though not listening, so that only the worker can take it."""
    with socket.socket(links.family(host)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((host.strip("[]") if links.is_loopback(host) else "", 0))
        address = f"{host}:{holder.getsockname()[1]}"
        if sys.platform != "linux":
            holder.close()
        yield address


def worker_environment(addresses: Sequence[str], index: int, gpus: Sequence[str], cores: int = 1) -> dict[str, str]:
    """This process's environment, as worker `index` of the cluster at `addresses` needs it."""
    config = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
    environment = {**os.environ, "TF_CONFIG": json.dumps(config), "PYTHONUNBUFFERED": "1"}
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        if all(links.is_loopback(Address.parse(address).host) for address in addresses):
            environment.setdefault("NCCL_SOCKET_IFNAME", "lo")
    else:
        environment.update(allocator_settings(cores))
    return environment


def coordinator_environment(workers: int, servers: int, ray_address: str | None) -> dict[str, str]:
    """What tells a ParameterServerStrategy its numbers of processes and its Ray. Nothing listens at these addresses."""
    counts = {"chief": 1, "worker": workers, "ps": servers}
    cluster = {job: [f"{job}-{index}:1" for index in range(count)] for job, count in counts.items()}
    config = {"cluster": cluster, "task": {"type": "chief", "index": 0}}
    return {"TF_CONFIG": json.dumps(config), "RAY_ADDRESS": ray_address or "local"}
