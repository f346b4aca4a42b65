"""Name a worker that stays much slower than the others.

A slow host shows in how long the others wait for it. A slow device does not, since they wait inside the step. So the
workers race on a product of matrices now and then, and whenever the job has slowed down.
"""

import math
import statistics
import time
from collections.abc import Sequence

from instep.cluster import progress, supervised
from instep.cluster.process_group import ProcessGroup

import jax
import numpy as np

_CHECK_SECONDS, _CHECKS = 2.0, 3  # It must be slow in so many checks in a row.
_LONGEST_WAIT = 0.5  # of the time
_RACE_SECONDS, _SLOWEST = 0.1, 3.0  # The last is over the time of the others.
_SLOWDOWN, _BETWEEN_RACES = 1.5, {True: 15.0, False: 120.0}  # seconds, by whether steps take so much longer than before


class Stragglers:
    """All workers call it at the same meetings, and come to the same verdict."""

    def __init__(self, workers: ProcessGroup) -> None:
        self._workers = workers
        self._last: Sequence[Sequence[float]] = ()
        self._suspect, self._strikes, self._has_lost_race = -1, 0, False
        self._best, self._raced = math.inf, -math.inf

    @staticmethod
    def own_times() -> list[float]:
        """What this worker tells the others."""
        return [time.monotonic(), progress.now.step, progress.now.reading - progress.now.waited]

    def hear(self, times: Sequence[Sequence[float]]) -> None:
        last = self._last = self._last or times
        seconds, steps = (now - before for now, before in zip(times[0][:2], last[0], strict=False))
        if seconds < _CHECK_SECONDS or not steps or self._strikes == _CHECKS:
            return
        self._last, self._best = times, min(self._best, seconds / steps)
        late, lag, usual = _highest([now[2] - before[2] for now, before in zip(times, last, strict=True)])
        if (share := min((lag - usual) / seconds, 1)) > _LONGEST_WAIT:
            return self._strike(late, f"the others wait {share:.0%} of the time for its input or its Python")
        has_slowed = seconds / steps > _SLOWDOWN * self._best
        if self._has_lost_race or times[0][0] - self._raced > _BETWEEN_RACES[has_slowed]:
            late, cost, usual = _highest(self._workers.gather("a race between the workers", _race()))
            self._raced, self._has_lost_race = times[0][0], cost > _SLOWEST * usual
            if self._has_lost_race:
                return self._strike(late, f"its device takes {cost / usual:.1f} times as long to multiply matrices")
            self._best = seconds / steps
        self._strikes = 0

    def _strike(self, rank: int, cause: str) -> None:
        self._suspect, self._strikes = rank, 1 + self._strikes * (rank == self._suspect)
        if self._strikes == _CHECKS:
            supervised.tell(slow=[rank, f"is much slower than the rest: {cause}."])


def _highest(values: Sequence[float]) -> tuple[int, float, float]:
    """Its rank, its value, and the median of the others."""
    rank = values.index(max(values))
    return rank, values[rank], statistics.median([*values[:rank], *values[rank + 1 :]])


@jax.jit
def _square(matrix: jax.Array) -> jax.Array:
    return matrix @ matrix


def _race() -> float:
    """The seconds for one product on each of this worker's devices."""
    side = 256 if jax.default_backend() == "cpu" else 2048
    matrices = [jax.device_put(np.full((side, side), 0.5, "float32"), device) for device in jax.local_devices()]
    jax.block_until_ready(list(map(_square, matrices)))
    began, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _RACE_SECONDS:
        jax.block_until_ready(list(map(_square, matrices)))
        count += 1
    return seconds / max(count, 1)
