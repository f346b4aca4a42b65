"""Choose the stage of each weight, by cutting the forward pass between layers."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot, body_of
from instep.base.errors import InputError
from instep.engine.passes.dimensions import product_flops
from instep.state.parallelism import Parallelism

import numpy as np

_FLOPS_A_BYTE = 4  # what an operation costs for writing its result
_OF_STATE = 0.92  # A stage's share of the weights counts so much, beside its share of the work.
_OF_TRAFFIC = 0.05  # of a stage's time, which is worth a cut of the usual width
_MUCH_MORE = 4  # times the work
_MOST_WIDTHS = 8  # that are tried


@dataclass
class Layer:
    """A stretch of the forward pass that begins with a layer's first use of weights."""

    start: int
    weights: list[Slot] = field(default_factory=list)
    reused: list[Slot] = field(default_factory=list)  # weights that belong to another layer
    cost: float = 0.0
    crossing: float = 0.0  # the bytes of activations that are alive at its start


def stages_of_weights(
    operations: Sequence[Operation],
    data: Iterable[Slot],
    weights: Collection[Slot],
    options: Parallelism,
    known: Mapping[Slot, int],
    is_first: bool,
) -> dict[Slot, int]:
    """For each of the `weights` that meets the `data`. Where some are `known`, the others join their neighbours.

    The options are meant for the strategy's first model. A later one takes as many stages as it can.
    """
    forward, layers = layers_of(operations, data, weights) if options.pipeline > 1 else ([], [])
    homes = [next((known[slot] for slot in layer.weights if slot in known), None) for layer in layers]
    if any(home is not None for home in homes):
        stages = np.maximum.accumulate([home or 0 for home in homes])
    elif options.split_points and layers and is_first:
        stages = np.searchsorted(named_cuts(forward, layers, options.split_points), range(len(layers)), "right")
    else:
        count = options.pipeline if is_first else min(options.pipeline, len(layers))
        stages = np.searchsorted(balanced(layers, count) if layers and count > 1 else [], range(len(layers)), "right")
    return {slot: int(stage) for layer, stage in zip(layers, stages, strict=True) for slot in layer.weights}


def layers_of(
    operations: Sequence[Operation], data: Iterable[Slot], weights: Collection[Slot]
) -> tuple[list[Operation], list[Layer]]:
    """The forward pass's work on data, and its stretches."""
    from_data, late = set(data), set[Slot]()
    sources: dict[Slot, list[Slot]] = {slot: [slot] for slot in weights}  # of what is made of weights alone
    forward, layers, seen, made_at = list[Operation](), list[Layer](), set[Slot](), dict[Slot, int]()
    start = 0  # of the operations that have this one's path
    for operation in operations:
        own = list(dict.fromkeys(weight for slot in operation.inputs for weight in sources.get(slot, ())))
        if operation.is_backward or not late.isdisjoint(operation.inputs):
            late.update(operation.outputs)
        elif from_data.isdisjoint(operation.inputs):
            sources.update(dict.fromkeys(operation.outputs if own else (), own))
        else:
            from_data.update(operation.outputs)
            is_same = forward and operation.path and operation.path == forward[-1].path
            start = start if is_same else len(forward)
            if new := [weight for weight in own if weight not in seen]:
                is_bias = not operation.path and all(len(weight.shape) < 2 for weight in new)
                layers += [Layer(start)] * (not layers or (layers[-1].start < start and not is_bias))
                layers[-1].weights += new
                seen.update(new)
            if own:
                layers[-1].reused += [weight for weight in own if weight not in layers[-1].weights]
            if own or any(slot in made_at for slot in operation.inputs):
                made_at.update(dict.fromkeys(operation.outputs, len(forward)))
            forward.append(operation)
    last_use = {slot: n for n, operation in enumerate(forward) for slot in operation.inputs if slot in made_at}
    alive, costs = np.zeros(len(forward) + 1), np.cumsum([0, *map(cost_of, forward)])
    for slot, last in last_use.items():
        alive[[made_at[slot] + 1, last + 1]] += slot.nbytes, -slot.nbytes
    for layer, end in zip(layers, [*(own.start for own in layers[1:]), len(forward)], strict=False):
        layer.cost, layer.crossing = costs[end] - costs[layer.start], alive[: layer.start + 1].sum()
    _move_tied_weights(layers)
    return forward, layers


