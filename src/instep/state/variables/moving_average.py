"""Slowly moving copies of variables."""

from collections.abc import Iterable
from typing import Any

from instep.base.errors import InputError
from instep.state import context
from instep.state.variables.variable import Variable, create_named

import jax.numpy as jnp
import keras


class ExponentialMovingAverage:
    """Keep an average of each of some variables, inside or outside `strategy.run`.

    Args:
        decay: Each `apply` moves an average by `1 - decay` of its distance from the variable.
        num_updates: A count of steps. With it the decay is at most `(1 + num_updates) / (10 + num_updates)`.
        name: The last part of each average's name.
    """

    def __init__(self, decay: Any, num_updates: Any = None, name: str = "ExponentialMovingAverage") -> None:
        if isinstance(decay, int | float) and not 0 <= decay <= 1:
            raise InputError(f"decay is {decay}. Give a number from 0 to 1, such as 0.999.")
        self.name = name
        self._decay, self._num_updates = decay, num_updates
        self._averages: dict[int, tuple[keras.Variable, Variable]] = {}

    @property
    def variables(self) -> list[Variable]:
        """The averages, in the order of their creation."""
        return [average for _, average in self._averages.values()]

    def apply(self, var_list: Iterable[keras.Variable]) -> None:
        """Move each variable's average towards it. The first call creates the average, equal to the variable."""
        decay = keras.ops.convert_to_tensor(self._decay, "float32")
        if self._num_updates is not None:
            count = keras.ops.convert_to_tensor(self._num_updates, "float32")
            decay = jnp.minimum(decay, (1 + count) / (10 + count))
        for variable in var_list:
            if not isinstance(variable, keras.Variable) or "float" not in variable.dtype:
                raise InputError(f"A moving average needs variables of a float type, and got {variable!r}.")
            if id(variable) not in self._averages:
                self._averages[id(variable)] = (variable, self._create(variable))
            average = self._averages[id(variable)][1]
            average.assign_sub((average.value - variable.value) * (1 - decay).astype(variable.dtype))

    def average(self, var: keras.Variable) -> Variable | None:
        """The variable's average, or None before the first `apply` to it."""
        return self._averages.get(id(var), (None, None))[1]

    def average_name(self, var: keras.Variable) -> str:
        """The name that the variable's average has, or will have."""
        return f"{var.path}/{self.name}"

    def _create(self, variable: keras.Variable) -> Variable:
        place = context.here()
        with context.at(place, group=getattr(variable, "_instep_group", None) or place.group):
            return create_named(  # type: ignore[no-any-return]
                self.average_name(variable),
                initial_value=variable.value,
                trainable=False,
                synchronization="on_write",
                aggregation="mean" if variable.synchronization == "on_read" else "none",
                dtype=None,
                shape=None,
                constraint=None,
            )


def averaged_by(average: ExponentialMovingAverage) -> list[keras.Variable]:
    """The variables that have averages, in the order of those."""
    return [variable for variable, _ in average._averages.values()]
