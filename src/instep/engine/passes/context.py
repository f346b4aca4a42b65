"""The context axis: cut each sequence across devices, through the whole model.

Attention needs whole sequences. There an all-to-all gives each device whole sequences of some heads, and a second one
undoes that, so causal work is the same on all. Where the axis does not divide the heads, each device keeps its own
queries, and gathers the keys and values.
"""

import math
from collections.abc import Collection, Sequence

from instep.base.adapters.jaxprs import Operation, Slot, prune
from instep.base.checks import in_words
from instep.engine.graph import Graph, is_float, reached_from, renamed, sources_of
from instep.engine.passes.attention import (
    FUSED,
    Attention,
    attentions,
    in_blocks,
    queries_at_once,
    with_counted_positions,
)
from instep.engine.passes.dimensions import Dimensions, carry, follow, follow_rows
from instep.engine.passes.resharding import RESHARD, reshard
from instep.engine.passes.splits import splits
from instep.state.mesh import CONTEXT_AXIS
from instep.state.parallelism import Parallelism

# Scores on one device at a time: what a CPU's cache holds, and what keeps an accelerator busy.
_MOST_SCORES = {True: 2**20, False: 2**27}
_ALONG = ("conv_general_dilated", "cum", "fft", "sort", "top_k", "reduce_window", "select_and_")


def with_context(
    graph: Graph, batch: Sequence[Slot], learned: Collection[Slot], options: Parallelism, replicas: int, is_cpu: bool
) -> tuple[Graph, list[str]]:
    """Rows lead each of `batch`, and its sequences follow. Also says where whole sequences are on each device."""
    operations = prune(with_counted_positions(graph.operations), graph.outputs)
    rows = follow_rows(operations, batch)
    activations, count = reached_from(operations, batch) & set(learned), batch[0].shape[0]
    # An optimizer's products have no rows. But a single row is lost in a reshape, or taken for its sequence.
    if count > 1 or graph.is_training:
        activations &= rows.keys() if count > 1 else sources_of(operations, lambda own: own.is_backward)
    rewrite = _Rewrite(options, activations, rows)
    turns = math.ceil(count / ((options.micro_batch or count) * replicas))
    devices = options.context * options.tensor * replicas * turns
    for attention in list(attentions(operations, activations, rows if count > 1 else {})):
        at_once = queries_at_once(attention, devices, options.context, _MOST_SCORES[is_cpu])
        operations = rewrite.attend(attention, operations, graph.outputs, at_once)
    operations = prune(operations, graph.outputs)
    sequences = [slot for slot in batch if slot.shape[1:] and slot.shape[1] >= options.context]
    graph = graph.with_operations(rewrite.follow(operations, sequences), graph.outputs)
    is_short = not sequences and any(slot.shape[1:] for slot in batch)
    return graph, [] if is_short else rewrite.notes()


