"""Train a recipe, score it and save it."""

import math
from collections.abc import Sized
from typing import Any

from instep.cluster.detection import is_one_of_several
from instep.data import Dataset
from instep.errors import InputError
from instep.strategies.base import Strategy, peers_of
from instep.strategies.factory import create_strategy
from instep.zoo import datasets, models, results
from instep.zoo.config import Config
from instep.zoo.resuming import Run

import keras

_MODELS = {"digits": models.digits_cnn, "mnist": models.mnist_cnn}
_PEAK_RATE = 3e-3


def run(
    config: Config, datasets_override: tuple[Any, Any] | None = None, strategy_override: Strategy | None = None
) -> dict[str, Any]:
    """Train as `instep train` does, and return the content of result.json.

    Args:
        config: The settings.
        datasets_override: (training data, test data) in place of the recipe's. Each is a pair (images, labels), or
            a dataset of batches that has a length.
        strategy_override: A strategy in place of the one that `config` names.
    """
    strategy = strategy_override or _strategy(config.distribution_strategy)
    train, test = _prepare(config, strategy, datasets_override)
    keras.utils.set_random_seed(config.seed)
    given = train
    train, test = (
        _batched(train, config.rows_per_step, shuffle=True),
        _batched(test, config.rows_per_step, shuffle=False),
    )
    steps = len(train) * config.epochs
    warm_up = steps // 10
    with strategy.scope():
        model = _MODELS[config.recipe]()
        rate = keras.optimizers.schedules.CosineDecay(
            0.0, steps - warm_up, warmup_target=_PEAK_RATE, warmup_steps=warm_up
        )
        model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])

    peers, so_far = peers_of(strategy), Run(config, given, len(train))
    model.fit(train, epochs=config.epochs, shuffle=False, callbacks=[so_far.backup(peers)])
    seconds = so_far.seconds
    rows_per_epoch = float(model.metrics[0].count.value)  # The mean loss counts the rows that it has seen.
    scores = model.evaluate(test, verbose=0, return_dict=True)
    result = {
        "accuracy": scores["accuracy"],
        "loss": scores["loss"] if math.isfinite(scores["loss"]) else None,
        "workers": strategy.num_workers,
        "replicas": strategy.num_replicas_in_sync,
        "steps": int(model.optimizer.iterations.value),
        "trainable_parameters": sum(math.prod(variable.shape) for variable in model.trainable_variables),
        "examples_per_second": rows_per_epoch * config.epochs / seconds,
    }
    with peers.joint_work():
        if strategy.is_chief:
            results.save(config.model_folder, model, result)
            print(f"Test accuracy {scores['accuracy']:.4f}, loss {scores['loss']:.4f}. Saved in {config.model_folder}")
        return dict(peers.gather("the saving of the results", result)[0])


def _strategy(name: str) -> Strategy:
    if name not in ("auto", "multi_worker_mirrored") and is_one_of_several():
        raise InputError(
            f"This is one of several workers, and under --distribution-strategy {name} each would train alone and "
            "write the same files. Use multi_worker_mirrored, or start one process without TF_CONFIG."
        )
    return create_strategy(name)


def _prepare(config: Config, strategy: Strategy, override: tuple[Any, Any] | None) -> tuple[Any, Any]:
    """Load the data and check the model folder. The chief goes first, so that a download happens once."""
    peers = peers_of(strategy)
    with peers.joint_work():
        if not peers.is_chief:
            peers.gather("the chief's loading of the data")
        splits = override or datasets.load(config)
        if peers.is_chief:
            results.prepare(config.model_folder)
            peers.gather("the chief's loading of the data")
        return splits


def _batched(split: Any, rows: int, shuffle: bool) -> Any:
    if isinstance(split, tuple):
        dataset = Dataset.from_tensor_slices(split)
        return (dataset.shuffle(len(dataset)) if shuffle and len(dataset) else dataset).batch(rows)
    if not isinstance(split, Sized) or (isinstance(split, Dataset) and split.cardinality() < 0):
        raise InputError(
            "datasets_override has a split of unknown length. Give (images, labels), or a dataset with len()."
        )
    return split
