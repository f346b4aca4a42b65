"""Find the variables of which a step uses only some rows, and compute as if each had no others."""

import collections
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, prune
from instep.base.frames import warn
from instep.engine.graph import Graph, reached_from
from instep.engine.passes.tables import KEEPS_ZERO, is_lookup
from instep.servers.update_rules import ELEMENTWISE

import jax
import jax.numpy as jnp
import numpy as np

_REDUCTIONS = {"reduce_sum": 0, "reduce_and": True, "reduce_or": False, "reduce_max": -np.inf, "reduce_min": np.inf}
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")
_WORTH_A_WARNING = 2**20  # values


@dataclass(eq=False)
class Table:
    """Values that share their rows: a looked-up variable, its gradient, its optimizer's state and all between."""

    slots: set[Slot]
    rows: int
    operations: list[Operation] = field(default_factory=list)  # that read or write those values
    means: set[Operation] = field(default_factory=set)  # sums over the rows that are then divided by their number

    @property
    def lookups(self) -> dict[tuple[Slot, bool], None]:
        """Each array of row numbers, and whether those out of range count as the nearest row."""
        return dict.fromkeys(_lookup(operation) for operation in self.operations if is_lookup(operation))

    @property
    def capacity(self) -> int:
        """The most rows that a step can use."""
        return max(1, min(self.rows, sum(math.prod(indices.shape) for indices, _ in self.lookups)))


class Choice:
    """The rows of a table that one step uses, and each lookup's places among them."""

    def __init__(self, table: Table, indices: Sequence[np.ndarray], clipped: Sequence[bool], capacity: int) -> None:
        pairs = zip(indices, clipped, strict=True)
        wanted = np.concatenate([own.clip(0, table.rows - 1) if clips else own for own, clips in pairs], axis=None)
        is_valid = (wanted >= 0) & (wanted < table.rows)
        self.rows, found = np.unique(wanted[is_valid], return_inverse=True)
        places = np.full(len(wanted), capacity, "int32")
        places[is_valid] = found
        parts = np.split(places, np.cumsum([own.size for own in indices[:-1]], dtype=int))
        self.places = [part.reshape(own.shape) for part, own in zip(parts, indices, strict=True)]


def find_tables(graph: Graph, remote: set[Slot], optimizer_state: set[Slot]) -> list[Table]:
    """The tables for which the used rows give the step's results. `remote` are the variables on the servers."""
    variables = graph.variables
    tables = _groups(graph, remote)
    looked_up = {slot for table in tables for slot in table.slots}
    found = []
    for table in tables:
        reason = _obstacle(table, graph, remote, looked_up) or _partial_result(table, graph, optimizer_state)
        largest = max(table.slots & remote, key=lambda slot: (variables[slot].trainable, math.prod(slot.shape)))
        if reason is None:
            found.append(table)
        elif math.prod(largest.shape) >= _WORTH_A_WARNING:
            warn(f"Each step moves all rows of {variables[largest].path}, because {reason}.")
    return found


def rewrites(table: Table, places: Sequence[Any], count: Any) -> Iterator[tuple[Operation, Callable[..., list[Any]]]]:
    """How the operations that depend on the number of rows work on `capacity` rows, of which `count` are in use."""
    by_lookup, capacity = dict(zip(table.lookups, places, strict=True)), table.capacity

    def rewritten(operation: Operation) -> Callable[..., list[Any]]:
        def compute(*values: Any) -> list[Any]:
            if is_lookup(operation):
                return operation.apply(values[0], by_lookup[_lookup(operation)], *values[2:])
            if operation.name in _REDUCTIONS:
                is_used = jnp.expand_dims(jnp.arange(capacity) < count, range(1, values[0].ndim))
                neutral = np.asarray(_REDUCTIONS[operation.name]).astype(values[0].dtype)
                (total,) = operation.apply(jnp.where(is_used, values[0], neutral))
                scale = table.rows / jnp.maximum(count, 1)
                return [(total * scale).astype(total.dtype) if operation in table.means else total]
            size = "shape" if operation.name == "broadcast_in_dim" else "new_sizes"
            return operation.apply(*values, **{size: (capacity, *operation.outputs[0].shape[1:])})

        return compute

    for operation in table.operations:
        if is_lookup(operation) or _reduces_rows(operation) or operation.name in _RESHAPES[:2]:
            yield operation, rewritten(operation)


def _groups(graph: Graph, remote: set[Slot]) -> list[Table]:
    """The sets of values that row-wise operations connect, where they hold a variable and a lookup."""
    neighbours: dict[Slot, list[Slot]] = collections.defaultdict(list)
    for linked in (*map(_row_wise, graph.operations), *map(list, graph.changes)):
        for slot in linked:
            neighbours[slot] += linked
    tables: list[Table] = []
    for operation in graph.operations:
        start = operation.inputs[0] if operation.name == "gather" and is_lookup(operation) else None
        if start is None or any(start in table.slots for table in tables):
            continue
        slots, unseen = {start}, [start]
        while unseen:
            unseen += (new := set(neighbours[unseen.pop()]) - slots)
            slots |= new
        touching = [own for own in graph.operations if not slots.isdisjoint((*own.inputs, *own.outputs))]
        tables.append(Table(slots, start.shape[0], touching))
    return [table for table in tables if table.rows > 1 and table.slots & remote]


