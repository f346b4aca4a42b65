"""Pack a call for a process that this one starts."""

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

from instep.base.errors import InputError


def pickle_call(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
    """A test's own module goes by value, since pytest may have imported it in a way that a worker cannot repeat."""
    import cloudpickle

    functions = [value for value in (fn, *args) if isinstance(value, types.FunctionType)]
    names = {
        f.__module__ for f in functions if f.__module__ in sys.modules
    } - cloudpickle.list_registry_pickle_by_value()
    with contextlib.ExitStack() as stack, io.BytesIO() as buffer:
        for module in (sys.modules[name] for name in names if not name.startswith("instep.")):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            cloudpickle.dump((fn, args, kwargs), buffer)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(
                f"The function cannot be sent to other processes: {error}. Make strategies, models and open files "
                "inside it, and give it only arguments and fixtures that can be pickled."
            ) from None
        return buffer.getvalue()
