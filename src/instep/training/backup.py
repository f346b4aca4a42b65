"""Save all that a call of `fit` has done so far, and carry on from there in the next run."""

import collections
import contextlib
import copy
import functools
import math
import sys
import time
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters import keras_callbacks, keras_trainer
from instep.base.closures.reach import leaves_of
from instep.base.storage import AnyPath, BucketPath
from instep.checkpoint import kinds
from instep.checkpoint.folder import Folder, open_folder
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.restoring import Restoration
from instep.checkpoint.safeguard import Safeguard
from instep.checkpoint.settings import Settings
from instep.checkpoint.snapshots import finding, taking
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.data import randomness
from instep.data.columns import Column, checksum_of_columns
from instep.data.dataset import Dataset
from instep.data.position import Resumable
from instep.data.witness import OtherData
from instep.training import keras_backup
from instep.training.backup_settings import BackupAndRestore, in_place_of_keras, terms_of
from instep.training.input import feed
from instep.training.input.distributed import DistributedDataset

import jax
import keras
import numpy as np

_finished: collections.Counter[AnyPath] = collections.Counter()  # by folder, the calls of `fit` that have ended well
_diverged: dict[AnyPath, weakref.ref[keras.Model]] = {}  # by folder, the model of a latest call that ended in NaN
_scripts_settings = Settings()


