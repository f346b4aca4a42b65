"""The flags of `instep train lm`, checked without loading JAX."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.base.storage import AnyPath, as_path, in_bucket
from instep.tools.zoo.config import flag

PARALLELISM = ("shard", "tensor", "pipeline", "context", "expert", "shard_group", "micro_batch", "remat")
USUAL_LENGTH = 1024


@dataclass(frozen=True)
class Config:
    """None means that the default depends on the model, the data or the devices."""

    pretrained: str
    data: list[str]
    model_dir: str = "runs/lm"
    eval_data: list[str] = dataclasses.field(default_factory=list)
    eval_share: float | None = None
    documents: str | None = None
    split_long: bool = False
    chat_template: str | None = None
    sequence_length: int | None = None
    batch_size: int = 8
    train_steps: int | None = None
    train_epochs: int | None = None
    learning_rate: float | None = None
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    dropout: float | None = None
    lora_rank: int | None = None
    dtype: str = "fp32"
    export_dtype: str = "fp32"
    seed: int = 0
    shard: str | None = None
    tensor: int | None = None
    pipeline: int | None = None
    context: int | None = None
    expert: int | None = None
    shard_group: int | None = None
    micro_batch: int | None = None
    remat: bool | None = None
    resume: bool = True
    accept_data_change: bool = False
    save_every: int | None = None
    eval_every: int | None = None
    log_steps: int = 10
    peak_flops: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise InputError(f"{flag(name)} is {value}. Give a finite number.")
        if self.eval_data and self.eval_share is not None:
            raise InputError("--eval-share does not go with --eval-data. Leave one of them out.")
        source = in_bucket(self.pretrained) or Path(os.path.expanduser(self.pretrained))
        if source.resolve() == (self.model_folder / "export").resolve():
            raise InputError(
                f"--pretrained {self.pretrained} is what this run would replace at its end. Give another --model-dir."
            )

    @property
    def model_folder(self) -> AnyPath:
        """`model_dir`."""
        return as_path(self.model_dir)

    @property
    def peak_rate(self) -> float:
        """`learning_rate`, or the usual one."""
        return self.learning_rate or (5e-4 if self.lora_rank else 5e-5)

    @property
    def parallelism(self) -> dict[str, Any]:
        """The options of `create_strategy` that the flags fix."""
        return {name: getattr(self, name) for name in PARALLELISM if getattr(self, name) is not None}

    def steps(self, batches: int) -> int:
        """The run's steps, if an epoch has so many batches."""
        limits = [self.train_steps, self.train_epochs and self.train_epochs * batches]
        return min(filter(None, limits), default=batches)

    def warmup(self, steps: int) -> int:
        """The steps in which the learning rate rises."""
        if self.warmup_steps is not None and self.warmup_steps >= steps:
            raise InputError(f"--warmup-steps is {self.warmup_steps}, and the run has {steps} step(s). Give fewer.")
        return min(math.ceil(steps / 20), steps - 1) if self.warmup_steps is None else self.warmup_steps
