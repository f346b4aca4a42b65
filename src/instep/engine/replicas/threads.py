"""One call of `strategy.run`. A replica thread makes one pass through the user's function."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from instep.base import observer
from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.base.frames import is_users_module
from instep.base.host_arrays import check_values
from instep.engine.replicas import summed, writes
from instep.engine.replicas.backend import CollectiveBackend, Parts, ReplicaIds, all_same, is_array
from instep.engine.replicas.eager import backend_for
from instep.engine.replicas.merging import ReplicaScope, merge_scopes
from instep.engine.replicas.turns import Turns
from instep.engine.replicas.values import (
    PerReplica,
    Spread,
    check_alike,
    flatten,
    in_pieces,
    mark_on_each_replica,
    parts_of,
    signature,
    transpose,
)
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.state.scopes import StateScope

import jax
import keras

_NO_ROWS = (
    "Replica {} has no rows in this step. If that is the cause, write the step so that it works on none, as with "
    "jnp.max(x, initial=...) and a reshape without -1, or batch with drop_remainder=True."
)


def run(
    group: ReplicaGroup, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Any:
    """Call `function` on each replica. The variables change only if all of them succeed."""
    context.check_entry(group, "strategy.run")
    if not isinstance(args, tuple | list):
        raise InputError(f"args is a {type(args).__name__}. Give a tuple, as in strategy.run(fn, args=(batch,)).")
    backend = backend_for(group, "strategy.run")
    arguments = in_pieces((tuple(args), dict(kwargs or {})))
    with backend.joint_work():
        attempt = _Run(backend, function, arguments)
        try:
            return attempt.complete()
        except (*jax_tracing.NEEDS_A_VALUE, IndexError, TypeError):
            # Python may want the replica's id or a constant of its own, which one pass for all replicas cannot give.
            slower = backend.one_by_one()
            if slower is None or not attempt.hid_known_values:
                raise
        return _Run(slower, function, arguments, attempt.created).complete()


class _Run:
    def __init__(
        self,
        backend: CollectiveBackend,
        function: Callable[..., Any],
        arguments: Any,
        created: dict[Any, Any] | None = None,
    ) -> None:
        self.backend = backend
        self.created = created or {}  # the variables that the first replica thread made, for the others to share
        self.caller = context.here()
        if self.caller.policy is None and backend.group.policy is not None:
            self.caller = dataclasses.replace(self.caller, policy=backend.group.policy)
        self.scope = StateScope()
        self.has_summed = False  # whether the replicas have added up gradients, or any value of the user's
        leaves, self._structure = flatten(arguments)
        for leaf in leaves:
            check_values(leaf)
        self._leaves = list(map(backend.admit, leaves))
        self._gradients = [own for own, leaf in zip(self._leaves, leaves, strict=True) if summed.is_summed(leaf)]
        summed.mark_summed(self._gradients)
        self._common = {id(leaf) for leaf in self._leaves}
        spread = self._spread = [leaf for leaf in leaves if isinstance(leaf, PerReplica)]
        self._parts = {id(leaf): parts_of(leaf, backend) for leaf in spread}
        self.hid_known_values = any(not jax_tracing.is_traced(parts[0][1]) for parts in self._parts.values())
        self.batch_rows, self.active = self._measure(spread)
        self.rows = self.batch_rows if self.batch_rows and any(self.batch_rows) else (1,) * backend.group.size
        self.layers: dict[int, keras.Layer] = {}  # of the user's classes, that a replica has called
        groups = backend.groups(list(self._parts.values()))
        with keras_state.use_scope(self.scope):
            self.threads = [ReplicaThread(self, index, ids) for index, ids in enumerate(groups)]
        bodies = [functools.partial(self._in_thread, thread, function) for thread in self.threads]
        self.turns = Turns(bodies, [f"replica {ids[0]}" for ids in groups])

    def complete(self) -> Any:
        results = self.turns.run()
        with self.between_replicas():
            value = self.regroup(self.parts(results), "the result of strategy.run")
            value = self._as_one(value) if self.has_summed else value
            self.merge("the end of strategy.run")
        self.scope.commit()
        return value

    def parts(self, offers: Sequence[Any]) -> Parts:
        return [(thread.ids, offer) for thread, offer in zip(self.threads, offers, strict=True)]

    def is_common(self, parts: Parts) -> bool:
        """Whether every replica holds one object that none of them made."""
        first = parts[0][1]
        if any(value is not first for _, value in parts):
            return False
        is_data = is_array(first) or bool(jax.tree.leaves(first) and jax.tree.leaves(first)[0] is not first)
        return not is_data or id(first) in self._common or self.backend.is_common(first)

    def regroup(self, parts: Parts, what: str) -> Any:
        """One structure in which each leaf that differs between the replicas is a PerReplica."""
        leaves, structure = transpose(parts, what)
        return structure.unflatten(
            self._shared(p[0][1]) if self.is_common(p) else Spread(self.backend, p) for p in leaves
        )

    def _as_one(self, result: Any) -> Any:
        """Summed gradients, and new values of the arguments, are one array if they are the same on all replicas."""
        backend, (leaves, structure) = self.backend, flatten(result)
        given = {str(signature(leaf)) for leaf in self._leaves if is_array(leaf)}
        spread = {n: parts_of(leaf, backend) for n, leaf in enumerate(leaves) if isinstance(leaf, Spread)}
        spread = {n: parts for n, parts in spread.items() if all(isinstance(own, jax.Array) for _, own in parts)}

        def fact(array: Any) -> Any:
            is_state = str(signature(array)) in given
            return (
                backend.fingerprint(array) if is_state or summed.is_summed(array) or summed.is_rescaled(array) else None
            )

        told = backend.tell("the result of strategy.run", [[(i, fact(a)) for i, a in own] for own in spread.values()])
        for (position, parts), facts in zip(spread.items(), told, strict=True):
            first = parts[0][1]
            if not all_same(facts) or not all(jax_tracing.may_equal(first, own) for _, own in parts):
                continue
            if summed.is_summed(first) or summed.is_rescaled(first):
                summed.mark_summed([first])
            else:
                summed.mark_assigned(first)
            leaves[position] = mark_on_each_replica(first)
        return structure.unflatten(leaves)

    def _shared(self, value: Any) -> Any:
        return mark_on_each_replica(value) if self.backend.group.size > 1 and not is_array(value) else value

    def merge(self, place: str) -> None:
        merge_scopes(self.backend, place, [thread.scope for thread in self.threads], self.active)

    @contextlib.contextmanager
    def between_replicas(self) -> Iterator[None]:
        """The cross-replica context. As in TensorFlow, it is in the first replica's variable scope."""
        group, first = self.backend.group, context.here()
        names = {"variable_prefix": first.variable_prefix, "reuse": first.reuse}
        with (
            context.at(self.caller, group=group, cross_replica=True, **names),
            keras_state.use_scope(self.scope),
            jax_tracing.use_trace(self.scope.trace) if group.size > 1 else contextlib.nullcontext(),
            jax.default_device(group.device),
        ):
            yield

    def _in_thread(self, thread: "ReplicaThread", function: Callable[..., Any]) -> Any:
        with (
            context.at(self.caller, group=thread.group, thread=thread, cross_replica=False),
            keras_state.use_scope(thread.scope),
            self.backend.enter(thread.ids),
            jax_tracing.use_trace(jax_tracing.current_trace()),
        ):
            if self._gradients:
                summed.watch()
            own = {id(value): thread.take(value, self._parts[id(value)]) for value in self._spread}
            thread.arguments = [leaf for leaf in jax.tree.leaves(list(own.values())) if is_array(leaf)]
            args, kwargs = self._structure.unflatten(own.get(id(leaf), leaf) for leaf in self._leaves)
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if thread.is_empty:
                    error.add_note(_NO_ROWS.format(thread.ids[0]))
                raise

    def _measure(self, spread: Sequence[PerReplica]) -> tuple[tuple[int, ...] | None, ReplicaIds]:
        """Check the arguments' pieces. Return each replica's number of rows, and the replicas that have any."""
        what, size = "an argument of strategy.run", self.backend.group.size
        leaves = [(value, parts) for value in spread for parts in transpose(self._parts[id(value)], what)[0]]
        told = self.backend.tell("strategy.run", [[(g, signature(piece)) for g, piece in parts] for _, parts in leaves])
        for (value, _), signatures in zip(leaves, told, strict=True):
            if not any(dtype.startswith(("object", "IndexedSlices")) for dtype, _ in signatures):
                check_alike(what, signatures, same_from=1 if getattr(value, "is_input", True) else None)
        counts = [[shape[0] for _, shape in signatures] for signatures in told if all(shape for _, shape in signatures)]
        self.has_several_batches = len(set(map(tuple, counts))) > 1
        rows = next((tuple(count) for count in sorted(counts, key=lambda count: len(set(count)) == 1)), None)
        active = tuple(replica for replica in range(size) if any(count[replica] for count in counts))
        return rows, active or tuple(range(size))


