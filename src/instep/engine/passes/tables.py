"""Keep an embedding's gradient as the rows that were used: between the replicas, and through the optimizer.

The second holds only where the other rows provably stay as they are, as under SGD and Adagrad. Momentum and Adam move
every row in each step, and so get the whole gradient, which each replica makes from the rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, barrier, trace
from instep.engine.graph import Custom, Graph
from instep.engine.keras_calls.dependence import ELEMENTWISE
from instep.engine.passes.dimensions import ALL_ROWS, follow_rows
from instep.engine.passes.variation import settle
from instep.engine.replicas.traced import SUM, from_all_replicas
from instep.state.mesh import padded

import jax
import jax.numpy as jnp
import numpy as np

_LEAST_BYTES, _LEAST_RATIO = 2**18, 4  # of a table, and of its rows to those that a step looks up
KEEPS_ZERO = ("abs", "convert_element_type", "copy", "div", "integer_pow", "neg", "sqrt", "square", "stop_gradient")
_Rows = tuple[Slot, Slot]  # their numbers, and what is added to each


def is_lookup(operation: Operation) -> bool:
    """Whether it takes whole rows, or adds to whole rows."""
    if operation.name not in ("gather", "scatter-add"):
        return False
    numbers, row = operation.params["dimension_numbers"], operation.inputs[0].shape[1:]
    if operation.name == "gather":
        chosen, dropped = numbers.start_index_map, numbers.collapsed_slice_dims
        window = tuple(operation.params["slice_sizes"][1:])
    else:
        chosen, dropped = numbers.scatter_dims_to_operand_dims, numbers.inserted_window_dims
        window = tuple(operation.inputs[2].shape[dimension] for dimension in numbers.update_window_dims)
    return tuple(chosen) == tuple(dropped) == (0,) and window == row and not numbers.operand_batching_dims


def with_sparse_gradients(graph: Graph, batches: Sequence[Slot], replicas: int) -> Graph:
    """The graph is the work of each of so many `replicas`, or with 1 of the global batch. `batches` hold the rows."""
    if not any(
        op.is_backward and op.name == "scatter-add" and op.outputs[0].nbytes >= _LEAST_BYTES for op in graph.operations
    ):
        return graph
    if replicas > 1:
        graph, gradients = _Exchange(settle(graph, batches)[0], (), replicas).rewritten()
    else:
        graph, gradients = _Exchange(graph, follow_rows(graph.operations, batches), 1).rewritten()
    for gradient, own in gradients.items():
        graph = _Update(graph, gradient, own).rewritten() or graph
    return graph


class _Builder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._operations: list[Operation] = []

    def _add(self, function: Callable[..., Sequence[Any]], *inputs: Slot) -> list[Slot]:
        operations, outputs = trace(function, inputs)
        self._operations += operations
        return outputs

    def _fill(self, output: Slot, function: Callable[..., Any], *inputs: Slot) -> None:
        """The function's last operation must give its result."""
        self._add(lambda *values: [function(*values)], *inputs)
        self._operations[-1].outputs = [output]


