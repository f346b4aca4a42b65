"""Keep XLA from partitioning convolutions, pooling and scatters in the ways that it gets wrong.

It gives wrong numbers, without an error, for some kernels that are cut along a spatial dimension, and for the
gradient of a maximum whose windows cross a cut. On a mesh with several axes it does so for the gradient of a grouped
kernel, and for a scatter whose rows are cut unevenly. Grouped features that are cut can crash it. So on instep's
meshes it may cut only what is known to be safe.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from instep.base.adapters import jax_arrays
from instep.state.mesh import AXIS
from instep.state.sharding.shards import pad_to_divide

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

_meshes: set[AbstractMesh] = set()


def protect(mesh: Mesh) -> None:
    """Use the safe forms on a mesh of the user's, as on a strategy's own."""
    if mesh.size > 1:
        _meshes.add(mesh.abstract_mesh)


def install() -> None:
    """Patch JAX, once."""
    lax = jax.lax
    jax_arrays.note_meshes_of_programs()
    jax_arrays.lower_with(lax.conv_general_dilated_p, _convolve, _is_protected)
    jax_arrays.lower_with(lax.select_and_scatter_add_p, _unpool, _is_protected)
    jax_arrays.lower_with(lax.pad_p, _pad, _is_protected)
    for scatter in (
        lax.scatter_p,
        lax.scatter_add_p,
        lax.scatter_sub_p,
        lax.scatter_mul_p,
        lax.scatter_min_p,
        lax.scatter_max_p,
    ):
        jax_arrays.lower_with(
            scatter, functools.partial(_scatter, scatter), lambda m: _is_protected(m) and m.size > max(m.axis_sizes)
        )


def _is_protected(mesh: AbstractMesh) -> bool:
    return mesh in _meshes or (mesh.axis_names == (AXIS,) and mesh.size > 1)


def _cut_only(mesh: AbstractMesh, value: Any, *dimensions: int) -> Any:
    """XLA may cut `value` as it likes along these dimensions, and no others."""
    spec = PartitionSpec(*(PartitionSpec.UNCONSTRAINED if d in dimensions else None for d in range(value.ndim)))
    return jax.lax.with_sharding_constraint(value, NamedSharding(mesh, spec))


def _scatter(primitive: Any, mesh: AbstractMesh, table: Any, indices: Any, updates: Any, **parameters: Any) -> Any:
    numbers, lengths = parameters["dimension_numbers"], math.lcm(*mesh.axis_sizes)
    safe = [
        d
        for d, size in enumerate(indices.shape[:-1])
        if not size % lengths or d in numbers.scatter_indices_batching_dims
    ]
    if len(safe) < indices.ndim - 1:
        scattered = [d for d in range(updates.ndim) if d not in numbers.update_window_dims]
        indices = _cut_only(mesh, indices, *safe)
        updates = _cut_only(mesh, updates, *numbers.update_window_dims, *(scattered[d] for d in safe))
    uneven = [d for d in numbers.scatter_dims_to_operand_dims if table.shape[d] % lengths]
    if not uneven:
        return primitive.bind(table, indices, updates, **parameters)
    others = [d for d in range(table.ndim) if d not in uneven]
    return _cut_only(mesh, primitive.bind(_cut_only(mesh, table, *others), indices, updates, **parameters), *others)


def _unpool(mesh: AbstractMesh, gradient: Any, x: Any, **parameters: Any) -> Any:
    windows = zip(parameters["window_dimensions"], parameters["window_strides"], parameters["padding"], strict=True)
    safe = [d for d, (size, stride, padding) in enumerate(windows) if size == stride == 1 and not any(padding)]
    operands = (_cut_only(mesh, value, *safe) for value in (gradient, x))
    return _cut_only(mesh, jax.lax.select_and_scatter_add_p.bind(*operands, **parameters), *safe)


def _pad(mesh: AbstractMesh, x: Any, fill: Any, **parameters: Any) -> Any:
    """It crashes where a dimension is both spread out and cropped."""
    padding = parameters["padding_config"]
    cropped = [(min(low, 0), min(high, 0), 0) if inner else (0, 0, 0) for low, high, inner in padding]
    rest = [(low - crop[0], high - crop[1], inner) for (low, high, inner), crop in zip(padding, cropped, strict=True)]
    padded = jax.lax.pad(x, fill, rest)
    return jax.lax.pad(padded, fill, cropped) if any(map(any, cropped)) else padded


def _convolve(mesh: AbstractMesh, lhs: Any, rhs: Any, **parameters: Any) -> Any:
    # Each spec begins with the two dimensions that are not spatial.
    (rows, features, *_), (outputs, inputs, *_), (out_rows, out_features, *_) = parameters["dimension_numbers"]
    only_along = functools.partial(_cut_only, mesh)
    groups, axes = parameters["feature_group_count"], mesh.axis_names

    def convolve(lhs: Any, rhs: Any, **changes: Any) -> Any:
        return jax.lax.conv_general_dilated_p.bind(lhs, rhs, **{**parameters, "out_sharding": None, **changes})

    def spec(cuts: dict[int, Any]) -> PartitionSpec:
        return PartitionSpec(*map(cuts.get, range(lhs.ndim)))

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
