"""The coordinates of a line chart. The template draws it as SVG."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

WIDTH, HEIGHT = 440, 230
LEFT, TOP, RIGHT, BOTTOM = 52, 10, 424, 194
Points = Sequence[tuple[float, float]]


class Line(NamedTuple):
    name: str
    style: str  # its classes in the template
    points: Points


class Chart(NamedTuple):
    title: str
    lines: list[Line]  # in the picture's coordinates
    across: list[tuple[float, str]]  # each tick's place and text
    up: list[tuple[float, str]]


def chart(title: str, lines: Sequence[Line], is_share: bool = False) -> Chart:
    """Values over steps. Both axes start at 0, and a value that is not finite is left out."""
    lines = [line._replace(points=[(x, y) for x, y in line.points if math.isfinite(y)]) for line in lines]
    points = [point for line in lines for point in line.points]
    last = max((x for x, _ in points), default=1)
    steps = [tick for tick in _ticks(last) if tick <= last and tick.is_integer()]
    values = _ticks(1 if is_share else max((y for _, y in points), default=0) or 1)
    across, up = _scale(last, LEFT, RIGHT), _scale(values[-1], BOTTOM, TOP)
    return Chart(
        title,
        [line._replace(points=[(across(x), up(y)) for x, y in line.points]) for line in lines if line.points],
        [(across(tick), f"{tick:,.0f}") for tick in steps],
        [(up(tick), f"{tick:.0%}" if is_share else f"{tick:,g}") for tick in values],
    )


def _ticks(largest: float) -> list[float]:
    """Round numbers from 0 to the first that is not below `largest`."""
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    gap = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 5.001)
    return [gap * count for count in range(math.ceil(largest / gap - 0.001) + 1)]


def _scale(largest: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * value / largest, 1)
