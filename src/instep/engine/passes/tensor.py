"""Choose how the tensor axis cuts each weight, from its first use in a step.

A layer whose input is whole is cut by its outputs. The next one then finds its input cut, and is cut by its inputs, so
that the pair needs one sum. That gives an MLP and an attention block the layouts that people write by hand.
"""

from collections.abc import Iterable, Mapping, Sequence

from instep.base.adapters.jaxprs import Operation, Slot, body_of
from instep.base.checks import divisors_in_words
from instep.base.errors import InputError
from instep.engine.passes.attention import FUSED
from instep.engine.passes.dimensions import Dimensions, carry, factors, follow

_View = tuple[Slot, dict[int, int]]  # a weight, and its dimension for each of those of another form of it
_LEAST_TABLE = 1 / 4  # of the largest weight. Cutting a smaller one saves too little to pay for a sum.


def tensor_cuts(
    operations: Sequence[Operation],
    data: Iterable[Slot],
    weights: Iterable[Slot],
    pieces: int,
    known: Mapping[Slot, int | None] | None = None,
    taken: Mapping[Slot, int] | None = None,
) -> dict[Slot, int | None]:
    """For each of the `weights` that meets the `data`, the dimension to cut.

    It keeps the cuts that are `known`, and leaves alone the dimensions that another axis has `taken`.
    """
    walk = _Walk(set(data), list(weights), pieces, dict(known or {}))
    for weight, dimension in (taken or {}).items():
        del walk.views[weight][1][dimension]
    walk.visit_all(operations)
    return walk.cuts


