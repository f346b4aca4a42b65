"""A model's own step on the global batch, partitioned over the replicas."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_arrays
from instep.cluster import progress
from instep.engine.passes.bucketing import call_packed
from instep.engine.site import Site
from instep.engine.uniformity import check_programs
from instep.state.sharding.policy import sharding_of
from instep.state.sharding.shards import split_dimension
from instep.training.input.feed import Batches, Placed
from instep.training.statistics import statistics_per_replica

import jax
import keras


class Step:
    """`train_step`, `test_step` or `predict_step`. It sees the true rows of each batch, and never any padding."""

    def __init__(self, model: keras.Model, kind: str, site: Site) -> None:
        self._model = model
        self._kind = kind
        self._site = site
        self._batches_per_call = model.steps_per_execution
        # A debugger must be able to read every row, so an eager step gets the whole batch on each replica.
        self._split = not model.run_eagerly
        self._compiled = model.jit_compile and not model.run_eagerly
        self._shardings: Any = site.mesh.replicated  # of the state
        self._dimensions: list[int | None] = []
        self._compared: set[tuple[int, ...]] = set()  # the rows for which the workers' programs are known to match
        self._make_programs()

    def lay_out(self, groups: Sequence[Sequence[keras.Variable]]) -> None:
        """Keep the state sharded as these variables are."""
        replicated = self._site.mesh.replicated
        own = [list(map(sharding_of, group)) for group in groups]
        shardings = tuple([s or replicated for s in group] for group in own) if any(map(any, own)) else replicated
        if shardings != self._shardings:
            self._shardings, self._dimensions = shardings, [split_dimension(s) for group in own for s in group]
            self._make_programs()

    def _make_programs(self) -> None:
        shardings = (self._site.mesh.replicated, self._shardings)
        self._replicate = jax.jit(lambda results: results, out_shardings=shardings)
        step = functools.update_wrapper(functools.partial(self._step), self._step)  # JAX caches traces by function.
        options = self._site.mesh.compiler_options
        self.jitted = jax.jit(
            step, static_argnums=(2, 3), donate_argnums=0, out_shardings=shardings, compiler_options=options
        )

    def __call__(self, state: Any, batches: Batches, most: float = math.inf) -> tuple[Any, Any]:
        """Run `steps_per_execution` batches, as Keras's loops expect. Predictions come as a list of batches."""
        results: list[Any] = []
        while len(results) < min(self._batches_per_call, most) and (batch := batches.take(self._split)):
            progress.count_steps(int(self._kind == "train"))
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
            if self._site.workers.count > 1 and batch.rows not in self._compared:
                workers, platform = self._site.workers, self._site.mesh.platform
                check_programs(workers, platform, f"the model's {self._kind}_step", self.jitted, state, *batch)
                self._compared.add(batch.rows)
            with jax_arrays.in_lockstep():
                return self.jitted(state, *batch)
        return self._replicate(self._step(state, *batch))

    def _step(self, state: Any, padded: Any, rows: tuple[int, ...], split: tuple[bool, ...]) -> Any:
        mesh, bucketing = self._site.mesh, self._site.bucketing
        data = Placed(padded, rows, split).unpadded()
        step = functools.partial(self._model_step, rows=sum(rows))
        if not self._compiled:
            return step(state, data)
        has_rows = (jax.tree.map(lambda _: False, state), jax.tree.unflatten(jax.tree.structure(padded), split))
        return call_packed(step, (state, data), has_rows, self._dimensions, mesh, bucketing)

    def _statistics(self, rows: int) -> contextlib.AbstractContextManager[None]:
        replicas = self._site.mesh.replicas
        by_replica = self._site.batch_statistics == "replica" and replicas > 1
        return statistics_per_replica(self._model, rows, replicas) if by_replica else contextlib.nullcontext()

    def _model_step(self, state: Any, data: Any, rows: int) -> Any:
        with self._statistics(rows):
            outputs, after = getattr(self._model, f"{self._kind}_step")(state, data)
        return outputs, tuple(map(list, (state[0], after) if self._kind == "predict" else after))
