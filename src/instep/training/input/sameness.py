"""Check that all workers hold the same batches."""

from collections.abc import Iterable, Iterator
from typing import Any

from instep.cluster.process_group import ProcessGroup
from instep.data.columns import Rows, fingerprint
from instep.data.dataset import UNKNOWN_CARDINALITY, Dataset, passes_of
from instep.data.division import Division, divided
from instep.data.sameness import END, compare
from instep.state.mesh import split_rows
from instep.state.replica_group import ReplicaGroup

import jax


def share_seeds(dataset: Dataset | None, workers: ProcessGroup) -> None:
    """Give every worker the chief's seeds, before a pass."""
    stages = [] if dataset is None else passes_of(dataset).seeded
    if dataset is not None and workers.count > 1:
        passes_of(dataset).prepare()
    chiefs = workers.gather("the start of a dataset", [[stage.seed, stage.passes] for stage in stages])[0]
    for stage, state in zip(stages, chiefs, strict=False):
        stage.seed, stage.passes = state


def own_share(items: Iterable[Any], group: ReplicaGroup) -> Iterator[Any]:
    """A pass of a `Dataset`, in which each worker makes only its own replicas' rows."""
    size = group.size  # The planner may change it during the pass.
    return divided(items, Division(group.workers, group.local, lambda rows: split_rows(rows, size)))


def compared(batches: Iterable[Any], workers: ProcessGroup, dataset: Dataset | None = None) -> Iterator[Any]:
    """Batches on the host, each compared with the other workers' before it is used.

    Rows of arrays follow from the pipeline and from shared seeds. So where `dataset` knows its length, batches of them
    are compared only at each power of two.
    """
    number, length = 0, UNKNOWN_CARDINALITY if dataset is None else dataset.cardinality()
    for number, batch in enumerate(batches, 1):
        leaves = jax.tree.leaves(batch) if workers.count > 1 else []
        follows = length != UNKNOWN_CARDINALITY and all(isinstance(leaf, Rows) for leaf in leaves)
        is_agreed = any(isinstance(leaf, Rows) and leaf.is_agreed for leaf in leaves)
        if workers.count > 1 and not is_agreed and (number.bit_count() == 1 or not follows):
            prints = [leaf.fingerprint if isinstance(leaf, Rows) else fingerprint(leaf) for leaf in leaves]
            compare(workers, f"batch {number}", prints + [f"a dataset of {length} batches"] * follows)
        yield batch
    compare(workers, f"batch {number + 1}", [END])
