"""The settings of a run, checked without loading JAX."""

import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.storage import AnyPath, as_path


class Defaults(NamedTuple):
    train_epochs: int
    batch_size: int
    epochs_between_evals: int = 1
    resnet_size: int | None = None


RECIPES = {
    "digits": Defaults(30, 64),
    "mnist": Defaults(5, 64),
    "cifar10": Defaults(182, 128, epochs_between_evals=10, resnet_size=56),
    "imagenet": Defaults(90, 32, resnet_size=50),
}
FINE_TUNING_EPOCHS = 10
IMAGENET_SIZES = (18, 34, 50, 101, 152, 200)
STRATEGIES = (
    *("auto", "off", "default", "one_device", "mirrored", "multi_worker_mirrored"),
    *("central_storage", "parameter_server", "tpu"),
)
CHOICES = {
    "distribution_strategy": STRATEGIES,
    "all_reduce_alg": ("nccl", "hierarchical_copy", "ring"),
    "dtype": ("fp32", "fp16", "bf16"),
    "data_format": ("channels_last", "channels_first"),
    "pruning_method": ("polynomial_decay",),
}
PRUNING = ("initial_sparsity", "final_sparsity", "begin_step", "end_step", "frequency")
_LEAST = {
    **dict.fromkeys(("train_epochs", "train_steps", "batch_size", "save_every", "epochs_between_evals"), 1),
    **dict.fromkeys(("steps_per_loop", "log_steps", "pruning_frequency", "datasets_num_private_threads"), 1),
    **dict.fromkeys(("num_packs", "pruning_begin_step", "pruning_end_step"), 0),
    **dict.fromkeys(("num_gpus", "task_index"), -1),
    "resnet_size": 8,
}
_Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Config:
    """The flags of `instep train`. None, or empty text, means the default."""

    recipe: str
    data_dir: _Folder = None
    model_dir: _Folder = None
    train_epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    distribution_strategy: str = "auto"
    resume: bool = True
    accept_data_change: bool = False
    save_every: int | None = None
    _: dataclasses.KW_ONLY
    train_steps: int | None = None
    epochs_between_evals: int | None = None
    skip_eval: bool = False
    use_synthetic_data: bool = False
    datasets_num_private_threads: int | None = None
    resnet_size: int | None = None
    pretrained: _Folder = None
    learning_rate: float | None = None
    num_gpus: int | None = None
    tpu: str | None = None
    worker_hosts: str | None = None
    task_index: int = -1
    all_reduce_alg: str | None = None
    num_packs: int = 1
    dtype: str = "fp32"
    loss_scale: float | str | None = None
    data_format: str = "channels_last"
    enable_xla: bool | None = None
    enable_eager: bool | None = None
    run_eagerly: bool = False
    steps_per_loop: int = 1
    log_steps: int = 100
    enable_tensorboard: bool = False
    enable_checkpoint_and_export: bool = False
    profile: bool = False
    pruning_method: str | None = None
    pruning_initial_sparsity: float = 0.0
    pruning_final_sparsity: float = 0.5
    pruning_begin_step: int = 0
    pruning_end_step: int = 100_000
    pruning_frequency: int = 100

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise InputError(f"There is no recipe {self.recipe!r}. Use one of: {', '.join(RECIPES)}.")
        for field in dataclasses.fields(self)[1:]:
            object.__setattr__(self, field.name, _checked(field, getattr(self, field.name)))
        object.__setattr__(self, "seed", whole_number("--seed", self.seed, 0, 2**32 - 1))
        if self.data_dir and self.recipe == "digits" and not self.use_synthetic_data:
            raise InputError("digits ships with instep and reads no --data-dir. Leave it out, or train mnist.")
        for folder in filter(None, (self.model_dir, self.data_dir)):
            as_path(folder)
        self._check_model()
        self._check_pruning()

    @property
    def epochs(self) -> int:
        """The length of the schedule: `train_epochs`, or the recipe's."""
        if self.use_synthetic_data and not self.train_steps:
            return self.train_epochs or 1
        return self.train_epochs or (FINE_TUNING_EPOCHS if self.pretrained else RECIPES[self.recipe].train_epochs)

    @property
    def rows_per_step(self) -> int:
        """`batch_size`, or the recipe's."""
        return self.batch_size or RECIPES[self.recipe].batch_size

    @property
    def model_folder(self) -> AnyPath:
        """`model_dir`, or runs/RECIPE."""
        return as_path(self.model_dir or f"runs/{self.recipe}")

    @property
    def pruning(self) -> dict[str, Any] | None:
        """The arguments of `instep.callbacks.Pruning`."""
        return {name: getattr(self, f"pruning_{name}") for name in PRUNING} if self.pruning_method else None

    def steps(self, batches: int) -> int:
        """The run's steps, if an epoch has so many batches."""
        if self.train_steps and not self.train_epochs:
            return self.train_steps
        return min(self.epochs * batches, self.train_steps or self.epochs * batches)

    def given(self, names: Sequence[str]) -> list[str]:
        """The flags among these fields that do not have their defaults."""
        fields = {field.name: field.default for field in dataclasses.fields(self)}
        return [flag(name) for name in names if getattr(self, name) != fields[name]]

    def notices(self) -> Iterator[str]:
        """A line for each flag that does not do what it did in the Model Garden, whatever the devices."""
        if self.train_steps and (self.train_epochs or 1) > 1:
            yield "--train-steps ends the run if it comes before --train-epochs. The Model Garden ignored it there."
        if self.enable_xla is False and not self.run_eagerly:
            yield "--enable-xla false has no effect: XLA compiles every step. --run-eagerly runs one op at a time."
        if self.enable_xla and self.run_eagerly:
            yield "--enable-xla has no effect with --run-eagerly, which compiles no step."
        if self.enable_eager is False:
            yield "--enable-eager false has no effect: there is no graph mode, and steps are compiled anyway."
        idle = {
            "without --dtype fp16": (self.dtype != "fp16", ["loss_scale"]),
            "without --pruning-method": (not self.pruning_method, [f"pruning_{name}" for name in PRUNING]),
            "without --worker-hosts": (not self.worker_hosts, ["task_index"]),
            "with --use-synthetic-data": (self.use_synthetic_data, ["data_dir"]),
            "with --skip-eval": (self.skip_eval, ["epochs_between_evals"]),
        }
        for reason, (holds, names) in idle.items():
            yield from (f"{name} has no effect {reason}." for name in self.given(names) if holds)

    def _check_model(self) -> None:
        size = self.resnet_size
        if size and RECIPES[self.recipe].resnet_size is None:
            raise InputError(f"{self.recipe} trains no ResNet. Leave out --resnet-size, or train cifar10 or imagenet.")
        if size and self.recipe == "cifar10" and size % 6 != 2:
            raise InputError(f"--resnet-size is {size}, and cifar10 has 6n + 2 layers. Use 20, 32, 56 or the like.")
        if size and self.recipe == "imagenet" and size not in IMAGENET_SIZES:
            raise InputError(f"--resnet-size is {size}. For imagenet, use one of {IMAGENET_SIZES}.")
        if self.pretrained and self.recipe != "imagenet":
            raise InputError(f"{self.recipe} takes no --pretrained. Train imagenet on folders of images to fine-tune.")
        if self.learning_rate is not None and not _is_positive(self.learning_rate):
            raise InputError(f"--learning-rate is {self.learning_rate!r}. Give a number above 0.")
        if self.loss_scale not in (None, "dynamic") and not _is_positive(self.loss_scale):
            raise InputError(f'--loss-scale is {self.loss_scale!r}. Give a number above 0, or "dynamic".')

    def _check_pruning(self) -> None:
        first, last = self.pruning_initial_sparsity, self.pruning_final_sparsity
        if not (isinstance(first, int | float) and isinstance(last, int | float) and 0 <= first <= last < 1):
            raise InputError(
                f"--pruning-initial-sparsity is {first!r} and --pruning-final-sparsity is {last!r}. Give shares with "
                "0 <= initial <= final < 1."
            )
        if self.pruning_end_step < self.pruning_begin_step:
            raise InputError(
                f"--pruning-end-step is {self.pruning_end_step}, before --pruning-begin-step. Give "
                f"{self.pruning_begin_step} or more."
            )


def flag(name: str) -> str:
    """The flag for a field."""
    return "--" + name.replace("_", "-")


def _checked(field: dataclasses.Field[Any], value: Any) -> Any:
    name = field.name
    if value is None or value == "":
        return field.default
    if name in _LEAST:
        return whole_number(flag(name), value, _LEAST[name])
    if field.type in (bool, bool | None) and not isinstance(value, bool):
        raise InputError(f"{flag(name)} is {value!r}. Give True or False.")
    if name not in CHOICES:
        return value.lower() if name == "loss_scale" and isinstance(value, str) else value
    choice = str(value).lower().replace("-", "_")
    if choice not in CHOICES[name]:
        raise InputError(f"{flag(name)} {value} is not a choice. Use one of: {', '.join(CHOICES[name])}.")
    return choice


def _is_positive(value: Any) -> bool:
    try:
        return 0 < float(value) < math.inf
    except (TypeError, ValueError):
        return False
