"""Check that all workers hold the same batches."""

from collections.abc import Iterable, Iterator
from typing import Any

from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.data.columns import Rows, fingerprint
from instep.data.dataset import UNKNOWN_CARDINALITY, Dataset, passes_of

import jax


def share_shuffles(dataset: Dataset | None, workers: ProcessGroup) -> None:
    """Give every worker the chief's seeds, before a pass."""
    shuffles = () if dataset is None else passes_of(dataset).pipeline.shuffles
    chiefs = workers.gather("the start of a dataset", [[shuffle.seed, shuffle.passes] for shuffle in shuffles])[0]
    for shuffle, state in zip(shuffles, chiefs, strict=False):
        shuffle.seed, shuffle.passes = state


def compared(batches: Iterable[Any], workers: ProcessGroup, dataset: Dataset | None = None) -> Iterator[Any]:
    """Batches on the host, each compared with the other workers' before it is used.

    Rows of arrays follow from the pipeline and from shared seeds. So where `dataset` knows its length, batches of them
    are compared only at each power of two.
    """
    number, length = 0, UNKNOWN_CARDINALITY if dataset is None else dataset.cardinality()
    for number, batch in enumerate(batches, 1):
        leaves = jax.tree.leaves(batch) if workers.count > 1 else []
        follows = length != UNKNOWN_CARDINALITY and all(isinstance(leaf, Rows) for leaf in leaves)
        if workers.count > 1 and (number.bit_count() == 1 or not follows):
            prints = [leaf.fingerprint if isinstance(leaf, Rows) else fingerprint(leaf) for leaf in leaves]
            compare(workers, f"batch {number}", prints + [f"a dataset of {length} batches"] * follows)
        yield batch
    compare(workers, f"batch {number + 1}", ["the end of its data"])


def compare(workers: ProcessGroup, what: str, own: list[str]) -> None:
    """Raise on every worker unless all give the same fingerprints."""
    prints = workers.gather("a batch of data", own)
    for name, theirs in zip(workers.names, prints, strict=True):
        if theirs != prints[0]:
            pairs = zip([*prints[0], "nothing more"], [*theirs, "nothing more"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
            raise InputError(
                f"The workers' data differ at {what}: {workers.names[0]} has {first}, and {name} has {second}. "
                "Every worker must be given the same global batches in the same order, and takes its own rows of each. "
                "The usual cause is a shuffle or an augmentation without a seed: call keras.utils.set_random_seed "
                "(and torch.manual_seed for a DataLoader) before making the data. Threads that draw random numbers, as "
                "in a PyDataset with workers, differ even then. For those, and for data that is sharded by worker, "
                "use strategy.distribute_datasets_from_function."
            )
