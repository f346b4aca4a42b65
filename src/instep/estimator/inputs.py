"""Call an input function, and give its result the form that Keras takes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from instep.data.dataset import Dataset
from instep.data.pieces import to_host
from instep.errors import InputError
from instep.estimator.config import RunConfig
from instep.strategies.base import Strategy

import keras


def call(input_fn: Callable[..., Any], mode: str, config: RunConfig, strategy: Strategy) -> Any:
    """A dataset of batches. It is endless if the function returns one batch of arrays for training."""
    if not callable(input_fn):
        raise InputError(f"input_fn is a {type(input_fn).__name__}. Give a function that returns the dataset.")
    wanted = inspect.signature(input_fn).parameters
    known = {name: value for name, value in {"mode": mode, "config": config, "params": {}}.items() if name in wanted}
    if "input_context" in wanted:
        return strategy.distribute_datasets_from_function(
            lambda own: _dataset(input_fn(input_context=own, **known), mode)
        )
    return _dataset(input_fn(**known), mode)


def _dataset(data: Any, mode: str) -> Any:
    if isinstance(data, tuple | dict) or hasattr(data, "__array__"):
        batch = Dataset.from_tensors(data)
        return batch.repeat() if mode == "train" else batch
    if isinstance(data, list | Iterator):
        return Dataset.from_generator(lambda: map(to_host, data))
    if not (hasattr(data, "__iter__") or isinstance(data, keras.utils.PyDataset)):
        raise InputError(f"input_fn returned {data!r}. Return a dataset of batches, or one batch (features, labels).")
    return data
