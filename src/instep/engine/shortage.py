"""Say what takes the memory when a step runs out of it. The planner, which is on a higher floor, supplies the words."""

import contextlib
from collections.abc import Callable
from typing import Any

explain: Callable[[Any, str], str] | None = None  # It gets the `Step`, and XLA's message.


def explained(error: Exception, step: Any) -> Exception | None:
    """If it is XLA's error for a lack of memory, the same kind of error with the explanation."""
    if explain is not None and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
        with contextlib.suppress(Exception):  # There may be no memory left for this either.
            return type(error)(f"{error}\n\n{explain(step, str(error))}")
    return None
