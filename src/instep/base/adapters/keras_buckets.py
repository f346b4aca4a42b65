"""Have Keras reach s3:// and gs:// as instep does, so with its retries and errors, and for every kind of its files.

This module loads as soon as Keras has, and before the trainer adapter, which decides which worker writes.
"""

import contextlib
import json
import os
import posixpath
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.adapters.patching import wrap
from instep.base.scratch import Scratch
from instep.base.storage import BucketPath

import keras
from keras.src.legacy.saving import legacy_h5_format
from keras.src.saving import saving_api, saving_lib
from keras.src.utils import file_utils

_Stock = Callable[..., Any]
_PUSH_SECONDS = 30.0  # between uploads of TensorBoard's events within an epoch
_IN_A_BUCKET: dict[str, _Stock] = {
    "exists": BucketPath.exists,
    "File": BucketPath.open,
    "getmtime": lambda path: path.stat().st_mtime,
    "isdir": BucketPath.is_dir,
    "join": lambda path, *names: posixpath.join(str(path), *names),
    "listdir": lambda path: [own.name for own in path.iterdir()],
    "makedirs": BucketPath.mkdir,
    "remove": BucketPath.unlink,
    "rmtree": BucketPath.remove_all,
}


def _divert(name: str, own: _Stock) -> None:
    def choose(stock: _Stock, path: Any, *args: Any, **kwargs: Any) -> Any:
        place = storage.in_bucket(path)
        return stock(path, *args, **kwargs) if place is None else own(place, *args, **kwargs)

    wrap(file_utils, name, choose)


def _copy(stock: _Stock, src: Any, dst: Any) -> None:
    source, target = storage.in_bucket(src), storage.in_bucket(dst)
    if source is None and target is None:
        stock(src, dst)
        return
    with Scratch() as scratch:
        local = Path(src) if source is None else Path(dst) if target is None else scratch / "file"
        if source is not None:
            source.download(local)
        if target is not None:
            target.upload(local)


def _save(stock: _Stock, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
    """A save that fails leaves the earlier file. The list of a sharded model's files goes last."""
    if (path := storage.in_bucket(filepath)) is None:
        stock(model, filepath, *args, **kwargs)
        return
    path.mkdir()
    with contextlib.closing(storage.Mirror(path.parent)) as mirror:
        stock(model, str(mirror.path / path.name), *args, **kwargs)
        mirror.push_in_turn(is_last=lambda file: file.suffix == ".json")


def _load(stock: _Stock, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    if (path := storage.in_bucket(filepath)) is None:
        return stock(filepath, *args, **kwargs)
    with Scratch() as scratch:
        for file in (not path.is_file() and list(path.rglob("*"))) or [path]:
            if ".." not in (name := file.relative_to(path.parent)).parts:
                file.download(scratch / name)
        if path.name.endswith(".weights.json"):
            listed = json.loads((scratch / path.name).read_bytes())["weight_map"].values()
            for shard in {Path(own).name for own in keras.tree.flatten(list(listed))}:
                path.with_name(shard).download(scratch / shard)
        return stock(str(scratch / path.name), *args, **kwargs)


def _load_weights(stock: _Stock, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
    return _load(lambda local: stock(model, local, *args, **kwargs), filepath)


def _set_model(stock: _Stock, board: Any, model: Any) -> None:
    """Its writers and the profiler get a local folder."""
    given, mirror = board.log_dir, vars(board).get("_instep_mirror")
    if (path := storage.in_bucket(given)) is None:
        stock(board, model)
        return
    if mirror is None or mirror.target != path:
        path.mkdir()
        board._instep_mirror, board._instep_pushed = storage.Mirror(path), time.monotonic()
    board.log_dir = os.fspath(board._instep_mirror.path)
    try:
        stock(board, model)
    finally:
        board.log_dir = given


def _pushing(seconds: float) -> _Stock:
    def run(stock: _Stock, board: Any, *args: Any, **kwargs: Any) -> None:
        stock(board, *args, **kwargs)
        if hasattr(board, "_instep_mirror") and time.monotonic() - board._instep_pushed >= seconds:
            for writer in board._writers.values():
                writer.flush()
            board._instep_mirror.push()
            board._instep_pushed = time.monotonic()

    return run


for _name, _own in _IN_A_BUCKET.items():
    _divert(_name, _own)
wrap(file_utils, "copy", _copy)
wrap(saving_lib, "save_model", _save)
wrap(saving_lib, "save_weights_only", _save)
wrap(legacy_h5_format, "save_model_to_hdf5", _save)
wrap(saving_lib, "load_model", _load)
wrap(legacy_h5_format, "load_model_from_hdf5", _load)
wrap(saving_api, "load_weights", _load_weights)
wrap(keras.callbacks.TensorBoard, "set_model", _set_model)
for _name, _seconds in (("on_epoch_end", 0.0), ("_close_writers", 0.0), ("_write_scalar", _PUSH_SECONDS)):
    wrap(keras.callbacks.TensorBoard, _name, _pushing(_seconds))
