"""A traced step as a flat list of operations, which is what every pass takes."""

import dataclasses
import graphlib
import heapq
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot, prune, trace

import jax.numpy as jnp
import keras
from jax.sharding import NamedSharding


@dataclass(frozen=True)
class Graph:
    """A function from variables and arguments to new values and results."""

    operations: list[Operation]
    written: list[keras.Variable]
    read: list[keras.Variable]  # and not written
    inputs: list[Slot]  # for `written`, `read` and then the arguments
    outputs: list[Slot]  # for `written` and then the results
    shardings: Mapping[Slot, NamedSharding] = field(default_factory=dict)  # of the inputs that have a layout
    targets: Mapping[int, NamedSharding] = field(default_factory=dict)  # by position, of the outputs that must get one
    gradients: frozenset[Slot] = frozenset()  # the values of the backward pass

    @property
    def arguments(self) -> list[Slot]:
        """The inputs that are no variables."""
        return self.inputs[len(self.written) + len(self.read) :]

    @property
    def results(self) -> list[Slot]:
        """The outputs that are no variables."""
        return self.outputs[len(self.written) :]

    @property
    def variables(self) -> dict[Slot, keras.Variable]:
        """By their inputs."""
        return dict(zip(self.inputs, (*self.written, *self.read), strict=False))

    @property
    def changes(self) -> list[tuple[Slot, Slot]]:
        """The old and the new value of each written variable."""
        return list(zip(self.inputs, self.outputs[: len(self.written)], strict=False))

    @property
    def is_training(self) -> bool:
        """Whether it has a backward pass."""
        return any(operation.is_backward for operation in self.operations)

    def with_operations(self, operations: list[Operation], outputs: list[Slot]) -> "Graph":
        """The same function, computed in another way."""
        return dataclasses.replace(self, operations=prune(operations, outputs), outputs=outputs)


@dataclass(eq=False, slots=True)
class Custom(Operation):
    """An operation that a pass has put in. `function` gives the list of its outputs."""

    label: str
    function: Callable[..., Sequence[Any]]

    @property
    def name(self) -> str:
        return self.label

    @property
    def has_effects(self) -> bool:
        return False

    def run(self) -> None:
        for slot, value in zip(self.outputs, self.function(*(slot.value for slot in self.inputs)), strict=True):
            slot.value = value


def in_place_of(operation: Operation, function: Callable[..., Sequence[Any]]) -> Custom:
    """The operation, computed by `function`."""
    return Custom(operation.equation, operation.inputs, operation.outputs, operation.name, function)


def replay(
    operations: Sequence[Operation], inputs: Sequence[Slot], outputs: Sequence[Slot], values: Sequence[Any]
) -> list[Any]:
    """Run the operations in order."""
    for slot, value in zip(inputs, values, strict=True):
        slot.value = value
    for operation in operations:
        operation.run()
    return [slot.value for slot in outputs]


def sources_of(operations: Sequence[Operation], is_sink: Callable[[Operation], bool]) -> set[Slot]:
    """The values that reach such an operation."""
    found: set[Slot] = set()
    for operation in reversed(operations):
        if is_sink(operation) or not found.isdisjoint(operation.outputs):
            found.update(operation.inputs)
    return found


def reached_from(operations: Sequence[Operation], slots: Iterable[Slot], until: Container[Slot] = ()) -> set[Slot]:
    """These values, and those that depend on them other than through `until`."""
    found = set(slots)
    for operation in operations:
        given = [slot in found and slot not in until for slot in operation.inputs]
        if operation.name == "optimization_barrier":
            found.update(itertools.compress(operation.outputs, given))
        elif any(given):
            found.update(operation.outputs)
    return found


def renamed(operations: Iterable[Operation], new: Mapping[Slot, Slot]) -> list[Operation]:
    """The operations, which take these values in place of the old ones. One that takes none of them stays itself."""
    return [
        dataclasses.replace(operation, inputs=[new.get(slot, slot) for slot in operation.inputs])
        if any(slot in new for slot in operation.inputs)
        else operation
        for operation in operations
    ]


def in_order(operations: Sequence[Operation]) -> list[Operation]:
    """As they are, except that each waits until its inputs have been made."""
    makers = {slot: n for n, operation in enumerate(operations) for slot in operation.outputs}
    sorter = graphlib.TopologicalSorter(
        {n: {makers[s] for s in op.inputs if s in makers} for n, op in enumerate(operations)}
    )
    sorter.prepare()
    found, ready = [], list[int]()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(number := heapq.heappop(ready))
        found.append(operations[number])
    return found


def traced_like(
    like: Operation, function: Callable[..., Sequence[Any]], inputs: Sequence[Slot]
) -> tuple[list[Operation], list[Slot]]:
    """As `trace`, in the layer and the pass of that operation."""
    operations, outputs = trace(function, inputs)
    for operation in operations:
        operation.is_backward, operation.scope = like.is_backward, like.scope
    return operations, outputs


def is_float(slot: Slot) -> bool:
    """A token has no type."""
    return slot.dtype is not None and bool(jnp.issubdtype(slot.dtype, jnp.floating))


def accumulator(dtype: Any) -> Any:
    """One device adds half-precision numbers in float32 and rounds once, so parts of a sum must not round either."""
    return jnp.dtype("float32") if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype
