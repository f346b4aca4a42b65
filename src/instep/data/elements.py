"""The elements of a dataset: arrays, alone or nested in tuples and dicts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import InputError
from instep.base.host_arrays import check_unmasked
from instep.data.columns import Column
from instep.data.position import Resumable

import numpy as np

_LEAVES = {np.ndarray, str, bytes, Column, *np.sctypeDict.values()}
_SOME_NONE = "A batch has None in some rows, where others have a value. Fill those in a map, or filter them out."
_PYTHON_TYPES = {np.dtype("float64"): np.float32, np.dtype("int64"): np.int32}


@dataclass(frozen=True)
class ArraySpec:
    """The shape and the type of an array. A size that may vary, such as the number of rows, is None."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]


@dataclass
class Padded:
    """Some rows of a padded batch. Its other rows may be longer."""

    array: np.ndarray
    value: Any


def map_arrays(function: Callable[..., Any], element: Any, *others: Any) -> Any:
    """Apply `function` at each array. As in tf.data, a list is an array and not a nesting."""
    if (kind := type(element)) in _LEAVES:  # These shortcuts are most of the cost of a cheap `map`.
        return function(element, *others)
    if kind is tuple and not others:
        return tuple([function(own) if type(own) in _LEAVES else map_arrays(function, own) for own in element])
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
    return map_arrays(_to_leaf, value)


def copy(element: Any) -> Any:
    """With arrays of its own."""
    return map_arrays(_copied, element)


def is_ragged(array: np.ndarray) -> bool:
    """Whether its rows are objects other than text, and so can be read only one by one."""
    return array.dtype == object and not all(isinstance(own, str | bytes) for own in array.flat)


def to_rows(value: Any) -> np.ndarray:
    """An array, or for a list of rows of unequal shapes, a vector of arrays."""
    if not isinstance(value, list) or len({() if isinstance(row, str | bytes) else np.shape(row) for row in value}) < 2:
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

    def stack_arrays(*arrays: Any) -> np.ndarray:
        if isinstance(arrays[0], bytes):  # NumPy's own type for bytes drops the zeros at their end.
            return np.fromiter(arrays, object, len(arrays))
        check_shapes([getattr(array, "shape", ()) for array in arrays])
        if (batch := np.array(arrays)).dtype == object and any(own is None for own in arrays):
            raise InputError(_SOME_NONE)
        return batch

    _check_nones(elements)
    return map_arrays(stack_arrays, *elements)


def check_shapes(shapes: Sequence[tuple[int, ...]]) -> None:
    """Raise unless rows of these shapes make a batch."""
    for shape in shapes:
        if shape != shapes[0]:
            raise InputError(
                f"batch got elements of shapes {shapes[0]} and {shape}. "
                "Give them one shape in map, or use padded_batch."
            )


def pad_and_stack(elements: Sequence[Any], is_piece: bool, shapes: Any, values: Any, longest: int | None = None) -> Any:
    """One batch, with each array padded to its entry in `shapes`. Where that is None: to `longest`, or the largest."""

    def for_each_array(setting: Any) -> Any:
        return setting if isinstance(setting, tuple | Mapping) else map_arrays(lambda _: setting, elements[0])

    def pad(first: Any, shape: Any, value: Any, *rest: Any) -> Any:
        if longest is not None and np.ndim(first):
            sizes = [None, *np.shape(first)[1:]] if shape is None else shape if np.iterable(shape) else [shape]
            shape = [longest if size in (None, -1) else size for size in sizes]
        batch = _pad_arrays(list(map(_to_array, (first, *rest))), shape, value)
        return Padded(batch, value) if is_piece else batch

    _check_nones(elements)
    if isinstance(elements[0], tuple | Mapping):
        shapes, values = for_each_array(shapes), for_each_array(values)
    return map_arrays(pad, elements[0], shapes, values, *elements[1:])


def check_bounded(element: Any, length: int, bound: int, shapes: Any) -> None:
    """Raise unless an element of this length can be padded to its bucket's boundary."""
    if length >= bound:
        raise InputError(f"An element has the length {length}, and the last boundary is {bound}. Add a larger one.")
    if shapes is None and (others := [a.shape for a in arrays_of(element) if np.ndim(a) and len(a) != length]):
        raise InputError(
            f"An element of length {length} has an array of shape {others[0]}, so it is unclear what to pad to the "
            "boundary. Give padded_shapes, with None for each such dimension."
        )


def spec_of(array: Any, batched: int) -> ArraySpec:
    """That of an array whose first dimensions are those of batches."""
    shape, dtype = np.shape(array), np.dtype(object) if isinstance(array, bytes) else np.asarray(array).dtype
    return ArraySpec(
        tuple(None if n < batched else size for n, size in enumerate(shape)),
        np.dtype(dtype.type) if dtype.kind in "US" else dtype,
    )


