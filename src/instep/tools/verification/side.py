"""What the probes report, and the run on several replicas, which writes that down."""

import abc
import time
import zlib
from dataclasses import dataclass, field
from typing import Any, Literal

from instep.cluster import job
from instep.tools.verification.journal import Journal, Outcome, Settings
from instep.tools.verification.variables import Key, Variables

import numpy as np

_FURTHER_SECONDS = 20
Values = dict[Key, np.ndarray]
Batch = list[np.ndarray]  # the arrays of a global batch
Moment = Literal["start", "compiled", "end"]  # of a step. Only once it is compiled is the state in its arguments known.


@dataclass
class Census:
    """The rows that the replicas get, as a hash of each."""

    hashes: list[int] = field(default_factory=list)
    readers: list[int] = field(default_factory=list)  # who read each: a worker or a replica, or 0 for a global batch
    first: int = 0  # the rows of the first step
    is_whole: bool = True  # or else only the start of the pass
    is_per_replica: bool = False  # whether the program chooses each replica's rows
    cycles: list[int] = field(default_factory=list)  # the rows that each input pipeline repeats for ever, if known
    marks: list[float] = field(default_factory=list)  # a number for each row that rounding hardly moves
    is_fixed: bool = False  # whether every pass has the same rows
    may_drop: bool = False  # a remainder


@dataclass
class Observation:
    """One call of the program's, such as `strategy.run` or a step of `fit`."""

    name: str
    line: str
    number: int
    replicas: int = 1
    pieces: tuple[int, ...] = ()  # each replica's rows
    is_global: bool = False  # whether it is a function that computes on the global batch
    losses: list[tuple[float, float]] = field(default_factory=list)  # summed over the replicas, and the regularisers
    gradients: list[Values] = field(default_factory=list)  # that each optimizer got
    results: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)
    earlier: dict[tuple[int, str], np.ndarray] = field(default_factory=dict)  # metrics, if steps went unwatched
    divisors: set[int | None] = field(default_factory=set)  # those of compute_average_loss and of Keras's losses
    has_own_gradients: bool = False  # whether value_and_grad has left them unsummed
    has_common_noise: bool = False  # whether the replicas have drawn for their rows without keys of their own

    @property
    def key(self) -> tuple[str, str, int]:
        return self.name, self.line, self.number

    @property
    def place(self) -> str:
        return f"{self.name}, {self.line}"

    @property
    def is_uneven(self) -> bool:
        return len(set(self.pieces)) > 1

    def __str__(self) -> str:
        uneven = f", on {' + '.join(map(str, self.pieces))} rows, which the replicas do not divide"
        return f"step {self.number} ({self.place}){uneven * self.is_uneven}"


class Side(abc.ABC):
    """One of the two runs."""

    def __init__(self, journal: Journal, settings: Settings) -> None:
        self.journal, self.settings = journal, settings
        self.outcome, self.variables = Outcome(), Variables()
        self.has_common_noise = False

    @abc.abstractmethod
    def serve(self, key: Any, where: str, batches: list[Batch], rows: Census, uneven: int | None) -> list[Batch]:
        """The batches to use in place of the program's own. `uneven` is the position of one to cut short."""

    @abc.abstractmethod
    def settle(self, step: Observation, values: Values, moment: Moment) -> Values:
        """Before a step and after it, hear of the variables. Returns those that are to be assigned."""

    @abc.abstractmethod
    def has_trained(self, step: Observation, devices: int) -> None:
        """The step has updated weights."""

    @abc.abstractmethod
    def may_go_on(self, call: int, is_watched: bool) -> bool:
        """Whether there is time for this call of the program's, beyond the first few at its line."""

    @abc.abstractmethod
    def of_the_replicas(self, key: Any, own: Any) -> Any:
        """What the run on several replicas has in place of `own`. None if it never came here."""

    def start_loop(self, key: Any, where: str, lengths: dict[str, Any]) -> None:
        """The program calls `fit` or `evaluate`, with these numbers of epochs and steps."""
        self.of_the_replicas(key, lengths)

    def allow_half_precision(self) -> None:
        """The program computes in it."""
        self.outcome.is_half_precision = True


class Witness(Side):
    """It runs first, on several replicas."""

    def __init__(self, journal: Journal, settings: Settings, is_chief: bool) -> None:
        super().__init__(journal, settings)
        self._is_chief = is_chief
        self._checksums: dict[Key, int] = {}
        self._count = 0
        self._deadline: float | None = None

    def serve(self, key: Any, where: str, batches: list[Batch], rows: Census, uneven: int | None) -> list[Batch]:
        batches = [self._cut(batch) if position == uneven else batch for position, batch in enumerate(batches)]
        if self._is_chief:
            self.journal.put(key, (batches, rows))
        return batches

    def settle(self, step: Observation, values: Values, moment: Moment) -> Values:
        step.has_common_noise = self.has_common_noise
        if self._is_chief:
            checksums = {key: zlib.crc32(value.tobytes()) for key, value in values.items()}
            self._count += 1
            self.journal.put(self._count, {key: values[key] for key, _ in checksums.items() - self._checksums.items()})
            self.journal.put((step.key, moment), (step, self._count))
            self._checksums |= checksums
        self.outcome.was_uneven |= step.is_uneven and bool(step.losses)
        return {}

    def has_trained(self, step: Observation, devices: int) -> None:
        self.outcome.steps += 1
        self.outcome.devices = max(self.outcome.devices, devices)
        self.outcome.was_uneven |= step.is_uneven

    def may_go_on(self, call: int, is_watched: bool) -> bool:
        self._deadline = self._deadline or time.monotonic() + _FURTHER_SECONDS
        is_late = any(job.workers().gather("the time", time.monotonic() > self._deadline))
        if is_late and self._is_chief:
            self.journal.put("last call", call)
        return not is_late

    def of_the_replicas(self, key: Any, own: Any) -> Any:
        if self._is_chief:
            self.journal.put(key, own)
        return own

    def _cut(self, batch: Batch) -> Batch:
        """One row more than replicas makes their pieces as unequal as they can be, with none empty."""
        rows, replicas = next((len(array) for array in batch if array.ndim), 0), self.settings.count
        kept = replicas + 1 if rows > replicas else min(rows, replicas - 1)
        return [array[:kept] if array.shape[:1] == (rows,) else array for array in batch]
