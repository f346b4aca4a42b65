"""Find the innermost calls in a trace that need the rows of all replicas."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from instep.base.closures import bindings
from instep.engine.keras_calls.call_trace import Call, CallTrace, Plan, Whole
from instep.engine.keras_calls.dependence import (
    Dependence,
    Kind,
    Total,
    plain_kind,
)
from instep.engine.replicas.merging import rule_of
from instep.state.variables.settings import Rule

import keras
from jax.extend import core

_RIGHT = (Kind.ZERO, Kind.SHARED, Kind.ROWS)


class Analysis:
    """Goes through a call's trace, and finds the innermost calls that need the rows of all replicas."""

    def __init__(self, trace: CallTrace, jaxpr: Any, reach: bindings.Bindings) -> None:
        self._trace, self._equations, self._lasting = trace, jaxpr.eqns, reach.reached
        kinds = [plain_kind(trace.shape(atom.aval.shape)) for atom in jaxpr.invars]
        self._values = Dependence(jaxpr.invars, kinds, trace.count, adds_anything=Kind.ROWS not in kinds)
        self._endings = Dependence(jaxpr.invars, kinds, trace.count, forgives=True)
        self._given: dict[Call, list[Any]] = {}
        self._added: list[tuple[Call, bool]] = []
        self._from_a_loss: set[Any] = set()
        self._calls: list[Call] = []
        self._results: list[Any] = []

    def plan(self) -> Plan:
        for position, equation in enumerate(self._equations):
            if equation.primitive.name == "instep_note":
                self._hear(position, equation, *self._trace.events[equation.params["number"]])
            else:
                self._values.follow(equation)
                self._endings.follow(equation)
                if not self._from_a_loss.isdisjoint(_variables(equation.invars)):
                    self._from_a_loss.update(equation.outvars)
        trace, outermost = self._trace, self._calls[0]
        if isinstance(outermost.owner, keras.Layer) and not self._from_a_loss.isdisjoint(_variables(self._results)):
            return Plan(is_the_users=True)  # It returns a loss, and so this replica's share of that.
        if outermost.is_whole:
            kinds = list(map(self._endings.of, self._results))
            return Plan(whole=Whole(outermost.inputs, outermost.outputs), kinds=kinds, has_trace=trace.plan.has_trace)
        parts = [call for call in self._calls if call.is_whole]
        return dataclasses.replace(
            trace.plan,
            whole_parts={(id(call.owner), call.turn): Whole(call.inputs, call.outputs, call.kinds) for call in parts},
            draws=[shape for call, shape in trace.draws if not call.is_within_whole()],
            added_sums=[is_sum for call, is_sum in self._added if not call.is_within_whole()],
            has_statistics=any(not call.is_within_whole() for call in trace.with_statistics),
            kinds=list(map(self._values.of, self._results)),
        )

    def _hear(self, position: int, note: Any, what: str, call: Call, variable: Any) -> None:
        kinds = list(map(self._values.of, note.invars))
        is_total = variable is not None and rule_of(variable) is Rule.TOTAL
        if what == "enter":
            call.first, call.kinds, self._given[call] = position, kinds, list(note.invars)
            self._calls.append(call)
        elif what == "read" and is_total:
            self._values.kinds[note.outvars[0]] = Total(id(variable))
        elif what == "result":
            self._values.kinds[note.outvars[0]] = self._plain(note.outvars[0])
        elif what == "write":
            call.is_whole |= kinds[0] != Total(id(variable)) if is_total else kinds[0] not in _RIGHT
        elif what == "loss":
            call.is_whole |= kinds[0] not in (Kind.ZERO, Kind.SHARED, Kind.MEAN, Kind.SUM)
            self._added.append((call, kinds[0] is Kind.SUM))
        elif what == "leave":
            is_loss = isinstance(call.owner, keras.Loss)
            right = (*_RIGHT, *[Kind.MEAN] * is_loss, *[Kind.SUM] * (is_loss or call.parent is None))
            call.is_whole |= not isinstance(call.owner, keras.Metric) and any(kind not in right for kind in kinds)
            self._results = list(note.invars)
            if is_loss:
                self._from_a_loss.update(_variables(note.invars))
            if call.is_whole and call.parent is not None:
                self._set_apart(call, self._equations[call.first : position], _variables(note.invars))

    def _set_apart(self, call: Call, equations: list[Any], results: list[Any]) -> None:
        """An inner call can have the whole batch by itself, if all rows enter as its arguments and leave as results."""
        assert call.parent is not None
        made = {atom for equation in equations if equation.primitive.name != "instep_note" for atom in equation.outvars}
        used = {atom for equation in equations for atom in _variables(equation.invars)} - made
        given = _variables(self._given[call])
        allowed = (*_RIGHT, Kind.MEAN, Kind.SUM) if isinstance(call.owner, keras.Metric) else _RIGHT
        others = list(map(self._values.of, used.difference(given)))
        call.parent.is_whole |= (
            id(call.owner) not in self._lasting
            or any(kind not in allowed for kind in call.kinds)
            or any(kind not in (Kind.ZERO, Kind.SHARED) and not isinstance(kind, Total) for kind in others)
            or any(plain_kind(shape) is Kind.MIXED for shape in call.outputs)
        )
        kinds = self._values.kinds
        kinds.update({atom: Kind.SHARED if self._plain(atom) is Kind.SHARED else Kind.MIXED for atom in made})
        for values in (self._values, self._endings):
            values.kinds.update({atom: self._plain(atom) for atom in results})

    def _plain(self, atom: Any) -> Kind:
        return plain_kind(self._trace.shape(getattr(atom.aval, "shape", ())))


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