class _Walk:
    def __init__(self, data: set[Slot], weights: Sequence[Slot], pieces: int, cuts: dict[Slot, int | None]) -> None:
        self.cuts, self._data, self._pieces = cuts, data, pieces
        self.views: dict[Slot, _View] = {slot: (slot, {d: d for d in range(len(slot.shape))}) for slot in weights}
        self._largest = max((slot.nbytes for slot in weights), default=0)
        self._values: Dimensions = {}  # those that are cut
        self._misfits: dict[Slot, int] = {}  # for each whose cut splits a group of features, the number of groups

    def visit_all(self, operations: Sequence[Operation]) -> None:
        for operation in (operation for operation in operations if not operation.is_backward):
            if self._data.isdisjoint(operation.inputs):
                self._view(operation)
                continue
            self._data.update(operation.outputs)
            if operation.name in ("scan", "while", "cond"):
                self._enter(operation)
            else:
                self._choose(operation)
            self._follow(operation)

    def _view(self, operation: Operation) -> None:
        """A cast, a transposition or a scaled copy of a weight is cut as the weight is."""
        given = [(n, slot) for n, slot in enumerate(operation.inputs) if slot in self.views]
        for position, source in [max(given, key=lambda own: self.views[own[1]][0].nbytes)] if given else ():
            weight, own = self.views[source]
            for dimension, origin in own.items():
                for output, d in follow(operation, position, dimension):
                    if output.shape[d] == weight.shape[origin] > 1:
                        self.views.setdefault(output, (weight, {}))[1][d] = origin

    def _enter(self, call: Operation) -> None:
        """A loop over stacked layers is cut within each. A recurrent kernel would need a sum at each turn."""
        params, inputs = call.params, call.inputs
        bodies, stacked = params.get("branches") or [params.get("jaxpr") or params["body_jaxpr"]], len(inputs)
        if call.name == "scan":
            stacked = sum(call.loop_counts)
            if not any(slot in self.views for slot in inputs[stacked:]):
                for slot in self.views.keys() & set(inputs):
                    self.cuts.setdefault(self.views[slot][0], None)
                return
        for own_inputs, operations, _ in map(body_of, bodies):
            first = len(inputs) - len(own_inputs)
            for position, (outer, inner) in enumerate(zip(inputs[first:], own_inputs, strict=True), first):
                shift = int(position >= stacked)
                self._data.update([inner] * (outer in self._data))
                if self._values.get(outer, -1) >= shift:
                    self._values[inner] = self._values[outer] - shift
                if outer in self.views:
                    weight, own = self.views[outer]
                    self.views[inner] = weight, {d - shift: origin for d, origin in own.items() if d >= shift}
            self.visit_all(operations)

    def _choose(self, operation: Operation) -> None:
        for position, slot in enumerate(operation.inputs):
            if slot in self.views:
                weight, own = self.views[slot]
                if weight not in self.cuts:
                    wanted = [d for d in self._preferred(operation, position) if d in own]
                    self.cuts[weight] = next((own[d] for d in wanted if slot.shape[d] >= self._pieces), None)
                    if wanted and len(own) == len(slot.shape) == 3 and operation.name == "dot_general":
                        self._note_misfit(operation.outputs[0], slot.shape[wanted[0]])
                self._values.update((slot, d) for d, origin in own.items() if origin == self.cuts[weight])

    def _preferred(self, operation: Operation, position: int) -> list[int]:
        """The dimensions along which to cut a weight that is first used here, best first."""
        slot, params = operation.inputs[position], operation.params
        if operation.name == "dot_general":
            theirs, found = self._values.get(operation.inputs[1 - position]), factors(operation)
            # Attention's heads may be cut. The features within a head may not, or all its scores must be summed.
            fitting = [f.operands[position] for f in found if f.operands[1 - position] == theirs]
            return [d for d in fitting if d in self.views[slot][1] or (d is not None and slot.shape[d] == 1)][:1]
        if operation.name == "conv_general_dilated":
            is_plain = position and params["feature_group_count"] == 1
            outputs, inputs = params["dimension_numbers"].rhs_spec[:2]
            return [inputs if operation.inputs[0] in self._values else outputs] if is_plain else []
        if operation.name == "gather":  # an embedding's vocabulary
            is_large = self.views[slot][0].nbytes >= _LEAST_TABLE * self._largest
            return list(params["dimension_numbers"].start_index_map) if is_large else []
        others = (own for own in operation.inputs if own in self._values and len(own.shape) == len(slot.shape))
        return [self._values[own] for own in others] if len(operation.outputs) == 1 else []

    def _follow(self, operation: Operation) -> None:
        values, misfits = self._values, [self._misfits[slot] for slot in operation.inputs if slot in self._misfits]
        if (
            operation.name == "gather"
            and values.get(operation.inputs[0]) in operation.params["dimension_numbers"].start_index_map
        ):
            return
        if misfits and self._attends(operation, misfits[0]):
            raise self._heads(operation, misfits[0])
        carry([operation], values)
        for output in operation.outputs:
            splits_one = operation.name == "reshape" and len(output.shape) == len(operation.inputs[0].shape) + 1
            if splits_one and output in values:
                self._note_misfit(output, output.shape[values[output]])
            if misfits and operation.name not in ("dot_general", "conv_general_dilated"):
                self._misfits.setdefault(output, misfits[0])

    def _attends(self, operation: Operation, heads: int) -> bool:
        """Whether it is a fused attention, or a product of activations for each row and head."""
        if operation.name != "dot_general" or not self.views.keys().isdisjoint(operation.inputs):
            return operation.name.startswith(FUSED)
        return any(not operation.inputs[0].shape[d] % heads for d in operation.params["dimension_numbers"][1][0][1:])

    def _note_misfit(self, slot: Slot, groups: int) -> None:
        if groups > 1 and groups % self._pieces:
            self._misfits[slot] = groups

    def _heads(self, operation: Operation, heads: int) -> InputError:
        return InputError(
            f"tensor is {self._pieces}, which does not divide the {heads} attention heads{operation.place}: "
            f"{heads} = {self._pieces} x {heads // self._pieces} + {heads % self._pieces}. Use "
            f"tensor={divisors_in_words(heads)}, and shard= for the rest."
        )
