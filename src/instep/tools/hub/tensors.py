"""safetensors files, one tensor at a time. The format's own library reads and writes only whole tensors in memory."""

import json
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from instep.base.errors import InputError
from instep.cluster import progress

import jax.numpy as jnp
import numpy as np
import safetensors

_TYPES = {
    code: jnp.dtype(name)
    for code, name in {
        "F64": "float64",
        "F32": "float32",
        "F16": "float16",
        "BF16": "bfloat16",
        "BOOL": "bool",
        **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    }.items()
}
_CODES = {dtype: code for code, dtype in _TYPES.items()}


class Stored(NamedTuple):
    """Where a tensor lies."""

    path: Path
    offset: int
    code: str
    shape: tuple[int, ...]

    @property
    def is_mappable(self) -> bool:
        """Whether it has values, of a type that is known here."""
        return self.code in _TYPES and bool(self.shape) and 0 not in self.shape

    def mapped(self) -> np.ndarray:
        """A view that reads only the parts that are used. Its pages are let go with it."""
        if not self.is_mappable:
            raise InputError(f"{self.path} has a weight of type {self.code} and shape {self.shape}. Use another model.")
        return np.memmap(self.path, _TYPES[self.code], "r", self.offset, self.shape)


class Wanted(NamedTuple):
    """A tensor that is yet to be made."""

    shape: tuple[int, ...]
    dtype: Any
    make: Callable[[], np.ndarray]


def list_tensors(path: Path) -> dict[str, Stored]:
    """The file's tensors by name."""
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:  # It checks the header and the length.
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    header.pop("__metadata__", None)
    return {
        name: Stored(path, 8 + size + own["data_offsets"][0], own["dtype"], tuple(own["shape"]))
        for name, own in header.items()
    }


def write_tensors(path: Path, tensors: Mapping[str, Wanted]) -> None:
    """Make each tensor in turn, and write it. A file that was there stays until the new one is whole."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    names: Sequence[str] = sorted(tensors, key=lambda name: -jnp.dtype(tensors[name].dtype).itemsize)  # to align them
    end = 0
    for name in names:
        shape, dtype = tensors[name].shape, jnp.dtype(tensors[name].dtype)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (draft := path.with_name(f".partial-{path.name}")).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(np.ascontiguousarray(tensors[name].make(), tensors[name].dtype).reshape(-1).view(np.uint8).data)
            progress.report_progress()
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
