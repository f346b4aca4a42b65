"""`strategy.extended`: what a merge function needs to update variables."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.errors import InputError
from instep.cluster.devices import full_device_name, resolve_device
from instep.engine.replicas.collectives import ReduceOp, everyone
from instep.engine.replicas.eager import backend_for
from instep.engine.replicas.merging import would_differ
from instep.engine.replicas.threads import run
from instep.engine.replicas.values import PerReplica, flatten, in_pieces, parts_of, transpose
from instep.state import context
from instep.state.options import CommunicationOptions
from instep.state.replica_group import ReplicaGroup
from instep.state.variables.variable import Component, SyncOnReadVariable
from instep.training.strategies import results

import jax
import keras


class StrategyExtended:
    """A strategy's lower-level methods, for the cross-replica context."""

    def __init__(self, replicas: ReplicaGroup) -> None:
        self._group = replicas

    @property
    def worker_devices(self) -> tuple[str, ...]:
        """The devices of this worker's replicas."""
        replicas = self._group
        return tuple(full_device_name(replicas.devices[replica], replicas.workers.names) for replica in replicas.local)

    @property
    def parameter_devices(self) -> tuple[str, ...]:
        """This worker's devices that hold the variables."""
        replicas = self._group
        return (
            self.worker_devices if replicas.home is None else (full_device_name(replicas.home, replicas.workers.names),)
        )

    def reduce_to(
        self, reduce_op: ReduceOp | str, value: Any, destinations: Any, options: CommunicationOptions | None = None
    ) -> Any:
        """The sum or mean of a PerReplica, as one array that `destinations` can use: a variable, value or device."""
        return self.batch_reduce_to(reduce_op, [(value, destinations)], options)[0]

    def batch_reduce_to(
        self,
        reduce_op: ReduceOp | str,
        value_destination_pairs: Iterable[tuple[Any, Any]],
        options: CommunicationOptions | None = None,
    ) -> list[Any]:
        """`reduce_to` of each pair, with the values in one bucket."""
        pairs = list(value_destination_pairs)
        devices = [self._device_of(destination) for _, destination in pairs]
        reduced = results.reduce(self._group, reduce_op, tuple(value for value, _ in pairs), None, options)
        return [
            jax.tree.map(lambda array, device=device: jax_tracing.on_device(array, device), value)
            for value, device in zip(reduced, devices, strict=True)
        ]

    def update(
        self,
        var: keras.Variable,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        group: bool = True,
    ) -> Any:
        """Change every copy of `var` by `fn(var, *args, **kwargs)`. Without `group`, list the result for each copy."""
        replicas = self._group
        context.check_entry(replicas, "extended.update")
        if not isinstance(var, keras.Variable):
            raise InputError(f"extended.update got a {type(var).__name__}. Give it the variable to change.")
        leaves, structure = flatten(in_pieces((tuple(args), dict(kwargs or {}))))
        if isinstance(var, SyncOnReadVariable) and any(isinstance(leaf, PerReplica) for leaf in leaves):
            result = run(replicas, fn, (var, *args), kwargs)
            return result if group else list(results.local_results(replicas, result))
        own_args, own_kwargs = structure.unflatten(self._agreed(leaf, var) for leaf in leaves)
        with context.scope(replicas):
            result = fn(var, *own_args, **own_kwargs)
        return result if group else [result] * len(self.parameter_devices)

    @contextlib.contextmanager
    def colocate_vars_with(self, colocate_with_variable: keras.Variable) -> Iterator[None]:
        """A block whose new variables live where this one does. All of a strategy's variables have the same devices."""
        replicas = self._group
        if context.here().group is not replicas and not replicas.is_default:
            raise RuntimeError(f"colocate_vars_with needs the scope of {replicas!r}. Enter strategy.scope() first.")
        if not self.variable_created_in_scope(colocate_with_variable):
            raise InputError(f"{colocate_with_variable!r} is no variable of {replicas!r}. Create it in that scope.")
        yield

    def variable_created_in_scope(self, v: keras.Variable) -> bool:
        """Whether `v` is one of this strategy's variables. For one with ordinary variables: whether `v` is ordinary."""
        owner = self._group if self._group.distributes_variables else None
        return isinstance(v, keras.Variable) and getattr(v, "_instep_group", None) is owner

    def value_container(self, value: Any) -> Any:
        """The distributed variable of which `value` is a copy, or else `value`."""
        return value.container if isinstance(value, Component) else value

    def _agreed(self, value: Any, variable: keras.Variable) -> Any:
        if not isinstance(value, PerReplica):
            return value
        backend = backend_for(self._group, "extended.update")
        with backend.joint_work():
            leaves, structure = transpose(parts_of(value, backend), "an argument of extended.update", jax.tree.flatten)
            leaves = [[(group, jax.numpy.asarray(piece)) for group, piece in parts] for parts in leaves]
            complaints = [would_differ(variable)] * len(leaves)
            return structure.unflatten(backend.agree("extended.update", leaves, everyone(backend), complaints))

    def _device_of(self, destinations: Any) -> Any:
        if destinations is None:
            raise InputError("destinations is None. Give a variable, a value or a device name, or use strategy.reduce.")
        return resolve_device(destinations) if isinstance(destinations, str | jax.Device) else self._group.device
