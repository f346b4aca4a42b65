"""How far two sets of arrays are apart, beyond what rounding explains."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

_FLOOR = 1e-6  # A smaller gap is rounding even in a value near zero.


class Tolerances(NamedTuple):
    """Relative gaps. A gradient's is wide, since rounding can move an input across the kink of a ReLU."""

    loss: float
    result: float
    gradient: float

    @classmethod
    def of(cls, loss: float, has_half_precision: bool) -> "Tolerances":
        return cls(0.02, 0.05, 0.1) if has_half_precision else cls(loss, 10 * loss, 100 * loss)


def wide(array: Any) -> np.ndarray:
    """As flat real numbers in float64."""
    flat: np.ndarray = np.asarray(array).ravel()
    return flat.astype("complex128").view("float64") if np.iscomplexobj(flat) else flat.astype("float64")


def norm(array: np.ndarray) -> float:
    return math.sqrt(array @ array)


@dataclass(frozen=True)
class Gap:
    """`spread` is from several replicas, and `alone` from one device. What is not finite in both counts as zero."""

    spread: np.ndarray
    alone: np.ndarray

    @classmethod
    def between(cls, spread: Any, alone: Any) -> "Gap":
        spread, alone = wide(spread), wide(alone)
        is_number = np.isfinite(spread) | np.isfinite(alone)
        return cls(np.where(is_number, spread, 0), np.where(is_number, alone, 0))

    @classmethod
    def joining(cls, gaps: Mapping[Any, "Gap"]) -> "Gap":
        return cls(
            *(np.concatenate([[], *(getattr(gap, own) for gap in gaps.values())]) for own in ("spread", "alone"))
        )

    @property
    def size(self) -> float:
        return size if math.isfinite(size := norm(self.spread - self.alone)) else math.inf

    def exceeds(self, tolerance: float, floor: float = _FLOOR) -> bool:
        return self.size == math.inf or self.size > tolerance * norm(self.alone) + floor

    def has_ratio(self, ratio: float, tolerance: float) -> bool:
        return bool(self.alone.any()) and not Gap(self.spread, ratio * self.alone).exceeds(tolerance, 0)

    def follows(self, direction: np.ndarray) -> bool:
        """Whether the difference points along `direction`, or against it."""
        return bool(abs((self.spread - self.alone) @ direction) > 0.95 * self.size * norm(direction))

    def describe(self, spread: str) -> str:
        ours, theirs = norm(self.alone), norm(self.spread)
        if self.alone.size == 1:
            ours, theirs = self.alone.item(), self.spread.item()
        values = f"{theirs:.6g} on {spread} and {ours:.6g} on one device"
        ratio = f", a ratio of {theirs / ours:.6g}" if ours and math.isfinite(theirs / ours) else ""
        if self.alone.size == 1:
            return values + ratio
        apart = f", and they are {self.size / ours:.3%} apart" if ours and self.size < math.inf else ""
        return f"a norm of {values}{apart}"
