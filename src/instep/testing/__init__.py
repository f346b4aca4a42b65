"""Run one test under many strategies, with real worker processes where a strategy needs them.

Importing this loads neither JAX nor Keras, since pytest imports it in every project that has instep installed.
"""

from instep.testing import strategies
from instep.testing.combinations import Mode, combine, compiled, eager, generate, modes, times
from instep.testing.strategies import NamedStrategy
from instep.testing.synthetic import run_synthetic
from instep.testing.workers import WorkerFailure, run_workers, stop_workers

__all__ = [
    "Mode",
    "NamedStrategy",
    "WorkerFailure",
    "combine",
    "compiled",
    "eager",
    "generate",
    "modes",
    "run_synthetic",
    "run_workers",
    "stop_workers",
    "strategies",
    "times",
]
