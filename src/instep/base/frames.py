"""The lines of the user's own program, among the frames of the libraries beneath it."""

import os
import sys
import traceback
import warnings
from collections.abc import Iterable
from types import FrameType

_LIBRARIES = {"instep", "keras", "keras_hub", "jax", "jaxlib", "numpy", "grain", "_pytest", *sys.stdlib_module_names}


def users_lines(frames: Iterable[tuple[FrameType, int]] | None = None) -> list[str]:
    """Each as `file:line`, among these frames or else this thread's, from the innermost on."""
    frames = traceback.walk_stack(sys._getframe()) if frames is None else frames
    return [f"{os.path.basename(frame.f_code.co_filename)}:{line}" for frame, line in frames if _is_users(frame)]


def call_site() -> str:
    """All that led here. Workers that come from different lines want different things."""
    return " from ".join(users_lines())


def own_line(frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost."""
    return next(iter(users_lines(frames)), "")


def warn(text: str) -> None:
    """A warning that points to the innermost."""
    frames = enumerate(traceback.walk_stack(sys._getframe()), 1)
    warnings.warn(text, stacklevel=next((level for level, (frame, _) in frames if _is_users(frame)), 2))


def is_users_module(name: str | None) -> bool:
    """Whether it is neither Python's own nor one of the libraries that instep builds on."""
    return str(name).partition(".")[0] not in _LIBRARIES


def _is_users(frame: FrameType) -> bool:
    return is_users_module(frame.f_globals.get("__name__"))
