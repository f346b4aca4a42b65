"""A run's figures over time. They are part of each checkpoint."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

METRICS = ("loss", "accuracy", "top_5_accuracy")
Figures = dict[str, float]
_STRETCHES = ("run", "epoch", "log", "curve")


def _begun(step: int) -> Figures:
    return {"first": step, **dict.fromkeys(("rows", "seconds", "waited", *METRICS), 0)}


@dataclass
class History:
    step: int = 0
    # For the present stretch of each kind: its rows, its seconds, those spent waiting, and each metric's sum.
    sums: dict[str, Figures] = field(default_factory=lambda: {kind: _begun(0) for kind in _STRETCHES})
    curve: list[Figures] = field(default_factory=list)
    epochs: list[Figures] = field(default_factory=list)
    tests: list[Figures] = field(default_factory=list)

    def add(self, gains: Mapping[str, float], kinds: Iterable[str] = _STRETCHES) -> None:
        """Add to the sums."""
        for kind in kinds:
            self.sums[kind] |= {name: self.sums[kind][name] + gain for name, gain in gains.items()}

    def means(self, kind: str) -> Figures:
        """Over the present stretch."""
        sums = self.sums[kind]
        return {
            "step": self.step,
            **{name: sums[name] / sums["rows"] for name in METRICS},
            "examples_per_second": sums["rows"] / sums["seconds"],
            "input_wait_share": min(sums["waited"] / sums["seconds"], 1),
        }

    def end(self, kind: str) -> Figures:
        """The same, and begin the next stretch."""
        means, self.sums[kind] = self.means(kind), _begun(self.step)
        return means

    def is_due(self, kind: str, every: int) -> bool:
        """Whether the stretch has passed a multiple of so many steps."""
        return self.step // every > self.sums[kind]["first"] // every
