"""Have every worker compile the same program, since JAX pairs their collectives by a fingerprint of it."""

import zlib
from typing import Any

from instep.adapters import jax_runtime
from instep.adapters.jaxprs import Slot
from instep.cluster.peers import Peers
from instep.compiler.tracing import Graph
from instep.compiler.variation import constant_key
from instep.errors import ClusterError


def differing_constants(graph: Graph, peers: Peers, place: str) -> list[Slot]:
    """The constants in which the workers' traces differ, if they are otherwise alike. All workers must ask."""
    computed = {*graph.inputs, *(slot for operation in graph.operations for slot in operation.outputs)}
    used = dict.fromkeys([*(slot for operation in graph.operations for slot in operation.inputs), *graph.outputs])
    keys = {slot: key for slot in used if slot not in computed and (key := constant_key(slot))}
    told = peers.gather(f"the constants of {place}", [[dtype, list(shape), n] for dtype, shape, n in keys.values()])
    if any([key[:2] for key in theirs] != [key[:2] for key in told[0]] for theirs in told):
        return []
    return [slot for slot, *versions in zip(keys, *told, strict=True) if versions.count(versions[0]) < len(versions)]


def check_programs(peers: Peers, platform: str, name: str, jitted: Any, *arguments: Any) -> None:
    """Raise on every worker where their programs would wait for each other for ever."""
    if peers.count == 1 or not jax_runtime.needs_equal_programs(platform):
        return
    digests = peers.gather(f"the program of {name}", zlib.crc32(jitted.lower(*arguments).as_text().encode()))
    if others := [worker for worker, digest in zip(peers.names, digests, strict=True) if digest != digests[0]]:
        raise ClusterError(
            f"{others[0]} has compiled {name} differently from {peers.names[0]}, and JAX cannot join unequal programs. "
            "The code depends on something of a worker's own, such as its index, a random number or statistics of its "
            "data. Make that the same on every worker, or pass it in as an array."
        )
