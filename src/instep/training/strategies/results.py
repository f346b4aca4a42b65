"""From per-replica values to ordinary ones, and back, outside the replicas."""

from collections.abc import Callable
from typing import Any

from instep.base.errors import InputError
from instep.base.host_arrays import check_values
from instep.engine.replicas import collectives
from instep.engine.replicas.backend import CollectiveBackend, Parts
from instep.engine.replicas.collectives import Axes, ReduceOp
from instep.engine.replicas.eager import backend_for
from instep.engine.replicas.replica_context import bucketing_of, patience
from instep.engine.replicas.threads import run
from instep.engine.replicas.values import (
    PerReplica,
    Spread,
    flatten,
    flatten_arrays,
    in_pieces,
    is_on_each_replica,
    parts_of,
    transpose,
)
from instep.state import context
from instep.state.options import CommunicationOptions
from instep.state.replica_group import DistributedValues, ReplicaGroup
from instep.state.variables.variable import SyncOnReadVariable
from instep.training.input.sources import ValueContext

import jax


def reduce(
    group: ReplicaGroup,
    reduce_op: ReduceOp | str,
    value: Any,
    axis: Axes | None,
    options: CommunicationOptions | None = None,
) -> Any:
    """`Strategy.reduce`."""
    place, op = "strategy.reduce", ReduceOp(reduce_op)
    collectives.refuse_second_sum(op, jax.tree.leaves(value))

    def ordinary(backend: CollectiveBackend, leaf: Any) -> Parts | None:
        """Parts for a value that is no PerReplica, or None if it is its own result."""
        if is_on_each_replica(leaf):
            leaf = leaf if isinstance(leaf, jax.Array) else leaf.real
        elif axis is None and len(group.local) > 1:
            if op is ReduceOp.MEAN:
                return None
            raise InputError(
                f"strategy.reduce cannot sum {_sketch(leaf)}, which is one value and not one for each replica. Return "
                'an array that the replica computed, such as jnp.asarray(len(x)), or use "mean".'
            )
        return backend.local_parts([leaf] * len(group.local))

    def combine(backend: CollectiveBackend, values: list[Parts]) -> list[Any]:
        collectives.refuse_second_sum(op, [piece for parts in values for _, piece in parts])
        if axis is not None:
            return collectives.reduce_along(backend, place, op, values, axis)
        with patience(group, options):
            return collectives.reduce(backend, place, op, values, bucketing_of(options), is_users=True)

    return _combine(group, place, value, ordinary, combine)


def gather(group: ReplicaGroup, value: Any, axis: int) -> Any:
    """`Strategy.gather`."""

    def ordinary(backend: CollectiveBackend, leaf: Any) -> Parts | None:
        is_one = len(group.local) > 1 and not (is_on_each_replica(leaf) and isinstance(leaf, jax.Array))
        return None if is_one else backend.local_parts([leaf] * len(group.local))

    def combine(backend: CollectiveBackend, values: list[Parts]) -> list[Any]:
        return [whole for whole, _ in collectives.gather(backend, "strategy.gather", values, axis)]

    return _combine(group, "strategy.gather", value, ordinary, combine)


def local_results(group: ReplicaGroup, value: Any) -> tuple[Any, ...]:
    """`Strategy.local_results`."""
    leaves, structure = flatten(in_pieces(value))
    parts = {id(leaf): leaf.values for leaf in leaves if isinstance(leaf, DistributedValues)}
    parts |= {id(v): (v,) * len(group.local) for v in leaves if isinstance(v, jax.Array) and is_on_each_replica(v)}
    counts = set(map(len, parts.values()))
    if len(counts - {1}) > 1:
        raise InputError(f"local_results got values with {sorted(counts)} parts. Give values of one strategy.")
    if not parts:
        return (value,)
    return tuple(
        structure.unflatten(parts[id(v)][index % len(parts[id(v)])] if id(v) in parts else v for v in leaves)
        for index in range(max(counts))
    )


def from_function(group: ReplicaGroup, value_fn: Callable[[ValueContext], Any]) -> Any:
    """`Strategy.distribute_values_from_function`."""
    context.check_entry(group, "distribute_values_from_function")
    values = []
    for replica in group.local:
        with jax.default_device(group.devices[replica]):
            values.append(value_fn(ValueContext(replica, group.size)))
    backend = backend_for(group, "distribute_values_from_function")
    leaves, structure = transpose(backend.local_parts(PerReplica(values).values), "the values", flatten_arrays)
    if group.size == 1:
        jax.tree.map(check_values, values)
        with backend.enter((0,)):
            return structure.unflatten(backend.take(parts, (0,)) for parts in leaves)
    return structure.unflatten(Spread(backend, parts, is_input=True) for parts in leaves)


def _combine(
    group: ReplicaGroup,
    place: str,
    value: Any,
    ordinary: Callable[[CollectiveBackend, Any], Parts | None],
    combine: Callable[[CollectiveBackend, list[Parts]], list[Any]],
) -> Any:
    context.check_entry(group, place)
    backend = backend_for(group, place)
    leaves, structure = flatten_arrays(in_pieces(value))
    with backend.joint_work(), jax.default_device(group.device):
        opened: list[tuple[list[Parts], Any] | None] = []
        for leaf in leaves:
            if isinstance(leaf, SyncOnReadVariable):
                leaf = run(group, lambda variable: variable.value, (leaf,), None)
            parts = parts_of(leaf, backend) if isinstance(leaf, PerReplica) else ordinary(backend, leaf)
            opened.append(parts and transpose(parts, f"the value of {place}", flatten_arrays))  # type: ignore[arg-type]
        combined = iter(combine(backend, [parts for entry in opened if entry for parts in entry[0]]))
        return structure.unflatten(
            entry[1].unflatten([next(combined) for _ in entry[0]]) if entry else collectives.as_operand(leaf)
            for leaf, entry in zip(leaves, opened, strict=True)
        )


def _sketch(value: Any) -> str:
    return getattr(value, "path", None) or (
        f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)
    )
