"""Choose how a mesh's model axis cuts the weights, and follow the cuts through a step.

A layer whose input is whole is cut by its outputs. The next one then finds its input cut, and is cut by its inputs, so
that the pair needs one sum. That gives an MLP and an attention block the layouts that people write by hand.
"""

import math
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.blocks import sums_rows
from instep.engine.passes.dimensions import carry
from instep.tools.planning.blueprint import Blueprint

_VIEWS = {"convert_element_type", "transpose", "broadcast_in_dim", "reshape", "squeeze", "copy"}


@dataclass
class Cuts:
    """The outcome for one length of the model axis."""

    weights: dict[Slot, int | None] = field(default_factory=dict)  # the dimension that is cut
    values: dict[Slot, int] = field(default_factory=dict)
    sums: list[Slot] = field(default_factory=list)  # the values that the devices of a replica add up
    gathers: list[Slot] = field(default_factory=list)  # and those that they join


def cut(blueprint: Blueprint, devices: int) -> Cuts:
    """The cuts for a model axis of this length."""
    walk = _Walk(blueprint, devices)
    for operation in blueprint.operations if devices > 1 else ():
        walk.visit(operation)
    return walk.cuts


class _Walk:
    def __init__(self, blueprint: Blueprint, devices: int) -> None:
        self.cuts, self._devices = Cuts(), devices
        # For each value that is a weight in another form: the weight, and its dimension for each of the value's.
        self._views = {
            w.slot: (w.slot, {d: d for d in range(len(w.shape))}) for w in blueprint.weights if w.is_shardable
        }

    def visit(self, operation: Operation) -> None:
        first = next(iter(operation.inputs), None)
        if operation.name in _VIEWS and first in self._views:
            weight, own = self._views[first]
            moved = {
                carry([operation], {first: d}).get(operation.outputs[0]): of
                for d, of in own.items()
                if first.shape[d] > 1
            }
            shape = operation.outputs[0].shape
            self._views[operation.outputs[0]] = (
                weight,
                {d: of for d, of in moved.items() if d is not None and shape[d] == weight.shape[of]},
            )
            return
        for position, slot in enumerate(operation.inputs):
            if slot in self._views:
                weight, own = self._views[slot]
                if weight not in self.cuts.weights:
                    wanted = (d for d in self._preferred(operation, position) if d in own)
                    self.cuts.weights[weight] = next(
                        (own[d] for d in wanted if not slot.shape[d] % self._devices), None
                    )
                self.cuts.values.update((slot, d) for d, of in own.items() if of == self.cuts.weights[weight])
        self._follow(operation)

    def _preferred(self, operation: Operation, position: int) -> list[int]:
        """The dimensions along which to cut a weight that is first used here, best first."""
        values, shape, params = self.cuts.values, operation.inputs[position].shape, operation.params
        if operation.name == "dot_general":
            (contracted, batched), theirs = params["dimension_numbers"], values.get(operation.inputs[1 - position])
            if theirs is not None:
                pairs = zip(
                    [*contracted[position], *batched[position]],
                    [*contracted[1 - position], *batched[1 - position]],
                    strict=True,
                )
                return [own for own, other in pairs if other == theirs]
            # Attention's heads may be cut. The features within a head may not, or all its scores must be summed.
            return [d for d in range(len(shape)) if d not in contracted[position]][:1] + list(contracted[position])
        if operation.name == "conv_general_dilated":
            features = (
                params["dimension_numbers"].rhs_spec[:2] if position and params["feature_group_count"] == 1 else ()
            )
            return list(features[1:] if operation.inputs[0] in values else features[:1])
        if operation.name == "gather":
            return list(params["dimension_numbers"].start_index_map)  # an embedding's vocabulary
        if len(operation.outputs) > 1:
            return []
        return [values[slot] for slot in operation.inputs if slot in values and len(slot.shape) == len(shape)]

    def _follow(self, operation: Operation) -> None:
        values = self.cuts.values
        cut = [slot for slot in operation.inputs if slot in values]
        if not cut or not operation.outputs:
            return
        is_lookup = (
            operation.name == "gather"
            and values.get(operation.inputs[0]) in operation.params["dimension_numbers"].start_index_map
        )
        if is_lookup or sums_rows(operation, values):
            self.cuts.sums.append(operation.outputs[0])
            return
        carry([operation], values, lambda slot, dimension: not slot.shape[dimension] % self._devices)
        if not any(output in values for output in operation.outputs):
            self.cuts.gathers.append(min(cut[0], operation.outputs[0], key=lambda slot: math.prod(slot.shape)))
