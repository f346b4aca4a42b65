"""Sum arrays over the workers of one machine through shared memory.

Each replica leaves its parts there, and the replicas swap tickets in an ordinary collective. So XLA orders the sum
among its other collectives, and a lost worker shows as it does in any of them.
"""

import ctypes
import functools
import itertools
import json
from collections.abc import Callable, Sequence

from instep.adapters.jax_twins import on_cpu_or
from instep.cluster import job
from instep.cluster.shared_memory import Ticket
from instep.kernels import handlers
from instep.replica.placement import AXIS, Placement

import jax
import jax.numpy as jnp
import numpy as np

LEAVE, COLLECT = "instep_leave_parts", "instep_collect_sums"
SUMMING = "instep shared memory"  # in a profiler's trace
_LEAST_BYTES = 2**15  # Less travels as fast as a ticket.
_MOST_REPLICAS = 8  # Each reads every other's parts, whereas a ring's work does not grow with their number.
_FIELDS = len(Ticket._fields)
_Arrays = Sequence[jax.Array]


def sum_parts(parts: _Arrays, placement: Placement, stock: Callable[..., _Arrays]) -> _Arrays:
    """Inside `jax.shard_map`, each part's sum over the replicas. `stock(*parts)` computes the same anywhere."""
    is_shared = placement.platform == "cpu" and placement.local is not placement and job.shared_memory() is not None
    is_worthwhile = 4 * sum(part.size for part in parts) >= _LEAST_BYTES and placement.replicas <= _MOST_REPLICAS
    if is_shared and is_worthwhile and not placement.is_automatic and all(part.dtype == "float32" for part in parts):
        return on_cpu_or(functools.partial(_through_memory, placement), stock, parts)
    return stock(*parts)


def _through_memory(placement: Placement, *parts: jax.Array) -> _Arrays:
    outline = json.dumps([placement.replicas, *(part.size for part in parts)])
    ticket = jax.ffi.ffi_call(LEAVE, jax.ShapeDtypeStruct((_FIELDS,), "int32"))(*parts, outline=outline)
    replica = jax.lax.axis_index(AXIS)
    tickets = placement.all_sum(jnp.where(jnp.arange(placement.replicas)[:, None] == replica, ticket, 0))
    sums = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in parts]
    return jax.ffi.ffi_call(COLLECT, sums)(tickets, replica.astype("int32"), outline=outline)


def _leave(outline: bytes, addresses: list[int]) -> None:
    (replicas, spans), memory = _read(outline), job.shared_memory()
    assert memory is not None
    ticket, room = memory.take(4 * spans[-1][1], replicas)
    base = room.ctypes.data
    for address, (start, stop) in zip(addresses, spans, strict=False):
        ctypes.memmove(base + 4 * start, address, 4 * (stop - start))
    (ctypes.c_int32 * _FIELDS).from_address(addresses[-1])[:] = list(ticket)


def _collect(outline: bytes, addresses: list[int]) -> None:
    """Every replica adds in one order, so all get the same bits."""
    (replicas, spans), memory = _read(outline), job.shared_memory()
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
def _read(outline: bytes) -> tuple[int, list[tuple[int, int]]]:
    """The number of replicas, and where each part starts and stops."""
    replicas, *sizes = json.loads(outline)
    return replicas, list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


handlers.register(LEAVE, jax.profiler.annotate_function(_leave, SUMMING))
handlers.register(COLLECT, jax.profiler.annotate_function(_collect, SUMMING))
