"""Find the newest snapshot that the hosts still hold whole, and bring each worker the pieces that it needs."""

import collections
import contextlib
import functools
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.checkpoint import arrays
from instep.checkpoint.snapshots import parts
from instep.checkpoint.snapshots.courier import courier_of
from instep.checkpoint.snapshots.files import Stored, stored_in
from instep.cluster import progress, supervised
from instep.cluster.process_group import ProcessGroup
from instep.state.sharding import padding

import google_crc32c
import jax
import numpy as np

OWNERS = ""  # the name of the array that holds the nodes of the models and the optimizers, as JSON
_superseded: set[str] = set()  # topics


@functools.cache
def _inherited() -> dict[int, list[Stored]]:
    found = {}
    for path in supervised.terms.inherited:
        with contextlib.suppress(OSError):
            file = os.open(path, os.O_RDWR)
            found[file] = list(stored_in(file))
    return found


def supersede(topic: str) -> None:
    """All workers have a newer snapshot. Empty the files that hold nothing else."""
    _superseded.add(topic)
    for file, stored in list(_inherited().items()):
        if all(own.manifest["topic"] in _superseded for own in stored):
            os.ftruncate(file, 0)
            os.close(file)
            del _inherited()[file]


class Snapshot:
    """It stands in for a checkpoint's files."""

    name = "the snapshot in memory"

    def __init__(self, workers: ProcessGroup, own: Mapping[str, Stored], holders: Mapping[str, Sequence[int]]) -> None:
        """By part, `own` has where this host holds it, and `holders` all ranks that can read it."""
        self._workers, self._own, self._holders = workers, own, holders
        tables = {part: _table(own[part], part) for part, ranks in holders.items() if ranks[0] == workers.rank}
        manifest = own[first].manifest if (first := next(iter(holders))) in tables else None
        told = workers.gather("the content of a snapshot", [tables, manifest])
        self.manifest: dict[str, Any] = told[holders[first][0]][1]
        self._pieces: dict[str, list[tuple[str, int, parts.Piece]]] = {}
        for part, table in (item for theirs, _ in told for item in theirs.items()):
            for piece in parts.pieces_in(table):
                place = parts.LENGTH.size + len(table) + piece.place
                self._pieces.setdefault(piece.name, []).append((part, place, piece))
        self._fetched: dict[tuple[str, int], bytes] = {}
        self.fetch({OWNERS: None})
        owners = json.loads(self.read({OWNERS: None})[OWNERS].tobytes())
        nodes = [own | {"state": own["state"] | owners} for own in map(json.loads, self.manifest["workers"])]
        index = {name: {"shape": own[0][2].shape, "dtype": own[0][2].dtype} for name, own in self._pieces.items()}
        self.content = {"step": self.manifest["step"], "arrays": index, "workers": nodes}

    def fetch(self, wanted: Mapping[str, Any]) -> None:
        """Get from other hosts what `read` will need for these shardings. All workers must call this."""
        workers, missing = self._workers, []
        for name, sharding in wanted.items():
            for part, place, piece in self._pieces[name]:
                is_here = part in self._own or (part, place) in self._fetched
                if not is_here and any(_overlap(box, piece) for box in self._boxes(name, sharding)):
                    holders = self._holders[part]
                    missing.append([holders[workers.rank % len(holders)], part, place, piece.size])
        if not any(asked := workers.gather("the pieces of a snapshot", missing)):
            return
        courier = courier_of(workers)
        for rank, theirs in enumerate(asked):
            for holder, part, place, size in theirs:
                if holder == workers.rank:
                    courier.send(rank, self._own[part].chunks(part, place, size))
        for holder, part, place, size in asked[workers.rank]:
            self._fetched[part, place] = b"".join(courier.receive(holder, size))

    def read(self, wanted: Mapping[str, Any]) -> dict[str, Any]:
        """Each array with the sharding that is given for it, or for None as a NumPy array. It waits for nobody."""
        found: dict[str, Any] = {}
        for name, sharding in wanted.items():
            boxes = self._boxes(name, sharding)
            blocks = {key: self._assemble(name, box) for key, box in {str(box): box for box in boxes}.items()}
            if sharding is None:
                (found[name],) = blocks.values()
                continue
            shape = padding.stored_shape(self._pieces[name][0][2].shape, sharding)
            own = jax.device_put(
                [blocks[str(box)] for box in boxes], list(sharding.addressable_devices_indices_map(shape))
            )
            found[name] = jax.make_array_from_single_device_arrays(shape, sharding, own)
        return found

    def close(self) -> None:
        self._fetched = {}

    def _boxes(self, name: str, sharding: Any) -> list[list[range]]:
        shape = self._pieces[name][0][2].shape
        return [list(map(range, shape))] if sharding is None else arrays.own_boxes({"shape": shape}, sharding)

    def _assemble(self, name: str, box: Sequence[range]) -> np.ndarray:
        first = self._pieces[name][0][2]
        block = np.zeros(list(map(len, box)), jax.numpy.dtype(first.dtype))
        left = math.prod(len(range(own.start, min(own.stop, n))) for own, n in zip(box, first.shape, strict=True))
        for part, place, piece in {str(own[2].corner): own for own in self._pieces[name]}.values():
            if overlap := _overlap(box, piece):
                data = self._fetched.get((part, place)) or b"".join(self._own[part].chunks(part, place, piece.size))
                values = np.frombuffer(data, block.dtype).reshape(piece.block)[overlap[1]]
                block[overlap[0]], left = values, left - values.size
        if left:
            raise InputError(
                f"Only some workers had {name}. Give every worker the same variables, with the same names."
            )
        return block