class _Exchange(_Builder):
    """Have every replica get all the rows of a gradient, in place of a sum of whole tables."""

    def __init__(self, graph: Graph, rows: Collection[Slot], replicas: int) -> None:
        super().__init__(graph)
        self._rows, self._replicas = rows, replicas
        self._travelling: set[Slot] = set()

    def rewritten(self) -> tuple[Graph, dict[Slot, _Rows]]:
        sparse: dict[Slot, list[_Rows]] = {}  # the tables that are zero apart from these
        for operation in self._graph.operations:
            name, inputs, output = operation.name, operation.inputs, next(iter(operation.outputs), None)
            if output is None or not output.shape or output.nbytes < _LEAST_BYTES:
                self._operations.append(operation)
                continue
            if name == "broadcast_in_dim" and _is_zero(inputs[0]):
                sparse[output] = []
            elif name in ("add", "add_any") and all(slot in sparse for slot in inputs):
                sparse[output] = [own for slot in inputs for own in sparse[slot]]
            elif name == "scatter-add" and inputs[0] in sparse and self._is_few(operation):
                sparse[output] = [*sparse[inputs[0]], self._flat(operation)]
            elif name == SUM and all(map(sparse.get, inputs)):
                sparse[output] = [self._from_all(operation, [sparse[slot][0] for slot in inputs])]
            if not sparse.get(output):
                self._operations.append(operation)
                continue
            sparse[output] = [tuple(self._add(_joined, *(slot for own in sparse[output] for slot in own)))]  # type: ignore[list-item]
            self._fill(output, functools.partial(_as_table, output), *sparse[output][0])
            self._operations[-1].is_backward = True
        graph = dataclasses.replace(self._graph, gradients=self._graph.gradients | self._travelling)
        graph = graph.with_operations(self._operations, graph.outputs)
        made = {slot for operation in graph.operations for slot in operation.outputs}
        return graph, {table: own[0] for table, own in sparse.items() if own and table in made}

    def _is_few(self, scatter: Operation) -> bool:
        table, indices, updates = scatter.inputs
        lead, windows = len(indices.shape) - 1, scatter.params["dimension_numbers"].update_window_dims
        is_plain = is_lookup(scatter) and tuple(windows) == tuple(range(lead, len(updates.shape))) and lead > 0
        count = math.prod(indices.shape) * self._replicas
        return scatter.is_backward and is_plain and 0 < _LEAST_RATIO * count <= table.shape[0]

    def _flat(self, scatter: Operation) -> _Rows:
        table, *own = scatter.inputs
        for index, slot in enumerate(own):
            if slot in self._rows:
                own[index] = Slot(slot.shape, slot.dtype)
                self._operations.append(Custom(None, [slot], [own[index]], ALL_ROWS, lambda value: [value]))  # type: ignore[arg-type]
        self._travelling.add(own[1])
        count, clips = table.shape[0], scatter.params["mode"] == jax.lax.GatherScatterMode.CLIP

        def flat(indices: jax.Array, updates: jax.Array) -> list[jax.Array]:
            """A row that does not exist gets the number after the last."""
            numbers = indices.ravel().clip(0, count - 1) if clips else indices.ravel()
            return [
                jnp.where((numbers >= 0) & (numbers < count), numbers, count),
                updates.reshape(-1, *table.shape[1:]),
            ]

        numbers, values = self._add(flat, *own)
        return numbers, values

    def _from_all(self, marker: Operation, parts: Sequence[_Rows]) -> _Rows:
        """Where the replicas' pieces differ in size, zeros for the first row fill the smaller ones up."""
        most, params = max(numbers.shape[0] for numbers, _ in parts), marker.params

        def joined(*arrays: jax.Array) -> list[jax.Array]:
            blocks = [padded(array, (most, *array.shape[1:])) for array in arrays]
            own = list(zip(params["groups"], blocks, strict=True))
            return [from_all_replicas(own, self._replicas, params["bucketing"])]

        numbers, values = (self._add(joined, *slots)[0] for slots in zip(*parts, strict=True))
        return numbers, values


