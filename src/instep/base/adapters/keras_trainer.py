"""Attach a driver to chosen Keras models, beneath any subclass's overrides.

Keras keeps its own loops, so every argument means what it means there. A driver supplies what those loops ask for:
the batches and the step. A model without a driver runs the stock code.

This module loads as soon as Keras has, so that no caller can hold one of METHODS that bypasses it.
"""

import contextvars
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from instep.base.adapters.patching import wrap

import jax
import keras
import numpy as np
from keras.src.backend.jax import trainer as jax_trainer
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_lib
from keras.src.trainers.trainer import BaseTrainer

# Each method that a driver takes over, and the kind of step that it runs.
METHODS = {
    "fit": "train",
    "evaluate": "test",
    "predict": "predict",
    "train_on_batch": "train",
    "test_on_batch": "test",
    "predict_on_batch": "predict",
}
_GROUPS = ("trainable_variables", "non_trainable_variables", "optimizer_variables", "metrics_variables")
Attachment = dict[str, Any]
_Check = Callable[[keras.Model, str, dict[str, Any]], None]


class Driver(Protocol):
    """What the trainer adapter asks of the object that distributes one model."""

    def run(self, method: str, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """Carry out one of METHODS by calling `stock(**arguments)`."""

    def feed(self, counter: "StepCounter") -> Callable[[], Iterator[Any]]:
        """A function that starts a pass over the batches of `counter.data_adapter`."""

    def build(self, batch: Any, stock: Callable[[], None]) -> None:
        """Build the model for a batch, which `stock` does."""

    def make_function(self, kind: str) -> Callable[[Iterator[Any]], Any]:
        """The function from batches to outputs for a kind of step. It works on the variables themselves."""

    def load(self, variables: Sequence[keras.Variable]) -> None:
        """Hear that steps on these variables begin, or go on after a callback has had the model."""

    def sync(self) -> None:
        """Return when the variables have the values of the latest step."""

    def write(self, path: str, write: Callable[[], None]) -> None:
        """Save a file, which `write` does."""


_running: contextvars.ContextVar[Driver | None] = contextvars.ContextVar("driver", default=None)
_check_stock: _Check | None = None  # until `install`


def driver_of(model: keras.Model) -> Driver | None:
    """The model's driver, if it has one."""
    return getattr(model, "_instep_driver", None)


def attach(model: keras.Model, driver: Driver) -> None:
    """Give the model a driver, and drop the steps that were compiled without it."""
    for name, value in (("_instep_driver", driver), *((f"{kind}_function", None) for kind in METHODS.values())):
        object.__setattr__(model, name, value)  # Keras would track the value as part of the model.


def exchange(model: keras.Model, attachment: Attachment | None) -> Attachment:
    """Give the model another driver and its compiled steps, or none. Return those that it had."""
    names = ("_instep_driver", *(f"{kind}_function" for kind in METHODS.values()))
    earlier = {name: getattr(model, name, None) for name in names}
    for name in names:
        object.__setattr__(model, name, attachment and attachment[name])
    return earlier


def step_variables(model: keras.Model, kind: str) -> list[keras.Variable]:
    """The variables that a kind of step reads."""
    return [variable for group in step_groups(model, kind) for variable in group]


def step_groups(model: keras.Model, kind: str) -> list[list[keras.Variable]]:
    """The same, in the lists that make up the step's state."""
    groups = {"train": _GROUPS, "test": (*_GROUPS[:2], _GROUPS[3]), "predict": _GROUPS[:2]}[kind]
    return [_variables(model, group) for group in groups]


def build_for(model: keras.Model, kind: str, data: Any) -> None:
    """Build whatever a stock step needs and lacks, from the shapes of a batch."""
    batch = keras.tree.map_structure(lambda a: keras.KerasTensor(a.shape, a.dtype.name), data, none_is_leaf=False)
    if kind != "predict":
        BaseTrainer._symbolic_build(model, data_batch=batch)
    elif not model.built:
        keras.src.backend.compute_output_spec(model, keras.utils.unpack_x_y_sample_weight(batch)[0])


def accept_steps_without_state(call: Callable[[keras.Model, str, Callable[..., Any], Any], Any]) -> None:
    """Turn `super().train_step(data)` and its like into `call(model, kind, stock_step, data)`."""

    def step(kind: str, stock: Callable[..., Any], model: keras.Model, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) + len(kwargs) == 1:
            return call(model, kind, functools.partial(stock, model), *args, *kwargs.values())
        return stock(model, *args, **kwargs)

    for kind in set(METHODS.values()):
        wrap(jax_trainer.Trainer, f"{kind}_step", functools.partial(step, kind))


def is_synced(model: keras.Model) -> bool:
    """False from a step on, until the loop ends or a callback asks for the model."""
    return bool(model._jax_state_synced)


def settle(model: keras.Model) -> None:
    """Bring the variables up to date, and forget the state that one of Keras's loops has left on the model."""
    model.state_sync()
    model._jax_state = None
    model._jax_state_synced = True


def is_validation(arguments: dict[str, Any]) -> bool:
    """Whether these are the arguments with which `fit` calls `evaluate`."""
    return bool(arguments.get("_use_cached_eval_dataset"))


def optimized_by(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that the optimizer was built for."""
    return list(optimizer._trainable_variables)


def rate_of(optimizer: keras.Optimizer) -> Any:
    """The variable of its learning rate, or its schedule or function."""
    return optimizer._learning_rate


def all_layers(owner: Any) -> list[keras.Layer]:
    """A layer or a model, and its layers at any depth. Anything else has none."""
    return list(owner._flatten_layers()) if isinstance(owner, keras.Layer) else []


def install(claim: Callable[[keras.Model], None], check_stock: _Check, on_step: Callable[[], None]) -> None:
    """Patch Keras, once.

    `claim` sees each model that is made or compiled, and may attach a driver. So may `check_stock`, which sees a model
    without one, and the name and the arguments of the method that it is about to run.
    `on_step` hears of each step of any model's loops.
    """
    global _check_stock
    trainer, _check_stock = jax_trainer.Trainer, check_stock

    def claiming(stock: Callable[..., None], model: keras.Model, /, *args: Any, **kwargs: Any) -> None:
        stock(model, *args, **kwargs)
        claim(model)

    wrap(trainer, "__init__", claiming)
    # Keras takes a `compile` that differs from the base class's for a user's override, and then skips it on loading.
    wrap(BaseTrainer, "compile", claiming)
    for kind in set(METHODS.values()):
        _divert(trainer, f"make_{kind}_function", functools.partial(_make_function, kind))
    _divert(trainer, "_symbolic_build", _symbolic_build)
    _divert(trainer, "_get_jax_state", _get_state)
    _divert(trainer, "state_sync", _state_sync)
    trainer.__setattr__ = _set_attribute
    _divert(saving_lib, "save_model", _save)
    _divert(saving_lib, "save_weights_only", _save)
    _divert(legacy_h5_format, "save_model_to_hdf5", _save)
    jax_trainer.JAXEpochIterator = StepCounter
    StepCounter.on_step = staticmethod(on_step)


def _enter(name: str, signature: inspect.Signature, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _check_stock is None:
        return stock(*args, **kwargs)
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    arguments.update(arguments.pop("kwargs", {}))
    if driver_of(model := arguments.pop("self")) is None:
        _check_stock(model, name, arguments)
    token = _running.set(driver := driver_of(model))
    try:
        return driver.run(name, functools.partial(stock, model), arguments) if driver else stock(*args, **kwargs)
    finally:
        _running.reset(token)


for _name in METHODS:
    _signature = inspect.signature(getattr(jax_trainer.Trainer, _name))
    wrap(jax_trainer.Trainer, _name, functools.partial(_enter, _name, _signature))


def _divert(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """For a model with a driver, call `replacement(driver, stock, model, ...)` in place of `owner.name(model, ...)`."""

    def function(stock: Any, /, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        driver = driver_of(model)
        return stock(model, *args, **kwargs) if driver is None else replacement(driver, stock, model, *args, **kwargs)

    wrap(owner, name, function)


def _variables(model: keras.Model, group: str) -> list[keras.Variable]:
    return list(model.optimizer.variables if group == "optimizer_variables" else getattr(model, group))


def _make_function(kind: str, driver: Driver, _: Any, model: keras.Model, force: bool = False) -> None:
    if force or getattr(model, f"{kind}_function") is None:
        step = driver.make_function(kind)
        setattr(model, f"{kind}_function", lambda state, batches: (step(batches), state))


def _symbolic_build(
    driver: Driver, stock: Any, model: keras.Model, iterator: Any = None, data_batch: Any = None
) -> None:
    def build() -> None:
        stock(model, iterator=iterator, data_batch=jax.tree.map(_as_a_step_sees, data_batch))

    driver.build(data_batch, build)


def _as_a_step_sees(array: Any) -> Any:
    """Keras would build for 64-bit types that JAX does not have, and JAX would warn of it."""
    array = jax_trainer._keep_64bit_dtypes(array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False) if type(array) is np.ndarray else array


def _get_state(driver: Driver, _: Any, model: keras.Model, **wanted: bool) -> tuple[None, ...]:
    """Keras's loop carries no state for a driver."""
    groups = [group for group in _GROUPS if wanted.get(group)]
    driver.load([variable for group in groups for variable in _variables(model, group)])
    return (None,) * len(groups)


def _set_attribute(model: keras.Model, name: str, value: Any) -> None:
    """The loops set their state after each step, and Keras would search it for layers."""
    if name == "_jax_state" and driver_of(model) is not None:
        vars(model)[name] = value
    else:
        super(jax_trainer.Trainer, model).__setattr__(name, value)


def _state_sync(driver: Driver, _: Any, model: keras.Model) -> None:
    if getattr(model, "_jax_state", None) and not model._jax_state_synced:
        driver.sync()
        model._jax_state_synced = True


def _save(driver: Driver, stock: Any, model: keras.Model, filepath: Any, *args: Any, **kwargs: Any) -> None:
    write = functools.partial(stock, model, filepath, *args, **kwargs)
    if not isinstance(filepath, str | os.PathLike):
        write()
    else:
        driver.write(os.fspath(filepath), write)


class StepCounter(jax_trainer.JAXEpochIterator):
    """Keras's count of steps and epochs, over the running driver's batches."""

    on_step: Callable[..., None]
    steps_per_epoch: int | None
    _steps_seen: int

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        driver = _running.get()
        self._start_pass = driver and driver.feed(self)
        self._repeated = 0

    def count(self) -> dict[str, Any]:
        """What Keras has counted, and whether the next epoch goes on with the present pass."""
        goes_on = bool(self.steps_per_epoch and self._current_iterator is not None)
        return {"batches": self._num_batches, "seen": self._steps_seen * goes_on, "goes_on": goes_on}

    def resume(self, count: dict[str, Any], done: int) -> None:
        """Go on from a count that was taken `done` steps into an epoch. The last of those is counted again."""
        self._num_batches, self._repeated = count["batches"], done // self.steps_per_execution
        if count["goes_on"]:
            self._current_iterator, self._steps_seen = self._get_iterator(), count["seen"] - done

    def __iter__(self) -> Any:
        super().__iter__()
        if self._repeated > 1:  # Keras's loop must take a step in each epoch, so one is left.
            self._epoch_iterator: Iterator[Any] = self._after(self._repeated - 1, self._epoch_iterator)
        self._repeated = 0
        return self

    def _after(self, calls: int, counts: Iterator[Any]) -> Iterator[Any]:
        """Keras's counts without the first. Where the epoch has a length, it counts a shorter one."""
        steps, whole = calls * self.steps_per_execution, self.steps_per_epoch
        if not (whole or self._num_batches):
            yield from itertools.islice(counts, calls, None)
            return
        self.steps_per_epoch = whole and whole - steps
        first = next(counts)
        self.steps_per_epoch, self._steps_seen = whole, self._steps_seen + steps
        for begin, end, batches in itertools.chain([first], counts):
            yield begin + steps, end + steps, batches

    def __next__(self) -> Any:
        self.on_step()
        return super().__next__()

    def _get_iterator(self) -> Any:
        return self._start_pass() if self._start_pass else super()._get_iterator()
