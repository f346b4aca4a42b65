"""A `Config` from a command line, in the Model Garden's spellings as well as in the usual ones."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.tools.zoo.config import CHOICES, Config, flag

import click

# The type, the value's name and the help of each field. Config holds the defaults and checks the values.
_FLAGS: dict[str, tuple[type, str, str]] = {
    "data_dir": (str, "DIR", "The data's folder, or CIFAR-10's archive. [default: download, except for imagenet]"),
    "model_dir": (str, "DIR", "Where the results go, also s3:// or gs://. [default: runs/RECIPE]"),
    "train_epochs": (int, "N", "The schedule's length. [default: digits 30, mnist 5, cifar10 182, imagenet 90]"),
    "train_steps": (int, "N", "Stop after N steps."),
    "batch_size": (int, "N", "Rows a step, over all replicas. [default: 64, cifar10 128, imagenet 32]"),
    "learning_rate": (float, "RATE", "The schedule's peak. [default: the recipe's, scaled to the batch]"),
    "seed": (int, "N", "Sets the weights, the order, the augmentation and the dropout. [default: 0]"),
    "resnet_size": (int, "N", "The ResNet's layers. [default: cifar10 56, imagenet 50]"),
    "pretrained": (str, "NAME", "For imagenet: start from a timm ResNet on Hugging Face, or in a folder."),
    "epochs_between_evals": (int, "N", "Score every N epochs, and at the end. [default: 1, cifar10 10]"),
    "skip_eval": (bool, "", "Never score the test split."),
    "use_synthetic_data": (bool, "", "Train on random images, and read no files."),
    "datasets_num_private_threads": (int, "N", "Threads that decode images. [default: the worker's cores]"),
    "resume": (bool, "", "Carry on from the model folder. [default: resume]"),
    "accept_data_change": (bool, "", "Resume although the training data has changed."),
    "save_every": (int, "N", "Steps between checkpoints. [default: each epoch]"),
    "distribution_strategy": (str, "NAME", "[default: auto]"),
    "num_gpus": (int, "N", "GPUs for each worker. 0 is the CPU, and -1 is all. [default: whatever is there]"),
    "tpu": (str, "local", "Train on this machine's TPU."),
    "worker_hosts": (str, "HOST:PORT,...", "The workers, if you start each one yourself."),
    "task_index": (int, "N", "This worker's place in --worker-hosts."),
    "all_reduce_alg": (str, "NAME", "The transport that you expect. XLA chooses it."),
    "num_packs": (int, "N", "Under mirrored, the buffers in which gradients are added up. [default: 1]"),
    "dtype": (str, "NAME", "The type of the computation. Weights stay fp32. [default: fp32]"),
    "loss_scale": (str, "N", "For fp16: a number, or dynamic. [default: dynamic]"),
    "data_format": (str, "NAME", "The layout inside the model. [default: channels_last]"),
    "enable_xla": (bool, "", "Compile the steps, as always."),
    "enable_eager": (bool, "", "Run Python outside the steps at once, as always."),
    "run_eagerly": (bool, "", "Run each step one op at a time."),
    "steps_per_loop": (int, "N", "Steps between two calls of the callbacks. [default: 1]"),
    "log_steps": (int, "N", "Steps between two lines of figures. [default: 100]"),
    "enable_tensorboard": (bool, "", "Write TensorBoard events in the model folder."),
    "enable_checkpoint_and_export": (bool, "", "Also keep the weights of each epoch."),
    "profile": (bool, "", "Time some early steps, and write their trace in the model folder."),
    "pruning_method": (str, "NAME", "Prune the kernels while training."),
    "pruning_initial_sparsity": (float, "SHARE", "[default: 0]"),
    "pruning_final_sparsity": (float, "SHARE", "[default: 0.5]"),
    "pruning_begin_step": (int, "N", "[default: 0]"),
    "pruning_end_step": (int, "N", "[default: 100000]"),
    "pruning_frequency": (int, "N", "Steps between two prunings. [default: 100]"),
}
_SHORT = {
    "ara": "all_reduce_alg",
    "bs": "batch_size",
    "dd": "data_dir",
    "df": "data_format",
    "ds": "distribution_strategy",
    "dt": "dtype",
    "ebe": "epochs_between_evals",
    "ls": "loss_scale",
    "md": "model_dir",
    "ng": "num_gpus",
    "rs": "resnet_size",
    "synth": "use_synthetic_data",
    "te": "train_epochs",
}
# The Garden's flags that tune TensorFlow and leave the results alone. Each gets a line that says so.
_IDLE: dict[str, type] = {
    **dict.fromkeys(("fp16_implementation", "per_gpu_thread_count", "tf_gpu_thread_mode"), str),
    **dict.fromkeys(("batchnorm_spatial_persistent", "download", "enable_get_next_as_optional"), bool),
    **dict.fromkeys(("explicit_gpu_placement", "report_accuracy_metrics", "set_learning_phase_to_train"), bool),
    **dict.fromkeys(("single_l2_loss_op", "tf_data_experimental_slack", "training_dataset_cache"), bool),
    **dict.fromkeys(("use_tensor_lr", "use_tf_function", "use_tf_while_loop"), bool),
}
_TRUTHS = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)


class Command(click.Command):
    """A command that also takes -some_flag, --some_flag, --nosome_flag, and true or false after a switch."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._respelled(args)))

    def _respelled(self, args: Sequence[str]) -> Iterator[str]:
        options = {name: own for own in self.params if isinstance(own, click.Option) for name in own.opts}
        switches = {name for name, option in options.items() if option.secondary_opts}
        rest = list(args)
        while rest:
            word = rest.pop(0)
            if word == "--":
                yield from (word, *rest)
                return
            if word in ("-", "-h") or not word.startswith("-"):
                yield word
                continue
            spelled, equals, value = word.lstrip("-").partition("=")
            name = flag(_SHORT.get(spelled, spelled))
            negated = "--" + name.removeprefix("--no").lstrip("-")
            if name in switches:
                value = value if equals else rest.pop(0) if rest and rest[0].lower() in _TRUTHS else "true"
                if value.lower() not in _TRUTHS:
                    raise InputError(f"{name} is {value!r}. Give true or false, or the flag alone.")
                yield name if _TRUTHS[value.lower()] else f"--no-{name[2:]}"
            elif name.startswith("--no") and negated in switches:
                yield f"--no-{negated[2:]}{equals}{value}"
            elif name not in options or options[name].is_flag:
                yield name + equals + value
            elif not (equals or rest):
                yield name
            else:
                value = value if equals else rest.pop(0)
                if not equals and value.startswith("--"):
                    raise InputError(f"{name} has no value before {value}. Give one, or leave it out.")
                if value or options[name].required:  # Empty text means the default.
                    yield f"{name}={value}"


