"""Cut a list of operations into stages that take turns between the replicas and somewhere else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot


@dataclass
class Stage:
    is_outside: bool  # of the replicas
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)


def split(
    operations: Sequence[Operation],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    is_outside: Callable[[Operation], bool | None],
) -> list[Stage]:
    """Put each operation in the earliest stage of its kind. Where `is_outside` gives None, either kind will do."""
    stages: list[Stage] = []  # the replicas have the even ones
    made_in: dict[Slot, int] = {}
    last_effect = 0
    for operation in operations:
        earliest = max([last_effect * operation.has_effects, *(made_in.get(slot, 0) for slot in operation.inputs)])
        number = earliest + (is_outside(operation) not in (None, bool(earliest % 2)))
        last_effect = number if operation.has_effects else last_effect
        stages.extend(Stage(is_outside=bool(n % 2)) for n in range(len(stages), number + 1))
        stages[number].operations.append(operation)
        made_in.update(dict.fromkeys(operation.outputs, number))
    wanted, given = set(outputs), {*inputs, *made_in}
    for number, stage in reversed(list(enumerate(stages))):
        used = dict.fromkeys(slot for operation in stage.operations for slot in operation.inputs)
        stage.inputs = [slot for slot in used if slot in given and made_in.get(slot) != number]
        stage.outputs = [slot for operation in stage.operations for slot in operation.outputs if slot in wanted]
        wanted.update(stage.inputs)
    return [stage for stage in stages if stage.operations]
