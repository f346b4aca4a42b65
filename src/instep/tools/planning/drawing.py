"""Draw an option's mesh and its pipeline's schedule as text."""

import math
import string
from collections.abc import Sequence

from instep.engine.pipeline.schedule import one_forward_one_backward
from instep.state.mesh import AXIS
from instep.state.parallelism import SHARD_AXIS
from instep.tools.planning import report
from instep.tools.planning.options import Option

_MOST_ITEMS, _MOST_TICKS = 4, 96


def draw(option: Option, devices_per_host: int) -> list[str]:
    """Nothing for plain replicas."""
    if not option.parallelism.model_axes and not option.parallelism.shard_group:
        return []
    lines = ["", *_axes(option, devices_per_host), "", *_devices(option)]
    return [*lines, "", *_schedule(option)] if option.parallelism.pipeline > 1 else lines


def _axes(option: Option, devices_per_host: int) -> list[str]:
    axes, rows = option.parallelism.axes_for(option.devices), [["Axis", "length", "a device sends", "over"]]
    if SHARD_AXIS in axes:
        axes[AXIS] *= axes.pop(SHARD_AXIS)
    for number, (axis, length) in enumerate(axes.items()):
        span = math.prod(list(axes.values())[number:])
        is_near = option.devices <= devices_per_host or not devices_per_host % span
        link = "the link within a host" if is_near else "the network"
        rows += [[axis, str(length), report.size(option.traffic[axis]), link]] * (length > 1)
    return report.columns(rows)


def _devices(option: Option) -> list[str]:
    stages = option.parallelism.pipeline
    each, size = option.devices // stages, option.parallelism.replica_size // stages

    def replica(first: int) -> str:
        return f"[{first}]" if size == 1 else f"[{first}-{first + size - 1}]"

    rows = [" ".join(_elided(list(map(replica, range(n * each, (n + 1) * each, size))))) for n in range(stages)]
    return ["The devices, with a pair of brackets for each replica:", *_by_stage(rows)]


def _schedule(option: Option) -> list[str]:
    """A backward pass takes twice as long as a forward pass."""
    stages = option.parallelism.pipeline
    rows, ends = [""] * stages, dict[tuple[int, int], int]()
    for task, number in one_forward_one_backward(range(2 * stages - 1), option.micro_batches):
        stage, forward, backward = min(task, 2 * stages - 2 - task), task < stages, task >= stages - 1
        marks = string.digits[number % 10] * forward + 2 * string.ascii_lowercase[number % 10] * backward
        rows[stage] = rows[stage].ljust(ends.get((task - 1, number), 0), ".") + marks
        ends[task, number] = len(rows[stage])
    half, width = _MOST_TICKS // 2, len(rows[0])
    rows = [row.ljust(width, ".") for row in rows]
    rows = [f"{row[:half]} ~ {row[-half:]}" if width > _MOST_TICKS else row for row in rows]
    idle = f"{option.idle_seconds / option.step_seconds:.0%} of a step idle"
    title = f"{option.micro_batches} micro-batch(es), forward as digits and backward as letters, with {idle}:"
    return [title, *_by_stage(rows)]


def _by_stage(rows: Sequence[str]) -> list[str]:
    width = len(str(len(rows) - 1))
    return [
        f"  {row}" for row in _elided([f"stage {n:<{width}}  " * (len(rows) > 1) + row for n, row in enumerate(rows)])
    ]


def _elided(items: list[str]) -> list[str]:
    return items if len(items) <= _MOST_ITEMS else [*items[: _MOST_ITEMS - 1], "...", items[-1]]
