"""Step into other code. That happens only in the processes of a verification, so training pays nothing for it."""

import functools
import os
import sys
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

_LIBRARIES = {"instep", "keras", "keras_hub", "jax", "numpy", *sys.stdlib_module_names}


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have a call of `owner.name(...)` be one of `replacement(stock, ...)`."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, function)


def own_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the user's, among these frames or else this thread's."""
    for frame, line in traceback.walk_stack(sys._getframe()) if frames is None else frames:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
