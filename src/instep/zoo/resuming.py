"""Decide whether a run carries on from the checkpoints in its model folder."""

import os
import time
from typing import Any

from instep.checkpoint.store import Store
from instep.cluster.peers import Peers
from instep.data.columns import fingerprint
from instep.errors import InputError
from instep.training.backup_settings import BackupAndRestore, plan_of
from instep.zoo.config import Config

import numpy as np


class Run:
    """What a checkpoint says about the run that saved it."""

    def __init__(self, config: Config, train: Any, batches: int) -> None:
        self._config, self._steps = config, batches * config.epochs
        data = ", ".join(fingerprint(np.asarray(part)) for part in train) if isinstance(train, tuple) else None
        self._settings = {
            "recipe": config.recipe,
            "--seed": config.seed,
            "--batch-size": config.rows_per_step,
            "data": data,
        }
        self._earlier, self._started = 0.0, time.perf_counter()

    @property
    def seconds(self) -> float:
        """The time in training, with that of the runs that this one carries on."""
        return self._earlier + time.perf_counter() - self._started

    def get_state(self) -> dict[str, Any]:
        launch = os.environ.get("INSTEP_LAUNCH")
        return {"settings": self._settings, "steps": self._steps, "launch": launch, "seconds": self.seconds}

    def set_state(self, state: dict[str, Any]) -> None:
        self._earlier = state["seconds"]

    def backup(self, peers: Peers) -> BackupAndRestore:
        """The callback for `fit`. By now the folder holds only checkpoints that it may restore."""
        folder = self._config.model_folder / "checkpoints"
        store = Store(folder, None)
        with peers.joint_work():
            store.claim(peers)
            if peers.is_chief and not self._carries_on(store):
                store.folder.clear()
            peers.gather("the choice to resume")
        backup = BackupAndRestore(folder, self._config.save_every or "epoch", delete_checkpoint=False)
        plan_of(backup).extras = {"run": self}
        self._started = time.perf_counter()
        return backup

    def _carries_on(self, store: Store) -> bool:
        if not self._config.resume and os.environ.get("INSTEP_RESTARTS", "0") == "0":
            return False
        saved = _Saved()
        if (restoration := store.restore({"run": saved}, Peers(), with_random=False)) is None:
            return True
        if not self._config.resume:
            return bool(saved.state["launch"] == os.environ.get("INSTEP_LAUNCH"))
        then, now, is_over = saved.state["settings"], self._settings, restoration.step >= saved.state["steps"]
        changes = [f"{name} was {then[name]} and is {now[name]}" for name in now if then[name] != now[name]]
        changes += [f"it is past the {self._config.epochs} epoch(s) of --train-epochs"] * (
            restoration.step > self._steps
        )
        if changes and not is_over:
            raise InputError(
                f"{self._config.model_folder} holds an unfinished run, at step {restoration.step}, and "
                f"{changes[0]}. Give the same flags to resume it, --no-resume to delete its checkpoints, or another "
                "--model-dir."
            )
        return not changes and not (is_over and now["data"] is None)  # Nobody can tell whether a dataset is the same.


class _Saved:
    state: dict[str, Any]

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state
