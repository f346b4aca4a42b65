"""Write a training program once. Run it on one device or many machines, with the same numbers.

Import instep before Keras: it selects the JAX backend. The names in `__init__.pyi` load on first use, so that the
command line starts without JAX.
"""

import importlib
from typing import Any

from instep.base.adapters.backend import select_jax_backend
from instep.base.imports import without_collections

import lazy_loader

select_jax_backend()

__version__ = "0.1.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
_WITHOUT_KERAS = ("base.errors", "cluster", "partitioners", "state.options", "testing", "tools.verification")


@without_collections()
def __getattr__(name: str) -> Any:
    value = _load(name)
    home = getattr(value, "__module__", None) or getattr(value, "__name__", "")
    if not home.removeprefix("instep.").startswith(_WITHOUT_KERAS):
        # These add to other classes: the old spellings, the layers that a saved model may name, and the planner's
        # hooks.
        for addition in ("compat.aliases", "layers", "tools.planning.hook"):
            importlib.import_module(f"instep.{addition}")
    globals()[name] = value
    return value
