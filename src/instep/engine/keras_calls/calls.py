"""Run a Keras layer, loss or metric in a replica so that it behaves as on the global batch."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.engine.keras_calls import survey
from instep.engine.keras_calls.arguments import Nest, Rows
from instep.engine.keras_calls.call_trace import Plan, Shape, Whole
from instep.engine.keras_calls.dependence import Kind, concrete, plain_kind, row_dimensions
from instep.engine.keras_calls.plans import plan_for
from instep.engine.replicas import collectives, summed
from instep.engine.replicas.backend import Parts
from instep.engine.replicas.replica_context import all_gather, all_reduce
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context

import jax.numpy as jnp
import keras
import numpy as np

_Function = Callable[..., Any]
_LARGE = 10**6  # weights in a layer that every replica computes in full


class CallRun:
    """A call that is under way in one replica. Without a plan, it has the whole batch."""

    def __init__(self, thread: ReplicaThread, plan: Plan | None, rows: Rows, owners: list[Any]) -> None:
        self.thread, self.plan, self.rows, self.owners = thread, plan, rows, owners
        self.trace = jax_tracing.plain_trace()
        self._turns: collections.Counter[int] = collections.Counter()
        self._draws = list(plan.draws) if plan else []
        self._added_sums = iter(plan.added_sums if plan else ())

    def call(self, owner: Any, function: _Function, args: Any, kwargs: Any) -> Any:
        """Call an inner Keras object."""
        turn, self._turns[id(owner)] = self._turns[id(owner)], self._turns[id(owner)] + 1
        whole = self.plan.whole_parts.get((id(owner), turn)) if self.plan else None
        if whole is not None or (self.plan is None and isinstance(owner, keras.Metric)):
            nest = Nest((args, kwargs))
            shapes = whole.inputs if whole and whole.inputs else [()] * len(nest.arrays)
            rows = Rows(tuple(next(iter(row_dimensions(shape)), None) for shape in shapes), self.rows.counts)
            return _with_all_rows(self, owner, function, nest, rows, whole or Whole())
        self.owners.append(owner)
        try:
            return function(*args, **kwargs)
        finally:
            self.owners.pop()

    def count_turns_in(self, other: "CallRun") -> None:
        """Have the calls of this one count among those of another."""
        self._turns = other._turns

    def rows_of_draw(self, shape: Sequence[int]) -> int | None:
        """The dimension of a draw of random numbers that runs over the rows, if any does."""
        if self.plan is None:
            return None
        own = self.rows.counts[self.thread.ids[0]]
        for draws in (self._draws, self.plan.draws):  # A loop's body may draw more often.
            for index, planned in enumerate(draws):
                if concrete(planned, own) == tuple(shape):
                    del self._draws[index : index + (draws is self._draws)]
                    return next(iter(row_dimensions(planned)), None)
        return None

    def add_loss(self, loss: Any) -> Any:
        """A loss that a layer adds. A replica's mean stays its own, since it is later weighted by its rows."""
        if next(self._added_sums, False):
            return all_reduce(self.thread, "add_loss", collectives.ReduceOp.SUM, [loss])[0]
        is_of_other_rows = self.plan and self.thread.has_several_batches and self.thread.share
        return loss * (self.rows.share(self.thread) / self.thread.share) if is_of_other_rows else loss

    def speak_of_replicas(self) -> None:
        """Called where code asks for something of the replicas, which no trace of it has shown."""
        raise RuntimeError(
            f"{_name(self.owners[0])} uses the replica context, and also needs the values of its arrays or the "
            "number of its rows in Python, so it is unclear whether it is meant for one replica's rows or for all. "
            "Move the collective out of it, or leave it out: inside strategy.run a Keras object sees the global batch."
        )

    def build(self) -> None:
        """Called before a layer is built."""


