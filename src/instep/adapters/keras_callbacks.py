"""What Keras knows about its callbacks, but does not publish."""

from collections.abc import Callable

import keras
from keras.src.utils.python_utils import default, is_default, pythonify_logs

__all__ = ["pythonify_logs"]

_stock = keras.callbacks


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

    if inherited_from(_stock.ModelCheckpoint) or inherited_from(_stock.BackupAndRestore):
        return bool(callback.save_freq != "epoch")
    if inherited_from(_stock.TensorBoard):
        return bool(callback.update_freq != "epoch" or callback._should_trace)
    return not inherited_from(_stock.ProgbarLogger)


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
