"""Check that what one computation uses lies on one mesh."""

from collections.abc import Iterable, Sequence
from typing import Any

from instep.base.errors import InputError
from instep.state.sharding.policy import policy_of, sharding_of
from instep.state.sharding.shards import describe_mesh

import keras
from jax.sharding import Mesh

_Named = tuple[str, Sequence[int], Any]


def meshes_of(variables: Iterable[keras.Variable]) -> list[_Named]:
    """The name, the shape and the mesh of each variable that has one."""
    return [(v.path, v.shape, sharding.mesh) for v in variables if (sharding := sharding_of(v)) is not None]


def one_mesh(values: Sequence[_Named]) -> Mesh | None:
    """The mesh that all are on, if there are any."""
    if other := next((value for value in values if value[2] != values[0][2]), None):
        first, second = (f"{name} of shape {tuple(s)} is on {describe_mesh(m)}" for name, s, m in (values[0], other))
        raise InputError(
            f"One operation cannot use two meshes: {first}, and {second}. Move one to the other's mesh, as with "
            f"dtensor.relayout(x, dtensor.Layout.replicated(mesh, {len(other[1])}))."
        )
    return values[0][2] if values else None


def check_variables(variables: Sequence[keras.Variable], mesh: Mesh | None) -> None:
    """Before a step on `mesh`: require that every rule has found a use, and that no variable is on another mesh."""
    for policy in dict.fromkeys(map(policy_of, variables)):
        policy.check(in_use=True)
    for path, shape, own in meshes_of(variables):
        if mesh is not None and own != mesh:
            raise InputError(
                f"{path} of shape {tuple(shape)} lies on the mesh {describe_mesh(own)}, and the step runs on "
                f"{describe_mesh(mesh)}. Use the strategy that the variable was made under, or a MeshStrategy of the "
                "mesh in its layout."
            )
