"""A line that shows how far a run is, how fast it goes, and how long it has left."""

import datetime
import os
import shutil
import sys
import time
from collections.abc import Sequence
from typing import Any

from instep.training.callbacks import Watcher

import tqdm

_REDRAW_SECONDS = 0.1


class Bar:
    """It is drawn on a terminal, and for the launcher, which shows it only on one. Whole lines go anywhere."""

    def __init__(self, is_chief: bool) -> None:
        self._is_chief = is_chief
        self._draws = is_chief and (sys.stdout.isatty() or "INSTEP_LAUNCH" in os.environ)
        self._width, self._drawn = 0, 0.0

    def draw(self, title: str, done: int, total: int, figures: Sequence[str]) -> None:
        """Replace the bar, unless it has just been drawn."""
        if self._draws and time.monotonic() - self._drawn > _REDRAW_SECONDS:
            form = "{desc} |{bar:12}| {n}/{total}{postfix}"
            is_plain = "utf" not in (sys.stdout.encoding or "").lower()
            line = tqdm.tqdm.format_meter(
                done, total, 0, None, title, is_plain, bar_format=form, postfix=", ".join(figures)
            )
            line = line[: shutil.get_terminal_size((200, 0)).columns - 1]  # A longer one would scroll.
            print("\r" + line.ljust(self._width), end="", flush=True)
            self._width, self._drawn = len(line), time.monotonic()

    def print(self, line: str) -> None:
        """Write a line in the bar's place."""
        self.clear()
        if self._is_chief:
            print(line, flush=True)

    def clear(self) -> None:
        """Take the bar away."""
        if self._width:
            print("\r" + " " * self._width + "\r", end="", flush=True)
        self._width, self._drawn = 0, 0.0


class Pace:
    """The speed of this process's steps but the first, which compiles."""

    def __init__(self) -> None:
        self._first: tuple[float, int] | None = None

    def describe(self, step: int, steps: int, batch_size: int) -> list[str]:
        """Call it after each step."""
        started, first = self._first = self._first or (time.perf_counter(), step)
        if step == first:
            return []
        seconds = (time.perf_counter() - started) / (step - first)
        return [rate(batch_size / seconds), f"{clock((steps - step) * seconds)} left"]


class ScoringBar(Watcher):
    """The bar of a call of `predict`."""

    def __init__(self, bar: Bar, title: str, batch_size: int) -> None:
        super().__init__()
        self._bar, self._title, self._batch_size, self._pace = bar, title, batch_size, Pace()

    def after_step(self, batch: int, logs: Any) -> None:
        steps = self.params["steps"]
        self._bar.draw(self._title, batch + 1, steps, self._pace.describe(batch + 1, steps, self._batch_size))

    def on_predict_end(self, logs: Any = None) -> None:
        self._bar.clear()


def rate(images_per_second: float) -> str:
    """Such as "1,250 images/s"."""
    return f"{images_per_second:,.{0 if images_per_second >= 100 else 1}f} images/s"


def clock(seconds: float) -> str:
    """Such as "1:02:03"."""
    return str(datetime.timedelta(seconds=round(seconds)))