class ReplicaThread:
    """What the code in a replica can ask for."""

    aggregate, follow_gradients = writes.aggregate, writes.follow_gradients

    def __init__(self, run: _Run, index: int, ids: ReplicaIds) -> None:
        self.backend, self.group, self.ids = run.backend, run.backend.group, ids
        self.scope = ReplicaScope(run.backend, ids, self._merged)
        self.is_first = index == 0
        self.made: list[Any] = []  # the keys of the variables that this replica thread asked for
        self.arguments: list[Any] = []  # its own arrays, among those of `run`
        self.anchors: list[Any] = []  # of the gradients that are being taken
        self._run, self._index = run, index

    @property
    def created(self) -> dict[Any, Any]:
        """The variables that the first replica thread has made in this run."""
        return self._run.created

    @property
    def active(self) -> ReplicaIds:
        """The replicas that have rows. The others' updates count for nothing."""
        return self._run.active

    @property
    def is_empty(self) -> bool:
        """Whether this replica thread's piece of the batch has no rows."""
        return not self.share

    @property
    def share(self) -> float:
        """This replica's fraction of the batch's rows."""
        return self._run.rows[self.ids[0]] / sum(self._run.rows)

    @property
    def batch_rows(self) -> tuple[int, ...] | None:
        """Each replica's number of rows, if the arguments of `run` hold a batch."""
        return self._run.batch_rows

    @property
    def has_several_batches(self) -> bool:
        """Whether the arguments of `run` differ in their numbers of rows."""
        return self._run.has_several_batches

    @property
    def can_meet(self) -> bool:
        """Whether this replica can wait for the others at this point."""
        return self.group.size == 1 or jax_tracing.plain_trace() is self.scope.trace

    def take(self, value: PerReplica, parts: Parts) -> Any:
        """This replica's part of a value."""
        jax.tree.map(check_values, [piece for _, piece in parts])
        own = self.backend.take(parts, self.ids)
        piece = parts[0][1]
        if self.group.size > 1 and (summed.is_summed(value) or summed.is_gradient(piece, self.backend)):
            summed.mark_derived(own, summed.is_summed(value) or summed.is_rescaled(piece))
            summed.watch()
        return own

    def calls(self, layer: keras.Layer) -> None:
        """Say that this replica is about to call a layer, which may keep arrays in its attributes."""
        if is_users_module(type(layer).__module__):
            self._run.layers[id(layer)] = layer

    def note_sum(self) -> None:
        """Say that the replicas add up values from which their results may follow."""
        self._run.has_summed = self.group.size > 1

    def merge_variables(self, place: str) -> None:
        """Between the replicas: give each variable that they have written one value."""
        self._run.merge(place)

    def visible_id(self) -> Any:
        """The replica's id, for the user's code."""
        self._run.hid_known_values = True
        observer.current.replica_id(value := self.backend.visible_id(self.ids))
        return value

    def is_common(self, parts: Parts) -> bool:
        """Whether every replica holds one object that none of them made."""
        return self._run.is_common(parts)

    def meet(self, place: str, offer: Any, resolve: Callable[[Parts], Any]) -> Any:
        """Wait for the other replicas, and return what `resolve` makes of all offers, outside the replicas."""
        if not self.can_meet:
            raise RuntimeError(
                f"{place} needs the other replicas, and cannot wait for them inside jax.jit, jax.checkpoint, a scan or "
                "a cond. Call it outside that function: instep.function compiles the whole step. To average a loss "
                "there, give compute_average_loss its global_batch_size; to normalise each replica's rows by "
                'themselves, give the strategy batch_statistics="replica".'
            )

        def outside(offers: list[Any]) -> Any:
            with self._run.between_replicas():
                return resolve(self._run.parts(offers))

        with self._keeping_own_arrays():
            return self._run.turns.meet(self._index, place, offer, outside)

    @contextlib.contextmanager
    def _keeping_own_arrays(self) -> Iterator[None]:
        """The replicas share the layers, and each call of a layer replaces its losses and what it has noted down."""
        losses = {key: list(keras_state.added_losses(layer)) for key, layer in self.scope.layers.items()}
        noted = [
            (vars(layer), {name: value for name, value in vars(layer).items() if _holds_arrays(value)})
            for layer in self._run.layers.values()
        ]
        yield
        for key, layer in self.scope.layers.items():
            keras_state.added_losses(layer)[:] = losses.get(key, ())
        for attributes, own in noted:
            attributes.update(own)

    def merge_call(self, place: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Merge the variables, call the first replica's `function` once, and return this replica's part of that."""

        def resolve(parts: Parts) -> Any:
            all_args, all_kwargs = self._run.regroup(parts, f"the arguments of {place}")
            self._run.merge(place)
            return function(*all_args, **all_kwargs)

        leaves, structure = flatten(self.meet(place, (tuple(args), dict(kwargs or {})), resolve))
        own = [self.take(v, parts_of(v, self.backend)) if isinstance(v, PerReplica) else v for v in leaves]
        return structure.unflatten(own)

    def _merged(self, variable: keras.Variable) -> Any:
        def resolve(_: Parts) -> Any:
            self._run.merge("a metric's result")
            return self._run.scope.read(variable)

        return self.backend.bring(self.meet("a metric's result", None, resolve), self.ids)

    def total(self, place: str, count: int) -> int:
        """The sum over the replicas of a number that Python knows, such as a size."""
        return int(self.meet(place, count, lambda parts: sum(self.backend.tell(place, [parts])[0])))


def _holds_arrays(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, jax.Array) for item in items)
