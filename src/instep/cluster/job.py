"""Join this process to its job, once."""

import atexit
import functools
import gc
import os
import random

from instep.base.adapters import jax_runtime
from instep.base.errors import ClusterError, InputError
from instep.cluster import firewall, heap, links, network, program_cache, progress, resources, tunnel
from instep.cluster.data_links import MOST_WORKERS, DataLinks, open_data_links
from instep.cluster.membership import Membership
from instep.cluster.process_group import ConnectedGroup, ProcessGroup
from instep.cluster.resolvers import ClusterResolver
from instep.cluster.shared_memory import SharedMemory, share_memory

import jax

_joined: dict[Membership, ConnectedGroup] = {}
_memory: SharedMemory | None = None
_links: DataLinks | None = None
jax_runtime.follow_compilations(progress.change_slow_work)
jax_runtime.compile_deterministically()
resources.limit_threads()


def join(resolver: ClusterResolver, timeout: float | None = None) -> ProcessGroup:
    """Connect to any other workers and start JAX across them. `timeout` bounds each wait on another worker's host."""
    if (members := Membership.resolve(resolver)) is None:
        return ProcessGroup()
    if members not in _joined:
        if _joined:
            raise ClusterError("This process already belongs to another cluster. Start a new process for each cluster.")
        _joined[members] = _start(members, timeout or links.START_TIMEOUT_SECONDS)
    _joined[members].timeout = timeout
    return _joined[members]


@functools.cache
def prepare() -> None:
    """Have this process keep its compiled programs, and tidy its memory after each."""
    if not resources.has_accelerators():
        heap.keep_freed_memory()
    jax_runtime.after_large_compilations(heap.tidy)
    if not jax_runtime.has_cache_settings() and (folder := program_cache.own_folder()):
        cache = program_cache.ProgramCache(folder, jax.process_index)
        jax_runtime.cache_programs(str(folder), cache.get, cache.put)


def shared_memory() -> SharedMemory | None:
    """That of the workers, if they are all on this machine."""
    return _memory


def data_links() -> DataLinks | None:
    """Those between workers that have one CPU device each and share no memory."""
    return _links


@functools.cache
def stage_links(columns: tuple[tuple[int, ...], ...]) -> DataLinks:
    """Those between the workers that share one of the `columns`. The first time, all workers must ask."""
    ((members, group),) = _joined.items()
    peers = sorted({rank for column in columns if group.rank in column for rank in column})
    return _links or open_data_links(members, group, group.timeout or links.START_TIMEOUT_SECONDS, peers)


def workers() -> ProcessGroup:
    """The workers of the job that this process has joined, or else this process alone."""
    return next(iter(_joined.values()), None) or ProcessGroup()


def _start(members: Membership, timeout: float) -> ConnectedGroup:
    global _memory, _links
    if jax_runtime.devices_are_in_use():
        raise ClusterError(
            "The cluster cannot start, because this process has already used its devices: making a Keras model, layer, "
            "optimizer or metric, a JAX array or another strategy does that. Create the multi-worker strategy first, "
            "straight after the imports."
        )
    ip, wires = links.connect(members, timeout)
    callers = [wire.link.getpeername()[0] for wire in wires.values()]
    workers = ConnectedGroup(members.names, members.rank, wires)
    workers.timeout = timeout

    told = workers.gather("the start of the cluster", [ip, random.getstate() if workers.is_chief else None])
    ips, (version, words, gaussian) = [theirs[0] for theirs in told], told[0][1]
    # Keras draws every seed that it is not given from this generator, so the workers build the same model.
    random.setstate((version, tuple(words), gaussian))
    with workers.joint_work(), progress.waiting():
        if other := next((theirs for theirs in ips if network.family(theirs) != network.family(ip)), None):
            raise InputError(
                f"This worker is at {ip} and another at {other}, and collectives cannot mix IPv4 and IPv6. List the "
                "workers by addresses of one kind."
            )
        if all(map(network.is_loopback, ips)):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        cores, gpus = members.shares
        resources.divide_machine(workers, cores, jax_runtime.own_gpu_choice() if gpus else None)
        prepare()
        _memory = share_memory(workers, ip)
        # A machine with several addresses may call from another than the one that it listens on.
        sources = workers.gather("the routes", {theirs: network.source_towards(theirs) for theirs in set(ips)})
        senders = [*ips, *callers, *filter(None, (theirs[ip] for theirs in sources))]
        with tunnel.to_coordinator(workers, ips) as path:
            guard = functools.partial(firewall.admitting, ip, senders)
            jax_runtime.start_runtime(coordinator=path, ip=ip, worker=workers.rank, workers=workers.count, guard=guard)
        # A TPU slice numbers its hosts by their cables, whatever the order of the tasks.
        indices = workers.gather("the numbering of the devices", jax_runtime.process_indices())
        workers.ranks = {own: rank for rank, theirs in enumerate(indices) for own in theirs.items()}
        has_one_cpu_each = jax.default_backend() == "cpu" and jax.device_count() == workers.count
        if _memory is None and has_one_cpu_each and workers.count <= MOST_WORKERS:
            _links = open_data_links(members, workers, timeout)
    atexit.register(workers.leave)
    gc.freeze()  # There is no model yet. Tracing one would have the collector walk all of JAX and Keras, many times.
    progress.now.spans_workers = True
    return workers
