"""What the command and the two runs tell each other, through files in a private folder."""

import hashlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from instep.tools.verification.report import Difference


@dataclass(frozen=True)
class Settings:
    """Those of both runs."""

    program: list[str]  # a script and its arguments, or nothing for the journal's function
    count: int  # of the replicas or the workers
    has_workers: bool
    steps: int
    tolerance: float
    seed: int
    tries_uneven: bool = True
    has_long_passes: bool = False  # whether a custom loop's passes keep their lengths, by repeating their batches
    is_in_full: bool = False  # whether passes and epochs are left as they are, and every call is compared

    @property
    def spread(self) -> str:
        return f"{self.count} {'workers' if self.has_workers else 'replicas'}"


@dataclass(frozen=True)
class Failure:
    """An error that ended a run."""

    kind: str
    message: str
    where: str
    step: str | None  # that was running
    was_uneven: bool
    traceback: str


@dataclass(frozen=True)
class Printed:
    """What one call of `print`, or of a logger, said."""

    line: str
    text: str
    follows_training: bool
    follows_unwatched_steps: bool


@dataclass
class Outcome:
    """How one run went."""

    steps: int = 0  # that trained
    devices: int = 0  # the most that one of those used
    was_uneven: bool = False
    has_cut_a_pass: bool = False  # of a custom loop
    is_large: bool = False  # whether a pass over its data is too much to keep
    stop: str | None = None  # a note, if the program was not left to end
    failure: Failure | None = None
    compared: list[str] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    # Results that are off by the number of replicas, which the program may yet make up for in Python.
    rescaled: list[Difference] = field(default_factory=list)
    printed: list[Printed] = field(default_factory=list)
    optimizers: list[dict[str, float]] = field(default_factory=list)  # the numbers that each was made with
    calls: dict[tuple[str, str], int] = field(default_factory=dict)  # of each step that trains, by its name and line
    is_half_precision: bool = False
    notes: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


@dataclass(frozen=True)
class Journal:
    """Values by key. Only the processes of one verification ever write them."""

    folder: Path

    def put(self, key: Any, value: Any) -> None:
        with self._path_of(key).open("wb") as file:
            pickle.dump(value, file)

    def get(self, key: Any) -> Any:
        """None if there is none."""
        path = self._path_of(key)
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def _path_of(self, key: Any) -> Path:
        return self.folder / hashlib.sha256(repr(key).encode(errors="backslashreplace")).hexdigest()
