"""Join arrays into a bucket, and cut one up again."""

import functools
import itertools
import json
import math
from collections.abc import Sequence

from instep.engine.kernels import handlers
from instep.engine.kernels.transfers import array_at, is_in_this_job
from instep.state.mesh import DeviceMesh

import jax
import numpy as np

JOIN, CUT = "instep_join_parts", "instep_cut_parts"
_MOST_KERNELS = 16  # For a CPU, XLA compiles one for each part, in 20 ms and with 2 MB.


def join(mesh: DeviceMesh, parts: Sequence[jax.Array]) -> jax.Array:
    """Inside `map_devices`, arrays of one type end to end along their last dimension."""
    if len(parts) == 1 or mesh.platform != "cpu":
        return jax.numpy.concatenate(parts, axis=-1)
    shape, last = (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), parts[0].ndim - 1
    if _is_copied(mesh, len(parts)):
        whole = jax.ShapeDtypeStruct(shape, parts[0].dtype)
        return jax.ffi.ffi_call(JOIN, whole)(*parts, widths=_widths(whole, [part.shape[-1] for part in parts]))
    # XLA's CPU compiler fuses a small sum into a concatenation, and then repeats it for every element of the
    # result: a hundred times the cost of a step. It would also turn an update of zeros into such a loop.
    joined, start = jax.lax.broadcasted_iota(parts[0].dtype, shape, last), 0
    for part in parts:
        joined = jax.lax.dynamic_update_slice_in_dim(joined, part, start, last)
        start += part.shape[-1]
    return joined


def cut(mesh: DeviceMesh, buffer: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Inside `map_devices`, the arrays that lie end to end along the last dimension."""
    sizes, results = list(map(math.prod, shapes)), [(*buffer.shape[:-1], *shape) for shape in shapes]
    if _is_copied(mesh, len(shapes)):
        kinds = [jax.ShapeDtypeStruct(shape, buffer.dtype) for shape in results]
        return list(jax.ffi.ffi_call(CUT, kinds)(buffer, widths=_widths(buffer, sizes)))
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [
        jax.lax.slice_in_dim(buffer, *own, axis=-1).reshape(shape) for own, shape in zip(ends, results, strict=True)
    ]


def _is_copied(mesh: DeviceMesh, count: int) -> bool:
    return count > _MOST_KERNELS and mesh.platform == "cpu" and is_in_this_job()


def _widths(whole: jax.Array | jax.ShapeDtypeStruct, sizes: Sequence[int]) -> str:
    return json.dumps([math.prod(whole.shape[:-1]), *(size * whole.dtype.itemsize for size in sizes)])


def _pairs(widths: bytes, whole: int, parts: Sequence[int]) -> list[tuple[np.ndarray, np.ndarray]]:
    """The bytes of each part, and their place in the whole."""
    rows, ends = _read(widths)
    joined = array_at(whole, rows * ends[-1][1], "uint8").reshape(rows, ends[-1][1])
    return [
        (array_at(address, rows * (stop - start), "uint8").reshape(rows, stop - start), joined[:, start:stop])
        for address, (start, stop) in zip(parts, ends, strict=True)
        if rows and stop > start
    ]


def _join(widths: bytes, addresses: list[int]) -> None:
    for part, place in _pairs(widths, addresses[-1], addresses[:-1]):
        place[:] = part


def _cut(widths: bytes, addresses: list[int]) -> None:
    for part, place in _pairs(widths, addresses[0], addresses[1:]):
        part[:] = place


@functools.cache
def _read(widths: bytes) -> tuple[int, list[tuple[int, int]]]:
    rows, *sizes = json.loads(widths)
    return rows, list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))


handlers.register(JOIN, _join)
handlers.register(CUT, _cut)
