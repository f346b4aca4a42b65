"""The steps of a dataset that take more than a line of itertools."""

import collections
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any


@dataclass(eq=False)
class Shuffle:
    """One `shuffle` in a pipeline. Its order depends on its seed and on the pass, never on timing."""

    buffer_size: int
    seed: int
    reshuffle: bool
    passes: int = 0

    def mix(self, items: Iterator[Any], at: "Pass") -> Iterator[Any]:
        """Give a random item of the buffer, and refill its place."""
        generator = random.Random(repr((self.seed, at.numbers[self], at.repeats) if self.reshuffle else self.seed))
        buffer = list(islice(items, self.buffer_size))
        for item in items:
            place = int(generator.random() * self.buffer_size)
            yield buffer[place]
            buffer[place] = item
        generator.shuffle(buffer)
        yield from buffer


@dataclass(frozen=True)
class Pass:
    """One iteration over a pipeline: its number for each shuffle, and the round of each enclosing `repeat`."""

    numbers: Mapping[Shuffle, int] = field(default_factory=dict)
    repeats: tuple[int, ...] = ()

    @classmethod
    def start(cls, shuffles: Iterable[Shuffle]) -> "Pass":
        """The next pass."""
        for shuffle in shuffles:
            shuffle.passes += 1
        return cls({shuffle: shuffle.passes for shuffle in shuffles})

    def repeat(self, round_number: int) -> "Pass":
        """This pass, inside a round of a `repeat`."""
        return Pass(self.numbers, (*self.repeats, round_number))


def repeated(start: Callable[[Pass], Iterator[Any]], at: Pass, rounds: Iterable[int]) -> Iterator[Any]:
    """Each round's items. An empty round ends it, or it would spin for ever."""
    for round_number in rounds:
        empty = True
        for item in start(at.repeat(round_number)):
            empty = False
            yield item
        if empty:
            return


def grouped(items: Iterator[Any], size: int, drop_remainder: bool) -> Iterator[list[Any]]:
    """Consecutive lists of `size` items."""
    while group := list(islice(items, size)):
        if len(group) == size or not drop_remainder:
            yield group


def mapped_in_threads(function: Callable[[Any], Any], items: Iterator[Any], threads: int) -> Iterator[Any]:
    """`map`, in order, with that many calls under way."""
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[Any]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def read_ahead(items: Iterator[Any], count: int) -> Iterator[Any]:
    """The items, with up to `count` of them made in advance by one of Grain's threads."""
    import grain  # slow to import, and only this stage needs it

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
        ahead.close()
