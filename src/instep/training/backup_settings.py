"""`instep.callbacks.BackupAndRestore`. It holds settings, and `backup.py` does the work."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.adapters import keras_callbacks
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.checkpoint.folder import open_folder
from instep.checkpoint.settings import Settings
from instep.cluster.process_group import ProcessGroup

import keras

_ARGUMENTS = ("save_freq", "double_checkpoint", "delete_checkpoint")  # that Keras's callback has too


class BackupAndRestore(keras.callbacks.Callback):
    """Let the same script, run again, carry on with `fit` as if it had never stopped, on any number of workers.

    It saves the weights, the optimizer, the metrics, the random generators, the position in the data, and the state of
    Keras's own callbacks and of any with `get_state()` and `set_state(state)`.

    Args:
        backup_dir: A folder that all workers share, or one in a bucket: s3://... or gs://...
        save_freq: "epoch", or a number of steps.
        double_checkpoint: Keep the checkpoint before the newest too, in case that is damaged.
        delete_checkpoint: Delete the checkpoints when `fit` has ended well, so that the next run starts anew.
        save_before_preemption: On SIGTERM, save at once and raise `instep.Preempted`.
        accept_data_change: Resume although the data is not that of the saved run, which is otherwise an error.
    """

    def __init__(
        self,
        backup_dir: str | os.PathLike[str],
        save_freq: str | int = "epoch",
        double_checkpoint: bool = True,
        delete_checkpoint: bool = True,
        save_before_preemption: bool = True,
        *,
        accept_data_change: bool = False,
    ) -> None:
        super().__init__()
        open_folder(backup_dir)
        if save_freq != "epoch":
            save_freq = whole_number('save_freq, unless it is "epoch",', save_freq, 1)
        self.backup_dir, self.save_freq = backup_dir, save_freq
        self.delete_checkpoint, self.save_before_preemption = delete_checkpoint, save_before_preemption
        self.accept_data_change = accept_data_change
        self._terms = Terms(keep=2 if double_checkpoint else 1)
        self._is_carried_out = False

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_carried_out:
            raise InputError("BackupAndRestore works only in model.fit. In a loop of your own, use instep.Checkpoint.")


class Terms:
    """The further settings, which estimators and recipes have."""

    def __init__(self, keep: int | None) -> None:
        self.keep = keep
        self.first_step = 0  # the steps before this call
        self.last_step: int | None = None  # where to save and stop, in such a way that a longer run can go on
        self.resumes = True
        self.owns_folder = False  # so that each call goes on from the one before
        self.settings: Settings | None = None  # the script's, if the model has others by the start of `fit`
        self.extras: dict[str, Any] = {}  # more state
        self.seconds: float | None = None  # between saves
        self.has_snapshots = True
        self.after_save: Callable[[int], None] = lambda step: None


def terms_of(callback: BackupAndRestore) -> Terms:
    """Its further settings."""
    return callback._terms


def listed(callbacks: Any) -> list[keras.callbacks.Callback]:
    """The members of `fit`'s argument."""
    is_list = isinstance(callbacks, keras.callbacks.CallbackList)
    return list(callbacks.callbacks if is_list else keras.tree.flatten(callbacks or []))


def backup_among(callbacks: Any) -> BackupAndRestore | None:
    """instep's own in `fit`'s argument."""
    return next((callback for callback in listed(callbacks) if isinstance(callback, BackupAndRestore)), None)


def backup_for(callbacks: Any, workers: ProcessGroup) -> BackupAndRestore | None:
    """The one that a call of `fit` is to carry out. Keras's stands for instep's, and the chief's counts for all."""
    found = [own for own in listed(callbacks) if isinstance(own, BackupAndRestore | keras.callbacks.BackupAndRestore)]
    if found[1:]:
        raise InputError("fit got two BackupAndRestore callbacks, which might restore different steps. Give one.")
    own, stock = backup_among(callbacks), None
    if found and own is None:
        stock = [os.fspath(found[0].backup_dir), *(getattr(found[0], name) for name in _ARGUMENTS)]
    stock = next(filter(None, workers.gather("the start of fit", stock)), None)
    return own or (BackupAndRestore(*stock) if stock else None)


@contextlib.contextmanager
def in_place_of_keras(callbacks: Any) -> Iterator[None]:
    """A block in which Keras's own callback leaves the work to instep."""
    with contextlib.ExitStack() as stack:
        for callback in listed(callbacks):
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                stack.enter_context(keras_callbacks.relieved(callback))
        yield
