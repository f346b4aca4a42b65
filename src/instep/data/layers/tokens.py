"""Text and integers on the host, from whatever holds them."""

from typing import Any

from instep.base.errors import InputError
from instep.base.host_arrays import check_unmasked

import jax
import keras
import numpy as np


def is_text(value: Any) -> bool:
    """Whether `value` is a string, or a list or an array of them."""
    while isinstance(value, list) and value:
        value = value[0]
        if not isinstance(value, list):
            return isinstance(value, str | bytes)
    if isinstance(value, jax.Array | keras.KerasTensor | keras.Variable) or not is_array(value):
        return isinstance(value, str | bytes)
    array = np.asarray(value)
    if array.dtype != object:
        return array.dtype.kind in "UST"
    return not array.size or any(isinstance(own, str | bytes) for own in array.flat)


def is_array(value: Any) -> bool:
    """Whether it is an array of any library, or a column or a table of pandas."""
    return hasattr(type(value), "__array__") and hasattr(type(value), "shape")


def array_of(value: Any) -> np.ndarray:
    """NumPy would pad a list's strings to the longest, turn its numbers into text, and round large integers."""
    check_unmasked(value)
    array = np.asarray(value, object if isinstance(value, list | tuple | str | bytes) else None)
    if array.dtype == object and array.size and isinstance(array.flat[0], list | tuple | np.ndarray):
        if np.ndim(array.flat[0]):
            raise InputError("The rows of tokens differ in length. Pad them, as padded_batch does.")
        return np.array([np.asarray(own).item() for own in array.flat], object).reshape(array.shape)
    return array


def texts_of(array: np.ndarray, encoding: str, taker: str) -> list[str]:
    """Each value as a string."""

    def text(token: Any) -> str:
        if not isinstance(token, str | bytes):
            raise InputError(f"{taker} takes text, and got {token!r}. Fill in missing values, or convert with str.")
        try:
            return token.decode(encoding) if isinstance(token, bytes) else str(token)
        except UnicodeDecodeError as error:
            raise InputError(f"{taker} cannot read {token[:40]!r}: {error}. Give it the right encoding=.") from None

    return [token if type(token) is str else text(token) for token in array.ravel().tolist()]


def integers_of(array: np.ndarray, taker: str) -> list[int]:
    """Each value as an integer. As in TensorFlow, a float loses its fraction."""

    def integer(token: Any) -> int:
        if not isinstance(token, int | float | np.integer | np.floating) or not -(2**63) <= token < 2**64:
            raise InputError(
                f"{taker} takes integers of up to 64 bits, and got {token!r}. Fill in missing values, and give text "
                "to a StringLookup."
            )
        return int(token)

    values: list[Any] = array.ravel().tolist()
    return values if array.dtype.kind in "iu" else list(map(integer, values))
