"""The stages that move references, and need no element."""

import itertools
import math
import random
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from instep.data.columns import fingerprints
from instep.data.landmarks import SPACING, Landmarks, Trail
from instep.data.refs import helds_in
from instep.data.sharing import Share
from instep.data.witness import OtherData

import numpy as np

Start = Callable[["Pass", int], Iterator[Any]]  # the references of a pass, without so many of its first
Size = float | None  # a count, math.inf, or None when only a pass can tell
_DRAWS_AT_ONCE = 4096


class Pass(NamedTuple):
    """One iteration over a pipeline, as one of its stages sees it."""

    numbers: Mapping[Any, int] = types.MappingProxyType({})  # its number for each `Shuffle` and each `Draws`
    repeats: tuple[int, ...] = ()  # the round of each enclosing `repeat`
    twins: tuple[int, ...] = ()
    path: tuple[Any, ...] = ()  # to this stage, among the datasets that are joined
    outer: tuple[Any, Any] | None = None  # in a dataset that a function has made, the `Draws` and the key of that call
    trail: Trail | None = None
    share: Share = Share()
    threads: int = 1
    caches: dict["Cache", list[Any]] | None = None  # those that are full
    forgive: Callable[[Exception], None] | None = None  # hears the errors that `ignore_errors` passes over

    def repeat(self, round_number: int) -> "Pass":
        """This pass, inside a round of a `repeat`."""
        return Pass(self.numbers, (*self.repeats, round_number), *self[2:])

    def again(self, twin: int) -> "Pass":
        """This pass, in a dataset whose functions are in so many of those beside it too, and must draw anew."""
        return self._replace(twins=(*self.twins, twin)) if twin else self

    def branch(self, number: int, twin: int) -> "Pass":
        """This pass, in one of several datasets that are joined."""
        return self.again(twin)._replace(path=(*self.path, number))

    def first(self) -> "Pass":
        """The pass that fills a cache."""
        return self._replace(numbers=dict.fromkeys(self.numbers, 1), repeats=(), twins=())

    def landmarks(self, stage: str) -> Landmarks:
        """Those of a stage, by a name that it has in each run."""
        return Landmarks(self.trail or Trail(), f"{stage}{self.repeats}{self.path}")


@dataclass(eq=False)
class Shuffle:
    """One `shuffle` in a pipeline. Its order depends on its seed and on the pass, never on timing."""

    buffer_size: int
    seed: int
    reshuffle: bool
    passes: int = 0
    has_own_seed: bool = False  # from the user

    def key(self, at: Pass) -> str:
        """All that its order follows from. In a dataset that a function has given, that call stands for the pass."""
        if at.outer is None:
            return repr((self.seed, at.numbers[self], at.repeats) if self.reshuffle else self.seed)
        seed = self.seed if self.has_own_seed else at.outer[0].seed["python"]
        return repr((seed, at.outer[1], at.repeats) if self.reshuffle else seed)

    def mix(self, start: Start, size: Size, at: Pass, skip: int, name: str = "shuffle") -> Iterator[Any]:
        """Give a random item of the buffer, and refill its place."""
        key = self.key(at)
        seed, marks = random.Random(key).getrandbits(128), at.landmarks(name)
        first = self._first_draw(seed, int(min(skip, (marks.reached if size is None else size) - self.buffer_size)))
        items = start(at, first and first + self.buffer_size)
        if size is None:
            marks.count = first and first + self.buffer_size
            items = marks.followed(items)
        buffer = [None] * self.buffer_size if first else list(islice(items, self.buffer_size))
        skip -= first
        for item, place in zip(items, self._places(seed, first), strict=False):
            if (skip := skip - 1) < 0:
                yield buffer[place]
            buffer[place] = item
        random.Random(key).shuffle(buffer)
        yield from islice(buffer, max(skip, 0), None)

    def _draws(self, seed: int, first: int, count: int) -> np.ndarray:
        return np.random.PCG64(seed).advance(first).random_raw(count) % self.buffer_size

    def _places(self, seed: int, first: int) -> Iterator[int]:
        for block in itertools.count(first, _DRAWS_AT_ONCE):
            yield from self._draws(seed, block, _DRAWS_AT_ONCE).tolist()

    def _first_draw(self, seed: int, draws: int) -> int:
        """A draw from which on every place is refilled, so that the buffer after `draws` owes nothing to the rest."""
        back = 8 * self.buffer_size
        while back <= 2 * draws:
            back, latest = min(back, draws), np.full(self.buffer_size, -1)
            latest[self._draws(seed, draws - back, back)] = np.arange(draws - back, draws)
            if latest.min() >= 0:
                return int(latest.min())
            back = 2 * back + 1
        return 0


