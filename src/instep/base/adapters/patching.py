"""The one way in which instep steps into a function that exists."""

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Have a call of `owner.name(...)` be one of `replacement(stock, ...)`."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    setattr(owner, name, function)
