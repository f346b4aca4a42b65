"""Checks of users' arguments, and the words for them."""

import numbers
from collections.abc import Sequence
from typing import Any

from instep.base.errors import InputError


def whole_number(name: str, value: Any, least: int, most: int | None = None) -> int:
    """`value` as an int. It may be an array or a variable that holds one."""
    number = value.__array__().item() if getattr(value, "shape", None) == () else value
    is_whole = isinstance(number, numbers.Integral) and not isinstance(number, bool)
    if not is_whole or number < least or (most is not None and number > most):
        bounds = f", {least} or more" if most is None else f" from {least} to {most:,}"
        raise InputError(f"{name} is {value!r}. Give a whole number{bounds}.")
    return int(number)


def check_seconds(name: str, value: Any) -> None:
    """Refuse what is no length of time."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) >= 0:
        raise InputError(f"{name} is {value!r}. Give a number of seconds, 0 or more.")


def in_words(items: Sequence[str], last: str) -> str:
    """Such as "a, b or c", where `last` is "or"."""
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def divisors_in_words(count: int, most: int | None = None) -> str:
    """Such as "1, 2 or 4". It lists only the smallest, if there are more than `most`."""
    return in_words([str(n) for n in range(1, count + 1) if not count % n][:most], "or")
