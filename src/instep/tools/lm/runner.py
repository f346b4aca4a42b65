"""Fine-tune a published language model, score it and export it."""

import math
import os
import sys
from typing import Any

from instep.base.errors import InputError
from instep.checkpoint.folder import open_folder
from instep.cluster.process_group import ProcessGroup
from instep.data.witness import OtherData
from instep.state.sharding import requests
from instep.tools.hub.backbones import load_backbone
from instep.tools.hub.families import Architecture, architecture_of
from instep.tools.hub.language_model import POLICIES, compiled
from instep.tools.hub.source import Source
from instep.tools.hub.tensors import Wanted
from instep.tools.lm import corpus, export, parallelism
from instep.tools.lm.config import USUAL_LENGTH, Config
from instep.tools.lm.packing import Batches
from instep.tools.lm.tokenizer import Tokenizer
from instep.tools.lm.tracker import Scoring, Tracker
from instep.tools.zoo import results
from instep.tools.zoo.bar import Bar
from instep.tools.zoo.config import flag
from instep.tools.zoo.resuming import ACCEPTING, Run
from instep.training.backup_settings import BackupAndRestore, terms_of
from instep.training.strategies.base import Strategy, workers_of
from instep.training.strategies.factory import create_strategy

import keras

_TRAINING_FLAGS = ("batch_size", "seed", "dtype", "lora_rank", "warmup_steps", "weight_decay", "dropout")
_SECONDS_BETWEEN_SAVES = 600
_FINAL_RATE = 0.1  # as a share of the peak


def run(config: Config) -> None:
    """The work of `instep train lm`, on each worker."""
    workers = workers_of(create_strategy())
    with workers.joint_work():
        _Job(config, workers).run()


