"""Find the worker whose copy of the state is not the others'."""

import collections
from collections.abc import Mapping, Sequence
from typing import NoReturn

from instep.base.errors import Corrupted
from instep.checkpoint.snapshots import parts
from instep.cluster import supervised
from instep.cluster.launch.status import CORRUPT, ROUNDING
from instep.cluster.process_group import ProcessGroup

import google_crc32c
import numpy as np

_ROUNDING = 1e-5


def check(
    workers: ProcessGroup,
    step: int,
    names: Sequence[Mapping[str, str]],
    odd: Sequence[str | None],
    layout: parts.Layout,
    slot: np.ndarray,
) -> None:
    """Raise on all workers if two hold the same blocks with other bits. `names` has each one's parts.

    By then a wrong weight has spoilt every replica's gradients, so the repair is to go back to the snapshot before.
    """
    for rank, array in enumerate(odd):
        if array is not None:
            _raise(f"the devices of {workers.names[rank]} hold different copies of {array}", step, rank, CORRUPT)
    for kind in (parts.SHARED, parts.SHARDS):
        holders = collections.defaultdict(list)
        for rank, own in enumerate(names):
            if kind in own:
                holders[parts.table_of(own[kind])].append(rank)
        for ranks in holders.values():
            if len(versions := collections.Counter(names[rank][kind] for rank in ranks)) == 1:
                continue
            (usual, most), (_, next_most) = versions.most_common(2)
            right, wrong = (next(r for r in ranks if (names[r][kind] == usual) is own) for own in (True, False))
            arrays = layout.arrays_in(kind, slot) if workers.rank in (right, wrong) else []
            array, cause = _difference(workers, right, wrong, arrays)
            culprit = workers.names[wrong] if most > next_most else f"{workers.names[right]} or {workers.names[wrong]}"
            _raise(f"{culprit} holds a corrupt copy of {array}", step, wrong, cause)


def _difference(
    workers: ProcessGroup, right: int, wrong: int, arrays: Sequence[tuple[str, np.ndarray]]
) -> tuple[str, str]:
    """The array that differs most, and whether all differences could be rounding."""
    with np.errstate(all="ignore"):
        own = [
            [name, google_crc32c.value(a.view("uint8")), float(np.abs(a).sum(dtype="float64"))] for name, a in arrays
        ]
    told = workers.gather("a comparison of the state", own)
    pairs = (pair for pair in zip(told[right], told[wrong], strict=True) if pair[0][1] != pair[1][1])
    gaps = {name: np.nan_to_num(abs(one - other) / (one + other or 1), nan=1) for (name, _, one), (*_, other) in pairs}
    worst = max(gaps, key=gaps.__getitem__, default="the state")
    return worst, ROUNDING if gaps.get(worst, 1) < _ROUNDING else CORRUPT


def _raise(finding: str, step: int, culprit: int, cause: str) -> NoReturn:
    text = f"{finding} at step {step}. Going back to the last step at which all copies were equal."
    supervised.tell(code=1, text=text, culprit=culprit, cause=cause)  # The script may catch the error.
    raise Corrupted(text)
