"""Follow the engine's tensor-parallel cuts through a step, and find what the devices of a replica must exchange."""

from typing import NamedTuple

from instep.base.adapters.jaxprs import Slot
from instep.engine.passes.blocks import sums_rows
from instep.engine.passes.dimensions import Dimensions, carry, carry_back
from instep.tools.planning.flow import Flow, size_of

_BEFORE_A_SUM = ("add_any", "convert_element_type", "transpose", "reshape")


class Exchange(NamedTuple):
    """A value, and how many sums of its size it costs. A gather is half of one."""

    slot: Slot
    times: int
    share: float


def follow_cuts(flow: Flow, weights: Dimensions) -> tuple[Dimensions, list[Exchange]]:
    """The values that are cut, and those that are summed or gathered."""
    state = flow.blueprint.state.items()
    values = weights | {slot: weights[like] for slot, like in state if like in weights and like.shape == slot.shape}
    sums: dict[Slot, Exchange] = {}
    gathers: dict[Slot, Exchange] = {}
    for operation in flow.operations if weights else ():
        inputs, outputs, times = operation.inputs, operation.outputs, flow.repeats[operation]
        if operation.name in _BEFORE_A_SUM and sums.keys() >= set(inputs):  # Parts that are added up travel as one.
            size = min((sums.pop(slot).slot for slot in set(inputs)), key=lambda slot: slot.nbytes)
            sums[outputs[0]] = Exchange(size, times, 1)
        if not outputs or not (cut := [slot for slot in inputs if slot in values]):
            continue
        is_lookup = (
            operation.name == "gather"
            and values.get(inputs[0]) in operation.params["dimension_numbers"].start_index_map
        )
        if is_lookup or sums_rows(operation, values):
            sums[outputs[0]] = Exchange(outputs[0], times, 1)
        elif not any(output in carry([operation], values) for output in outputs):
            gathers[outputs[0]] = Exchange(min(cut[0], outputs[0], key=size_of), times, 0.5)
    # What only meets a cut value is cut too: a dropout's mask, or the zeros to which a table's gradient is added.
    whole = {*flow.graph.inputs, *flow.of_state, *sums, *gathers}
    wanted = {new: values[old] for old, new in flow.graph.changes if old in values}
    alone = [operation for operation in flow.operations if not flow.has_rows(operation)]
    values |= carry_back(alone, wanted, lambda slot, _: slot not in whole)
    masks = [operation for operation in flow.operations if operation.name != "dot_general"]
    carry_back(masks, values, lambda slot, _: slot not in whole and slot not in flow.learned)
    return values, [*sums.values(), *gathers.values()]