def outline_of(piece: Any) -> list[Any]:
    """What the other pieces of an array of a batch must know of this one, as JSON."""
    array = piece.array if isinstance(piece, Padded) else piece
    return [array.dtype.name if array.dtype.kind == "V" else array.dtype.str, array.shape[1:], bool(array.size)]


def fitted(piece: Any, outlines: Sequence[Sequence[Any]]) -> np.ndarray:
    """The piece in the type and with the padding that it has in the whole batch."""
    dtype = np.result_type(*{np.dtype(own[0]) for own in [own for own in outlines if own[2]] or outlines})
    shapes = [tuple(own[1]) for own in outlines]
    if not isinstance(piece, Padded):
        check_shapes(shapes)
        return np.asarray(piece, dtype)
    if len(set(map(len, shapes))) > 1:
        raise InputError(f"padded_batch got shapes {sorted(set(shapes))}. Give them one number of dimensions.")
    batch = _filled((len(piece.array), *map(max, zip(*shapes, strict=True))), dtype, piece.value)
    batch[tuple(map(slice, piece.array.shape))] = piece.array
    return batch


def joined(pieces: Sequence[Any]) -> Any:
    """One piece of a batch, from several."""

    def join(*parts: Any) -> Any:
        outlines = list(map(outline_of, parts))
        array = np.concatenate([fitted(own, outlines) for own in parts])
        return Padded(array, parts[0].value) if isinstance(parts[0], Padded) else array

    return pieces[0] if len(pieces) == 1 else map_arrays(join, *pieces)


def conform(element: Any, signature: Any) -> Any:
    """The element in the types of `signature`, whose leaves have a `shape` and a `dtype`."""

    def conform_array(spec: Any, value: Any) -> np.ndarray:
        check_unmasked(value)
        dtype = getattr(spec.dtype, "name", spec.dtype)
        array = _to_array(value) if dtype == "string" else np.asarray(value, dtype=dtype)
        shape = tuple(spec.shape)
        if len(shape) != array.ndim or any(n not in (None, m) for n, m in zip(shape, array.shape, strict=True)):
            raise InputError(f"The generator gave shape {array.shape}, and output_signature says {shape}. Change one.")
        return _to_leaf(value) if dtype == "string" else array

    return map_arrays(conform_array, signature, element)


def _check_nones(elements: Sequence[Any]) -> None:
    """Where the first has None, the batch would have nothing."""

    def has_none(value: Any) -> bool:
        parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
        return value is None or any(map(has_none, parts))

    if has_none(elements[0]) and len({len(arrays_of(element)) for element in elements}) > 1:
        raise InputError(_SOME_NONE)


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _to_leaf(value: Any) -> Any:
    """One text stays what Python's own functions take, and a window a dataset."""
    if type(value) is np.ndarray or isinstance(value, bytes):
        return value
    if type(value) in _LEAVES and not isinstance(value, str):
        return np.asarray(value)
    if isinstance(value, Resumable):
        return value
    return np.str_(value) if isinstance(value, str) else _to_array(value)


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
    if isinstance(first, bytes):
        return np.array(value, object)
    if type(first) in (int, float) and array.dtype in _PYTHON_TYPES:
        narrow = array.astype(_PYTHON_TYPES[array.dtype])
        return narrow if array.dtype.kind == "f" or np.array_equal(narrow, array) else array
    return array


def _pad_arrays(arrays: Sequence[np.ndarray], shape: Any, value: Any) -> np.ndarray:
    first = arrays[0]
    wanted = [None] * first.ndim if shape is None else list(shape) if np.iterable(shape) else [shape]
    for array in arrays:
        if array.ndim != len(wanted) or any(
            n not in (None, -1) and m > n for n, m in zip(wanted, array.shape, strict=True)
        ):
            raise InputError(f"padded_batch cannot pad shape {array.shape} to {wanted}. Correct padded_shapes.")
    largest = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    sizes = [most if size in (None, -1) else size for size, most in zip(wanted, largest, strict=True)]
    text = [np.asarray(value).dtype] if isinstance(value, str | bytes) else []
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or [first], *text)
    batch = _filled((len(arrays), *sizes), dtype, value)
    for row, array in enumerate(arrays):
        batch[row : row + 1][tuple(slice(size) for size in (1, *array.shape))] = array
    return batch


def _filled(shape: Sequence[int], dtype: Any, value: Any) -> np.ndarray:
    if value is None:
        return np.full(shape, b"", object) if dtype == np.dtype(object) else np.zeros(shape, dtype)
    return np.full(shape, value, dtype)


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
