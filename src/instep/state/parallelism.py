"""The options that say how a strategy divides the model and its steps."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from instep.base.checks import in_words, whole_number
from instep.base.errors import InputError, UnevenError
from instep.base.frames import warn
from instep.cluster.devices import Device
from instep.state.mesh import AXIS, DeviceMesh

import numpy as np
from jax.sharding import AxisType, Mesh

SHARDS = ("none", "optimizer", "parameters")
SHARD_AXIS, TENSOR_AXIS = "shard", "tensor"


@dataclass(frozen=True)
class Parallelism:
    """None of these changes a step's numbers beyond rounding. `MirroredStrategy` describes them."""

    shard: str = "none"
    tensor: int = 1
    shard_group: int | None = None
    micro_batch: int | None = None
    remat: bool = False

    def __post_init__(self) -> None:
        if self.shard not in SHARDS:
            raise InputError(
                f'shard is {self.shard!r}. Use "none" for whole copies, "optimizer" to shard the state of the '
                'optimizer, or "parameters" to shard the weights too.'
            )
        for name in ("tensor", "shard_group", "micro_batch"):
            if name == "tensor" or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if not isinstance(self.remat, bool | np.bool_):
            raise InputError(f"remat is {self.remat!r}. Give True or False.")
        if self.shard_group is not None and self.shard == "none":
            raise InputError(
                f'shard_group is {self.shard_group}, and nothing is sharded. Add shard="parameters" or "optimizer", '
                "or leave shard_group out."
            )

    def mesh_of(self, devices: Sequence[Device]) -> DeviceMesh | None:
        """Groups x replicas of a group x tensor, so that neighbours exchange the most. None stands for one axis."""
        replicas, left = divmod(len(devices), self.tensor)
        if left:
            raise UnevenError(
                f"tensor is {self.tensor}, and {len(devices)} device(s) are {replicas} x {self.tensor} + {left}. Each "
                f"replica takes {self.tensor} devices, so use tensor={_divisors(len(devices))}, or "
                f"{(replicas + 1) * self.tensor} devices."
            )
        group = self.shard_group or replicas
        if replicas % group:
            origin = f"{len(devices)} devices / tensor {self.tensor} = " * (self.tensor > 1)
            raise UnevenError(
                f"shard_group is {group}, which does not divide the {origin}{replicas} replica(s). Use "
                f"shard_group={_divisors(replicas)}."
            )
        if self.tensor == 1 and group == replicas:
            return None
        sizes = {AXIS: replicas} if group == replicas else {AXIS: replicas // group, SHARD_AXIS: group}
        axes = {**sizes, TENSOR_AXIS: self.tensor} if self.tensor > 1 else sizes
        grid = DeviceMesh.of(devices).jax_mesh.devices.reshape(list(axes.values()))
        mesh = Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))
        return DeviceMesh(mesh, list(sizes), list(sizes)[-1:])

    @property
    def needs_rows(self) -> bool:
        """Whether a step must know which of its arguments are a batch, even on one replica."""
        return bool(self.micro_batch or self.remat or self.tensor > 1)

    def warn_if_idle(self, reason: str) -> None:
        """Say which of the options that save activations do nothing for a step."""
        if idle := [name for name in ("micro_batch", "remat") if getattr(self, name)]:
            warn(f"{reason}, so it runs without {in_words(idle, 'and')}, and takes more memory.")

    def __str__(self) -> str:
        """Those that are set, each after a comma."""
        given = ((field.name, getattr(self, field.name), field.default) for field in dataclasses.fields(self))
        return "".join(f", {name}={value!r}" for name, value, default in given if value != default).replace("'", '"')


def _divisors(count: int) -> str:
    return in_words([str(n) for n in range(1, count + 1) if not count % n][:8], "or")
