"""The programs of a pipeline's stages, and their calls."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.graph import Custom


@dataclass(eq=False)
class Task:
    """What becomes one program. It may write over the inputs that it `reuses`."""

    stage: int
    operations: list[Operation]
    inputs: list[Slot] = dataclasses.field(default_factory=list)
    outputs: list[Slot] = dataclasses.field(default_factory=list)
    reuses: Collection[Slot] = ()


class Run(NamedTuple):
    """One call of a task."""

    task: Task
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass(eq=False, slots=True)
class Loop(Custom):
    """All of the micro-batches' runs, in order, as one operation of the step."""

    runs: list[Run]
