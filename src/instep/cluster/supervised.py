"""What the launcher has told this worker, and the way to answer. A process that has no launcher keeps the defaults."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any


@dataclasses.dataclass
class Terms:
    """Those of one start of the workers."""

    launch: str = ""  # the same in each start
    start: int = 0
    seed: str = ""  # for the global random generators, so that each start draws alike
    hosts: Sequence[int] = ()  # each worker's
    may_restart: bool = False
    is_elastic: bool = False
    stall_timeout: float = 0.0
    snapshot_every: int | None = 0  # steps. 0 is never, and None leaves it to their cost.
    compares: bool = True  # whether copies of the state must be equal bit for bit
    folder: str = ""  # for the checkpoints of a script that keeps none
    shares_folder: bool = False  # whether all hosts see that
    events: Sequence[Sequence[Any]] = ()  # the job's timeline so far
    # Files that the launcher holds, and so outlive this process.
    slots: Sequence[str] = ()  # in memory
    archive: str = ""  # on the disk
    inherited: Sequence[str] = ()  # those of this host's earlier workers


@dataclasses.dataclass
class Wishes:
    """What the launcher wants of the workers at their next meeting."""

    hands_over: bool = False
    saves: bool = False  # a checkpoint too
    leaves: bool = False  # this worker, and its host with it


terms, wishes = Terms(), Wishes()
tell: Callable[..., None] = lambda **fields: None  # noqa: E731 - It sets fields of this worker's `Status`.
