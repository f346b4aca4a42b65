"""Trace a function once, and find on the way which variables it reads and writes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters.jaxprs import Operation, Slot, flatten, prune
from instep.engine.kernels.rewriting import with_kernels
from instep.engine.kernels.statistics import cheaper_statistics
from instep.engine.replicas.backend import CollectiveBackend
from instep.engine.replicas.traced import TracedBackend, from_first_replica
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.state.scopes import StateScope
from instep.state.sharding.policy import sharding_of
from instep.state.sharding.shards import split_dimension

import jax
import keras


@dataclass(frozen=True)
class Graph:
    """A traced function, from variables and arguments to new values and results."""

    operations: list[Operation]
    written: list[keras.Variable]
    read: list[keras.Variable]  # and not written
    inputs: list[Slot]  # for `written`, `read` and then the arguments
    outputs: list[Slot]  # for `written` and then the results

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
    def sharded(self) -> dict[Slot, int]:
        """For each variable that is sharded, its input and the dimension that is cut."""
        return {s: d for s, v in self.variables.items() if (d := split_dimension(sharding_of(v))) is not None}

    @property
    def whole(self) -> set[int]:
        """The positions of the written variables that are not sharded."""
        return {i for i, variable in enumerate(self.written) if split_dimension(sharding_of(variable)) is None}

    def with_operations(self, operations: list[Operation], outputs: list[Slot]) -> "Graph":
        """The same function, computed in another way."""
        return dataclasses.replace(self, operations=prune(operations, outputs), outputs=outputs)


class Recorder(StateScope):
    """The root scope of a trace.

    A variable's first read makes a placeholder in an enclosing trace, which is thrown away. The function's own trace
    sees it as a constant, and afterwards those constants become inputs. So the function runs only once.
    """

    def __init__(self, outer_trace: Any) -> None:
        super().__init__()
        self.group: ReplicaGroup | None = None
        self.notes: list[Any] = []
        self.placeholders: dict[int, tuple[keras.Variable, Any]] = {}
        self.initial_values: list[tuple[keras.Variable, Any]] = []
        self.outer_trace = outer_trace

    def read_below(self, variable: keras.Variable) -> Any:
        if id(variable) not in self.placeholders:
            value = keras_state.signature_of(variable)
            with jax_tracing.use_trace(self.outer_trace):
                placeholder = jax.lax.optimization_barrier(jax.lax.full(value.shape, 0, value.dtype))
            self.placeholders[id(variable)] = (variable, placeholder)
        return self.placeholders[id(variable)][1]

    def backend(self, group: ReplicaGroup) -> CollectiveBackend:
        if self.group not in (None, group):
            raise RuntimeError(
                f"One instep.function cannot use both {self.group!r} and {group!r}. Give each a function of its own. "
                "If you have made the strategy again, as in a notebook, make the model and the dataset again too."
            )
        self.group = group
        with jax_tracing.use_trace(self.trace):
            return TracedBackend(group, self.notes)

    def initialize_later(self, variable: keras.Variable, value: Any) -> None:
        if jax_tracing.plain_trace() is not self.trace:
            super().initialize_later(variable, value)
        group = context.here().group
        if group is not None and group.size > 1:
            self.backend(group)
            value = from_first_replica(value)
        self.initial_values.append((variable, value))


class Recording:
    """The trace of `function(recorder, *arrays) -> arrays`."""

    graph: Graph

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.initializers: list[Graph] = []  # to run once before the graph, in order
        self.created: list[keras.Variable] = []  # the variables that the function made

    def record(self, function: Callable[..., Sequence[Any]], arguments: Sequence[jax.ShapeDtypeStruct]) -> None:
        """Trace `function`. After an error, `recorder` still tells which strategy it had used."""

        def body(outer_trace: Any, *arrays: Any) -> Any:
            recorder = self.recorder = Recorder(outer_trace)
            try:
                with keras_state.use_scope(recorder), cheaper_statistics():
                    results = function(recorder, *arrays)
            finally:
                for layer in recorder.layers.values():
                    keras_state.added_losses(layer).clear()
            new_values = [jax.lax.convert_element_type(value, value.dtype) for _, value in recorder.writes.values()]
            return new_values, list(results), [value for _, value in recorder.initial_values]

        def enclosing() -> None:
            outer_trace = jax_tracing.current_trace()

            def traced(*arrays: Any) -> Any:
                return body(outer_trace, *arrays)

            traced.__name__ = traced.__qualname__ = "instep.function"
            self._make_graphs(jax.make_jaxpr(traced)(*arguments), arguments)

        with context.at(context.here(), created=self.created):
            jax.eval_shape(enclosing)
            if self.recorder is not None and self.recorder.is_provisional:
                jax.eval_shape(functools.partial(enclosing))

    def _make_graphs(self, closed: Any, arguments: Sequence[jax.ShapeDtypeStruct]) -> None:
        recorder = self.recorder
        assert recorder is not None
        slots = [Slot(argument.shape, argument.dtype) for argument in arguments]
        operations, outputs = flatten(with_kernels(closed), slots)
        constants = {id(s.value): s for s in (*outputs, *(s for op in operations for s in op.inputs))}
        written = [variable for variable, _ in recorder.writes.values()]
        for variable in (*written, *(variable for variable, _ in recorder.initial_values)):
            recorder.read_below(variable)
        state = {
            key: (variable, constants.get(id(placeholder)) or Slot(placeholder.shape, placeholder.dtype))
            for key, (variable, placeholder) in recorder.placeholders.items()
        }
        for _, slot in state.values():
            slot.value = None

        def graph(written: list[keras.Variable], outputs: list[Slot], effects: bool) -> Graph:
            needed = prune(operations, outputs, effects)
            used = {*outputs, *(slot for operation in needed for slot in operation.inputs)}
            keys = [id(variable) for variable in written]
            read = [key for key, (_, slot) in state.items() if slot in used and key not in set(keys)]
            inputs = [*(state[key][1] for key in (*keys, *read)), *slots]
            return Graph(needed, written, [state[key][0] for key in read], inputs, outputs)

        first = len(outputs) - len(recorder.initial_values)
        self.graph = graph(written, outputs[:first], effects=True)
        pairs = zip(recorder.initial_values, outputs[first:], strict=True)
        self.initializers += [graph([variable], [slot], effects=False) for (variable, _), slot in pairs]
