"""What a `Dataset` knows about its stages, and its passes."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.closures.reach import Items
from instep.data import elements
from instep.data.columns import Column, Rows, checksum_of_columns, sample_of
from instep.data.position import Source
from instep.data.stages import Cache, Pass, Shuffle, Size, Start

import numpy as np


@dataclass(frozen=True)
class Pipeline:
    """A dataset's items, and what a checkpoint and the workers need to know of them."""

    start: Start
    size: Size
    description: str
    shuffles: tuple[Shuffle, ...] = ()
    # While there are columns, the pipeline moves indices into them, and rows are read at the end.
    columns: Any = None
    origins: tuple[Column, ...] = ()  # the arrays that it began with
    constants: tuple[Column, ...] = ()  # those that it gives whole
    choices: tuple[str, ...] = ()  # the settings that decide which rows come, and that the description does not show
    caches: tuple[Cache, ...] = ()
    may_end_short: bool = False  # whether another number of rows would give it a short batch
    cycles: tuple[int, ...] = ()  # the rows of each array of which it repeats every one for ever
    makers: tuple[Any, ...] = ()  # These five are a `Source`'s.
    settings: Items | None = None
    draws_in_step: bool = True
    has_threads: bool = False
    replays: bool = False

    @property
    def runs_code(self) -> bool:
        """Whether it calls a function of the user's."""
        return bool(self.makers)

    @classmethod
    def side_by_side(cls, parts: Sequence["Pipeline"], join: Callable[[Iterable[Any]], Any]) -> "Pipeline":
        """`join` of one item of each part at a time."""
        sizes = [part.size for part in parts if part.size is not None]
        return cls(
            lambda at, skip: map(join, zip(*(part.start(at, skip) for part in parts), strict=False)),
            min(sizes) if len(sizes) == len(parts) else None,
            " beside ".join(part.description for part in parts),
            tuple(dict.fromkeys(shuffle for part in parts for shuffle in part.shuffles)),
            origins=tuple(column for part in parts for column in part.origins),
            constants=tuple(column for part in parts for column in part.constants),
            choices=tuple(choice for part in parts for choice in part.choices),
            caches=tuple(dict.fromkeys(cache for part in parts for cache in part.caches)),
            may_end_short=any(part.may_end_short for part in parts),
            cycles=tuple(rows for part in parts for rows in part.cycles),
            makers=tuple(maker for part in parts for maker in part.makers),
            replays=any(part.replays for part in parts),
            draws_in_step=all(part.draws_in_step for part in parts),
            has_threads=any(part.has_threads for part in parts),
        )

    def elements(self, at: Pass, skip: int) -> Iterator[Any]:
        """A pass, with its rows read."""
        return self.start(at, skip) if self.columns is None else map(self.read, self.start(at, skip))

    def read(self, item: Any) -> Any:
        """The element that an item stands for."""
        return item if self.columns is None else elements.map_arrays(lambda column: column.read(item), self.columns)

    def unread(self, item: Any) -> Any:
        """The same, except that a batch that comes straight from arrays holds `Rows`."""
        if self.columns is None or not np.ndim(item):
            return self.read(item)
        return elements.map_arrays(lambda column: Rows(column, item), self.columns)


class PipelineSource(Source):
    """Its items are the pipeline's own, which may be indices."""

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline, self.description = pipeline, pipeline.description
        self.description += f" ({pipeline.size} in all)" if pipeline.size not in (None, math.inf) else ""
        self.draws_in_step, self.has_threads = pipeline.draws_in_step, pipeline.has_threads
        self.makers, self.runs_code, self.replays = pipeline.makers, pipeline.runs_code, pipeline.replays
        self.has_buffer, self.settings = bool(pipeline.shuffles), pipeline.settings

    def sample(self) -> str:
        return sample_of(self.pipeline.origins)

    def checksum(self) -> str:
        return checksum_of_columns((*self.pipeline.origins, *self.pipeline.constants), self.pipeline.choices)

    def marks(self, ticket: Any) -> Any:
        return super().marks(ticket) | {"caches": [cache.mark() for cache in self.pipeline.caches]}

    def can_take(self, state: Any) -> bool:
        return super().can_take(state) and len(state) == len(self.pipeline.shuffles)

    def begin(self) -> list[int]:
        for shuffle in self.pipeline.shuffles:
            shuffle.passes += 1
        return [shuffle.passes for shuffle in self.pipeline.shuffles]

    def items(self, ticket: list[int], skip: int) -> Iterator[Any]:
        return self.pipeline.start(Pass(dict(zip(self.pipeline.shuffles, ticket, strict=True))), skip)

    def get_state(self) -> list[list[int]]:
        return [[shuffle.seed, shuffle.passes] for shuffle in self.pipeline.shuffles]

    def set_state(self, state: list[list[int]], ticket: Any, marks: Any) -> None:
        shuffles, caches = self.pipeline.shuffles, self.pipeline.caches
        must_examine = self._check(marks, ticket)
        for shuffle, (seed, passes) in zip(shuffles, state, strict=True):
            shuffle.seed, shuffle.passes = seed, passes
        if must_examine:
            self.witness.examine(lambda: self.items(self.witness.ticket, 0), self.generators)
        saved = marks["caches"] if marks and len(marks["caches"]) == len(caches) else [None] * len(caches)
        for cache, mark in zip(caches, saved, strict=True):
            cache.expect(mark, refills=must_examine and ticket is self.witness.ticket)
