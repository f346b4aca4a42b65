"""The elements of the datasets that a function makes of another's, in tf.data's order."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.data.deciding import forgiving, shared_out
from instep.data.landmarks import SPACING
from instep.data.pipeline import Pipeline
from instep.data.readers import GIVEN, Mapped
from instep.data.refs import Inner, key_of
from instep.data.stages import Pass, Start

_EMPTY = Pipeline.of_rows(0, "nothing", GIVEN)
_Opened = Callable[[int], Iterator[Any]]  # a dataset's references, without so many of its first


@dataclass(frozen=True)
class Interleaving:
    """`datasets` reads each of the references that `outer` gives as a pipeline."""

    outer: Start
    datasets: Mapped
    cycle_length: int
    block_length: int
    name: str

    def start(self, at: Pass, skip: int) -> Iterator[Any]:
        """A pass."""
        marks = at.landmarks(self.name)

        def run(state: Any) -> Iterator[Any]:
            # Each slot has the place of a dataset in the outer one, and the count of the elements that it has given.
            taken, turn, in_block, saved = state or (0, 0, 0, [None] * self.cycle_length)
            slots = [own and list(own) for own in saved]
            first = min((slot[0] for slot in slots if slot), default=taken)
            refs, given = self.outer(at, first), {slot[0]: slot[1] for slot in slots if slot}
            passed = enumerate(itertools.islice(refs, taken - first), first)
            items = {n: self._opened(ref, n, at)[0](given[n]) for n, ref in passed if n in given}
            more: Iterator[_Opened] | None = self._openings(refs, taken, at)
            while more is not None or items:
                if (slot := slots[turn]) is None and more is not None:
                    if (opened := next(more, None)) is None:
                        more = None
                    else:
                        slots[turn], items[taken], taken = [taken, 0], opened(0), taken + 1
                    continue
                if slot is not None and (item := next(items[slot[0]], None)) is not None:
                    if not marks.count % SPACING:
                        marks.mark([taken, turn, in_block, [own and list(own) for own in slots]])
                    slot[1], in_block = slot[1] + 1, in_block + 1
                    yield item
                    if in_block < self.block_length:
                        continue
                elif slot is not None:
                    slots[turn] = None
                    del items[slot[0]]
                turn, in_block = (turn + 1) % self.cycle_length, 0

        return marks.resume(run, skip)

    def _openings(self, refs: Iterator[Any], first: int, at: Pass) -> Iterator[_Opened]:
        """Where the function does all the work, as in loading an array, the workers take turns at calling it."""
        places = itertools.count(first)
        for ref in refs:
            opened, pipeline = self._opened(ref, next(places), at)
            yield opened
            if at.share.count * at.threads > 1 and _is_in_memory(pipeline):
                break
        for made in shared_out(self._elements, refs, at, 1):
            place = next(places)
            yield made.held if made.note else self._opened(made.ref, place, at)[0]

    def _elements(self, ref: Any, at: Pass) -> tuple[Sequence[Any], bool]:
        pipeline: Pipeline = self.datasets.read(ref, at)
        if not _is_in_memory(pipeline):
            return [], False
        inside = self._inside(ref, -1, at)._replace(trail=None)
        return [pipeline.reader.read(own, inside) for own in pipeline.start(inside, 0)], True

    def _opened(self, ref: Any, place: int, at: Pass) -> tuple[_Opened, Pipeline]:
        """On every worker."""
        at.share.bring([ref] * at.share.count)
        pipeline: Pipeline = forgiving(lambda: self.datasets.read(ref, at), at, _EMPTY)
        inside, key = self._inside(ref, place, at), key_of(ref)
        read = functools.partial(pipeline.reader.read, at=inside)

        def start(skip: int) -> Iterator[Inner]:
            return (Inner((key, n), read, own) for n, own in enumerate(pipeline.start(inside, skip), skip))

        return start, pipeline

    def _inside(self, ref: Any, place: int, at: Pass) -> Pass:
        path = (*at.path, self.name, place)
        return at._replace(path=path, outer=self.datasets.key(ref, at), caches={})


def _is_in_memory(pipeline: Pipeline) -> bool:
    return not (pipeline.reader.is_work or pipeline.talks or pipeline.replays or pipeline.size in (None, math.inf))
