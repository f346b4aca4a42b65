"""Make a model from a function or a file, without allocating its weights."""

import contextlib
import inspect
import json
import os
import pkgutil
import random
import runpy
import sys
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from instep.base.adapters import keras_state
from instep.base.errors import InputError
from instep.base.storage import AnyPath, in_bucket, local_copy
from instep.state import context
from instep.state.sharding.policy import ShardingPolicy, Uninitialized

import keras

_LARGEST_CONFIG = 2**26
_FORMS = "Give a .keras file, or module:function for a function that returns the model."


class _Weightless(ShardingPolicy):
    def take(self, variable: keras.Variable) -> bool:
        return bool(variable.shape) and variable.name != "seed_generator_state"

    def first_value(self, variable: keras.Variable, initialize: Callable[[], Any]) -> Any:
        return Uninitialized(variable, lambda _: initialize())


@contextlib.contextmanager
def without_weights() -> Iterator[None]:
    """A block whose variables take no memory unless they are read. It uses up neither names nor seeds."""
    seeds = random.getstate()
    try:
        with context.at(context.ExecutionContext(policy=_Weightless())), keras_state.names_unused():
            yield
    finally:
        random.setstate(seeds)


def make_model(source: Any) -> keras.Model:
    """The model that `source` is, returns or names."""
    if isinstance(source, str | os.PathLike):
        text = os.path.expanduser(os.fspath(source))
        is_file = ":" not in text or in_bucket(text) or os.path.exists(text) or text.endswith(".keras")
        source = _read(in_bucket(text) or Path(text)) if is_file else _find(text)
    model = source() if callable(source) and not isinstance(source, keras.Layer) else source
    if not isinstance(model, keras.Model):
        raise InputError(f"The planner needs a keras.Model, and got a {type(model).__name__}. {_FORMS}")
    return model


def _read(path: AnyPath) -> Any:
    """Only the file's description of the model is read, in Keras's safe mode."""
    if not path.exists():
        raise InputError(f"{path} does not exist. {_FORMS}")
    try:
        with ((path if path.is_dir() else zipfile.Path(local_copy(path))) / "config.json").open("rb") as file:
            config = json.loads(file.read(_LARGEST_CONFIG))
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is no .keras file with a config of at most 64 MiB ({error}). {_FORMS}") from None
    try:
        return keras.saving.deserialize_keras_object(config, safe_mode=True)
    except (TypeError, ValueError, KeyError) as error:
        cause = str(error).rpartition("Exception encountered: ")[2].split(". ")[0][:200]
        raise InputError(
            f"Keras cannot make the model in {path} without running your code ({cause}). Give module:function, for a "
            "function that builds it."
        ) from None


def _find(text: str) -> Any:
    module, _, name = text.rpartition(":")
    folder = os.path.dirname(os.path.abspath(module)) if module.endswith(".py") else os.getcwd()
    sys.path.extend([folder] * (folder not in sys.path))
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise InputError(f"{module} does not exist. {_FORMS}")
        names = runpy.run_path(module)
    else:
        try:
            names = vars(pkgutil.resolve_name(f"{module}:"))
        except (ModuleNotFoundError, ValueError) as error:
            raise InputError(f"{module!r} cannot be imported from {folder}: {error}. {_FORMS}") from None
    if name not in names:
        own = [key for key, value in names.items() if inspect.isfunction(value) and not key.startswith("_")]
        raise InputError(f"{module} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
    try:
        inspect.signature(names[name]).bind()
    except TypeError as error:
        raise InputError(f"{text} cannot be called without arguments: {error}. {_FORMS}") from None
    return names[name]
