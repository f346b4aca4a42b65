"""Order a graph's operations: in phases between collectives, and in stages between the replicas and elsewhere."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot


def phases(operations: Sequence[Operation], awaited: Callable[[Operation], Iterable[Slot]]) -> list[list[Operation]]:
    """Each phase does all the work that it can. Then its collectives leave together, and give the `awaited` values."""
    found: list[list[Operation]] = []
    ready_in: dict[Slot, int] = {}
    last_effect = 0
    for operation in operations:
        phase = max([last_effect * operation.has_effects, *(ready_in.get(slot, 0) for slot in operation.inputs)])
        last_effect = phase if operation.has_effects else last_effect
        found += [[]] * (phase == len(found))
        found[phase].append(operation)
        ready_in.update(dict.fromkeys(operation.outputs, phase))
        ready_in.update(dict.fromkeys(awaited(operation), phase + 1))
    return found


@dataclass
class Stage:
    is_outside: bool  # of the replicas
    operations: list[Operation] = field(default_factory=list)
    inputs: list[Slot] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)


def stages(
    operations: Sequence[Operation],
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    is_outside: Callable[[Operation], bool | None],
) -> list[Stage]:
    """Put each operation in the earliest stage of its kind. Where `is_outside` gives None, either kind will do."""
    found: list[Stage] = []  # the replicas have the even ones
    made_in: dict[Slot, int] = {}
    last_effect = 0
    for operation in operations:
        earliest = max([last_effect * operation.has_effects, *(made_in.get(slot, 0) for slot in operation.inputs)])
        number = earliest + (is_outside(operation) not in (None, bool(earliest % 2)))
        last_effect = number if operation.has_effects else last_effect
        found.extend(Stage(is_outside=bool(n % 2)) for n in range(len(found), number + 1))
        found[number].operations.append(operation)
        made_in.update(dict.fromkeys(operation.outputs, number))
    wanted, given = set(outputs), {*inputs, *made_in}
    for number, stage in reversed(list(enumerate(found))):
        used = dict.fromkeys(slot for operation in stage.operations for slot in operation.inputs)
        stage.inputs = [slot for slot in used if slot in given and made_in.get(slot) != number]
        stage.outputs = [slot for operation in stage.operations for slot in operation.outputs if slot in wanted]
        wanted.update(stage.inputs)
    return [stage for stage in found if stage.operations]
