"""What JAX does with an array that other workers hold parts of, and with arrays from different meshes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import array, stages


def needs_other_workers(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether this worker's shards leave out a part of such an array."""
    if sharding.is_fully_addressable or sharding.is_fully_replicated:
        return False
    return not array._process_has_full_value_in_mcjax(sharding, shape)


def read_remote_shards_with(read: Callable[[jax.Array], np.ndarray]) -> None:
    """Patch JAX, once. Where it would refuse to convert an array to NumPy, it calls `read`."""
    stock: Any = array.ArrayImpl._value

    def value(self: Any) -> Any:
        return read(self) if needs_other_workers(self.sharding, self.shape) else stock.fget(self)

    array.ArrayImpl._value = property(value)  # type: ignore[method-assign,assignment]


def explain_mixed_meshes_with(explain: Callable[[list[Any]], str | None]) -> None:
    """Patch JAX, once. `explain(arguments)` may replace its message about arrays on different devices."""
    stock = stages._device_assignment_mismatch_error

    @functools.wraps(stock)
    def message(name: str, fails: Any, arguments: Any, *others: Any) -> str:
        return explain(list(arguments)) or stock(name, fails, arguments, *others)

    stages._device_assignment_mismatch_error = message  # type: ignore[assignment]
