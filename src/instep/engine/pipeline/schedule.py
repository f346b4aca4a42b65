"""When each stage works on each micro-batch."""

import itertools
import math
from collections.abc import Sequence

_FOR_EACH_STAGE = 4  # micro-batches, by default


def one_forward_one_backward(depths: Sequence[int], micro_batches: int) -> list[tuple[int, int]]:
    """Each task and micro-batch in turn. A task's depth is the length of the longest chain of tasks before it.

    In each tick a stage takes one micro-batch forward and an earlier one backward, and what it sends is needed only in
    the next tick. So a message has a whole tick in which to travel.
    """
    pairs = itertools.product(range(len(depths)), range(micro_batches))
    return sorted(pairs, key=lambda own: (depths[own[0]] + own[1], own[0]))


def in_flight(stage: int, stages: int, micro_batches: int) -> int:
    """The most micro-batches whose activations that stage holds."""
    return min(2 * (stages - stage) - 1, micro_batches)


def rows_at_once(rows: int, stages: int, least: int) -> int:
    """A replica's micro-batch, in multiples of `least`. One that divides its rows spares a compilation."""
    units = math.ceil(rows / least)
    most = max(units // (_FOR_EACH_STAGE * stages), 1)
    return least * next((size for size in range(most, math.ceil(most / 2) - 1, -1) if not units % size), most)