class _Job:
    def __init__(self, config: Config, workers: ProcessGroup) -> None:
        """Everything is checked here that can be without the model. The chief downloads first, and so only once."""
        self.config, self.workers, self.bar = config, workers, Bar(workers.is_chief)
        results.reach(config.model_folder)
        facts = None
        if workers.is_chief:
            facts = self._prepare()
        self.facts = workers.gather("the reading of the data", facts)[0]
        if not workers.is_chief:
            self._open_source()
        self.train, self.held_out = (
            Batches(config.model_folder / corpus.FOLDER / name, self.length, config.batch_size, identity, seed)
            for name, identity, seed in (
                (corpus.TRAIN, self.facts["identity"], config.seed),
                (corpus.HELD_OUT, self.facts["held_out_identity"], None),
            )
        )
        self.batches = len(self.train.dataset)
        self.steps = config.steps(self.batches)
        self.warmup = config.warmup(self.steps)
        if config.eval_every and not self.held_out.rows:
            raise InputError("--eval-every has no held-out text to score. Give --eval-data, or a larger --eval-share.")

    def _open_source(self) -> None:
        config = self.config
        self.source = Source(config.pretrained)
        self.architecture = architecture_of(self.source)
        self.length = _sequence_length(config, self.architecture)
        self.changes = _changes(config, self.architecture)

    def _prepare(self) -> dict[str, Any]:
        config = self.config
        self._open_source()
        parallelism.check(config, self.architecture)
        self.tokenizer = Tokenizer(self.source, config.chat_template)
        data = corpus.Corpus(config, self.architecture, self.tokenizer, self.length, self.say)
        results.prepare(config.model_folder, [export.RESULTS, *(f"{export.FOLDER}/{own}" for own in export.FILES)])
        checkpoints = open_folder(config.model_folder / "checkpoints")
        checkpoints.claim()  # Another job may be reading the tokens.
        try:
            facts = data.prepare()
        finally:
            checkpoints.release()
        export.files_to_copy(self.source)
        return facts | {"weights": sum(path.stat().st_size for path in self.source.weight_files)}

    def say(self, notice: str) -> None:
        if self.workers.is_chief:
            print(f"instep: {notice}", file=sys.stderr)

    def run(self) -> None:
        config, train, held_out = self.config, self.facts["train"], self.facts["held_out"]
        self.bar.print(
            f"Training on {train['documents']:,} document(s) with {train['tokens']:,} tokens, packed into "
            f"{train['rows']:,} row(s) of {self.length:,}, for {self.steps:,} step(s) of {config.batch_size} row(s). "
            f"{held_out['documents']:,} document(s) are held out."
        )
        backup = self._backup()
        choice = parallelism.choose(config, self.length, self.workers, self.resumes, self.say)
        self.bar.print(choice.describe())
        strategy = create_strategy(**choice.settings)
        keras.utils.set_random_seed(config.seed)
        with strategy.scope():
            backbone, weights = load_backbone(self.source, self.architecture, **self.changes)
            model = compiled(backbone, config.lora_rank, self._optimizer())
        least_seconds = choice.step_flops / (choice.devices * (config.peak_flops or choice.peak_flops))
        tracker = Tracker(config, self.steps, least_seconds, self.facts["held_out_identity"], self.bar)
        terms_of(backup).after_save = tracker.after_save
        callbacks = [tracker, backup]
        if config.eval_every:
            callbacks.append(Scoring(tracker, self.held_out, config.eval_every))
        if self.held_out.rows and not self.resumes:
            tracker.score(model, self.held_out, 0)
        try:
            # Epochs that the checkpoint has counted may have been of other data. The backup stops at the last step.
            epochs = math.ceil(self.steps / self.batches) + self.steps * config.accept_data_change
            model.fit(self.train.dataset, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
        except OtherData as error:
            raise OtherData(error.cause, f"To start afresh, give --no-resume. {ACCEPTING}") from None
        if self.held_out.rows:
            tracker.history.scores = [own for own in tracker.history.scores if own["step"] < self.steps]
            tracker.score(model, self.held_out, self.steps)
        tensors = weights.as_tensors(backbone, export.TYPES[config.export_dtype])
        self._save(tensors, self._results(strategy, model, tracker) | {"parallelism": choice.settings})

    def _optimizer(self) -> keras.Optimizer:
        peak = self.config.peak_rate
        schedule = keras.optimizers.schedules.CosineDecay(
            peak / (self.warmup + 1),
            max(self.steps - self.warmup - 1, 1),
            _FINAL_RATE,
            warmup_target=peak if self.warmup else None,
            warmup_steps=self.warmup,
        )
        optimizer = keras.optimizers.AdamW(schedule, self.config.weight_decay, epsilon=1e-8, global_clipnorm=1.0)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta", "scale"])
        return optimizer

    def _backup(self) -> BackupAndRestore:
        config = self.config
        settings = {
            "the recipe": "lm",
            "--pretrained": os.path.normpath(config.pretrained.removeprefix("hf://")),
            "the size of its weights": self.facts["weights"],
            "--sequence-length": self.length,
            "--learning-rate": config.peak_rate,
            **{flag(name): getattr(config, name) for name in _TRAINING_FLAGS},
            "the data": f"{self.facts['train']['tokens']:,} tokens",
            "the data's checksum": self.facts["identity"][:16],
        }
        run = Run(config, settings, self.steps, self.batches)
        backup = run.backup(self.workers, config.save_every or math.ceil(self.steps / 4))
        terms_of(backup).seconds = None if config.save_every else _SECONDS_BETWEEN_SAVES
        terms_of(backup).last_step = self.steps
        self.resumes = run.saved_steps is not None
        if self.resumes and run.saved_steps != self.steps:
            self.say(
                f"The saved run had {run.saved_steps:,} steps. The learning rate follows the new schedule from here."
            )
        return backup

    def _results(self, strategy: Strategy, model: keras.Model, tracker: Tracker) -> dict[str, Any]:
        history = tracker.history
        scores = {own["step"]: own for own in history.scores}
        return {
            "pretrained": self.config.pretrained,
            "perplexity": scores.get(self.steps, {}).get("perplexity"),
            "loss": scores.get(self.steps, {}).get("loss"),
            "initial_perplexity": scores.get(0, {}).get("perplexity"),
            "train_loss": history.losses[-1],
            **tracker.speed(),
            "steps": self.steps,
            "tokens": history.tokens,
            "seconds": history.seconds,
            "workers": strategy.num_workers,
            "replicas": strategy.num_replicas_in_sync,
            "trainable_parameters": sum(math.prod(variable.shape) for variable in model.trainable_variables),
            "sequence_length": self.length,
            "chat": self.facts["chats"],
            "data": {name: self.facts[name] for name in ("train", "held_out")},
            "scores": history.scores,
            "losses": history.losses,
        }

    def _save(self, tensors: dict[str, Wanted], result: dict[str, Any]) -> None:
        config, folder = self.config, self.config.model_folder
        with requests.serving():  # The others lend the chief their shards.
            if self.workers.is_chief:
                with results.staged(folder, [f"{export.FOLDER}/{own}" for own in export.FILES]) as staging:
                    target, has_chats = staging / export.FOLDER, self.facts["chats"]
                    export.write(target, self.source, tensors, self.tokenizer, config.export_dtype, has_chats)
                    (staging / export.RESULTS).write_text(results.as_json(result))
        self.workers.gather("the export")
        self.bar.print(f"Saved {export.RESULTS} and {export.FOLDER}/ in {folder}")


def _sequence_length(config: Config, architecture: Architecture) -> int:
    if (config.sequence_length or 0) > architecture.context:
        raise InputError(
            f"--sequence-length is {config.sequence_length:,}, and the context of {config.pretrained} is "
            f"{architecture.context:,} tokens. Give {architecture.context} or fewer."
        )
    return config.sequence_length or min(USUAL_LENGTH, architecture.context)


def _changes(config: Config, architecture: Architecture) -> dict[str, Any]:
    """Arguments of the backbone."""
    if config.dropout is None and architecture.config.get("attention_dropout"):
        raise InputError(
            f"{config.pretrained} has an attention_dropout, and KerasHub's version of it drops other values. Give "
            "--dropout 0, or a rate for KerasHub's kind."
        )
    return {"dtype": POLICIES[config.dtype]} | ({} if config.dropout is None else {"dropout": config.dropout})