def newest(topic: str, workers: ProcessGroup, mark: str | None = None) -> Snapshot | None:
    """One that earlier workers have left. `mark` tells this loop from others that would have its topic."""
    own = collections.defaultdict(list)
    everything = [one for found in _inherited().values() for one in found if topic not in _superseded]
    everything = [one for one in everything if one.manifest["launch"] == supervised.terms.launch]
    for stored in (one for one in everything if one.manifest["topic"] == topic):
        own[tuple(stored.manifest["id"])].append(stored)
    listing = [[key, found[0].manifest["step"], found[0].manifest["needed"]] for key, found in own.items()]
    is_another = _is_another([one.manifest for one in everything], topic, mark, workers.count)
    told = workers.gather("the search for a snapshot", [listing, is_another])
    known = {tuple(key): rest for theirs, _ in told for key, *rest in theirs}
    if any(theirs for _, theirs in told):
        return None
    # Within one start, a loop may have gone back to an earlier step on purpose.
    last = {start: known[start, serial][0] for start, serial in sorted(known)}
    for key in sorted(known, key=lambda key: (min(known[key][0], last[key[0]]), key), reverse=True):
        needed = known[key][1]
        held = {part: found for part in needed if (found := next((s for s in own[key] if _is_whole(s, part)), None))}
        told = workers.gather("the search for a snapshot", list(held))
        holders = {part: [rank for rank, theirs in enumerate(told) if part in theirs] for part in needed}
        if all(holders.values()):
            return Snapshot(workers, held, holders)
    if known and workers.is_chief:
        print("instep: too many hosts were lost at once, and a part of the state with them.", file=sys.stderr)
    return None


def _is_another(manifests: Sequence[Mapping[str, Any]], topic: str, mark: str | None, workers: int) -> bool:
    """Whether a loop has ended under this topic with another mark, as when a sweep now skips its first trials.

    A script's settings may also follow the number of workers. A sweep then shows in the same call at another step.
    """
    ended = [own for own in manifests if own["topic"] == topic and own["mark"] not in (None, mark)]
    is_sweep = any(own["topic"] != topic and own["topic"].split("@")[0] == topic.split("@")[0] for own in manifests)
    return any(is_sweep or len(own["workers"]) == workers for own in ended)


def has_other_than(topic: str) -> bool:
    """Whether this host holds an unfinished loop of another topic, which is ahead of this process."""
    manifests = (own.manifest for stored in _inherited().values() for own in stored)
    return any(
        own["topic"] not in (topic, *_superseded) and own["mark"] is None and own["steps"] > progress.now.step
        for own in manifests
    )


def _is_whole(stored: Stored, part: str) -> bool:
    if part not in stored.manifest["held"]:
        return False
    return bool(functools.reduce(google_crc32c.extend, stored.chunks(part), 0) == parts.checksum_of(part))


def _table(stored: Stored, part: str) -> str:
    (size,) = parts.LENGTH.unpack(next(stored.chunks(part, 0, parts.LENGTH.size)))
    return b"".join(stored.chunks(part, parts.LENGTH.size, size)).decode()


def _overlap(box: Sequence[range], piece: parts.Piece) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
    """The values that both hold, as slices of the box and of the piece."""
    in_box, in_piece = [], []
    for own, corner, size, whole in zip(box, piece.corner, piece.block, piece.shape, strict=True):
        if (first := max(own.start, corner)) >= (end := min(own.stop, corner + size, whole)):
            return None
        in_box.append(slice(first - own.start, end - own.start))
        in_piece.append(slice(first - corner, end - corner))
    return tuple(in_box), tuple(in_piece)
