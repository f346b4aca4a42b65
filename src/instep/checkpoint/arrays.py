"""A checkpoint's arrays, in one Orbax tree. Orbax spends milliseconds on each, so the small ones share one."""

import asyncio
import errno
import functools
import json
import logging
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instep.base.adapters import orbax_hosts
from instep.cluster.devices import worker_of
from instep.state.options import Bucketing
from instep.state.sharding import padding, shards

import jax
import numpy as np

_PACK = "pack"
_LARGEST_PACKED = 2**21  # bytes
_IN_FLIGHT = 2**26  # bytes
_IN_PLACE = {"file_io_locking": {"mode": "non_atomic"}, "file_io_concurrency": {"limit": 128}}

Index = dict[str, dict[str, Any]]  # by name: "shape", "dtype", and either "offset" in the pack or "key" in the tree


def is_shared_work(array: Any) -> bool:
    """Whether each worker writes a part of it."""
    return isinstance(array, jax.Array) and shards.is_joint(array.sharding)


def snapshot(
    arrays: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], is_chief: bool
) -> tuple[Index, dict[str, Any]]:
    """The index, and this worker's part of the tree. Only shards are left on the devices.

    `shapes` has the true shape of each array that is padded.
    """
    index: Index = {}
    tree, small, offset = {}, [], 0
    for number, (name, array) in enumerate(arrays.items()):
        entry = index[name] = {"shape": list(shapes.get(name, array.shape)), "dtype": array.dtype.name}
        if is_shared_work(array) or array.nbytes > _LARGEST_PACKED:
            entry["key"] = f"array_{number}"
            if is_shared_work(array) or is_chief:
                tree[entry["key"]] = array if is_shared_work(array) else np.array(array, array.dtype.name)
        else:
            entry["offset"], offset = offset, offset + array.nbytes
            small.append(array)
    if is_chief:
        flat = [np.ravel(np.asarray(array, array.dtype.name)).view(np.uint8) for array in jax.device_get(small)]
        tree[_PACK] = np.concatenate([*flat, np.zeros(1, np.uint8)])  # Orbax refuses an empty array.
    return index, tree


def start_writing(folder: Path, tree: dict[str, Any], merges: bool) -> Callable[[], None]:
    """Take the shards off the devices, and return the function that writes everything.

    If it `merges`, each worker writes few files, and `finish` must follow.
    """

    def start() -> list[Any]:
        return list(asyncio.run(handler.async_save(_path(folder), args=_orbax().args.PyTreeSave(tree))))

    def write() -> None:
        try:
            for future in started or start():
                future.result()
        except Exception as error:
            raise _as_os_error(error) from error

    is_shared = any(map(is_shared_work, tree.values()))
    handler, started = (
        _handler(merges, _limit(map(_shard_bytes, tree.values()))),
        [],
    )  # A thread could not import Orbax once the program has ended.
    if is_shared:
        with ThreadPoolExecutor(1) as thread:  # A notebook's thread has an event loop already.
            started = thread.submit(start).result()
    return write


def is_worth_waiting_for(tree: Mapping[str, Any]) -> bool:
    """Whether training should wait for the writing. On a CPU it would otherwise hold its shards twice."""
    shared = [array for array in tree.values() if is_shared_work(array)]
    is_on_cpu = any(device.platform == "cpu" for array in shared[:1] for device in array.sharding.device_set)
    return is_on_cpu and sum(_shard_bytes(own) * len(own.addressable_shards) for own in shared) > 2 * _IN_FLIGHT


def own_files(folder: Path, is_private: bool) -> list[Path]:
    """Those that this worker is known to have written its shards to."""
    return list((folder if is_private else folder / f"ocdbt.process_{worker_of(jax.local_devices()[0])}").rglob("*"))


def key_of(entry: Mapping[str, Any]) -> str:
    """The array of the tree that holds an entry of the index."""
    return str(entry.get("key", _PACK))


def chunk_shape(folder: Path) -> list[int]:
    """That of the part of an array which one file holds, where there is no OCDBT."""
    return list(json.loads((folder / "zarr.json").read_bytes())["chunk_grid"]["configuration"]["chunk_shape"])


def own_boxes(entry: Mapping[str, Any], sharding: Any) -> list[list[range]]:
    """The parts of an array that `read` gives this worker."""
    shape = padding.stored_shape(entry["shape"], sharding)
    places = sharding.addressable_devices_indices_map(shape).values()
    return [[range(size)[own] for own, size in zip(place, shape, strict=True)] for place in places]


def finish(folder: Path, merges: bool, padded: Iterable[Mapping[str, Any]]) -> None:
    """Join the workers' parts, and end each array that they wrote with padding where its entry of the index says."""
    import tensorstore

    try:
        if merges:
            _handler(True).finalize(_path(folder))
        for entry in padded:
            store: dict[str, Any] = {"driver": "file", "path": f"{folder.resolve()}/"}
            store = {"driver": "ocdbt", "base": store} if merges else store
            spec = {"driver": "zarr3", "kvstore": store, "path": entry["key"]}
            array = tensorstore.open(spec, context=None if merges else tensorstore.Context(_IN_PLACE)).result()
            array.resize(exclusive_max=entry["shape"], resize_metadata_only=True).result()
    except Exception as error:
        raise _as_os_error(error) from error


