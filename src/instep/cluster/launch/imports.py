"""Have each start of a script meet its libraries in the same way, whether a spare has loaded them or not."""

import os
import random
import sys
import zlib
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from instep.base.adapters.patching import wrap

_READ_AT_IMPORT = ("JAX_", "KERAS_", "MKL_", "NPY_", "OMP_", "OPENBLAS_")
_NUMPY = "numpy.random"


class ImportWatch:
    """It notes the variables that the script sets for the libraries, and gives the global generators a first seed."""

    def __init__(self, seed: str) -> None:
        self.variables: dict[str, str] = {}
        self._given, self._seed = dict(os.environ), zlib.crc32(seed.encode())
        random.seed(seed)
        if _NUMPY in sys.modules:
            sys.modules[_NUMPY].seed(self._seed)
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in ("numpy", "jax", "keras"):
            changed = {key: own for key, own in os.environ.items() if self._given.get(key) != own}
            self.variables |= {key: own for key, own in changed.items() if key.startswith(_READ_AT_IMPORT)}
        if name == _NUMPY and (spec := PathFinder.find_spec(name, path)) is not None:
            wrap(spec.loader, "exec_module", self._execute)
            return spec
        return None

    def _execute(self, stock: Any, module: ModuleType) -> None:
        stock(module)
        module.seed(self._seed)
