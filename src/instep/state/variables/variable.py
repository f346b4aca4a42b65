"""The variable classes. A Keras variable that is made in a scope becomes one of them too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.cluster.devices import full_device_name
from instep.state import context
from instep.state.replica_group import DistributedValues, ReplicaGroup
from instep.state.sharding.policy import policy_of
from instep.state.sparse import IndexedSlices
from instep.state.variables import creation
from instep.state.variables.settings import (
    Rule,
    VariableAggregation,
    VariableSynchronization,
    is_python_constant,
    needs_aggregation,
    not_per_replica,
)

import jax.numpy as jnp
import keras

_Change = Callable[[Any, Any], Any]  # from the present value and an operand to the new value


def _replace(_: Any, value: Any) -> Any:
    return value


class Variable(keras.Variable):
    """A `keras.Variable` with TensorFlow's constructor. In a strategy's scope it is a distributed variable.

    Args:
        value: The initial value, or a function that returns it. With `shape`, it may be a Keras initializer.
        name: Enclosing name scopes and variable scopes add their prefix to it.
        trainable: True by default, unless the variable is synchronized on read.
        synchronization: "on_write", the default, keeps the replicas' copies equal. "on_read" gives each its own.
        aggregation: How the replicas' values combine: "sum", "mean", "only_first_replica" or "none".
        dtype: By default the value's. Python's numbers are 32 bits wide.
        shape: The shape that an initializer fills.
        constraint: A function that optimizers apply to the value after each update.
        initial_value: TensorFlow's name for `value`.
    """

    _instep_group: ReplicaGroup | None = None
    _instep_from_keras = False

    def __new__(
        cls,
        value: Any = None,
        name: str | None = None,
        trainable: bool | None = None,
        synchronization: VariableSynchronization | str = VariableSynchronization.AUTO,
        aggregation: VariableAggregation | str = VariableAggregation.NONE,
        *,
        dtype: Any = None,
        shape: Sequence[int] | None = None,
        constraint: Callable[[Any], Any] | None = None,
        initial_value: Any = None,
    ) -> Variable:
        if (value is None) == (initial_value is None):
            raise InputError("A Variable needs one initial value. Give it as the first argument.")
        return creation.through_creators(  # type: ignore[no-any-return]
            _create,
            initial_value=initial_value if value is None else value,
            name=name,
            trainable=trainable,
            synchronization=VariableSynchronization(synchronization),
            aggregation=VariableAggregation(aggregation),
            dtype=dtype,
            shape=shape,
            constraint=constraint,
        )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`__new__` has made the variable, or returned one that another replica made."""

    def assign(self, value: Any) -> Any:
        """Set the value. In a replica, the aggregation first combines the replicas' values."""
        return self._change(_replace, value)

    def assign_add(self, value: Any) -> Any:
        """Add to the value."""
        return self._change(jnp.add, value)

    def assign_sub(self, value: Any) -> Any:
        """Subtract from the value."""
        return self._change(jnp.subtract, value)

    def scatter_add(self, sparse_delta: IndexedSlices) -> Any:
        """Add to some rows."""
        return self._change(jnp.add, self._scattered("add", jnp.zeros(self.shape, self.dtype), sparse_delta))

    def scatter_sub(self, sparse_delta: IndexedSlices) -> Any:
        """Subtract from some rows."""
        return self._change(jnp.subtract, self._scattered("add", jnp.zeros(self.shape, self.dtype), sparse_delta))

    def scatter_update(self, sparse_delta: IndexedSlices) -> Any:
        """Set some rows."""
        return self._scatter("set", sparse_delta)

    def scatter_mul(self, sparse_delta: IndexedSlices) -> Any:
        """Multiply some rows."""
        return self._scatter("multiply", sparse_delta)

    def scatter_div(self, sparse_delta: IndexedSlices) -> Any:
        """Divide some rows."""
        return self._scatter("divide", sparse_delta)

    def scatter_min(self, sparse_delta: IndexedSlices) -> Any:
        """Lower some rows to the given values."""
        return self._scatter("min", sparse_delta)

    def scatter_max(self, sparse_delta: IndexedSlices) -> Any:
        """Raise some rows to the given values."""
        return self._scatter("max", sparse_delta)

    def _scatter(self, how: str, slices: IndexedSlices) -> Any:
        value = self._scattered(how, self.value, slices)
        if self._follows_rules() and self.aggregation in ("sum", "mean"):
            raise NotImplementedError(
                f"{self.path} has aggregation {self.aggregation}, which in a replica can combine only scatter_add and "
                'scatter_sub. Use those, or aggregation="only_first_replica", or scatter outside strategy.run.'
            )
        return self._change(_replace, value)

    def _scattered(self, how: str, base: Any, slices: IndexedSlices) -> Any:
        if not isinstance(slices, IndexedSlices):
            raise TypeError(f"A scatter takes instep.IndexedSlices(values, indices), and got {type(slices).__name__}.")
        if not self.shape or slices.values.shape[1:] != self.shape[1:]:
            raise InputError(f"{self.path} has shape {self.shape}, and got rows of shape {slices.values.shape[1:]}.")
        indices = jax_tracing.primal(slices.indices)
        if not jax_tracing.is_traced(indices) and not all(0 <= index < self.shape[0] for index in indices.tolist()):
            raise InputError(f"{self.path} has {self.shape[0]} rows, and got indices {indices}. Count them from 0.")
        return getattr(base.at[slices.indices], how)(slices.values.astype(self.dtype))

    def _follows_rules(self) -> bool:
        """Whether this is a user's assignment in a replica of a strategy that distributes its variables."""
        place = context.here()
        in_replica = place.thread is not None and place.thread.group.distributes_variables
        return in_replica and not (place.building or place.updating or keras_state.in_stateless_scope())

    def _change(self, change: _Change, value: Any) -> Any:
        self._check_scope()
        if not context.here().updating and (thread := context.replica_thread()):
            thread.follow_gradients(self, value)
        if self.synchronization != "on_read" and self._follows_rules():
            value = self._combined(value)
        if change is not _replace:
            value = change(self.value, keras.ops.convert_to_tensor(value))
        return keras.Variable.assign(self, value)

    def _combined(self, value: Any) -> Any:
        own_rules, thread = not self._instep_from_keras, context.replica_thread()
        if own_rules and self.aggregation in ("none", "sum") and is_python_constant(value):
            raise needs_aggregation(self) if self.aggregation == "none" else not_per_replica(self)
        if thread is None or self.aggregation == "none" or (self.aggregation == "only_first_replica" and not own_rules):
            return value
        return thread.aggregate(self, value, must_be_own=own_rules)

    def _check_scope(self) -> None:
        group, own = context.here().group, self._instep_group
        if (
            own is not None
            and group is not None
            and group is not own
            and not (group.is_default or self._instep_from_keras)
        ):
            raise RuntimeError(
                f"{self.path} belongs to {own!r}, and cannot be assigned in the scope of {group!r}. Leave that first."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is one plain value, which follows whatever scope it is loaded in."""
        settings = {name: getattr(self, name) for name in ("trainable", "synchronization", "aggregation", "dtype")}
        make = functools.partial(keras.Variable if self._instep_from_keras else Variable, name=self.name, **settings)
        return make, (self.numpy(),), (None, {"regularizer": self.regularizer, "constraint": self.constraint})


class DistributedVariable(Variable, DistributedValues):
    """One handle for the copies on all of a strategy's devices."""

    _instep_group: ReplicaGroup

    @property
    def distribute_strategy(self) -> Any:
        """The strategy in whose scope the variable was made."""
        return self._instep_group.strategy

    @property
    def values(self) -> tuple[Component, ...]:
        """This worker's copies."""
        return tuple(Component(self, replica) for replica in self._instep_group.local)

    def _read_component(self, replica: int) -> Any:
        return keras_state.current_value(self)

    def _write_component(self, replica: int, value: Any) -> None:
        raise InputError(f"Assigning one copy of {self.path} would make the copies differ. Assign the variable itself.")


class MirroredVariable(DistributedVariable):
    """A variable with an equal copy on each replica."""


class CentralVariable(DistributedVariable):
    """A variable with one copy, on the parameter device."""

    @property
    def values(self) -> tuple[Component, ...]:
        return (Component(self, 0),)

    def _write_component(self, replica: int, value: Any) -> None:
        self.assign(value)


class SyncOnReadVariable(DistributedVariable):
    """A variable of which each replica has its own value. A read outside the replicas aggregates them.

    Those of Keras's metrics are merged after each run, so replica 0 holds the total.
    """

    def _scattered(self, how: str, base: Any, slices: IndexedSlices) -> Any:
        raise NotImplementedError(f"{self.path} is synchronized on read, so it has no scatter. Use assign_add.")

    def _read_component(self, replica: int) -> Any:
        value = keras_state.current_value(self)
        return jnp.zeros_like(value) if replica and self.aggregation == "sum" else value


class _SplitVariable(keras_state.ComputedVariable, SyncOnReadVariable):
    """Every worker keeps all replicas' values, as the rows of one variable. A read therefore waits for nobody."""

    def _hold(self, rows: keras.Variable) -> None:
        self._describe_as(rows, rows.shape[1:])
        self._rows = rows
        rows._instep_rule = Rule.ROWS

    def _own_row(self) -> Any:
        """The running replica's id, or None outside the replicas."""
        place = context.here()
        thread = None if place.building or place.group is not self._instep_group else place.thread
        return None if thread is None else thread.backend.replica_id(thread.ids)

    def _get(self) -> Any:
        rows, own = keras_state.current_value(self._rows), self._own_row()
        if own is not None:
            return rows[own]
        if self.aggregation == "none":
            raise InputError(
                f"{self.path} has a value on each replica and no aggregation, so it cannot be read outside them. "
                "Create it with an aggregation, or list the values with strategy.local_results."
            )
        if self.aggregation == "sum":
            return rows.sum(axis=0, dtype=rows.dtype)
        return rows.mean(axis=0) if self.aggregation == "mean" else rows[0]

    def _set(self, value: Any) -> None:
        rows, own = keras_state.current_value(self._rows), self._own_row()
        if own is not None:
            self._rows.assign(rows.at[own].set(value))
        elif self.aggregation == "sum":
            # Replica 0 takes what does not divide, so that the sum reads back what was assigned.
            each = value // len(rows) if jnp.issubdtype(value.dtype, jnp.integer) else value / len(rows)
            self._rows.assign(jnp.broadcast_to(each, rows.shape).at[0].set(value - each * (len(rows) - 1)))
        else:
            self._rows.assign(jnp.broadcast_to(value, rows.shape))

    def _change(self, change: _Change, value: Any) -> Any:
        if change is _replace or self._own_row() is not None or keras_state.in_stateless_scope():
            return super()._change(change, value)
        if self.aggregation == "sum" and context.global_batch() is not None:
            return super()._change(change, value)
        if self.aggregation in ("sum", "none"):
            raise InputError(
                f"{self.path} has a value on each replica and aggregation {self.aggregation}, so outside the replicas "
                "it cannot be added to or subtracted from. Use assign, or do it inside strategy.run."
            )
        self._check_scope()
        self._rows.assign(change(self._rows.value, keras.ops.convert_to_tensor(value)))
        return self.value

    def _read_component(self, replica: int) -> Any:
        return keras_state.current_value(self._rows)[replica]

    def _write_component(self, replica: int, value: Any) -> None:
        if self._instep_group.workers.count > 1:
            raise InputError(f"The other workers would not see this value of {self.path}. Assign it in strategy.run.")
        self._rows.assign(keras_state.current_value(self._rows).at[replica].set(value))

    def __repr__(self) -> str:
        return (
            f"<SyncOnReadVariable path={self.path}, shape={self.shape}, dtype={self.dtype}, values={self._rows.value}>"
        )


class Component(keras_state.ComputedVariable):
    """One replica's copy of a distributed variable, named `foo`, `foo/replica_1` and so on."""

    def __init__(self, container: DistributedVariable, replica: int) -> None:
        self.container, self._replica = container, replica
        name = f"{container.path}/replica_{replica}" if replica else container.path
        self._describe_as(container, container.shape, name=name, path=name)
        group = container._instep_group
        self._device = group.home if isinstance(container, CentralVariable) else group.devices[replica]
        self.device = full_device_name(self._device, group.workers.names)

    def _get(self) -> Any:
        return jax_tracing.on_device(self.container._read_component(self._replica), self._device)

    def _set(self, value: Any) -> None:
        self.container._write_component(self._replica, value)


def stored(variable: keras.Variable) -> keras.Variable:
    """The variable that holds the value. For one with a value on each replica, that has a row for each."""
    return variable._rows if isinstance(variable, _SplitVariable) else variable


def fit_rows(variable: keras.Variable, rows: Any) -> None:
    """Give such a variable the aggregate of the rows of another number of replicas."""
    how = {"sum": lambda: rows.sum(axis=0, dtype=rows.dtype), "mean": lambda: rows.mean(axis=0)}
    variable._set(jnp.asarray(how.get(variable.aggregation, lambda: rows[0])()))


def is_watched() -> bool:
    """Whether a Keras variable that is made now needs instep's attention."""
    place = context.here()
    return bool(
        place.group or place.creators or place.policy or place.created is not None or keras_state.current_scope()
    )


def create_for_keras(arguments: dict[str, Any]) -> Any:
    """Stand in for `keras.Variable(**arguments)`. Creators get TensorFlow's names for the arguments."""
    initializer = keras.initializers.get(given) if isinstance(given := arguments.pop("initializer"), str) else given
    shown = initializer
    if callable(initializer):
        shown = functools.partial(initializer, arguments.get("shape"), dtype=arguments.get("dtype"))

    def make(initial_value: Any, **settings: Any) -> Any:
        if initial_value is not shown and callable(initial_value):
            initial_value = initial_value()
        settings["aggregation"] = VariableAggregation(settings["aggregation"]).value
        settings["synchronization"] = VariableSynchronization(settings["synchronization"]).value
        key = ("keras", keras_state.current_path(), settings["name"])
        return creation.shared(
            key, lambda: _from_keras(initializer if initial_value is shown else initial_value, settings)
        )

    defaults = {"name": None, "trainable": True, "synchronization": "auto", "aggregation": "none", "dtype": None}
    return creation.through_creators(make, **{**defaults, "shape": None, **arguments}, initial_value=shown)


def _from_keras(initializer: Any, settings: dict[str, Any]) -> keras.Variable:
    variable = object.__new__(keras.Variable)
    creation.fill(variable, initializer, settings, f"{keras_state.current_path()}/{settings['name']}".lstrip("/"))
    group, kind = _distributing_group(), policy_of(variable).variable_class
    if group or kind:
        on_read = variable.synchronization == "on_read"
        variable.__class__ = SyncOnReadVariable if on_read and group else kind or _class_for(group)
        variable._instep_from_keras = True
    if group is not None:
        _enrol(variable, group)
    return variable


def _create(
    initial_value: Any,
    name: str | None,
    trainable: bool | None,
    synchronization: str,
    aggregation: str,
    dtype: Any,
    shape: Sequence[int] | None,
    constraint: Callable[[Any], Any] | None,
    full_name: str | None = None,
) -> Any:
    synchronization, aggregation = VariableSynchronization(synchronization), VariableAggregation(aggregation)
    path = full_name or "/".join(filter(None, [keras_state.current_path(), name or "Variable"]))
    on_read = synchronization == "on_read"
    if synchronization == "none":
        raise InputError(f'{path} has synchronization "none", so its copies would drift. Use "on_write" or "on_read".')
    if on_read and trainable:
        raise InputError(f"{path} is synchronized on read, so it cannot be trainable. Leave trainable out.")
    settings = {
        "trainable": not on_read if trainable is None else trainable,
        "synchronization": "on_read" if on_read else "on_write",
        "aggregation": aggregation.value,
        "name": "Variable",
    }

    def make() -> Variable:
        group = _distributing_group()
        value = creation.initial_array(initial_value, shape, dtype, path)
        if aggregation == "mean" and not jnp.issubdtype(value.dtype, jnp.inexact):
            raise InputError(f"{path} is {value.dtype}, which cannot hold a mean. Use a float, or another aggregation.")
        value = creation.from_the_chief(group, value)
        variable: Variable
        if on_read and group is not None:
            group.keep_replicas()
            variable, rows = object.__new__(_SplitVariable), object.__new__(keras.Variable)
            creation.fill(rows, creation.repeated(value, group.size), settings, path)
            keras_state.rename(rows, path)
            variable._hold(rows)
            group.variables.add(rows)
            variable._instep_group = group
        else:
            variable = object.__new__(_class_for(group))
            creation.fill(variable, value, settings, path)
            variable.__class__ = policy_of(variable).variable_class or type(variable)
            variable._instep_rule = None if on_read else Rule.SAME
            if group is not None:
                _enrol(variable, group)
        keras_state.rename(variable, path)
        variable.constraint = constraint
        return variable

    return creation.shared(("instep", path), make)


def create_named(full_name: str, **arguments: Any) -> Any:
    """A variable whose name takes no prefix. `arguments` are all those of `Variable`, with `initial_value`."""

    def make(name: str, **settings: Any) -> Any:
        return _create(name=name, full_name=name, **settings)

    return creation.through_creators(make, name=full_name, **arguments)


def _distributing_group() -> ReplicaGroup | None:
    group = context.here().group
    return group if group is not None and group.distributes_variables else None


def _class_for(group: ReplicaGroup | None) -> type[Variable]:
    if group is None:
        return Variable
    return MirroredVariable if group.home is None else CentralVariable


def _enrol(variable: Variable, group: ReplicaGroup) -> None:
    variable._instep_group = group
    group.variables.add(variable)
    if isinstance(variable, CentralVariable):
        keras_state.keep_on(variable, group.home)
