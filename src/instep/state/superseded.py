"""Tell which arrays of a plain JAX program are past: a step has taken them, and returned their new values."""

from collections.abc import Iterable
from typing import Any

import jax

_MARK = "_instep_is_superseded"


def supersede(values: Iterable[Any]) -> None:
    """Note that these arrays have newer values. They stay usable."""
    for value in values:
        if isinstance(value, jax.Array):
            vars(value)[_MARK] = True


def is_superseded(value: Any) -> bool:
    """Whether `supersede` has seen it."""
    return isinstance(value, jax.Array) and _MARK in vars(value)
