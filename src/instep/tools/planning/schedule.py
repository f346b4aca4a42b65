"""Order a device's tasks as XLA does, and find when each buffer is alive."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Slot


@dataclass(eq=False)
class Buffer:
    """Memory on one device, whose size follows from that of a value and from the settings."""

    like: Slot
    size: float  # of the whole value
    has_rows: bool = False
    is_shard: bool = False
    is_state: bool = False  # a variable or an argument, and so no temporary
    over: "Buffer | None" = None  # the one whose memory it takes, as a running total does


@dataclass(eq=False)
class Task:
    """A kernel or a collective."""

    reads: list[Buffer]
    writes: list[Buffer]
    in_turns: bool = False  # whether it runs for each micro-batch
    overwrites: bool = False  # an input that it is the last to read
    is_on_rows: bool = False  # a kernel of the forward or the backward pass
    is_backward_product: bool = False
    follows: list[Buffer] = field(default_factory=list)  # what it waits for without reading it


def ordered(tasks: Sequence[Task], outputs: Iterable[Buffer], platform: str) -> list[Task]:
    """Those that the outputs need."""
    makers = {buffer: task for task in tasks for buffer in task.writes}
    needs = {
        task: list(dict.fromkeys(makers[own] for own in (*task.reads, *task.follows) if own in makers))
        for task in tasks
    }
    last = [*dict.fromkeys(makers[own] for own in outputs if own in makers)]
    needed = _post_order(last, needs.__getitem__)
    return _depth_first(needed, last, needs) if platform == "cpu" else _frugal(needed, tasks, needs)


def _frugal(needed: Sequence[Task], tasks: Sequence[Task], needs: Mapping[Task, list[Task]]) -> list[Task]:
    """For an accelerator, XLA seeks the least memory: what frees some runs early, and what takes some runs late."""
    places = {task: place for place, task in enumerate(tasks) if task.is_on_rows}
    for task in (task for task in needed if task not in places):
        if earlier := [places[own] for own in needs[task] if own in places and not task.follows]:
            places[task] = max(earlier)
    return _post_order(sorted(filter(places.__contains__, needed), key=places.__getitem__), needs.__getitem__)


def _depth_first(needed: Sequence[Task], last: list[Task], needs: Mapping[Task, list[Task]]) -> list[Task]:
    """For the CPU, it goes back from the outputs, and takes the operand with the longest history first."""
    history: dict[Task, float] = {}
    so_far = 0.0
    for task in needed:
        so_far += (size := 1 + sum(buffer.size for buffer in task.writes))
        history[task] = min(size + sum(map(history.__getitem__, needs[task])), so_far)

    def longest_first(own: list[Task]) -> list[Task]:
        return sorted(own, key=history.__getitem__, reverse=True)

    return _post_order(longest_first(last), lambda task: longest_first(needs[task]))


def with_loop(order: Sequence[Task]) -> tuple[list[Task], range]:
    """What the turns need comes before them all, and the rest after."""
    needed: set[Buffer] = set()
    early: set[Task] = set()
    for task in reversed(order):
        if task.in_turns or not needed.isdisjoint(task.writes):
            needed.update(task.reads, task.follows)
            early.add(task)
    made: set[Buffer] = set()
    before, inside, after = list[Task](), list[Task](), list[Task]()
    for task in order:
        is_inside = task in early and (task.in_turns or not made.isdisjoint(task.reads))
        made.update(task.writes if is_inside else ())
        (inside if is_inside else before if task in early else after).append(task)
    return [*before, *inside, *after], range(len(before), len(before) + len(inside))


def lifetimes(order: Sequence[Task], loop: range) -> dict[Buffer, tuple[int, int]]:
    """Each temporary's first and last task. What a turn of the `loop` reads from outside lasts through all turns."""
    spans: dict[Buffer, tuple[int, int]] = {}
    for index, task in enumerate(order):
        for buffer in (*task.writes, *task.reads):
            if not buffer.is_state:
                first = spans.get(buffer, (index,))[0]
                spans[buffer] = first, loop[-1] if index in loop and first not in loop else index
    for index, task in enumerate(order):
        for result in task.writes[: task.overwrites and not task.writes[0].is_state]:
            alike = (b for b in task.reads if (b.size, b.is_shard) == (result.size, result.is_shard) and b in spans)
            if (old := next((buffer for buffer in alike if spans[buffer][1] == index), None)) is not None:
                spans[old] = spans[old][0], index - 1
    for total in [buffer for buffer in spans if buffer.over is not None]:
        spans[total] = spans.pop(total.over)[0], spans[total][1]  # type: ignore[arg-type]
    return spans


def _post_order(last: Sequence[Task], needs: Callable[[Task], list[Task]]) -> list[Task]:
    order, seen = [], set()
    pending = [(task, False) for task in reversed(last)]
    while pending:
        task, is_ready = pending.pop()
        if is_ready:
            order.append(task)
        elif task not in seen:
            seen.add(task)
            pending.append((task, True))
            pending += [(own, False) for own in reversed(needs(task)) if own not in seen]
    return order
