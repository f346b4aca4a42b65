"""Shorten each pass over the program's data, and find out which rows the whole pass has."""

import collections
import contextlib
import hashlib
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from typing import Any

from instep.base.frames import own_line
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.data import randomness
from instep.data.dataset import Dataset, passes_of
from instep.data.keras_input import read_whole
from instep.engine.replicas.backend import is_array
from instep.engine.replicas.values import PerReplica, Spread, flatten
from instep.state.exchange import share_arrays
from instep.state.replica_group import ReplicaGroup
from instep.tools.verification.side import Batch, Census, Observation, Side
from instep.training.input import pieces
from instep.training.input.sources import OwnBatches

import jax
import numpy as np

_MOST_ROWS, _MOST_SECONDS = 200_000, 10
_MOST_BATCHES, _MOST_BYTES = 500, 2**25  # of a pass, for a run in full
_LONG_PASS = "A pass over the data is endless or long, so only its start was checked for repeated and dropped rows."
_ONE_PIPELINE = "The input function ran once. Verify with several workers to check how they divide the rows."


class Inputs:
    """A dataset's first pass gives a few batches, and its last if that is short. Each later pass gives one.

    The second batch is cut so that the replicas do not divide it, unless the data has full batches alone.
    """

    def __init__(self, side: Side) -> None:
        self._is_whole = False
        self._side = side
        self._served: collections.Counter[Any] = collections.Counter()  # batches, by source
        self._passes = 0
        self._lengths: dict[Any, int | None] = {}  # of each source's whole pass, in batches, where that is known

    @contextlib.contextmanager
    def whole(self, is_whole: bool) -> Iterator[None]:
        """A block whose passes are left as they are, or not."""
        outer, self._is_whole = self._is_whole, is_whole
        try:
            yield
        finally:
            self._is_whole = outer

    def by_hand(self, step: Observation, arguments: Any, group: ReplicaGroup | None) -> Any:
        """The arguments of a step whose rows come from no distributed dataset, with the other run's in their place."""
        leaves, structure = flatten(arguments)
        own = {n: found for n, leaf in enumerate(leaves) if not self._served and (found := _own_pieces(leaf))}
        if group is None or not own:
            return arguments
        told = {n: _all_pieces(group, found * (len(group.local) // len(found))) for n, found in own.items()}
        is_spread = [any(not np.array_equal(piece, found[0]) for piece in found) for found in told.values()]
        chosen = [n for n, flag in zip(told, is_spread, strict=True) if flag or not any(is_spread)]
        largest = told[max(chosen, key=lambda n: told[n][0].size)]
        rows = Census(first=sum(map(len, largest)), is_per_replica=True)
        _add(rows, [_hashes([piece]) for piece in largest], range(group.size))
        batch = [np.concatenate(told[n]) if n in chosen else np.zeros(0) for n in told]
        (served,) = self._side.serve(("arguments", step.key), str(step), [batch], rows, None)
        for n, array, mine in zip(told, served, batch, strict=True):
            if array is not mine and array.shape == mine.shape and not isinstance(leaves[n], PerReplica):
                leaves[n] = jax.numpy.asarray(array)
        return structure.unflatten(leaves)

    def of_keras(self, source: Any, batches: Iterator[Any], workers: ProcessGroup) -> Iterator[Any]:
        """The pass that one of Keras's loops gets in place of these global batches."""
        return batches if self._is_whole else self._global(source, batches, workers)

    def _global(self, source: Any, batches: Iterator[Any], workers: ProcessGroup) -> Iterator[Any]:
        def look(batch: Any) -> Any:
            leaves, structure = jax.tree.flatten(read_whole(batch))
            return structure, [np.array(leaf) for leaf in leaves]

        def hashes(seen: Any) -> list[list[Any]]:
            return [_hashes(seen[1])]

        kept, rows = self._survey(source, map(look, batches), hashes, [0], workers)
        for batch in self._serve(source, [leaves for _, leaves in kept], rows, may_cut=True):
            yield kept[0][0].unflatten(batch)

    def of_a_dataset(self, dataset: Any, steps: Iterator[pieces.Pieces]) -> Iterator[pieces.Pieces]:
        """The pass that a distributed dataset gives in place of these steps."""
        group, is_own = dataset.group, isinstance(dataset, OwnBatches)
        if self._is_whole:
            yield from steps
            return

        def hashes(step: pieces.Pieces) -> list[list[Any]]:
            own = [_hashes(piece) for piece in zip(*step.pieces, strict=True)]
            return group.by_replica(group.workers.gather("the rows of a batch", own))  # type: ignore[no-any-return]

        by_worker = [device.process_index for device in group.devices]
        readers = (
            [0] * group.size if not is_own else range(group.size) if dataset.pipelines == group.size else by_worker
        )
        kept, rows = self._survey(dataset, steps, hashes, readers, group.workers)
        rows.is_per_replica, sources = is_own, dataset.sources if is_own else [dataset.source]
        pipelines = [passes_of(source).pipeline for source in sources if isinstance(source, Dataset)]
        if is_own and rows.marks:
            rows.is_fixed = all(
                group.workers.gather("the rows of a pass", all(_is_fixed(own, rows) for own in sources))
            )
        if is_own and not self._served[dataset]:
            cycles = [length for pipeline in pipelines for length in pipeline.cycles]
            rows.cycles = list(itertools.chain(*group.workers.gather("the repeated rows", cycles)))
        if is_own and dataset.pipelines == 1 < group.size:
            self._side.outcome.note(_ONE_PIPELINE)
        if not all(piece.ndim for step in kept for piece, *_ in step.pieces):  # Single numbers cannot be split anew.
            yield from self._at_length(dataset, kept)
            return
        batches = [[np.concatenate(_all_pieces(group, own)) for own in step.pieces] for step in kept]
        sizes = {len(batch[0]) for batch in batches}
        may_cut = any(own.may_end_short for own in pipelines) if pipelines else len(sizes) > 1
        rows.may_drop = not may_cut
        served = []
        for position, batch in enumerate(
            self._serve(dataset, batches, rows, any(group.workers.gather("a short batch", may_cut)))
        ):
            is_as_read = position < len(kept) and batch is batches[position]
            served.append(kept[position] if is_as_read else pieces.split(kept[0].structure.unflatten(batch), group))
        yield from self._at_length(dataset, served)

    def _at_length(self, source: Any, steps: list[pieces.Pieces]) -> Iterator[pieces.Pieces]:
        """The steps once, or else over and over for as long as the whole pass lasts."""
        length = self._lengths.get(source)
        if self._side.settings.has_long_passes:
            yield from itertools.islice(itertools.cycle(steps), length)
        else:
            yield from steps
            self._side.outcome.has_cut_a_pass |= length != len(steps)

    def _survey(
        self, source: Any, items: Iterator[Any], hashes: Any, readers: Sequence[int], workers: ProcessGroup
    ) -> tuple[list[Any], Census]:
        """The items to keep, and the rows of as much of a first pass as can be read in a short time."""
        is_first, rows = source is not None and not self._served[source], Census(is_whole=False)
        settings = self._side.settings
        kept = list(
            itertools.islice(items, _MOST_BATCHES if settings.is_in_full else settings.steps if is_first else 1)
        )
        for item in kept:
            _add(rows, hashes(item), readers)
            rows.first = rows.first or len(rows.hashes)
        if not is_first or settings.is_in_full:
            self._lengths[source] = (
                len(kept) if settings.is_in_full and len(kept) < _MOST_BATCHES else self._lengths.get(source)
            )
            return kept, Census(is_whole=False) if self._served[source] or settings.is_in_full else rows
        deadline = time.monotonic() + _MOST_SECONDS
        with randomness.unchanged(), progress.slow_work():
            length, short = len(kept), kept[:0]
            for item in items:
                _add(rows, own := hashes(item), readers)
                length += 1
                short = [item] if sum(map(len, own)) < rows.first else short
                if len(rows.hashes) >= _MOST_ROWS or any(
                    workers.gather("a look at the data", time.monotonic() > deadline)
                ):
                    self._side.outcome.note(_LONG_PASS)
                    return kept + short, rows
        rows.is_whole, self._lengths[source] = True, length
        return kept + short, rows

    def _serve(self, source: Any, batches: list[Batch], rows: Census, may_cut: bool) -> list[Batch]:
        if not batches:
            return []
        uneven = 1 - self._served[source] if self._side.settings.tries_uneven and may_cut else None
        length = self._lengths.get(source) or _MOST_BATCHES
        self._side.outcome.is_large |= (
            length > _MOST_BATCHES or length * sum(a.nbytes for a in batches[0]) > _MOST_BYTES
        )
        self._passes += 1
        served = self._side.serve(("pass", self._passes), f"step 1 ({own_line()})", batches, rows, uneven)
        self._served[source] += len(served)
        return served


def _own_pieces(leaf: Any) -> list[Any]:
    """Those of an argument that may be part of a batch."""
    if isinstance(leaf, Spread) and not leaf.is_input:
        return []
    found = list(leaf.values) if isinstance(leaf, PerReplica) else [leaf]
    are_rows = (
        is_array(own) and own.ndim and not jax.numpy.issubdtype(own.dtype, jax.dtypes.prng_key) for own in found
    )
    return found if all(are_rows) else []


def _all_pieces(group: ReplicaGroup, own: Sequence[Any]) -> list[np.ndarray]:
    """Each replica's piece, from this worker's."""
    arrays = [np.asarray(piece) for piece in own]
    if group.workers.count == 1:
        return arrays

    def of_all_workers(array: np.ndarray) -> list[np.ndarray]:
        if array.dtype.kind in "OUS":
            told = group.workers.gather("a batch", array.astype(str).tolist())
            return [np.array(text, str).reshape(-1, *array.shape[1:]).astype(array.dtype.kind) for text in told]
        return [theirs for (theirs,), _ in share_arrays(group.workers, "a batch", [array])]

    return group.by_replica(list(zip(*map(of_all_workers, arrays), strict=True)))


def _is_fixed(source: Any, rows: Census) -> bool:
    """Whether a further pass has rows of the first, and so no random augmentation."""
    if not isinstance(source, Dataset):
        return isinstance(source, list)
    with randomness.unchanged():
        np.random.seed(1)
        random.seed(1)
        again = [mark for batch in source.take(1) for _, mark in _hashes(jax.tree.leaves(pieces.to_host(batch)))]
    return bool(np.isin(again, rows.marks).mean() > 0.75) if again else not passes_of(source).pipeline.runs_code


def _hashes(arrays: Sequence[np.ndarray]) -> list[tuple[int, float]]:
    """For each row, a hash, and a weighted sum of its numbers that zeros at its end do not change."""

    def digest(row: Sequence[np.ndarray]) -> int:
        parts = (repr(part.tolist()).encode() if part.dtype.kind in "OUS" else part.tobytes() for part in row)
        return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=7).digest())

    def weighted(array: np.ndarray, number: int) -> Any:
        while array.ndim > 1:
            array = (array * np.sin(np.arange(array.shape[-1]) + array.ndim + 0.37 * number)).sum(-1)
        return array

    with_rows = [array[:, None] for array in arrays if array.ndim]
    with_rows = [array for array in with_rows if len(array) == len(with_rows[0])]
    numeric = [np.nan_to_num(array.real.astype("float64")) for array in with_rows if array.dtype.kind not in "OUS"]
    marks = sum(map(weighted, numeric, itertools.count()), np.zeros(len(with_rows[0]) if with_rows else 0))
    return list(zip(map(digest, zip(*with_rows, strict=True)), marks.tolist(), strict=True))


def _add(rows: Census, by_reader: Sequence[list[Any]], readers: Sequence[int]) -> None:
    for own, reader in zip(by_reader, readers, strict=True):
        rows.hashes += [digest for digest, _ in own]
        rows.marks += [mark for _, mark in own]
        rows.readers += [reader] * len(own)