def options() -> list[click.Parameter]:
    """An option for each field of `Config` but the recipe."""

    def option(name: str, kind: type, metavar: str = "", text: str | None = None) -> click.Option:
        if kind is bool:
            return click.Option([f"{flag(name)}/--no-{flag(name)[2:]}"], default=None, help=text, hidden=not text)
        text = f"{', '.join(CHOICES[name])}. {text}" if name in CHOICES else text
        return click.Option([flag(name)], type=kind, metavar=metavar, help=text, hidden=not text)

    return [*(option(name, *rest) for name, rest in _FLAGS.items()), *(option(*idle) for idle in _IDLE.items())]


def to_config(recipe: str, values: dict[str, Any]) -> Config:
    """The settings, from the values of `options`."""
    config = Config(recipe, **{name: values[name] for name in _FLAGS})
    for name in _IDLE:
        if values[name] is not None:
            print(f"instep: {flag(name)} is the Model Garden's, and has no effect here.", file=sys.stderr)
    return config


def parse(recipe: str, args: Sequence[str]) -> Config:
    """The settings that `instep train RECIPE ARGS` has in one process."""
    try:
        return to_config(recipe, Command("train", params=options()).make_context("train", list(args)).params)
    except click.UsageError as error:
        raise InputError(error.format_message()) from None
