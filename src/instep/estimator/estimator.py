"""A Keras model whose state lives in a folder, and is trained and evaluated through input functions."""

import functools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from instep.adapters import keras_seam
from instep.checkpoint.store import Store, whole_number
from instep.cluster.peers import Peers
from instep.data import randomness
from instep.data.distributed import DistributedDataset
from instep.errors import InputError
from instep.estimator import inputs
from instep.estimator.config import RunConfig
from instep.estimator.reports import Progress, write_summary
from instep.strategies.base import Strategy, peers_of
from instep.strategies.default import DEFAULT
from instep.strategies.multi_worker import MultiWorkerMirroredStrategy
from instep.training.backup import BackupAndRestore, plan_of

import jax
import keras
import numpy as np

InputFn = Callable[..., Any]
_SAVE_SECONDS = 600.0


def model_to_estimator(
    keras_model: keras.Model | None = None,
    keras_model_path: str | os.PathLike[str] | None = None,
    custom_objects: Mapping[str, Any] | None = None,
    model_dir: str | os.PathLike[str] | None = None,
    config: RunConfig | None = None,
) -> "Estimator":
    """An estimator for a compiled model, or for its `.keras` file. It trains a copy, and leaves the model as it is."""
    if (keras_model is None) == (keras_model_path is None):
        raise InputError("model_to_estimator needs one model. Give either keras_model or keras_model_path.")
    if config is not None and not isinstance(config, RunConfig):
        raise InputError(f"config is {config!r}. Give instep.estimator.RunConfig(...), or None.")
    config = config or RunConfig()
    if model_dir and config.model_dir and Path(model_dir) != Path(config.model_dir):
        raise InputError(f"model_dir is {model_dir}, and the RunConfig's is {config.model_dir}. Give one of them.")
    strategy = config.train_distribute or DEFAULT
    if config.train_distribute is None and config.num_worker_replicas > 1 and config.task_type != "evaluator":
        strategy = MultiWorkerMirroredStrategy(config.cluster_resolver)
    if not (folder := model_dir or config.model_dir):
        if config.has_task and sum(map(len, config.cluster_spec.as_dict().values())) > 1:
            raise InputError("The tasks of a cluster need one folder. Give a model_dir that they all share.")
        folder = tempfile.mkdtemp(prefix="instep-estimator-")
        warnings.warn(f"The estimator has no model_dir, so its checkpoints go to {folder}.", stacklevel=2)
    if keras_model_path is not None:
        keras_model = keras.saving.load_model(keras_model_path, custom_objects=custom_objects)
    if not isinstance(keras_model, keras.Model) or not keras_model.compiled or keras_model.optimizer is None:
        raise InputError("model_to_estimator needs a Keras model that is compiled. Call model.compile(...) first.")
    return Estimator(keras_model, dict(custom_objects or {}), config.replace(model_dir=os.fspath(folder)), strategy)


