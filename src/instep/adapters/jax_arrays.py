"""What JAX does with sharded arrays: reading them, checking their meshes, and convolving them."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src import array, pjit, sharding_impls
from jax._src.interpreters import mlir

_replacing = contextvars.ContextVar("replacing", default=False)


def needs_other_workers(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether this worker's shards leave out a part of such an array."""
    if sharding.is_fully_addressable or sharding.is_fully_replicated:
        return False
    return not array._process_has_full_value_in_mcjax(sharding, shape)


def read_remote_shards_with(read: Callable[[jax.Array], np.ndarray]) -> None:
    """Patch JAX, once. Where it would refuse to convert an array to NumPy, it calls `read`."""
    stock: Any = array.ArrayImpl._value

    def value(self: Any) -> Any:
        return read(self) if needs_other_workers(self.sharding, self.shape) else stock.fget(self)

    array.ArrayImpl._value = property(value)  # type: ignore[method-assign]


def check_operands_with(check: Callable[[list[tuple[tuple[int, ...], Any]]], None]) -> None:
    """Patch JAX, once. Before it compiles an operation, `check` sees the shape and the sharding of each operand."""
    stock = pjit._resolve_in_shardings

    @functools.wraps(stock)
    def resolve(operands: Any, *others: Any) -> Any:
        check([(getattr(o.aval, "shape", ()), o.sharding) for o in operands if hasattr(o, "aval")])
        return stock(operands, *others)

    pjit._resolve_in_shardings = resolve  # type: ignore[assignment]


def lower_convolutions_with(choose: Callable[[Any], Callable[..., Any] | None]) -> None:
    """Patch JAX, once. Where XLA would partition a convolution over a mesh, `choose(mesh)` may give a function of
    `(lhs, rhs, **parameters)` to compile in its place. The convolutions in that function are left as they are.
    """

    def rule(stock: Any, ctx: Any, *operands: Any, **parameters: Any) -> Any:
        meshes = [aval.sharding.mesh for aval in ctx.avals_in if not aval.sharding.mesh.empty]
        is_manual = not isinstance(ctx.module_context.axis_context, sharding_impls.ShardingContext)
        function = None if is_manual or not meshes or _replacing.get() else choose(meshes[0])
        if function is None:
            return stock(ctx, *operands, **parameters)
        token = _replacing.set(True)
        try:
            # JAX would find the inner convolution's lowering in its cache, which does not know of the flag.
            module = ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
            return mlir.lower_fun(function, multiple_results=False)(
                ctx.replace(module_context=module), *operands, **parameters
            )
        finally:
            _replacing.reset(token)

    for rules in (mlir._lowerings, *mlir._platform_specific_lowerings.values()):
        if entry := rules.get(jax.lax.conv_general_dilated_p):
            rules[jax.lax.conv_general_dilated_p] = dataclasses.replace(entry, rule=functools.partial(rule, entry.rule))
