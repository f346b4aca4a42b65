"""Trace a function once, and find on the way which variables it reads and writes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.adapters import keras_layers as keras_layers
from instep.base.adapters.jaxprs import Slot, flatten, prune
from instep.engine.graph import Graph
from instep.engine.kernels.rewriting import with_kernels
from instep.engine.kernels.statistics import cheaper_statistics
from instep.engine.passes.hoisting import with_hoisted_products
from instep.engine.replicas.backend import CollectiveBackend
from instep.engine.replicas.traced import TracedBackend, from_first_replica
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.state.scopes import StateScope

import jax
import keras


class Recorder(StateScope):
    """The root scope of a trace.

    A variable's first read makes a placeholder in an enclosing trace, which is thrown away. The function's own trace
    sees it as a constant, and afterwards those constants become inputs. So the function runs only once.
    """

    def __init__(self, outer_trace: Any) -> None:
        super().__init__()
        self.group: ReplicaGroup | None = None
        self.uses_replicas = False  # whether the function works on each replica's own values
        # By the id of each global batch among the arguments: it, and a function that gives it as a PerReplica.
        self.batches: dict[int, tuple[Any, Callable[[], Any]]] = {}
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

    def run_on(self, group: ReplicaGroup) -> None:
        """Say which strategy the function uses."""
        if self.group not in (None, group):
            raise RuntimeError(
                f"One instep.function cannot use both {self.group!r} and {group!r}. Give each a function of its own. "
                "If you have made the strategy again, as in a notebook, make the model and the dataset again too."
            )
        self.group = group

    def per_replica(self, value: Any) -> Any:
        if id(value) not in self.batches:
            return value
        with jax_tracing.use_trace(self.trace):
            return self.batches[id(value)][1]()

    def backend(self, group: ReplicaGroup) -> CollectiveBackend:
        self.run_on(group)
        self.uses_replicas = True
        with jax_tracing.use_trace(self.trace):
            return TracedBackend(group, self.notes)

    def initialize_later(self, variable: keras.Variable, value: Any) -> None:
        if jax_tracing.plain_trace() is not self.trace:
            super().initialize_later(variable, value)
        group = context.here().group
        if group is not None and group.size > 1 and (self.uses_replicas or not self.batches):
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

    def release(self) -> None:
        """Let go of the traced arrays, and so of JAX's record of the trace, before XLA needs the memory."""
        assert self.recorder is not None
        for own in (self.recorder.writes, self.recorder.batches, self.recorder.initial_values, self.initializers):
            own.clear()
        self.recorder.trace = self.recorder.outer_trace = None
        self.recorder.placeholders = {key: (own[0], None) for key, own in self.recorder.placeholders.items()}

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
            keys = dict.fromkeys(map(id, written))
            read = [key for key, (_, slot) in state.items() if slot in used and key not in keys]
            variables = {state[key][1]: state[key][0] for key in (*keys, *read)}
            return Graph(needed, written, [state[key][0] for key in read], [*variables, *slots], outputs)

        first = len(outputs) - len(recorder.initial_values)
        changes = [(v, slot) for v, slot in zip(written, outputs, strict=False) if slot is not state[id(v)][1]]
        kept = [*(slot for _, slot in changes), *outputs[len(written) : first]]
        step = with_hoisted_products(graph([variable for variable, _ in changes], kept, effects=True))
        gradients = frozenset(slot for op in step.operations if op.is_backward for slot in op.outputs)
        self.graph = dataclasses.replace(step, gradients=gradients)
        pairs = zip(recorder.initial_values, outputs[first:], strict=True)
        self.initializers += [graph([variable], [slot], effects=False) for (variable, _), slot in pairs]
