"""Cut a traced step in two: what a worker computes from the values that it pulled, and what the servers compute.

A server gets the elementwise operations that lead to a variable's new value, and applies them to the values that it has
by then. That is all of most optimizers, and of `assign_add`, a moving average or a metric. No optimizer is named here.
"""

import collections
import dataclasses
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from instep.base.adapters.jaxprs import Operation, Slot, flatten, prune
from instep.engine.graph import Graph
from instep.servers.partitions import Partition
from instep.servers.update_rules import ELEMENTWISE, PARAMETERS, UpdateRule

import jax
import numpy as np


@dataclass(frozen=True)
class Update:
    """The servers' part for some variables of one shape, whose shards lie together."""

    rule: bytes
    read: list[Slot]  # variables. The first is written, and the last ones may be scalars.
    written: list[Slot]
    pushed: list[Slot]
    moved: set[Slot]  # the written ones whose new value follows from the server's own


def simplified(graph: Graph) -> Graph:
    """The graph without assignments that change nothing, and with a choice of values for each `cond` in an update.

    Loss scaling and gradient accumulation put all weights in one `cond`, which no single server could run.
    """
    operations, count = graph.operations, len(graph.written)
    while conds := _conds_before(operations, graph.outputs[:count]):
        operations = [new for old in operations for new in (_as_choice(old) if old in conds else [old])]
    order = sorted(range(count), key=lambda index: graph.inputs[index] is graph.outputs[index])
    changed = sum(old is not new for old, new in graph.changes)
    variables = [graph.written[index] for index in order]
    return dataclasses.replace(
        graph,
        operations=prune(operations, graph.outputs),
        written=variables[:changed],
        read=[*variables[changed:], *graph.read],
        inputs=[*(graph.inputs[index] for index in order), *graph.inputs[count:]],
        outputs=[*(graph.outputs[index] for index in order[:changed]), *graph.outputs[count:]],
    )


def find_updates(graph: Graph, partitions: Mapping[Slot, Partition], tables: Mapping[Slot, object]) -> list[Update]:
    """The updates of the variables in `layouts`. `tables` says which values are cut down to the same rows."""

    def family(slot: Slot) -> object:
        return partitions[slot].shape, partitions[slot].shards, tables.get(slot)

    groups = collections.defaultdict(list)
    for old, new in graph.changes:
        if old in partitions:
            groups[family(old)].append((old, new))
    return [
        _update(graph.operations, pairs, {slot for slot in partitions if not slot.shape or family(slot) == kin})
        for kin, pairs in groups.items()
    ]


def _update(operations: Sequence[Operation], pairs: Sequence[tuple[Slot, Slot]], at_hand: set[Slot]) -> Update:
    """`at_hand` are the variables that a server has beside the written ones."""
    written, results = map(list, zip(*pairs, strict=True))
    region = _servers_part(_elementwise_before(operations, results, written[0].shape), results, at_hand)
    made = [operation.outputs[0] for operation in region]
    used = dict.fromkeys([written[0], *(slot for operation in region for slot in operation.inputs), *results])
    leaves = [slot for slot in used if slot not in set(made)]
    read = [slot for slot in leaves if slot in at_hand]
    constants = [slot for slot in leaves if _is_constant(slot)]
    pushed = [slot for slot in leaves if slot not in at_hand and not _is_constant(slot)]
    moved = set(written).intersection(slot for operation in region for slot in operation.inputs)
    number = {slot: index for index, slot in enumerate([*read, *pushed, *constants, *made])}
    rule = UpdateRule(
        tuple(np.asarray(slot.value, slot.dtype) for slot in constants),
        tuple(
            (
                ELEMENTWISE.get(operation.name, "stop_gradient"),  # A server spreads a scalar where it is used.
                {name: value for name, value in operation.params.items() if name in PARAMETERS},
                tuple(number[slot] for slot in operation.inputs),
            )
            for operation in region
        ),
        tuple(number[slot] for slot in results),
    )
    return Update(pickle.dumps(rule), read, written, pushed, moved)


def _is_constant(slot: Slot) -> bool:
    return slot.value is not None and not slot.shape


def _is_elementwise(operation: Operation) -> bool:
    if operation.name == "broadcast_in_dim":
        return not operation.inputs[0].shape
    if operation.name not in ELEMENTWISE or operation.params.get("out_dtype") is not None:
        return False
    slots, ndim = (*operation.inputs, *operation.outputs), len(operation.outputs[0].shape)
    return all(len(slot.shape) in (0, ndim) and isinstance(slot.dtype, np.dtype) for slot in slots)


def _elementwise_before(operations: Sequence[Operation], results: Sequence[Slot], shape: object) -> list[Operation]:
    """The elementwise operations, on scalars or on that shape, that lead straight to `results`."""
    needed, found = set(results), []
    for operation in reversed(operations):
        if not needed.isdisjoint(operation.outputs) and _is_elementwise(operation):
            output = operation.outputs[0]
            if not output.shape or output.shape == shape:
                needed.update(operation.inputs)
                found.append(operation)
    return found[::-1]


def _servers_part(region: Sequence[Operation], results: Sequence[Slot], at_hand: set[Slot]) -> list[Operation]:
    """Leave to the worker what needs no variable, unless more bytes would then travel, as for a gradient's square."""
    uses = collections.Counter([*results, *(slot for operation in region for slot in set(operation.inputs))])
    on_server, kept = set(at_hand), []
    for operation in region:
        inputs, output = operation.inputs, operation.outputs[0]
        saves = any(slot.shape == output.shape and uses[slot] == 1 and not _is_constant(slot) for slot in inputs)
        is_free = not output.shape and not all(map(_is_constant, inputs))
        if not on_server.isdisjoint(inputs) or not (saves or is_free):
            on_server.add(output)
            kept.append(operation)
    return kept


def _conds_before(operations: Sequence[Operation], results: Sequence[Slot]) -> set[Operation]:
    needed, found = set(results), set()
    for operation in reversed(operations):
        if needed.isdisjoint(operation.outputs):
            continue
        if _is_elementwise(operation):
            needed.update(operation.inputs)
        elif operation.name == "cond" and not operation.has_effects:
            inner = [own for branch in _branches(operation) for own in branch[0]]
            if all(own.name != "while" for own in inner):  # It might not end on values that it was spared.
                found.add(operation)
    return found


def _branches(cond: Operation) -> list[tuple[list[Operation], list[Slot]]]:
    return [flatten(branch, cond.inputs[1:]) for branch in cond.params["branches"]]


def _as_choice(cond: Operation) -> list[Operation]:
    branches = _branches(cond)
    operations = [operation for own, _ in branches for operation in own]
    for output, *cases in zip(cond.outputs, *(outputs for _, outputs in branches), strict=True):
        inputs = [cond.inputs[0], *cases]
        traced = jax.make_jaxpr(jax.lax.select_n)(*(jax.ShapeDtypeStruct(own.shape, own.dtype) for own in inputs))
        operations.append(dataclasses.replace(flatten(traced, inputs)[0][0], outputs=[output]))
    return operations
