"""Give each operation the stage of the weights that it works with. A poor choice costs only traffic."""

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.passes.dimensions import touches

_Stages = Mapping[tuple[str, ...], set[int]]  # by the path of a layer


def place(
    operations: Sequence[Operation], homes: Mapping[Slot, int], rows: Collection[Slot], last: int
) -> dict[Operation, int]:
    """An operation that needs nothing from any stage is left out. Each stage that wants its result computes that."""
    earliest = _first_needed(operations, homes, rows)
    of_layers = _homes_of_layers(operations, earliest, rows)
    tied = {slot.shape: stage for slot, stage in homes.items() if earliest[slot] < stage}
    of_forward: dict[tuple[str, ...], set[int]] = collections.defaultdict(set)
    where, found = dict(homes), dict[Operation, int]()
    at_hand = {slot: {stage} for slot, stage in homes.items()}  # for the forward pass's values
    for operation in operations:
        given = [slot for slot in operation.inputs if slot in where]
        if not given:
            if not operation.has_effects:
                continue
            stage = last
        elif not touches(operation, rows):
            home = tied.get(operation.outputs[0].shape) if operation.outputs else None
            stage = min((-slot.nbytes, where[slot] != home, where[slot]) for slot in given)[2]
            if earliest.keys() >= set(given):
                earliest.update(dict.fromkeys(operation.outputs, min(stage, max(map(earliest.__getitem__, given)))))
        elif not operation.is_backward:
            stage = max(*(earliest.get(slot, where[slot]) for slot in given), _only(of_layers, operation.path) or 0)
            for length in range(1, len(operation.path) + 1):
                of_forward[operation.path[:length]].add(stage)
            for slot in given:
                at_hand.get(slot, set()).add(stage)
        elif (known := _only(of_forward, operation.path)) is not None:
            stage = known
        else:
            latest = min((where[slot] for slot in given if slot not in at_hand), default=last)
            options = set(range(latest + 1)).intersection(*(at_hand[slot] for slot in given if slot in at_hand))
            stage = max(options, default=latest)
        found[operation] = stage
        where.update(dict.fromkeys(operation.outputs, stage))
        at_hand.update({} if operation.is_backward else {slot: {stage} for slot in operation.outputs})
    return found


def _first_needed(
    operations: Sequence[Operation], homes: Mapping[Slot, int], rows: Collection[Slot]
) -> dict[Slot, int]:
    """A weight's home, unless rows meet it before the weights of an earlier stage, as they do a tied embedding."""
    sources, order = {slot: [slot] for slot in homes}, dict[Slot, None]()
    for operation in (own for own in operations if not own.is_backward):
        weights = list(dict.fromkeys(weight for slot in operation.inputs for weight in sources.get(slot, ())))
        if touches(operation, rows):
            order.update(dict.fromkeys(weights))
        elif all(slot in sources or slot.value is not None or not slot.shape for slot in operation.inputs):
            sources.update(dict.fromkeys(operation.outputs, weights))
    backwards = list(order)[::-1]
    return {**homes, **dict(zip(backwards, itertools.accumulate(map(homes.__getitem__, backwards), min), strict=True))}


def _homes_of_layers(operations: Sequence[Operation], homes: Mapping[Slot, int], rows: Collection[Slot]) -> _Stages:
    """Those of the weights that each layer applies to rows."""
    weights, found = dict(homes), collections.defaultdict[tuple[str, ...], set[int]](set)
    for operation in (own for own in operations if not own.is_backward):
        stages = {weights[slot] for slot in operation.inputs if slot in weights}
        if stages and touches(operation, rows):
            for length in range(1, len(operation.path) + 1):
                found[operation.path[:length]] |= stages
        elif stages:
            weights.update(dict.fromkeys(operation.outputs, max(stages)))
    return dict(found)


def _only(stages: _Stages, path: tuple[str, ...]) -> int | None:
    """That of the innermost layer that has any, unless it has several."""
    own = next((stages[path[:length]] for length in range(len(path), 0, -1) if path[:length] in stages), set())
    return next(iter(own)) if len(own) == 1 else None
