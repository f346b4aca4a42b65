"""TensorFlow's hash functions, so that a model that has moved keeps its buckets."""

import numbers
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import InputError

import farmhash
import numpy as np
import siphash24

Salt = int | Sequence[int] | None
_CROSS_KEY, _MULTIPLIER = 0xDECAFCAFFE, 0xC6A4A7935BD1E995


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


def crossed(columns: Sequence[Any], bins: int) -> Any:
    """A bucket for each row, as from `tf.sparse.cross_hashed`. The columns are all NumPy's uint64, or all `Wide`."""

    def mixed(values: Any) -> Any:
        return values ^ (values >> 47)

    result: Any = _CROSS_KEY
    for column in columns:
        result = (mixed(column * _MULTIPLIER) * _MULTIPLIER ^ _MULTIPLIER ^ result) * _MULTIPLIER
        result = mixed(mixed(result) * _MULTIPLIER)
    return (result % bins).astype("int32")


@dataclass(frozen=True)
class Wide:
    """Unsigned 64-bit numbers on a device that has 32 bits, with the operations that `crossed` needs."""

    high: Any
    low: Any

    @classmethod
    def of(cls, value: Any) -> "Wide":
        """From an array of integers, or from one of Python's."""
        if isinstance(value, int):
            return cls(np.uint32(value >> 32), np.uint32(value % 2**32))
        high = value >> 32 if value.dtype.itemsize == 8 else -(value < 0).astype("int32")
        return cls(high.astype("uint32"), value.astype("uint32"))

    def __xor__(self, other: "Wide | int") -> "Wide":
        other = other if isinstance(other, Wide) else Wide.of(other)
        return Wide(self.high ^ other.high, self.low ^ other.low)

    def __rshift__(self, bits: int) -> "Wide":
        """By 32 or more."""
        return Wide(self.high * 0, self.high >> (bits - 32))

    def __mul__(self, factor: int) -> "Wide":
        other = Wide.of(factor)
        (a, b), (c, d) = ((own >> 16, own & 0xFFFF) for own in (self.low, other.low))
        middle = a * d + (b * d >> 16)
        carry = a * c + (middle >> 16) + ((middle & 0xFFFF) + b * c >> 16)
        return Wide(self.high * other.low + self.low * other.high + carry, self.low * other.low)

    def __mod__(self, divisor: int) -> Any:
        """Long division, by as many bits at a time as the remainder leaves room for."""
        rest, left = self.high % divisor, 32
        while left:
            bits = min(32 - divisor.bit_length(), left)
            left -= bits
            rest = (rest << bits | self.low >> left & 2**bits - 1) % divisor
        return rest
