"""A Keras model whose state lives in a folder, and is trained and evaluated through input functions."""

import contextlib
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from instep.base.adapters import keras_trainer
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.base.storage import as_path
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.settings import Settings
from instep.cluster.process_group import ProcessGroup
from instep.compat.estimator import inputs
from instep.compat.estimator.borrowing import Loan
from instep.compat.estimator.config import RunConfig
from instep.compat.estimator.reports import Reporter
from instep.data import randomness
from instep.data.witness import OtherData
from instep.training.backup_settings import BackupAndRestore, terms_of
from instep.training.input.distributed import DistributedDataset
from instep.training.strategies.base import Strategy, workers_of
from instep.training.strategies.default import DEFAULT
from instep.training.strategies.multi_worker import MultiWorkerMirroredStrategy
from instep.training.summaries import write_summary

import jax
import keras
import numpy as np

InputFn = Callable[..., Any]
_SAVE_SECONDS = 600.0
_BATCHES_A_LOAN = 512


def model_to_estimator(
    keras_model: keras.Model | None = None,
    keras_model_path: str | os.PathLike[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    model_dir: str | os.PathLike[str] | None = None,
    config: RunConfig | None = None,
) -> "Estimator":
    """An estimator for a compiled model, or for its `.keras` file. Each call leaves the model as it was."""
    if (keras_model is None) == (keras_model_path is None):
        raise InputError("model_to_estimator needs one model. Give either keras_model or keras_model_path.")
    if config is not None and not isinstance(config, RunConfig):
        raise InputError(f"config is {config!r}. Give instep.estimator.RunConfig(...), or None.")
    config = config or RunConfig()
    if model_dir and config.model_dir and as_path(model_dir) != as_path(config.model_dir):
        raise InputError(f"model_dir is {model_dir}, and the RunConfig's is {config.model_dir}. Give one of them.")
    strategy = config.train_distribute or DEFAULT
    if config.train_distribute is None and config.num_worker_replicas > 1 and config.task_type != "evaluator":
        strategy = MultiWorkerMirroredStrategy(config.cluster_resolver)
    if not (folder := model_dir or config.model_dir):
        if config.has_task and sum(map(len, config.cluster_spec.as_dict().values())) > 1:
            raise InputError("The tasks of a cluster need one folder. Give a model_dir that they all share.")
        folder = tempfile.mkdtemp(prefix="instep-estimator-")
        warn(f"The estimator has no model_dir, so its checkpoints go to {folder}.")
    if keras_model_path is not None:
        keras_model = keras.saving.load_model(keras_model_path, custom_objects=custom_objects)
    if not isinstance(keras_model, keras.Model) or not keras_model.compiled or keras_model.optimizer is None:
        raise InputError("model_to_estimator needs a Keras model that is compiled. Call model.compile(...) first.")
    return Estimator(keras_model, config.replace(model_dir=os.fspath(folder)), strategy)


class Estimator:
    """Each call starts from the newest checkpoint in `model_dir`, or else from the model's own weights."""

    def __init__(self, model: keras.Model, config: RunConfig, strategy: Strategy) -> None:
        self.config, self.model_dir = config, str(config.model_dir)
        self._loan, self._strategy, self._judge = Loan(model), strategy, config.eval_distribute or DEFAULT
        self._manager = CheckpointManager(self.model_dir, None)

    def train(
        self,
        input_fn: InputFn,
        hooks: Sequence[keras.callbacks.Callback] | None = None,
        steps: int | None = None,
        max_steps: int | None = None,
    ) -> "Estimator":
        """Train for `steps` more steps, or until step `max_steps`, or to the end of the data, whichever is first.

        A call that was cut short is carried on, at its place in the data, by the next with the same arguments. `hooks`
        are Keras callbacks.
        """
        return train(self, input_fn, hooks, steps, max_steps, lambda step: None)

    def evaluate(
        self,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Sequence[keras.callbacks.Callback] | None = None,
        checkpoint_path: str | None = None,
        name: str | None = None,
    ) -> dict[str, Any]:
        """The loss, the metrics and "global_step". The summaries go to `eval`, or `eval_NAME`, in `model_dir`."""
        steps = None if steps is None else whole_number("steps", steps, 1)
        with randomness.unchanged(), self._restored(checkpoint_path, input_fn, "eval") as (model, step):
            data = inputs.call(input_fn, "eval", self.config, self._judge)
            scores = model.evaluate(data, steps=steps, callbacks=_checked(hooks), verbose=0, return_dict=True)
        if self.config.is_chief or self.config.task_type == "evaluator":
            write_summary(self.eval_dir(name), step, scores)
        return {**scores, "global_step": step}

    def predict(
        self,
        input_fn: InputFn,
        predict_keys: str | Sequence[str] | None = None,
        *,
        checkpoint_path: str | None = None,
        yield_single_examples: bool = True,
    ) -> Iterator[dict[str, np.ndarray]]:
        """For each row, or for each batch, the model's outputs by name."""
        keys = [predict_keys] if isinstance(predict_keys, str) else predict_keys
        data = inputs.call(input_fn, "infer", self.config, self._judge)
        path = checkpoint_path or self.latest_checkpoint()
        if isinstance(data, DistributedDataset):
            raise InputError("predict gives every worker all rows. Leave input_context out of its input function.")
        features = (keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in data)
        # The caller may use the model between two rows, so it is borrowed for ever longer runs of batches.
        for count in (min(8**run, _BATCHES_A_LOAN) for run in itertools.count(1)):
            if (first := next(features, None)) is None:
                return
            with self._restored(path, lambda: (first,), "infer") as (model, _):
                results = list(map(model.predict_on_batch, itertools.chain([first], itertools.islice(features, count))))
            for outputs in map(self._named, results):
                if missing := [key for key in keys or () if key not in outputs]:
                    raise InputError(f"The model has no output {missing[0]!r}. Take predict_keys from {list(outputs)}.")
                chosen = {key: outputs[key] for key in keys or outputs}
                rows = (dict(zip(chosen, row, strict=True)) for row in zip(*chosen.values(), strict=True))
                yield from rows if yield_single_examples else [chosen]

    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint."""
        return next((str(entry.path) for entry in self._manager.folder.newest()), None)

    def eval_dir(self, name: str | None = None) -> str:
        """Where the summaries of an evaluation go."""
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def get_variable_names(self) -> list[str]:
        """The paths of the model's weights, and "global_step"."""
        with self._restored(None) as (model, _):
            return [*(weight.path for weight in model.weights), "global_step"]

    def get_variable_value(self, name: str) -> np.ndarray:
        """One of those, from the newest checkpoint."""
        with self._restored(None) as (model, step):
            values = {weight.path: weight for weight in model.weights} | {"global_step": step}
            if name not in values:
                raise InputError(f"The model has no variable {name!r}. Use one of {list(values)}.")
            return np.array(values[name])

    def export_keras(self, path: str | os.PathLike[str]) -> None:
        """Save the newest checkpoint's model as a `.keras` file."""
        with self._restored(None) as (model, _):
            model.save(path)

    def _build(self, input_fn: InputFn | None, mode: str) -> None:
        model = self._loan.model
        if model.built:
            return
        if input_fn is None:
            raise InputError("The model is not built, so it has no variables. Give it a keras.Input, or call evaluate.")
        with randomness.unchanged():
            keras_trainer.build_for(model, "predict", inputs.first_batch(input_fn, mode, self.config))

    @contextlib.contextmanager
    def _restored(
        self, path: str | None, input_fn: InputFn | None = None, mode: str = ""
    ) -> Iterator[tuple[keras.Model, int]]:
        manager, step = self._manager, None
        if path is not None:
            manager = CheckpointManager((place := as_path(path)).parent, None)
            step = next((entry.step for entry in manager.folder.newest() if entry.path.name == place.name), None)
            if step is None:
                raise InputError(
                    f"{path} is no checkpoint, or no longer. Give a path such as latest_checkpoint() returns."
                )
        self._build(input_fn, mode)
        with self._loan.under(self._judge) as model:
            restoration = manager.restore(
                {"model": model}, workers_of(self._judge), step, with_random=False, takes_ruined=True
            )
            yield model, 0 if restoration is None else restoration.step

    def _named(self, outputs: Any) -> dict[str, np.ndarray]:
        if isinstance(outputs, dict):
            return outputs
        flat = jax.tree.leaves(outputs)
        names = getattr(self._loan.model, "output_names", None)
        if isinstance(self._loan.model, keras.Sequential):
            names = [self._loan.model.layers[-1].name]
        if not names or len(names) != len(flat):
            names = [f"output_{number + 1}" for number in range(len(flat))]
        return dict(zip(names, flat, strict=True))


def train(
    estimator: Estimator,
    input_fn: InputFn,
    hooks: Any,
    steps: int | None,
    max_steps: int | None,
    after_save: Callable[[int], None],
) -> Estimator:
    """`Estimator.train`, which tells `after_save` of each checkpoint."""
    config, strategy = estimator.config, estimator._strategy
    if config.task_type == "evaluator":
        raise InputError("This task is the evaluator, which does not train. Call train_and_evaluate, or evaluate.")
    if steps is not None and max_steps is not None:
        raise InputError("train got both steps and max_steps. Give one.")
    asked = [
        None if n is None else whole_number(name, n, 1) for name, n in (("steps", steps), ("max_steps", max_steps))
    ]
    step, call = latest_call(estimator, workers_of(strategy))
    resumes = call.get("asked") == asked and not call["is_over"]
    if max_steps is not None and step >= max_steps and not resumes:
        return estimator
    estimator._build(input_fn, "train")
    if not resumes:
        call = {"asked": asked, "first": step, "is_over": False}
    backup = BackupAndRestore(estimator.model_dir, config.save_checkpoints_steps or "epoch", delete_checkpoint=False)
    terms = terms_of(backup)
    terms.keep, terms.after_save = config.keep_checkpoint_max or None, after_save
    terms.first_step, terms.resumes, terms.extras = step, resumes, {"call": call}
    terms.owns_folder, terms.settings, terms.has_snapshots = True, Settings(), False
    if config.save_checkpoints_steps is None:
        terms.seconds = _SAVE_SECONDS if config.save_checkpoints_secs is None else config.save_checkpoints_secs
    count = steps or (max_steps and max_steps - call["first"])
    progress = Reporter(config, call, strategy.is_chief)
    with estimator._loan.under(strategy) as model, warnings.catch_warnings():
        terms.settings.note(model)
        if not resumes:
            CheckpointManager(estimator.model_dir, None, terms.settings).restore({"model": model}, workers_of(strategy))
        if config.tf_random_seed is not None:
            keras.utils.set_random_seed((config.tf_random_seed + call["first"]) % 2**32)
        data = inputs.call(input_fn, "train", config, strategy)
        warnings.filterwarnings("ignore", "Your input ran out of data")
        callbacks = [backup, progress, *_checked(hooks)]
        try:
            model.fit(data, steps_per_epoch=count, shuffle=False, verbose=0, callbacks=callbacks)
        except OtherData as error:
            repair = "To start afresh, use another model_dir. To go on with this data, give other steps or max_steps."
            raise OtherData(error.cause, repair) from None
    return estimator


def latest_call(estimator: Estimator, workers: ProcessGroup, takes_ruined: bool = False) -> tuple[int, dict[str, Any]]:
    """The newest checkpoint's step, and what it says of the call of `train` that saved it."""
    call: dict[str, Any] = {}
    restoration = estimator._manager.restore({"call": call}, workers, with_random=False, takes_ruined=takes_ruined)
    return 0 if restoration is None else restoration.step, call


def _checked(hooks: Any) -> list[keras.callbacks.Callback]:
    if not isinstance(hooks, list | tuple | None) or not all(
        isinstance(hook, keras.callbacks.Callback) for hook in hooks or ()
    ):
        raise InputError(f"hooks is {hooks!r}. Give a list of Keras callbacks, and give steps by name: steps=...")
    return list(hooks or ())
