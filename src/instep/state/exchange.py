"""Send arrays between the workers' hosts. Where their copies of a value differ, the chief's wins."""

import math
import zlib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

from instep.base.host_arrays import is_typed_key
from instep.cluster.process_group import ProcessGroup

import jax
import jax.numpy as jnp
import numpy as np

FINGERPRINT = "_instep_fingerprint"  # of an array: its checksum, or the call and the place in which it was a result


def share_arrays(
    workers: ProcessGroup, place: str, arrays: Sequence[Any], note: Any = None, to: Container[int] | None = None
) -> list[tuple[list[Any], Any]]:
    """Every worker's arrays of numbers and its JSON `note`, in rank order. This worker's stay as they are.

    Given `to`, any other rank gets an empty list.
    """
    if workers.count == 1:
        return [(list(arrays), note)]
    signatures = [(array.dtype.name, array.shape) for array in arrays]
    offers = workers.exchange(
        place, [signatures, note], b"".join(np.asarray(a, a.dtype.name).tobytes() for a in arrays), to
    )
    if to is not None and workers.rank not in to:
        return []
    return [
        (list(arrays) if rank == workers.rank else _unpack(theirs, data), their_note)
        for rank, ((theirs, their_note), data) in enumerate(offers)
    ]


def checksum(value: Any) -> int:
    """A number that differs, for all practical purposes, when any bit of the array does."""
    return zlib.crc32(np.asarray(jax.random.key_data(value) if is_typed_key(value) else value).tobytes())


def is_computed_together(value: Any) -> bool:
    """Whether the array is a result of a step that all workers took, and so the same on each."""
    return isinstance(getattr(value, FINGERPRINT, None), tuple)


def chiefs_versions(
    workers: ProcessGroup,
    place: str,
    values: Any,
    changed: Iterable[int] | None = None,
    note: Any = None,
    check: Callable[[list[Any]], None] | None = None,
) -> tuple[dict[int, np.ndarray], list[Any]]:
    """By position, the chief's version of each of `values` on which the workers differ, and each worker's `note`.

    Only those that a worker has `changed` can differ: by default all. `check` sees the notes before any value travels.
    """
    if workers.count == 1:
        return {}, [note]
    own = {str(index): checksum(values[index]) for index in (range(len(values)) if changed is None else changed)}
    changes, notes = map(list, zip(*workers.gather(place, [own, note]), strict=True))
    if check is not None:
        check(notes)
    disputed = {int(index) for own in changes for index in own if any(c.get(index) != own[index] for c in changes)}
    return {index: from_chief(workers, place, values[index]) for index in sorted(disputed)}, notes


def from_chief(workers: ProcessGroup, place: str, value: Any) -> np.ndarray:
    """The chief's version of an array that has one shape and type on all workers."""
    own = np.asarray(value)
    offers = share_arrays(workers, f"{place}, for {own.dtype}{list(own.shape)}", [own] * workers.is_chief)
    return np.array(offers[0][0][0])


def _unpack(signatures: Sequence[tuple[str, list[int]]], data: bytes) -> list[np.ndarray]:
    arrays, start = [], 0
    for dtype, shape in signatures:
        arrays.append(np.frombuffer(data, jnp.dtype(dtype), math.prod(shape), start).reshape(shape))
        start += arrays[-1].nbytes
    return arrays
