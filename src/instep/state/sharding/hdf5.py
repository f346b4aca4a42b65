"""Let every worker run a library's own saving code, as it has to if that reads sharded variables.

HDF5 would truncate a file that another worker is writing, and then fail on its lock. So in a job of several workers
each writes a new file under a name of its own, and puts it in place when it flushes, closes or drops it.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from instep.base.adapters.patching import wrap
from instep.cluster import job

import h5py

_drafts: dict[str, Any] = {}  # by a draft's name, the finalizer that puts it in place


def install() -> None:
    """Patch h5py, once."""
    wrap(h5py.File, "__init__", _open)
    for name in ("flush", "close"):
        wrap(h5py.File, name, _write_out)


@contextlib.contextmanager
def needed_by_drafts() -> Iterator[None]:
    """A block that reads a value. If it fails, the files that are being written cannot be whole, and are dropped."""
    try:
        yield
    except BaseException:
        while _drafts:
            draft, publish = _drafts.popitem()
            if publish.detach():
                Path(draft).unlink(missing_ok=True)
        raise


def _open(stock: Any, file: h5py.File, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    is_new_file = mode == "w" and isinstance(name, str | os.PathLike) and not (args or kwargs.get("driver"))
    if not is_new_file or job.workers().count == 1 or (os.path.exists(name) and not os.path.isfile(name)):
        stock(file, name, mode, *args, **kwargs)
        return
    path = Path(os.path.realpath(name))
    draft = str(path.with_name(f".{path.name}.worker-{job.workers().rank}"))
    stock(file, draft, mode, *args, **kwargs)
    _drafts[draft] = weakref.finalize(file, _publish, draft, path, os.getpid())


def _write_out(stock: Any, file: h5py.File) -> None:
    publish = _drafts.get(file.filename) if _drafts and file else None
    stock(file)
    if publish is not None:
        publish()


def _publish(draft: str, path: Path, process: int) -> None:
    _drafts.pop(draft, None)
    if os.getpid() == process:
        os.replace(draft, path)
