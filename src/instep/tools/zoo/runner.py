"""Train a recipe, score it and save it."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.errors import InputError
from instep.data.witness import OtherData
from instep.state.sharding.policy import needs_other_workers
from instep.tools.zoo import datasets, hardware, overrides, results
from instep.tools.zoo.config import Config
from instep.tools.zoo.loaders import Loader, Loading, RowLoader
from instep.tools.zoo.readers import decoding
from instep.tools.zoo.readers.images import Splits
from instep.tools.zoo.recipes import Recipe, recipe_for
from instep.tools.zoo.report.page import render_report
from instep.tools.zoo.resuming import ACCEPTING, classifier_run
from instep.tools.zoo.scoring import Scorer
from instep.tools.zoo.tracker import Tracker
from instep.tools.zoo.views import View
from instep.training.profile import Profile
from instep.training.pruning import Pruning, prunable
from instep.training.strategies.base import Strategy, workers_of

import keras
import numpy as np

_POLICIES = {"fp32": "float32", "fp16": "mixed_float16", "bf16": "mixed_bfloat16"}


def run(
    config: Config, datasets_override: Sequence[Any] | None = None, strategy_override: Strategy | None = None
) -> dict[str, Any]:
    """Train as `instep train` does, and return the content of result.json.

    Args:
        config: The settings.
        datasets_override: (training data, test data or None) in place of the recipe's. Each is a pair of arrays
            (images, labels), or a dataset of such pairs or of dicts with "image" and "label", batched or not.
        strategy_override: A strategy in place of the one that `config` names.
    """
    if not isinstance(config, Config):
        raise InputError(f'config is a {type(config).__name__}. Give instep.zoo.Config("cifar10", ...).')
    if not isinstance(strategy_override, Strategy | None):
        raise InputError(
            f'strategy_override is {strategy_override!r}. Give one, as from instep.create_strategy("mirrored").'
        )
    notices = list(config.notices())
    strategy = strategy_override or hardware.choose_strategy(config, notices.append)
    for override, names in (
        (strategy_override, hardware.FLAGS),
        (datasets_override, ("data_dir", "use_synthetic_data")),
    ):
        notices += [f"{name} has no effect beside an override." for name in config.given(names) if override is not None]
    if datasets_override is not None:
        config = dataclasses.replace(config, use_synthetic_data=False)
    with decoding.quietly(), workers_of(strategy).joint_work():
        return _train(config, strategy, *_prepare(config, strategy, datasets_override), notices)


def _prepare(config: Config, strategy: Strategy, override: Sequence[Any] | None) -> tuple[Recipe, Splits]:
    """Find the data and check the model folder. The chief makes any download first, so that it happens once."""
    workers, may_download = workers_of(strategy), config.pretrained or not config.data_dir
    results.reach(config.model_folder)
    if may_download and not workers.is_chief:
        workers.gather("the chief's downloads")
    recipe = recipe_for(config)
    keras.utils.set_random_seed(config.seed)
    if override is not None:
        splits = _overridden(override, recipe)
    elif config.use_synthetic_data:
        splits = datasets.synthetic(config, recipe.view.shape, recipe.view.white, list(recipe.classes), recipe.rows)
    else:
        splits = recipe.load(config)
    if workers.is_chief:
        results.prepare(config.model_folder)
        if may_download:
            workers.gather("the chief's downloads")
    workers.gather("the loading of the data")
    return recipe, splits._replace(test=None) if config.skip_eval else splits


def _overridden(override: Sequence[Any], recipe: Recipe) -> Splits:
    if not isinstance(override, tuple | list) or len(override) != 2:
        raise InputError(
            "datasets_override is not a pair. Give (training data, test data), where the last may be None."
        )
    train, test = override
    return Splits(
        overrides.open_split("the training split of datasets_override", train, len(recipe.classes)),
        None
        if test is None
        else overrides.open_split("the test split of datasets_override", test, len(recipe.classes)),
        recipe.classes,
    )


def _train(config: Config, strategy: Strategy, recipe: Recipe, splits: Splits, notices: list[str]) -> dict[str, Any]:
    workers = workers_of(strategy)
    train = _batches(config, strategy, recipe, splits.train, is_training=True)
    batches, steps = len(train.dataset), config.steps(len(train.dataset))
    if splits.test is None and not config.skip_eval:
        notices.append("There is no test split, so nothing is scored. From class folders, every fifth image is one.")
    if config.pruning_method and steps < config.pruning_end_step:
        notices.append(f"The run ends at step {steps}, before --pruning-end-step, and so below the final sparsity.")
    for notice in notices if workers.is_chief else ():
        print(f"instep: {notice}", file=sys.stderr)
    model = _compiled_model(config, strategy, recipe, splits.classes, train)
    test = None if splits.test is None else _batches(config, strategy, recipe, splits.test, is_training=False)
    scorer = None if test is None else Scorer(model, strategy, test, config.run_eagerly)
    tracker = Tracker(config, train, scorer, workers)
    backup = classifier_run(config, train, len(splits.classes)).backup(workers, config.save_every or "epoch")
    callbacks = [*([Pruning(**config.pruning)] if config.pruning else []), tracker, backup]
    if config.profile:
        callbacks.append(Profile(config.model_folder / "profile"))
    if config.enable_checkpoint_and_export:
        path = str(config.model_folder).replace("{", "{{").replace("}", "}}") + "/model.ckpt-{epoch:04d}.weights.h5"
        callbacks.append(keras.callbacks.ModelCheckpoint(path, save_weights_only=True))
    try:
        model.fit(train.dataset, epochs=math.ceil(steps / batches), shuffle=False, verbose=0, callbacks=callbacks)
    except OtherData as error:
        raise OtherData(error.cause, f"To start afresh, give --no-resume. {ACCEPTING}") from None
    if scorer and tracker.scores is None:  # The run had finished before.
        tracker.score(scorer)
    result = _result(strategy, model, tracker)
    whole = _whole(model, recipe, splits.classes, config)
    if strategy.is_chief:
        texts = {
            results.RESULT: results.as_json(result),
            results.INPUT: results.describe_input(recipe.view, splits.classes),
            results.REPORT: render_report(config, model.name, result, tracker, test, splits.classes, recipe.view),
        }
        results.save(config.model_folder, whole.save, texts)
        scored = f"Test accuracy {result['accuracy']:.4f}, top-5 {result['top_5_accuracy']:.4f}. " if scorer else ""
        print(f"{scored}Saved in {config.model_folder}, with {results.REPORT}")
    return dict(workers.gather("the saving of the results", result)[0])


def _batches(config: Config, strategy: Strategy, recipe: Recipe, split: Any, is_training: bool) -> Loader:
    is_stream = isinstance(split, overrides.Stream)
    is_changed = is_training and not config.use_synthetic_data  # Synthetic data is for timing the devices alone.
    loading = Loading(
        config.batch_size or (is_stream and split.first_batch) or config.rows_per_step,
        recipe.view.shape,
        functools.partial(recipe.augment if is_changed else View.middle, recipe.view),
        config.seed if is_training else None,
        config.datasets_num_private_threads,
        fills_last_batch=is_training and recipe.needs_full_batches,
    )
    if is_stream:
        return overrides.StreamLoader(split, loading, config.train_steps if is_training else None)
    return RowLoader(split, loading)


def _compiled_model(
    config: Config, strategy: Strategy, recipe: Recipe, classes: Sequence[str], train: Loader
) -> keras.Model:
    batches = len(train.dataset)
    is_fixed = config.dtype == "fp16" and config.loss_scale not in (None, "dynamic")
    keras.utils.set_random_seed(config.seed)
    with strategy.scope(), _policy(config.dtype):
        model = recipe.model(classes)
        schedule = max(config.epochs * batches, config.steps(batches))
        optimizer = recipe.optimizer(train.batch_size, schedule, config.learning_rate and float(config.learning_rate))
        if is_fixed:
            optimizer.loss_scale_factor = float(config.loss_scale or 1)
        model.compile(
            optimizer,
            "sparse_categorical_crossentropy",
            metrics=["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(5, name="top_5_accuracy")],
            run_eagerly=config.run_eagerly,
            steps_per_execution=min(config.steps_per_loop, batches),
            auto_scale_loss=not is_fixed,
        )
        # Keras would have each worker read a whole batch for this.
        keras_trainer.build_for(model, "train", (np.zeros((1, *recipe.view.shape), "uint8"), np.zeros(1, "int32")))
    return model


@contextlib.contextmanager
def _policy(dtype: str) -> Iterator[None]:
    outer = keras.config.dtype_policy()
    keras.config.set_dtype_policy(_POLICIES[dtype])
    try:
        yield
    finally:
        keras.config.set_dtype_policy(outer)


def _whole(model: keras.Model, recipe: Recipe, classes: Sequence[str], config: Config) -> keras.Model:
    """The model, or where its state is spread over the workers, a copy that the chief can save alone."""
    if not any(map(needs_other_workers, [*model.weights, *model.optimizer.variables])):
        return model
    weights = model.get_weights()
    with _policy(config.dtype):
        copy = recipe.model(classes)
    copy.set_weights(weights)
    return copy


def _result(strategy: Strategy, model: keras.Model, tracker: Tracker) -> dict[str, Any]:
    history = tracker.history
    test = {} if tracker.scores is None else history.tests[-1]
    kernels = [np.asarray(variable.value) for variable in prunable(model)]
    result = {
        **{name: test.get(name) for name in ("accuracy", "top_5_accuracy", "loss")},
        **{f"train_{name}": history.epochs[-1][name] for name in ("accuracy", "loss")},
        "workers": strategy.num_workers,
        "replicas": strategy.num_replicas_in_sync,
        "steps": history.step,
        "trainable_parameters": sum(math.prod(variable.shape) for variable in model.trainable_variables),
        "sparsity": 1 - int(sum(map(np.count_nonzero, kernels))) / sum(kernel.size for kernel in kernels),
        "seconds": history.sums["run"]["seconds"],
        **{name: history.means("run")[name] for name in ("examples_per_second", "input_wait_share")},
    }
    return {name: value if value is None or math.isfinite(value) else None for name, value in result.items()}
