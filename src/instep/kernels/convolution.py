"""State one of JAX's convolutions as oneDNN's: a forward pass, or the gradient of its inputs or of its kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.adapters.jax_twins import Devices
from instep.cluster.resources import usable_cores
from instep.kernels import handlers, onednn
from instep.replica.placement import AXIS

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

TARGET = "instep_convolution"


def problem_for(shapes: Sequence[Sequence[int]], threads: int, **parameters: Any) -> onednn.Problem | None:
    """`shapes` are those of the two operands and the result."""
    specs = [tuple(spec) for spec in parameters["dimension_numbers"]]
    strides, padding = list(parameters["window_strides"]), parameters["padding"]
    spread, dilations = list(parameters["lhs_dilation"]), list(parameters["rhs_dilation"])
    before = [low for low, _ in padding]
    if specs[0][1] == 0 and max(spread) == 1:  # The rows are where features usually are, so it sums over them.
        kind, order, strides, dilations = onednn.TO_KERNEL, (0, 2, 1), dilations, strides
        specs = [(second, first, *rest) for first, second, *rest in specs]
    elif max(spread) == 1:
        kind, order = onednn.FORWARD, (0, 1, 2)
    elif max(strides) == 1:
        kind, order, strides = onednn.TO_INPUTS, (2, 1, 0), spread
        specs[1] = (specs[1][1], specs[1][0], *specs[1][2:])
        before = [(shapes[1][d] - 1) * n - low for d, n, low in zip(specs[1][2:], dilations, before, strict=True)]
    else:
        return None
    sizes = [[shapes[array][d] for d in specs[array]] for array in order]
    steps = [[math.prod(shapes[array][d + 1 :]) for d in specs[array]] for array in order]
    windows = zip(*(own[2:] for own in sizes), strides, dilations, before, strict=True)
    needed = [(out - 1) * stride + (kernel - 1) * n + 1 - size - low for size, kernel, out, stride, n, low in windows]
    if min(before) < 0 or any(-high >= stride for high, stride in zip(needed, strides, strict=True)):
        return None
    return onednn.Problem(kind, sizes, steps, strides, dilations, before, [max(n, 0) for n in needed], threads)


def convolve(devices: Devices, stock: Callable[..., Any], lhs: Any, rhs: Any, **parameters: Any) -> Any:
    """With oneDNN where it has a fast form, and otherwise with `stock`."""
    result = jax.eval_shape(stock, lhs, rhs)
    is_plain = parameters["feature_group_count"] == parameters["batch_group_count"] == 1 and 3 <= lhs.ndim <= 5
    arrays = (lhs, rhs, result)
    if not (is_plain and all(own.dtype == "float32" and own.size for own in arrays) and onednn.library()):
        return stock(lhs, rhs)
    lhs_spec, rhs_spec, out_spec = parameters["dimension_numbers"]
    shapes, mesh = [list(own.shape) for own in arrays], devices.mesh
    if devices.is_partitioned:
        # XLA cannot divide foreign code, so each replica runs it on its own rows.
        if mesh is None or mesh.axis_names != (AXIS,) or lhs_spec[1] == 0 or lhs.shape[lhs_spec[0]] % mesh.size:
            return stock(lhs, rhs)
        shapes[0][lhs_spec[0]] = shapes[2][out_spec[0]] = lhs.shape[lhs_spec[0]] // mesh.size
    problem = problem_for(shapes, max(1, len(usable_cores()) // devices.local), **parameters)
    try:
        scratch = problem and onednn.scratch_bytes(problem)
    except onednn.Unsupported:
        problem = None
    if problem is None:
        return stock(lhs, rhs)

    def call(lhs: Any, rhs: Any) -> Any:
        rhs = jnp.flip(rhs, rhs_spec[2:]) if problem.kind == onednn.TO_INPUTS else rhs
        results = (jax.ShapeDtypeStruct(shapes[2], "float32"), jax.ShapeDtypeStruct((scratch,), "uint8"))
        return jax.ffi.ffi_call(TARGET, results)(lhs, rhs, problem=problem.encode())[0]

    if not devices.is_partitioned:
        return call(lhs, rhs)
    rows, out_rows = (PartitionSpec(*[None] * spec[0], AXIS) for spec in (lhs_spec, out_spec))
    return jax.shard_map(call, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=out_rows, check_vma=False)(
        lhs, rhs
    )


handlers.register(TARGET, onednn.run)
