"""The backup of a call of `fit` for which the script has asked for none, under a launcher that keeps snapshots."""

import copy
import math
import sys
from typing import Any

from instep.base.adapters import keras_callbacks, keras_trainer
from instep.base.digests import short_digest
from instep.base.frames import call_site
from instep.checkpoint import kinds
from instep.checkpoint.settings import Settings
from instep.checkpoint.snapshots import finding
from instep.cluster import preemption, progress, supervised
from instep.cluster.process_group import ProcessGroup
from instep.data.position import Source
from instep.data.witness import OtherData
from instep.state.exchange import checksum
from instep.training.backup import Backup
from instep.training.backup_settings import BackupAndRestore, terms_of
from instep.training.callback_state import CallbackState

import keras


class ImplicitBackup(Backup):
    """It saves only when the job must stop, and then in the job's folder, which the launcher deletes in the end."""

    def __init__(self, model: keras.Model, workers: ProcessGroup, arguments: dict[str, Any]) -> None:
        catches = supervised.terms.is_elastic and not preemption.has_own_handler()
        folder = supervised.terms.folder or ".instep/saved"
        settings = BackupAndRestore(folder, delete_checkpoint=False, save_before_preemption=catches)
        terms_of(settings).owns_folder = True
        super().__init__(settings, model, workers, arguments)
        self._first_epoch, self._topic, self._mark = arguments["initial_epoch"], "", ""
        self._callback_state: CallbackState | None = None

    def begin(self) -> None:
        self._callback_state = CallbackState(self._callbacks, self._model)
        super().begin()

    def finish(self) -> None:
        if self._guard.snapshots is not None:
            self._guard.snapshots.archive()
        super().finish()

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"attributes": self._callback_state.get_state() if self._callback_state else {}}

    def _open(self) -> tuple[str | None, finding.Snapshot | None]:
        workers, epochs = self._workers, (self._first_epoch, self._epochs)
        own = _identify(self._model, self._passes.source, epochs, self._manager.settings)
        has_ended = workers.is_chief and (self._root / "-".join(own)).is_dir()
        self._topic, self._mark, has_ended = workers.gather("the name of a backup", [*own, has_ended])[0]
        self._use_folder(has_ended)
        self._guard.may_save = supervised.terms.shares_folder
        return self._topic, finding.newest(self._topic, workers, self._mark)

    def _use_folder(self, has_ended: bool) -> None:
        name = f"{self._topic}-{self._mark}" if has_ended else self._topic
        self._guard.manager = self._manager = self._manager_in(self._root / name)

    def _restore_newest(self, snapshot: finding.Snapshot | None) -> None:
        try:
            super()._restore_newest(snapshot)
        except OtherData as error:
            self._say(f"{error.cause}. Training goes on with this data, so its numbers differ.")
            self.accepts_change = True
            super()._restore_newest(snapshot)
        if self._restoration is None and finding.has_other_than(self._topic):
            self._say(
                "this call of fit has other first weights, data or epochs than the one that was broken off, so it "
                "starts from its own beginning. If that is not meant, seed the script, or give fit a BackupAndRestore."
            )

    def _put_back(self) -> None:
        states = self._saved["callbacks"]
        for name, callback in self._callbacks.items():
            if name in states and states[name][0].get("filepath") != keras_callbacks.state_of(callback).get("filepath"):
                del states[name]  # This start saves its best model elsewhere, and has none there yet.
        super()._put_back()
        if self._callback_state is not None:
            self._callback_state.set_state(copy.deepcopy(self._saved["attributes"]))

    def _make_up(self) -> None:
        """Hosts that have joined since this call ended get its end too."""
        if self._is_over:
            self._meet(f"step {self.step} of fit", False, True)

    def _meet(self, place: str, is_due: bool, is_final: bool) -> None:
        """No checkpoint is ever due."""
        if self._is_over and self._guard.snapshots is not None:
            self._guard.snapshots.mark = self._mark
            self._use_folder(has_ended=True)
            self._manager.has_restored(self.step)
        if self._guard.meet(place, self.step, self._settled, False, is_last=self._is_over)[0]:
            self._manager.save_and_wait(self.step, self._settled(), self._workers)

    def _say(self, text: str) -> None:
        if self._workers.is_chief:
            print(f"instep: {text}", file=sys.stderr)


def _identify(model: keras.Model, source: Source, epochs: Any, settings: Settings) -> tuple[str, str]:
    """What a call of `fit` has in common with the same call in another start, and what may change with the workers.

    The first includes a weight, so a script that has loaded a model of its own since is not led back.
    """
    weights = sorted(model.trainable_variables, key=lambda own: (own.ndim < 2, math.prod(own.shape)))
    layers = [
        (type(layer).__name__, getattr(vars(layer).get("activation"), "__name__", ""))
        for layer in keras_trainer.all_layers(model)
    ]
    start = [checksum(weight.numpy()) for weight in weights[:1]]
    fixed = call_site(), start, layers, [weight.shape for weight in weights], source.sample(), epochs
    owners = [model, *kinds.optimizers_of(model).values()]
    return f"{short_digest(fixed)}@{progress.now.step}", short_digest([source.description, *map(settings.of, owners)])
