"""`instep.callbacks.Pruning`.

A pruned weight is a negative zero, which neither an initializer nor an update gives. So the weights are their own
mask: it needs no memory, is the same on every replica, and is in every checkpoint.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.training.backup_settings import listed

import jax.numpy as jnp
import keras
import numpy as np

_NUMBERS = (int, float, np.number)


class Pruning(keras.callbacks.Callback):
    """During `fit`, set a growing share of each kernel's smallest weights to zero, and keep them there.

    The share at a step is `final + (initial - final) * (1 - progress) ** power`, where progress runs from 0 at
    `begin_step` to 1 at `end_step`. It applies to each trainable weight of two or more dimensions.

    Args:
        initial_sparsity: The share at `begin_step`.
        final_sparsity: The share from `end_step` on.
        begin_step: Steps count on from the optimizer's `iterations`.
        end_step: The last step at which weights are pruned.
        frequency: The steps between two prunings.
        power: The exponent above.
    """

    def __init__(
        self,
        initial_sparsity: float = 0.0,
        final_sparsity: float = 0.5,
        begin_step: int = 0,
        end_step: int = 100_000,
        frequency: int = 100,
        power: float = 3,
    ) -> None:
        super().__init__()
        shares = (initial_sparsity, final_sparsity)
        if not (all(isinstance(share, _NUMBERS) for share in shares) and 0 <= shares[0] <= shares[1] < 1):
            raise InputError(f"The sparsity runs from {shares[0]!r} to {shares[1]!r}. Give 0 <= initial <= final < 1.")
        if not (isinstance(power, _NUMBERS) and power > 0):
            raise InputError(f"power is {power!r}. Give a number above 0.")
        self.initial_sparsity, self.final_sparsity, self.power = initial_sparsity, final_sparsity, power
        self.begin_step = whole_number("begin_step", begin_step, 0)
        self.end_step = whole_number("end_step", end_step, self.begin_step)
        self.frequency = whole_number("frequency", frequency, 1)
        self._state: dict[str, Any] = {"step": 0, "epoch_start": 0, "sparsity": 0.0}
        self._is_carried_out = False

    def sparsity_at(self, step: int) -> float:
        """The share of zeros once so many steps are done."""
        if step >= self.end_step:
            return self.final_sparsity
        if step < self.begin_step:
            return 0.0
        progress = (step - self.begin_step) // self.frequency * self.frequency / (self.end_step - self.begin_step)
        return float(self.final_sparsity + (self.initial_sparsity - self.final_sparsity) * (1 - progress) ** self.power)

    def get_state(self) -> dict[str, Any]:
        return dict(self._state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = dict(state)

    def on_train_begin(self, logs: Any = None) -> None:
        if not self._is_carried_out:
            raise InputError("Pruning works only in model.fit. Give it among fit's callbacks.")
        if not prunable(self.model):
            raise InputError(f"{self.model.name} has no trainable kernel to prune. Build it first, or drop Pruning.")
        self._state["sparsity"] = 0.0
        self._reach(int(self.model.optimizer.iterations.value))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._state["epoch_start"] = self._state["step"]

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # The last of several steps in an execution is numbered as if the epoch had them all.
        self._reach(self._state["epoch_start"] + min(batch + 1, self.params.get("steps") or batch + 1))

    def on_train_end(self, logs: Any = None) -> None:
        if _updater(self.model).use_ema:  # The averages have just replaced the weights.
            self._prune()

    def _reach(self, step: int) -> None:
        self._state["step"] = step
        if self.sparsity_at(step) != self._state["sparsity"]:
            self._state["sparsity"] = self.sparsity_at(step)
            self._prune()

    def _prune(self) -> None:
        for variable in prunable(self.model):
            weights = np.array(variable.value).reshape(-1)
            if count := min(round(weights.size * self._state["sparsity"]), weights.size - 1):
                weights[np.argpartition(np.abs(weights.astype("float32")), count - 1)[:count]] = -0.0
                variable.assign(weights.reshape(variable.shape))


def prunable(model: keras.Model) -> list[keras.Variable]:
    """The weights that `Pruning` thins out."""
    return [variable for variable in model.trainable_weights if len(variable.shape) > 1]


def pruning_among(callbacks: Any) -> Pruning | None:
    """The one in `fit`'s argument."""
    found = [callback for callback in listed(callbacks) if isinstance(callback, Pruning)]
    if found[1:]:
        raise InputError("fit got two Pruning callbacks, which would prune the same weights. Give one.")
    return next(iter(found), None)


@contextlib.contextmanager
def holding_zeros(model: keras.Model, pruning: Pruning | None) -> Iterator[None]:
    """A block in which the model's training step leaves pruned weights as they are."""
    if pruning is None or getattr(model, "optimizer", None) is None:
        yield
        return
    optimizer = _updater(model)
    stock = optimizer.apply

    def apply(*args: Any, **kwargs: Any) -> None:
        before = [(variable, variable.value) for variable in prunable(model)]
        stock(*args, **kwargs)
        for variable, old in before:
            variable.assign(jnp.where((old == 0) & jnp.signbit(old), old, variable.value))

    vars(optimizer)["apply"], pruning._is_carried_out = apply, True
    model.make_train_function(force=True)
    try:
        yield
    finally:
        del vars(optimizer)["apply"]
        pruning._is_carried_out = False
        model.make_train_function(force=True)


def _updater(model: keras.Model) -> keras.Optimizer:
    return getattr(model.optimizer, "inner_optimizer", model.optimizer)
