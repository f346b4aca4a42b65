"""Decide whether a run carries on from the checkpoints in its model folder."""

import os
import sys
from typing import Any, Protocol

from instep.base.errors import InputError
from instep.base.storage import AnyPath
from instep.checkpoint.manager import CheckpointManager
from instep.cluster.process_group import ProcessGroup
from instep.tools.zoo.config import PRUNING, RECIPES, Config, flag
from instep.tools.zoo.loaders import Loader
from instep.training.backup_settings import BackupAndRestore, terms_of

ACCEPTING = "To go on with this data, give --accept-data-change."
_TRAINING_FLAGS = ("seed", "dtype", "data_format", "learning_rate", "steps_per_loop", "pruning_method")


class Flags(Protocol):
    """Those of any recipe that bear on resuming."""

    @property
    def model_folder(self) -> AnyPath: ...
    @property
    def resume(self) -> bool: ...
    @property
    def accept_data_change(self) -> bool: ...


def classifier_run(config: Config, train: Loader, classes: int) -> "Run":
    """That of an image recipe."""
    names = [*_TRAINING_FLAGS, *["loss_scale"] * (config.dtype == "fp16")]
    names += [f"pruning_{name}" for name in PRUNING if config.pruning_method]
    settings = {
        "the recipe": config.recipe,
        "--batch-size": train.batch_size,
        "--pretrained": config.pretrained and os.path.normpath(config.pretrained),
        "--resnet-size": None if config.pretrained else config.resnet_size or RECIPES[config.recipe].resnet_size,
        **{flag(name): getattr(config, name) for name in names},
        "the number of classes": classes,
        "the data": train.identity,
        "the data's checksum": train.content(),
    }
    return Run(config, settings, config.steps(len(train.dataset)), len(train.dataset), train.stamp)


class Run:
    """What a checkpoint says about the run that saved it. One with other `settings` cannot carry on from it."""

    saved_steps: int | None = None  # after `backup`, the length of the run that this one carries on

    def __init__(self, config: Flags, settings: dict[str, Any], steps: int, batches: int, stamp: str = "") -> None:
        self._config, self._settings, self._steps, self._batches, self._stamp = config, settings, steps, batches, stamp

    def get_state(self) -> dict[str, Any]:
        launch = os.environ.get("INSTEP_LAUNCH")
        return {"settings": self._settings, "steps": self._steps, "launch": launch, "stamp": self._stamp}

    def set_state(self, state: dict[str, Any]) -> None:
        """It has been compared already."""

    def backup(self, workers: ProcessGroup, every: int | str) -> BackupAndRestore:
        """The callback for `fit`. By now the folder holds only checkpoints that it may restore."""
        folder = self._config.model_folder / "checkpoints"
        manager = CheckpointManager(folder, None)
        with workers.joint_work():
            manager.claim(workers)
            if workers.is_chief and not self._carries_on(manager):
                manager.folder.clear()
                self.saved_steps = None
            self.saved_steps = workers.gather("the choice to resume", self.saved_steps)[0]
        accepts = self._config.accept_data_change
        backup = BackupAndRestore(folder, every, delete_checkpoint=False, accept_data_change=accepts)
        terms_of(backup).owns_folder = True
        terms_of(backup).extras = {"run": self}
        terms_of(backup).last_step = self._steps if self._steps % self._batches else None
        return backup

    def _carries_on(self, manager: CheckpointManager) -> bool:
        if not self._config.resume and os.environ.get("INSTEP_RESTARTS", "0") == "0":
            return False
        saved = _Saved()
        if (restoration := manager.restore({"run": saved}, ProcessGroup(), with_random=False)) is None:
            return True
        self.saved_steps = saved.state["steps"]
        if not self._config.resume:
            return bool(saved.state["launch"] == os.environ.get("INSTEP_LAUNCH"))
        then, now, step = saved.state["settings"], self._settings, restoration.step
        then = {"the data's checksum": now["the data's checksum"]} | then
        accepts = self._config.accept_data_change and step < saved.state["steps"]
        changed = [name for name in now if then.get(name) != now[name] and not (accepts and "the data" in name)]
        changes = [f"{name} was {then.get(name)} and is {now[name]}" for name in changed]
        changes += [f"this run has only {self._steps} steps"] * (step > self._steps)
        if step < saved.state["steps"]:
            if changes:
                raise InputError(
                    f"{self._config.model_folder} holds an unfinished run, at step {step}, and {changes[0]}. Give the "
                    "same flags to resume it, --no-resume to delete its checkpoints, or another --model-dir."
                    + f" {ACCEPTING}"
                    * changes[0].startswith("the data")
                )
            return True
        # Keras cannot go on from the middle of a loop of steps.
        is_in_a_loop = step < self._steps and step % self._batches % now.get("--steps-per-loop", 1)
        changes += ["it ended within a loop of --steps-per-loop"] * bool(is_in_a_loop)
        changes += ["the data may have changed"] * (now["the data"] is None or saved.state["stamp"] != self._stamp)
        if changes:
            print(
                f"instep: {self._config.model_folder} holds a finished run, and {changes[0]}. Training starts afresh, "
                "and replaces its model at the end. To keep that, interrupt this and give another --model-dir.",
                file=sys.stderr,
            )
        return not changes


class _Saved:
    state: dict[str, Any]

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state
