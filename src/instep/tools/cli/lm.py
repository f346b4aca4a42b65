"""The flags of `instep train lm` and of `instep predict` for prompts, and the process that runs either."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import as_path, in_bucket
from instep.tools.lm.config import Config
from instep.tools.zoo.config import flag

import click

_COUNT, _POSITIVE = click.IntRange(1, 2**31 - 1), click.FloatRange(0, min_open=True)
_SHARE, _SEED = click.FloatRange(0, 1, max_open=True), click.IntRange(0, 2**32 - 1)
_TYPE = click.Choice(["fp32", "bf16"], case_sensitive=False)
_Flags = dict[str, tuple[Any, str | None, str]]
# The type, the value's name and the help of each. A list may be given several times.
TRAINING: _Flags = {
    "pretrained": (str, "NAME", "A model on Hugging Face, or its folder. [required]"),
    "data": (list, "PATH...", "Text files, JSON Lines, or folders of them. [required]"),
    "model_dir": (str, "DIR", "Where the results go. [default: runs/lm]"),
    "eval_data": (list, "PATH", "Held-out data, in the same forms. Repeat the flag for each path."),
    "eval_share": (_SHARE, "SHARE", "Or hold out this share of the documents. [default: 0.05, at most 2 MiB]"),
    "documents": (
        click.Choice(["line", "paragraph", "file"]),
        None,
        "What a text file's documents are. [default: paragraphs if it has blank lines, otherwise lines]",
    ),
    "split_long": (bool, None, "Cut a text that is longer than a row into pieces, in place of an error."),
    "chat_template": (str, "FILE", "A Jinja template in place of the model's own."),
    "sequence_length": (click.IntRange(2), "N", "Tokens a row. [default: 1024, or the model's context if less]"),
    "batch_size": (_COUNT, "N", "Rows a step, over all replicas. [default: 8]"),
    "train_steps": (_COUNT, "N", "Stop after N steps."),
    "train_epochs": (_COUNT, "N", "Stop after N passes over the data. [default: 1, unless --train-steps is given]"),
    "learning_rate": (_POSITIVE, "RATE", "The schedule's peak. [default: 5e-5, with LoRA 5e-4]"),
    "warmup_steps": (click.IntRange(0), "N", "Steps up to that peak. [default: a twentieth of the run]"),
    "weight_decay": (click.FloatRange(0), "X", "AdamW's. [default: 0.01]"),
    "dropout": (_SHARE, "RATE", "In place of the rates in the model's config."),
    "lora_rank": (click.IntRange(0, 4096), "N", "Train only LoRA factors of the queries and values. 0 is no LoRA."),
    "dtype": (_TYPE, None, "The type of the computation. Weights stay fp32. [default: fp32]"),
    "export_dtype": (_TYPE, None, "The type of the exported weights. [default: fp32]"),
    "seed": (_SEED, "N", "Sets the order, the dropout and LoRA's factors. [default: 0]"),
    "shard": (click.Choice(["none", "optimizer", "parameters"]), None, "What to shard. [default: planned]"),
    "tensor": (_COUNT, "N", "Devices that share each layer's work. [default: planned]"),
    "pipeline": (_COUNT, "N", "Stages, each with some of the layers. [default: planned]"),
    "context": (_COUNT, "N", "Devices that share each sequence. [default: planned]"),
    "expert": (_COUNT, "N", "Devices that share a mixture's experts. [default: planned]"),
    "shard_group": (_COUNT, "N", "Shard within groups of N replicas. [default: planned]"),
    "micro_batch": (_COUNT, "N", "Rows on each replica at a time. [default: planned]"),
    "remat": (bool, None, "Compute activations again in the backward pass. [default: planned]"),
    "resume": (bool, None, "Carry on from the model folder. [default: resume]"),
    "accept_data_change": (bool, None, "Resume although the training data has changed."),
    "save_every": (_COUNT, "N", "Steps between checkpoints. [default: a quarter of the run, or 10 minutes]"),
    "eval_every": (_COUNT, "N", "Score every N steps, as well as at the start and the end."),
    "log_steps": (_COUNT, "N", "Steps between two lines of figures. [default: 10]"),
    "peak_flops": (_POSITIVE, "X", "One device's FLOPs a second. [default: its maker's figure, or as measured]"),
}
PREDICTING: _Flags = {
    "prompt": (list, "TEXT", "A text for a language model to continue. Repeat the flag for each."),
    "max_new_tokens": (_COUNT, "N", "The longest continuation. [default: 64]"),
    "temperature": (click.FloatRange(0, 100), "X", "Above 0, sample. [default: 0, the likeliest token]"),
    "top_p": (click.FloatRange(0, 1, min_open=True), "P", "Sample from the likeliest tokens that add up to P."),
    "seed": (_SEED, "N", "Sets the samples. [default: 0]"),
    "chat": (bool, None, "Make each text a user's message. [default: if the run trained on messages]"),
}


def options(flags: _Flags) -> list[click.Parameter]:
    """An option for each, whose default is None or no values."""

    def option(name: str, kind: Any, metavar: str | None, text: str) -> click.Option:
        if kind is bool:
            return click.Option([f"{flag(name)}/--no-{flag(name)[2:]}"], default=None, help=text)
        own = {"multiple": True} if kind is list else {"type": kind}
        return click.Option([flag(name)], metavar=metavar, help=text, required="[required]" in text, **own)

    for_each = [option(name, *rest) for name, rest in flags.items()]
    for own in for_each:
        own.help = (own.help or "").removesuffix(" [required]")
    return list(for_each)


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Those that the command line has."""
    return {name: value for name, value in values.items() if value is not None and value != ()}


def model_to_prompt(model_dir: str | None, pretrained: str | None) -> str | None:
    """The name of the language model that these flags of `predict` mean. None if they mean an image classifier."""
    if model_dir:
        folder = as_path(model_dir)
        if (folder / "tokens").is_dir() and not (folder / "results.json").is_file():
            raise InputError(f"The run in {folder} has not finished, so it has no export. Run instep train lm again.")
        return next((str(own) for own in (folder / "export", folder) if (own / "config.json").is_file()), None)
    from instep.tools.hub.source import Source

    try:
        return pretrained if "model_type" in Source(pretrained or "").config else None
    except InputError:
        if (in_bucket(pretrained) or Path(os.path.expanduser(pretrained or ""))).exists():
            return None  # The classifier says what it lacks.
        raise


def work(command: str, flags: dict[str, Any]) -> None:
    """Train or predict, as one worker."""
    # KerasHub's installation brings TensorFlow, and it would spend seconds and memory on loading what is never used.
    for name in ("tensorflow", "tensorflow_text"):
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    from instep.base.adapters.hub_models import require_keras_hub

    require_keras_hub()
    if command == "train":
        from instep.tools.lm.runner import run

        run(Config(**flags))
    else:
        from instep.tools.lm.predicting import Request, continue_prompts

        continue_prompts(Request(**flags))


if __name__ == "__main__":
    work(sys.argv[1], json.loads(sys.argv[2]))
