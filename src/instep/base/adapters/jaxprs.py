"""A traced function as a flat list of operations that can be replayed in another order."""

import contextlib
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from instep.base.adapters.jax_tracing import keeping_the_mesh

import jax
from jax.core import ShapedArray
from jax.extend import core
from jax.interpreters import batching, mlir

# Calls that only group operations, and the parameter that holds the body. Derivative rules no longer matter in a
# trace of a whole step. Loops and branches stay whole.
_INLINED = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "remat2": "jaxpr",
}


@dataclass(eq=False, slots=True)
class Slot:
    """One value of the program. `value` is None until it is computed."""

    shape: tuple[int, ...]
    dtype: Any
    value: Any = None

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * getattr(self.dtype, "itemsize", 0))


@dataclass(eq=False, slots=True)
class Operation:
    """One primitive with its parameters."""

    equation: core.JaxprEqn
    inputs: list[Slot]
    outputs: list[Slot]
    is_backward: bool = field(default=False, kw_only=True)  # part of a gradient's backward pass
    scope: str = field(default="", kw_only=True)  # the names around it, such as those of Keras's layers

    @property
    def name(self) -> str:
        return str(self.equation.primitive.name)

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def has_effects(self) -> bool:
        return bool(self.equation.effects)

    @property
    def path(self) -> tuple[str, ...]:
        """The names of the layers around it, from the outermost on. They are the same in both passes."""
        return _names_in(self.scope)

    @property
    def place(self) -> str:
        """Such as " in block/attention", for a message."""
        return f" in {'/'.join(self.path)}" if self.path else ""

    @property
    def loop_counts(self) -> tuple[int, int]:
        """Of a `scan`'s inputs, how many are constants and how many are carried."""
        return loop_counts(self.params)

    def apply(self, *values: Any, **changed_params: Any) -> list[Any]:
        """The primitive's results for `values`, whose shapes may differ from the traced ones."""
        primitive = self.equation.primitive
        results = primitive.bind(*values, **primitive.get_bind_params({**self.params, **changed_params}))
        return list(results) if primitive.multiple_results else [results]

    def as_traced(self) -> contextlib.AbstractContextManager[Any]:
        """A block with the settings under which it was traced."""
        return keeping_the_mesh(self.equation.ctx)

    def run(self) -> None:
        """Compute the outputs from the inputs, as traced."""
        with self.as_traced():
            results = self.apply(*(slot.value for slot in self.inputs))
        for slot, result in zip(self.outputs, results, strict=True):
            slot.value = result


def loop_counts(params: dict[str, Any]) -> tuple[int, int]:
    """Of the inputs of a `scan` with these parameters, how many are constants and how many are carried."""
    if "ft_in" in params:
        constants, carried, _ = params["ft_in"].unpack()
        return len(constants), len(carried)
    return params["num_consts"], params["num_carry"]  # in JAX 0.10


def flatten(
    closed: core.ClosedJaxpr, inputs: Sequence[Slot], inline: bool = True
) -> tuple[list[Operation], list[Slot]]:
    """The operations that the outputs need, in an order that works, and the outputs. `inline` opens calls."""
    operations: list[Operation] = []
    outputs = _inline(map_equations(closed, _with_int32_indices), inputs, operations, inline)
    return prune(operations, outputs), outputs


def prune(operations: Sequence[Operation], outputs: Sequence[Slot], effects: bool = True) -> list[Operation]:
    """The operations that `outputs` need, and those with `effects`, such as printing."""
    needed = set(outputs)
    kept = []
    for operation in reversed(operations):
        if (effects and operation.has_effects) or not needed.isdisjoint(operation.outputs):
            needed.update(operation.inputs)
            kept.append(operation)
    return kept[::-1]


def trace(function: Callable[..., Sequence[Any]], inputs: Sequence[Slot]) -> tuple[list[Operation], list[Slot]]:
    """The operations and the outputs of `function` for these inputs."""
    return flatten(jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in inputs)), inputs)


def barrier(inputs: Sequence[Slot]) -> Operation:
    """An operation that hands on its inputs, all at once, and that XLA may not see through."""
    (equation,) = jax.make_jaxpr(jax.lax.optimization_barrier)(0).eqns
    return Operation(equation, list(inputs), [Slot(slot.shape, slot.dtype) for slot in inputs])


def copy_of(slot: Slot) -> Operation:
    """An operation that gives the value another name."""
    return Operation(_copying(), [slot], [Slot(slot.shape, slot.dtype)])


@functools.cache
def _copying() -> Any:
    return jax.make_jaxpr(jax.lax.copy_p.bind)(0).eqns[0]


