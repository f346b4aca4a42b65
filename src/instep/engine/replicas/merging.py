"""Turn the replicas' writes into one value for each variable."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing
from instep.base.adapters.keras_hooks import running_metric_method
from instep.base.adapters.keras_names import stem_of
from instep.base.errors import InputError
from instep.engine.replicas import summed
from instep.engine.replicas.backend import CollectiveBackend, Parts, ReplicaIds
from instep.engine.replicas.collectives import everyone
from instep.state import context
from instep.state.scopes import StateScope
from instep.state.variables.settings import Rule

import jax.numpy as jnp
import keras


def rule_of(variable: keras.Variable) -> Rule:
    """The variable's own rule, or else the one that follows from what Keras declares."""
    if (rule := getattr(variable, "_instep_rule", None)) is not None:
        return Rule(rule)
    if variable.aggregation == "only_first_replica":
        return Rule.FIRST
    if variable.aggregation == "sum":
        return Rule.TOTAL if variable.synchronization == "on_read" else Rule.SAME
    return Rule.AVERAGE if not variable.trainable and "float" in variable.dtype else Rule.SAME


class ReplicaScope(StateScope):
    """The variables as one replica sees them. `merged(variable)` meets the others, and gives the value of all."""

    def __init__(self, backend: CollectiveBackend, ids: ReplicaIds, merged: Callable[[keras.Variable], Any]) -> None:
        super().__init__()
        self.ids = ids
        self._backend, self._merged = backend, merged
        self._starts: dict[int, tuple[keras.Variable, Any]] = {}

    def read(self, variable: keras.Variable) -> Any:
        # A replica holds only a part of a metric's totals.
        is_shared = self._backend.group.size > 1 and context.here().thread is not None
        if rule_of(variable) is Rule.TOTAL and is_shared and running_metric_method() == "result":
            return self._merged(variable)
        value = super().read(variable)
        if getattr(variable, "_instep_holds_gradients", False):
            summed.mark_summed([value := jnp.copy(value)])
            summed.watch()
        return value

    def keep(self, variable: keras.Variable, value: Any) -> None:
        summed.mark_assigned(value)
        super().keep(variable, value)

    def read_below(self, variable: keras.Variable) -> Any:
        if id(variable) not in self._starts:
            with jax_tracing.use_trace(self.trace), self._backend.enter(self.ids):
                value = self._backend.bring(super().read_below(variable), self.ids)
                if self._backend.group.size > 1 and rule_of(variable) is Rule.TOTAL:
                    value = jnp.where(self._backend.replica_id(self.ids) == 0, value, jnp.zeros_like(value))
            self._starts[id(variable)] = (variable, value)
        return self._starts[id(variable)][1]

    def clear(self) -> None:
        """Forget what was read and written, now that it is merged."""
        self.writes.clear()
        self._starts.clear()


def merge_scopes(backend: CollectiveBackend, place: str, scopes: Sequence[ReplicaScope], active: ReplicaIds) -> None:
    """Hand one value of each written variable to the scopes' parent.

    Only the `active` replicas' writes count, apart from a finite value that a replica gives to its own row.
    """
    variables = _written_anywhere(backend, place, scopes)

    def value_in(scope: ReplicaScope, variable: keras.Variable) -> Any:
        if scope.ids[0] in active:
            return scope.read(variable)
        if rule_of(variable) is not Rule.ROWS:
            return scope.read_below(variable)
        return jnp.where(jnp.isfinite(scope.read(variable)), scope.read(variable), scope.read_below(variable))

    def parts(variable: keras.Variable) -> Parts:
        return [(scope.ids, value_in(scope, variable)) for scope in scopes]

    def own_row(ids: ReplicaIds, rows: Any) -> Any:
        is_own = jnp.arange(len(rows)) == backend.replica_id(ids)
        return jnp.where(is_own.reshape(-1, *[1] * (rows.ndim - 1)), rows, jnp.zeros_like(rows))

    by_rule = {rule: [variable for variable in variables if rule_of(variable) is rule] for rule in Rule}
    merged: list[tuple[keras.Variable, Any]] = []
    if chosen := by_rule[Rule.SAME] + by_rule[Rule.AVERAGE]:
        complaints = [would_differ(v) if rule_of(v) is Rule.SAME else None for v in chosen]
        merged += zip(chosen, backend.agree(place, list(map(parts, chosen)), active, complaints), strict=True)
    if chosen := by_rule[Rule.FIRST]:
        values = backend.agree(place, list(map(parts, chosen)), active[:1], [None] * len(chosen))
        merged += zip(chosen, values, strict=True)
    if chosen := by_rule[Rule.TOTAL] + by_rule[Rule.ROWS]:
        rows = [[(ids, own_row(ids, value)) for ids, value in parts(v)] for v in by_rule[Rule.ROWS]]
        merged += zip(
            chosen, backend.sum(place, [*map(parts, by_rule[Rule.TOTAL]), *rows], everyone(backend)), strict=True
        )
    for variable, value in merged:
        scopes[0].keep_below(variable, value)
    for scope in scopes:
        scope.clear()


def would_differ(variable: keras.Variable) -> str:
    """The error for an assignment that would leave the copies of a mirrored variable unequal."""
    return (
        f"The replicas assign different values to {variable.path}, so its copies would differ. Create it in the "
        'strategy\'s scope with an aggregation, such as aggregation="mean", or all_reduce the value first. An '
        "optimizer needs gradients that are summed over the replicas, as instep.value_and_grad returns them by default."
    )


def _written_anywhere(backend: CollectiveBackend, place: str, scopes: Sequence[ReplicaScope]) -> list[keras.Variable]:
    """The variables that any replica wrote, in one order on all workers."""
    own = list({key: variable for scope in scopes for key, (variable, _) in scope.writes.items()}.values())
    numbered = backend.group.variables
    labels = [[numbered.number_of(variable), variable.path, list(variable.shape)] for variable in own]
    (told,) = backend.tell(place, [[(scope.ids, [numbered.count, labels]) for scope in scopes]])
    # Either of a variable's number and its name may differ on a worker that has made more of them.
    same = functools.partial(_same_label, numbers_hold=len({count for count, _ in told}) == 1)
    if all(len(theirs) == len(labels) and all(map(same, labels, theirs)) for _, theirs in told):
        return own
    found = {}
    for number, path, shape in (label for _, theirs in told for label in theirs):
        variable = numbered.get(number)
        if variable is None or list(variable.shape) != shape or stem_of(variable.path) != stem_of(path):
            raise InputError(
                f"The workers assign different variables in strategy.run, and cannot match up {path}. Assign the same "
                "ones on every worker, or create them all in the strategy's scope, in the same order."
            )
        found[number] = variable
    return list(found.values())


def _same_label(first: list[Any], second: list[Any], numbers_hold: bool) -> bool:
    same_number = first[0] == second[0] and first[0] is not None
    same_name = first[1] == second[1] and (first[0] is None or not numbers_hold)
    return bool(first[2] == second[2] and (same_number or same_name))
