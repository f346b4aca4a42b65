"""Have Keras's files pass through memory one weight at a time, and let a worker read only its part of each."""

import contextlib
import contextvars
import io
import os
import struct
import zipfile
from collections.abc import Callable
from typing import Any

from instep.base.adapters.patching import wrap

import h5py
import jax.numpy as jnp
import keras
import numpy as np
from keras.src.saving import saving_lib

_HEADER = struct.Struct("<26x2H")  # of a member of a zip file, with the lengths of its name and its extra field
_shapes: contextvars.ContextVar[set[tuple[int, ...]] | None] = contextvars.ContextVar("sharded_shapes", default=None)
_only_assigns = contextvars.ContextVar("only_assigns", default=False)


def install(
    is_sharded: Callable[[keras.Variable], bool], loading: Callable[[], contextlib.AbstractContextManager[None]]
) -> None:
    """Patch Keras, once. A model that is loaded is made inside `loading()`."""

    def shapes_of(model: Any) -> set[tuple[int, ...]]:
        variables = [*model.variables, *getattr(getattr(model, "optimizer", None), "variables", ())]
        return {variable.shape for variable in variables if is_sharded(variable)}

    def load(stock: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        token = _shapes.set(shapes_of(source) if isinstance(source, keras.Layer) else set())
        try:
            with loading():
                return stock(source, *args, **kwargs)
        finally:
            _shapes.reset(token)

    def from_config(stock: Any, *args: Any, **kwargs: Any) -> Any:
        model = stock(*args, **kwargs)
        if (shapes := _shapes.get()) is not None and isinstance(model, keras.Layer):
            shapes |= shapes_of(model)
        return model

    def fits_in_memory(stock: Any, model: Any) -> bool:
        if _shapes.get():
            raise MemoryError  # Keras then reads from the archive itself, where it would else unpack it.
        return not shapes_of(model) and bool(stock(model))

    wrap(saving_lib, "load_model", lambda stock, filepath, *args, **kwargs: load(stock, filepath, *args, **kwargs))
    wrap(saving_lib, "load_weights_only", lambda stock, model, *args, **kwargs: load(stock, model, *args, **kwargs))

    def load_state(stock: Any, saveable: Any, *args: Any, **kwargs: Any) -> Any:
        """Keras's own code only assigns what it reads. Any other might keep it, and so gets arrays of its own."""
        is_stock = str(getattr(getattr(saveable, "load_own_variables", None), "__module__", "")).startswith("keras.")
        token = _only_assigns.set(is_stock)
        try:
            return stock(saveable, *args, **kwargs)
        finally:
            _only_assigns.reset(token)

    wrap(saving_lib, "_load_state", load_state)
    wrap(saving_lib, "_model_from_config", from_config)
    wrap(saving_lib, "is_memory_sufficient", fits_in_memory)
    wrap(saving_lib.H5IOStore, "_get_h5_file", _open)
    wrap(saving_lib.H5IOStore, "__getitem__", _read)


def _open(stock: Any, store: Any, path: Any, mode: str | None = None) -> h5py.File:
    """Python's own reader of a member reads all that lies before each place that it seeks."""
    archive = store.archive
    if not (_shapes.get() and archive and store.mode == "r" and archive.filename and os.path.isfile(archive.filename)):
        return stock(store, path, mode)
    if (member := archive.getinfo(str(path))).compress_type != zipfile.ZIP_STORED:
        return stock(store, path, mode)
    store.io_file = _Member(archive.filename, member)
    return h5py.File(store.io_file, "r")


def _read(stock: Any, store: Any, key: str) -> Any:
    """An array in the shape of a sharded variable stays in its file."""
    is_member = isinstance(store.io_file, _Member)
    if not (shapes := _shapes.get()) or not _only_assigns.get() or not (is_member or store.h5_file.driver == "sec2"):
        return stock(store, key)
    dataset = saving_lib.safe_get_h5_dataset(store._h5_entry_group, key)
    dtype = jnp.bfloat16 if dataset.attrs.get("dtype") == "bfloat16" else dataset.dtype
    if dataset.shape not in shapes or (offset := dataset.id.get_offset()) is None or np.dtype(dtype).kind in "OSU":
        return stock(store, key)
    path, start = (store.io_file.name, store.io_file.start) if is_member else (store.h5_file.filename, 0)
    return np.memmap(path, dtype, "r", start + offset, dataset.shape)


class _Member(io.FileIO):
    """The bytes of an uncompressed member of a zip file."""

    def __init__(self, path: str, member: zipfile.ZipInfo) -> None:
        super().__init__(path)
        lengths = _HEADER.unpack(os.pread(self.fileno(), _HEADER.size, member.header_offset))
        self.start, self._size = member.header_offset + _HEADER.size + sum(lengths), member.file_size
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self.tell(), os.SEEK_END: self._size}[whence]
        return super().seek(self.start + origin + offset) - self.start

    def tell(self) -> int:
        return super().tell() - self.start
