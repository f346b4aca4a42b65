"""Sum arrays over the workers of one machine through shared memory.

Each replica leaves its parts there, and the replicas swap tickets in an ordinary collective. So XLA orders the sum
among its other collectives, and a lost worker shows as it does in any of them.
"""

import ctypes
import functools
import itertools
import json
from collections.abc import Callable, Sequence

from instep.base.adapters.jax_lowerings import on_cpu_or
from instep.cluster import job
from instep.cluster.shared_memory import Ticket
from instep.engine.kernels import collectives, handlers
from instep.state.mesh import DeviceMesh

import jax
import jax.numpy as jnp
import numpy as np

LEAVE, COLLECT = "instep_leave_parts", "instep_collect_sums"
SUMMING = "instep shared memory"  # in a profiler's trace
_LEAST_BYTES = 2**15  # Less travels as fast as a ticket.
MOST_REPLICAS = 8  # Each reads every other's parts, whereas a ring's work does not grow with their number.
_FIELDS = len(Ticket._fields)
_Arrays = Sequence[jax.Array]


def sum_parts(parts: _Arrays, mesh: DeviceMesh, stock: Callable[..., _Arrays]) -> _Arrays:
    """Inside `jax.shard_map`, each part's sum over the replicas. `stock(*parts)` computes the same anywhere."""
    is_shared = mesh.platform == "cpu" and mesh.spans_workers and job.shared_memory() is not None
    is_worthwhile = 4 * sum(part.size for part in parts) >= _LEAST_BYTES and mesh.replicas <= MOST_REPLICAS
    if is_shared and is_worthwhile and not mesh.model_axes and all(part.dtype == "float32" for part in parts):
        return on_cpu_or(functools.partial(_through_memory, mesh), stock, parts, [part.shape for part in parts])
    return stock(*parts)


def _through_memory(mesh: DeviceMesh, *parts: jax.Array) -> _Arrays:
    signature = json.dumps([mesh.replicas, *(part.size for part in parts)])
    ticket = jax.ffi.ffi_call(LEAVE, jax.ShapeDtypeStruct((_FIELDS,), "int32"))(*parts, signature=signature)
    replica = mesh.replica_id()
    tickets = collectives.all_sum(mesh, jnp.where(jnp.arange(mesh.replicas)[:, None] == replica, ticket, 0))
    sums = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts]
    return jax.ffi.ffi_call(COLLECT, sums)(tickets, replica.astype("int32"), signature=signature)


def _leave(signature: bytes, addresses: list[int]) -> None:
    (replicas, spans), memory = _read(signature), job.shared_memory()
    assert memory is not None
    ticket, room = memory.take(4 * spans[-1][1], replicas)
    base = room.ctypes.data
    for address, (start, stop) in zip(addresses, spans, strict=False):
        ctypes.memmove(base + 4 * start, address, 4 * (stop - start))
    (ctypes.c_int32 * _FIELDS).from_address(addresses[-1])[:] = list(ticket)


def _collect(signature: bytes, addresses: list[int]) -> None:
    """Every replica adds in one order, so all get the same bits."""
    (replicas, spans), memory = _read(signature), job.shared_memory()
    assert memory is not None
    tickets = [Ticket(*row) for row in (ctypes.c_int32 * _FIELDS * replicas).from_address(addresses[0])]
    with memory.reading(tickets, ctypes.c_int32.from_address(addresses[1]).value) as blocks, np.errstate(all="ignore"):
        first, second, *others = (block.view("float32") for block in blocks)
        for address, (start, stop) in zip(addresses[2:], spans, strict=True):
            if stop > start:
                total = np.frombuffer(memoryview((ctypes.c_float * (stop - start)).from_address(address)), "float32")
                np.add(first[start:stop], second[start:stop], out=total)
                for other in others:
                    total += other[start:stop]


@functools.cache
def _read(signature: bytes) -> tuple[int, list[tuple[int, int]]]:
    """The number of replicas, and where each part starts and stops."""
    replicas, *sizes = json.loads(signature)
    return replicas, list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


handlers.register(LEAVE, jax.profiler.annotate_function(_leave, SUMMING))
handlers.register(COLLECT, jax.profiler.annotate_function(_collect, SUMMING))
