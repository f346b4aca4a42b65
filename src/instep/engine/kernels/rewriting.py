"""Put the faster forms in a traced step. Nothing else that uses JAX in this process changes."""

import functools
from typing import Any

from instep.base.adapters.jax_lowerings import custom_lowering
from instep.base.adapters.jaxprs import map_equations
from instep.engine.kernels.convolution import convolve
from instep.engine.kernels.pooling import scatter_to_largest
from instep.engine.kernels.products import is_large, multiply
from instep.engine.kernels.threefry import draw

from jax import lax
from jax.extend.core import primitives

_FORMS: dict[Any, Any] = {
    lax.conv_general_dilated_p: convolve,
    lax.select_and_scatter_add_p: scatter_to_largest,
    primitives.random_bits_p: draw,
}
_LOWERED = {primitive: custom_lowering(primitive, form) for primitive, form in _FORMS.items()}
# XLA has fast sums only for float32.
_WIDE_SUM = custom_lowering(lax.reduce_sum_p, lambda _, stock, x, **__: stock(x.astype("float32")).astype(x.dtype))
# XLA would draw a mask anew for each of its uses.
_KEPT_MASK = custom_lowering(lax.lt_p, lambda _, stock, *operands: lax.optimization_barrier(stock(*operands)))


def with_kernels(traced: Any) -> Any:
    """The step must have been differentiated already."""
    orders: dict[int, tuple[int, ...]] = {}  # of the values that are transposed

    def note(equation: Any) -> list[Any]:
        if equation.primitive is lax.transpose_p:
            orders[id(equation.invars[0])] = tuple(equation.params["permutation"])
        return [equation]

    def change(equation: Any) -> list[Any]:
        lowered = _LOWERED.get(equation.primitive)
        if equation.primitive is lax.dot_general_p:
            lhs, rhs = (operand.aval for operand in equation.invars)
            if lhs.dtype == "bfloat16" or is_large(lhs.shape, rhs.shape, equation.params["dimension_numbers"]):
                lowered = _lowered_product(orders.get(id(equation.outvars[0]), ()))
        elif equation.primitive is lax.reduce_sum_p and equation.invars[0].aval.dtype in ("bfloat16", "float16"):
            lowered = _WIDE_SUM
        elif equation.params.get("name") == "_bernoulli" and "jaxpr" in equation.params:
            return [
                equation.replace(
                    params={**equation.params, "jaxpr": map_equations(equation.params["jaxpr"], _keep_mask)}
                )
            ]
        return [equation if lowered is None else equation.replace(primitive=lowered)]

    return map_equations(map_equations(traced, note), change)


def _keep_mask(equation: Any) -> list[Any]:
    return [equation.replace(primitive=_KEPT_MASK) if equation.primitive is lax.lt_p else equation]


@functools.cache
def _lowered_product(order: tuple[int, ...]) -> Any:
    return custom_lowering(lax.dot_general_p, functools.partial(multiply, order=order))
