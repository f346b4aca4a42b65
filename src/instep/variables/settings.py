"""How the replicas' copies of a variable relate. Plain strings such as "mean" and "ON_READ" work too."""

import enum
from typing import Self

from instep.errors import InputError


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
