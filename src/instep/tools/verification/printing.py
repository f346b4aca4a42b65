"""Record what the program prints and logs, and give it a clock that reads the same in both runs."""

import builtins
import itertools
import logging
import sys
import sysconfig
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from instep.base.adapters.patching import wrap
from instep.base.frames import is_users_module, own_line
from instep.tools.verification.journal import Printed
from instep.tools.verification.side import Side

_MOST_LINES = 2000
_TICK_SECONDS = 0.01


def install(side: Side, is_in_a_step: Callable[[], bool], has_skipped: Callable[[], bool]) -> None:
    """What a step prints is left out, since each replica prints its own."""

    def record(text: str) -> None:
        if not is_in_a_step() and len(side.outcome.printed) < _MOST_LINES:
            side.outcome.printed.append(Printed(own_line(), text, side.outcome.steps > 0, has_skipped()))

    def print_(stock: Any, *values: Any, **options: Any) -> None:
        stock(*values, **options)
        if _is_the_programs(sys._getframe(2)):
            record(" ".join(map(str, values)))

    def log(stock: Any, logger: logging.Logger, entry: logging.LogRecord) -> None:
        stock(logger, entry)
        if not entry.pathname.startswith(_LIBRARIES) and is_users_module(entry.name.replace("root", "__main__")):
            record(entry.getMessage())

    ticks, start = itertools.count(), time.time() // 86400 * 86400

    def clock(stock: Any) -> Any:
        is_watched = _is_the_programs(sys._getframe(2)) and not is_in_a_step()
        return start + next(ticks) * _TICK_SECONDS if is_watched else stock()

    wrap(builtins, "print", print_)
    wrap(logging.Logger, "handle", log)
    for name in ("time", "perf_counter", "monotonic", "process_time"):
        wrap(time, name, clock)


_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def _is_the_programs(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__")) and not frame.f_code.co_filename.startswith(_LIBRARIES)