class _Update(_Builder):
    """Follow a gradient with its used rows alone, and know of each value what it is in the other rows."""

    def __init__(self, graph: Graph, gradient: Slot, own: _Rows) -> None:
        super().__init__(graph)
        self._gradient, self._own = gradient, own
        self._used: dict[Slot, Slot] = {}
        self._elsewhere: dict[Slot, Slot | None] = {gradient: None}  # the table that it equals there, or None for zero
        fills = (op for op in graph.operations if op.name == "broadcast_in_dim" and not op.inputs[0].shape)
        self._constants = {op.outputs[0]: op.inputs[0] for op in fills}
        self._casts = {op.outputs[0]: op.inputs[0] for op in graph.operations if op.name == "convert_element_type"}

    def rewritten(self) -> Graph | None:
        """None unless the gradient leads only to new values of variables, and to sums such as its norm."""
        graph, count = self._graph, self._gradient.shape[0]
        if any(
            slot.shape == self._gradient.shape
            for slot in graph.shardings
            if not graph.shardings[slot].is_fully_replicated
        ):
            return None
        for operation in graph.operations:
            if self._gradient in operation.outputs:
                self._numbers, self._used[self._gradient] = self._add(functools.partial(_distinct, count), *self._own)
            elif self._elsewhere.keys().isdisjoint(operation.inputs):
                self._operations.append(operation)
            elif not self._follow(operation):
                return None
        changes = {new: old for old, new in graph.changes if new in self._elsewhere}
        if any(slot in self._elsewhere for slot in graph.results):
            return None
        if not changes or any(self._elsewhere[new] is not old for old, new in graph.changes if new in changes):
            return None
        # All old rows are read before any is overwritten. XLA would otherwise copy a table.
        self._operations.append(ready := barrier([self._used[new] for new in changes]))
        for (new, old), values in zip(changes.items(), ready.outputs, strict=True):
            self._fill(new, _with_rows, old, self._numbers, values)
        return graph.with_operations(self._operations, graph.outputs)

    def _follow(self, operation: Operation) -> bool:
        if len(operation.outputs) != 1:
            return False
        name, (output,), shape = operation.name, operation.outputs, self._gradient.shape
        zeros = [self._elsewhere.get(slot, slot) is None or self._is_constant_zero(slot) for slot in operation.inputs]
        if name == "reduce_sum" and zeros[0] and 0 in operation.params["axes"]:
            self._operations.append(dataclasses.replace(operation, inputs=[self._used[operation.inputs[0]]]))
            return True
        if name not in ELEMENTWISE or name in ("optimization_barrier", "sharding_constraint") or output.shape != shape:
            return False
        others = [self._elsewhere.get(slot, slot) for slot in operation.inputs]
        if (name in KEEPS_ZERO and zeros[0] and operation.params.get("y", 1) > 0) or (name == "mul" and any(zeros)):
            self._elsewhere[output] = None
        elif name in ("add", "add_any", "sub") and (zeros[1] or (zeros[0] and name != "sub")):
            self._elsewhere[output] = None if all(zeros) else others[zeros[0]]
        elif name == "select_n" and (all(zeros[1:]) or len(set(others[1:])) == 1):
            self._elsewhere[output] = None if all(zeros[1:]) else others[1]
        else:
            self._elsewhere[output] = None if self._clips_around_zero(operation, zeros) else output  # unknown
        inputs = list(map(self._rows_of, operation.inputs))
        (self._used[output],) = self._add(operation.apply, *inputs)
        return True

    def _rows_of(self, slot: Slot) -> Slot:
        if slot in self._constants:
            shape = (*self._numbers.shape, *slot.shape[1:]) if slot.shape[0] > 1 else slot.shape
            return self._add(lambda value: [jnp.broadcast_to(value, shape)], self._constants[slot])[0]
        if slot not in self._used and slot.shape[:1] == self._gradient.shape[:1]:
            (self._used[slot],) = self._add(lambda table, own: [table.at[own].get(mode="clip")], slot, self._numbers)
        return self._used.get(slot, slot)

    def _is_constant_zero(self, slot: Slot) -> bool:
        return _is_zero(self._constants.get(slot, slot))

    def _clips_around_zero(self, operation: Operation, zeros: Sequence[bool]) -> bool:
        if operation.name not in ("min", "max") or not any(zeros):
            return False
        bound = operation.inputs[zeros[0]]
        bound = self._constants.get(bound, bound)
        value = self._casts.get(bound, bound).value
        return value is not None and bool(np.all(np.asarray(value) * (1 if operation.name == "min" else -1) >= 0))


def _is_zero(slot: Slot) -> bool:
    return slot.value is not None and not slot.shape and not np.any(slot.value)


def _joined(*arrays: jax.Array) -> list[jax.Array]:
    return [jnp.concatenate(arrays[::2]), jnp.concatenate(arrays[1::2])]


def _scatter(scatter: Any, table: jax.Array, numbers: jax.Array, values: jax.Array) -> Any:
    windows = jax.lax.ScatterDimensionNumbers(tuple(range(1, table.ndim)), (0,), (0,))
    return scatter(table, numbers[:, None], values, windows, mode="drop")


def _as_table(table: Slot, numbers: jax.Array, values: jax.Array) -> Any:
    return _scatter(jax.lax.scatter_add, jnp.zeros(table.shape, table.dtype), numbers, values)


def _with_rows(table: jax.Array, numbers: jax.Array, values: jax.Array) -> Any:
    return _scatter(jax.lax.scatter, table, numbers, values)


def _distinct(count: int, numbers: jax.Array, values: jax.Array) -> list[jax.Array]:
    """Each row once, with the sum of its values. The places that are left over have the number `count`, and zeros."""
    ordered, order = jax.lax.sort((numbers, jnp.arange(len(numbers))), num_keys=1)
    places = jnp.cumsum(jnp.diff(ordered, prepend=ordered[:1]) > 0)
    totals = _scatter(
        jax.lax.scatter_add, jnp.zeros_like(values), jnp.where(ordered < count, places, len(places)), values[order]
    )
    return [_scatter(jax.lax.scatter_min, jnp.full_like(numbers, count), places, ordered), totals]
