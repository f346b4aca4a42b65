"""Find each attention in a step, and run it on some queries at a time, so that its scores are never all there.

An attention is a product of two activations, the scores, of which a later product sums one dimension: the keys. What
lies between them may be anything, so masks, biases, caps and dropout need no rules. The backward pass has a loop of its
own, which computes the scores again.
"""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import in_order, renamed, traced_like
from instep.engine.passes.dimensions import Dimensions, carry, carry_back, factors, follow
from instep.engine.passes.slice_loops import SliceLoop
from instep.engine.passes.slicing import Slicing

import jax

FUSED = "dot_product_attention"  # how the names of cuDNN's operations begin
_QUERIES = "queries"  # the scope of the loops
_PRODUCTS = ("dot_general", "conv_general_dilated", "scan", "while", "cond")
_Square = dict[Slot, tuple[int, int]]  # values that run over two sequences, and those dimensions


@dataclass(frozen=True)
class Attention:
    """`product` makes the scores, and `operations` are all that take or make values of their size."""

    product: Operation
    queries: int
    keys: int
    operations: list[Operation]

    @property
    def scores(self) -> Slot:
        return self.product.outputs[0]

    def along(self, dimension: int) -> Dimensions:
        """The values of its operations that run along this dimension of the scores."""
        known, size, count = {self.scores: dimension}, self.scores.shape[dimension], 0

        def accepts(slot: Slot, own: int) -> bool:
            return slot.shape[own] > 1 and not slot.shape[own] % size

        while count < (count := len(known)):
            carry_back(self.operations, carry(self.operations, known, accepts), accepts)
        return known


def attentions(operations: Sequence[Operation], activations: Collection[Slot], rows: Dimensions) -> Iterator[Attention]:
    """In the order of their scores, which are `activations` too."""
    makers = {slot: operation for operation in operations for slot in operation.outputs}
    order, taken = {operation: number for number, operation in enumerate(operations)}, set[Operation]()
    for operation in operations:
        is_candidate = operation.name == "dot_general" and all(
            slot in activations for slot in (*operation.inputs, *operation.outputs)
        )
        if is_candidate and operation not in taken and (pair := _free_pair(operation, rows)):
            square, own = _downstream(operations[order[operation] :], pair)
            if (summed := _first_summed(own, square)) is not None:
                own = sorted({*own, *_upstream(own, square, makers)}, key=order.__getitem__)
                taken.update(own)
                yield Attention(operation, pair[1 - summed], pair[summed], own)


def in_blocks(
    attention: Attention,
    operations: Sequence[Operation],
    outputs: Collection[Slot],
    at_once: int,
    enter: Callable[[Slot, Operation], Operation],
    leave: Callable[[Slot, Slot, Operation], Operation],
) -> list[Operation] | None:
    """The operations with loops that make the attention's results, or None if its queries interact.

    `enter` gives an operation for each input of a loop, and `leave` one for each result, given the value that it was.
    """
    count, present = attention.scores.shape[attention.queries], set(operations)
    if not present.issuperset(attention.operations):  # It shares its scores with an earlier one.
        return None
    used = {*outputs, *(slot for op in present.difference(attention.operations) for slot in op.inputs)}
    slicing = Slicing(attention.operations, list(used), {attention.scores: attention.queries}, count)
    used.update(slot for op in attention.operations if op not in slicing.splits for slot in op.inputs)
    results = [slot for operation in slicing.splits for slot in operation.outputs if slot in used]
    before: dict[Operation, list[Operation]] = collections.defaultdict(list)
    entered: dict[Slot, Slot] = {}
    for wanted in _rounds(operations, slicing.splits, results):
        loop, like = SliceLoop(slicing, wanted, count, at_once, _QUERIES), slicing.makers[wanted[-1]]
        if slicing.mixing or any(map(slicing.is_made_in_slices, loop.inputs)):
            return None
        entries = [enter(slot, like) for slot in loop.inputs if slot.shape and slot not in entered]
        entered.update((entry.inputs[0], entry.outputs[0]) for entry in entries)
        inner, found = traced_like(like, loop.run, [entered.get(slot, slot) for slot in loop.inputs])
        exits = [leave(new, old, like) for new, old in zip(found, wanted, strict=True)]
        for exit_, old in zip(exits, wanted, strict=True):
            exit_.outputs = [old]
        before[like] += [*entries, *inner, *exits]
    kept = (
        own
        for operation in operations
        for own in (*before[operation], *[operation] * (operation not in slicing.splits))
    )
    return in_order(list(kept))


def with_counted_positions(operations: Sequence[Operation]) -> list[Operation]:
    """A causal mask may come from running sums of ones. As counts, its blocks can be made by themselves."""
    makers = {slot: operation for operation in operations for slot in operation.outputs}
    found: list[Operation] = []
    new: dict[Slot, Slot] = {}
    for operation in operations:
        source = makers.get(operation.inputs[0]) if operation.name == "cumsum" else None
        is_of_one_number = source is not None and source.name == "broadcast_in_dim" and not source.inputs[0].shape
        if source is None or not is_of_one_number or operation.params["reverse"] or not _is_whole(source.outputs[0]):
            found.append(operation)
            continue
        (result,) = operation.outputs
        count = functools.partial(jax.lax.broadcasted_iota, result.dtype, result.shape, operation.params["axis"])
        own, (new[result],) = traced_like(
            operation, lambda step, count=count: [(count() + 1) * step], source.inputs[:1]
        )
        found += own
    return [*renamed(found, new), *(own for own in operations if own.name == "cumsum" and own.outputs[0] in new)]