class Backup(Resumable):
    """The callback's work in one call of `fit`. It saves after all callbacks have had an event, wherever it is listed.

    Keras's loop begins an epoch from its start. To resume within one, the step before the checkpoint is counted again,
    but not run, and undoes what the start of the epoch has changed.
    """

    def __init__(
        self, settings: BackupAndRestore, model: keras.Model, workers: ProcessGroup, arguments: dict[str, Any]
    ) -> None:
        self.epoch = 0
        self.logs: Any = None  # of the latest step or epoch
        self.is_repeating = False
        self.build: Callable[[], None] = lambda: None  # makes the variables that Keras has not
        self.before_save: Callable[[], None] = lambda: None
        self.after_restore: Callable[[], None] = lambda: None
        self.before_finish: Callable[[], None] = lambda: None
        self.saves_at_start = False  # so that this very call has something to go back to
        self.is_watched = False  # whether a callback hears of each step
        self.least_steps = 1  # between two snapshots
        self.extras: dict[str, Any] = {}  # more state
        self.accepts_change = settings.accept_data_change
        self._settings, self._terms, self._model, self._workers = settings, terms_of(settings), model, workers
        self._epochs, self._validation = arguments["epochs"], arguments["validation_data"]
        self._shares_draws = False  # whether training and a stream of validation data use the global generators
        if isinstance(self._validation, types.GeneratorType):
            arguments["validation_data"] = self._noting_draws(self._validation, randomness.get_state())
        self._root = open_folder(settings.backup_dir).path
        self._given, self._exits = arguments["callbacks"], contextlib.ExitStack()
        self._manager = self._manager_in(self._root)
        self._saved: dict[str, Any] = {}  # its own part of the restored checkpoint
        self._counter: Any = None
        self._callbacks: dict[str, keras.callbacks.Callback] = {}
        self._restoration: Restoration | None = None
        self.step = self.saved_step = self._terms.first_step
        self._done = 0  # steps of this epoch
        self._is_stopped = self._has_ended_well = self._owes_save = False
        self._saved_at, self._bests = time.monotonic(), ""

    @property
    def steps_left(self) -> float:
        """Until the last step of its terms."""
        return math.inf if self._terms.last_step is None else self._terms.last_step - self.step

    @property
    def _is_over(self) -> bool:
        """Whether the last epoch has ended."""
        return not self._done and (self._model.stop_training or self._is_stopped or self.epoch >= self._epochs)

    def __enter__(self) -> None:
        self._settings._is_carried_out = True
        self._exits.enter_context(in_place_of_keras(self._given))
        self._guard = Safeguard(self._manager, self._workers, catches=self._settings.save_before_preemption)

    def __exit__(self, *_: object) -> None:
        self._settings._is_carried_out = False
        self._exits.close()
        if not self._has_ended_well:
            _scripts_settings.leave(kinds.optimizers_of(self._model))
        keras_callbacks.resume_at(self._model, None)  # Keras would start the next `fit` there too.
        self._manager.abandon()
        self._manager.folder.release()
        self._guard.close()

    def follow(self, counter: keras_trainer.StepCounter, passes: feed.Input) -> None:
        """Hear of an input. The first is the training data."""
        if self._counter is None:
            self._counter, self._passes = counter, passes
            # Another model, as in a sweep, has nothing to do with the one that has diverged.
            _finished[self._root] += _diverged.pop(self._root, lambda: self._model)() is not self._model
            # A later `fit` of the same script neither takes an earlier one's checkpoint nor leaves it its own.
            if not self._terms.owns_folder and (earlier := _finished[self._root]):
                name = self._later_folder(f"fit-{earlier + 1}") if self._workers.is_chief else None
                self._manager = self._manager_in(self._root / self._workers.gather("the folder of a backup", name)[0])

    def restore(self, callbacks: Sequence[keras.callbacks.Callback]) -> None:
        """Go to the newest checkpoint, before the callbacks begin."""
        seen: collections.Counter[str] = collections.Counter()
        for callback in callbacks:
            seen[kind := type(callback).__name__] += 1
            self._callbacks[f"{kind} {seen[kind]}"] = callback
        steps_before, guard = progress.now.step, self._guard
        self._passes.record()
        _scripts_settings.note(self._model)
        keras_callbacks.resume_at(self._model, None)
        topic, snapshot = self._open()
        guard.manager, guard.resumes = self._manager, True
        if self._terms.resumes:
            self._restore_newest(snapshot)
        else:
            self._manager.has_restored(self.step)
        if topic is not None:
            guard.keep_snapshots(topic, self._restoration.snapshot if self._restoration else None)
        if guard.snapshots is not None:
            guard.snapshots.is_watched, guard.snapshots.least = self.is_watched, self.least_steps
        if self._restoration is not None:
            self._put_back()
            self.step = self.saved_step = self._restoration.step
            progress.resume_at(max(self.step, steps_before + self.step - self._terms.first_step))
            self.is_repeating = bool(self._done) and self.epoch < self._epochs
            epoch = max(self.epoch, self._epochs * (self._is_stopped and not self._done))
            keras_callbacks.resume_at(self._model, epoch)
            if self._workers.is_chief:
                rest = "; no epoch is left" * (epoch >= self._epochs)
                place = "memory" if self._restoration.snapshot else self._manager.folder.path
                print(f"instep: resuming from step {self.step} in {place}{rest}", file=sys.stderr)
        self._bests = self._best_values()

    def restore_again(self) -> None:
        """Undo what the callbacks' start of training, or of an epoch, has changed."""
        if self._restoration is not None:
            self._restoration.apply()
            self._put_back()
        if not self.is_repeating:
            self._end_restoration()

    def begin(self) -> None:
        """The callbacks have had their start of training."""
        is_new = self._restoration is None
        self.restore_again()
        if not (is_new or self.is_repeating):
            self._make_up()
        if is_new and self.saves_at_start and self._terms.resumes:
            self._manager.save(self.step, self._state(), self._workers)

    def end_repeat(self) -> None:
        """The step that was counted again is over."""
        self.is_repeating = False
        self._end_restoration()
        self._model.stop_training = self._is_stopped
        self._make_up()
        self._model.stop_training |= self.steps_left <= 0

    def after_step(self, batch: int, logs: Any) -> None:
        """Save, if it is time."""
        self._done, self.logs, every = batch + 1, logs, self._settings.save_freq
        is_due = isinstance(every, int) and self.step // every > self.saved_step // every
        if is_due or self.steps_left <= 0 or self._guard.is_time_to_meet():
            self._meet(f"step {self.step} of fit", is_due or self.steps_left <= 0, self.steps_left <= 0)
        self._model.stop_training |= self.steps_left <= 0

    def after_epoch(self, epoch: int, logs: Any) -> None:
        """Save, if it is time."""
        if self.steps_left <= 0:
            return  # The epoch was cut short, and its checkpoint must say so.
        self.epoch, self._done, self.logs = epoch + 1, 0, logs
        is_final = self._is_over and (not self._settings.delete_checkpoint or progress.now.after_success is not None)
        self._guard.is_time_to_meet()
        self._meet(f"the backup after epoch {epoch + 1}", self._settings.save_freq == "epoch" or is_final, is_final)

    def finish(self) -> None:
        """Training has ended without an error."""
        self.before_finish()
        self._manager.wait(self._workers, is_wanted=not self._settings.delete_checkpoint)
        folder = self._manager.folder
        if self._guard.snapshots is not None:
            self._guard.snapshots.clear()
        if ruin := self._manager.ruin_of({"model": self._model}, self._workers):
            if self._workers.is_chief:
                print(
                    f"instep: fit has ended, and {ruin[0]}. Step {ruin[1]} is kept in {folder.path}, and the next run "
                    "resumes from it.",
                    file=sys.stderr,
                )
            _diverged[self._root] = weakref.ref(self._model)
            return
        _finished[self._root] += 1
        self._has_ended_well = True
        if not self._settings.delete_checkpoint:
            return
        if self._workers.is_chief and progress.now.after_success is not None:
            # The rest of the script may yet fail, and a restart would then train anew.
            progress.now.after_success.append(functools.partial(_delete, folder, self._root))
        elif self._workers.is_chief:
            _delete(folder, self._root)
        self._workers.gather("the end of a backup")

    def get_state(self) -> dict[str, Any]:
        count = self._counter.count()
        return {
            "settings": self._loop_settings(),
            "epoch": self.epoch,
            "done": self._done,
            "stopped": bool(self._model.stop_training or self._is_stopped),
            "logs": _plain(self.logs),
            "count": count,
            "data": self._passes.get_state(bool(self._done) or count["goes_on"]),
            "validation": self._validation.get_state() | {"pass": None} if self._has_own_validation() else None,
            "validation arrays": self._validation_checksum,
            "shares draws": self._shares_draws and self._passes.source.runs_code,
            "callbacks": {
                name: [
                    _plain(keras_callbacks.state_of(callback)),
                    *([callback.get_state()] if kinds.has_state(callback) else []),
                ]
                for name, callback in self._callbacks.items()
            },
        }

    def set_state(self, state: dict[str, Any], accept_data_change: bool = False) -> None:
        is_alike = state["settings"] == self._loop_settings()
        if not (is_alike or accept_data_change):
            raise OtherData(
                f"The backup in {self._root} was saved with {state['settings']}, and this call of fit has "
                f"{self._loop_settings()}"
            )
        if state.get("shares draws") and not accept_data_change:
            raise OtherData(
                "The generator of validation_data begins anew, and draws from a global random generator, which would "
                "then give the training data's code other numbers. Give it a generator object of its own"
            )
        try:
            checksums = {state.get("validation arrays"), self._validation_checksum} - {None}
            if len(checksums) > 1 and not accept_data_change:
                raise OtherData("It holds other values than when the checkpoint was saved")
            if state["validation"] and self._has_own_validation():
                self._validation.set_state(state["validation"], accept_data_change)
        except OtherData as error:
            self._passes.set_state(state["data"], accept_data_change)  # The same change may show there too.
            raise OtherData(f"validation_data is not that of the saved run. {error.cause}") from None
        if is_alike and self._passes.set_state(state["data"], accept_data_change):
            self._counter.resume(state["count"], state["done"])
            self._saved = state
        else:
            self._saved = state | {
                "done": 0,
                "stopped": state["stopped"] and not state["done"],
            }  # The epoch begins anew.

    def _noting_draws(self, batches: Iterator[Any], at_start: dict[str, Any]) -> Iterator[Any]:
        before = randomness.get_state()
        training_draws = before != at_start
        for batch in batches:
            self._shares_draws |= training_draws and before != randomness.get_state()
            yield batch
            before = randomness.get_state()

    def _end_restoration(self) -> None:
        if self._restoration is not None:
            self._restoration.close()
        self._restoration = None

    def _put_back(self) -> None:
        state = copy.deepcopy(self._saved)
        self.epoch, self._done, self._is_stopped, self.logs = (state[n] for n in ("epoch", "done", "stopped", "logs"))
        self.after_restore()
        for name in self._callbacks.keys() & state["callbacks"].keys():
            callback, (stock, *own) = self._callbacks[name], state["callbacks"][name]
            keras_callbacks.set_state(callback, stock)
            if own and kinds.has_state(callback):
                callback.set_state(own[0])
            if isinstance(callback, keras.callbacks.History):
                self._model.history = callback

    def _restore_stock(self, folder: AnyPath) -> None:
        keras_callbacks.resume_at(self._model, epoch := keras_backup.restore(self._model, folder))
        if self._workers.is_chief:
            print(f"instep: resuming at epoch {epoch + 1} from Keras's own backup in {folder}", file=sys.stderr)

    def _open(self) -> tuple[str | None, finding.Snapshot | None]:
        """Claim the folder. Return the topic of this call's snapshots, and the newest, if it has any."""
        self._manager.claim(self._workers)
        if not (self._terms.has_snapshots and taking.are_taken(self._workers)):
            return None, None
        topic = self._workers.gather("the name of a backup", str(self._manager.folder.path))[0]
        return topic, finding.newest(topic, self._workers)

    def _restore_newest(self, snapshot: finding.Snapshot | None) -> None:
        workers, folder = self._workers, self._manager.folder
        found = [any(folder.newest()), keras_backup.is_in(folder.path)] if workers.is_chief else None
        has_own, has_stock = workers.gather("the start of a backup", found)[0]
        if has_own or has_stock or snapshot:
            self.build()
        self._restoration = self._manager.restore(
            self._state(), workers, accepts_change=self.accepts_change, stays_open=True, snapshot=snapshot
        )
        self._owes_save = self._manager.owes_save(self._restoration, workers)
        if has_stock and self._restoration is None:
            self._restore_stock(folder.path)

    def _make_up(self) -> None:
        """Save what the workers before could not."""
        if self._owes_save:
            self._meet(f"step {self.step} of fit", True, True)

    def _meet(self, place: str, is_due: bool, is_final: bool) -> None:
        # A model that ModelCheckpoint has kept as the best is lost if the next run does not know how good it was.
        has_new_best = self._best_values() != self._bests
        is_late = time.monotonic() - self._saved_at > (math.inf if self._terms.seconds is None else self._terms.seconds)
        saves, (has_new_best, _) = self._guard.meet(place, self.step, self._settled, is_due, [has_new_best, is_late])
        if saves:
            waits = has_new_best or is_final
            (self._manager.save_and_wait if waits else self._manager.save)(self.step, self._settled(), self._workers)
            self.saved_step, self._saved_at, self._bests = self.step, time.monotonic(), self._best_values()
            self._terms.after_save(self.step)

    def _settled(self) -> dict[str, Any]:
        self.before_save()
        return self._state()

    def _state(self) -> dict[str, Any]:
        return {"model": self._model, "fit": self, **self._terms.extras, **self.extras}

    def _best_values(self) -> str:
        keepers = [own for own in self._callbacks.values() if isinstance(own, keras.callbacks.ModelCheckpoint)]
        return repr([keeper.best for keeper in keepers])

    def _has_own_validation(self) -> bool:
        return isinstance(self._validation, Dataset | DistributedDataset)

    @functools.cached_property
    def _validation_checksum(self) -> str | None:
        leaves = [leaf for leaf in leaves_of(self._validation) if leaf is not None]
        are_arrays = leaves and all(isinstance(leaf, np.ndarray) and leaf.ndim for leaf in leaves)
        return checksum_of_columns(map(Column.of, leaves)) if are_arrays else None

    def _manager_in(self, path: AnyPath) -> CheckpointManager:
        return CheckpointManager(path, self._terms.keep, self._terms.settings or _scripts_settings)

    def _later_folder(self, prefix: str) -> str:
        """Calls that have changed places are told apart by their data, unless that is allowed to change."""
        own = f"{prefix}-{self._passes.source.sample()}".rstrip("-")
        others = self._root.glob(f"{prefix}-*") if self._settings.accept_data_change else ()
        found = [(path.name == own, when, path.name) for path in others if (when := _changed_at(path)) is not None]
        return max(found)[-1] if found else own

    def _loop_settings(self) -> str:
        counter = self._counter
        return f"steps_per_epoch={counter.steps_per_epoch} and steps_per_execution={counter.steps_per_execution}"


def _changed_at(folder: AnyPath) -> float | None:
    if isinstance(folder, BucketPath):
        return max((facts.st_mtime for _, facts in folder.entries(is_deep=True) if facts), default=None)
    return folder.stat().st_mtime


def _delete(folder: Folder, root: AnyPath) -> None:
    keras_backup.delete(folder.path)
    folder.clear()
    with contextlib.suppress(OSError):  # It holds more.
        root.rmdir()


def _plain(logs: Any) -> Any:
    """A callback may log anything, such as a date. That comes back as its text."""
    if isinstance(logs, dict):
        return {key: _plain(value) for key, value in logs.items()}
    if isinstance(logs, list):
        return list(map(_plain, logs))
    return (
        logs if isinstance(logs, int | float | str | tuple | np.generic | np.ndarray | jax.Array | None) else str(logs)
    )
