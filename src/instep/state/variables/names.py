"""TensorFlow 1's way to name and to share variables."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters import keras_state
from instep.base.errors import InputError
from instep.state import context
from instep.state.variables.settings import VariableAggregation, VariableSynchronization
from instep.state.variables.variable import Variable, create_named

import keras

AUTO_REUSE = "auto"


@contextlib.contextmanager
def variable_scope(name: str, reuse: bool | str | None = None) -> Iterator[None]:
    """A block that adds `name/` to the names of variables.

    With `reuse=True`, `get_variable` returns existing variables, also in inner scopes. With `reuse=instep.AUTO_REUSE`
    it creates those that do not exist.
    """
    if reuse not in (None, False, True, AUTO_REUSE):
        raise InputError(f"reuse is {reuse!r}. Give True, False or instep.AUTO_REUSE.")
    place, parts = context.here(), [part for part in name.split("/") if part]
    prefix = place.variable_prefix + "".join(f"{part}/" for part in parts)
    with contextlib.ExitStack() as stack:
        stack.enter_context(context.at(place, variable_prefix=prefix, reuse=reuse or place.reuse))
        for part in parts:
            stack.enter_context(keras.name_scope(part))
        yield


def get_variable(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: Any = None,
    initializer: Any = None,
    trainable: bool | None = None,
    synchronization: VariableSynchronization | str = VariableSynchronization.AUTO,
    aggregation: VariableAggregation | str = VariableAggregation.NONE,
    constraint: Callable[[Any], Any] | None = None,
) -> Variable:
    """A new variable named after the enclosing variable scopes, or under `reuse` the last one with that name.

    `initializer` is a value or a Keras initializer: by default Glorot's for floats, and zeros for other types. The
    variables are remembered until `keras.backend.clear_session`.
    """
    place, known = context.here(), keras_state.session_dict("instep_variables")
    full_name = place.variable_prefix + name
    key = (None if place.group is None or place.group.is_default else place.group, full_name)
    if place.reuse and key in known:
        if shape is not None and tuple(shape) != known[key].shape:
            raise InputError(f"{full_name} exists with shape {known[key].shape}, not {tuple(shape)}. Use another name.")
        return known[key]  # type: ignore[no-any-return]
    if place.reuse is True:
        raise InputError(f"{full_name} does not exist, so it cannot be reused. Create it first, or use AUTO_REUSE.")
    if initializer is None:
        initializer = "glorot_uniform" if "float" in keras.backend.standardize_dtype(dtype) else "zeros"
    known[key] = create_named(
        full_name,
        initial_value=initializer,
        trainable=trainable,
        synchronization=VariableSynchronization(synchronization),
        aggregation=VariableAggregation(aggregation),
        dtype=dtype,
        shape=shape,
        constraint=constraint,
    )
    return known[key]  # type: ignore[no-any-return]