class _Rewrite:
    def __init__(self, options: Parallelism, activations: set[Slot], rows: Dimensions) -> None:
        self._options, self._activations, self._rows = options, activations, rows
        self._cut: Dimensions = {}
        self._whole: dict[str, None] = {}  # the places that need whole sequences
        self._operations: list[Operation] = []

    def notes(self) -> list[str]:
        if not any(slot in self._activations and len(slot.shape) > 2 for slot in self._cut):
            return ["the model has no sequences of features, so its devices repeat each other's work. Leave it out"]
        places = in_words([*list(self._whole)[:3], *["others"] * (len(self._whole) > 3)], "and")
        return [f"{places} cannot be cut along the sequence, so each device does all of that work"] * bool(places)

    def attend(
        self, attention: Attention, operations: list[Operation], outputs: list[Slot], at_once: int
    ) -> list[Operation]:
        scores, pieces = attention.scores, self._options.context * self._options.tensor
        batched = range(len(attention.product.params["dimension_numbers"][1][0]))
        heads = next((d for d in batched if d != self._rows.get(scores) and not scores.shape[d] % pieces), None)
        inside = attention.along(attention.queries if heads is None else heads)
        outside = attention.along(attention.keys) | attention.along(attention.queries)
        found = in_blocks(
            attention,
            operations,
            outputs,
            at_once,
            lambda slot, like: reshard(slot, CONTEXT_AXIS, inside.get(slot), like),
            lambda new, old, like: reshard(new, CONTEXT_AXIS, outside.get(old), like),
        )
        if found is None:
            self._whole[f"the attention{attention.product.place}"] = None
        return found or operations

    def follow(self, operations: Sequence[Operation], sequences: Collection[Slot]) -> list[Operation]:
        """With a `reshard` wherever the shardings would not follow the sequences by themselves."""
        new: dict[Slot, Slot] = {}
        for operation in operations:
            first = [slot for slot in operation.inputs if slot in sequences and slot not in new]
            new.update({slot: self._reshard(slot, 1, operation) for slot in first})
            self._cut.update(dict.fromkeys(first, 1))
            given = [(position, self._cut[slot]) for position, slot in enumerate(operation.inputs) if slot in self._cut]
            (own,) = renamed([operation], new)
            if operation.name == RESHARD and operation.params["axis"] == CONTEXT_AXIS:
                self._operations.append(own)
                self._note_reshard(operation)
            elif operation.name.startswith(FUSED) or any(_runs_along(operation, *place) for place in given):
                new.update(self._around(own, given))
            else:
                self._operations.append(own)
                new.update(self._through(operation, given))
        return self._operations

    def _note_reshard(self, operation: Operation) -> None:
        """Only those after an attention lead on to the model's own values."""
        (result,), dimension = operation.outputs, operation.params["dimension"]
        self._cut.update({result: dimension} if dimension is not None and result in self._rows else {})

    def _through(self, operation: Operation, given: Sequence[tuple[int, int]]) -> dict[Slot, Slot]:
        if given and operation.name == "reshape":
            (source,), (result,) = operation.inputs[:1], operation.outputs
            followed = dict(follow(operation, *given[0])).get(result)
            if followed is None or followed == self._rows.get(result):  # The rows and the sequence join, or part.
                inner = math.prod(source.shape[given[0][1] + 1 :])
                ends = (
                    d for d, size in enumerate(result.shape) if size > 1 and math.prod(result.shape[d + 1 :]) == inner
                )
                if (dimension := next(ends, followed)) != followed:
                    self._cut[result] = dimension  # type: ignore[assignment]
                    return {result: self._reshard(result, dimension, operation)}
        carry([operation], self._cut)
        return {}

    def _around(self, operation: Operation, given: Sequence[tuple[int, int]]) -> dict[Slot, Slot]:
        """It gets whole sequences, and its results are cut again."""
        is_fused, shape = operation.name.startswith(FUSED), operation.inputs[0].shape
        has_heads = is_fused and not operation.inputs[1].shape[2] % (self._options.context * self._options.tensor)
        inputs = list(operation.inputs)
        for position, _ in given:
            is_features = has_heads and len(inputs[position].shape) == 4 and inputs[position].shape[3] == shape[3]
            inputs[position] = self._reshard(inputs[position], 2 if is_features else None, operation)
        self._operations += renamed([operation], dict(zip(operation.inputs, inputs, strict=True)))
        if not has_heads and not operation.is_backward and any(slot in self._activations for slot in operation.outputs):
            self._whole[f"{operation.name}{operation.place}"] = None
        if is_fused:
            found = {slot: 1 for slot in operation.outputs if len(slot.shape) == 4 and slot.shape[3] == shape[3]}
        elif operation.name == "scan":
            found = {slot: 0 for slot in operation.outputs[operation.loop_counts[1] :] if slot in self._rows}
        else:
            rank, dimension = len(operation.inputs[given[0][0]].shape), given[0][1]
            found = {slot: dimension for slot in operation.outputs if len(slot.shape) == rank and slot in self._rows}
        found = {slot: d for slot, d in found.items() if slot.shape[d] >= self._options.context and is_float(slot)}
        self._cut.update(found)
        return {slot: self._reshard(slot, dimension, operation) for slot, dimension in found.items()}

    def _reshard(self, slot: Slot, dimension: int | None, like: Operation) -> Slot:
        self._operations.append(reshard(slot, CONTEXT_AXIS, dimension, like))
        return self._operations[-1].outputs[0]


def _runs_along(operation: Operation, position: int, dimension: int) -> bool:
    """Whether an entry of its result needs other places along this dimension of an operand."""
    if operation.name == "scan":
        return position >= sum(operation.loop_counts) and not dimension
    return operation.name.startswith(_ALONG) and all(own.operands[position] != dimension for own in splits(operation))
