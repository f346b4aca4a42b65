"""Keep less of a stage's forward pass for its backward pass.

Within one program XLA would compute a cheap value again where it is needed. Between two it must be told.
"""

import collections
import dataclasses
from collections.abc import Sequence

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import renamed
from instep.engine.keras_calls.dependence import ELEMENTWISE

_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "iota"}
_COSTLY = {
    *("exp", "log", "log1p", "tanh", "logistic", "erf", "erfc", "erf_inv", "sin", "cos", "pow"),
    "optimization_barrier",
}


def with_fewer_residuals(forward: Sequence[Operation], backward: Sequence[Operation]) -> list[Operation]:
    """The backward pass, which first repeats each cheap operation whose result is larger than its operands."""
    made = {slot for operation in forward for slot in operation.outputs}
    kept = {slot for operation in backward for slot in operation.inputs if slot in made}
    again: list[Operation] = []
    for operation in reversed(forward):
        is_cheap = operation.name in _MOVES or (operation.name in ELEMENTWISE and operation.name not in _COSTLY)
        if is_cheap and operation.outputs[0] in kept and not operation.name.startswith("instep"):
            more = made.intersection(operation.inputs) - kept
            if sum(slot.nbytes for slot in more) <= operation.outputs[0].nbytes:
                kept = kept - {operation.outputs[0]} | more
                again.append(operation)
    again = _worthwhile(again[::-1], backward, kept)
    new = {own.outputs[0]: Slot(own.outputs[0].shape, own.outputs[0].dtype) for own in again}
    copies = [dataclasses.replace(own, outputs=[new[own.outputs[0]]], is_backward=True) for own in again]
    return renamed([*copies, *backward], new)


def _worthwhile(again: Sequence[Operation], backward: Sequence[Operation], kept: set[Slot]) -> list[Operation]:
    """Without those, such as the addition of a bias, for whose sake alone an operand as large would be kept."""
    uses = collections.Counter(slot for operation in (*again, *backward) for slot in set(operation.inputs))
    found = []
    for operation in again:
        own = sum(slot.nbytes for slot in kept.intersection(operation.inputs) if uses[slot] == 1)
        if own >= operation.outputs[0].nbytes:
            kept.add(operation.outputs[0])
        else:
            found.append(operation)
    return found
