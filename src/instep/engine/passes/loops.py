"""Take a loop's sums over rows once after it, and not on each turn.

The gradient of a recurrent layer adds a sum over rows to a running total at each time step. Here each replica keeps its
own part of that total. A value *in parts* has one more dimension, which runs over the replicas, and stands for its sum
along that dimension. It can pass through any linear operation, so this too changes only the order of additions.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Operation, Slot, body_of
from instep.engine.graph import Custom, accumulator, is_float
from instep.engine.passes.blocks import Blocks, as_all_rows, as_row_sum, for_a_kernel, in_parts
from instep.engine.passes.dimensions import ALL_ROWS, Dimensions, carry, carry_back
from instep.engine.passes.fences import is_fence, run_after
from instep.engine.passes.partial_sums import with_partial_sums
from instep.engine.passes.resharding import RESHARD, carry_axis
from instep.engine.passes.shardings import Shardings
from instep.state.mesh import DeviceMesh

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

MICRO_BATCHES = "micro_batches"  # the scope of their loops
IN_PARTS = "instep_in_parts"  # an operation that gives its operand in parts, for a total that outlives the program
Sums = list[tuple[Slot, Blocks]]

# The operands in which an operation is linear: in all of them together, or in any one while the others stay whole.
_LINEAR_TOGETHER = {
    **dict.fromkeys(("add", "add_any", "sub", "neg", "copy", "convert_element_type", "reduce_sum"), slice(None)),
    **dict.fromkeys(("concatenate", "stack", "pad", "slice", "split", "rev", "squeeze", "transpose"), slice(None)),
    **dict.fromkeys(("reshape", "broadcast_in_dim", "dynamic_slice", "div"), slice(1)),
    "dynamic_update_slice": slice(2),
    "select_n": slice(1, None),
}
_LINEAR_IN_ONE = {"mul", "dot_general"}


class Work(NamedTuple):
    """An operation as what each replica does by itself, and the outputs that are then still to be summed."""

    run: Callable[[], None] | None
    sums: Sums


def divide(operation: Operation, shardings: Shardings) -> Work:
    """The operation's work."""
    if operation.name == ALL_ROWS and shardings.has_rows(operation):
        return Work(None, [(operation.outputs[0], as_all_rows(operation, shardings))])
    if operation.name == RESHARD:
        return Work(functools.partial(_reshard, operation, shardings), [])
    if isinstance(operation, Custom) or not shardings.has_rows(operation):
        return Work(operation.run, [])
    if row_sum := as_row_sum(operation, shardings):
        return Work(None, [(operation.outputs[0], row_sum)])
    if operation.name == "scan":
        return _Loop(operation, shardings).work
    return Work(for_a_kernel(operation, shardings) or operation.run, [])


def _reshard(operation: Operation, shardings: Shardings) -> None:
    """The operand is pinned too, or XLA might make it in the new layout from operands that lie in the old."""
    value = operation.inputs[0].value
    for slot in (*operation.inputs, *operation.outputs):
        is_known = slot in shardings.rows and (slot in operation.outputs or shardings.cut(slot))
        value = jax.lax.with_sharding_constraint(value, shardings.of(slot)) if is_known else value
    operation.outputs[0].value = value