def chained(parts: Callable[[int], tuple[Start, Size]], count: float, name: str, at: Pass, skip: int) -> Iterator[Any]:
    """The items of `count` parts in turn, each with its part's number. If they never end, an empty one is the last."""
    marks, number = at.landmarks(name), 0
    size, before = parts(0)[1], 0  # the items before that part
    if count == math.inf or size is None or not skip:
        # A jump to the end of a part stays in it, as a reader would.
        number = int((skip - 1) // size) if skip and size else 0
        before = number and int(number * (size or 0))
    while size is not None and before + size < skip and number + 1 < count and count != math.inf:
        number, before = number + 1, int(before + size)
        size = parts(number)[1]
    done = skip - before
    if size is None and done:
        reached, later = marks.around(skip)
        is_within = later is not None and reached - later[1] <= skip
        reached, (number, done) = (reached, later) if is_within else marks.last(skip, before, [number, 0])
        before, done = reached - done, skip - reached + done if is_within else done

    def run(number: int, done: int) -> Iterator[Any]:
        marks.count = before + done
        while number < count:
            start, size = parts(number)
            items = zip(itertools.repeat(number), start(at, done))
            if size is None:
                for item in items:
                    marks.count, done = marks.count + 1, done + 1
                    marks.note([number, done])
                    yield item
                marks.mark([number, done])
            else:
                yield from items
                marks.count += int(max(size - done, 0))
            if count == math.inf and not (done or size):
                return
            number, done = number + 1, 0

    return islice(run(number, done), skip - before - done, None)


def sampled(
    parts: Sequence[Start], weights: np.ndarray, order: Shuffle, stops_early: bool, name: str, at: Pass, skip: int
) -> Iterator[Any]:
    """Each item from a part that is drawn by its weight, with that part's number."""
    marks = at.landmarks(name)
    seed = random.Random(order.key(at)).getrandbits(128)

    def run(state: Any) -> Iterator[Any]:
        draws, saved = state or (0, [0 if weight else None for weight in weights])
        taken: list[Any] = list(saved)
        chance = np.random.Generator(np.random.PCG64(seed).advance(draws))
        items = [iter(()) if count is None else start(at, count) for start, count in zip(parts, taken, strict=True)]
        while (bounds := np.cumsum(weights * [count is not None for count in taken]))[-1]:
            while True:
                if not marks.count % SPACING:
                    marks.mark([draws, list(taken)])
                number, draws = int(bounds.searchsorted(chance.random() * bounds[-1], "right")), draws + 1
                if (item := next(items[number], None)) is None:
                    break
                taken[number] += 1
                yield number, item
            if stops_early:
                return
            taken[number] = None

    return marks.resume(run, skip)


class Cache:
    """The order of one `cache`, which is the first pass's. It keeps the references, where those hold elements."""

    def __init__(self, start: Start, holds: bool, talks: bool, seeded: Sequence[Any]) -> None:
        self._start, self._holds, self._talks, self._seeded = start, holds, talks, seeded
        self._seeds: list[Any] = []
        self.elements: dict[Any, Any] = {}  # that this worker has read
        self._complete: dict[int, list[Any]] = {}  # by the number of workers that hold it between them
        self._expected: list[str] | None = None  # of its first item, in the run that saved a checkpoint

    def complete(self, workers: int) -> list[Any] | None:
        """The references, once a pass has come to their end. It drops what came of earlier seeds."""
        if (seeds := [stage.seed for stage in self._seeded]) != self._seeds:
            self._seeds, self._complete, self.elements = seeds, {}, {}
        return self._complete.get(workers if self._talks else 1)

    def items(self, at: Pass, skip: int) -> Iterator[Any]:
        """A pass, with each item's place."""
        complete = self.complete(at.share.count)
        complete = complete if at.caches is None else at.caches.get(self)
        if complete is not None:
            return enumerate(islice(complete, skip, None), skip)
        if not self._holds or (skip and self._talks):
            return enumerate(self._start(at.first(), skip), skip)
        return islice(enumerate(self._fill(at)), skip, None)

    def mark(self) -> list[str] | None:
        """The fingerprints of its first item, once it is full."""
        complete = None if self._talks else self.complete(1)
        return _prints(complete[0]) if complete else self._expected

    def expect(self, mark: list[str] | None, refills: bool) -> None:
        """A resumed run fills it again, which must give the same."""
        if refills or (mark is not None and mark != self.mark()):
            self._complete, self.elements = {}, {}
        self._expected = mark

    def _fill(self, at: Pass) -> Iterator[Any]:
        seen: list[Any] = []
        for item in self._start(at.first(), 0):
            if not seen and self._expected not in (None, _prints(item)):
                raise OtherData(
                    "The dataset's cache fills with other values than when the checkpoint was saved. If its generator "
                    "draws random numbers, draw them in a map"
                )
            seen.append(item)
            yield item
        self._complete[at.share.count if self._talks else 1] = seen
        if at.caches is not None:
            at.caches[self] = seen


def _prints(ref: Any) -> list[str]:
    return fingerprints([held.value for held in helds_in(ref) if held.origin is None])


def grouped(items: Iterator[Any], size: int, drop_remainder: bool) -> Iterator[list[Any]]:
    """Consecutive lists of `size` items."""
    while group := list(islice(items, size)):
        if len(group) == size or not drop_remainder:
            yield group


def windows(items: Iterator[Any], size: int, shift: int, stride: int, drop_remainder: bool) -> Iterator[list[Any]]:
    """Lists of `size` items that lie `stride` apart, each of which begins `shift` after the last."""
    span = (size - 1) * stride + 1
    held = list(islice(items, span))
    while len(held) == span or (held and not drop_remainder):
        yield held[::stride]
        held = held[shift:] + list(islice(items, max(shift - span, 0), shift))
