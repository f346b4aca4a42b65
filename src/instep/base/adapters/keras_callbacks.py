"""What Keras knows about its callbacks, but does not publish."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from instep.base import storage

import keras
from keras.src.utils.python_utils import default, is_default, pythonify_logs

__all__ = ["pythonify_logs"]

_stock = keras.callbacks
# What each stock callback learns during training.
_STATE = {
    _stock.CSVLogger: ("keys",),
    _stock.EarlyStopping: ("best", "wait", "stopped_epoch", "best_weights", "best_epoch"),
    _stock.History: ("history", "epoch"),
    _stock.ModelCheckpoint: ("best", "_batches_seen_since_last_saving", "_last_batch_seen"),
    _stock.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
    _stock.SwapEMAWeights: ("_ema_weights_in_model",),
    _stock.TensorBoard: ("_global_train_batch", "_global_test_batch", "_previous_epoch_iterations"),
}


def state_of(callback: keras.callbacks.Callback) -> dict[str, Any]:
    """The attributes in which a stock callback, or a subclass of one, keeps what it has learned."""
    names = [name for kind, own in _STATE.items() if isinstance(callback, kind) for name in own]
    state = {name: getattr(callback, name) for name in names if hasattr(callback, name)}
    if "best" in state:
        state["monitor"] = str(callback.monitor)
    if isinstance(callback, _stock.ModelCheckpoint):
        state["filepath"] = str(callback.filepath)
    if isinstance(callback, _stock.CSVLogger) and (log := _log_of(callback)).is_file():
        state["bytes"] = log.stat().st_size
    return state


def set_state(callback: keras.callbacks.Callback, state: dict[str, Any]) -> None:
    """Put that back, before `on_train_begin` and again after it. A best value of another quantity is left out."""
    if "monitor" in state and state["monitor"] != str(callback.monitor):
        return
    for name in (name for kind, own in _STATE.items() if isinstance(callback, kind) for name in own if name in state):
        setattr(callback, name, state[name])
    if not isinstance(callback, _stock.CSVLogger):
        return
    if "_instep_append" in vars(callback):
        callback.append = vars(callback).pop("_instep_append")
    elif callback.csv_file is None or callback.csv_file.closed:
        # The rows after the checkpoint are going to be written again.
        if (log := _log_of(callback)).is_file() and log.stat().st_size > state.get("bytes", float("inf")):
            if isinstance(log, Path):
                os.truncate(log, state["bytes"])
            else:
                log.write_bytes(storage.read_range(log, 0, state["bytes"]))
        callback._instep_append, callback.append = callback.append, True


def _log_of(callback: keras.callbacks.CSVLogger) -> storage.AnyPath:
    return storage.in_bucket(callback.filename) or Path(callback.filename)


def listens(callback: keras.callbacks.Callback, hook: str) -> bool:
    """Whether a per-batch hook, such as "on_train_batch_end", does more than draw the progress bar."""
    if isinstance(callback, _stock.CallbackList):
        overridden = getattr(type(callback), hook) is not getattr(_stock.CallbackList, hook)
        return overridden or any(listens(member, hook) for member in callback.callbacks)
    method = getattr(callback, hook)
    if is_default(method):
        return hook.startswith("on_train") and not is_default(getattr(callback, hook.replace("_train", "")))

    def inherited_from(owner: type) -> bool:
        return getattr(method, "__func__", None) is getattr(owner, hook)

    if inherited_from(_stock.BackupAndRestore):
        return False
    if inherited_from(_stock.ModelCheckpoint):
        return bool(callback.save_freq != "epoch")
    if inherited_from(_stock.TensorBoard):
        return bool(callback.update_freq != "epoch" or callback._should_trace)
    return not inherited_from(_stock.ProgbarLogger)


@contextlib.contextmanager
def relieved(callback: keras.callbacks.BackupAndRestore) -> Iterator[None]:
    """A block in which it neither reads, writes nor deletes. What a subclass has added still runs."""
    deletes, callback.delete_checkpoint = callback.delete_checkpoint, False
    callback._load_model = callback._save_model = lambda: None
    try:
        yield
    finally:
        callback.delete_checkpoint = deletes
        del callback._load_model, callback._save_model


def passive(method: Callable[..., None]) -> Callable[..., None]:
    """A per-batch hook that runs only if another callback `listens` to it."""
    return default(lambda *args, **kwargs: method(*args, **kwargs))  # type: ignore[no-any-return]


def call_in_order(callbacks: keras.callbacks.CallbackList) -> None:
    """Run per-batch hooks before the next step, never in a thread beside it."""
    callbacks._async_train = callbacks._async_test = callbacks._async_predict = False


def resumed_epoch(model: keras.Model) -> int | None:
    """The epoch at which a restoring callback told `fit` to start."""
    return model._initial_epoch  # type: ignore[no-any-return]


def resume_at(model: keras.Model, epoch: int | None) -> None:
    """Tell `fit` where to start."""
    model._initial_epoch = epoch
