"""The options that tf.data programs give their datasets."""

import enum
from dataclasses import dataclass, field

from instep.base.errors import InputError


class AutoShardPolicy(enum.Enum):
    """How workers divide a dataset. Under all but OFF, each row goes to one of them."""

    OFF = -1
    AUTO = 0
    FILE = 1
    DATA = 2


@dataclass(slots=True)
class _Distribution:
    auto_shard_policy: AutoShardPolicy = AutoShardPolicy.AUTO


@dataclass(slots=True)
class Options:
    """For `Dataset.with_options`. A dataset keeps its order, which both values of `deterministic` allow."""

    deterministic: bool | None = None
    experimental_distribute: _Distribution = field(default_factory=_Distribution)


def check_options(options: Options) -> None:
    """Raise unless a dataset does what they ask."""
    if not isinstance(options, Options):
        raise InputError(f"with_options got {options!r}. Give an instep.data.Options().")
    policy = options.experimental_distribute.auto_shard_policy
    if policy not in (AutoShardPolicy.AUTO, AutoShardPolicy.FILE, AutoShardPolicy.DATA):
        raise InputError(
            f"auto_shard_policy is {policy}, and the workers always divide a dataset's batches. If they all read the "
            "same data, use AutoShardPolicy.DATA. If each has its own, give it to "
            "strategy.distribute_datasets_from_function."
        )
