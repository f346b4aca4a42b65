"""Carry arrays from one stage to another, while both go on with their work.

Each device gets its block from the device in the same place on the other stage. Between workers the blocks pass through
the hosts, in one buffer for each pair of workers.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from instep.base.adapters import jax_arrays
from instep.base.adapters.jax_tracing import from_host_blocks
from instep.base.errors import ClusterError
from instep.cluster import job, progress
from instep.cluster.devices import is_local, worker_of
from instep.state.mesh import DeviceMesh

import jax
import numpy as np

_ALIGNMENT = 64  # bytes
_Piece = tuple[int, str]  # an array's position, and which block of it


class Message:
    """Arrays of these shapes and types, which are to lie on the `second` stage as their shardings say."""

    def __init__(self, arrays: Sequence[jax.ShapeDtypeStruct], mesh: DeviceMesh, first: int, second: int) -> None:
        source, target = mesh.stages[first], mesh.stages[second]
        self._links = functools.partial(job.stage_links, mesh.columns)
        self._arrays, self._is_local = arrays, not (source.spans_workers or target.spans_workers)
        self._pairs = [
            (a, b) for a, b in zip(source.devices, target.devices, strict=True) if is_local(a) or is_local(b)
        ]
        self._indices = [own.sharding.devices_indices_map(own.shape) for own in arrays]
        # For each other worker, the device that has each block for it, or that gets it from there.
        self._outgoing: dict[int, dict[_Piece, Any]] = collections.defaultdict(dict)
        self._incoming: dict[int, dict[_Piece, Any]] = collections.defaultdict(dict)
        for sender, receiver in (pair for pair in self._pairs if not all(map(is_local, pair))):
            own = self._outgoing[worker_of(receiver)] if is_local(sender) else self._incoming[worker_of(sender)]
            for position in range(len(arrays)):
                own.setdefault(self._piece(position, receiver), sender)

    def start(self, values: Sequence[jax.Array | None]) -> tuple[Callable[[], list[jax.Array]], list[Future[None]]]:
        """All workers call this in one order. Return how to wait for the arrays, and what still reads `values`."""
        if self._is_local:
            found = jax.device_put(list(values), [own.sharding for own in self._arrays], may_alias=False)
            return lambda: found, []
        blocks = [{} if own is None else {b.device: b for b in jax_arrays.blocks_of(own)} for own in values]
        sending = [_sender().submit(self._send, worker, blocks) for worker in self._outgoing]
        coming = {worker: self._links().receive(worker) for worker in self._incoming}
        near = [(sender, receiver) for sender, receiver in self._pairs if is_local(sender) and is_local(receiver)]
        copies = [{b: jax.device_put(own[a], b, may_alias=False) for a, b in near} for own in blocks]
        return functools.partial(self._receive, coming, copies), sending

    def _send(self, worker: int, blocks: Sequence[dict[Any, jax.Array]]) -> None:
        views, buffer = self._views(self._outgoing[worker], None)
        for piece, device in self._outgoing[worker].items():
            views[piece][...] = blocks[piece[0]][device]
        self._links().send(worker, buffer)

    def _receive(
        self, coming: dict[int, Future[list[np.ndarray]]], copies: list[dict[Any, jax.Array]]
    ) -> list[jax.Array]:
        views = {
            worker: self._views(self._incoming[worker], _awaited(own, worker))[0] for worker, own in coming.items()
        }
        far = [(worker_of(sender), receiver) for sender, receiver in self._pairs if not is_local(sender)]
        found: list[jax.Array] = []
        for position, (array, near) in enumerate(zip(self._arrays, copies, strict=True)):
            blocks, devices = [views[w][self._piece(position, device)] for w, device in far], [own for _, own in far]
            if near:
                placed = [*near.values(), *jax.device_put(blocks, devices)]
                found.append(jax.make_array_from_single_device_arrays(array.shape, array.sharding, placed))
            else:
                found.append(from_host_blocks(blocks, devices, array.shape, array.sharding))
        return found

    def _piece(self, position: int, receiver: Any) -> _Piece:
        return position, str(self._indices[position][receiver])

    def _views(
        self, pieces: dict[_Piece, Any], buffer: np.ndarray | None
    ) -> tuple[dict[_Piece, np.ndarray], np.ndarray]:
        """Where each lies in a buffer, which is new unless it is given."""
        shapes = [self._arrays[n].sharding.shard_shape(self._arrays[n].shape) for n, _ in pieces]
        dtypes = [self._arrays[position].dtype for position, _ in pieces]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        starts = np.cumsum([0, *(size + -size % _ALIGNMENT for size in sizes)])
        data = np.zeros(starts[-1], "uint8") if buffer is None else buffer
        places = zip(pieces, starts, sizes, dtypes, shapes, strict=False)
        return {
            piece: data[at : at + size].view(dtype).reshape(shape) for piece, at, size, dtype, shape in places
        }, data


def _awaited(coming: Future[list[np.ndarray]], worker: int) -> np.ndarray:
    workers = job.workers()
    try:
        with progress.waiting():
            return coming.result(workers.timeout)[0]
    except TimeoutError:
        raise ClusterError(
            f"{workers.names[worker]} has sent nothing to the next stage for {workers.timeout:g} s. See its own "
            "output, or raise timeout_seconds."
        ) from None


@functools.cache
def _sender() -> ThreadPoolExecutor:
    """One thread, so that the messages leave in order."""
    return ThreadPoolExecutor(1, "instep-stages")
