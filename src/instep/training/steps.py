"""A model's own step on the global batch, partitioned over the replicas."""

import contextlib
import functools
from typing import Any

from instep.compiler.packing import call_packed
from instep.data.feed import Batches, Placed
from instep.training.replication import Replication
from instep.training.statistics import statistics_per_replica

import jax
import keras


class Step:
    """`train_step`, `test_step` or `predict_step`. It sees the true rows of each batch, and never any padding."""

    def __init__(self, model: keras.Model, kind: str, replication: Replication) -> None:
        self._model = model
        self._kind = kind
        self._replication = replication
        self._batches_per_call = model.steps_per_execution
        # A debugger must be able to read every row, so an eager step gets the whole batch on each replica.
        self._split = not model.run_eagerly
        self._compiled = model.jit_compile and not model.run_eagerly
        replicated = replication.placement.replicated
        self._replicate = jax.jit(lambda results: results, out_shardings=replicated)
        self.jitted = jax.jit(self._step, static_argnums=(2, 3), donate_argnums=0, out_shardings=replicated)

    def __call__(self, state: Any, batches: Batches) -> tuple[Any, Any]:
        """Run `steps_per_execution` batches, as Keras's loops expect. Predictions come as a list of batches."""
        results: list[Any] = []
        while len(results) < self._batches_per_call and (batch := batches.take(self._split)):
            outputs, state = self._run(state, batch)
            results.append(outputs)
        if not results:
            raise StopIteration
        if self._kind != "predict":
            return results[-1], state
        # Predictions pile up until the call ends, so keep one copy of each.
        return jax.tree.map(lambda array: array.addressable_data(0), results), state

    def _run(self, state: Any, batch: Placed) -> Any:
        if self._compiled:
            return self.jitted(state, *batch)
        return self._replicate(self._step(state, *batch))

    def _step(self, state: Any, padded: Any, rows: tuple[int, ...], split: tuple[bool, ...]) -> Any:
        placement, packing = self._replication.placement, self._replication.packing
        data = Placed(padded, rows, split).unpadded()
        step = functools.partial(self._model_step, rows=sum(rows))
        if placement.replicas == 1 or not self._compiled:
            return step(state, data)
        has_rows = (jax.tree.map(lambda _: False, state), jax.tree.unflatten(jax.tree.structure(padded), split))
        return call_packed(step, (state, data), has_rows, placement, packing)

    def _statistics(self, rows: int) -> contextlib.AbstractContextManager[None]:
        replicas = self._replication.placement.replicas
        by_replica = self._replication.batch_statistics == "replica" and replicas > 1
        return statistics_per_replica(self._model, rows, replicas) if by_replica else contextlib.nullcontext()

    def _model_step(self, state: Any, data: Any, rows: int) -> Any:
        with self._statistics(rows):
            if self._kind == "predict":
                outputs, non_trainable = self._model.predict_step(state, data)
                return outputs, (state[0], non_trainable)
            return getattr(self._model, f"{self._kind}_step")(state, data)
