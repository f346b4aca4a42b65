"""The settings of a run, checked without loading JAX."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from instep.errors import InputError


class Defaults(NamedTuple):
    train_epochs: int
    batch_size: int


RECIPES = {"digits": Defaults(30, 64), "mnist": Defaults(5, 64)}
STRATEGIES = ("auto", "off", "default", "one_device", "mirrored", "multi_worker_mirrored", "central_storage", "tpu")


@dataclass(frozen=True)
class Config:
    """The flags of `instep train`. None, or an empty folder name, means the recipe's default."""

    recipe: str
    data_dir: str | os.PathLike[str] | None = None
    model_dir: str | os.PathLike[str] | None = None
    train_epochs: int | None = None
    batch_size: int | None = None
    seed: int = 0
    distribution_strategy: str = "auto"
    resume: bool = True
    save_every: int | None = None

    def __post_init__(self) -> None:
        if self.recipe not in RECIPES:
            raise InputError(f"There is no recipe {self.recipe!r}. Use one of: {', '.join(RECIPES)}.")
        counts = {"--train-epochs": self.train_epochs, "--batch-size": self.batch_size, "--save-every": self.save_every}
        for flag, value in counts.items():
            if value is not None and not (isinstance(value, int) and value >= 1):
                raise InputError(f"{flag} is {value!r}. Give a whole number, 1 or more.")
        if not (isinstance(self.seed, int) and 0 <= self.seed < 2**32):
            raise InputError(f"--seed is {self.seed!r}. Give a whole number from 0 to {2**32 - 1}.")
        if self.data_dir and self.recipe == "digits":
            raise InputError("digits ships with instep and reads no --data-dir. Leave it out, or train mnist.")

    @property
    def epochs(self) -> int:
        """`train_epochs`, or the recipe's."""
        return self.train_epochs or RECIPES[self.recipe].train_epochs

    @property
    def rows_per_step(self) -> int:
        """`batch_size`, or the recipe's."""
        return self.batch_size or RECIPES[self.recipe].batch_size

    @property
    def model_folder(self) -> Path:
        """`model_dir`, or runs/RECIPE."""
        return Path(os.path.expanduser(self.model_dir or f"runs/{self.recipe}"))