def read(folder: Path, index: Index, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Each wanted array with the sharding that is given for it, or for None as a NumPy array. It waits for nobody."""
    orbax, arguments = _orbax(), {}
    for name, sharding in wanted.items():
        if "key" in index[name] and sharding is not None:
            shape = padding.stored_shape(index[name]["shape"], sharding)
            arguments[index[name]["key"]] = orbax.ArrayRestoreArgs(
                sharding=sharding, global_shape=shape, strict=shape == tuple(index[name]["shape"])
            )
        else:
            arguments[key_of(index[name])] = orbax.RestoreArgs(restore_type=np.ndarray)
    if not arguments:
        return {}
    request = orbax.args.PyTreeRestore(dict.fromkeys(arguments, 0), restore_args=arguments, partial_restore=True)
    sizes = (_bytes(index[name]) for name in wanted)
    pack = max((own.get("offset", 0) for own in index.values()), default=0) + _LARGEST_PACKED
    tree = _handler(True, 2 * _limit([*sizes, pack])).restore(_path(folder), args=request)

    def take(entry: dict[str, Any], sharding: Any) -> Any:
        if "key" in entry:
            return find(tree, entry)
        whole = find(tree, entry).copy()
        return whole if sharding is None else padding.cut(whole, sharding)

    return {name: take(index[name], sharding) for name, sharding in wanted.items()}


def in_batches(names: Sequence[str], index: Index) -> list[list[str]]:
    """The names in runs that are worth a `read` each. Those in the pack share one."""
    packed, others = ([name for name in names if ("key" in index[name]) is own] for own in (False, True))
    runs = Bucketing(bytes_per_pack=4 * _IN_FLIGHT).split([_bytes(index[name]) for name in others])
    return [packed, *([others[position] for position in run] for run in runs)]


def _bytes(entry: Mapping[str, Any]) -> int:
    return int(math.prod(entry["shape"]) * jax.numpy.dtype(entry["dtype"]).itemsize)


def find(tree: Mapping[str, Any], entry: Mapping[str, Any]) -> Any:
    """The array of an entry of the index, which may be a view of the pack."""
    if "key" in entry:
        return tree[entry["key"]]
    dtype, start = jax.numpy.dtype(entry["dtype"]), entry["offset"]
    return tree[_PACK][start : start + _bytes(entry)].view(dtype).reshape(entry["shape"])


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # slow to import

    orbax_hosts.number_hosts_with(worker_of)  # On a TPU slice, the chief need not be JAX's process 0.
    return orbax.checkpoint


def _path(folder: Path) -> Any:
    from etils import epath

    return epath.Path(folder)


def _shard_bytes(array: Any) -> int:
    return int(array.addressable_shards[0].data.nbytes if isinstance(array, jax.Array) else array.nbytes)


def _limit(sizes: Iterable[int]) -> int:
    """The bytes that Orbax may have in flight, each of which TensorStore copies. The largest array must fit."""
    return _IN_FLIGHT * (1 + max(sizes, default=0) // _IN_FLIGHT)


@functools.cache
def _handler(merges: bool, limit: int = _IN_FLIGHT) -> Any:
    """A handler has none of the barriers of Orbax's checkpointers, at which a lost worker would keep all waiting.

    OCDBT lets several workers write few files, but costs time, and needs locks and renaming. Without it each file is
    written in place. Reading finds out whether it was used.
    """
    orbax = _orbax()
    # Each of its threads would log the traceback of an error that is raised anyway.
    logging.getLogger("absl").addFilter(lambda record: "run() raised an exception" not in str(record.msg))
    handlers = orbax.type_handlers
    kinds = (kind if merges else _in_place(kind) for kind in (handlers.NumpyHandler, handlers.ArrayHandler))
    registry = handlers.create_type_handler_registry(
        (np.ndarray, next(kinds)()),
        (jax.Array, next(kinds)(use_replica_parallel=False, array_metadata_store=None)),
    )
    return orbax.PyTreeCheckpointHandler(
        use_ocdbt=merges,
        use_zarr3=True,
        use_compression=False,
        type_handler_registry=registry,
        save_concurrent_gb=limit / 1e9,
        restore_concurrent_gb=limit / 1e9,
    )


def _in_place(kind: Any) -> Any:
    """TensorStore would lock each file, and then rename it. The manifest makes the whole atomic anyway."""
    import tensorstore

    context = tensorstore.Context(_IN_PLACE)

    class InPlace(kind):
        async def serialize(self, values: Any, infos: Any, args: Any = None) -> Any:
            return await super().serialize(values, [info.replace(ts_context=context) for info in infos], args)

    return InPlace


def _as_os_error(error: Exception) -> OSError:
    """TensorStore gives the system's error only as text."""
    if isinstance(error, OSError):
        return OSError(error.errno, error.strerror or str(error))
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOENT)
    code = next((code for code in codes if os.strerror(code) in str(error)), None)
    code = code or (errno.ENOENT if str(error).startswith("NOT_FOUND") else None)
    return OSError(code, os.strerror(code) if code else str(error).partition(" [")[0])
