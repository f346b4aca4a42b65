"""The exact ways to compute an operation in blocks, along one dimension of each of some operands.

An operation that is not listed has none, so a gap here is a refusal and never a wrong number.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Operation
from instep.engine.graph import accumulator
from instep.engine.keras_calls.dependence import ALONG, ELEMENTWISE, OF_MATRICES
from instep.engine.kernels.threefry import is_counted
from instep.engine.passes.dimensions import factors, follow

import jax
import jax.numpy as jnp

PART = -1  # in place of an output's dimension: each block gives a part of a sum, or of another reduction
REDUCTIONS = {f"reduce_{how}": how for how in ("max", "min", "prod", "and", "or")}
_SHAPES = {
    "broadcast_in_dim": "shape",
    "reshape": "new_sizes",
    "iota": "shape",
    "slice": "limit_indices",
    "dynamic_slice": "slice_sizes",
}
_KEYS = {"random_wrap", "random_unwrap", "random_split", "random_bits", "random_seed"}


class Split(NamedTuple):
    """The dimension of each operand and output that is cut. None stands for one that every block has whole."""

    operands: tuple[int | None, ...]
    outputs: tuple[int | None, ...]


def splits(operation: Operation) -> Iterator[Split]:
    """All of them, for an operation without a body."""
    name, outputs = operation.name, operation.outputs
    if operation.has_effects or not outputs:
        return
    if found := factors(operation):
        groups = operation.params.get("feature_group_count", 1)
        for factor in (own for own in found if groups == 1 or None in own.operands):
            yield Split(factor.operands, (PART if factor.output is None else factor.output,))
        return
    if name in REDUCTIONS:
        yield from (Split((d,), (PART,)) for d in operation.params["axes"])
    if name == "scatter-add" and not operation.params["dimension_numbers"].operand_batching_dims:
        yield from (Split((None, j, d), (PART,)) for j, d in enumerate(scattered(operation)))
    for dimension in range(len(outputs[0].shape)):
        if (operands := _operands(operation, dimension)) is not None:
            yield Split(tuple(operands), (dimension,) * len(outputs))


def on_blocks(operation: Operation, split: Split, values: Sequence[Any], shrink: Callable[[int], int]) -> list[Any]:
    """The operation's results for one block. `shrink` gives the block's size from the whole's."""
    name, params, (dimension, *_) = operation.name, operation.params, split.outputs

    def shrunk(parameter: str, at: Any) -> dict[str, Any]:
        return {parameter: tuple(shrink(size) if d == at else size for d, size in enumerate(params[parameter]))}

    if dimension == PART and name not in REDUCTIONS:
        wide = accumulator(operation.outputs[0].dtype)
        if name == "scatter-add":
            zeros = jnp.zeros(operation.outputs[0].shape, wide)
            return operation.apply(zeros.astype(values[2].dtype), *values[1:], indices_are_sorted=False)
        if name == "reduce_sum":
            return operation.apply(jnp.asarray(values[0], wide))
        return operation.apply(*values, preferred_element_type=wide)
    if name == "gather" and split.operands[0] not in (None, *params["dimension_numbers"].operand_batching_dims):
        return operation.apply(*values, **shrunk("slice_sizes", split.operands[0]))
    with operation.as_traced():
        return operation.apply(*values, **(shrunk(_SHAPES[name], dimension) if name in _SHAPES else {}))