def inside(
    scan: Operation, inputs: Sequence[Slot], operations: Sequence[Operation], outputs: Sequence[Slot], outer: Shardings
) -> Shardings:
    """How the same axes cut the rows and the model in a scan's body."""
    constants, carries = scan.loop_counts
    carried = list(zip(inputs[constants:], outputs[:carries], strict=False))

    def follow(dimensions: Dimensions, extend: Callable[[Dimensions], Dimensions], least: int = -1) -> Dimensions:
        known = {}
        for index, (own, source) in enumerate(zip(inputs, scan.inputs, strict=True)):
            if source in dimensions and own.shape:
                dimension = max(dimensions[source] - (index >= constants + carries), least)
                known.update({own: dimension} if dimension >= 0 else {})
        while True:
            inner = extend(dict(known))
            if not (found := {first: inner[last] for first, last in carried if last in inner and first not in known}):
                return inner
            known |= found

    # Slices of one row on one replica look as if the rows were the turns.
    is_single = outer.mesh.replicas == 1 and is_micro_batches(scan)
    rows = follow(outer.rows, functools.partial(carry, operations), 0 if is_single else -1)
    inner = Shardings(outer.mesh, rows, uneven=outer.uneven)
    inner.note_sequences(operations)
    for axis, dimensions in outer.model.items():
        # A total lies as the state that it is to update.
        totals = {
            own: dimensions[total] - (n >= carries)
            for n, (own, total) in enumerate(zip(outputs, scan.outputs, strict=True))
            if dimensions.get(total, -1) >= (n >= carries) and own not in inner.rows
        }
        wanted = carry_back([op for op in operations if not inner.has_rows(op)], totals, outer.divides([axis]))
        extend = functools.partial(carry_axis, operations, axis=axis, accepts=outer.divides([axis]))
        inner.model[axis] = follow(dimensions, extend) | wanted
    return inner


def is_micro_batches(operation: Operation) -> bool:
    """Whether it is a loop over slices of the batch."""
    return operation.name == "scan" and operation.scope.endswith(MICRO_BATCHES)


def _sums_first(operations: Sequence[Operation], shardings: Shardings) -> list[Operation]:
    """Add to each running total as soon as its term is there, so that the term need not be kept."""
    made_at: dict[Slot, float] = {}
    places: dict[Operation, float] = {}
    for number, operation in enumerate(operations):
        can_move = not (shardings.has_rows(operation) or operation.has_effects)
        sources = [made_at[slot] for slot in operation.inputs if slot in made_at]
        places[operation] = max(sources) if can_move and sources else number
        made_at.update(dict.fromkeys(operation.outputs, places[operation]))
    return sorted(operations, key=places.__getitem__)