def call(owner: Any, function: _Function, args: Any, kwargs: Any) -> Any:
    """`function(*args, **kwargs)`, which calls the layer or the loss `owner`, or updates that metric."""
    place = context.here()
    if place.call is not None and not place.building:
        is_again = place.call.owners[-1] is owner and not isinstance(owner, keras.Layer)  # through super()
        return function(*args, **kwargs) if is_again else place.call.call(owner, function, args, kwargs)
    thread = context.replica_thread()
    if thread is None or keras_state.in_symbolic_scope():
        return function(*args, **kwargs)
    nest, is_metric = Nest((args, kwargs)), isinstance(owner, keras.Metric)
    has_others = any(isinstance(other, keras.KerasTensor | np.ndarray) for other in nest.others)  # symbols, or text
    if has_others or not (nest.arrays or is_metric):
        return function(*args, **kwargs)
    if not is_metric and jax_tracing.is_mapped(nest.arrays[0]):  # It is given one row at a time, as on one device.
        with context.at(place, call=CallRun(thread, None, Rows((), ()), [owner])):
            return function(*args, **kwargs)
    with summed.unwatched():
        result = _outermost(thread, owner, function, nest)
    if (
        isinstance(owner, keras.Layer)
        and not jax_tracing.is_traced(nest.arrays[0])
        and summed.is_rescaled(nest.arrays[0])
    ):
        summed.mark_derived(result, is_rescaled=False)
    return result


def _outermost(thread: ReplicaThread, owner: Any, function: _Function, nest: Nest) -> Any:
    rows, plan = _rows_and_plan(thread, owner, function, nest)
    if plan.is_the_users:
        args, kwargs = nest.value
        return function(*args, **kwargs)
    run, is_loss = CallRun(thread, plan, rows, [owner]), isinstance(owner, keras.Loss)
    # A replica without rows may fail halfway, and leave the others waiting.
    is_short = 0 in rows.counts and thread.can_meet and plan.needs_others
    if not (plan.whole or is_short or (rows.are_shared and not isinstance(owner, keras.Metric))):
        result = _with_own_rows(run, function, nest)
        means = [is_loss and not plan.reduces_rows and kind not in (Kind.ROWS, Kind.SUM) for kind in plan.kinds]
        return _as_shares(result, means, rows.share(thread), is_finite=False)
    whole = plan.whole or Whole(None, [signature.shape for signature in plan.results[1]] if plan.results else None)
    result = _with_all_rows(run, owner, function, nest, rows, whole)
    if is_loss and (rows.are_shared or not plan.kinds):
        shares = [not array.ndim for array in Nest(result).arrays]
    else:
        shares = [kind is Kind.SUM or (is_loss and kind is not Kind.ROWS) for kind in plan.kinds]
    return _as_shares(result, shares, rows.share(thread), is_finite=True)


def _rows_and_plan(thread: ReplicaThread, owner: Any, function: _Function, nest: Nest) -> tuple[Rows, Plan]:
    def plan_of(rows: Rows) -> Plan:
        setting = (thread.group.batch_statistics, keras_state.in_stateless_scope())
        return plan_for(owner, function, nest, rows.dimensions, sum(rows.counts), setting)

    guess = survey.first_guess(thread, nest.arrays)
    plan = plan_of(guess)
    # A sum must not count the same rows once for each replica, and a mean is weighted by the rows that it has.
    is_loss, is_reduced = isinstance(owner, keras.Loss), any(kind is not Kind.ROWS for kind in plan.kinds)
    adds_up = is_reduced and (not plan.reduces_rows or owner.reduction == "sum") if is_loss else Kind.SUM in plan.kinds
    has_to_meet = plan.needs_others or adds_up or (thread.has_several_batches and bool(plan.added_sums))
    if plan.is_the_users or not (has_to_meet or plan.draws):
        return guess, plan
    choices = (
        survey.choices(thread, owner, nest.arrays)
        if has_to_meet and thread.can_meet
        else [survey.estimate(thread, nest.arrays)]
    )
    if not has_to_meet and choices[0].dimensions != guess.dimensions and plan_of(choices[0]).needs_others:
        return guess, plan  # The others may not come.
    plans = ((choice, plan if choice.dimensions == guess.dimensions else plan_of(choice)) for choice in choices)
    first = next(plans, (guess, Plan(is_the_users=True)))
    return next((pair for pair in itertools.chain([first], plans) if pair[1].whole != Whole()), first)


def _as_shares(result: Any, chosen: Sequence[bool], share: float, is_finite: bool) -> Any:
    """The result, with this replica's share of each chosen array. The shares add up to the value of one device."""
    if not any(chosen):
        return result
    nest = Nest(result)
    shares = [array * share if share or is_finite else jnp.zeros_like(array) for array in nest.arrays]
    return nest.with_arrays([new if flag else old for old, new, flag in zip(nest.arrays, shares, chosen, strict=False)])