def _is_whole(slot: Slot) -> bool:
    return bool(jax.numpy.issubdtype(slot.dtype, jax.numpy.integer))


def _free_pair(product: Operation, rows: Dimensions) -> tuple[int, int] | None:
    """The longest dimension of the result that comes from each operand alone."""
    own = [f for f in factors(product) if f.output not in (None, rows.get(product.outputs[0])) and f.size > 1]
    sides = [[(f.size, f.output) for f in own if f.operands[1 - side] is None] for side in (0, 1)]
    return (max(sides[0])[1], max(sides[1])[1]) if all(sides) else None  # type: ignore[return-value]


def _follow_pair(operation: Operation, position: int, pair: tuple[int, int]) -> _Square:
    first, second = (dict(follow(operation, position, dimension)) for dimension in pair)
    return {slot: (d, second[slot]) for slot, d in first.items() if second.get(slot, d) != d}


def _downstream(operations: Sequence[Operation], pair: tuple[int, int]) -> tuple[_Square, list[Operation]]:
    """From the scores that the first operation makes, with the way of a softmax's maximum and sum."""
    square, narrow, found = {operations[0].outputs[0]: pair}, set[Slot](), [operations[0]]
    for operation in operations[1:]:
        given = [(position, square[slot]) for position, slot in enumerate(operation.inputs) if slot in square]
        if given or (operation.name not in _PRODUCTS and not narrow.isdisjoint(operation.inputs)):
            found.append(operation)
            for position, own in given:
                square.update(_follow_pair(operation, position, own))
            narrow.update(slot for slot in operation.outputs if operation.name not in _PRODUCTS)
    needed, kept = set[Slot](), []
    for operation in reversed(found):
        if operation is found[0] or not needed.isdisjoint(operation.outputs) or any(map(square.get, operation.inputs)):
            needed.update(operation.inputs)
            kept.append(operation)
    return square, kept[::-1]


def _first_summed(operations: Sequence[Operation], square: _Square) -> int | None:
    """Which of the two dimensions the next product adds up, in the same pass."""
    for operation in operations[1:]:
        if operation.name == "dot_general" and operation.is_backward == operations[0].is_backward:
            for slot, summed in zip(operation.inputs, operation.params["dimension_numbers"][0], strict=True):
                if len(found := [n for n, d in enumerate(square.get(slot, ())) if d in summed]) == 1:
                    return found[0]
    return None


def _upstream(operations: Sequence[Operation], square: _Square, makers: dict[Slot, Operation]) -> set[Operation]:
    """The makers of the other operands of that size, such as masks and the gradient of the probabilities."""
    found, pending = set(operations), list(operations)
    while pending:
        operation = pending.pop()
        for position, slot in enumerate(operation.inputs):
            if slot not in square and (pair := _pair_in(operation, position, square)):
                square[slot] = pair
                if slot in makers:
                    found.add(makers[slot])
                    pending.append(makers[slot])
    return found


def _pair_in(operation: Operation, position: int, square: _Square) -> tuple[int, int] | None:
    """The dimensions of an operand that run over both sequences."""
    shape = operation.inputs[position].shape
    ends = {end: d for d, size in enumerate(shape) if size > 1 for end in follow(operation, position, d)}
    for output in filter(square.get, operation.outputs):
        first, second = (ends.get((output, dimension)) for dimension in square[output])
        if first is not None and second is not None:
            return first, second
    if operation.name == "dot_general":  # The probabilities' gradient may meet them only in a product.
        for factor_pair in (square[slot] for slot in operation.inputs if slot in square):
            both = [
                f.operands[position] for d in factor_pair for f in factors(operation) if f.operands[1 - position] == d
            ]
            if None not in both:
                return both[0], both[1]  # type: ignore[return-value]
    return None


def _rounds(operations: Sequence[Operation], own: Collection[Operation], results: Sequence[Slot]) -> list[list[Slot]]:
    """The results, by how often the way to them has left the attention and come back, and by their pass."""
    depth: dict[Slot, int] = {}
    inner = {slot: operation for operation in own for slot in operation.outputs}
    wanted = set(results)
    for operation in operations:
        steps = [depth[slot] + (slot in wanted and operation not in own) for slot in operation.inputs if slot in depth]
        if steps or operation in own:
            depth.update(dict.fromkeys(operation.outputs, max(steps, default=0)))
    found = collections.defaultdict(list)
    for slot in results:
        found[depth[slot], inner[slot].is_backward].append(slot)
    return [found[key] for key in sorted(found)]


def queries_at_once(attention: Attention, devices: int, pieces: int, most_scores: int) -> int:
    """So that each of the `devices` has about that many scores at a time. Where it can, `pieces` divides it."""
    count = attention.scores.shape[attention.queries]
    most = min(max(most_scores * devices * count // math.prod(attention.scores.shape), 64), max(count // 2, 1))
    even = [n for n in range(most, most // 2, -1) if not count % n and not n % pieces]
    return even[0] if even else max(most - most % pieces, min(pieces, most))