def body_of(jaxpr: Any) -> tuple[list[Slot], list[Operation], list[Slot]]:
    """The inputs, the operations and the outputs of a loop's or a branch's body."""
    inputs = [Slot(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
    return inputs, *flatten(jaxpr, inputs)


def define_primitive(name: str, result: Callable[..., tuple[tuple[int, ...], Any]]) -> Callable[..., Any]:
    """An operation that can be traced but not run. `result(*inputs, **params)` gives its shape and dtype."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda *inputs, **params: ShapedArray(*result(*inputs, **params)))
    return primitive.bind


def define_marker(name: str) -> Callable[..., Any]:
    """An operation that hands on its operand, and tells a later pass something of its `dimension`."""
    primitive = core.Primitive(name)
    primitive.def_abstract_eval(lambda value, **_: value)
    primitive.def_impl(lambda value, **_: value)
    mlir.register_lowering(primitive, lambda _, value, **__: [value])

    def batched(values: Any, axes: Any, dimension: int | None, **params: Any) -> Any:
        moved = None if dimension is None else dimension + (axes[0] <= dimension)
        return primitive.bind(*values, dimension=moved, **params), axes[0]

    batching.fancy_primitive_batchers[primitive] = lambda _, values, axes, **params: (
        (primitive.bind(*values, **params), None) if axes[0] is None else batched(values, axes, **params)
    )
    return primitive.bind


def _inline(closed: core.ClosedJaxpr, inputs: Sequence[Slot], operations: list[Operation], deep: bool) -> list[Slot]:
    jaxpr = getattr(closed, "jaxpr", closed)  # That of a rematerialised block has no constants.
    slots = dict(zip(jaxpr.invars, inputs, strict=True))
    slots.update(
        (var, _slot(var, value)) for var, value in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True)
    )

    def read(atom: Any) -> Slot:
        return _slot(atom, atom.val) if isinstance(atom, core.Literal) else slots[atom]

    for equation in jaxpr.eqns:
        first = len(operations)
        operands = [read(atom) for atom in equation.invars]
        if deep and equation.primitive.name in _INLINED:
            if equation.params.get("differentiated") and equation.params["prevent_cse"] and operands:
                # A barrier keeps XLA from taking the forward pass's values in place of those that are computed again.
                operations.append(barrier(operands))
                operands = operations[-1].outputs
            results = _inline(equation.params[_INLINED[equation.primitive.name]], operands, operations, deep)
        else:
            results = [_slot(var) for var in equation.outvars]
            operations.append(Operation(equation, operands, results))
        scope = str(equation.source_info.name_stack)
        for operation in operations[first:] if scope else ():
            operation.is_backward |= "transpose(" in scope
            operation.scope = f"{scope}/{operation.scope}" if operation.scope else scope
        slots.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def map_equations(value: Any, change: Callable[[core.JaxprEqn], list[core.JaxprEqn]]) -> Any:
    """A traced function, or any parameter of an operation, with `change` applied to its equations at any depth."""
    if isinstance(value, core.ClosedJaxpr) and value.jaxpr is not value:  # Later versions have one class for both.
        jaxpr = map_equations(value.jaxpr, change)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if type(value) is tuple and value and isinstance(value[0], core.ClosedJaxpr):
        branches = tuple(map_equations(branch, change) for branch in value)
        return value if all(map(operator.is_, branches, value)) else branches
    if not isinstance(value, core.Jaxpr):
        return value
    equations = []
    for equation in value.eqns:
        params = {name: map_equations(param, change) for name, param in equation.params.items()}
        if not all(map(operator.is_, params.values(), equation.params.values())):
            equation = equation.replace(params=params)
        equations += change(equation)
    return value if all(map(operator.is_, equations, value.eqns)) else value.replace(eqns=equations)


def _with_int32_indices(equation: core.JaxprEqn) -> list[core.JaxprEqn]:
    """XLA aborts the process when it partitions an uneven scatter with other indices, such as a sort's gradient."""
    if not equation.primitive.name.startswith("scatter") or _slot(equation.invars[1]).dtype == "int32":
        return [equation]
    table, indices, updates = equation.invars
    (cast,) = jax.make_jaxpr(_to_int32)(indices.aval).eqns
    cast = cast.replace(invars=[indices], outvars=[core.Var(cast.outvars[0].aval)])
    return [cast, equation.replace(invars=[table, *cast.outvars, updates])]


@jax.jit
def _to_int32(indices: jax.Array) -> jax.Array:
    limits = jax.numpy.iinfo(indices.dtype)
    bounds = (jax.numpy.asarray(n, indices.dtype) for n in (max(limits.min, -(2**31)), min(limits.max, 2**31 - 1)))
    return indices.clip(*bounds).astype("int32")


@functools.lru_cache(4096)
def _names_in(scope: str) -> tuple[str, ...]:
    return tuple(name for name in re.sub(r"\w*\(|\)", "", scope).split("/") if name and "->" not in name)


def _slot(atom: Any, value: Any = None) -> Slot:
    return Slot(tuple(getattr(atom.aval, "shape", ())), getattr(atom.aval, "dtype", None), value)
