"""Call an input function, and give its result the form that Keras takes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from instep.base.errors import InputError
from instep.compat.estimator.config import RunConfig
from instep.data.dataset import Dataset
from instep.data.keras_input import NO_ROWS
from instep.training.input.pieces import to_host
from instep.training.input.sources import InputContext
from instep.training.strategies.base import Strategy

import keras


class ModeKeys:
    """The values of an input function's `mode`."""

    TRAIN, EVAL, PREDICT = "train", "eval", "infer"


def call(input_fn: Callable[..., Any], mode: str, config: RunConfig, strategy: Strategy) -> Any:
    """A dataset of batches. It is endless if the function returns one batch of arrays for training."""
    known = _arguments(input_fn, mode, config)
    if known.pop("input_context", None):
        return strategy.distribute_datasets_from_function(
            lambda own: _dataset(input_fn(input_context=own, **known), mode)
        )
    return _dataset(input_fn(**known), mode)


def first_batch(input_fn: Callable[..., Any], mode: str, config: RunConfig) -> Any:
    """One from which to build a model."""
    batch = next(iter(_dataset(input_fn(**_arguments(input_fn, mode, config)), mode)), None)
    if batch is None:
        raise InputError(NO_ROWS)
    return to_host(batch)


def _arguments(input_fn: Callable[..., Any], mode: str, config: RunConfig) -> dict[str, Any]:
    if not callable(input_fn):
        raise InputError(f"input_fn is a {type(input_fn).__name__}. Give a function that returns the dataset.")
    offered = {"mode": mode, "config": config, "params": {}, "input_context": InputContext()}
    return {name: value for name, value in offered.items() if name in inspect.signature(input_fn).parameters}


def _dataset(data: Any, mode: str) -> Any:
    if isinstance(data, tuple | dict) or hasattr(data, "__array__"):
        batch = Dataset.from_tensors(data)
        return batch.repeat() if mode == "train" else batch
    if isinstance(data, Iterator):
        return (batch for batch in data)  # Keras puts back what it takes from a generator to build the model.
    if isinstance(data, list):
        return Dataset.from_generator(lambda: map(to_host, data))
    if not (hasattr(data, "__iter__") or isinstance(data, keras.utils.PyDataset)):
        raise InputError(f"input_fn returned {data!r}. Return a dataset of batches, or one batch (features, labels).")
    return data
