"""Find the operations that can run on some of a batch's rows at a time, and run them so."""

import collections
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, body_of
from instep.engine.graph import accumulator
from instep.engine.kernels import threefry
from instep.engine.passes.dimensions import Dimensions, follow
from instep.engine.passes.loops import linear_operands
from instep.engine.passes.row_numbers import OwnRows, own_rows
from instep.engine.passes.splits import PART, REDUCTIONS, Split, on_blocks, splits

import jax
import jax.numpy as jnp
import numpy as np

Form = tuple[Slot, int | None]  # a value's block along a dimension, its PART, or with None all of it
_CALLS = ("scan", "while", "cond")


@dataclass
class Work:
    """What a slice computes, and the values that it gets from outside."""

    steps: list[tuple[Operation, Split]] = field(default_factory=list)
    given: list[Form] = field(default_factory=list)


class Slicing:
    """Rows run over a dimension whose size is a multiple of `count`. `rows` has those of the inputs.

    In a body, all operations run for each slice. Elsewhere, one that has nothing to do with a slice runs once, outside.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        outputs: Sequence[Slot],
        rows: Dimensions,
        count: int,
        is_body: bool = False,
        zeros: Collection[Slot] = (),
        apart: Collection[Operation] = (),
    ) -> None:
        self._apart = apart  # additions whose terms are to be totals of their own
        self._operations, self._count, self._is_body = operations, count, is_body
        self._zeros = zeros  # inputs that are taken to be
        self.rows = dict(rows)  # and PART
        self.splits: dict[Operation, Split] = {}
        self.mixing: list[Operation] = []  # those that need all rows at once
        self.makers = {slot: operation for operation in operations for slot in operation.outputs}
        self._bodies: dict[Operation, list[_Body]] = {}
        self._renumbering: dict[Operation, OwnRows] = {}
        self._inside: set[Slot] = set()  # without rows, and yet made from something that a slice makes
        self._uses = collections.Counter([*outputs, *(slot for op in operations for slot in op.inputs)])
        for operation in operations:
            self._visit(operation)

    def is_made_in_slices(self, slot: Slot) -> bool:
        """Whether the value comes from an operation that runs for each slice."""
        return self.makers.get(slot) in self.splits

    def is_zero(self, slot: Slot) -> bool:
        """Whether it is known to be."""
        maker = self.makers.get(slot)
        if slot in self._zeros:
            return True
        if maker is not None and maker.name in ("broadcast_in_dim", "convert_element_type"):
            return self.is_zero(maker.inputs[0])
        return slot.value is not None and not slot.shape and jnp.issubdtype(slot.dtype, jnp.number) and not slot.value

    def work_for(self, wanted: Iterable[Form]) -> Work:
        """What a slice must do to have these."""
        forms: dict[Slot, dict[int | None, None]] = collections.defaultdict(dict)
        work, made = Work(), set[Form]()
        for slot, dimension in wanted:
            forms[slot][dimension] = None
        for operation in reversed(self._operations):
            asked = [(n, d) for n, slot in enumerate(operation.outputs) for d in list(forms.get(slot, ()))]
            for split in dict.fromkeys(filter(None, (self._split_for(operation, n, d) for n, d in asked))):
                work.steps.append((operation, split))
                made.update(zip(operation.outputs, split.outputs, strict=True))
                for slot, dimension in zip(operation.inputs, split.operands, strict=True):
                    forms[slot][dimension] = None
        work.steps.reverse()
        work.given = [
            (slot, d) for slot, own in forms.items() for d in own if {(slot, d), (slot, None)}.isdisjoint(made)
        ]
        return work

    def run(self, work: Work, given: Mapping[Form, Any], wanted: Iterable[Form], ids: jax.Array) -> list[Any]:
        """Compute for the rows with these numbers. A block that is not `given` is taken from the whole."""
        values = dict(given)

        def read(slot: Slot, dimension: int | None) -> Any:
            if (slot, dimension) in values:
                return values[slot, dimension]
            whole = values.get((slot, None), slot.value)
            return whole if dimension in (None, PART) else self._take(whole, dimension, ids)

        for operation, split in work.steps:
            results = self._compute(operation, split, list(map(read, operation.inputs, split.operands)), ids)
            values.update(zip(zip(operation.outputs, split.outputs, strict=True), results, strict=True))
        return [read(*form) for form in wanted]

    def _visit(self, operation: Operation) -> None:
        known = [self.rows.get(slot) for slot in operation.inputs]
        if PART in known and (split := self._on_parts(operation, known)) is not None:
            self._accept(operation, split)
            return
        if PART in known and not self._is_body:  # The total is ready before a later pass over the slices.
            known = [None if dimension == PART else dimension for dimension in known]
        if all(dimension is None for dimension in known):
            if not self._inside.isdisjoint(operation.inputs) and not operation.has_effects:
                self._inside.update(operation.outputs)
        elif (split := self._find(operation, known)) is not None:
            self._accept(operation, split)
        else:
            self.mixing.append(operation)
            for position, dimension in enumerate(known):
                for output, d in () if dimension in (None, PART) else follow(operation, position, dimension):
                    self.rows.update({output: d} if output.shape[d] and not output.shape[d] % self._count else {})

    def _accept(self, operation: Operation, split: Split) -> None:
        self.splits[operation] = split
        for slot, dimension in zip(operation.outputs, split.outputs, strict=True):
            self.rows.update({} if dimension is None else {slot: dimension})
            self._inside.update([slot] * (dimension is None))

    def _on_parts(self, operation: Operation, known: Sequence[int | None]) -> Split | None:
        """A linear operation may come before the sum. Outside a body, only those that save memory do."""
        parts = [slot for slot, dimension in zip(operation.inputs, known, strict=True) if dimension == PART]
        is_worthwhile = operation.name in ("transpose", "add_any") and all(self._uses[slot] == 1 for slot in parts)
        is_worthwhile &= operation not in self._apart
        if not (self._is_body or is_worthwhile) or set(known) - {PART, None} or not all(map(self._is_sum, parts)):
            return None
        linear = linear_operands(operation, parts)
        if not linear or not all(known[n] == PART or self.is_zero(operation.inputs[n]) for n in linear):
            return None
        if not self._is_body and len({self.makers[slot].is_backward for slot in parts}) > 1:
            return None
        return Split(tuple(known), (PART,) * len(operation.outputs))

    def _is_sum(self, part: Slot) -> bool:
        maker = self.makers.get(part)
        return maker is None or maker.name not in REDUCTIONS

    def _find(self, operation: Operation, known: Sequence[int | None]) -> Split | None:
        if operation.name == "optimization_barrier":
            return Split(tuple(known), tuple(known))
        if operation.name in _CALLS:
            return None if operation.has_effects else self._of_call(operation, list(known))
        renumbering = {own.split: own for own in own_rows(operation, self.makers)}
        for split in (*renumbering, *splits(operation)):
            if all(d in (None, own) for d, own in zip(known, split.operands, strict=True)) and self._fits(
                operation, split
            ):
                self._renumbering.update({operation: renumbering[split]} if split in renumbering else {})
                is_onto_something = split.outputs == (PART,) and split.operands[0] is None
                return None if is_onto_something and not self.is_zero(operation.inputs[0]) else split
        return None

    def _fits(self, operation: Operation, split: Split) -> bool:
        forms = zip((*operation.inputs, *operation.outputs), (*split.operands, *split.outputs), strict=True)
        return all(d is None or d == PART or not slot.shape[d] % self._count for slot, d in forms)

    def _split_for(self, operation: Operation, position: int, dimension: int | None) -> Split | None:
        """How a slice gets that form of an output. None means from outside."""
        if operation in self.splits:
            is_a_total = dimension != PART and self.splits[operation].outputs[position] == PART
            return None if is_a_total else self.splits[operation]
        if operation in self.mixing:
            return None
        for split in splits(operation) if dimension not in (None, PART) else ():
            if split.outputs[position] == dimension and self._fits(operation, split):
                return split
        is_here = self._is_body or operation.outputs[position] in self._inside
        return Split((None,) * len(operation.inputs), (None,) * len(operation.outputs)) if is_here else None

    def _of_call(self, call: Operation, known: list[int | None]) -> Split | None:
        """Go round until each input has the form that the bodies want of it, and that they hand on."""
        params, before = call.params, None
        constants, carried = (
            call.loop_counts if call.name == "scan" else (len(known) - len(call.outputs), len(call.outputs))
        )
        stacked, carried = (len(known), 0) if call.name == "cond" else (constants + carried, carried)
        if call.name == "while":
            first = params["cond_nconsts"]
            own = [
                (params["body_jaxpr"], range(first, stacked)),
                (params["cond_jaxpr"], [*range(first), *range(constants, stacked)]),
            ]
        else:
            own = [
                (jaxpr, range(call.name == "cond", len(known))) for jaxpr in params.get("branches") or [params["jaxpr"]]
            ]
        bodies = self._bodies[call] = [_Body(jaxpr, list(positions), self._count) for jaxpr, positions in own]
        results: list[int | None] = [None] * len(call.outputs)
        # A total that starts at zero shows itself in the first round, in which all such values count as zeros.
        zeros = [n for n in range(constants, constants + carried) if known[n] is None and self.is_zero(call.inputs[n])]
        while before != (before := (list(known), list(results), zeros)):
            if 0 in known[stacked:] or (call.name == "cond" and known[0] is not None):
                return None
            for number, body in enumerate(bodies):
                is_condition = call.name == "while" and number == 1
                inner = [d - 1 if n >= stacked and d not in (None, PART) else d for n, d in enumerate(known)]
                if (found := body.analyse(inner, [None] if is_condition else results, zeros)) is None:
                    return None
                if is_condition and found != [None]:
                    return None
                results = results if is_condition else found
                for position, dimension in body.blocks_wanted():
                    known[position] = dimension + (position >= stacked)
            zeros = []
            for index in range(carried):
                forms = {known[constants + index], results[index]} - {None}
                known[constants + index] = results[index] = next(iter(forms), None)
                is_fresh = self.rows.get(start := call.inputs[constants + index]) == PART and self._is_body
                if len(forms) > 1 or (PART in forms and not (is_fresh or self.is_zero(start))):
                    return None
        outputs = [
            d if d is None or d == PART else d + (call.name == "scan" and n >= carried) for n, d in enumerate(results)
        ]
        operands = [None if d == PART and self.is_zero(slot) else d for slot, d in zip(call.inputs, known, strict=True)]
        if not all(body.is_settled() for body in bodies):
            return None
        return Split(tuple(operands), tuple(outputs))

    def _compute(self, operation: Operation, split: Split, values: list[Any], ids: jax.Array) -> list[Any]:
        name, params, dimension = operation.name, operation.params, split.outputs[0]
        if name in _CALLS and operation in self.splits:
            return self._call(operation, values, ids)
        if dimension is None or name == "optimization_barrier" or PART in split.operands:
            is_wide = PART in split.operands and not self._is_body  # as the totals are
            with operation.as_traced():
                return operation.apply(*(jnp.asarray(v, accumulator(v.dtype)) if is_wide else v for v in values))
        if name == "iota" and params["dimension"] == dimension:
            numbers = self._take(np.arange(params["shape"][dimension]), 0, ids).astype(params["dtype"])
            shape = [len(numbers) if d == dimension else size for d, size in enumerate(params["shape"])]
            return [jax.lax.broadcast_in_dim(numbers, shape, [dimension])]
        if name == "random_bits" and split.operands == (None,):
            return [self._random_bits(values[0], params["shape"], dimension, ids).astype(operation.outputs[0].dtype)]
        if operation in self._renumbering:
            return operation.apply(*self._renumbering[operation].renumbered(values))
        results = on_blocks(operation, split, values, lambda size: size // self._count * len(ids))
        return [results[0].astype(operation.outputs[0].dtype)] if dimension == PART and self._is_body else results

    def _call(self, call: Operation, values: list[Any], ids: jax.Array) -> list[Any]:
        bodies, params = self._bodies[call], call.params
        if call.name == "cond":
            return jax.lax.switch(values[0], [body.function(ids) for body in bodies], *values[1:])  # type: ignore[no-any-return]
        if call.name == "while":
            first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            turn, goes_on = (body.function(ids) for body in bodies)
            return jax.lax.while_loop(
                lambda own: goes_on(*values[:first], *own)[0],
                lambda own: turn(*values[first:second], *own),
                values[second:],
            )
        (constants, carried), turn = call.loop_counts, bodies[0].function(ids)

        def step(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            results = turn(*values[:constants], *state, *items)
            return results[:carried], results[carried:]

        start, items = values[constants : constants + carried], values[constants + carried :]
        state, stacked = jax.lax.scan(step, start, items, params["length"], params["reverse"], params["unroll"])
        return [*state, *stacked]

    def _take(self, whole: Any, dimension: int, ids: jax.Array) -> jax.Array:
        each = jnp.shape(whole)[dimension] // self._count
        return jnp.take(whole, (ids[:, None] * each + jnp.arange(each)).ravel(), dimension, mode="clip")

    def _random_bits(self, key: Any, shape: Sequence[int], dimension: int, ids: jax.Array) -> jax.Array:
        """The slice's own entries of what the whole batch would draw. A position may need two words."""
        inner = math.prod(shape[dimension + 1 :])
        starts = np.arange(math.prod(shape[: dimension + 1]), dtype="uint64") * inner
        starts = starts.reshape(*shape[: dimension + 1], *[1] * len(shape[dimension + 1 :]))
        high, low = (self._take(word.astype("uint32"), dimension, ids) for word in (starts >> 32, starts))
        position = low + threefry.positions(shape[dimension + 1 :], shape[dimension + 1 :])
        high = high + (position < low) if math.prod(shape) >= 2**32 else high
        return threefry.bits_at(jax.random.key_data(key), high, position)


