"""Where each dimension of an operation's inputs goes in its outputs.

`factors` is exact, and work is divided by it. `follow` covers every operation, and says only how values are likely to
lie. A mistake there costs speed and never a wrong number, since XLA moves the data to wherever a division needs it.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from instep.base.adapters.jaxprs import Operation, Slot, body_of
from instep.engine.replicas.traced import JOIN

Dimensions = dict[Slot, int]  # for each value that some axes of the mesh cut, the dimension that they cut

ALL_ROWS = "instep_all_rows"  # an operation that gives every replica the rows of all
_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"}
_DROPS = {**dict.fromkeys(_REDUCTIONS, "axes"), "squeeze": "dimensions", "unstack": "axis"}
_RESIZES = {"concatenate", "pad", "slice", "split", "tile", JOIN}


class Factor(NamedTuple):
    """A dimension along which an operation can be computed in blocks. Without an `output`, the blocks add up."""

    operands: tuple[int | None, ...]
    output: int | None
    size: int  # which the number of blocks must divide


def factors(operation: Operation) -> list[Factor]:
    """Those of a product, a convolution or a sum."""
    name, params, shapes = operation.name, operation.params, [slot.shape for slot in operation.inputs]
    outputs = itertools.count()
    if name == "reduce_sum":
        return [Factor((d,), None if d in params["axes"] else next(outputs), n) for d, n in enumerate(shapes[0])]
    if name == "dot_general":
        summed, batched = params["dimension_numbers"]
        left, right = ([d for d in range(len(shapes[n])) if d not in (*summed[n], *batched[n])] for n in (0, 1))
        return [
            *(Factor(pair, next(outputs), shapes[0][pair[0]]) for pair in zip(*batched, strict=True)),
            *(Factor((d, None), next(outputs), shapes[0][d]) for d in left),
            *(Factor((None, d), next(outputs), shapes[1][d]) for d in right),
            *(Factor(pair, None, shapes[0][pair[0]]) for pair in zip(*summed, strict=True)),
        ]
    if name != "conv_general_dilated":
        return []
    # Each spec begins with the two dimensions that are not spatial. A kernel's gradient has its rows in the second.
    (lhs, rhs, out), groups = params["dimension_numbers"], params["feature_group_count"]
    found = [Factor((lhs[1], rhs[1]), None, shapes[0][lhs[1]])] if groups == 1 else []
    if params["batch_group_count"] == 1:
        found.append(Factor((lhs[0], None), out[0], shapes[0][lhs[0]]))
        found.append(
            Factor((None, rhs[0]), out[1], shapes[1][rhs[0]])
            if groups == 1
            else Factor((lhs[1], rhs[0]), out[1], groups)
        )
    return found


def product_flops(operation: Operation) -> float:
    """Those of a product or a convolution, and otherwise 0."""
    if operation.name == "dot_general":
        return 2.0 * math.prod(factor.size for factor in factors(operation))
    if operation.name != "conv_general_dilated":
        return 0.0
    kernel, outputs = operation.inputs[1].shape, operation.params["dimension_numbers"].rhs_spec[0]
    taps = math.prod(kernel) / max(kernel[outputs], 1) / math.prod(operation.params["lhs_dilation"])
    return 2.0 * math.prod(operation.outputs[0].shape) * taps


def follow(operation: Operation, position: int, dimension: int) -> list[tuple[Slot, int]]:
    """The outputs, and their dimensions, that continue a dimension of the input at `position`."""
    name, outputs, shape = operation.name, operation.outputs, operation.inputs[position].shape
    if name in ("scan", "while", "cond"):
        return [(outputs[index], d) for index, d in _through_call(operation, position, dimension)]
    if name == ALL_ROWS:
        return []
    if name == "optimization_barrier":
        return [(outputs[position], dimension)]
    found = ((output, _follow(operation, position, dimension, shape, output.shape)) for output in outputs)
    return [(output, d) for output, d in found if d is not None]


def carry(
    operations: Iterable[Operation], known: Dimensions, accepts: Callable[[Slot, int], bool] = lambda *_: True
) -> Dimensions:
    """Extend `known` to the values that are computed from it."""
    for operation in operations if known else ():
        for position, source in enumerate(operation.inputs):
            for output, dimension in follow(operation, position, known[source]) if source in known else ():
                if output not in known and accepts(output, dimension):
                    known[output] = dimension
    return known


def carry_back(operations: Sequence[Operation], known: Dimensions, accepts: Callable[[Slot, int], bool]) -> Dimensions:
    """Extend `known` to the values from which it is computed."""
    for operation in reversed(operations) if known else ():
        for position, source in enumerate(operation.inputs) if any(s in known for s in operation.outputs) else ():
            for dimension in range(len(source.shape)) if source not in known else ():
                pairs = follow(operation, position, dimension) if accepts(source, dimension) else ()
                if any(known.get(output) == d for output, d in pairs):
                    known[source] = dimension
                    break
    return known


def follow_rows(operations: Sequence[Operation], inputs: Iterable[Slot]) -> Dimensions:
    """The dimension of each value that runs over rows, where those lead each of `inputs`."""
    return carry(operations, dict.fromkeys(inputs, 0))


def touches(operation: Operation, values: Container[Slot]) -> bool:
    """Whether it reads or makes any of these, such as those with rows."""
    return any(slot in values for slot in (*operation.inputs, *operation.outputs))


def _follow(operation: Operation, position: int, dimension: int, shape: Any, result: Any) -> int | None:
    name, params = operation.name, operation.params
    if name in ("reduce_sum", "dot_general", "conv_general_dilated"):
        return next((factor.output for factor in factors(operation) if factor.operands[position] == dimension), None)
    if name == "broadcast_in_dim":
        return int(params["broadcast_dimensions"][dimension])
    if name == "transpose":
        return list(params["permutation"]).index(dimension)
    if name in _DROPS:
        dropped = own if isinstance(own := params[_DROPS[name]], tuple) else (own,)
        return None if dimension in dropped else dimension - sum(axis < dimension for axis in dropped)
    if name == "stack":
        return int(dimension + (dimension >= params["axis"]))
    if name == "reshape":
        before = math.prod(shape[:dimension])
        found = [d for d in range(len(result)) if math.prod(result[:d]) == before]
        return next((d for d in found if (result[d] > 1) == (shape[dimension] > 1)), next(iter(found), None))
    if name == "gather":
        return _follow_gather(params, position, dimension, shape, result)
    if name.startswith("scatter") and position:
        return _follow_scatter(operation, position, dimension)
    if name in _RESIZES or (len(result) == len(shape) and result[dimension] == shape[dimension]):
        return dimension
    return dimension if result[: dimension + 1] == shape[: dimension + 1] else None  # It works on the last ones.


def _follow_gather(params: Any, position: int, dimension: int, shape: Any, result: Any) -> int | None:
    numbers = params["dimension_numbers"]
    looked_up = [d for d in range(len(result)) if d not in numbers.offset_dims]
    if position:
        return looked_up[dimension] if dimension < len(looked_up) else None
    if dimension in numbers.operand_batching_dims:
        return looked_up[int(numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(dimension)])]
    if dimension in numbers.collapsed_slice_dims:  # Rows in another order are rows.
        return next((d for d in looked_up[:1] if result[d] == shape[dimension]), None)
    windows = [d for d in range(len(shape)) if d not in (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)]
    return (
        numbers.offset_dims[windows.index(dimension)] if params["slice_sizes"][dimension] == shape[dimension] else None
    )


def _follow_scatter(operation: Operation, position: int, dimension: int) -> int | None:
    numbers, (table, _, updates) = operation.params["dimension_numbers"], operation.inputs
    if position == 2 and dimension in numbers.update_window_dims:
        absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        found = [d for d in range(len(table.shape)) if d not in absent][numbers.update_window_dims.index(dimension)]
        return found if table.shape[found] == updates.shape[dimension] else None
    of_indices = dimension - sum(d < dimension for d in numbers.update_window_dims if position == 2)
    batched = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    return batched.get(of_indices)


def _through_call(operation: Operation, position: int, dimension: int) -> list[tuple[int, int]]:
    """As `follow`, by the positions of the outputs."""
    params = operation.params
    if operation.name == "cond":
        bodies = params["branches"] if position else ()
        return [pair for body in bodies for pair in _Body.of(body).reach(position - 1, dimension, 0, 0)]
    if operation.name == "while":
        body, position = _Body.of(params["body_jaxpr"]), position - params["cond_nconsts"]
        return body.reach(position, dimension, params["body_nconsts"], len(operation.outputs)) if position >= 0 else []
    constants, carried = operation.loop_counts
    dimension -= position >= constants + carried
    found = _Body.of(params["jaxpr"]).reach(position, dimension, constants, carried) if dimension >= 0 else []
    return [(index, d + (index >= carried)) for index, d in found]


class _Body:
    """That of a loop or a branch."""

    def __init__(self, jaxpr: Any) -> None:
        self._inputs, operations, outputs = body_of(jaxpr)
        self._users, self._positions = collections.defaultdict(list), collections.defaultdict(list)
        for operation in operations:
            for position, slot in enumerate(operation.inputs):
                self._users[slot].append((operation, position))
        for position, slot in enumerate(outputs):
            self._positions[slot].append(position)

    @staticmethod
    @functools.lru_cache(32)
    def of(jaxpr: Any) -> "_Body":
        return _Body(jaxpr)

    def reach(self, position: int, dimension: int, constants: int, carried: int) -> list[tuple[int, int]]:
        """The first `carried` outputs come back as the inputs after the `constants`."""
        pending, seen, found = collections.deque([(self._inputs[position], dimension)]), set(), []
        while pending:
            slot, d = pending.popleft()
            if slot not in seen:
                seen.add(slot)
                found += [(index, d) for index in self._positions[slot]]
                pending += [(self._inputs[constants + index], d) for index in self._positions[slot] if index < carried]
                pending += [pair for user, place in self._users[slot] for pair in follow(user, place, d)]
        return found
