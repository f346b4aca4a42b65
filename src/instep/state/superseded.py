"""Tell which arrays of a plain JAX program are past: a step has trained them, and returned their new values."""

import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np

_superseded: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def supersede(arrays: Iterable[Any]) -> None:
    """Note that these have newer values. They stay usable."""
    _superseded.update((id(array), array) for array in arrays if not isinstance(array, np.generic))


def is_superseded(value: Any) -> bool:
    """Whether `supersede` has seen it."""
    return _superseded.get(id(value), _superseded) is value
