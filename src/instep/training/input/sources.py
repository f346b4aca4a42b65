"""The two ways to feed replicas: cut up global batches, or give each replica batches of its own."""

import enum
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.errors import InputError
from instep.data import elements
from instep.data.dataset import INFINITE_CARDINALITY, Dataset, passes_of
from instep.data.foreign import IterableSource
from instep.data.pipeline import PipelineSource
from instep.data.position import Cursor, Source
from instep.state.replica_group import ReplicaGroup
from instep.training.input import pieces
from instep.training.input.distributed import DistributedDataset, check_source
from instep.training.input.sameness import compared, own_share, share_seeds


@dataclass(frozen=True)
class InputContext:
    """Tells an input function which part of the data to give."""

    num_input_pipelines: int = 1
    input_pipeline_id: int = 0
    num_replicas_in_sync: int = 1

    def get_per_replica_batch_size(self, global_batch_size: int) -> int:
        """The global batch size, divided by the number of replicas."""
        size, left = divmod(global_batch_size, self.num_replicas_in_sync)
        if left:
            raise InputError(
                f"{self.num_replicas_in_sync} replicas do not divide a batch of {global_batch_size}. Use "
                f"{(size + 1) * self.num_replicas_in_sync}, or strategy.distribute_dataset, which splits any batch."
            )
        return size


@dataclass(frozen=True)
class ValueContext:
    """Tells a value function which replica's value to give."""

    replica_id_in_sync_group: int = 0
    num_replicas_in_sync: int = 1


class InputReplicationMode(enum.Enum):
    """How often an input function is called."""

    PER_WORKER = "PER_WORKER"
    PER_REPLICA = "PER_REPLICA"


@dataclass(frozen=True)
class InputOptions:
    """Settings for a distributed dataset.

    Args:
        fetch_to_device: False leaves the pieces as NumPy arrays until a replica or a compiled function takes them.
        replication_mode: PER_REPLICA calls an input function for each replica, in place of each worker.
    """

    fetch_to_device: bool | None = None
    replication_mode: InputReplicationMode = InputReplicationMode.PER_WORKER


def _checked(options: InputOptions | None) -> tuple[bool, bool]:
    """Whether the pieces stay on the host, and whether each replica has a pipeline."""
    if options is not None and not isinstance(options, InputOptions):
        raise InputError(f"options is {options!r}. Give instep.InputOptions(...), or None.")
    options = options or InputOptions()
    return options.fetch_to_device is False, options.replication_mode is InputReplicationMode.PER_REPLICA


class SplitBatches(DistributedDataset):
    """Every worker has the same global batches, and keeps its own replicas' rows."""

    def __init__(
        self, group: ReplicaGroup, source: Any, options: InputOptions | None, steps_per_run: int | None
    ) -> None:
        on_host, per_replica = _checked(options)
        if per_replica:
            raise InputError("PER_REPLICA needs an input function to call. Use distribute_datasets_from_function.")
        if isinstance(source, DistributedDataset):
            raise InputError("The dataset is distributed already. Use it as it is.")
        check_source(None if isinstance(source, tuple) else source, "The argument of distribute_dataset")
        # Only where no code of the user's would run early.
        works_ahead = isinstance(source, Dataset) and passes_of(source).pipeline.columns is not None
        super().__init__(group, _passes(source), steps_per_run, on_host, works_ahead)
        self.source = source

    def _read(self, cursor: Cursor) -> Iterator[pieces.Pieces]:
        own = self.source if isinstance(self.source, Dataset) else None
        share_seeds(own, self.group.workers)
        items = cursor if own is None else map(passes_of(own).pipeline.unread, own_share(cursor, self.group))
        for batch in compared(map(pieces.to_host, items), self.group.workers, own):
            yield pieces.split(batch, self.group)