def _row_wise(operation: Operation) -> list[Slot]:
    """The inputs and the output of which row n depends only on row n."""
    name, inputs, output = operation.name, operation.inputs, next(iter(operation.outputs), None)
    if output is None or not output.shape:
        return []
    alike = [slot for slot in inputs if slot.shape[:1] == output.shape[:1]]
    if name in ELEMENTWISE or name == "squeeze" or (name in _REDUCTIONS and not _reduces_rows(operation)):
        return [output, *alike] if alike else []
    if name == "broadcast_in_dim":
        has_rows = tuple(operation.params["broadcast_dimensions"][:1]) == (0,)
        return [output, *(alike if has_rows else [])]
    if name == "reshape" and alike and operation.params["dimensions"] is None:
        return [output, *alike]
    return [output, inputs[0]] if name == "scatter-add" and is_lookup(operation) else []


def _lookup(operation: Operation) -> tuple[Slot, bool]:
    mode, modes = operation.params["mode"], jax.lax.GatherScatterMode
    return operation.inputs[1], mode == modes.CLIP or (operation.name == "gather" and mode != modes.FILL_OR_DROP)


def _reduces_rows(operation: Operation) -> bool:
    return operation.name in _REDUCTIONS and 0 in operation.params["axes"]


def _obstacle(table: Table, graph: Graph, remote: set[Slot], looked_up: set[Slot]) -> str | None:
    """Why the step needs every row."""
    slots = table.slots
    for operation in table.operations:
        is_read = operation.name == "gather" and is_lookup(operation)
        allowed = operation.inputs[:1] if is_read or _reduces_rows(operation) else _row_wise(operation)
        if any(slot in slots and slot not in allowed for slot in (*operation.inputs, *operation.outputs)):
            return f"the operation {operation.name} uses them, and not only a lookup"
    if slots - remote - {slot for operation in table.operations for slot in operation.outputs}:
        return "it meets an array of as many rows that is not on the servers"
    if not slots.isdisjoint(graph.results):
        return "the step returns them"
    for_indices = prune(graph.operations, [indices for indices, _ in table.lookups], effects=False)
    if any(not looked_up.isdisjoint(operation.inputs) for operation in for_indices):
        return "its rows are chosen by a lookup in another variable"
    changed = {new: v for new, v in zip(graph.outputs, graph.written, strict=False) if new in slots}
    from_gradients = reached_from(
        graph.operations, (op.outputs[0] for op in table.operations if op.name == "scatter-add")
    )
    if changed and not (any(v.trainable for v in changed.values()) and from_gradients.issuperset(changed)):
        return "the step assigns them, and not from the gradient of a lookup"
    return None


def _partial_result(table: Table, graph: Graph, optimizer_state: set[Slot]) -> str | None:
    """An optimizer may take a norm over the used rows alone, and nothing else may. This also notes the means."""
    zeros = _zero_in_other_rows(table)
    made_by = {operation.outputs[0]: operation for operation in table.operations}

    def is_exact(reduction: Operation) -> bool:
        (operand,), source = reduction.inputs, made_by.get(reduction.inputs[0])
        if reduction.name == "reduce_and":
            return source is not None and source.name == "is_finite" and source.inputs[0] in zeros
        return reduction.name == "reduce_sum" and operand in zeros

    if any(op.name == "add_any" and not zeros.issuperset(op.inputs) for op in table.operations):
        return "its gradient reaches all of them, as under a regularizer"
    partial = [operation for operation in table.operations if _reduces_rows(operation) and not is_exact(operation)]
    table.means = {operation for operation in partial if _is_divided(operation, graph)}
    own = {new for old, new in graph.changes if old in table.slots}
    others = [new for old, new in graph.changes if old not in table.slots and old not in optimizer_state]
    gradients = [operation.outputs[0] for operation in table.operations if operation.name == "scatter-add"]
    from_partial = reached_from(graph.operations, (slot for op in partial for slot in op.outputs), until=own)
    if not from_partial.isdisjoint([*others, *gradients, *graph.results]):
        return "a result, such as a regularizer's penalty, depends on all of them"
    return None


def _zero_in_other_rows(table: Table) -> set[Slot]:
    """The values that are zero in every row that is not used, as a gradient is."""
    zeros: set[Slot] = set()
    for operation in table.operations:
        name = operation.name
        flags = [slot in zeros or (slot.value is not None and not np.any(slot.value)) for slot in operation.inputs]
        if (
            (name in (*KEEPS_ZERO, *_RESHAPES, "scatter-add", "reduce_sum") and flags[0])
            or (name in ("add", "add_any", "sub") and all(flags))
            or (name == "select_n" and all(flags[1:]))
            or (name == "mul" and any(flags))
        ):
            zeros.add(operation.outputs[0])
    return zeros


def _is_divided(reduction: Operation, graph: Graph) -> bool:
    """Whether a sum is followed by a division by a constant, as in a mean."""
    total = reduction.outputs[0]
    for operation in graph.operations if reduction.name == "reduce_sum" else ():
        if operation.inputs[:1] == [total]:
            if operation.name not in (*_RESHAPES, "convert_element_type"):
                return operation.name == "div" and operation.inputs[1].value is not None
            total = operation.outputs[0]
    return False
