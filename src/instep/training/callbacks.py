"""Run a call's callbacks on every worker, with each file written once and each decision shared."""

import collections
import os
import time
from collections.abc import Callable
from typing import Any

from instep.base import storage
from instep.base.adapters import keras_callbacks
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.state.sharding import requests
from instep.training.backup import Backup
from instep.training.backup_settings import listed
from instep.training.lockstep import Lockstep

import jax
import keras
import numpy as np

_Logs = dict[str, Any] | None
_BATCH_HOOKS = [f"on_{kind}_batch_{end}" for kind in ("train", "test", "predict") for end in ("begin", "end")]
# Stock callbacks that only report, and the attribute that says where to.
_DESTINATIONS = {
    keras.callbacks.CSVLogger: "filename",
    keras.callbacks.ModelCheckpoint: "filepath",
    keras.callbacks.RemoteMonitor: "root",
    keras.callbacks.TensorBoard: "log_dir",
}
LEAD = 2  # steps that the host may be ahead of the devices
_PROGRESS_SECONDS = 0.05


class Watcher(keras.callbacks.Callback):
    """A callback that follows the steps without holding them up. It must not touch the model."""

    def after_step(self, batch: int, logs: Any) -> None:
        """A step has finished on the devices, and later ones may have begun. `logs` holds arrays."""

    def close(self) -> None:
        """The call is over, perhaps with an error."""