class Estimator:
    """Each call starts from the newest checkpoint in `model_dir`, or else from the model's first weights."""

    def __init__(
        self, model: keras.Model, custom_objects: dict[str, Any], config: RunConfig, strategy: Strategy
    ) -> None:
        self.config, self.model_dir = config, str(config.model_dir)
        self._original, self._custom_objects, self._first_weights = model, custom_objects, model.get_weights()
        self._strategy, self._judge = strategy, config.eval_distribute or DEFAULT
        self._store = Store(self.model_dir, None)
        self._predicting: object = None  # the call of `predict` whose weights are loaded
        self._trained = self._copy(strategy) if config.task_type != "evaluator" else None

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
        with randomness.unchanged():
            model, step = self._restored(checkpoint_path)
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
        model, _ = self._restored(checkpoint_path)
        data, weights = inputs.call(input_fn, "infer", self.config, self._judge), model.get_weights()
        if isinstance(data, DistributedDataset):
            raise InputError("predict gives every worker all rows. Leave input_context out of its input function.")
        keys = [predict_keys] if isinstance(predict_keys, str) else predict_keys
        self._predicting = mark = object()
        for batch in data:
            if self._predicting is not mark:  # A call between two batches has loaded another checkpoint.
                model.set_weights(weights)
                self._predicting = mark
            outputs = self._named(model.predict_on_batch(keras.utils.unpack_x_y_sample_weight(batch)[0]))
            if missing := [key for key in keys or () if key not in outputs]:
                raise InputError(f"The model has no output {missing[0]!r}. Take predict_keys from {list(outputs)}.")
            outputs = {key: outputs[key] for key in keys or outputs}
            if not yield_single_examples:
                yield outputs
                continue
            for row in zip(*outputs.values(), strict=True):
                yield dict(zip(outputs, row, strict=True))

    def latest_checkpoint(self) -> str | None:
        """The path of the newest checkpoint."""
        return next((str(entry.path) for entry in self._store.folder.entries()), None)

    def eval_dir(self, name: str | None = None) -> str:
        """Where the summaries of an evaluation go."""
        return os.path.join(self.model_dir, f"eval_{name}" if name else "eval")

    def get_variable_names(self) -> list[str]:
        """The paths of the model's weights, and "global_step"."""
        return [*(weight.path for weight in self._original.weights), "global_step"]

    def get_variable_value(self, name: str) -> np.ndarray:
        """One of those, from the newest checkpoint."""
        if name not in (names := self.get_variable_names()):
            raise InputError(f"The model has no variable {name!r}. Use one of {names}.")
        model, step = self._restored(None)
        return np.asarray([*model.weights, step][names.index(name)])

    def export_keras(self, path: str | os.PathLike[str]) -> None:
        """Save the newest checkpoint's model as a `.keras` file."""
        self._restored(None)[0].save(path)

    @functools.cached_property
    def _evaluated(self) -> keras.Model:
        return self._copy(self._judge)

    def _copy(self, strategy: Strategy) -> keras.Model:
        """Keras's own way to copy a model finds classes by name, so it is told of those that the model uses."""
        original = self._original
        parts = [*keras_seam.all_layers(original), *keras_seam.compiled_with(original)]
        known = {
            getattr(part, "__name__", type(part).__name__): part if hasattr(part, "__name__") else type(part)
            for part in parts
        }
        known = {name: part for name, part in known.items() if not part.__module__.startswith(("keras.", "builtins"))}
        with randomness.unchanged(), strategy.scope(), keras.saving.custom_object_scope(known | self._custom_objects):
            try:
                model = keras.saving.deserialize_keras_object(
                    keras.saving.serialize_keras_object(original), safe_mode=False
                )
            except (TypeError, ValueError, NotImplementedError) as error:
                raise InputError(
                    f"The estimator cannot copy {original.name}: {str(error)[:300]} Give its classes a get_config, and "
                    "list them in custom_objects."
                ) from error
        model.set_weights(self._first_weights)
        return model

    def _restored(self, checkpoint_path: str | None) -> tuple[keras.Model, int]:
        store, step, model = self._store, None, self._evaluated
        if checkpoint_path is not None:
            store = Store(Path(checkpoint_path).parent, None)
            steps = [entry.step for entry in store.folder.entries() if entry.path.name == Path(checkpoint_path).name]
            if not steps:
                raise InputError(
                    f"{checkpoint_path} is no checkpoint. Give a path such as latest_checkpoint() returns."
                )
            step = steps[0]
        self._predicting = None
        restoration = store.restore({"model": model}, peers_of(self._judge), step, with_random=False)
        if restoration is None:
            model.set_weights(self._first_weights)
        return model, 0 if restoration is None else restoration.step

    def _named(self, outputs: Any) -> dict[str, np.ndarray]:
        if isinstance(outputs, dict):
            return outputs
        flat = jax.tree.leaves(outputs)
        names = getattr(self._original, "output_names", None)
        if isinstance(self._original, keras.Sequential):
            names = [self._original.layers[-1].name]
        return dict(
            zip(
                names if names and len(names) == len(flat) else [f"output_{n + 1}" for n in range(len(flat))],
                flat,
                strict=True,
            )
        )


def train(
    estimator: Estimator,
    input_fn: InputFn,
    hooks: Any,
    steps: int | None,
    max_steps: int | None,
    after_save: Callable[[int], None],
) -> Estimator:
    """`Estimator.train`, which tells `after_save` of each checkpoint."""
    config, model, strategy = estimator.config, estimator._trained, estimator._strategy
    if model is None:
        raise InputError("This task is the evaluator, which does not train. Call train_and_evaluate, or evaluate.")
    if steps is not None and max_steps is not None:
        raise InputError("train got both steps and max_steps. Give one.")
    asked = [
        None if n is None else whole_number(name, n, 1) for name, n in (("steps", steps), ("max_steps", max_steps))
    ]
    step, call = latest_call(estimator, peers_of(strategy))
    if max_steps is not None and step >= max_steps:
        return estimator
    resumes = call.get("asked") == asked and not call["is_over"]
    if not resumes:
        estimator._store.restore({"model": model}, peers_of(strategy), with_random=config.tf_random_seed is None)
        call = {"asked": asked, "first": step, "is_over": False}
    if config.tf_random_seed is not None:
        keras.utils.set_random_seed((config.tf_random_seed + call["first"]) % 2**32)
    backup = BackupAndRestore(estimator.model_dir, config.save_checkpoints_steps or "epoch", delete_checkpoint=False)
    plan = plan_of(backup)
    plan.keep, plan.first_step, plan.resumes, plan.extras = (
        config.keep_checkpoint_max or None,
        step,
        resumes,
        {"call": call},
    )
    plan.after_save = after_save
    if config.save_checkpoints_steps is None:
        plan.seconds = _SAVE_SECONDS if config.save_checkpoints_secs is None else config.save_checkpoints_secs
    count = steps or (max_steps and max_steps - call["first"])
    data = inputs.call(input_fn, "train", config, strategy)
    progress = Progress(config, call, strategy.is_chief)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Your input ran out of data")
        model.fit(data, steps_per_epoch=count, shuffle=False, verbose=0, callbacks=[backup, progress, *_checked(hooks)])
    return estimator


def latest_call(estimator: Estimator, peers: Peers) -> tuple[int, dict[str, Any]]:
    """The newest checkpoint's step, and what it says of the call of `train` that saved it."""
    call: dict[str, Any] = {}
    restoration = estimator._store.restore({"call": call}, peers, with_random=False)
    return 0 if restoration is None else restoration.step, call


def _checked(hooks: Any) -> list[keras.callbacks.Callback]:
    if not isinstance(hooks, list | tuple | None) or not all(
        isinstance(hook, keras.callbacks.Callback) for hook in hooks or ()
    ):
        raise InputError(f"hooks is {hooks!r}. Give a list of Keras callbacks, and give steps by name: steps=...")
    return list(hooks or ())
