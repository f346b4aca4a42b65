"""Layers of variable values. A replica, a trace or a branch writes to its own, which is merged afterwards."""

from collections.abc import Callable
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.state.replica_group import ReplicaGroup

import jax
import keras


class StateScope:
    """The writes made in a block, over the values that were current when it began."""

    is_provisional = False  # on the root: the code took a path that it will not take again

    def __init__(self) -> None:
        self.parent: StateScope | None = keras_state.current_scope()
        self.trace = jax_tracing.plain_trace()
        self.writes: dict[int, tuple[keras.Variable, Any]] = {}
        # The layers that called add_loss, and so hold arrays from this block.
        self.layers: dict[int, keras.Layer] = self.parent.layers if self.parent else {}

    def read(self, variable: keras.Variable) -> Any:
        """The variable's value in this block."""
        entry = self.writes.get(id(variable))
        return self.read_below(variable) if entry is None else entry[1]

    def read_below(self, variable: keras.Variable) -> Any:
        """The variable's value without this block's writes."""
        return keras_state.own_value(variable) if self.parent is None else self.parent.read(variable)

    def write(self, variable: keras.Variable, value: Any) -> None:
        """Assign the variable. As in TensorFlow, no gradient flows through an assignment."""
        if jax_tracing.plain_trace() is not self.trace:
            raise RuntimeError(
                f"{variable.path} is assigned inside a JAX transformation such as jax.jit, lax.scan or lax.cond, which "
                "would drop the assignment. Return the value and assign it outside, or use instep.function in place of "
                "jax.jit and keras.ops.cond in place of lax.cond."
            )
        self.keep(variable, jax_tracing.primal(value))

    def keep(self, variable: keras.Variable, value: Any) -> None:
        """Record a value that belongs to this block's trace."""
        self.writes[id(variable)] = (variable, value)

    def keep_below(self, variable: keras.Variable, value: Any) -> None:
        """Hand a value to the enclosing block."""
        if self.parent is None:
            keras_state.set_own_value(variable, value)
        else:
            self.parent.keep(variable, value)

    def commit(self) -> None:
        """Hand all writes to the enclosing block."""
        for variable, value in self.writes.values():
            self.keep_below(variable, value)

    @property
    def root(self) -> "StateScope":
        """The outermost scope."""
        return self if self.parent is None else self.parent.root

    def backend(self, group: ReplicaGroup) -> Any:
        """On the root: how the replicas combine values, unless they run eagerly."""
        return None

    def per_replica(self, value: Any) -> Any:
        """On the root: the PerReplica for which a global batch stands. Any other value stands for itself."""
        return value

    def initialize_later(self, variable: keras.Variable, value: Any) -> None:
        """On the root: give a new variable a traced initial value."""
        raise RuntimeError(f"{variable.path} is created inside a JAX transformation. Create it before.")


def trace_with_writes(function: Callable[[], Any]) -> tuple[Any, Any, list[keras.Variable]]:
    """The trace of (the function's result, the values that it assigns), the structure of that, and the variables."""
    written: list[keras.Variable] = []

    def body() -> Any:
        with keras_state.use_scope(scope := StateScope()):
            result = function()
        written.extend(variable for variable, _ in scope.writes.values())
        return result, [value for _, value in scope.writes.values()]

    traced, shapes = jax.make_jaxpr(body, return_shape=True)()
    return traced, jax.tree.structure(shapes), written
