"""Run one test under many strategies, with real worker processes where a strategy needs them.

Importing this loads neither JAX nor Keras, since pytest imports it in every project that has instep installed.
"""

import sys

from instep.tools.testing import strategies
from instep.tools.testing.combinations import Mode, combine, compiled, eager, generate, modes, times
from instep.tools.testing.strategies import NamedStrategy
from instep.tools.testing.synthetic import run_synthetic
from instep.tools.testing.workers import WorkerFailure, run_workers, stop_workers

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

sys.modules[f"{__name__}.strategies"] = strategies
