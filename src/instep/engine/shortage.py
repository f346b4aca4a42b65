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


def raise_explained(error: Exception, step: Any) -> NoReturn:
    """Raise the error again. If it is XLA's for a lack of memory, its message gets the explanation."""
    if explain is not None and any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
        try:
            text = explain(step, str(error))
        except Exception as second:  # There may be no memory left for this either.
            text = f"instep could not work out what takes the memory: {type(second).__name__}: {second}"
        raise type(error)(f"{error}\n\n{text}") from None
    raise error
