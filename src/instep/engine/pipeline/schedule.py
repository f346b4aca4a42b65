"""When each stage works on each micro-batch."""

import itertools
import math
from collections.abc import Sequence

_FOR_EACH_STAGE = 4  # micro-batches, by default


def one_forward_one_backward(depths: Sequence[int], micro_batches: int) -> list[tuple[int, int]]:
    """Each task and micro-batch in turn. A task's depth is the length of the longest chain of tasks before it.

    In each tick a stage takes one micro-batch forward and an earlier one backward, and what it sends is needed only in
    the next tick. So stage s of P holds the activations of at most 2 (P - s) - 1, however many there are.
    """
    pairs = itertools.product(range(len(depths)), range(micro_batches))
    return sorted(pairs, key=lambda own: (depths[own[0]] + own[1], own[0]))


def rows_at_once(rows: int, stages: int) -> int:
    """A replica's micro-batch, unless the user has chosen it. One that divides its rows spares a compilation."""
    most = max(rows // (_FOR_EACH_STAGE * stages), 1)
    return next((size for size in range(most, math.ceil(most / 2) - 1, -1) if not rows % size), most)
