"""The elements of a dataset: arrays, alone or nested in tuples and dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.base.host_arrays import check_unmasked

import numpy as np

_PYTHON_TYPES = {np.dtype("float64"): np.float32, np.dtype("int64"): np.int32}


def map_arrays(function: Callable[..., Any], element: Any, *others: Any) -> Any:
    """Apply `function` at each array. As in tf.data, a list is an array and not a nesting."""
    if isinstance(element, tuple):
        _check_alike(element, others, lambda other: isinstance(other, tuple | list) and len(other) == len(element))
        parts = [map_arrays(function, *group) for group in zip(element, *others, strict=True)]
        return type(element)(*parts) if hasattr(element, "_fields") else tuple(parts)
    if isinstance(element, Mapping):
        _check_alike(element, others, lambda other: isinstance(other, Mapping) and other.keys() == element.keys())
        return {key: map_arrays(function, element[key], *(other[key] for other in others)) for key in element}
    return None if element is None else function(element, *others)


def arrays_of(element: Any) -> list[Any]:
    """The arrays, in order."""
    found: list[Any] = []
    map_arrays(found.append, element)
    return found


def to_element(value: Any) -> Any:
    """NumPy arrays in place of each array-like. Python's numbers become 32-bit ones, as in tf.data."""
    return map_arrays(_to_array, value)


def to_rows(value: Any) -> np.ndarray:
    """An array, or for a list of rows of unequal shapes, a vector of arrays."""
    if not isinstance(value, list) or len({np.shape(row) for row in value}) < 2:
        return _to_array(value)
    rows = np.empty(len(value), object)
    for index, row in enumerate(value):
        rows[index] = _to_array(row)
    return rows


def call_with(function: Callable[..., Any], element: Any) -> Any:
    """Call a user's function, with a plain tuple unpacked."""
    return call(function, *element) if type(element) is tuple else call(function, element)


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. Its StopIteration must not pass for the end of the data."""
    try:
        return function(*arguments)
    except StopIteration as error:
        raise InputError(
            f"{getattr(function, '__qualname__', None) or repr(function)} raised StopIteration, which would end the "
            "data early. It may have called next on an iterator that has run out. To end a dataset, use take or filter."
        ) from error


def stack(elements: Sequence[Any]) -> Any:
    """One batch from elements of equal shapes."""

    def stack_arrays(*arrays: np.ndarray) -> np.ndarray:
        for array in arrays:
            if array.shape != arrays[0].shape:
                raise InputError(
                    f"batch got elements of shapes {arrays[0].shape} and {array.shape}. "
                    "Give them one shape in map, or use padded_batch."
                )
        return np.array(arrays)

    return map_arrays(stack_arrays, *elements)


def pad_and_stack(elements: Sequence[Any], shapes: Any, values: Any) -> Any:
    """One batch, with each array padded to its entry in `shapes`, or to the largest where that is None."""

    def for_each_array(setting: Any) -> Any:
        return setting if isinstance(setting, tuple | Mapping) else map_arrays(lambda _: setting, elements[0])

    if isinstance(elements[0], tuple | Mapping):
        shapes, values = for_each_array(shapes), for_each_array(values)
    return map_arrays(_pad_arrays, elements[0], shapes, values, *elements[1:])


def conform(element: Any, signature: Any) -> Any:
    """The element in the types of `signature`, whose leaves have a `shape` and a `dtype`."""

    def conform_array(spec: Any, value: Any) -> np.ndarray:
        check_unmasked(value)
        dtype = getattr(spec.dtype, "name", spec.dtype)
        array = np.asarray(value, dtype=None if dtype == "string" else dtype)
        shape = tuple(spec.shape)
        if len(shape) != array.ndim or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True)):
            raise InputError(f"The generator gave shape {array.shape}, and output_signature says {shape}. Change one.")
        return array

    return map_arrays(conform_array, signature, element)


def _to_array(value: Any) -> np.ndarray:
    for own in value if isinstance(value, list) else [value]:
        check_unmasked(own)
    try:
        array = np.asarray(value)
    except ValueError:
        raise InputError(
            "A list holds rows of unequal shapes, so it is not one array. Put separate arrays in a tuple or a dict; "
            "give rows of unequal length through from_tensor_slices or from_generator, and padded_batch."
        ) from None
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if type(first) in (int, float) and array.dtype in _PYTHON_TYPES:
        narrow = array.astype(_PYTHON_TYPES[array.dtype])
        return narrow if array.dtype.kind == "f" or np.array_equal(narrow, array) else array
    return array


def _pad_arrays(first: np.ndarray, shape: Any, value: Any, *rest: np.ndarray) -> np.ndarray:
    arrays = (first, *rest)
    wanted = [None] * first.ndim if shape is None else list(shape) if np.iterable(shape) else [shape]
    for array in arrays:
        if array.ndim != len(wanted) or any(
            n not in (None, -1) and m > n for n, m in zip(wanted, array.shape, strict=True)
        ):
            raise InputError(f"padded_batch cannot pad shape {array.shape} to {wanted}. Correct padded_shapes.")
    largest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    sizes = [most if size in (None, -1) else size for size, most in zip(wanted, largest, strict=True)]
    text = [np.asarray(value).dtype] if isinstance(value, str | bytes) else []
    batch = np.zeros(
        (len(arrays), *sizes), np.result_type(*{array.dtype for array in arrays if array.size} or [first], *text)
    )
    if value is not None:
        batch[...] = value
    for row, array in enumerate(arrays):
        batch[row : row + 1][tuple(slice(size) for size in (1, *array.shape))] = array
    return batch


def _check_alike(element: Any, others: Sequence[Any], is_alike: Callable[[Any], bool]) -> None:
    for other in others:
        if not is_alike(other):
            raise InputError(
                f"Expected {_description(element)}, received {_description(other)}. Give both the same nesting."
            )


def _description(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with keys {list(value)}"
    return f"a tuple of {len(value)}" if isinstance(value, tuple) else "one array"
