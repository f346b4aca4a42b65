"""A variable that keeps a layout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.state.dtensor.arrays import fetch_layout, first_value, is_dtensor
from instep.state.dtensor.layout import Layout, check_is_layout
from instep.state.sharding.keras_objects import under_policy
from instep.state.sharding.policy import ShardingPolicy
from instep.state.variables.variable import Variable

import keras
import numpy as np
from jax.sharding import NamedSharding


class DVariable(Variable):
    """A variable on a mesh. Whatever is assigned to it takes its layout.

    Args:
        initial_value: An array, a function that returns one, or with `shape` a Keras initializer.
        name: As for `instep.Variable`, like `trainable`, `dtype`, `shape` and `constraint`.
        layout: By default, that of the initial value.
    """

    def __new__(
        cls,
        initial_value: Any,
        name: str | None = None,
        trainable: bool | None = None,
        *,
        layout: Layout | None = None,
        dtype: Any = None,
        shape: Sequence[int] | None = None,
        constraint: Callable[[Any], Any] | None = None,
    ) -> "DVariable":
        if isinstance(name, Layout):
            raise InputError("The second argument of a DVariable is its name. Write DVariable(value, layout=...).")
        if layout is None and callable(initial_value) and not isinstance(initial_value, keras.Initializer):
            initial_value = initial_value()
        if layout is None and not is_dtensor(initial_value):
            raise InputError(
                f"{name or 'A DVariable'} needs a layout, and its initial value has none. Give layout=, or a value "
                "from dtensor.copy_to_mesh or dtensor.call_with_layout."
            )
        layout = fetch_layout(initial_value) if layout is None else check_is_layout(layout)
        if shape is not None or not callable(initial_value):
            layout.sharding_for(np.shape(initial_value) if shape is None else shape, name or "The DVariable", pads=True)
        if shape is not None and isinstance(initial_value, keras.Initializer | str):
            initial_value = functools.partial(keras.initializers.get(initial_value), tuple(shape), dtype=dtype)
        if callable(initial_value) and not isinstance(initial_value, keras.Initializer):
            initial_value = first_value(initial_value, layout, name or "The DVariable")
        with under_policy(InLayout(layout)):
            return Variable(initial_value, name, trainable, dtype=dtype, shape=shape, constraint=constraint)

    @property
    def layout(self) -> Layout:
        """How the variable is cut over its mesh."""
        return fetch_layout(self)


class OnMesh(ShardingPolicy):
    """The base of the policies whose variables are DVariables."""

    variable_class = DVariable

    def take(self, variable: keras.Variable) -> bool:
        """Metrics, seeds and counters are the same everywhere, and stay ordinary variables."""
        is_state = variable.name == "seed_generator_state" or not (variable.shape or variable.trainable)
        return variable.synchronization != "on_read" and not is_state


class InLayout(OnMesh):
    """One layout, for one variable."""

    is_explicit = True

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def take(self, variable: keras.Variable) -> bool:
        return True

    def sharding_for(self, variable: keras.Variable) -> NamedSharding:
        return self._layout.sharding_for(variable.shape, variable.path, pads=True)
