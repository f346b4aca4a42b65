"""Estimate the most memory that a step's intermediate values take at once."""

import collections
from collections.abc import Mapping

from instep.base.adapters.jaxprs import Slot
from instep.tools.planning.blueprint import Blueprint

import numpy as np

# XLA computes these again wherever they are needed, and so never stores them.
_FREE = {"broadcast_in_dim", "reshape", "squeeze", "iota", "convert_element_type", "stop_gradient", "copy", "neg"}
# These read their inputs from memory, and write their results to it. Others fuse with their one user.
_APART = {"dot_general", "conv_general_dilated", "scan", "while", "cond", "checkpoint", "sort", "scatter-add"}


class Lifetimes:
    """When each stored value is made and last used. The weights and their gradients are not among them."""

    def __init__(self, blueprint: Blueprint) -> None:
        operations, self._blueprint = blueprint.operations, blueprint
        users = collections.defaultdict(list)
        for index, operation in enumerate(operations):
            for slot in set(operation.inputs):
                users[slot].append(index)
        self._spans: dict[Slot, tuple[int, int]] = {}
        runs_until, is_apart = list(range(len(operations))), [op.name in _APART for op in operations]
        for index, operation in reversed(list(enumerate(operations))):
            for slot in operation.outputs:
                own = users[slot]
                last, feeds_apart = max((runs_until[i] for i in own), default=index), any(is_apart[i] for i in own)
                shrinks = any(source.nbytes > 4 * slot.nbytes for source in operation.inputs)
                if operation.name in _FREE or (len(own) == 1 and not (is_apart[index] or feeds_apart or shrinks)):
                    runs_until[index], is_apart[index] = last, feeds_apart
                elif slot in blueprint.rows:
                    self._spans[slot] = index, last
        made = {slot for operation in operations for slot in operation.outputs}
        self._spans.update((slot, (0, len(operations))) for slot in blueprint.rows if slot not in made)

    def peak(self, cut: Mapping[Slot, int], devices: int) -> float:
        """The peak for each row of a replica, where `devices` share the values that are `cut`."""
        changes = np.zeros(len(self._blueprint.operations) + 2)
        for slot, (first, last) in self._spans.items():
            size = slot.nbytes / (devices if slot in cut else 1)
            changes[first] += size
            changes[last + 1] -= size
        return float(changes.cumsum().max() / self._blueprint.batch_size)
