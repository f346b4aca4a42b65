"""Keep XLA's CPU compiler from putting off the gradients of weights.

It would run the whole backward pass first, and so keep every layer's activations and their gradients until the end. A
fence is a barrier, or a gather, that the backward pass has to go through. Here it also waits for the earlier sums.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot

import jax

GATHER = "instep_gather"


def after(earlier: Any, values: Sequence[Any]) -> list[Any]:
    """`values`, which XLA may not use until it has computed `earlier`."""
    return list(jax.lax.optimization_barrier((values, earlier))[0])


def hold_together(slots: Iterable[Slot]) -> None:
    """From now on, XLA may use none of these values until it has computed all."""
    if (slots := list(dict.fromkeys(slots)))[1:]:
        for slot, value in zip(slots, jax.lax.optimization_barrier([slot.value for slot in slots]), strict=True):
            slot.value = value


def is_fence(operation: Operation) -> bool:
    """Whether it waits for an activation or for its gradient."""
    if operation.name == GATHER:
        return len(operation.inputs) > len(operation.outputs)
    return operation.name == "optimization_barrier"


def run_after(fence: Operation, slots: Iterable[Slot]) -> None:
    """Run the fence once these values have been computed."""
    slots, first = list(dict.fromkeys(slots)), fence.inputs[0]
    kept = first.value
    first.value, values = after(fence.inputs[-1].value, [kept, [slot.value for slot in slots]])
    for slot, value in zip(slots, values, strict=True):
        slot.value = value
    try:
        fence.run()
    finally:
        first.value = kept