class JointCallbacks(keras.callbacks.CallbackList):
    """Stands between Keras's loop and the user's callbacks.

    The workers agree after each event. Per-batch events are skipped unless some worker's callback listens to them,
    so by default the host neither waits for the step that it has just started nor talks to another worker.
    """

    def __init__(
        self,
        model: keras.Model,
        kind: str,
        arguments: dict[str, Any],
        steps: Callable[[], int | None],
        workers: ProcessGroup,
        lockstep: Lockstep,
        backup: Backup | None = None,
    ) -> None:
        super().__init__()
        self.before: dict[str, Callable[..., None]] = {}  # by hook, what the driver does ahead of the callbacks
        self._backup = backup
        self._model, self._kind, self._workers, self._lockstep = model, kind, workers, lockstep
        self._given, self._verbose, self._epochs = (
            arguments["callbacks"],
            arguments["verbose"],
            arguments.get("epochs", 1),
        )
        self._steps = steps
        self._inner: keras.callbacks.CallbackList = None
        self._heard: set[str] = set()
        self._checkpoints: list[keras.callbacks.ModelCheckpoint] = []
        self._bars: list[keras.callbacks.ProgbarLogger] = []
        self._watchers: list[Watcher] = []
        self._in_flight: collections.deque[tuple[str, int, _Logs]] = collections.deque()
        self._drawn = 0.0

    def is_heard(self, hook: str) -> bool:
        """Whether a callback, other than a progress bar, listens to a per-batch event."""
        return hook in self._heard

    def close(self) -> None:
        """The call is over, perhaps with an error."""
        for watcher in self._watchers:
            watcher.close()

    def on_train_begin(self, logs: _Logs = None) -> None:
        self._begin("train", logs)
        epoch = self._workers.gather("the start of fit", keras_callbacks.resumed_epoch(self._model))[0]
        keras_callbacks.resume_at(self._model, epoch)

    def on_test_begin(self, logs: _Logs = None) -> None:
        self._begin("test", logs)

    def on_predict_begin(self, logs: _Logs = None) -> None:
        self._begin("predict", logs)

    def on_epoch_begin(self, epoch: int, logs: _Logs = None) -> None:
        if self._backup:
            self._backup.epoch = epoch
        self._event("train", f"the start of epoch {epoch + 1}", "on_epoch_begin", epoch, logs)

    def on_epoch_end(self, epoch: int, logs: _Logs = None) -> None:
        self._event("train", f"the end of epoch {epoch + 1}", "on_epoch_end", epoch, logs)
        if self._backup:
            self._backup.after_epoch(epoch, logs)

    def on_train_end(self, logs: _Logs = None) -> None:
        self._event("train", "the end of training", "on_train_end", logs or (self._backup and self._backup.logs) or {})
        if self._backup:
            self._backup.finish()
        if self._workers.count > 1:
            # A script may read `checkpoint.best` on any worker, though only the chief's callback ran.
            own = {_destination(c): float(c.best) for c in self._checkpoints if c.best is not None}
            bests = self._workers.gather("the end of training", own)[0]
            for checkpoint in self._checkpoints:
                checkpoint.best = bests.get(_destination(checkpoint), checkpoint.best)

    def on_test_end(self, logs: _Logs = None) -> None:
        self._event("test", "the end of an evaluation", "on_test_end", logs)

    def on_predict_end(self, logs: _Logs = None) -> None:
        self._event("predict", "the end of a prediction", "on_predict_end", logs)

    def on_train_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        if self._backup and self._backup.is_repeating:
            self._backup.restore_again()
        else:
            self._batch_event("train", "on_train_batch_begin", batch, logs)

    def on_test_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._batch_event("test", "on_test_batch_begin", batch, logs)

    def on_predict_batch_begin(self, batch: int, logs: _Logs = None) -> None:
        self._batch_event("predict", "on_predict_batch_begin", batch, logs)

    def on_train_batch_end(self, batch: int, logs: _Logs = None) -> None:
        if self._backup and self._backup.is_repeating:
            self._backup.end_repeat()
            return
        self._batch_end("train", "on_train_batch_end", batch, logs)
        if self._backup:
            self._backup.after_step(batch, logs)

    def on_test_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batch_end("test", "on_test_batch_end", batch, logs)

    def on_predict_batch_end(self, batch: int, logs: _Logs = None) -> None:
        self._batch_end("predict", "on_predict_batch_end", batch, logs)

    def _begin(self, kind: str, logs: _Logs) -> None:
        if self._inner is None:
            self._assemble()
        self._finish_steps()
        backup = self._backup if kind == "train" else None
        if backup:
            backup.before_save, backup.is_watched = self._finish_steps, any("train" in hook for hook in self._heard)
            backup.restore(self._inner.callbacks)
        self._call(f"on_{kind}_begin", logs)
        if backup:
            backup.begin()
        self._lockstep.begin(kind, f"the first {kind} step")

    def _assemble(self) -> None:
        """Make the list as Keras would, which is possible only now that the number of steps is known."""
        ready_made = isinstance(self._given, keras.callbacks.CallbackList)
        given = [callback for callback in listed(self._given) if not isinstance(callback, _ChiefsLogs | _Helper)]
        taken = self._workers.gather("the callbacks", [_destination(callback) for callback in given])
        kept = []
        for callback in given:
            if is_kept := self._workers.is_chief or not _is_left_to_chief(callback, taken[0]):
                kept.append(callback)
            _check_bucket(callback, writes=is_kept and self._kind == "train")
            if _destination(callback) is not None and requests.has_variables():
                kept.append(_Helper())
            is_subclass = _destination(callback) is not None and type(callback) not in _DESTINATIONS
            if is_subclass and len(taken) > 1 and all(_destination(callback) in theirs for theirs in taken):
                kept.append(_ChiefsLogs(self._workers))
        self._checkpoints = [callback for callback in given if isinstance(callback, keras.callbacks.ModelCheckpoint)]
        if ready_made:
            self._inner = self._given
            self._inner.callbacks = kept
        else:
            verbose = self._verbose if self._workers.is_chief else 0
            self._inner = keras.callbacks.CallbackList(
                kept,
                add_history=self._kind == "train",
                add_progbar=verbose != 0,
                verbose=verbose,
                epochs=min(self._epochs, keras.config.max_epochs() or self._epochs),
                steps=self._steps(),
                model=self._model,
            )
        keras_callbacks.call_in_order(self._inner)
        own = [hook for hook in _BATCH_HOOKS if keras_callbacks.listens(self._inner, hook)]
        self._heard = {hook for hooks in self._workers.gather("the callbacks", own) for hook in hooks}
        self._bars = [bar for bar in self._inner.callbacks if isinstance(bar, keras.callbacks.ProgbarLogger)]
        self._watchers = [watcher for watcher in self._inner.callbacks if isinstance(watcher, Watcher)]

    def _event(self, kind: str, place: str, hook: str, *arguments: Any) -> None:
        self._finish_steps()
        progress.pause_steps()
        if hook in self.before:
            self.before[hook](*arguments)
        self._call(hook, *arguments)
        self._lockstep.reach(kind, place)

    def _call(self, hook: str, *arguments: Any) -> None:
        with self._lockstep.helping():
            getattr(self._inner, hook)(*arguments)

    def _batch_event(self, kind: str, hook: str, batch: int, logs: _Logs) -> None:
        if hook in self._heard:
            self._call(hook, batch, logs)
            self._lockstep.reach(kind, f"{hook}({batch})")

    def _batch_end(self, kind: str, hook: str, batch: int, logs: _Logs) -> None:
        if hook in self._heard:
            self._batch_event(kind, hook, batch, logs)
            self._tell_watchers(hook, batch, logs)
            return
        self._in_flight.append((hook, batch, logs))
        if len(self._in_flight) > LEAD:
            # Later steps are queued, so the devices stay busy. Waiting here bounds the batches held in memory.
            finished = self._in_flight.popleft()
            jax.block_until_ready(finished[2])
            self._tell_watchers(*finished)
            if self._bars and time.monotonic() - self._drawn > _PROGRESS_SECONDS:
                self._draw(*finished)
        self._lockstep.hold_back_stop(kind)

    def _finish_steps(self) -> None:
        for step in self._in_flight:
            self._tell_watchers(*step)
        if self._in_flight:
            self._draw(*self._in_flight[-1])
            self._in_flight.clear()

    def _tell_watchers(self, hook: str, batch: int, logs: _Logs) -> None:
        for watcher in self._watchers if hook == f"on_{self._kind}_batch_end" else ():
            watcher.after_step(batch, jax.block_until_ready(logs))

    def _draw(self, hook: str, batch: int, logs: _Logs) -> None:
        self._drawn = time.monotonic()
        for bar in self._bars:
            getattr(bar, hook)(batch, None if "predict" in hook else keras_callbacks.pythonify_logs(logs))


