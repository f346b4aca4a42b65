"""Join the batches of a prediction, also when their rows differ in length."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np


class Predictions:
    """The batches of one call. Keras joins them itself, unless an output's shape changes from batch to batch."""

    def __init__(self) -> None:
        self._batches: list[Any] = []
        self._shapes: set[tuple[Any, ...]] = set()

    def add(self, batches: Sequence[Any]) -> Any:
        """Keep the batches of one execution, and return them as one."""
        self._batches.extend(batches)
        self._shapes.update(tuple(leaf.shape[1:] for leaf in jax.tree.leaves(batch)) for batch in batches)
        if len(batches) == 1 or len(self._shapes) > 1:
            return batches[-1]
        return jax.tree.map(lambda *parts: jax.numpy.concatenate(parts), *batches)

    def of(self, call: Callable[[], Any]) -> Any:
        """The result of Keras's method. An output whose shape changes comes as a list of its rows."""
        try:
            result = call()
        except ValueError as error:
            if len(self._shapes) < 2 or "concatenat" not in str(error) or "input array" not in str(error):
                raise
            result = None
        return result if len(self._shapes) < 2 else jax.tree.map(_join, *self._batches)


def _join(*batches: jax.Array) -> np.ndarray | list[np.ndarray]:
    if len({batch.shape[1:] for batch in batches}) == 1:
        return np.concatenate(batches)
    return [row for batch in batches for row in np.array(batch)]
