"""Let a variable's keeper move values between the host and its shards, where Keras would go through one device."""

from typing import Any

from instep.base.adapters import keras_state
from instep.base.adapters.patching import wrap
from instep.base.host_arrays import is_in_a_file

import keras
import numpy as np
from keras.src.backend.common.variables import get_autocast_scope

_stock_value = keras.Variable.value.fget


def install() -> None:
    """Patch Keras, once."""
    wrap(keras.Variable, "assign", _assign)
    wrap(keras.Variable, "__array__", _as_numpy)
    keras.Variable.value = property(_value, doc=keras.Variable.value.__doc__)


def _value(variable: keras.Variable) -> Any:
    """Keras would read it twice, and a read may gather it."""
    if not isinstance(keras_state.held(variable), keras_state.Held) or keras_state.in_stateless_scope():
        return _stock_value(variable)
    return variable._maybe_autocast(variable._value)


def _assign(stock: Any, variable: keras.Variable, value: Any) -> Any:
    keeper = _keeper_outside_scopes(variable) if isinstance(value, np.ndarray) else None
    if keeper is None or value.shape != variable.shape or (kept := keeper.take(variable, value)) is None:
        return stock(variable, np.array(value) if is_in_a_file(value) else value)  # JAX might keep using the file.
    keras_state.hold(variable, kept)
    return value


def _as_numpy(stock: Any, variable: keras.Variable, dtype: Any = None, **options: Any) -> Any:
    keeper = _keeper_outside_scopes(variable) if get_autocast_scope() is None else None
    if keeper is None or (found := keeper.on_host(variable)) is None:
        return stock(variable, dtype, **options)
    return np.asarray(found, dtype)


def _keeper_outside_scopes(variable: keras.Variable) -> keras_state.Keeper | None:
    is_in_a_scope = keras_state.current_scope() is not None or keras_state.in_stateless_scope()
    return None if is_in_a_scope or keras_state.held(variable) is None else keras_state.keeper_of(variable)