def _move_tied_weights(layers: Sequence[Layer]) -> None:
    """An embedding belongs with the logits that it also makes, so that a stage's state follows its work."""
    owners = {weight: layer for layer in layers for weight in layer.weights}
    for layer in layers:
        for weight in dict.fromkeys(layer.reused):
            if layer.cost > _MUCH_MORE * (owner := owners[weight]).cost:
                owner.weights.remove(weight)
                owner.reused.append(weight)
                layer.reused = [other for other in layer.reused if other is not weight]
                layer.weights.append(weight)
                owners[weight] = layer


def cost_of(operation: Operation) -> float:
    """In FLOPs."""
    if operation.name == "scan":
        return float(operation.params["length"] * sum(map(cost_of, body_of(operation.params["jaxpr"])[1])))
    return product_flops(operation) + _FLOPS_A_BYTE * sum(slot.nbytes for slot in operation.outputs)


def balanced(layers: Sequence[Layer], count: int) -> list[int]:
    """The first layer of each later stage, so that the slowest is fast, none holds too much, and little crosses."""
    if len(layers) < count:
        repair = f"Use pipeline={len(layers)} or less" if layers[1:] else "Leave pipeline out"
        raise InputError(
            f"pipeline is {count}, and the model has {len(layers)} layer(s) with weights of their own, of which each "
            f"stage needs one. A loop or a branch counts as one. {repair}, and use shard= or tensor= for the rest."
        )
    work = np.cumsum([0, *(layer.cost for layer in layers)])
    state = np.cumsum([0, *(sum(slot.nbytes for slot in layer.weights) for layer in layers)])
    shares = [(own[None] - own[:, None]) / max(own[-1], 1) for own in (work, state)]
    loads = np.where(np.triu(np.ones_like(shares[0], bool), 1), np.maximum(shares[0], _OF_STATE * shares[1]), np.inf)
    widths = np.array([0, *(layer.crossing for layer in layers[1:]), 0])
    usual, choices = max(np.median(widths[1:-1]), 1), []
    for widest in np.unique(np.quantile(widths[1:-1], np.linspace(0, 1, _MOST_WIDTHS), method="lower")):
        load, cuts = _least_load(np.where(widths <= widest, loads, np.inf), count)
        choices.append((load * count + _OF_TRAFFIC * math.log2(1 + widest / usual), cuts))
    return min(choices)[1]


def _least_load(loads: np.ndarray, count: int) -> tuple[float, list[int]]:
    """`loads[a, b]` is that of a stage with the layers from a to before b. Among equals the most even wins."""
    powers = loads**8
    best, starts = powers[0], []
    for _ in range(count - 1):
        totals = best[:, None] + powers
        best = totals.min(0)
        starts.append(totals.argmin(0))
    cuts = [len(loads) - 1]
    for own in reversed(starts):
        cuts.insert(0, int(own[cuts[0]]))
    return float(max(loads[a, b] for a, b in zip([0, *cuts], cuts, strict=False))), cuts[:-1]


def named_cuts(forward: Sequence[Operation], layers: Sequence[Layer], names: Sequence[str]) -> list[int]:
    """The first layer at or after each of these."""
    paths, cuts = [f"/{'/'.join(operation.path)}/" for operation in forward], [0]
    for name in names:
        start = next((n for n, path in enumerate(paths) if f"/{name.strip('/')}/" in path), None)
        if start is None:
            own = [forward[layer.start].path for layer in layers]
            shared = next((n for n, names in enumerate(zip(*own, strict=False)) if len(set(names)) > 1), 0)
            known = [name for path in dict.fromkeys(path[shared : shared + 1] for path in own) for name in path][1:]
            examples = ", ".join(known[:6]) or "one that the step calls"
            raise InputError(
                f"split_points has {name!r}, and the step runs no such layer. Use a name such as {examples}."
            )
        cuts.append(int(np.searchsorted([layer.start for layer in layers], start)))
        if not cuts[-2] < cuts[-1] < len(layers):
            raise InputError(
                f"split_points has {name!r}, which leaves a stage without weights. List the layers in the order in "
                "which they run, with weights before the first, between any two, and from the last on."
            )
    return cuts[1:]
