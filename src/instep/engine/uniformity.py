"""Have every worker compile the same program, since JAX pairs their collectives by a fingerprint of it."""

import zlib
from typing import Any

from instep.base.adapters import jax_runtime
from instep.base.adapters.jaxprs import Slot
from instep.base.errors import ClusterError
from instep.cluster.process_group import ProcessGroup
from instep.engine.passes.variation import constant_key
from instep.engine.tracing import Graph


def differing_constants(graph: Graph, workers: ProcessGroup, place: str) -> list[Slot]:
    """The constants in which the workers' traces differ, if they are otherwise alike. All workers must ask."""
    computed = {*graph.inputs, *(slot for operation in graph.operations for slot in operation.outputs)}
    used = dict.fromkeys([*(slot for operation in graph.operations for slot in operation.inputs), *graph.outputs])
    keys = {slot: key for slot in used if slot not in computed and (key := constant_key(slot))}
    told = workers.gather(f"the constants of {place}", [[dtype, list(shape), n] for dtype, shape, n in keys.values()])
    if any([key[:2] for key in theirs] != [key[:2] for key in told[0]] for theirs in told):
        return []
    return [slot for slot, *versions in zip(keys, *told, strict=True) if versions.count(versions[0]) < len(versions)]


def check_programs(workers: ProcessGroup, platform: str, name: str, jitted: Any, *arguments: Any) -> None:
    """Raise on every worker where their programs would wait for each other for ever."""
    if workers.count == 1 or not jax_runtime.needs_equal_programs(platform):
        return
    digests = workers.gather(f"the program of {name}", zlib.crc32(jitted.lower(*arguments).as_text().encode()))
    if others := [worker for worker, digest in zip(workers.names, digests, strict=True) if digest != digests[0]]:
        raise ClusterError(
            f"{others[0]} has compiled {name} differently from {workers.names[0]}, and JAX cannot join unequal "
            "programs. The code depends on something of a worker's own, such as its index, a random number or "
            "statistics of its data. Make that the same on every worker, or pass it in as an array."
        )
