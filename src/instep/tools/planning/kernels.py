"""Group a step's operations as XLA fuses them. Only what passes between two kernels is ever in memory."""

import collections
from dataclasses import dataclass, field

from instep.base.adapters.jaxprs import Operation, Slot
from instep.engine.kernels.products import is_large
from instep.engine.passes.dimensions import product_flops
from instep.engine.passes.resharding import RESHARD
from instep.engine.replicas.traced import JOIN
from instep.tools.planning import machines
from instep.tools.planning.attention import ATTENTION
from instep.tools.planning.flow import Flow, size_of

_VIEWS = {
    *("reshape", "squeeze", "transpose", "copy", "stop_gradient", "name", "sharding_constraint", "random_wrap"),
    RESHARD,
}
_MOVES = {"broadcast_in_dim", "iota", "slice", "dynamic_slice", "split", "concatenate", "pad", "rev", "tile", "stack"}
_ARITHMETIC = {
    *("add", "add_any", "sub", "mul", "neg", "abs", "sign", "max", "min", "square", "integer_pow", "clamp", "select_n"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "xor", "is_finite", "floor", "ceil", "round"),
    *("convert_element_type", "bitcast_convert_type", "shift_left", "shift_right_logical", "reduce_precision"),
    *("fma", "fmuladd", "one_minus_square", "polynomial"),
}
# XLA fuses these too, but does not compute one twice.
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "logistic", "erf", "erfc", "erf_inv", "sin", "cos", "pow"),
    *("div", "rem", "sqrt", "rsqrt", "gather", "random_bits", "log2"),
}
_CHEAP_FUNCTIONS = {"div", "sqrt", "rsqrt", "gather"}  # to compute
_REDUCTIONS = {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or", "argmax", "argmin"}
_FUSIBLE = _MOVES | _ARITHMETIC | _FUNCTIONS
_MOST_COPIES = 6  # of one operation, in as many kernels


@dataclass(eq=False)
class Kernel:
    """It writes the outputs of `root`, and computes `operations` on the way."""

    root: Operation
    operations: list[Operation] = field(default_factory=list)
    reads: list[Slot] = field(default_factory=list)
    barriers: dict[Operation, None] = field(default_factory=dict)  # that it waits for

    @property
    def is_elementwise(self) -> bool:
        """Whether it can write over an input."""
        return self.root.name in _ARITHMETIC or self.root.name in _FUNCTIONS


def fuse(flow: Flow, platform: str) -> tuple[list[Kernel], dict[Slot, Slot]]:
    """The kernels in the program's order, and for each view the value that it shows."""
    shown, barriers = _views(flow)
    # For each value, the kernels that must find it in memory, and those that could compute it themselves.
    hard: dict[Slot, dict[Kernel, None]] = collections.defaultdict(dict)
    soft: dict[Slot, dict[Kernel, None]] = collections.defaultdict(dict)
    looped = [slot for loop in set(flow.loops.values()) for slot in (*loop.inputs, *loop.outputs)]
    fenced = {shown.get(slot, slot) for barrier in set(barriers.values()) for slot in barrier.inputs}
    fenced |= _masks(flow) if platform == "cpu" else set()
    kept = {shown.get(slot, slot) for slot in (*flow.graph.outputs, *looped, *fenced)}
    spread = {op.outputs[0] for op in flow.operations if op.name in ("broadcast_in_dim", "iota")} - shown.keys()
    kernels = []
    for operation in reversed(flow.operations):
        name, outputs = operation.name, operation.outputs
        if not outputs or outputs[0] in shown:
            continue
        inputs = [shown.get(slot, slot) for slot in operation.inputs]
        readers = {kernel: None for slot in outputs for kernel in hard[slot]}
        users = {kernel: None for slot in outputs for kernel in soft[slot]}
        if platform == "cpu" and len(readers | users) > 1:  # Its reductions are calls of a library.
            readers |= {kernel: None for kernel in users if kernel.root.name in _REDUCTIONS}
            users = {kernel: None for kernel in users if kernel not in readers}
        is_fusible = name in _FUSIBLE and outputs[0] not in flow.loops
        is_stored = bool(readers) or not kept.isdisjoint(outputs)
        size = max(map(size_of, outputs))
        reads_more = sum(slot.nbytes for slot in set(inputs) - spread if 2 * size_of(slot) > size) > outputs[0].nbytes
        is_reused = any(size_of(kernel.root.outputs[0]) > 2 * size for kernel in users)
        is_costly = name in _FUNCTIONS and (is_stored or len(users) > 1 or is_reused)
        # A weight is cast before it travels, and a sum over rows after.
        crosses = (
            not flow.has_rows(operation) and outputs[0] in flow.of_state and any(flow.has_rows(k.root) for k in users)
        )
        if (
            not is_fusible
            or is_costly
            or crosses
            or outputs[0] in fenced
            or (reads_more and (is_stored or len(users) > _MOST_COPIES))
        ):
            readers, users, is_stored = readers | users, {}, True
        if is_stored:
            for slot in outputs:
                for kernel in readers.keys() & {*hard[slot], *soft[slot]}:
                    kernel.reads.append(slot)
            kernels.append(own := Kernel(operation))
            users[own] = None
        for kernel in users:
            kernel.operations.append(operation)
            kernel.barriers.update((barriers[slot], None) for slot in operation.inputs if slot in barriers)
        for slot in inputs:
            (soft if is_fusible or name in _REDUCTIONS else hard)[slot].update(users)
    for slot in flow.graph.inputs:
        for kernel in hard[slot] | soft[slot]:
            kernel.reads.append(slot)
    return kernels[::-1], shown


def copied_by(operation: Operation) -> list[Slot]:
    """Where oneDNN does not compute a product, the CPU first transposes a left operand that is summed over its rows."""
    if operation.name != "dot_general":
        return []
    (lhs, rhs), numbers = operation.inputs, operation.params["dimension_numbers"]
    return [] if len(lhs.shape) - 1 in numbers[0][0] or is_large(lhs.shape, rhs.shape, numbers) else [lhs]


def work_of(operation: Operation) -> tuple[str, float] | None:
    """Its kind among `machines.WORK`, and how much of that it does."""
    name, size = operation.name, max(map(size_of, operation.outputs), default=0)
    if flops := flops_of(operation):
        return machines.HALF if operation.inputs[0].dtype.itemsize < 4 else machines.SINGLE, flops
    if name in _MOVES:
        return None
    if name in _ARITHMETIC or name in _CHEAP_FUNCTIONS:
        return machines.ARITHMETIC, size * (3 if name in _CHEAP_FUNCTIONS else 1)
    if name in ("random_bits", "threefry2x32"):
        return machines.RANDOM, size
    if name in _FUNCTIONS:
        return machines.FUNCTION, size
    if name.startswith("scatter"):
        return machines.REDUCTION, size_of(operation.inputs[2])
    return machines.REDUCTION, max(map(size_of, operation.inputs), default=0)


def flops_of(operation: Operation, kind: str = "depth") -> float:
    """Those of a product, a convolution or attention. The rest of a step has too few to count."""
    if operation.name == ATTENTION:
        return float(operation.params[kind] * size_of(operation.outputs[0]))
    return product_flops(operation)


def _masks(flow: Flow) -> set[Slot]:
    """A CPU keeps a dropout's mask, and not the numbers from which it comes."""
    drawn, masks = set[Slot](), set[Slot]()
    for operation in flow.operations:
        is_drawn = operation.name == "random_bits" or not drawn.isdisjoint(operation.inputs)
        if is_drawn and flow.learned.isdisjoint(operation.outputs):
            (masks if operation.name == "lt" else drawn).update(operation.outputs)
    return masks


def _views(flow: Flow) -> tuple[dict[Slot, Slot], dict[Slot, Operation]]:
    """For each, the value that it shows, and any barrier that it has passed."""
    shown: dict[Slot, Slot] = {}
    barriers: dict[Slot, Operation] = {}
    for operation in flow.operations:
        name, inputs, outputs = operation.name, operation.inputs, operation.outputs
        keeps_size = name in _MOVES and len(inputs) == 1 == len(outputs) and inputs[0].nbytes == outputs[0].nbytes
        if any(slot in flow.loops for slot in outputs):
            continue
        if name in _VIEWS or name in ("optimization_barrier", JOIN) or (keeps_size and name != "rev"):
            shown.update((view, shown.get(slot, slot)) for view, slot in zip(outputs, inputs, strict=False))
            barrier = operation if name == "optimization_barrier" else barriers.get(inputs[0])
            barriers.update(dict.fromkeys(outputs if barrier else (), barrier))  # type: ignore[arg-type]
    return shown, barriers
