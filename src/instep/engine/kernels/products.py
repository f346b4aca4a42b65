"""State one of JAX's matrix products as oneDNN's, which reads and writes its arrays where they lie.

XLA's would first copy a transposed operand, such as the activations in a kernel's gradient or the heads in attention.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters.jax_lowerings import Devices, on_cpu_or
from instep.engine.kernels import onednn

import jax
import numpy as np

# Multiplications for each thread, below which the call costs more than it saves.
_LEAST_WORK = 2**23
_LEAST_SIDE = 16
_Groups = Sequence[Sequence[int]]  # an array's dimensions: each of the batch's alone, then the rows, then the columns


def is_large(lhs: Sequence[int], rhs: Sequence[int], dimension_numbers: Any, threads: int = 1) -> bool:
    """Whether oneDNN is worth calling for operands of these shapes."""
    left, right, _ = _groups(len(lhs), len(rhs), dimension_numbers)
    sizes = [*_sizes(lhs, left), _sizes(rhs, right)[-1]]
    return min(sizes[-3:]) >= _LEAST_SIDE and math.prod(sizes) >= _LEAST_WORK * threads


def multiply(
    devices: Devices, stock: Callable[..., Any], lhs: Any, rhs: Any, *, order: Sequence[int] = (), **parameters: Any
) -> Any:
    """With oneDNN where that pays, and otherwise with `stock`. `order` is a transposition that follows."""
    result, numbers = jax.eval_shape(stock, lhs, rhs), parameters["dimension_numbers"]
    if not _is_plain(parameters["precision"]):
        return stock(lhs, rhs)
    threads, types = onednn.threads_for(devices.local), {own.dtype.name for own in (lhs, rhs, result)}
    fits = types <= {"float32", "bfloat16"} and (result.dtype == "float32" or onednn.has_bfloat16())
    if fits and not devices.is_partitioned and is_large(lhs.shape, rhs.shape, numbers, threads) and onednn.library():
        groups = _groups(lhs.ndim, rhs.ndim, numbers)
        for in_place in (True, False):
            if (product := _product(lhs, rhs, result, groups, order, threads, in_place)) is not None:
                return product
    if result.dtype == "float32":
        # XLA lacks some products of bfloat16 that sum in float32, such as a replica's part of a kernel's gradient.
        lhs, rhs = (own.astype("float32") if own.dtype == "bfloat16" else own for own in (lhs, rhs))
    return stock(lhs, rhs)


def add_product(total: Any, lhs: Any, rhs: Any, numbers: Any, order: Sequence[int]) -> Any:
    """In a program for one device, `total` plus a float32 product that is transposed by `order`, in one pass."""

    def stock(total: Any, lhs: Any, rhs: Any) -> list[Any]:
        return [total + jax.lax.dot_general(lhs, rhs, numbers).transpose(order)]

    def on_cpu(total: Any, lhs: Any, rhs: Any) -> list[Any]:
        result = jax.ShapeDtypeStruct([total.shape[d] for d in np.argsort(order)], total.dtype)
        groups, threads = _groups(lhs.ndim, rhs.ndim, numbers), onednn.threads_for(1)
        for in_place in (True, False) if onednn.library() else ():
            if (found := _product(lhs, rhs, result, groups, order, threads, in_place, total)) is not None:
                return [found.transpose(order)]
        return stock(total, lhs, rhs)

    return on_cpu_or(on_cpu, stock, [total, lhs, rhs], [total.shape])[0]


def _product(
    lhs: Any,
    rhs: Any,
    result: jax.ShapeDtypeStruct,
    groups: Sequence[_Groups],
    order: Sequence[int],
    threads: int,
    in_place: bool,
    total: Any = None,
) -> Any:
    """None if oneDNN has no fast code for the arrays as they lie, or with `in_place` false, for copies in order."""
    (left, right, out), shape = groups, result.shape
    sizes = [_sizes(lhs.shape, left), _sizes(rhs.shape, right), _sizes(shape, out)]
    (lhs, lhs_steps), (rhs, rhs_steps) = _as_matrices(lhs, left, in_place), _as_matrices(rhs, right, in_place)
    out_steps = order and _steps([shape[d] for d in order], [[order.index(d) for d in group] for group in out])
    if not (in_place and out_steps):
        total = total if total is None else total.transpose(np.argsort(order).tolist())
        order, out_steps = range(len(shape)), _steps(shape, out)
    steps: Sequence[Sequence[int]] = [lhs_steps, rhs_steps, out_steps]
    if out_steps[-1] != 1:  # oneDNN writes along rows, so it computes the transpose.
        lhs, rhs = rhs, lhs
        sizes, steps = ([[*own[n][:-2], own[n][-1], own[n][-2]] for n in (1, 0, 2)] for own in (sizes, steps))
    problem, operands = onednn.Problem(onednn.PRODUCT, sizes, steps, threads, adds=total is not None), [lhs, rhs, total]
    compute = onednn.call(problem, [shape[d] for d in order], jax.numpy.result_type(lhs, rhs), result.dtype)
    return compute and compute(*operands[: 2 + problem.adds]).transpose(np.argsort(order).tolist())


def _is_plain(precision: Any) -> bool:
    """A CPU computes float32 in full, unless an algorithm is named."""
    return not isinstance(precision, jax.lax.DotAlgorithm | jax.lax.DotAlgorithmPreset)


def _groups(lhs_rank: int, rhs_rank: int, dimension_numbers: Any) -> tuple[_Groups, _Groups, _Groups]:
    """Those of the two operands and the result."""
    (left_sum, right_sum), (left_batch, right_batch) = dimension_numbers
    rows = [d for d in range(lhs_rank) if d not in (*left_sum, *left_batch)]
    columns = [d for d in range(rhs_rank) if d not in (*right_sum, *right_batch)]
    summed = sorted(zip(left_sum, right_sum, strict=True))
    left = [*([d] for d in left_batch), rows, [d for d, _ in summed]]
    right = [*([d] for d in right_batch), [d for _, d in summed], columns]
    numbers = itertools.count()
    return left, right, [[next(numbers) for _ in group] for group in (*left[:-1], columns)]


def _sizes(shape: Sequence[int], groups: _Groups) -> list[int]:
    return [math.prod(shape[d] for d in group) for group in groups]


def _steps(shape: Sequence[int], groups: _Groups) -> list[int]:
    """The step in memory of each group. Empty unless each is one run, and the rows or the columns lie side by side."""
    steps = []
    for group in groups:
        own = [d for d in group if shape[d] > 1]
        if any(second < first or math.prod(shape[first + 1 : second]) > 1 for first, second in itertools.pairwise(own)):
            return []
        steps.append(math.prod(shape[own[-1] + 1 :]) if own else math.prod(shape))
    return steps if 1 in steps[-2:] else []


def _as_matrices(array: Any, groups: _Groups, in_place: bool) -> tuple[Any, list[int]]:
    """The array, or else a copy in order, and its steps."""
    if in_place and (steps := _steps(array.shape, groups)):
        return array, steps
    sizes = _sizes(array.shape, groups)
    copy = array.transpose([d for group in groups for d in group]).reshape(sizes)
    return copy, _steps(sizes, [[d] for d in range(len(sizes))])
