"""Record what the program prints and logs, and give it a clock that reads the same in both runs.

The program's own modules get builtins of their own, with another `print`, and an `import` that gives another `time`.
"""

import builtins
import itertools
import logging
import sys
import sysconfig
import time
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from typing import Any

from instep.base.frames import is_users_module, own_line
from instep.tools.verification.journal import Printed
from instep.tools.verification.side import Side
from instep.tools.verification.steps import Steps

_MOST_LINES = 2000
_TICK_SECONDS = 0.01
_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def install(side: Side, steps: Steps) -> dict[str, Any]:
    """Returns the globals for the script. What a step prints is left out, since each replica prints its own."""

    def record(text: str) -> None:
        if steps.running is None and len(side.outcome.printed) < _MOST_LINES:
            side.outcome.printed.append(Printed(own_line(), text, side.outcome.steps > 0, steps.has_skipped))

    def print_(*values: Any, **options: Any) -> None:
        print(*values, **options)
        record(" ".join(map(str, values)))

    def log_record(*args: Any, **kwargs: Any) -> logging.LogRecord:
        entry = make_record(*args, **kwargs)
        if entry.name and _is_the_programs(entry.name.replace("root", "__main__"), entry.pathname):
            record(entry.getMessage())
        return entry

    def clock(real: Callable[[], float]) -> Callable[[], float]:
        return lambda: real() if steps.running else start + next(ticks) * _TICK_SECONDS

    def import_(*args: Any, **kwargs: Any) -> Any:
        module = builtins.__import__(*args, **kwargs)
        return own_time if module is time else module

    ticks, start, own_time = itertools.count(), time.time() // 86400 * 86400, types.ModuleType("time")
    vars(own_time).update(vars(time), **{name: clock(getattr(time, name)) for name in _CLOCKS})
    names = {"__builtins__": _Builtins(vars(builtins), print=print_, __import__=import_)}
    make_record = logging.getLogRecordFactory()
    logging.setLogRecordFactory(log_record)  # A handler on the root logger would turn logging.basicConfig off.
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder(names))
    return names


def furnish(function: Any, names: dict[str, Any]) -> None:
    """Give `names` to a function of the main script, which pickle has made without importing a module."""
    if names and getattr(function, "__module__", None) == "__main__" and hasattr(function, "__globals__"):
        own, own_time = names["__builtins__"], names["__builtins__"]["__import__"]("time")
        others = {id(time): own_time, **{id(getattr(time, name)): getattr(own_time, name) for name in _CLOCKS}}
        found = {name: others.get(id(value), value) for name, value in function.__globals__.items()}
        function.__globals__.update({"print": own["print"], **found})


class _Builtins(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        """One that is added later, as by `gettext.install`."""
        return vars(builtins)[name]


class _Finder:
    """Has the program's own modules start with these globals."""

    def __init__(self, names: dict[str, Any]) -> None:
        class Loader(SourceFileLoader):
            def exec_module(self, module: types.ModuleType) -> None:
                vars(module).update(names)
                super().exec_module(module)

        self._loader = Loader

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = (own for own in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(own, "find_spec"))
        spec = next(filter(None, (own.find_spec(name, path, target) for own in later)), None)
        if spec and type(spec.loader) is SourceFileLoader and _is_the_programs(name, spec.loader.path):
            spec.loader = self._loader(name, spec.loader.path)
        return spec


def _is_the_programs(module: str, file: str) -> bool:
    return is_users_module(module) and not file.startswith(_LIBRARIES)
