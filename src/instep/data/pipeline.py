"""What a `Dataset` knows about its stages, and its passes."""

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.closures.reach import Items
from instep.data import division, elements, sameness
from instep.data.columns import Column, Rows, checksum_of_columns, sample_of
from instep.data.draws import Draws
from instep.data.evaluation import Batch, RowsOfWorkers, evaluated, whole
from instep.data.landmarks import Trail
from instep.data.position import Source
from instep.data.readers import GIVEN, Reader
from instep.data.sharing import Share
from instep.data.stages import Cache, Pass, Shuffle, Size, Start
from instep.data.threads import read_ahead

import numpy as np

_OPEN_PASSES = 8  # whose landmarks are kept


@dataclass(frozen=True)
class Pipeline:
    """The references to a dataset's elements, their reader, and what a checkpoint and the workers need to know."""

    start: Start
    size: Size
    description: str
    shuffles: tuple[Shuffle, ...] = ()
    reader: Reader = GIVEN
    draws: tuple[Draws, ...] = ()
    origins: tuple[Column, ...] = ()  # the arrays that it began with
    constants: tuple[Column, ...] = ()  # those that it gives whole
    choices: tuple[str, ...] = ()  # the settings that decide which rows come, and that the description does not show
    caches: tuple[Cache, ...] = ()
    may_end_short: bool = False  # whether another number of rows would give it a short batch
    cycles: tuple[int, ...] = ()  # the rows of each array of which it repeats every one for ever
    batched: int = 0  # how many of its elements' first dimensions are those of batches
    talks: bool = False  # whether the workers share the work of finding its references
    threads: int = 1
    ahead: int = 0  # the elements that are made before they are asked for
    depth: int = 0  # its stages that leave landmarks
    makers: tuple[Any, ...] = ()  # These three are a `Source`'s.
    settings: Items | None = None
    replays: bool = False
    draws_in_step: bool = True

    @property
    def runs_code(self) -> bool:
        """Whether it calls a function of the user's."""
        return bool(self.makers)

    @property
    def columns(self) -> Any:
        """While there are any, its items are indices into them, and a worker reads its rows at the very end."""
        return self.reader.columns

    @classmethod
    def of_rows(cls, rows: int, description: str, reader: Reader, **facts: Any) -> "Pipeline":
        """One whose references are the numbers of its rows."""
        return cls(lambda _, skip: iter(range(skip, rows)), rows, description, reader=reader, **facts)

    @classmethod
    def of_parts(cls, parts: Sequence["Pipeline"], start: Start, size: Size, reader: Reader, word: str) -> "Pipeline":
        """One that joins several, with a `word` between their descriptions."""

        def every(name: str) -> Any:
            return tuple(own for part in parts for own in getattr(part, name))

        facts: dict[str, Any] = {name: tuple(dict.fromkeys(every(name))) for name in ("shuffles", "draws", "caches")}
        facts |= {name: every(name) for name in ("origins", "constants", "choices", "cycles", "makers")}
        for name in ("may_end_short", "talks", "threads", "ahead", "depth", "replays", "batched", "draws_in_step"):
            facts[name] = (min if name in ("batched", "draws_in_step") else max)(getattr(part, name) for part in parts)
        return cls(start, size, f" {word} ".join(part.description for part in parts), reader=reader, **facts)

    def elements(self, at: Pass, skip: int) -> Iterator[Any]:
        """A pass that this worker makes by itself."""
        at = at._replace(threads=self.threads)
        if self.threads == 1:
            items = (self.reader.read(ref, at) for ref in self.start(at, skip))
            return read_ahead(items, self.ahead, at.share.close) if self.ahead else items
        return (whole(batch) for batch in self.batches(at, skip, lambda count: [range(count)]))

    def batches(self, at: Pass, skip: int, rows_of: RowsOfWorkers) -> Iterator[Batch]:
        """This worker's share of a pass."""

        def made() -> Iterator[Batch]:
            try:
                yield from evaluated(self.reader, self.start(at, skip), at, rows_of)
            except Exception as error:
                at.share.close(error)
                raise

        return read_ahead(made(), self.ahead, at.share.close) if self.ahead else made()

    def indices(self, at: Pass, skip: int) -> Iterator[Any]:
        """A pass over the columns."""
        for ref in self.start(at, skip):
            (own,) = self.reader.indices([ref])
            yield np.array(own) if isinstance(own, list) else own

    def read(self, item: Any) -> Any:
        """The element that an item stands for."""
        return item if self.columns is None else elements.map_arrays(lambda column: column.read(item), self.columns)

    def unread(self, item: Any) -> Any:
        """The same, except that a batch that comes straight from arrays holds `Rows`."""
        if self.columns is None or not np.ndim(item):
            return self.read(item)
        return elements.map_arrays(lambda column: Rows(column, item), self.columns)


