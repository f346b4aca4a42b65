"""Let layers adapt to a distributed dataset, of which each worker counts its own rows."""

from collections.abc import Iterator
from typing import Any

from instep.data.layers.adapting import Reading, first_of, is_endless, reading_of
from instep.training.input.distributed import DistributedDataset
from instep.training.input.sources import OwnBatches, SplitBatches

import numpy as np


@reading_of.register(OwnBatches)
@reading_of.register(SplitBatches)
def _reading_of(dataset: Any) -> Reading:
    never_ends = dataset.is_endless if isinstance(dataset, OwnBatches) else is_endless(dataset.source)
    return Reading(_own_rows(dataset), never_ends, is_distributed=True, workers=dataset.group.workers)


def _own_rows(dataset: DistributedDataset) -> Iterator[Any]:
    """Where a model axis spans workers, several hold a replica's rows, and the first counts them."""
    group = dataset.group
    earlier = {own for theirs in group.workers.gather("adapt", group.local)[: group.workers.rank] for own in theirs}
    for step in dataset.steps(dataset.passes.open()):
        arrays = [
            np.concatenate(
                [np.atleast_1d(p)[: 0 if own in earlier else None] for own, p in zip(group.local, pieces, strict=True)]
            )
            for pieces in step.pieces
        ]
        yield first_of(step.structure.unflatten(arrays))
