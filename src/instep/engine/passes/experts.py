"""The expert axis: each device holds some of each mixture's experts, and elsewhere takes some of the replica's rows.

A bank of experts is a weight that is multiplied with activations expert by expert, as in "eti,eih->eth". KerasHub's
mixtures give each expert every token and weigh the results, so no expert has a capacity, and no token is dropped.
"""

from collections.abc import Collection, Iterable, Sequence

from instep.base.adapters.jaxprs import Operation, Slot
from instep.base.checks import divisors_in_words
from instep.base.errors import InputError
from instep.engine.graph import Graph, reached_from, renamed
from instep.engine.passes.dimensions import Dimensions, carry, carry_back, follow_rows
from instep.engine.passes.resharding import reshard
from instep.state.mesh import EXPERT_AXIS


def expert_cuts(
    operations: Sequence[Operation], data: Iterable[Slot], weights: Collection[Slot], pieces: int = 1
) -> Dimensions:
    """For each of the `weights` that belongs to a bank, the dimension that runs over its experts."""
    forward = [operation for operation in operations if not operation.is_backward]
    from_data, from_weights = reached_from(operations, data), reached_from(operations, weights)
    banks: Dimensions = {}
    for operation in (own for own in forward if own.name == "dot_general"):
        is_weight = [slot in from_weights and slot not in from_data for slot in operation.inputs]
        batched = operation.params["dimension_numbers"][1]
        if sum(is_weight) == 1 and not from_data.isdisjoint(operation.inputs) and batched[0]:
            _check_count(operation, operation.outputs[0].shape[0], pieces)
            banks.update(zip([*operation.inputs, *operation.outputs], [batched[0][0], batched[1][0], 0], strict=True))
    sizes = {slot.shape[dimension] for slot, dimension in banks.items()}

    def accepts(slot: Slot, dimension: int) -> bool:
        return slot.shape[dimension] in sizes

    found = carry_back(forward, carry(forward, banks, accepts), accepts)
    # The router's kernel has a column for each expert, and its bias an entry.
    return {slot: found[slot] for slot in weights if found.get(slot, len(slot.shape)) < len(slot.shape) - 1}


def with_experts(graph: Graph, batch: Sequence[Slot], banks: Dimensions) -> Graph:
    """The devices gather their tokens before each bank, and divide them again after it. Rows lead each of `batch`."""
    rows, experts = follow_rows(graph.operations, batch), dict(banks)
    cut: dict[Slot, Slot] = {}  # for a value, its form whose rows the axis cuts
    whole: dict[tuple[Slot, bool], Slot] = {}
    operations: list[Operation] = []

    def add(slot: Slot, dimension: int | None, like: Operation) -> Slot:
        operations.append(reshard(slot, EXPERT_AXIS, dimension, like))
        return operations[-1].outputs[0]

    for operation in graph.operations:
        cut.update({slot: add(slot, 0, operation) for slot in operation.inputs if slot in batch and slot not in cut})
        is_in_a_bank = any(slot in experts for slot in operation.inputs)
        tokens = [slot for slot in operation.inputs if is_in_a_bank and slot in rows and slot not in experts]
        for slot in (slot for slot in tokens if (slot, operation.is_backward) not in whole):
            whole[slot, operation.is_backward] = add(cut.get(slot, slot), None, operation)
        inputs = {slot: cut[slot] for slot in operation.inputs if slot in cut}
        operations += renamed([operation], inputs | {slot: whole[slot, operation.is_backward] for slot in tokens})
        carry([operation], experts)
        for slot in operation.outputs if is_in_a_bank else ():
            cut.update({slot: add(slot, rows[slot], operation)} if slot in rows and slot not in experts else {})
    return graph.with_operations(operations, graph.outputs)


def no_experts(pieces: int) -> InputError:
    """The error for a model without any."""
    return InputError(
        f"expert is {pieces}, and the model has no experts: no weight is multiplied expert by expert, as in "
        'KerasHub\'s Mixtral or an einsum such as "eti,eih->eth". Leave expert out, and divide the weights with '
        f'tensor={pieces} or shard="parameters".'
    )


def _check_count(operation: Operation, experts: int, pieces: int) -> None:
    if experts % pieces:
        raise InputError(
            f"expert is {pieces}, which does not divide the {experts} experts{operation.place}. Use "
            f"expert={divisors_in_words(experts)}."
        )
