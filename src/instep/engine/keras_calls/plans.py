"""Decide how the replicas can run a Keras layer, loss or metric so that it behaves as on the global batch.

The call is traced once, on shapes alone and with a symbol for the number of rows. Most calls turn out to treat each row
by itself, and then every replica runs them on its own piece. Any other gets the rows of all replicas.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.adapters import jax_tracing, keras_state, keras_trainer
from instep.base.adapters.jaxprs import map_equations
from instep.base.closures import bindings
from instep.base.closures.reach import is_traced
from instep.base.errors import InputError
from instep.engine.keras_calls.arguments import Nest
from instep.engine.keras_calls.call_analysis import Analysis
from instep.engine.keras_calls.call_trace import UNUSUAL_COUNTS, CallTrace, OfReplicas, Plan, Unbuilt, Whole
from instep.engine.keras_calls.dependence import (
    ROW_COUNT,
    BackwardMixing,
    times_the_rows,
)
from instep.state import context

import jax
import keras
import numpy as np
from jax.extend import core

_PLANS_KEPT = 64


class _Plans:
    """An object's plans, which a copy of it does without."""

    def __init__(self) -> None:
        self.kept: dict[Hashable, tuple[Plan, bindings.Bindings]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Plans, ()


def plan_for(
    owner: Any, function: Callable[..., Any], nest: Nest, dimensions: Sequence[int | None], rows: int, setting: Hashable
) -> Plan:
    """The plan for `function(*args, **kwargs)`, where `nest` holds those and each array has its rows in a dimension.

    A layer that is not built yet is built for `rows` rows. `setting` holds whatever else the plan depends on.
    """

    def signatures(count: Any) -> list[jax.ShapeDtypeStruct]:
        shapes = [
            [count if d == own else n for d, n in enumerate(a.shape)]
            for a, own in zip(nest.arrays, dimensions, strict=True)
        ]
        return [
            jax.ShapeDtypeStruct(shape, jax.typeof(array).dtype)
            for shape, array in zip(shapes, nest.arrays, strict=True)
        ]

    def identify(value: Any) -> Any:
        if isinstance(value, keras.Variable):
            return id(value)
        is_added_up = isinstance(owner, keras.Metric) and type(value) in (int, float)
        return type(value) if is_added_up or not isinstance(value, Hashable) else value

    key = (
        setting,
        nest.layout(),
        tuple(signatures(ROW_COUNT)),
        tuple(map(identify, nest.others)),
        keras_state.inherited_arguments(),
    )
    plans = vars(owner).setdefault("_instep_plans", _Plans()).kept
    if key in plans and not plans[key][1].changes():
        return plans[key][0]  # type: ignore[no-any-return]

    def attempt(count: Any, builds: bool) -> _Attempt:
        return _trace(owner, function, nest, signatures(count), CallTrace(count, rows, builds))

    try:
        found = attempt(ROW_COUNT, builds=False)
    except Unbuilt:
        found = attempt(rows, builds=True)._replace(creates_variables=True)
    with keras_state.names_unused() if found.creates_variables else contextlib.nullcontext():
        found = attempt(ROW_COUNT, builds=True) if found.creates_variables else found
        if not found.plan.has_trace:
            # Code that takes len(x) may use it for shapes and means alone. Then two traces have the same constants.
            first, second = (attempt(count, builds=True) for count in UNUSUAL_COUNTS)
            found = first if first.constants and first.constants == second.constants else found
    if not found.creates_variables:
        plans[key] = (found.plan, found.reach)
        while len(plans) > _PLANS_KEPT:
            del plans[next(iter(plans))]
    return found.plan


class _Attempt(NamedTuple):
    plan: Plan
    reach: bindings.Bindings  # what it depends on
    creates_variables: bool  # whether the call has built layers or made variables
    constants: list[Any]  # with the operations of a trace for one number of rows


def _trace(owner: Any, function: Callable[..., Any], nest: Nest, signatures: list[Any], trace: CallTrace) -> _Attempt:
    created: list[Any] = []
    constants = []
    reach, outer = bindings.Bindings(owner, *nest.others), context.here()
    reach.reached.update((id(layer), layer) for layer in keras_trainer.all_layers(owner))

    def traced(*arrays: Any) -> list[Any]:
        trace.trace = jax_tracing.plain_trace()
        with keras_state.use_scope(trace), context.at(outer, call=trace, created=created):
            result = Nest(trace.call(owner, function, *nest.with_arrays(arrays)))
        shapes = [jax.ShapeDtypeStruct(trace.shape(array.shape), array.dtype) for array in result.arrays]
        trace.plan.results = (result.without_arrays(), shapes)
        return trace.notes

    try:
        with keras_state.outside_stateless_scope(), _keeping_added_losses(owner):
            closed = jax.make_jaxpr(traced)(*signatures)
        plan = Analysis(trace, closed.jaxpr, reach).plan()
        constants = [] if trace.count is ROW_COUNT else _constants_of(closed, trace.count)
    except OfReplicas:
        plan = Plan(is_the_users=True)
    except BackwardMixing:
        raise InputError(
            f"{type(owner).__name__} has a custom gradient in which the rows of the batch depend on one another, and "
            "a replica has only its own. Treat each row by itself there, or use fit."
        ) from None
    except Exception:
        # Python needs the values or the number of rows. If it is a mistake, the real call raises it again.
        plan = Plan(whole=Whole(), has_trace=False)
    finally:
        creates_variables = bool(created) or trace.has_built
        has_state_in_python = reach.undo(is_traced if creates_variables else bindings.is_data)
        if outer.created is not None:
            outer.created.extend(created)
    if has_state_in_python and isinstance(owner, keras.Metric):
        plan = Plan(whole=Whole())
    return _Attempt(plan, reach, creates_variables, constants)


def _constants_of(closed: Any, count: int) -> list[Any]:
    """The names of a trace's operations and its constants, at any depth."""
    found: list[Any] = [(np.shape(own), None if jax_tracing.is_traced(own) else str(own)) for own in closed.consts]

    def note(equation: Any) -> list[Any]:
        values = [atom.val for atom in equation.invars if isinstance(atom, core.Literal)]
        found.append([equation.primitive.name, *(times_the_rows(value, count) or str(value) for value in values)])
        return [equation]

    map_equations(closed, note)
    return found


@contextlib.contextmanager
def _keeping_added_losses(owner: Any) -> Iterator[None]:
    layers = keras_trainer.all_layers(owner)
    kept = [(own := keras_state.added_losses(layer), list(own)) for layer in layers]
    try:
        yield
    finally:
        for own, before in kept:
            own[:] = before
