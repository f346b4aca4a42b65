"""Say how the workers' data differ."""

from collections.abc import Sequence

from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup

END = "the end of its data"


def compare(workers: ProcessGroup, what: str, own: list[str]) -> None:
    """Raise on every worker unless all give the same fingerprints."""
    check_equal(workers, what, workers.gather("a batch of data", own))


def check_equal(workers: ProcessGroup, what: str, prints: Sequence[list[str]]) -> None:
    """The same, for those that they have told."""
    for name, theirs in zip(workers.names, prints, strict=True):
        if theirs != prints[0]:
            pairs = zip([*prints[0], "nothing more"], [*theirs, "nothing more"], strict=False)
            first, second = next(pair for pair in pairs if pair[0] != pair[1])
            raise differ(f"at {what}: {workers.names[0]} has {first}, and {name} has {second}")


def differ(where: str) -> InputError:
    """The error."""
    return InputError(
        f"The workers' data differ {where}. "
        "Every worker must be given the same global batches in the same order, and takes its own rows of each. "
        "The usual cause is a shuffle or an augmentation without a seed: call keras.utils.set_random_seed "
        "(and torch.manual_seed for a DataLoader) before making the data. Threads that draw random numbers, as "
        "in a PyDataset with workers, differ even then. For those, and for data that is sharded by worker, "
        "use strategy.distribute_datasets_from_function."
    )