class _Body:
    """That of a loop or a branch, whose inputs are at `positions` among the call's."""

    def __init__(self, jaxpr: Any, positions: Sequence[int], count: int) -> None:
        self._inputs, self._operations, self._outputs = body_of(jaxpr)
        self._positions, self._count = positions, count

    def analyse(
        self, known: Sequence[int | None], results: Sequence[int | None], zeros: Collection[int]
    ) -> list[int | None] | None:
        """The forms of its results, which are at least `results`. None if it needs all rows at once."""
        self._forms = [(slot, known[position]) for slot, position in zip(self._inputs, self._positions, strict=True)]
        rows = {slot: dimension for slot, dimension in self._forms if dimension is not None}
        self._slicing = slicing = Slicing(
            self._operations,
            self._outputs,
            rows,
            self._count,
            True,
            {slot for slot, n in zip(self._inputs, self._positions, strict=True) if n in zeros},
        )
        pairs = list(zip(self._outputs, results, strict=True))
        self._results = [(slot, slicing.rows.get(slot, wanted)) for slot, wanted in pairs]
        self._work = slicing.work_for(self._results)
        agrees = all(wanted in (None, own) for (_, wanted), (_, own) in zip(pairs, self._results, strict=True))
        return [dimension for _, dimension in self._results] if agrees and (zeros or not slicing.mixing) else None

    def blocks_wanted(self) -> list[tuple[int, int]]:
        """The position and the dimension of each input without rows of which it needs a block alone."""
        given, forms = self._work.given, zip(self._forms, self._positions, strict=True)
        wanted = {slot: d for slot, d in given if d is not None and d != PART and (slot, None) not in given}
        return [(position, wanted[slot]) for (slot, known), position in forms if known is None and slot in wanted]

    def is_settled(self) -> bool:
        """Whether all that it gives as a part is one, of a sum."""
        slicing = self._slicing
        parts = [slot for slot, dimension in self._results if dimension == PART]
        return all(slicing.is_zero(s) or (slicing.rows.get(s) == PART and slicing._is_sum(s)) for s in parts)

    def function(self, ids: jax.Array) -> Callable[..., list[Any]]:
        """From its inputs to its results, for these rows."""
        return lambda *own: self._slicing.run(self._work, dict(zip(self._forms, own, strict=True)), self._results, ids)
