"""Sum arrays over the workers of one machine through shared memory.

Each replica leaves its parts there, and the replicas swap tickets in an ordinary collective. So XLA orders the sum
among its other collectives, and a lost worker shows as it does in any of them.
"""

import ctypes
import functools
import itertools
import json
from collections.abc import Iterator, Sequence

from instep.cluster import job
from instep.cluster.shared_memory import Ticket
from instep.engine.kernels import collectives, handlers
from instep.engine.kernels.transfers import SUMMING, add_up, array_at, is_in_this_job
from instep.state.mesh import DeviceMesh

import jax
import jax.numpy as jnp

LEAVE, COLLECT = "instep_leave_parts", "instep_collect_sums"
_LEAST_BYTES = 2**15  # Less travels as fast as a ticket.
_MOST_VALUES = 2**21  # at a time, since each is a second copy
_LEAST_IN_PLACE = 2**17  # values of a part whose sum takes its place in memory
MOST_REPLICAS = 8  # Each reads every other's parts, whereas a ring's work does not grow with their number.
_FIELDS = len(Ticket._fields)
_Stretch = tuple[int, int, int]  # which part, from where, and how many values


def serves(mesh: DeviceMesh, parts: Sequence[jax.Array]) -> bool:
    """Whether `sum_parts` can add these up, and is the fastest way."""
    is_shared = is_in_this_job() and mesh.platform == "cpu" and mesh.spans_workers and job.shared_memory() is not None
    is_worthwhile = 4 * sum(part.size for part in parts) >= _LEAST_BYTES and mesh.replicas <= MOST_REPLICAS
    return is_shared and is_worthwhile and not mesh.model_axes and parts[0].dtype in ("float32", "bfloat16")


def sum_parts(mesh: DeviceMesh, parts: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `jax.shard_map`, each part's sum over the replicas."""
    totals, replica = [part.astype("float32") for part in parts], mesh.replica_id().astype("int32")
    tickets = replica
    for stretches in _rounds([part.size for part in parts]):
        signature = json.dumps([mesh.replicas, *(stretch[1:] for stretch in stretches)])
        own = [totals[index] for index, _, _ in stretches]
        leave = jax.ffi.ffi_call(LEAVE, jax.ShapeDtypeStruct((_FIELDS,), "int32"))
        ticket = leave(*own, tickets, signature=signature)
        tickets = collectives.all_sum(mesh, jnp.where(jnp.arange(mesh.replicas)[:, None] == replica, ticket, 0))
        shapes = [jax.ShapeDtypeStruct(part.shape, part.dtype) for part in own]
        in_place = {
            n + 2: n for n, part in enumerate(own) if part.size >= _LEAST_IN_PLACE or part.size > stretches[n][2]
        }
        collect = jax.ffi.ffi_call(COLLECT, shapes, input_output_aliases=in_place)
        for (index, _, _), total in zip(stretches, collect(tickets, replica, *own, signature=signature), strict=True):
            totals[index] = total
    return totals


def _rounds(sizes: Sequence[int]) -> Iterator[list[_Stretch]]:
    stretches: list[_Stretch] = []
    room = _MOST_VALUES
    for index, size in enumerate(sizes):
        start = 0
        while start < size:
            if not room:
                yield stretches
                stretches, room = [], _MOST_VALUES
            stretches.append((index, start, count := min(size - start, room)))
            start, room = start + count, room - count
    yield stretches


def _leave(signature: bytes, addresses: list[int]) -> None:
    (replicas, spans), memory = _read(signature), job.shared_memory()
    assert memory is not None
    ticket, room = memory.take(4 * spans[-1][2], replicas)
    base = room.ctypes.data
    for address, (offset, start, stop) in zip(addresses, spans, strict=False):
        ctypes.memmove(base + 4 * start, address + 4 * offset, 4 * (stop - start))
    (ctypes.c_int32 * _FIELDS).from_address(addresses[-1])[:] = list(ticket)


def _collect(signature: bytes, addresses: list[int]) -> None:
    (replicas, spans), memory = _read(signature), job.shared_memory()
    assert memory is not None
    tickets = [Ticket(*row) for row in (ctypes.c_int32 * _FIELDS * replicas).from_address(addresses[0])]
    replica = ctypes.c_int32.from_address(addresses[1]).value
    with memory.reading(tickets, replica) as blocks:
        blocks = [block.view("float32") for block in blocks]
        for part, address, (offset, start, stop) in zip(addresses[2:], addresses[-len(spans) :], spans, strict=False):
            total, own = array_at(address + 4 * offset, stop - start, "float32"), [b[start:stop] for b in blocks]
            if replica < 2 and address == part:  # It is read before it is written.
                own[replica] = total
            add_up(own, total)


@functools.cache
def _read(signature: bytes) -> tuple[int, list[tuple[int, int, int]]]:
    """The number of replicas. For each stretch, its place in its part, and where it starts and stops in a block."""
    replicas, *stretches = json.loads(signature)
    stops = itertools.accumulate(count for _, count in stretches)
    return replicas, [(offset, stop - count, stop) for (offset, count), stop in zip(stretches, stops, strict=True)]


handlers.register(LEAVE, jax.profiler.annotate_function(_leave, SUMMING))
handlers.register(COLLECT, jax.profiler.annotate_function(_collect, SUMMING))
