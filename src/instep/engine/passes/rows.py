"""Follow a batch's rows through a traced step, to find the operations that sum over them.

A wrong guess here costs speed and never a wrong number: any sum can be taken in parts along any dimension that it
runs over, and XLA moves the data to wherever the parts need it.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.kernels.products import is_large
from instep.engine.replicas.backend import accumulator
from instep.state.mesh import DeviceMesh, spec_for
from instep.state.sharding.shards import pad_to_divide

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

RowDimensions = Mapping[Slot, int]

_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"}


@dataclass(frozen=True)
class RowSum:
    """An operation whose result is the sum of `part` over matching blocks of its operands, plus any `base`."""

    operands: list[Slot]
    dimensions: list[int]  # where each operand is cut into blocks
    part: Callable[..., Any]
    base: Slot | None = None

    def then(self, linear: Operation) -> "RowSum":
        """The sum with `linear` applied to each part."""
        return RowSum(self.operands, self.dimensions, lambda *blocks: linear.apply(self.part(*blocks))[0])

    def finish(self, total: jax.Array, dtype: Any) -> jax.Array:
        """The operation's result, from the sum of its parts."""
        return total.astype(dtype) if self.base is None else total.astype(dtype) + jnp.asarray(self.base.value)


def map_blocks(
    sums: Sequence[RowSum],
    then: Callable[[list[jax.Array]], list[jax.Array]],
    mesh: DeviceMesh,
    spec: PartitionSpec | list[PartitionSpec],
) -> list[jax.Array]:
    """Have each replica take its part of each sum, and give those to `then`, whose results lie as `spec` says."""

    def on_replica(blocks: list[list[jax.Array]]) -> list[jax.Array]:
        return then([row_sum.part(*operands) for row_sum, operands in zip(sums, blocks, strict=True)])

    blocks = [
        [
            pad_to_divide(slot.value, d, mesh.replicas)
            for slot, d in zip(row_sum.operands, row_sum.dimensions, strict=True)
        ]
        for row_sum in sums
    ]
    specs = [list(map(spec_for, row_sum.dimensions)) for row_sum in sums]
    return jax.shard_map(on_replica, mesh=mesh.jax_mesh, in_specs=(specs,), out_specs=spec, check_vma=False)(blocks)


def on_own_rows(operation: Operation, rows: RowDimensions, mesh: DeviceMesh) -> Callable[[], None] | None:
    """A way to run a CPU's large matrix product on each replica's rows, since XLA cannot divide foreign code."""
    if operation.name != "dot_general" or mesh.platform != "cpu" or (output := operation.outputs[0]) not in rows:
        return None
    shapes, dimension = [slot.shape for slot in operation.inputs], rows[output]
    if output.shape[dimension] % mesh.replicas or not is_large(
        shapes[0], shapes[1], operation.params["dimension_numbers"]
    ):
        return None
    sources = [
        next((d for d in range(len(shape)) if _follow(operation, position, d, output) == dimension), None)
        for position, shape in enumerate(shapes)
    ]
    *inputs, result = map(spec_for, (*sources, dimension))

    def run() -> None:
        (output.value,) = mesh.map_replicas(operation.apply, inputs, [result])(*(s.value for s in operation.inputs))

    return run


def as_row_sum(operation: Operation, rows: RowDimensions) -> RowSum | None:
    """The operation as a sum over rows, if it is one."""
    inputs, params = operation.inputs, operation.params
    dtype = operation.outputs[0].dtype if operation.outputs else None
    if operation.name == "reduce_sum" and rows.get(inputs[0]) in params["axes"]:
        return RowSum(inputs, [rows[inputs[0]]], lambda x: operation.apply(x.astype(accumulator(dtype)))[0])

    def product(lhs: Any, rhs: Any) -> Any:
        return operation.apply(lhs, rhs, preferred_element_type=accumulator(dtype))[0]

    contracted: list[tuple[int, int]] = []
    if operation.name == "dot_general":
        contracted = list(zip(*params["dimension_numbers"][0], strict=True))
    elif operation.name == "conv_general_dilated" and params["feature_group_count"] == 1:
        # A kernel's gradient is a convolution that has the rows where the input features usually are.
        contracted = [(params["dimension_numbers"].lhs_spec[1], params["dimension_numbers"].rhs_spec[1])]
    for left, right in contracted:
        if rows.get(inputs[0]) == left or rows.get(inputs[1]) == right:
            return RowSum(inputs, [left, right], product)
    return _scatter_sum(operation, rows) if operation.name == "scatter-add" else None


def _scatter_sum(operation: Operation, rows: RowDimensions) -> RowSum | None:
    """The gradient of an embedding table."""
    table, indices, updates = operation.inputs
    numbers = operation.params["dimension_numbers"]
    scattered = [d for d in range(len(updates.shape)) if d not in numbers.update_window_dims]
    if table in rows or numbers.operand_batching_dims or rows.get(updates) not in scattered:
        return None

    def part(some_indices: Any, some_updates: Any) -> Any:
        zeros = jnp.zeros(table.shape, table.dtype)
        return operation.apply(zeros, some_indices, some_updates, unique_indices=False, indices_are_sorted=False)[0]

    return RowSum([indices, updates], [scattered.index(rows[updates]), rows[updates]], part, base=table)


def follow_rows(operations: Sequence[Operation], inputs: Iterable[Slot]) -> dict[Slot, int]:
    """The dimension of each value that runs over rows, where those lead each of `inputs`."""
    rows = dict.fromkeys(inputs, 0)
    for operation in operations if rows else ():
        for output in () if as_row_sum(operation, rows) else operation.outputs:
            if (dimension := row_dimension(operation, output, rows)) is not None:
                rows[output] = dimension
    return rows


def row_dimension(operation: Operation, output: Slot, rows: RowDimensions) -> int | None:
    """The dimension of `output` that most likely runs over rows."""
    for position, source in enumerate(operation.inputs):
        if source in rows and (found := _follow(operation, position, rows[source], output)) is not None:
            return found
    return None


def _follow(operation: Operation, position: int, dimension: int, output: Slot) -> int | None:
    name, params, shape = operation.name, operation.params, operation.inputs[position].shape
    if name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][dimension])
    if name == "transpose":
        return list(params["permutation"]).index(dimension)
    if name in _REDUCTIONS or name == "squeeze":
        removed = params["dimensions" if name == "squeeze" else "axes"]
        return None if dimension in removed else dimension - sum(axis < dimension for axis in removed)
    if name == "reshape":
        before = math.prod(shape[:dimension])
        return next((d for d, n in enumerate(output.shape) if n > 1 and math.prod(output.shape[:d]) == before), None)
    if name == "dot_general":
        contracted, batched = (side[position] for side in params["dimension_numbers"])
        if dimension in batched:
            return list(batched).index(dimension)
        free = [d for d in range(len(shape)) if d not in (*contracted, *batched)]
        first = len(batched) if position == 0 else len(output.shape) - len(free)
        return first + free.index(dimension) if dimension in free else None
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return int(numbers.out_spec[0]) if (position, dimension) == (0, numbers.lhs_spec[0]) else None
    if len(output.shape) == len(shape) and output.shape[dimension] == shape[dimension]:
        return dimension
    return output.shape.index(shape[dimension]) if shape[dimension] in output.shape else None
