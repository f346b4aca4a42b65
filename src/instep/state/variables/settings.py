"""How the replicas' copies of a variable relate. Plain strings such as "mean" and "ON_READ" work too."""

import enum
from typing import Any, Self

from instep.base.errors import InputError

import jax
import keras


class _Setting(enum.StrEnum):
    @classmethod
    def _missing_(cls, value: object) -> Self:
        if value is None or (isinstance(value, str) and value.upper() in cls.__members__):
            return cls[(value or "none").upper()]
        names = ", ".join(f'"{member.value}"' for member in cls)
        raise InputError(f"{value!r} is no {cls.__name__}. Use one of {names}.")


class VariableSynchronization(_Setting):
    """When the copies are combined: at each assignment, or at a read outside the replicas."""

    AUTO = "auto"
    NONE = "none"
    ON_WRITE = "on_write"
    ON_READ = "on_read"


class VariableAggregation(_Setting):
    """How the replicas' values are combined."""

    NONE = "none"
    SUM = "sum"
    MEAN = "mean"
    ONLY_FIRST_REPLICA = "only_first_replica"


class Rule(enum.Enum):
    """How the replicas' values of a variable become one."""

    SAME = enum.auto()  # they must be equal already
    AVERAGE = enum.auto()
    FIRST = enum.auto()
    TOTAL = enum.auto()  # replica 0 starts from the value and the others from zero, and their results are added
    ROWS = enum.auto()  # each replica owns one row


def is_python_constant(value: Any) -> bool:
    """Whether `value` is a number, or lists of numbers, with no array in it."""
    return all(type(leaf) in (bool, int, float, complex) for leaf in jax.tree.leaves(value))


def not_per_replica(variable: keras.Variable) -> InputError:
    """The error for a sum whose result would depend on the number of replicas alone."""
    return InputError(
        f"{variable.path} sums what the replicas assign, and this value is not per-replica, so it would count once for "
        'each. Assign a value that the replica computed, or use aggregation="only_first_replica" to count it once.'
    )


def needs_aggregation(variable: keras.Variable) -> InputError:
    """The error for a constant that each replica assigns to a variable without aggregation."""
    return InputError(
        f"Each replica assigns a Python constant to {variable.path}, which has no aggregation to say how they combine. "
        'Create it with aggregation="mean", "sum" or "only_first_replica", or assign it outside strategy.run.'
    )
