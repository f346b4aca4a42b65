"""State one of JAX's convolutions as oneDNN's: a forward pass, or the gradient of its inputs or of its kernel."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters.jax_lowerings import Devices
from instep.engine.kernels import onednn

import jax
import jax.numpy as jnp

_TYPES = ("float32", "bfloat16", "float16")


def problem_for(shapes: Sequence[Sequence[int]], threads: int, **parameters: Any) -> onednn.Problem | None:
    """`shapes` are those of the two operands and the result."""
    specs = [tuple(spec) for spec in parameters["dimension_numbers"]]
    strides, padding = list(parameters["window_strides"]), parameters["padding"]
    spread, dilations = list(parameters["lhs_dilation"]), list(parameters["rhs_dilation"])
    before = [low for low, _ in padding]
    groups, other_groups = parameters["feature_group_count"], parameters["batch_group_count"]
    if specs[0][1] == 0 and max(spread) == 1:  # The rows are where features usually are, so it sums over them.
        groups, other_groups = other_groups, groups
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
    if (
        other_groups > 1
        or min(before) < 0
        or any(-high >= stride for high, stride in zip(needed, strides, strict=True))
    ):
        return None
    if groups > 1:  # They lead the kernel's dimensions. JAX keeps them within one of the next two.
        within = int(kind == onednn.TO_INPUTS)
        sizes[1][within] //= groups
        sizes[1], steps[1] = [groups, *sizes[1]], [sizes[1][within] * steps[1][within], *steps[1]]
    return onednn.Problem(kind, sizes, steps, threads, strides, dilations, before, [max(n, 0) for n in needed])


def convolve(devices: Devices, stock: Callable[..., Any], lhs: Any, rhs: Any, **parameters: Any) -> Any:
    """With oneDNN where it has a fast form, and otherwise with `stock`."""
    result = jax.eval_shape(stock, lhs, rhs)
    lhs_spec, rhs_spec, _ = parameters["dimension_numbers"]
    padding = parameters["padding"]
    if result.size and max(parameters["lhs_dilation"], default=1) == 1 and any(low < 0 for low, _ in padding):
        # oneDNN takes no negative padding, and with it XLA can read beyond the array.
        lows = dict(zip(lhs_spec[2:], (low for low, _ in padding), strict=True))
        lhs = jax.lax.pad(lhs, lhs.dtype.type(0), [(min(lows.get(d, 0), 0), 0, 0) for d in range(lhs.ndim)])
        parameters["padding"] = tuple((max(low, 0), high) for low, high in padding)
        stock = functools.partial(stock, padding=parameters["padding"])
    arrays = (lhs, rhs, result)
    fits = 3 <= lhs.ndim <= 5 and all(own.dtype in _TYPES and own.size for own in arrays)
    if devices.is_partitioned or not (fits and onednn.library()):
        return stock(lhs, rhs)
    shapes = [list(own.shape) for own in arrays]
    problem = problem_for(shapes, onednn.threads_for(devices.local), **parameters)
    if problem is None or (compute := onednn.call(problem, shapes[2], lhs.dtype, result.dtype)) is None:
        return stock(lhs, rhs)
    return compute(lhs, jnp.flip(rhs, rhs_spec[2:]) if problem.kind == onednn.TO_INPUTS else rhs)