def _operands(operation: Operation, d: int) -> Sequence[int | None] | None:
    """Those that dimension `d` of the outputs runs over."""
    name, params, shapes = operation.name, operation.params, [slot.shape for slot in operation.inputs]
    result = operation.outputs[0].shape
    alike = [d if shape[d : d + 1] == result[d : d + 1] else None for shape in shapes]
    if name in ("broadcast_in_dim", "transpose", "squeeze", "stack", "unstack", "argmax", "argmin", *REDUCTIONS):
        sources = (n for n, size in enumerate(shapes[0]) if size == result[d])
        source = next((n for n in sources if [own for _, own in follow(operation, 0, n)][:1] == [d]), None)
        return None if source is None and name != "broadcast_in_dim" else [source] * len(shapes)
    if name == "reshape" and not params["dimensions"]:
        sources = (
            n for n, size in enumerate(shapes[0]) if size > 1 and math.prod(shapes[0][:n]) == math.prod(result[:d])
        )
        return next(([n] for n in sources), None)
    if name == "iota" or (name == "random_bits" and is_counted(operation.inputs[0], params)):
        return [None] * len(shapes)
    if name == "gather":
        return _of_gather(operation, d)
    if name.startswith("scatter"):
        return _of_scatter(operation, d)
    is_whole = bool(shapes) and alike[0] is not None
    rules: dict[str, Callable[[], bool]] = {
        "pad": lambda: tuple(params["padding_config"][d]) == (0, 0, 0),
        "dynamic_update_slice": lambda: alike[1] is not None,
        "fft": lambda: d < len(result) - len(params["fft_lengths"]),
        **dict.fromkeys(("slice", "dynamic_slice", "tile"), lambda: len(shapes[0]) == len(result)),
        **dict.fromkeys(OF_MATRICES, lambda: d < len(shapes[0]) - 2),
        **dict.fromkeys(_KEYS, lambda: d < len(shapes[0]) - (name == "random_wrap")),
    }
    if name == "bitcast_convert_type":
        return alike if is_whole and (len(shapes[0]) == len(result) or d < len(result) - 1) else None
    if name in (*ELEMENTWISE, "threefry2x32", "random_fold_in") and name != "optimization_barrier":
        return alike
    if name in ALONG:
        axes = {axis % len(shapes[0]) for axis in jax.tree.leaves(params.get(ALONG[name], -1))}
        return None if d in axes or len(shapes[0]) != len(result) else alike
    if name.startswith(("reduce_window", "select_and_")):
        steps = (params[own][d] for own in ("window_dimensions", "window_strides", "base_dilation") if own in params)
        return alike if set(steps) == {1} and tuple(params["padding"][d]) == (0, 0) else None
    if name.startswith("dot_product_attention"):  # cuDNN's
        return alike if d == 0 and all(slot.shape[:1] == result[:1] for slot in operation.outputs) else None
    return alike if is_whole and name in rules and rules[name]() else None


def _of_gather(operation: Operation, d: int) -> Sequence[int | None] | None:
    numbers, table = operation.params["dimension_numbers"], operation.inputs[0]
    if d not in numbers.offset_dims:
        index = d - sum(offset < d for offset in numbers.offset_dims)
        return [
            dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)).get(index),
            index,
        ]
    absent = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    source = [n for n in range(len(table.shape)) if n not in absent][numbers.offset_dims.index(d)]
    is_whole = operation.params["slice_sizes"][source] == table.shape[source]
    return [source, None] if is_whole and source not in numbers.start_index_map else None


def _of_scatter(operation: Operation, d: int) -> Sequence[int | None] | None:
    numbers, (table, _, updates) = operation.params["dimension_numbers"], operation.inputs
    if d in numbers.operand_batching_dims:
        index = int(numbers.scatter_indices_batching_dims[list(numbers.operand_batching_dims).index(d)])
        return [d, index, scattered(operation)[index]]
    absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    if d in absent or d in numbers.scatter_dims_to_operand_dims:
        return None
    window = numbers.update_window_dims[d - sum(own < d for own in absent)]
    return [d, None, window] if updates.shape[window] == table.shape[d] else None


def scattered(scatter: Operation) -> list[int]:
    """The dimensions of the updates that run over the indices."""
    return [
        d
        for d in range(len(scatter.inputs[2].shape))
        if d not in scatter.params["dimension_numbers"].update_window_dims
    ]