class _Helper(keras.callbacks.Callback):
    """Follows a callback that may run on the chief alone, and lends it shards before the next callback begins."""

    def _help(self, *_: Any, **__: Any) -> None:
        requests.wait_for_all()

    on_train_begin = on_epoch_begin = on_epoch_end = on_train_end = on_test_end = _help
    on_train_batch_end = keras_callbacks.passive(_help)


class _ChiefsLogs(keras.callbacks.Callback):
    """Follows a subclass that runs on the chief alone, and hands what it put in an epoch's logs to all workers."""

    def __init__(self, workers: ProcessGroup) -> None:
        super().__init__()
        self._workers = workers

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        scalars = {name: np.asarray(value) for name, value in logs.items() if np.isscalar(value) or _is_0d(value)}
        own = {name: value.item() for name, value in scalars.items() if value.dtype.kind in "biufU"}
        chiefs = self._workers.gather(f"the logs of epoch {epoch + 1}", own)[0]
        if not self._workers.is_chief:
            logs.update(chiefs)


def _is_0d(value: Any) -> bool:
    return getattr(value, "shape", None) == ()


def _destination(callback: keras.callbacks.Callback) -> str | None:
    for kind, attribute in _DESTINATIONS.items():
        if isinstance(callback, kind):
            where = str(getattr(callback, attribute))
            return f"{kind.__name__} {where if '://' in where else os.path.abspath(where)}"
    return None


def _check_bucket(callback: keras.callbacks.Callback, writes: bool) -> None:
    """Keras would find out at the end of an epoch, and on the chief alone."""
    for kind, attribute in _DESTINATIONS.items():
        if isinstance(callback, kind) and (path := storage.in_bucket(getattr(callback, attribute))) is not None:
            folder = path if kind is keras.callbacks.TensorBoard else path.parent
            while "{" in folder.key:
                folder = folder.parent
            storage.check_writable(folder) if writes else folder.mkdir()


def _is_left_to_chief(callback: keras.callbacks.Callback, taken: list[str | None]) -> bool:
    if isinstance(callback, keras.callbacks.ProgbarLogger):
        return True
    return _destination(callback) is not None and _destination(callback) in taken
