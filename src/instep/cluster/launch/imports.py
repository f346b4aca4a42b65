"""Have each start of a script meet its libraries in the same way, whether a spare has loaded them or not."""

import os
import random
import sys
import zlib
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from instep.base.adapters.patching import wrap
from instep.base.imports import spec_after

_READ_AT_IMPORT = ("JAX_", "KERAS_", "MKL_", "NPY_", "OMP_", "OPENBLAS_")
_NUMPY = "numpy.random"


class ImportWatch:
    """It gives the global generators a first seed, and notes the variables that the script sets for the libraries.

    Loading those draws from the generators. Where the script has seeded or used them before, a spare cannot stand in.
    """

    def __init__(self, seed: str) -> None:
        self.variables: dict[str, str] | None = {}
        self._given, self._seed, self._is_loading = dict(os.environ), seed, False
        self._fresh = self._reseed()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *arguments: Any) -> ModuleSpec | None:
        if name in ("numpy", "jax", "keras") and self.variables is not None:
            changed = {key: own for key, own in os.environ.items() if self._given.get(key) != own}
            self.variables |= {key: own for key, own in changed.items() if key.startswith(_READ_AT_IMPORT)}
        if name not in (_NUMPY, "jax", "keras") or (spec := spec_after(self, name, *arguments)) is None:
            return None
        wrap(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, stock: Callable[[ModuleType], None], module: ModuleType) -> None:
        if module.__name__ == _NUMPY:
            stock(module)
            module.seed(zlib.crc32(self._seed.encode()))
            self._fresh = self._fresh[0], _states()[1]
        elif self._is_loading or module.__name__ not in ("jax", "keras"):  # A loader may serve other modules too.
            stock(module)
        else:
            is_fresh, self._is_loading = _states() == self._fresh, True
            try:
                stock(module)
            finally:
                self._is_loading = False
            self._fresh, self.variables = (self._reseed(), self.variables) if is_fresh else (self._fresh, None)

    def _reseed(self) -> tuple[Any, Any]:
        random.seed(self._seed)
        if _NUMPY in sys.modules:
            sys.modules[_NUMPY].seed(zlib.crc32(self._seed.encode()))
        return _states()


def _states() -> tuple[Any, Any]:
    own = sys.modules[_NUMPY].get_state() if _NUMPY in sys.modules else None
    return random.getstate(), own and (own[1].tobytes(), *own[2:])
