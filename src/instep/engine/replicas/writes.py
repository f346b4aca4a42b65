"""Combine what the replicas assign to a variable that has an aggregation."""

from typing import Any

from instep.base.adapters.jax_tracing import primal
from instep.engine.replicas.backend import Parts
from instep.engine.replicas.collectives import ReduceOp, refuse_second_sum, tell_before_sum
from instep.engine.replicas.summed import follows_from_summed, is_rescaled
from instep.engine.replicas.values import check_alike, signature
from instep.state.variables.settings import is_python_constant, not_per_replica

import keras


def follow_gradients(thread: Any, variable: keras.Variable, value: Any) -> None:
    """A variable may accumulate gradients that are sums over the replicas, unless it sums over them again."""
    if variable.aggregation != "sum":
        if not variable.trainable and is_rescaled(value):
            variable._instep_holds_gradients = True
        return
    refuse_second_sum(ReduceOp.SUM, [value])
    # A replica without rows may have lost track, and would not come.
    if follows_from_summed(value) and thread.can_meet and len(thread.active) == thread.group.size:
        place = "an assignment of gradients"
        thread.meet(
            place, primal(value), lambda parts: tell_before_sum(thread.backend, place, [parts], signature, True)
        )


def aggregate(thread: Any, variable: keras.Variable, value: Any, must_be_own: bool) -> Any:
    """The sum, the mean or the first of the values of the replicas that have rows."""
    place, backend, aggregation = f"an assignment to {variable.path}", thread.backend, variable.aggregation
    operand = primal(keras.ops.convert_to_tensor(value, variable.dtype))

    def resolve(offers: Parts) -> Any:
        given, operands = ([(ids, offer[index]) for ids, offer in offers] for index in (0, 1))
        if must_be_own and aggregation == "sum" and (is_python_constant(value) or thread.is_common(given)):
            raise not_per_replica(variable)
        # Generated names can differ between workers, so the place that they compare has none.
        check_alike(place, backend.tell("an assignment", [[(ids, signature(own)) for ids, own in operands]])[0])
        among = thread.active[:1] if aggregation == "only_first_replica" else thread.active
        (total,) = backend.sum("an assignment", [operands], among)
        return (total / len(among)).astype(total.dtype) if aggregation == "mean" else total

    return backend.bring(thread.meet(place, (value, operand), resolve), thread.ids)
