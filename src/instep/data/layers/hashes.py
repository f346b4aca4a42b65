"""TensorFlow's hash functions, so that a model that has moved keeps its buckets."""

import numbers
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.errors import InputError

import farmhash
import numpy as np
import siphash24

Salt = int | Sequence[int] | None
_CROSS_KEY, _MULTIPLIER = 0xDECAFCAFFE, np.uint64(0xC6A4A7935BD1E995)


def checked_salt(salt: Any) -> list[int] | None:
    """The two halves of SipHash's key."""
    if salt is None:
        return None
    halves = list(salt) if isinstance(salt, list | tuple) else [salt, salt]
    if len(halves) != 2 or not all(isinstance(h, numbers.Integral) and -(2**63) <= int(h) < 2**64 for h in halves):
        raise InputError(f"salt is {salt!r}. Give an integer of up to 64 bits, or two.")
    return list(map(int, halves))


def hashes_of(tokens: Iterable[str | bytes | int], salt: Sequence[int] | None = None) -> np.ndarray:
    """FarmHash's Fingerprint64 of each token, or with a salt its SipHash-2-4. An integer counts as its digits."""
    data = (token if isinstance(token, bytes) else str(token).encode() for token in tokens)
    if salt is None:
        return np.fromiter(map(farmhash.Fingerprint64, data), "uint64")
    key = struct.pack("<2Q", *(half % 2**64 for half in salt))
    return np.frombuffer(b"".join(siphash24.siphash24(own, key=key).digest() for own in data), "<u8")


def crossed(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One hash of each row of these 64-bit columns, as from `tf.sparse.cross_hashed`."""

    def mixed(values: np.ndarray) -> Any:
        return values ^ (values >> np.uint64(47))

    result = np.full(len(columns[0]), _CROSS_KEY, "uint64")
    for column in columns:
        result = (result ^ _MULTIPLIER ^ (mixed(column * _MULTIPLIER) * _MULTIPLIER)) * _MULTIPLIER
        result = mixed(mixed(result) * _MULTIPLIER)
    return result
