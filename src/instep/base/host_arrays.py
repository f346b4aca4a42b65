"""Tell which arrays can pass between the host and a device with their values unchanged."""

import mmap
from typing import Any

from instep.base.errors import InputError

import jax
import numpy as np

_LIMITS = {"i": np.iinfo("int32"), "u": np.iinfo("uint32")}


def check_values(value: Any) -> None:
    """Raise if it is a NumPy array with masked values, or with integers that JAX would cut to 32 bits."""
    if isinstance(value, np.ndarray | np.generic):
        check_unmasked(value)
        if is_narrowed(value.dtype) and value.size:
            _check_range(value)


def check_unmasked(value: Any) -> None:
    """Raise if it is an array with masked values. A device has no mask, and would use what lies beneath."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(
            f"Expected a plain array, received a NumPy masked array with {np.ma.count_masked(value)} masked value(s), "
            "which would be used as if they were data. Fill them, as in array.filled(0), or leave those rows out."
        )


def is_narrowed(dtype: np.dtype[Any]) -> bool:
    """Whether JAX would keep such integers in fewer bits."""
    return dtype.itemsize == 8 and dtype.kind in "iu" and not jax.config.read("jax_enable_x64")


def is_typed_key(array: Any) -> bool:
    """Whether it holds random keys of JAX's own type, which NumPy does not have."""
    return hasattr(array, "dtype") and bool(jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key))


def _check_range(array: np.ndarray | np.generic) -> None:
    limits = _LIMITS[array.dtype.kind]
    for value in map(int, (array.max(), array.min())):
        if not limits.min <= value <= limits.max:
            raise InputError(
                f"An array of {array.dtype} holds {value}, and JAX would cut it to {limits.dtype}. Number such ids "
                "anew, as with np.unique(ids, return_inverse=True), or hash them into buckets; make a quantity a "
                "float; or keep 64 bits by setting JAX_ENABLE_X64=1 in the environment."
            )


def is_in_a_file(value: Any) -> bool:
    """Whether it is a NumPy array whose memory is a file's."""
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, mmap.mmap)
