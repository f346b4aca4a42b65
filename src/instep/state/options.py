"""How sums share buckets, how seldom workers meet, and TensorFlow's communication settings."""

import enum
import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.checks import check_seconds, whole_number
from instep.base.errors import InputError


@dataclass(frozen=True)
class Bucketing:
    """How sums that are ready together share collectives: in `packs` of about equal size, or by `bytes_per_pack`.

    With neither, a step's buckets get a size that suits its gradients and its devices.
    """

    packs: int | None = None  # 0 sends each sum by itself
    bytes_per_pack: int = 0  # 0 leaves it to `packs`
    dtype: str | None = None  # to which floats are rounded for the way

    @property
    def is_automatic(self) -> bool:
        return self.packs is None and not self.bytes_per_pack

    def split(self, sizes: Sequence[int]) -> list[list[int]]:
        """Group the indices of arrays of these byte `sizes`, in order."""
        if self.packs == 0:
            return [[index] for index in range(len(sizes))]
        groups: dict[int, list[int]] = {}
        group, filled, packs = 0, 0, self.packs or 1
        for index, size in enumerate(sizes):
            if not self.bytes_per_pack:
                group = min(filled * packs // max(sum(sizes), 1), packs - 1)
            elif filled >= self.bytes_per_pack:
                group, filled = group + 1, 0
            groups.setdefault(group, []).append(index)
            filled += size
        return list(groups.values())


@dataclass(frozen=True)
class OuterSteps:
    """DiLoCo's: after `every` steps of each worker's own, one of SGD with Nesterov momentum on their mean change."""

    every: int
    learning_rate: float = 1.0
    momentum: float | None = None

    @classmethod
    def of(cls, every: Any, learning_rate: Any, momentum: Any) -> "OuterSteps | None":
        """From a strategy's options."""
        given = {"learning_rate": learning_rate, "momentum": momentum}
        given = {name: value for name, value in given.items() if value is not None}
        for name, value in given.items():
            if every is None:
                raise InputError(f"outer_{name} is for the steps of sync_every. Give that too, or leave this out.")
            is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
            if not (is_number and (0 <= value < 1 if name == "momentum" else 0 < value < math.inf)):
                bounds = "from 0 to below 1" if name == "momentum" else "above 0"
                raise InputError(f"outer_{name} is {value!r}. Give a number {bounds}, such as 0.7.")
        settings = {name: float(value) for name, value in given.items()}
        return None if every is None else cls(whole_number("sync_every", every, 1), **settings)

    def momentum_at(self, steps: int) -> float:
        """By default it warms up: the first rounds change the model so much that momentum would overshoot."""
        return min(0.6, (steps // self.every - 1) / 10) if self.momentum is None else self.momentum

    def refuse(self, what: str) -> InputError:
        """The error for training that would be synchronous."""
        return InputError(
            f"sync_every works in model.fit, and {what} would add up the workers' gradients at each step. Put the step "
            "in the model's train_step and call fit, or leave sync_every out."
        )


class CrossDeviceOps:
    """The base of the values of `MirroredStrategy(cross_device_ops=)`. XLA chooses the transport."""

    bucketing: Bucketing


class ReductionToOneDevice(CrossDeviceOps):
    """Add up each gradient by itself, without bucketing."""

    bucketing = Bucketing(packs=0)


class _PackedAllReduce(CrossDeviceOps):
    def __init__(self, num_packs: int = 1) -> None:
        self.bucketing = Bucketing(packs=whole_number("num_packs", num_packs, 0))


class NcclAllReduce(_PackedAllReduce):
    """Add up the gradients in `num_packs` buffers. 0 means no bucketing."""


class HierarchicalCopyAllReduce(_PackedAllReduce):
    """Add up the gradients in `num_packs` buffers. 0 means no bucketing."""


class CommunicationImplementation(enum.Enum):
    """The transport between workers: a ring (gloo) between CPUs, NCCL between GPUs."""

    AUTO = "AUTO"
    RING = "RING"
    NCCL = "NCCL"


@dataclass(frozen=True)
class CommunicationOptions:
    """Settings for `MultiWorkerMirroredStrategy`.

    Args:
        bytes_per_pack: Start a new buffer of gradients once one holds this much. 0 leaves the size to instep.
        timeout_seconds: How long a worker's host waits for another's. By default it waits 120 s for the cluster to
            start, and after that for as long as the other lives.
        implementation: The transport that you expect. The devices decide it, and a warning says when it differs.
    """

    bytes_per_pack: int = 0
    timeout_seconds: float | None = None
    implementation: CommunicationImplementation = CommunicationImplementation.AUTO

    def __post_init__(self) -> None:
        whole_number("bytes_per_pack", self.bytes_per_pack, 0)
        if self.timeout_seconds is not None:
            check_seconds("timeout_seconds", self.timeout_seconds)
        if not isinstance(self.implementation, CommunicationImplementation):
            raise InputError(
                f"implementation is {self.implementation!r}. Use instep.CommunicationImplementation.AUTO, RING or NCCL."
            )
