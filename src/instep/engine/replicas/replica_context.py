"""What the code in a replica sees of the others."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.errors import InputError
from instep.cluster.devices import full_device_name
from instep.engine.replicas import collectives, summed
from instep.engine.replicas.backend import Parts
from instep.engine.replicas.collectives import ReduceOp
from instep.engine.replicas.threads import ReplicaThread, run
from instep.engine.replicas.values import flatten, flatten_arrays, transpose
from instep.state import context
from instep.state.options import Bucketing, CommunicationOptions
from instep.state.replica_group import ReplicaGroup
from instep.state.sparse import densify

import jax
import jax.numpy as jnp
import numpy as np

_Arrays = list[Any]


class ReplicaContext:
    """The running replica, from `get_replica_context()`. All replicas must call its methods in the same order."""

    def __init__(self, group: ReplicaGroup) -> None:
        self._group = group

    @property
    def strategy(self) -> Any:
        """The strategy that runs this replica."""
        return self._group.strategy

    @property
    def num_replicas_in_sync(self) -> int:
        """The number of replicas on all workers."""
        context.speak_of_replicas()
        return self._group.size

    @property
    def replica_id_in_sync_group(self) -> Any:
        """This replica's number, as an int32 scalar."""
        return self._in_thread("replica_id_in_sync_group", ReplicaThread.visible_id)

    @property
    def devices(self) -> tuple[str, ...]:
        """The name of this replica's device."""
        replica = int(self.replica_id_in_sync_group)
        return (full_device_name(self._group.devices[replica], self._group.workers.names),)

    def merge_call(
        self, merge_fn: Callable[..., Any], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        """Pause the replicas, and call `merge_fn(strategy, *args, **kwargs)` once, in the cross-replica context.

        An argument that differs between the replicas arrives as a PerReplica. Each replica gets its part of the result.
        """
        if not isinstance(args, tuple | list):
            raise InputError(f"args is a {type(args).__name__}. Give a tuple, as in merge_call(fn, args=(value,)).")
        leaves, structure = jax.tree.flatten((args, kwargs))
        if self._group.size > 1:
            leaves = [jax_tracing.without_idle_derivatives(leaf) for leaf in leaves]
            if any(jax_tracing.primal(leaf) is not leaf for leaf in leaves):
                raise RuntimeError(
                    "No gradient flows through merge_call. Use all_reduce or all_gather, which have gradients, or pass "
                    "jax.lax.stop_gradient(value)."
                )

        def merge(*args: Any, **kwargs: Any) -> Any:
            return merge_fn(self.strategy, *args, **kwargs)

        return self._in_thread(
            "merge_call", lambda thread: thread.merge_call("merge_call", merge, *jax.tree.unflatten(structure, leaves))
        )

    def all_reduce(self, reduce_op: ReduceOp | str, value: Any, options: CommunicationOptions | None = None) -> Any:
        """The sum or the mean of `value` over the replicas, on each of them. It has a gradient."""
        op = ReduceOp(reduce_op)
        place = f'all_reduce("{op.lower()}")'  # Replicas that ask for different things are at different places.
        leaves, structure = flatten_arrays(value)
        collectives.refuse_second_sum(op, leaves)
        totals = self._in_thread(
            "all_reduce", lambda thread: all_reduce(thread, place, op, leaves, options, structure, is_users=True)
        )
        # A mean of summed gradients is those gradients.
        summed.mark_summed(total for total, leaf in zip(totals, leaves, strict=True) if summed.is_rescaled(leaf))
        return jax.tree.unflatten(structure, totals)

    def all_gather(self, value: Any, axis: int, options: CommunicationOptions | None = None) -> Any:
        """The replicas' values joined along `axis` in replica order, on each of them. It has a gradient."""
        leaves, structure = flatten_arrays(value)
        place = f"all_gather(axis={axis!r})"
        return jax.tree.unflatten(
            structure,
            self._in_thread("all_gather", lambda thread: all_gather(thread, place, leaves, axis, options, structure)),
        )

    def _in_thread(self, what: str, function: Callable[[ReplicaThread], Any]) -> Any:
        context.speak_of_replicas()
        place = context.here()
        if place.thread is not None and place.group is self._group:
            return function(place.thread)
        if self._group.is_default and not place.cross_replica and place.thread is None:
            return run(self._group, lambda: self._in_thread(what, function), (), None)
        raise RuntimeError(
            f"{what} belongs in the function that strategy.run calls, and not in a merge function or after the run. "
            "Outside the replicas, use strategy.reduce or strategy.gather."
        )


def all_reduce(
    thread: ReplicaThread,
    place: str,
    op: ReduceOp,
    leaves: Sequence[Any],
    options: CommunicationOptions | None = None,
    structure: Any = None,
    is_users: bool = False,
    bucketing: Bucketing | None = None,
) -> _Arrays:
    """`ReplicaContext.all_reduce` of a flat list."""

    def resolve(values: list[Parts]) -> _Arrays:
        return collectives.reduce(thread.backend, place, op, values, bucketing or bucketing_of(options), is_users)

    if is_users:
        thread.note_sum()

    def forward(own: _Arrays) -> _Arrays:
        return [
            thread.backend.bring(total, thread.ids) for total in _meet(thread, place, own, structure, options, resolve)
        ]

    def backward(cotangents: _Arrays, _: list[int]) -> _Arrays:
        return all_reduce(thread, f"the gradient of {place}", op, cotangents, options)

    return _anchored(thread, forward, backward, [collectives.as_operand(leaf) for leaf in leaves])


def all_gather(
    thread: ReplicaThread,
    place: str,
    leaves: Sequence[Any],
    axis: int,
    options: CommunicationOptions | None = None,
    structure: Any = None,
) -> _Arrays:
    """`ReplicaContext.all_gather` of a flat list."""
    sizes: list[list[int]] = []

    def resolve(values: list[Parts]) -> Any:
        return collectives.gather(thread.backend, place, values, axis)

    def forward(own: _Arrays) -> _Arrays:
        gathered = _meet(thread, place, own, structure, options, resolve)
        sizes[:] = [each for _, each in gathered]
        return [thread.backend.bring(whole, thread.ids) for whole, _ in gathered]

    def backward(cotangents: _Arrays, positions: list[int]) -> _Arrays:
        totals = all_reduce(thread, "the gradient of all_gather", ReduceOp.SUM, cotangents, options)
        replica, pieces = thread.backend.replica_id(thread.ids), []
        for total, position in zip(totals, positions, strict=True):
            starts = jnp.asarray(np.array([0, *itertools.accumulate(sizes[position])], "int32"))
            pieces.append(jax.lax.dynamic_slice_in_dim(total, starts[replica], sizes[position][thread.ids[0]], axis))
        return pieces

    return _anchored(thread, forward, backward, [densify(collectives.as_operand(leaf)) for leaf in leaves])


def bucketing_of(options: CommunicationOptions | None) -> Bucketing | None:
    """The bucketing that one call asks for, in place of the strategy's."""
    if options is not None and not isinstance(options, CommunicationOptions):
        raise InputError(f"options is {options!r}. Give instep.CommunicationOptions(...), or None.")
    return Bucketing(bytes_per_pack=options.bytes_per_pack) if options and options.bytes_per_pack else None


def patience(group: ReplicaGroup, options: CommunicationOptions | None) -> contextlib.AbstractContextManager[None]:
    """A block with the timeout that one call asks for."""
    bucketing_of(options)
    return group.workers.waiting_at_most(options.timeout_seconds if options else None)


def _meet(
    thread: ReplicaThread,
    place: str,
    leaves: _Arrays,
    structure: Any,
    options: CommunicationOptions | None,
    resolve: Callable[[list[Parts]], Any],
) -> Any:
    def outside(parts: Parts) -> Any:
        with patience(thread.group, options):
            return resolve(transpose(parts, f"the value of {place}", flatten)[0])

    return thread.meet(place, leaves if structure is None else jax.tree.unflatten(structure, leaves), outside)


class Anchor:
    """Ties every collective to a gradient, so that all replicas meet again on the way back.

    JAX drops some operations on no rows, and with them a replica's reason to take part.
    """

    def __init__(self, zero: Any) -> None:
        self.zero, self.trace = zero, jax_tracing.current_trace()
        self.results: list[Any] = []

    def hold(self, loss: Any) -> Any:
        """`loss`, whose gradient now passes through each of `results`."""
        tie = jax.custom_vjp(lambda loss, _: loss)
        zeros = [np.zeros(result.shape, result.dtype) for result in self.results]
        tie.defvjp(lambda loss, _: (loss, None), lambda _, cotangent: (cotangent, zeros))
        return tie(loss, self.results) if self.results else loss


def _anchored(thread: ReplicaThread, forward: Any, backward: Any, leaves: _Arrays) -> _Arrays:
    if not thread.anchors or (anchor := thread.anchors[-1]).trace is not jax_tracing.current_trace():
        return _linear(thread, forward, backward, leaves)

    def has_gradient(value: Any) -> bool:
        return isinstance(value, jax.Array) and bool(jnp.issubdtype(value.dtype, jnp.inexact))

    tied = [leaf + anchor.zero.astype(leaf.dtype) if has_gradient(leaf) else leaf for leaf in leaves]
    results = _linear(thread, forward, backward, tied)
    anchor.results += filter(has_gradient, results)
    return results


def _linear(
    thread: ReplicaThread,
    forward: Callable[[_Arrays], _Arrays],
    backward: Callable[[_Arrays, list[int]], _Arrays],
    leaves: _Arrays,
) -> _Arrays:
    """`forward(leaves)`, which meets the other replicas, with a gradient that meets them again."""
    leaves = jax.tree.map(jax_tracing.without_idle_derivatives, leaves)
    if thread.group.size == 1 or all(jax_tracing.primal(leaf) is leaf for leaf in jax.tree.leaves(leaves)):
        return forward(leaves)
    leaves = list(map(densify, leaves))
    positions = [index for index, leaf in enumerate(leaves) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

    def again(inputs: _Arrays) -> _Arrays:
        return _linear(thread, forward, backward, inputs)

    def pull_back(_: None, cotangents: _Arrays) -> tuple[_Arrays]:
        found = dict(zip(positions, backward([cotangents[index] for index in positions], positions), strict=True))
        return ([found.get(index) for index in range(len(leaves))],)

    function = jax.custom_vjp(again)
    function.defvjp(lambda inputs: (again(inputs), None), pull_back)
    return function(leaves)
