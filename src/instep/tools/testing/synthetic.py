"""Run a recipe from its flags, on random images, as the Model Garden's tests did."""

import dataclasses
import os
import shlex
import tempfile
from collections.abc import Sequence
from typing import Any


def run_synthetic(
    recipe: str,
    tmp_root: str | os.PathLike[str] | None = None,
    extra_flags: str | Sequence[str] | None = None,
    synth: bool = True,
    train_epochs: int | None = 1,
    epochs_between_evals: int | None = None,
) -> dict[str, Any]:
    """Train in this process, and return the content of result.json.

    Args:
        recipe: Such as "cifar10".
        tmp_root: Where the model folder is made, and deleted afterwards. A `-model_dir` among the flags is kept.
        extra_flags: Flags of `instep train`, in any spelling. They win over the other arguments.
        synth: False reads real data.
        train_epochs: None leaves it to the recipe.
        epochs_between_evals: Likewise.
    """
    from instep.tools.zoo import flags, runner

    given = {"use_synthetic_data": synth, "train_epochs": train_epochs, "epochs_between_evals": epochs_between_evals}
    extra = shlex.split(extra_flags) if isinstance(extra_flags, str) else map(str, extra_flags or ())
    config = flags.parse(recipe, [*(f"--{name}={value}" for name, value in given.items() if value is not None), *extra])
    with tempfile.TemporaryDirectory(dir=tmp_root) as folder:
        return runner.run(dataclasses.replace(config, model_dir=config.model_dir or folder))
