"""Gradients with respect to variables."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base import observer
from instep.base.adapters import jax_tracing, keras_state
from instep.base.errors import InputError
from instep.engine.replicas import summed
from instep.engine.replicas.collectives import ReduceOp
from instep.engine.replicas.replica_context import Anchor, all_reduce
from instep.engine.replicas.threads import ReplicaThread
from instep.state import context
from instep.state.scopes import StateScope

import jax
import jax.numpy as jnp
import keras


class _Watching(StateScope):
    """Gives the differentiated arrays for the chosen variables. Writes pass straight through."""

    def __init__(self, variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
        super().__init__()
        self._watched = {id(variable): value for variable, value in zip(variables, values, strict=True)}
        self._assigned: dict[int, Any] = {}

    def read(self, variable: keras.Variable) -> Any:
        watched = self._watched.get(id(variable))
        if watched is None:
            return self.read_below(variable)
        if id(variable) not in self._assigned:
            return watched
        # Spectral normalisation, for one, assigns a weight and then needs its gradient at the new value.
        return self._assigned[id(variable)] + (watched - jax.lax.stop_gradient(watched))

    def keep(self, variable: keras.Variable, value: Any) -> None:
        self._assigned[id(variable)] = value
        self.keep_below(variable, value)


def value_and_grad(
    fn: Callable[..., Any], variables: Any, has_aux: bool = False, reduce: bool = True
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `fn`'s scalar result, and its gradient with respect to each of `variables`.

    `fn` may call layers, update metrics and assign variables.

    Args:
        fn: The loss. With `has_aux` it returns (loss, anything), and so does the first half of the result.
        variables: A variable, or a list or other structure of them. The gradients have the same structure.
        has_aux: See `fn`.
        reduce: Inside `strategy.run`, sum the gradients over the replicas. The loss stays this replica's own.
    """
    flat = keras.tree.flatten(variables)
    _check(flat)
    distinct = list({id(variable): variable for variable in flat}.values())

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if keras_state.in_stateless_scope():
            raise RuntimeError("A keras.StatelessScope hides the variables from value_and_grad. Use jax.grad there.")
        context.speak_of_replicas()
        thread = context.replica_thread()
        if thread is not None and reduce:
            _start_from_the_chiefs(thread, distinct)

        def at(values: list[Any]) -> Any:
            scope = _Watching(distinct, values)
            try:
                with keras_state.use_scope(scope):
                    return fn(*args, **kwargs)
            finally:
                for losses in map(keras_state.added_losses, scope.layers.values()):
                    losses[:] = map(jax_tracing.primal, losses)

        values = list(map(keras_state.current_value, distinct))
        if thread is not None and len(thread.active) < thread.group.size:
            anchored = functools.partial(_with_anchor, thread, at, has_aux)
            result, (gradients, _) = jax.value_and_grad(anchored, (0, 1), has_aux=has_aux)(values, 0.0)
        else:
            result, gradients = jax.value_and_grad(at, has_aux=has_aux)(values)
        if thread is not None and thread.is_empty:
            # A mean over no rows is NaN. What is finite comes from the weights alone, or from other replicas' rows.
            gradients = list(map(_finite, gradients))
            result = (_finite(result[0]), result[1]) if has_aux else _finite(result)
        if reduce and context.here().thread is not None:
            if thread is not None:
                bucketing = thread.group.gradient_bucketing if thread.group.gradient_dtype else None
                gradients = all_reduce(thread, "value_and_grad", ReduceOp.SUM, gradients, bucketing=bucketing)
            summed.mark_summed(gradients)
            if thread is not None:
                summed.watch()
                thread.note_sum()
        by_variable = dict(zip(map(id, distinct), gradients, strict=True))
        return result, keras.tree.pack_sequence_as(variables, [by_variable[id(variable)] for variable in flat])

    return observer.current.gradient(differentiated, variables, has_aux, reduce)


def _with_anchor(
    thread: ReplicaThread, fn: Callable[[list[Any]], Any], has_aux: bool, values: list[Any], zero: Any
) -> Any:
    thread.anchors.append(anchor := Anchor(zero))
    try:
        result = fn(values)
    finally:
        thread.anchors.pop()
    return (anchor.hold(result[0]), result[1]) if has_aux else anchor.hold(result)


def _check(variables: Sequence[Any]) -> None:
    if not variables:
        raise InputError(
            "value_and_grad got no variables. A model has none until it is built: give it a keras.Input, or call "
            "model.build(shape) or model(x) before you read model.trainable_variables."
        )
    for variable in variables:
        if not isinstance(variable, keras.Variable):
            raise InputError(
                f"value_and_grad got a {type(variable).__name__} among its variables. Give model.trainable_variables "
                "or instep.Variable objects. For the gradient with respect to an array, use jax.grad."
            )
        if not jnp.issubdtype(variable.dtype, jnp.inexact):
            raise InputError(f"{variable.path} is {variable.dtype}, which has no gradient. Leave it out.")


def _start_from_the_chiefs(thread: ReplicaThread, variables: Sequence[keras.Variable]) -> None:
    """Undo what one worker alone has assigned, such as weights that only the chief loaded."""
    if thread.group.workers.count > 1:
        values = [jax_tracing.primal(keras_state.current_value(variable)) for variable in variables]
        chiefs = thread.meet("value_and_grad", None, lambda _: thread.backend.chiefs_values("value_and_grad", values))
        for index, value in chiefs.items():
            thread.scope.keep(variables[index], jnp.asarray(value))


def _finite(value: Any) -> Any:
    return jnp.where(jnp.isfinite(value), value, 0)
