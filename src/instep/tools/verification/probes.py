"""Take the losses and the gradients out of a step, even a compiled one."""

import functools
import itertools
import numbers
from collections.abc import Callable
from typing import Any

import instep
from instep.base.adapters import jax_tracing, keras_hooks, keras_trainer
from instep.base.adapters.patching import wrap
from instep.engine.replicas.collectives import ReduceOp
from instep.engine.replicas.replica_context import all_reduce
from instep.state import context
from instep.state.sparse import densify
from instep.tools.verification.side import Observation
from instep.tools.verification.variables import Variables

import jax
import keras
import numpy as np


class Probes:
    def __init__(self, variables: Variables) -> None:
        self._variables = variables
        self._numbers = itertools.count()  # A compiled step gives its values in any order.
        self._found: dict[int, Any] = {}
        # These are seen only while a step is traced.
        self._divisors: set[int | None] = set()
        self._has_own_gradients = False
        self._added: list[tuple[Any, Any]] = []  # each loss that a layer adds, and its trace
        wrap(instep, "value_and_grad", self._differentiate)
        wrap(instep, "compute_average_loss", self._average)
        keras_hooks.intercept("reduce_loss")(self._keras_loss)
        keras_hooks.intercept("add_loss")(self._add_loss)
        keras_hooks.intercept("apply_gradients")(self._apply)

    def empty_into(self, step: Observation) -> None:
        """Give the step what has come since the one before."""
        jax.effects_barrier()
        found, self._found = [value for _, value in sorted(self._found.items())], {}
        step.losses = [(float(value[0]), float(value[1])) for value in found if isinstance(value, tuple)]
        step.gradients = [value for value in found if isinstance(value, dict)]
        step.divisors, step.has_own_gradients = self._divisors, self._has_own_gradients

    def _take_out(self, value: Any) -> None:
        """It must be the same on all replicas."""
        thread, number = context.replica_thread(), next(self._numbers)
        if thread is None or thread.is_first:
            jax.debug.callback(lambda own: self._found.update({number: jax.tree.map(np.array, own)}), value)

    def _differentiate(
        self, stock: Any, fn: Any, variables: Any, has_aux: bool = False, reduce: bool = True
    ) -> Callable[..., Any]:
        function = stock(fn, variables, has_aux, reduce)

        @functools.wraps(function)
        def differentiated(*args: Any, **kwargs: Any) -> Any:
            self._added.clear()
            result, gradients = function(*args, **kwargs)
            thread, trace = context.replica_thread(), jax_tracing.plain_trace()
            loss = jax_tracing.primal(result[0] if has_aux else result)
            self._has_own_gradients |= not reduce
            if thread is None:
                weights = [own for own in keras.tree.flatten(variables) if own.regularizer is not None]
                terms = [own.regularizer(jax_tracing.primal(own.value)) for own in weights]
                self._take_out((loss, sum(map(jax.numpy.sum, terms + [t for t, own in self._added if own is trace]))))
            elif thread.scope.trace is trace:  # Replicas cannot meet inside a scan.
                self._take_out((all_reduce(thread, "instep verify", ReduceOp.SUM, [loss])[0], 0))
            return result, gradients

        return differentiated

    def _average(
        self, stock: Any, per_example_loss: Any, sample_weight: Any = None, global_batch_size: Any = None
    ) -> Any:
        self._divisors.add(int(global_batch_size) if isinstance(global_batch_size, numbers.Integral) else None)
        return stock(per_example_loss, sample_weight, global_batch_size)

    def _keras_loss(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        if not (result.ndim or keras_hooks.running_metric_method()):
            self._divisors.add(None)
        return result

    def _add_loss(self, stock: Any, layer: keras.Layer, loss: Any) -> None:
        stock(layer, loss)
        terms = [own for own in keras.tree.flatten(loss) if isinstance(own, jax.Array)]
        self._added += [(jax_tracing.primal(own), jax_tracing.plain_trace()) for own in terms]

    def _apply(self, stock: Any, optimizer: keras.Optimizer, grads: Any, trainable_variables: Any = None) -> Any:
        grads, is_inner = list(grads), context.here().updating
        result = stock(optimizer, grads, trainable_variables)
        if not is_inner:
            variables = keras_trainer.optimized_by(optimizer) if trainable_variables is None else trainable_variables
            keyed = zip(map(self._variables.key_of, variables), grads, strict=False)
            self._take_out({key: densify(own) for key, own in keyed if key and own is not None})
        return result
