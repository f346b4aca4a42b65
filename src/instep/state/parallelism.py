"""The options that say how a strategy divides the model and its steps."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.checks import divisors_in_words, in_words, whole_number
from instep.base.errors import InputError, UnevenError
from instep.base.frames import warn
from instep.cluster.devices import Device
from instep.state.mesh import AXIS, CONTEXT_AXIS, EXPERT_AXIS, PIPELINE_AXIS, TENSOR_AXIS, DeviceMesh

import numpy as np
from jax.sharding import AxisType, Mesh

SHARDS = ("none", "optimizer", "parameters")
SHARD_AXIS = "shard"
_LISTED = 8  # counts that a message suggests
MODEL_AXES = (PIPELINE_AXIS, EXPERT_AXIS, CONTEXT_AXIS, TENSOR_AXIS)  # Each is also the name of its option.


@dataclass(frozen=True)
class Parallelism:
    """None of these changes a step's numbers beyond rounding. `MirroredStrategy` describes them."""

    shard: str = "none"
    tensor: int = 1
    shard_group: int | None = None
    micro_batch: int | None = None
    remat: bool = False
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    split_points: Sequence[str] | None = None
    parallel: str | None = None

    def __post_init__(self) -> None:
        if self.shard not in SHARDS:
            raise InputError(
                f'shard is {self.shard!r}. Use "none" for whole copies, "optimizer" to shard the state of the '
                'optimizer, or "parameters" to shard the weights too.'
            )
        for name in (*MODEL_AXES, "shard_group", "micro_batch"):
            if name in MODEL_AXES or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), 1))
        if not isinstance(self.remat, bool | np.bool_):
            raise InputError(f"remat is {self.remat!r}. Give True or False.")
        if self.parallel is not None and not (isinstance(self.parallel, str) and self.parallel == "auto"):
            raise InputError(f'parallel is {self.parallel!r}. Use "auto" to have the planner choose, or leave it out.')
        if self.shard_group is not None and self.shard == "none" and not self.parallel:
            raise InputError(
                f'shard_group is {self.shard_group}, and nothing is sharded. Add shard="parameters" or "optimizer", '
                "or leave shard_group out."
            )
        if self.parallel and self.pipeline == 1 and isinstance(self.split_points, list | tuple):
            object.__setattr__(self, "pipeline", len(self.split_points) + 1)
        if self.split_points is not None:
            object.__setattr__(self, "split_points", _names(self.split_points, self.pipeline))

    @property
    def model_axes(self) -> dict[str, int]:
        """The length of each that is longer than 1."""
        return {axis: getattr(self, axis) for axis in MODEL_AXES if getattr(self, axis) > 1}

    @property
    def replica_size(self) -> int:
        """The devices of one replica."""
        return math.prod(self.model_axes.values())

    def mesh_of(self, devices: Sequence[Device]) -> DeviceMesh | None:
        """The later an axis, the more it exchanges and the nearer its devices are. None stands for one axis."""
        size, words = self.replica_size, " x ".join(self.model_axes)
        replicas, left = divmod(len(devices), size)
        if left:
            counts = divisors_in_words(len(devices), _LISTED)
            repair = f"make that product {counts}, or use" if " " in words else f"use {words}={counts}, or"
            raise UnevenError(
                f"{words} is {size}, and {len(devices)} device(s) are {replicas} x {size} + {left}. Each replica takes "
                f"{size} devices, so {repair} {(replicas + 1) * size} devices."
            )
        group = self.shard_group or replicas
        if replicas % group:
            origin = f"{len(devices)} devices / {words} {size} = " * (size > 1)
            raise UnevenError(
                f"shard_group is {group}, which does not divide the {origin}{replicas} replica(s). Use "
                f"shard_group={divisors_in_words(replicas, _LISTED)}."
            )
        if size == 1 and group == replicas:
            return None
        axes = self.axes_for(len(devices))
        data_axes = [axis for axis in axes if axis not in MODEL_AXES]
        grid = DeviceMesh.of(devices).jax_mesh.devices.reshape(list(axes.values()))
        mesh = Mesh(grid, tuple(axes), axis_types=(AxisType.Auto,) * len(axes))
        return DeviceMesh(mesh, data_axes, data_axes[-1:])

    def axes_for(self, devices: int) -> dict[str, int]:
        """The length of each axis of the mesh, in order."""
        replicas, inner = devices // self.replica_size, self.model_axes
        group = self.shard_group or replicas
        outer = {PIPELINE_AXIS: inner.pop(PIPELINE_AXIS)} if self.pipeline > 1 else {}
        return outer | ({AXIS: replicas} if group == replicas else {AXIS: replicas // group, SHARD_AXIS: group}) | inner

    @property
    def needs_rows(self) -> bool:
        """Whether a step must know which of its arguments are a batch, even on one replica."""
        return bool(self.micro_batch or self.remat or self.model_axes or self.parallel)

    def warn_if_idle(self, reason: str) -> None:
        """Say which of the options that save activations do nothing for a step."""
        if idle := [name for name in (PIPELINE_AXIS, CONTEXT_AXIS, "micro_batch", "remat") if name in self.settings]:
            warn(f"{reason}, so it runs without {in_words(idle, 'and')}, and takes more memory.")

    @property
    def settings(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        given = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in given if value != field.default}

    def __str__(self) -> str:
        """Those that are set, each after a comma."""
        return "".join(f", {name}={value!r}" for name, value in self.settings.items()).replace("'", '"')


def _names(given: object, stages: int) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise InputError(f"split_points is {given!r}. Give the names of the layers with which the later stages begin.")
    if len(names) != stages - 1:
        raise InputError(
            f"split_points names {len(names)} layer(s), which makes {len(names) + 1} stage(s), and pipeline is "
            f"{stages}. Use pipeline={len(names) + 1}, or name the first layer of each stage but the first."
        )
    return tuple(names)