class PipelineSource(Source):
    """Its items are elements, or for a pipeline with columns their indices."""

    _trails: collections.deque[tuple[Any, Trail]]

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.description = pipeline, pipeline.description
        self.description += f" ({pipeline.size} in all)" if pipeline.size not in (None, math.inf) else ""
        self.draws_in_step = pipeline.draws_in_step
        self.has_threads = not self.draws_in_step and (pipeline.ahead > 0 or pipeline.threads > 1)
        self._trails = collections.deque(maxlen=_OPEN_PASSES)
        self.makers, self.runs_code, self.replays = pipeline.makers, pipeline.runs_code, pipeline.replays
        self.has_buffer, self.settings = bool(pipeline.shuffles), pipeline.settings

    def sample(self) -> str:
        return sample_of(self.pipeline.origins)

    def checksum(self) -> str:
        return checksum_of_columns((*self.pipeline.origins, *self.pipeline.constants), self.pipeline.choices)

    def marks(self, ticket: Any) -> Any:
        trail = self._trail_of(ticket).get_state() if ticket is not None else {}
        return super().marks(ticket) | {"caches": [cache.mark() for cache in self.pipeline.caches], "trail": trail}

    def can_take(self, state: Any) -> bool:
        return super().can_take(state) and sum(type(seed) is int for seed, _ in state) == len(self.pipeline.shuffles)

    def begin(self) -> list[int]:
        self.prepare()
        for stage in self.seeded:
            stage.passes += 1
        return [stage.passes for stage in self.seeded]

    def prepare(self) -> None:
        """Have the seeds taken, which a function's are at its first pass."""
        for draws in self.pipeline.draws:
            draws.prepare()

    @property
    def seeded(self) -> list[Any]:
        """The stages that have a `seed`, and count their `passes`."""
        return [*self.pipeline.shuffles, *self.pipeline.draws]

    def items(self, ticket: list[int], skip: int) -> Iterator[Any]:
        pipeline, shared = self.pipeline, division.current.get()
        numbers = {stage: stage.passes for stage in self.seeded} | dict(zip(self.seeded, ticket, strict=False))
        at = Pass(numbers, trail=self._trail_of(ticket))
        if pipeline.columns is not None:
            return pipeline.indices(at, skip)
        if shared is None or not (pipeline.reader.is_work or pipeline.talks):
            return _by_itself(pipeline.elements(at, skip))
        return self._divided(shared, at, skip)

    def get_state(self) -> list[list[Any]]:
        return [[stage.seed, stage.passes] for stage in self.seeded]

    def set_state(self, state: list[list[Any]], ticket: Any, marks: Any) -> None:
        caches, must_examine = self.pipeline.caches, self._check(marks, ticket)
        for stage, (seed, passes) in zip(self.seeded, state, strict=False):
            stage.seed, stage.passes = seed, passes
        self.prepare()
        if ticket is not None:
            self._trails.append((ticket, Trail(marks and marks.get("trail"))))
        if must_examine:
            self.witness.examine(lambda: self.items(list(self.witness.ticket), 0), self.generators)
        saved = marks["caches"] if marks and len(marks["caches"]) == len(caches) else [None] * len(caches)
        for cache, mark in zip(caches, saved, strict=True):
            cache.expect(mark, refills=must_examine and ticket is self.witness.ticket)

    def _trail_of(self, ticket: Any) -> Trail:
        found: list[Trail] = [trail for own, trail in self._trails if own is ticket]
        if not found:
            self._trails.append((ticket, Trail()))
        return found[-1] if found else self._trail_of(ticket)

    def _divided(self, shared: division.Division, at: Pass, skip: int) -> Iterator[Any]:
        """All go by the chief's landmarks and threads, and by the caches that all have filled."""
        pipeline, workers, trail = self.pipeline, shared.workers, at.trail or Trail()
        full = [cache.complete(workers.count) for cache in pipeline.caches]
        own = {
            "prints": [pipeline.description, *(column.fingerprint for column in pipeline.origins)],
            "wholes": self.witness.wanted,
            "replicas": list(shared.local),
            "caches": [refs is not None for refs in full],
            "chiefs": [pipeline.threads, trail.get_state()] if workers.is_chief else None,
        }
        mailbox, told = workers.open_mailbox("the start of a dataset's pass", own)
        share = Share(mailbox, pipeline.talks)
        try:
            sameness.check_equal(workers, "the dataset", [theirs["prints"] for theirs in told])
            threads, marks = told[0]["chiefs"]
            trail.set_state(marks)
            pairs = enumerate(zip(pipeline.caches, full, strict=True))
            caches = {cache: refs or [] for n, (cache, refs) in pairs if all(theirs["caches"][n] for theirs in told)}
            at = at._replace(share=share, threads=threads, caches=caches)
            rows_of = shared.rows_of([theirs["replicas"] for theirs in told])
            talks = pipeline.talks or not pipeline.reader.is_divided
            wholes = max(theirs["wholes"] for theirs in told)
            meeting = division.Meeting(workers, lambda ref: pipeline.reader.read(ref, at), rows_of, talks)
            yield from meeting.agreed(_by_itself(pipeline.batches(at, skip, rows_of)), skip, wholes)
        finally:
            share.close()


def _by_itself(items: Iterator[Any]) -> Iterator[Any]:
    """A dataset that the user's functions iterate over is no part of the workers' joint pass."""
    return division.divided(items, None)