class _Loop:
    """A `scan`. Its inputs are constants, carried values and stacked ones; its outputs are the last two."""

    def __init__(self, scan: Operation, outer: Shardings) -> None:
        self._scan, self._mesh = scan, outer.mesh
        self._constants, self._carries = scan.loop_counts
        self._inputs, self._operations, self._outputs = body_of(scan.params["jaxpr"])
        self._carried = list(zip(self._inputs[self._constants :], self._outputs[: self._carries], strict=False))
        inner = inside(scan, self._inputs, self._operations, self._outputs, outer)
        self._operations = _sums_first(with_partial_sums(self._operations, self._outputs, inner), inner)
        self._work = [divide(operation, inner) for operation in self._operations]
        self._in_parts = self._find_parts(inner.rows)
        self._results, sums = [], []
        for index, (own, total) in enumerate(zip(self._outputs, scan.outputs, strict=True)):
            self._results.append(Slot((), None) if own in self._in_parts else total)
            if own in self._in_parts:
                stacked, cut = int(index >= self._carries), outer.cut(total)
                of_parts = {axis: dimension + (dimension >= stacked) for axis, dimension in cut.items()}
                add = functools.partial(jnp.sum, axis=stacked)
                sums.append((total, Blocks(self._results[-1:], [stacked], [of_parts], add, cut)))
        has_sums = any(
            work.sums or work.run != op.run or isinstance(op, Custom)
            for op, work in zip(self._operations, self._work, strict=True)
        )
        self.work = Work(self._run if has_sums else scan.run, sums)

    def _find_parts(self, rows: Collection[Slot]) -> set[Slot]:
        """The sums that only linear operations use on their way out of the loop, and all values on that way."""
        whole = set(rows)
        while True:
            parts = {total for work in self._work for total, _ in work.sums if is_float(total)} - whole
            known = -1
            while known < len(parts):
                known = len(parts)
                parts |= {first for first, last in self._carried if last in parts} - whole
                for operation, work in zip(self._operations, self._work, strict=True):
                    if not work.sums and linear_operands(operation, parts) and whole.isdisjoint(operation.outputs):
                        parts.update(operation.outputs)
            needed = {last for first, last in self._carried if first not in parts}
            for operation, work in zip(self._operations, self._work, strict=True):
                if work.sums or not parts.issuperset(operation.outputs) or not linear_operands(operation, parts):
                    needed.update(operation.inputs)
            if parts.isdisjoint(needed):
                return parts
            whole |= parts & needed

    def _run(self) -> None:
        values, params = [slot.value for slot in self._scan.inputs], self._scan.params
        constants, stacked = values[: self._constants], values[self._constants + self._carries :]
        start = [
            as_parts(value, self._mesh) if first in self._in_parts else value
            for (first, _), value in zip(self._carried, values[self._constants :], strict=False)
        ]

        def turn(state: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            for slot, value in zip(self._inputs, [*constants, *state, *items], strict=True):
                slot.value = value
            totals: dict[Slot, None] = {}  # that are new, and not yet used
            for operation, work in zip(self._operations, self._work, strict=True):
                if totals and self._mesh.platform == "cpu" and is_fence(operation):
                    run_after(operation, totals)
                    totals.clear()
                    continue
                self._perform(operation, work)
                totals = {slot: None for slot in totals if slot not in operation.inputs}
                totals.update(dict.fromkeys(slot for slot in operation.outputs if slot in self._in_parts))
            results = [slot.value for slot in self._outputs]
            return results[: self._carries], results[self._carries :]

        state, items = jax.lax.scan(turn, start, stacked, params["length"], params["reverse"], params["unroll"])
        for slot, value in zip(self._results, [*state, *items], strict=True):
            slot.value = value

    def _perform(self, operation: Operation, work: Work) -> None:
        if not work.sums and not self._in_parts.isdisjoint(operation.outputs):
            self._run_on_parts(operation)
        elif work.run is not None:
            work.run()
        for total, row_sum in work.sums:
            parts = in_parts({total: row_sum}, self._mesh)[total].operands[0].value
            if total in self._in_parts:
                parts = parts.astype(accumulator(total.dtype))
                total.value = parts if row_sum.base is None else parts + as_parts(row_sum.base.value, self._mesh)
            else:
                total.value = row_sum.finish(parts.sum(0), total)

    def _run_on_parts(self, operation: Operation) -> None:
        linear, dtype = linear_operands(operation, self._in_parts), accumulator(operation.outputs[0].dtype)
        values = [
            slot.value if index not in linear or slot in self._in_parts else as_parts(slot.value, self._mesh)
            for index, slot in enumerate(operation.inputs)
        ]
        values = [jnp.asarray(v, dtype) if is_float(s) else v for s, v in zip(operation.inputs, values, strict=True)]
        types = {name: dtype for name in ("new_dtype", "preferred_element_type") if name in operation.params}
        axes = tuple(0 if index in linear else None for index in range(len(values)))
        results = jax.vmap(lambda *operands: operation.apply(*operands, **types), axes)(*values)
        for slot, result in zip(operation.outputs, results, strict=True):
            slot.value = result


def as_parts(value: Any, mesh: DeviceMesh) -> jax.Array:
    """The first replica holds all of `value`, and the others zeros."""
    value = jnp.asarray(value, accumulator(jnp.result_type(value)))
    is_first = (jnp.arange(mesh.replicas) == 0).reshape(-1, *[1] * value.ndim)
    spec = PartitionSpec(mesh.data_axes or None, *[PartitionSpec.UNCONSTRAINED] * value.ndim)
    return jax.lax.with_sharding_constraint(jnp.where(is_first, value, 0), NamedSharding(mesh.jax_mesh, spec))  # type: ignore[no-any-return]


def linear_operands(operation: Operation, parts: Collection[Slot]) -> Sequence[int]:
    """The operands that must be in parts for the operation to run on parts. None are, if it cannot or need not."""
    given = [index for index, slot in enumerate(operation.inputs) if slot in parts]
    if not given or not all(map(is_float, operation.outputs)):
        return []
    if operation.name in _LINEAR_IN_ONE:
        return given if len(given) == 1 else []
    linear = range(len(operation.inputs))[_LINEAR_TOGETHER.get(operation.name, slice(0))]
    return linear if set(given) <= set(linear) else []
