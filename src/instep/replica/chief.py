"""Where the workers' copies of a variable differ, the chief's wins."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.cluster.peers import Peers

import numpy as np


def checksum(value: Any) -> int:
    """A number that differs, for all practical purposes, when any bit of the array does."""
    return zlib.crc32(np.asarray(value).tobytes())


def settle_disputes(
    peers: Peers, place: str, changes: Sequence[Mapping[str, int]], read: Callable[[int], Any]
) -> dict[int, np.ndarray]:
    """By position, the chief's values. `changes` has each worker's checksums of the values that it has assigned."""
    disputed = {int(index) for own in changes for index in own if any(c.get(index) != own[index] for c in changes)}
    return {index: from_chief(peers, place, read(index)) for index in sorted(disputed)}


def from_chief(peers: Peers, place: str, value: Any) -> np.ndarray:
    """The chief's version of an array that has one shape and type on all workers."""
    own = np.asarray(value)
    data = peers.broadcast(f"{place}, for {own.dtype}{list(own.shape)}", own.tobytes())
    return np.frombuffer(data, own.dtype).reshape(own.shape).copy()
