"""Take the losses and the gradients out of a step, even a compiled one."""

import functools
import itertools
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters import jax_tracing, keras_trainer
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

    def with_loss(
        self, function: Callable[..., Any], variables: Any, has_aux: bool, reduce: bool
    ) -> Callable[..., Any]:
        """A function of `value_and_grad`, which also takes out its loss."""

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

    def note_divisor(self, divisor: Any) -> None:
        self._divisors.add(int(divisor) if isinstance(divisor, numbers.Integral) else None)

    def note_added_loss(self, loss: Any) -> None:
        terms = [own for own in keras.tree.flatten(loss) if isinstance(own, jax.Array)]
        self._added += [(jax_tracing.primal(own), jax_tracing.plain_trace()) for own in terms]

    def with_gradients(
        self, optimizer: keras.Optimizer, gradients: Sequence[Any], variables: Any, apply: Callable[[], Any]
    ) -> Any:
        """`apply()`, and take out what it has applied."""
        result = apply()
        variables = keras_trainer.optimized_by(optimizer) if variables is None else variables
        keyed = zip(map(self._variables.key_of, variables), gradients, strict=False)
        self._take_out({key: densify(own) for key, own in keyed if key and own is not None})
        return result
