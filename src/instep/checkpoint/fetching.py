"""Bring a worker the files of a checkpoint that it needs, checked. Orbax reads only from a file system."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.scratch import Scratch
from instep.checkpoint import arrays, manifest
from instep.cluster.process_group import ProcessGroup

Files = Mapping[str, list[int]]


def verify_share(path: storage.AnyPath, files: Files, workers: ProcessGroup) -> None:
    """This worker's part of the check of a whole checkpoint. In a bucket the checksums wait for `Copies`."""
    if isinstance(path, Path):
        manifest.verify(path, dict(list(files.items())[workers.rank :: workers.count]))
    elif workers.is_chief:
        sizes = {str(own.relative_to(path)): facts.st_size for own, facts in path.entries(is_deep=True) if facts}
        for name, (size, _) in files.items():
            manifest.check_size(name, sizes.get(name), size)


class Copies:
    """Of a checkpoint in a bucket, until it is closed or dropped. One on a file system is read where it lies."""

    def __init__(self, path: storage.AnyPath, files: Files, index: arrays.Index) -> None:
        self._path, self._files, self._index = path, files, index
        self._scratch = Scratch() if isinstance(path, storage.BucketPath) else None
        self._local = self._scratch.path if self._scratch else Path(path)
        self._fetched: set[str] = set()
        self.name = f"the checkpoint {path}"

    def read(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """As `arrays.read`."""
        return arrays.read(self.fetch(wanted), self._index, wanted)

    def fetch(self, wanted: Mapping[str, Any]) -> Path:
        """The folder in which `arrays.read` finds these. It raises Damaged for a file that is."""
        if self._scratch and wanted:
            by_key = {arrays.key_of(self._index[name]): (self._index[name], own) for name, own in wanted.items()}
            below: dict[str, list[str]] = {key: [] for key in by_key}
            # OCDBT mixes the shards of many arrays in a file, so all of it is needed.
            is_mixed, common = any(name.endswith(".ocdbt") for name in self._files), list[str]()
            for name in self._files:
                folder, _, inside = name.removeprefix("arrays/").partition("/")
                (common if is_mixed or not inside else below.get(folder, [])).append(name)
            described = [name for names in below.values() for name in names if name.endswith("/zarr.json")]
            self._get(common + described)
            self._get([name for key, names in below.items() for name in self._chunks(key, names, *by_key[key])])
        return self._local / "arrays"

    def close(self) -> None:
        """Delete them."""
        if self._scratch:
            self._scratch.close()

    def _chunks(self, key: str, names: Sequence[str], entry: Mapping[str, Any], sharding: Any) -> Iterator[str]:
        """Those of an array's files that hold some of this worker's shards."""
        if not names or sharding is None or "key" not in entry:
            yield from names
            return
        chunk = arrays.chunk_shape(self._local / "arrays" / key)
        boxes = [
            [range(own.start // size, math.ceil(own.stop / size)) for own, size in zip(box, chunk, strict=True)]
            for box in arrays.own_boxes(entry, sharding)
        ]
        for name in names:
            place = list(map(int, re.findall(r"/(\d+)", name)))
            if any(all(number in span for number, span in zip(place, box, strict=False)) for box in boxes):
                yield name

    def _get(self, names: Sequence[str]) -> None:
        def get(name: str) -> None:
            source = self._path / name
            assert isinstance(source, storage.BucketPath)
            try:
                source.download(self._local / name, self._files[name][0])
            except FileNotFoundError:
                raise manifest.Damaged(f"{name} is missing") from None
            manifest.verify(self._local, {name: self._files[name]})
            self._fetched.add(name)

        storage.each(get, [name for name in names if name not in self._fetched])
