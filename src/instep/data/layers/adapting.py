"""Read the data from which a layer learns. Of a distributed dataset, each worker reads its own rows."""

import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import progress
from instep.cluster.process_group import ProcessGroup
from instep.data.layers.tokens import is_array

NO_ROWS = "adapt got no rows. Check the arrays, or the dataset's filters and files."


@dataclass
class Reading:
    """One pass over some data. Every worker has as many batches, of which some may be empty."""

    batches: Iterable[Any]
    is_endless: bool = False
    is_dataset: bool = True  # or else it is one array
    is_distributed: bool = False
    workers: ProcessGroup = field(default_factory=ProcessGroup)

    def share(self, what: str, value: Any) -> list[Any]:
        """Every worker's JSON value, of any size."""
        if self.workers.count == 1:
            return [value]
        return [json.loads(data) for _, data in self.workers.exchange(what, None, json.dumps(value).encode())]


class Tally(Protocol):
    """What one layer has gathered so far."""

    def add(self, batch: Any) -> None:
        """Count this worker's rows of a batch."""

    def finish(self) -> None:
        """Join the workers' counts, and give the layer the result."""


@functools.singledispatch
def reading_of(data: Any) -> Reading:
    """Begin a pass. The strategies register their datasets here."""
    if isinstance(data, list | tuple | str | bytes) or is_array(data):
        return Reading([data], is_dataset=False)
    if not isinstance(data, Iterable) or isinstance(data, dict):
        raise InputError(f"adapt got a {type(data).__name__}. Give an array, a list or a dataset of one feature.")
    return Reading(map(first_of, data), is_endless(data))


def first_of(element: Any) -> Any:
    """The inputs, where an element also has targets."""
    return element[0] if isinstance(element, tuple) else element


def is_endless(data: Any) -> bool:
    """Whether a dataset declares that it never ends."""
    return bool(hasattr(data, "cardinality") and data.cardinality() == -1)


def adapt(reading: Reading, make_tally: Callable[[Reading], Tally], steps: int | None = None) -> None:
    """Make the pass, or its first `steps` batches."""
    if steps is not None and not reading.is_dataset:
        raise InputError("steps counts the batches of a dataset. For arrays, leave it out.")
    with reading.workers.joint_work(), progress.slow_work():
        if steps is None and reading.is_endless:
            raise InputError("The dataset never ends. Give adapt a number of steps, or a dataset that ends.")
        tally = make_tally(reading)
        for batch in itertools.islice(reading.batches, None if steps is None else whole_number("steps", steps, 1)):
            tally.add(batch)
        tally.finish()


def one_feature(batch: Any) -> Any:
    """Refuse a batch that has several."""
    if isinstance(batch, dict):
        raise InputError(
            f"adapt got the features {list(batch)}. Choose one, as in dataset.map(lambda x, y: x[name]), or use a "
            "FeatureSpace."
        )
    return batch


def groups_of(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """So many at a time."""
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group
