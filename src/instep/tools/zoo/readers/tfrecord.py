"""ImageNet's TFRecord shards.

A record is its length in 8 bytes, a checksum of those, a serialised `Example`, and a checksum of that.
"""

import array
import functools
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.cluster import progress
from instep.tools.zoo.readers.images import FETCH_AGAIN, Example, Images, check_label, checksum
from instep.tools.zoo.readers.search import find_files, unreadable

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory, text_format

CLASSES = 1000
_SHARD = re.compile(r"(?:[^.].*-)?(train|validation)(?:\.tfrecords?)?-(\d+)-of-(\d+)(?:\.tfrecords?)?(?:\.gz)?", re.I)
# The image's feature, the label's, and the first label: the Model Garden's, and TensorFlow Datasets'.
_LAYOUTS = (("image/encoded", "image/class/label", 1), ("image", "label", 0))
_HEADER = struct.Struct("<QI")
_CHECKED_BYTES = 1 << 28
# The part of TensorFlow's Example that holds bytes and integers.
_SCHEMA = """name: "example" syntax: "proto3"
message_type { name: "Bytes" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type { name: "Feature"
  field { name: "bytes" number: 1 type_name: "Bytes" } field { name: "integers" number: 3 type_name: "Integers" } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING } field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }"""


def find_shards(folder: Path) -> dict[str, list[Path]]:
    """The shards of "train" and of "validation", in order, as far as there are any."""
    splits: dict[str, dict[int, Path]] = {}
    totals: dict[str, int] = {}
    for path in find_files(folder, _SHARD):
        name, number, total = _SHARD.findall(path.name)[0]
        shards = splits.setdefault(name.lower(), {})
        if int(number) in shards or totals.setdefault(name.lower(), int(total)) != int(total):
            other = shards.get(int(number)) or next(iter(shards.values()))
            raise InputError(f"{other} and {path} belong to different sets of shards. Keep one set in --data-dir.")
        shards[int(number)] = path
    for name, shards in splits.items():
        if len(shards) < totals[name]:
            first = next(number for number in range(totals[name]) if number not in shards)
            raise InputError(
                f"{folder} has {len(shards)} of the {totals[name]} {name} shards: {name}-{first:05}-of-"
                f"{totals[name]:05} is missing. Copy the rest, or number these anew."
            )
    return {name: [shards[number] for number in sorted(shards)] for name, shards in splits.items()}


class Records(Images):
    """The records of some shards. Opening them reads each record's length, and checks the first 256 MiB in full."""

    def __init__(self, shards: list[Path]) -> None:
        self._shards = shards
        with ThreadPoolExecutor(8) as pool:
            self._offsets = list(pool.map(_offsets, shards))
        self._firsts = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])
        self.rows = int(self._firsts[-1])
        if not self.rows:
            raise InputError(f"{shards[0]} and the shards beside it hold no records. {FETCH_AGAIN}")
        self.identity = f"{self.rows} records #{checksum(self._firsts.tolist())}"
        checked = sum(int(np.searchsorted(o[1:], _CHECKED_BYTES - s, "right")) for o, s in self._with_starts())
        self.stamp = checksum((len(picture), label) for picture, label in map(self.read, range(checked)))

    def read(self, row: int) -> Example:
        shard, number = self._place(row)
        start, end = self._offsets[shard][number : number + 2].tolist()
        try:
            with self._shards[shard].open("rb", buffering=0) as file:
                record = os.pread(file.fileno(), end - start - _HEADER.size, start + _HEADER.size)
        except OSError as error:
            raise unreadable(self._shards[shard], error) from None
        if _masked_crc(content := record[:-4]) != int.from_bytes(record[-4:], "little"):
            raise InputError(f"{self.name(row)} is damaged: its checksum is wrong. {FETCH_AGAIN}")
        return _parse(content, self.name(row))

    def name(self, row: int) -> str:
        shard, number = self._place(row)
        return f"record {number + 1} of {self._shards[shard]}"

    def _place(self, row: int) -> tuple[int, int]:
        shard = int(np.searchsorted(self._firsts, row, "right")) - 1
        return shard, row - int(self._firsts[shard])

    def _with_starts(self) -> list[tuple[np.ndarray, int]]:
        """Each shard's offsets, and the bytes of the shards before it."""
        starts = np.cumsum([0, *(offsets[-1] for offsets in self._offsets)]).tolist()
        return list(zip(self._offsets, starts, strict=False))


def _offsets(path: Path) -> np.ndarray:
    """Where each record starts, and where the last one ends."""
    offsets = array.array("q", [0])
    progress.report_progress()
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            while offsets[-1] < size:
                header = os.pread(file.fileno(), _HEADER.size, offsets[-1])
                length, crc = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
                if len(header) == _HEADER.size and crc != _masked_crc(header[:8]):
                    raise InputError(_bad_header(path, len(offsets), header))
                if offsets[-1] + _HEADER.size + length + 4 > size:
                    raise InputError(f"{path} is truncated: it ends inside record {len(offsets)}. {FETCH_AGAIN}")
                offsets.append(offsets[-1] + _HEADER.size + length + 4)
    except OSError as error:
        raise unreadable(path, error) from None
    return np.array(offsets)


def _bad_header(path: Path, number: int, header: bytes) -> str:
    if number == 1 and header.startswith(b"\x1f\x8b"):
        return f"{path} is compressed, so its records cannot be read in a shuffled order. Unpack it with gzip."
    return f"record {number} of {path} is damaged, or no TFRecord: the checksum of its length is wrong. {FETCH_AGAIN}"


def _masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _parse(content: bytes, where: str) -> Example:
    try:
        features = {entry.key: entry.value for entry in _example_class().FromString(content).features.entries}
    except message.DecodeError:
        features = {}
    for image, label, first in _LAYOUTS:
        if image in features and label in features:
            pictures, labels = features[image].bytes.value, features[label].integers.value
            if len(pictures) == len(labels) == 1:
                return Example(pictures[0], check_label(labels[0], CLASSES, where, first))
    raise InputError(
        f"{where} has the features {sorted(features)}. Each record must be an Example with one image/encoded and one "
        "image/class/label."
    )


@functools.cache
def _example_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
