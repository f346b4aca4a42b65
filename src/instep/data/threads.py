"""Work ahead, in Grain's threads."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

Task = Callable[[], Any]


class Outcome(NamedTuple):
    """An error waits here until its element is due, and gets none of Grain's notes."""

    value: Any = None
    error: Exception | None = None

    @staticmethod
    def of(task: Task) -> "Outcome":
        """That of a call."""
        try:
            return Outcome(task())
        except Exception as error:
            return Outcome(error=error)

    def result(self) -> Any:
        """The value. It raises the error."""
        if self.error is not None:
            raise self.error
        return self.value


def results_of(tasks: Iterator[Task], threads: int, ahead: int) -> Generator[Any, None, None]:
    """In order. The caller's thread takes the tasks, always `ahead` further, so that all workers take the same."""
    if threads == 1:
        yield from (task() for task in tasks)
        return
    import grain  # slow to import

    waiting: dict[int, Outcome] = {}
    ahead = max(ahead, threads)

    def run(number: int) -> tuple[Outcome | None]:
        task = waiting.pop(number, None)
        return (task if task is None or task.error else Outcome.of(task.value),)

    def take() -> Iterator[None]:
        for number in itertools.count():
            if not isinstance((task := Outcome.of(tasks.__next__)).error, StopIteration):
                waiting[number] = task
            yield
            if task.error:
                break
        yield from itertools.repeat(None)

    taken, numbers = take(), grain.MapDataset.range(sys.maxsize - 1).map(run)
    for _ in range(ahead):
        next(taken)
    with contextlib.closing(iter(numbers.to_iter_dataset(grain.ReadOptions(threads, ahead)))) as outcomes:
        try:
            for _, (outcome,) in zip(taken, outcomes, strict=False):
                if outcome is None:
                    return
                yield outcome.result()
        finally:
            waiting.clear()


def read_ahead(items: Iterator[Any], count: int, interrupt: Callable[[], None]) -> Iterator[Any]:
    """The items, with up to `count` of them made in advance. `interrupt` must end any wait for the next."""
    import grain

    class Items(grain.DatasetIterator):
        def __next__(self) -> Any:
            return next(items)

        def get_state(self) -> dict[str, Any]:
            return {}

        def set_state(self, state: dict[str, Any]) -> None:
            raise NotImplementedError("A prefetching pass cannot be rewound. Start a new one.")

    ahead = grain.experimental.ThreadPrefetchDatasetIterator(Items(), prefetch_buffer_size=count)
    try:
        yield from ahead
    finally:
        interrupt()
        ahead.close()
        items = iter(())  # That ends the stages before it now, and not at the next collection of garbage.