def _with_own_rows(run: CallRun, function: _Function, nest: Nest) -> Any:
    (args, kwargs), plan, rows = nest.value, run.plan, run.rows
    try:
        with context.at(context.here(), call=run):
            return function(*args, **kwargs)
    except Exception:
        assert plan is not None
        if rows.counts[run.thread.ids[0]] or plan.results is None or plan.reduces_rows:
            raise
    # Its code does not work on no rows, as with a reshape to -1.
    structure, signatures = plan.results
    return structure.with_arrays([jnp.zeros(concrete(signature.shape, 0), signature.dtype) for signature in signatures])


def _with_all_rows(outer: CallRun, owner: Any, function: _Function, nest: Nest, rows: Rows, whole: Whole) -> Any:
    thread, place = outer.thread, f"{_name(owner)}, whose rows depend on one another,"
    arrays = list(nest.arrays)
    if isinstance(owner, keras.Metric):
        for index, kind in enumerate(whole.kinds):
            if kind in (Kind.MEAN, Kind.SUM):
                part = _as_shares(
                    jax_tracing.primal(arrays[index]), [kind is Kind.MEAN], outer.rows.share(thread), False
                )
                (arrays[index],) = all_reduce(thread, place, collectives.ReduceOp.SUM, [part])
        is_shared = outer.plan is None or owner is not outer.owners[0]
        return update_once(thread, place, function, Nest(nest.with_arrays(arrays)), rows.dimensions, is_shared)
    with context.at(context.here(), call=None):
        for dimension in sorted({d for d in rows.dimensions if d is not None}):
            chosen = [index for index, own in enumerate(rows.dimensions) if own == dimension]
            for index, array in zip(
                chosen, all_gather(thread, place, [arrays[i] for i in chosen], dimension), strict=True
            ):
                arrays[index] = array
    inner = CallRun(thread, None, rows, [*outer.owners, owner])
    inner.count_turns_in(outer)
    args, kwargs = nest.with_arrays(arrays)
    with context.at(context.here(), call=inner):
        result = Nest(function(*args, **kwargs))
    if rows.are_shared:
        return result.value
    if (
        isinstance(owner, keras.Layer)
        and 0 not in rows.counts
        and sum(np.prod(w.shape) for w in owner.weights) > _LARGE
    ):
        warn(
            f"The rows of a batch depend on one another in {owner.name}, so every replica computes it for the whole "
            "batch. To keep the rest of it parallel, move the code that joins the rows into a layer of its own."
        )
    shapes: Sequence[Shape | None] = whole.outputs or [None] * len(result.arrays)
    return result.with_arrays(
        [_own_part(thread, owner, rows, *pair) for pair in zip(result.arrays, shapes, strict=True)]
    )


def _own_part(thread: ReplicaThread, owner: Any, rows: Rows, array: Any, planned: Shape | None) -> Any:
    total = sum(rows.counts)
    if planned is None:
        is_folded = array.ndim and total and not len(array) % total
        found = [0] if is_folded else [d for d, size in enumerate(array.shape) if size == total][:1]
    elif plain_kind(planned) is Kind.MIXED:
        raise InputError(
            f"{_name(owner)} returns an array of shape {planned}, which cannot be divided between the replicas by "
            "rows. Call it on the result of get_replica_context().all_gather, or inside a Keras loss or layer."
        )
    else:
        found = row_dimensions(planned)
    return rows.own(thread, jnp.asarray(array), found[0]) if found else array


def update_once(
    thread: ReplicaThread,
    place: str,
    function: _Function,
    nest: Nest,
    dimensions: Sequence[int | None],
    is_shared: bool,
) -> None:
    """Change a metric between the replicas, with the rows of all. Without rows, each replica's values have a turn."""
    own = [jnp.asarray(jax_tracing.primal(array)) for array in nest.arrays]
    numbers = not is_shared and all(dimension is None for dimension in dimensions)

    def resolve(offers: Parts) -> None:
        backend, values = thread.backend, [[(ids, offer[i]) for ids, offer in offers] for i in range(len(own))]
        if numbers and own and not survey.are_same(thread, place, values):
            collected = backend.collect(place, values)
            turns = [[jnp.asarray(each[replica]) for each in collected] for replica in thread.active]
        else:
            pairs = zip(values, dimensions, strict=True)
            turns = [[v[0][1] if d is None else collectives.gather(backend, place, [v], d)[0][0] for v, d in pairs]]
        thread.merge_variables(place)
        for arrays in turns:
            args, kwargs = nest.with_arrays(arrays)
            function(*args, **kwargs)

    thread.meet(place, own, resolve)


def _name(owner: Any) -> str:
    """Generated names can differ between workers, so the place that they compare has none."""
    return type(owner).__name__
