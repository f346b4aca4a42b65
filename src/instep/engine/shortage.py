"""Say what takes the memory when a step runs out of it. The planner, which is on a higher floor, supplies the words."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from instep.state.replica_group import ReplicaGroup

import keras


class Unbuilt(NamedTuple):
    """A training step that has no trace, since there was no room for its optimizer's state."""

    model: keras.Model
    batch: Any
    group: ReplicaGroup


explain: Callable[[Any, str], str] | None = None  # It gets a `Step` or an `Unbuilt`, and XLA's message.
latest: Callable[[], Any] = type(None)  # It gives the `Step` that began last, whose error may show only in a result.


def raise_explained(error: Exception, step: Any) -> NoReturn:
    """Raise the error again. If it is XLA's for a lack of memory, its message gets the explanation."""
    is_lack = any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory"))
    if is_lack and explain is not None and step is not None and not hasattr(error, "is_explained"):
        try:
            text = explain(step, str(error))
        except Exception as second:  # There may be no memory left for this either.
            text = f"instep could not work out what takes the memory: {type(second).__name__}: {second}"
        better: Any = type(error)(f"{error}\n\n{text}")
        better.is_explained = True
        raise better.with_traceback(error.__traceback__) from None
    raise error
