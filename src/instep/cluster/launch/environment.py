"""The address and the variables that a worker starts with."""

import contextlib
import json
import os
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from instep.cluster import keys, network
from instep.cluster.heap import allocator_settings

LOOPBACK = "127.0.0.1"
MAX_WORKERS = 256  # on one machine
LAUNCH = "INSTEP_LAUNCH"


class Role(NamedTuple):
    """What a launched process is, if it is no worker."""

    name: str
    variables: Mapping[str, str]


@contextlib.contextmanager
def reserved_address(ip: str = LOOPBACK) -> Iterator[str]:
    """A free port. On Linux it stays bound, though not listening, so that only the worker can take it."""
    with socket.socket(network.family(ip)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((ip, 0))
        address = str(network.address_of(ip, holder.getsockname()[1]))
        if sys.platform != "linux":
            holder.close()
        yield address


def worker_environment(
    addresses: Sequence[str],
    index: int,
    key: str | None,
    gpus: Sequence[str] = (),
    cores: int = 1,
    evaluators: Sequence[str] = (),
) -> dict[str, str]:
    """This process's environment, as worker `index` of the cluster at `addresses` needs it.

    Without a `key` of its own, the job has the user's.
    """
    cluster = {"worker": addresses} | ({"evaluator": evaluators} if evaluators else {})
    config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
    environment = {**os.environ, "TF_CONFIG": json.dumps(config), "PYTHONUNBUFFERED": "1"}
    if key is not None:
        environment[keys.VARIABLE] = key
    if gpus:
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    else:
        environment.update(allocator_settings(cores))
    return environment


def coordinator(workers: int, servers: int, ray_address: str | None) -> Role:
    """What tells a ParameterServerStrategy its numbers of processes and its Ray. Nothing listens at these addresses."""
    counts = {"chief": 1, "worker": workers, "ps": servers}
    cluster = {job: [f"{job}-{index}:1" for index in range(count)] for job, count in counts.items()}
    config = {"cluster": cluster, "task": {"type": "chief", "index": 0}}
    return Role("coordinator", {"TF_CONFIG": json.dumps(config), "RAY_ADDRESS": ray_address or "local"})