class OwnBatches(DistributedDataset):
    """Each worker brings its own batches, which go to its replicas in turn."""

    def __init__(
        self,
        group: ReplicaGroup,
        dataset_fn: Callable[[InputContext], Any],
        options: InputOptions | None,
        steps_per_run: int | None,
    ) -> None:
        on_host, per_replica = _checked(options)
        if not callable(dataset_fn):
            raise InputError(
                f"distribute_datasets_from_function got a {type(dataset_fn).__name__}. Give a function from an "
                "InputContext to a dataset, or use distribute_dataset."
            )
        if group.given_mesh is not None and list(itertools.chain(*group.given_mesh.holdings)) != list(
            range(group.size)
        ):
            raise InputError(
                f"The workers of {group!r} hold the replicas {group.given_mesh.holdings}, so they cannot each bring "
                "rows of their own. Use distribute_dataset, or a mesh whose first axis is the batch axis, with a "
                "length that the workers divide."
            )
        count, ids = (group.size, group.local) if per_replica else (group.workers.count, [group.workers.rank])
        self.pipelines = count
        self.sources = [elements.call(dataset_fn, InputContext(count, pipeline, group.size)) for pipeline in ids]
        for source in self.sources:
            if not callable(source):
                check_source(source, "The result of the input function")
        super().__init__(group, _OwnPasses(list(map(_passes, self.sources)), group, count), steps_per_run, on_host)

    @property
    def is_endless(self) -> bool:
        """Whether one of this worker's datasets declares that it never ends."""
        return any(isinstance(s, Dataset) and s.cardinality() == INFINITE_CARDINALITY for s in self.sources)

    def _read(self, cursor: Cursor) -> Iterator[pieces.Pieces]:
        example = None
        for batches in cursor:
            example = next((batch for batch in batches if batch is not None), example)
            if (step := pieces.assemble(batches, self.group, example)) is None:
                return
            yield step


class _OwnPasses(Source):
    """Its items never end. Each has a batch, or None, for each of this worker's replicas."""

    def __init__(self, parts: Sequence[Source], group: ReplicaGroup, pipelines: int) -> None:
        self._parts, self._turns = parts, len(group.local) // len(parts)
        self._division = f"{pipelines} pipeline(s) for {group.size} replica(s), of "
        self.description = self._division + parts[0].description
        self.draws_in_step = all(part.draws_in_step for part in parts)
        self.has_threads = any(part.has_threads for part in parts)
        self.has_buffer = any(part.has_buffer for part in parts)
        self.makers = [maker for part in parts for maker in part.makers]

    @property
    def checks_in_replay(self) -> bool:
        return any(part.checks_in_replay for part in self._parts)

    def marks(self, ticket: list[Any] | None) -> list[Any]:
        return [part.marks(own) for part, own in zip(self._parts, itertools.cycle(ticket or [None]))]

    def begin(self) -> list[Any]:
        return [part.begin() for part in self._parts]

    def items(self, ticket: list[Any], skip: int) -> Iterator[list[Any]]:
        return self.read(ticket, skip, is_new=False)

    def read(self, ticket: list[Any], skip: int, is_new: bool) -> Iterator[list[Any]]:
        passes = []
        for part, own in zip(self._parts, itertools.cycle(ticket)):
            items = part.read(own, skip * self._turns, is_new)
            passes.append(
                map(pieces.to_host, map(part.pipeline.read, items) if isinstance(part, PipelineSource) else items)
            )
        while True:
            yield [next(batches, None) for batches in passes * self._turns]

    def get_state(self) -> list[Any]:
        return [part.get_state() for part in self._parts]

    def can_take(self, state: Any) -> bool:
        return super().can_take(state) and self._parts[0].can_take(state[0])

    def set_state(self, state: list[Any], ticket: Any, marks: Any) -> None:
        saved = zip(*(itertools.cycle(own or [None]) for own in (state, ticket, marks)), strict=False)
        for part, own in zip(self._parts, saved, strict=False):
            part.set_state(*own)

    def fits(self, description: str) -> bool:
        """Other workers can go on at the same step."""
        return description == self.description or self._is_divided_otherwise(description)

    def explain(self, description: str) -> str:
        more = ". An input function gives other workers other rows, where distribute_dataset gives the same on any"
        return super().explain(description) + more * self._is_divided_otherwise(description)

    def _is_divided_otherwise(self, description: str) -> bool:
        return "pipeline(s)" in description and not description.startswith(self._division)


def _passes(data: Any) -> Source:
    return passes_of(data) if isinstance(data, Dataset) else IterableSource(data)
