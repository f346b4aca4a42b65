"""Drive a Keras model's loops on the coordinator, with each step on whichever worker is free."""

import collections
import dataclasses
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from instep.base.adapters import keras_state, keras_trainer
from instep.base.errors import UnavailableError
from instep.cluster import progress
from instep.engine.function import Function
from instep.engine.tracing import Recording
from instep.servers.calls import Call
from instep.servers.pool import Sender, WorkerPool
from instep.state import context
from instep.state.replica_group import ReplicaGroup
from instep.state.scopes import StateScope
from instep.training.backup import Backup
from instep.training.driver import ModelDriver
from instep.training.input import feed
from instep.training.steps import call_step, has_tensorflow_steps

import jax
import keras

_MOST_RESTORES = 5  # of one checkpoint


class ServerDriver(ModelDriver):
    """Whatever asks for the model's variables first waits for the steps under way."""

    def __init__(self, model: keras.Model, group: ReplicaGroup, pool: WorkerPool, strategy: Any) -> None:
        super().__init__(model, group)
        self.pool, self.strategy = pool, strategy
        self.under_way: collections.deque[Call] = collections.deque()  # training steps
        self.logs: dict[str, Any] = {}  # what the loop has been told of the latest
        self.limits: weakref.WeakKeyDictionary[Any, float] = weakref.WeakKeyDictionary()  # the steps of each pass
        self._backup: Backup | None = None
        self._goes_back = False  # within one call of `fit`

    @property
    def may_lag(self) -> bool:
        """Whether the loop may go on before its step has ended."""
        return self._call.method == "fit" and self.pool.scheduler.max_staleness != 0

    def shows_logs(self, kind: str) -> bool:
        """Whether a callback reads an evaluation's logs after each batch, which then need all batches before."""
        return (
            kind == "test" and self._call.callbacks is not None and self._call.callbacks.is_heard("on_test_batch_end")
        )

    def run(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if method != "fit" or self._calls:
            return super().run(method, stock, arguments)
        restores: collections.Counter[int] = collections.Counter()
        while True:
            self._backup, self._goes_back = None, bool(restores)
            try:
                result = super().run(method, stock, dict(arguments))
                self.pool.collect()
                return result
            except UnavailableError:
                backup = self._backup
                if backup is None or restores[backup.saved_step] == _MOST_RESTORES:
                    raise
                restores[backup.saved_step] += 1
                print("instep: fit goes back to its last checkpoint.", file=sys.stderr)

    def feed(self, counter: keras_trainer.StepCounter) -> Callable[[], Iterator[Any]]:
        passes, steps = super().feed(counter), counter.steps_per_epoch
        if (backup := self._call.backup) is not None:
            self._backup, backup.saves_at_start, backup.before_finish = backup, True, self.pool.collect
            backup.accepts_change |= self._goes_back  # The data is the same, even where it cannot be rewound.

        def start() -> Iterator[Any]:
            self.limits[batches := passes()] = steps or math.inf
            return batches

        return start

    def build(self, batch: Any, stock: Callable[[], None]) -> None:
        super().build(batch, stock)
        if self._call.backup and batch is not None and has_tensorflow_steps(self._model):
            self._call.backup.build = functools.partial(build_by_tracing, self._model, "train", batch)

    def sync(self) -> None:
        self.await_steps(0, self.logs)

    def await_steps(self, most: int, logs: dict[str, Any]) -> None:
        """Wait until at most so many are under way. `logs` gets those of the latest that has ended."""
        try:
            while self.under_way and (len(self.under_way) > most or any(c.future.done() for c in self.under_way)):
                ended = wait([call.future for call in self.under_way], return_when=FIRST_COMPLETED).done
                for call in [call for call in self.under_way if call.future in ended]:
                    logs.update(call.future.result())
                    self.under_way.remove(call)
        except BaseException as error:
            left, self.under_way = self.under_way, collections.deque()
            self.pool.scheduler.cancel(left.__contains__)
            if isinstance(error, Exception):
                wait([call.future for call in left])
            raise

    def _make_steps(self, kind: str, group: ReplicaGroup) -> Any:
        return _Steps(self, self._model, kind)


class _Steps:
    """One kind of step. Training runs behind Keras's loop, and the other kinds run ahead of it."""

    def __init__(self, driver: ServerDriver, model: keras.Model, kind: str) -> None:
        self._driver, self._model, self._kind = driver, model, kind
        self._sender = Sender(driver.pool, driver.strategy)
        step = functools.partial(_on_worker, model, kind)
        self._function = Function(step, None) if model.jit_compile and not model.run_eagerly else step
        self._template: Call | None = None
        self._ahead: collections.deque[Call] = collections.deque()
        self._pass: Any = None
        self._depth = 1  # until a step has shown that they may overlap

    def follow(self, variables: Sequence[keras.Variable]) -> None:
        """The sender finds out by itself when the model has changed."""

    def __call__(self, batches: feed.Batches, most: float = math.inf) -> Any:
        results: list[Any] = []
        take = self._train if self._kind == "train" else self._next_in_order
        while len(results) < min(self._model.steps_per_execution, most) and (found := take(batches)):
            progress.count_steps(int(self._kind == "train"))
            results += found
        if not results:
            raise StopIteration
        return results if self._kind == "predict" else results[-1]

    def _train(self, batches: feed.Batches) -> list[Any]:
        driver = self._driver
        if (call := self._submit(batches)) is None:
            return []
        is_new, self._pass = batches is not self._pass, batches
        driver.under_way.append(call)
        driver.logs = {} if is_new else dict(driver.logs)
        driver.await_steps(2 * driver.pool.workers - 1 if driver.may_lag and driver.logs else 0, driver.logs)
        return [driver.logs]

    def _next_in_order(self, batches: feed.Batches) -> list[Any]:
        """Updates of metrics are applied here, in the order of the batches, and so give the sums of one device."""
        pool, limit = self._driver.pool, self._driver.limits.get(batches, 1)
        if batches is not self._pass:
            pool.scheduler.cancel(self._ahead.__contains__)
            self._pass, self._ahead = batches, collections.deque()
        depth = 1 if self._driver.shows_logs(self._kind) else self._depth
        while not self._ahead or (len(self._ahead) < depth and batches.taken < limit):
            if (call := self._submit(batches)) is None:
                break
            self._ahead.append(call)
        if not self._ahead:
            return []
        call = self._ahead.popleft()
        result = call.future.result()
        pool.scheduler.commit_held(call)
        if self._depth == 1 and not self._needs_the_last_step(call, result):
            self._depth = 2 * pool.workers
        return [result]

    def _needs_the_last_step(self, call: Call, result: Any) -> bool:
        """As with a stateful RNN. Logs that Keras works out again from the metrics do not count."""
        in_updates, in_results = call.report.reads_changes
        if in_results and not in_updates and self._kind == "test":
            return set(result) != set(self._model.get_metrics_result())
        return in_updates or in_results

    def _submit(self, batches: feed.Batches) -> Call | None:
        if (batch := batches.take(split=False)) is None:
            return None
        (data,) = batch
        if self._template is None and has_tensorflow_steps(self._model):
            build_by_tracing(self._model, self._kind, data)
        if self._model.run_eagerly and not self._sender.shipment.is_unchanged:
            self._sender.renew()
        if self._template is None or self._template.shipment is not self._sender.shipment:
            self._template = self._sender.call(f"{self._model.name}'s {self._kind}_step", self._function, (), {})
        call = dataclasses.replace(self._template, data=(data,), holds=self._kind != "train", future=Future())
        self._driver.pool.scheduler.submit(call)
        return call


def build_by_tracing(model: keras.Model, kind: str, batch: Any) -> None:
    """Make the variables that a TensorFlow-style step makes when it first runs. Nothing is assigned."""
    if model.run_eagerly:
        with keras_state.use_scope(StateScope()):
            call_step(model, kind, batch)
        return
    leaves, structure = jax.tree.flatten(batch)

    def traced(_: Any, *arrays: Any) -> list[Any]:
        call_step(model, kind, jax.tree.unflatten(structure, arrays))
        return []

    Recording().record(traced, [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves])


def _on_worker(model: keras.Model, kind: str, data: Any) -> Any:
    # Where it is not compiled, each assignment of a step counts as an increment.
    with context.at(context.ExecutionContext(), updating=model.run_eagerly or not model.jit_compile):
        return call_step(model, kind, jax.tree.map(jax.numpy.asarray, data))
