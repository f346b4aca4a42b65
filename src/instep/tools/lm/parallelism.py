"""Choose how a run divides its model and its steps."""

from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.tools.hub.families import Architecture
from instep.tools.hub.source import Source
from instep.tools.lm.config import Config

import jax


class Choice(NamedTuple):
    """`settings` are options of `create_strategy`."""

    settings: dict[str, Any]
    least_seconds: float | None  # of a step, at the devices' peak FLOPs

    def describe(self) -> str:
        """A line for the user."""
        return f"Parallelism: {self.settings}"


def check(config: Config, architecture: Architecture) -> None:
    """Refuse flags that do not go with the model."""
    for heads, kind in ((architecture.heads, "attention"), (architecture.key_value_heads, "key and value")):
        if heads % (tensor := config.tensor or 1):
            sizes = [str(n) for n in range(1, heads + 1) if not architecture.key_value_heads % n]
            raise InputError(
                f"--tensor is {tensor}, and the {heads} {kind} heads of {config.pretrained} are {heads // tensor} x "
                f"{tensor} + {heads % tensor}. Each device takes whole heads, so use one of: {', '.join(sizes)}."
            )


def choose(config: Config, source: Source, length: int, workers: ProcessGroup) -> Choice:
    """The same on all workers."""
    return Choice({"shard": "parameters" if jax.device_count() > 1 else "none"} | config.parallelism, None)
