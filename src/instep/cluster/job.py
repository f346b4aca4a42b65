"""Join this process to its job, once."""

import atexit
import functools
import gc
import random

from instep.adapters import jax_runtime
from instep.cluster import heap, links, program_cache, progress, resources
from instep.cluster.membership import Membership
from instep.cluster.peers import ConnectedPeers, Peers
from instep.cluster.resolvers import ClusterResolver
from instep.cluster.shared_memory import SharedMemory, share_memory
from instep.cluster.spec import Address
from instep.errors import ClusterError

import jax

_joined: dict[Membership, ConnectedPeers] = {}
_memory: SharedMemory | None = None
jax_runtime.follow_compilations(progress.change_slow_work)


def join(resolver: ClusterResolver, timeout: float | None = None) -> Peers:
    """Connect to any other workers and start JAX across them. `timeout` bounds each wait on another worker's host."""
    if (members := Membership.resolve(resolver)) is None:
        return Peers()
    if members not in _joined:
        if _joined:
            raise ClusterError("This process already belongs to another cluster. Start a new process for each cluster.")
        _joined[members] = _start(members, timeout or links.START_TIMEOUT_SECONDS)
    _joined[members].timeout = timeout
    return _joined[members]


@functools.cache
def prepare() -> None:
    """Have this process keep its compiled programs, and tidy its memory after each."""
    jax_runtime.after_large_compilations(heap.tidy)
    if not jax_runtime.has_cache_settings() and (folder := program_cache.own_folder()):
        cache = program_cache.ProgramCache(folder, jax.process_index)
        jax_runtime.cache_programs(str(folder), cache.get, cache.put)


def shared_memory() -> SharedMemory | None:
    """That of the workers, if they are all on this machine."""
    return _memory


def peers() -> Peers:
    """The workers of the job that this process has joined, or else this process alone."""
    return next(iter(_joined.values()), None) or Peers()


def _start(members: Membership, timeout: float) -> ConnectedPeers:
    global _memory
    if jax_runtime.devices_are_in_use():
        raise ClusterError(
            "The cluster cannot start, because this process has already used its devices: making a Keras model, layer, "
            "optimizer or metric, a JAX array or another strategy does that. Create the multi-worker strategy first, "
            "straight after the imports."
        )
    sockets = links.connect(members, timeout)
    # A connection that works shows which of this machine's addresses the others can reach.
    # A machine's own name may stand for loopback there, so a connection to another machine comes first.
    own_host = min((links.host_of(sockets[rank].getsockname()) for rank in sorted(sockets)), key=links.is_loopback)
    dialled = own_host if members.rank == 0 else links.host_of(sockets[0].getpeername())
    peers = ConnectedPeers(members.names, members.rank, sockets)
    peers.timeout = timeout

    offer = [own_host, links.free_port(own_host), random.getstate()] if peers.is_chief else None
    offered, port, (version, words, gaussian) = peers.gather("the start of the cluster", offer)[0]
    chief_host = offered if links.is_loopback(dialled) else dialled
    # Keras draws every seed that it is not given from this generator, so the workers build the same model.
    random.setstate((version, tuple(words), gaussian))
    with peers.joint_work(), progress.waiting():
        resources.divide_machine(peers, *members.shares)
        prepare()
        _memory = share_memory(peers, own_host)
        if not peers.is_chief:
            links.await_listener(Address(chief_host, port))  # JAX would try again only after a second.
        jax_runtime.start_runtime(
            coordinator=f"{chief_host}:{port}", own_host=own_host, worker=members.rank, workers=peers.count
        )
    atexit.register(peers.leave)
    gc.freeze()  # There is no model yet. Tracing one would have the collector walk all of JAX and Keras, many times.
    progress.now.spans_workers = True
    return peers
