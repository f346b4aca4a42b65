"""Collectives between CPU hosts in two halves: one starts the transfer, and the other takes its result.

No thread of XLA's waits for the second, so the work between them goes on, and neither can hold up another collective.
"""

import collections
import contextlib
import contextvars
import ctypes
import functools
import itertools
import json
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.cluster import job
from instep.cluster.data_links import Blocks, then
from instep.cluster.devices import worker_of
from instep.engine.graph import accumulator
from instep.engine.kernels import handlers
from instep.state.mesh import DeviceMesh

import jax
import jax.numpy as jnp
import numpy as np

START, FINISH = "instep_start_transfer", "instep_finish_transfer"
SUM, SCATTER, GATHER = "sum", "scatter", "gather"
SUMMING, AWAITING, ARRIVED = "instep exchange", "instep awaits", "instep has"  # in a profiler's trace
_Memory = ctypes.c_char * 2**46  # A type for each length would never be freed.
_sites: contextvars.ContextVar[Iterator[int] | None] = contextvars.ContextVar("sites", default=None)
_serials: dict[bytes, Iterator[int]] = collections.defaultdict(itertools.count)
_under_way: dict[tuple[bytes, int], Blocks] = {}


class Pending(NamedTuple):
    """Collectives that have been started. `finish(values)` gives their results."""

    values: list[jax.Array]
    finish: Callable[[Sequence[jax.Array]], list[jax.Array]] = list

    def wait(self) -> list[jax.Array]:
        return self.finish(self.values)


class _Transfer(NamedTuple):
    kind: str
    site: int  # its number within the program
    workers: Sequence[int]  # that of each replica
    dtype: str
    sizes: Sequence[int]


@contextlib.contextmanager
def in_this_job() -> Iterator[None]:
    """A block that lowers a program for this job's own workers, and so may use their links and their shared memory."""
    token = _sites.set(itertools.count())
    try:
        yield
    finally:
        _sites.reset(token)


def is_in_this_job() -> bool:
    """Whether this is such a block."""
    return _sites.get() is not None


def has_links(mesh: DeviceMesh) -> bool:
    """Whether each worker is one of these replicas, and has links to the others."""
    is_whole = mesh.replicas == len(mesh.devices) == job.workers().count
    return mesh.platform == "cpu" and is_whole and job.data_links() is not None


def serves(mesh: DeviceMesh) -> bool:
    """Whether `start` can be used."""
    return is_in_this_job() and has_links(mesh)


def start(kind: str, mesh: DeviceMesh, parts: Sequence[jax.Array]) -> Pending:
    """Inside `map_devices`, for arrays of one type. Half precision is added up in float32, and comes back as that.

    To `SCATTER` is to sum each replica's row of one array. To `GATHER` is to stack every replica's copy of each.
    """
    sites, dtype = _sites.get(), parts[0].dtype
    assert sites is not None
    workers = list(map(worker_of, mesh.devices))
    text = json.dumps(_Transfer(kind, next(sites), workers, dtype.name, [part.size for part in parts]))
    shapes = [{SUM: p.shape, SCATTER: p.shape[1:], GATHER: (mesh.replicas, *p.shape)}[kind] for p in parts]
    results = [jax.ShapeDtypeStruct(shape, dtype if kind == GATHER else accumulator(dtype)) for shape in shapes]
    ticket = jax.ffi.ffi_call(START, jax.ShapeDtypeStruct((), "uint32"))(*parts, transfer=text)
    return Pending([ticket], lambda tickets: list(jax.ffi.ffi_call(FINISH, results)(*tickets, transfer=text)))


def add_up(blocks: Sequence[np.ndarray], total: np.ndarray) -> np.ndarray:
    """In their order, so that every replica gets the same bits."""
    with np.errstate(all="ignore"):
        if len(blocks) == 1:
            total[:] = blocks[0]
        else:
            np.add(blocks[0], blocks[1], out=total, dtype=total.dtype)
        for block in blocks[2:]:
            np.add(total, block, out=total, dtype=total.dtype)
    return total


def array_at(address: int, size: int, dtype: Any) -> np.ndarray:
    """A view of one of XLA's buffers."""
    return np.frombuffer(memoryview(_Memory.from_address(address) if size else b""), dtype, size)


def _start(text: bytes, addresses: list[int]) -> None:
    (transfer, dtype), links = _read(text), job.data_links()
    assert links is not None
    joined = np.concatenate([array_at(*pair, dtype) for pair in zip(addresses, transfer.sizes, strict=False)])
    tag = zlib.crc32(text) << 32 | transfer.site, next(_serials[text]) % 2**32
    if transfer.kind == SUM:
        blocks = links.all_reduce(
            tag, joined, lambda own: add_up(own, np.empty(len(own[0]), accumulator(dtype))).astype(dtype)
        )
    elif transfer.kind == SCATTER:
        blocks = links.all_to_all(
            tag, [joined.reshape(len(transfer.workers), -1)[r] for r in np.argsort(transfer.workers)]
        )
    else:
        blocks = links.all_to_all(tag, [joined] * len(transfer.workers))
    _under_way[text, tag[1]] = blocks
    ctypes.c_uint32.from_address(addresses[-1]).value = tag[1]


def _finish(text: bytes, addresses: list[int], done: Callable[[BaseException | None], None]) -> None:
    transfer, dtype = _read(text)
    count = len(transfer.workers)
    sizes = [size // count for size in transfer.sizes] if transfer.kind == SCATTER else transfer.sizes

    def deliver(blocks: list[np.ndarray]) -> None:
        _mark(ARRIVED)
        with jax.profiler.TraceAnnotation(SUMMING):
            for address, size, stop in zip(addresses[1:], sizes, itertools.accumulate(sizes), strict=True):
                own = [block[stop - size : stop] for block in blocks]
                if size and transfer.kind == GATHER:
                    np.concatenate([own[w] for w in transfer.workers], out=array_at(address, count * size, dtype))
                elif size:
                    add_up(own, array_at(address, size, accumulator(dtype)))
        done(None)

    _mark(AWAITING)
    then(_under_way.pop((text, ctypes.c_uint32.from_address(addresses[0]).value)), deliver, done)


def _mark(name: str) -> None:
    with jax.profiler.TraceAnnotation(name):
        pass


@functools.cache
def _read(text: bytes) -> tuple[_Transfer, np.dtype[Any]]:
    transfer = _Transfer(*json.loads(text))
    return transfer, jnp.dtype(transfer.dtype)


handlers.register(START, jax.profiler.annotate_function(_start, SUMMING))
handlers.register(FINISH, _finish, ends_later=True)
