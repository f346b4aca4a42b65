"""One of Grain's processes. Its public functions start several for one dataset, and read them in a fixed order."""

from typing import Any


def started(dataset: Any) -> Any:
    """An iterator over the dataset, which runs in a new process, one element ahead."""
    from grain._src.python.dataset.transformations import process_prefetch

    elements = iter(process_prefetch.ProcessPrefetchIterDataset(dataset, 1))
    elements.start_prefetch()
    return elements
