"""ImageNet's TFRecord shards, with an index, so that each epoch can mix all their records."""

import re

from instep.base import storage
from instep.base.errors import InputError
from instep.data.files.blocks import Fault
from instep.data.files.examples import features_of
from instep.data.files.records import offsets_in, record_at
from instep.tools.zoo.readers.images import FETCH_AGAIN, Example, Images, check_label, checksum
from instep.tools.zoo.readers.search import find_files

import numpy as np

CLASSES = 1000
_SHARD = re.compile(r"(?:[^.].*-)?(train|validation)(?:\.tfrecords?)?-(\d+)-of-(\d+)(?:\.tfrecords?)?(?:\.gz)?", re.I)
# The image's feature, the label's, and the first label: the Model Garden's, and TensorFlow Datasets'.
_LAYOUTS = (("image/encoded", "image/class/label", 1), ("image", "label", 0))
_CHECKED_BYTES = 1 << 28


def find_shards(folder: storage.AnyPath) -> dict[str, list[storage.AnyPath]]:
    """The shards of "train" and of "validation", in order, as far as there are any."""
    splits: dict[str, dict[int, storage.AnyPath]] = {}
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

    def __init__(self, shards: list[storage.AnyPath]) -> None:
        self._shards = shards
        self._offsets = list(storage.each(offsets_in, shards))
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
        with storage.explained(f"{self._shards[shard]} cannot be read"):
            record = storage.read_range(self._shards[shard], start, end)
        try:
            return _parse(record_at(record), self.name(row))
        except Fault as fault:
            raise InputError(f"{self.name(row)} {fault.text}") from None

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


def _parse(content: bytes, where: str) -> Example:
    try:
        features = features_of(content)
    except InputError:
        features = {}
    for image, label, first in _LAYOUTS:
        if image in features and label in features:
            (first_kind, pictures), (second_kind, labels) = features[image], features[label]
            if len(pictures) == len(labels) == 1 and (first_kind, second_kind) == ("string", "int64"):
                return Example(pictures[0], check_label(labels[0], CLASSES, where, first))
    raise InputError(
        f"{where} has the features {sorted(features)}. Each record must be an Example with one image/encoded and one "
        "image/class/label."
    )
