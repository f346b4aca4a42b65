"""Keep XLA from partitioning a convolution in the ways that it gets wrong.

It gives wrong numbers, without an error, for some kernels that are cut along a spatial dimension and for the gradient
of a grouped kernel on a mesh with several axes. Grouped features that are cut can crash it. So on instep's meshes XLA
may cut only rows and plain features, and the gradient of a grouped kernel is divided here.
"""

import functools
from collections.abc import Callable
from typing import Any

from instep.sharding.shards import pad_to_divide

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

_meshes: set[AbstractMesh] = set()


def protect(mesh: Mesh) -> None:
    """Take care of the convolutions on this mesh."""
    if mesh.size > 1:
        _meshes.add(mesh.abstract_mesh)


def safe_form(mesh: AbstractMesh) -> Callable[..., Any] | None:
    """The convolution to use on a mesh, unless it is JAX's own."""
    return functools.partial(_convolve, mesh) if mesh in _meshes else None


def _convolve(mesh: AbstractMesh, lhs: Any, rhs: Any, **parameters: Any) -> Any:
    # Each spec begins with the two dimensions that are not spatial.
    (rows, features, *_), (outputs, inputs, *_), (out_rows, out_features, *_) = parameters["dimension_numbers"]
    groups, axes = parameters["feature_group_count"], mesh.axis_names

    def convolve(lhs: Any, rhs: Any, **changes: Any) -> Any:
        return jax.lax.conv_general_dilated_p.bind(lhs, rhs, **{**parameters, "out_sharding": None, **changes})

    def spec(cuts: dict[int, Any]) -> PartitionSpec:
        return PartitionSpec(*map(cuts.get, range(lhs.ndim)))

    def only_along(value: Any, *dimensions: int) -> Any:
        free = spec(dict.fromkeys(dimensions, PartitionSpec.UNCONSTRAINED))
        return jax.lax.with_sharding_constraint(value, NamedSharding(mesh, free))

    def divided(function: Callable[..., Any], *cuts: dict[int, Any]) -> Any:
        *in_specs, out_specs = map(spec, cuts)
        return jax.shard_map(function, mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False)

    if parameters["batch_group_count"] > 1:  # A grouped kernel's gradient has the rows where features usually are.
        add_up = divided(lambda *blocks: jax.lax.psum(convolve(*blocks), axes), {features: axes}, {inputs: axes}, {})
        return add_up(pad_to_divide(lhs, features, mesh.size), pad_to_divide(rhs, inputs, mesh.size))
    if groups == 1:
        result = convolve(only_along(lhs, rows, features), only_along(rhs, outputs, inputs))
        return only_along(result, out_rows, out_features)
    axis = next((axis for axis in axes if mesh.shape[axis] == groups), None)
    if axis and rhs.shape[inputs] > 1 and rhs.size > 49 * rhs.shape[inputs] * rhs.shape[outputs]:
        # A kernel beyond 7x7 is an image. This is a plain kernel's gradient, with one group for each replica.
        one_group = functools.partial(convolve, feature_group_count=1)
        return divided(one_group, {features: axis}, {outputs: axis}, {out_features: axis})(lhs, rhs)
    return only_along(convolve(only_along(lhs, rows), only_along(rhs)), out_rows)
