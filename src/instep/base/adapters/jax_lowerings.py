"""Custom lowerings: a copy of one of JAX's primitives that is compiled in another way for the CPU alone."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax._src.random.threefry2x32 import threefry2x32_p
from jax.extend import core
from jax.interpreters import batching, mlir


class Devices(NamedTuple):
    """Where an operation is going to run."""

    is_partitioned: bool  # whether XLA is yet to divide it between devices
    local: int  # how many of the program's devices share this process


def custom_lowering(original: core.Primitive, on_cpu: Callable[..., Any]) -> core.Primitive:
    """`on_cpu(devices, stock, *operands, **parameters)` computes it. It has the original's name, and no derivative."""
    lowered = core.Primitive(original.name)
    lowered.abstract_eval = original.abstract_eval  # type: ignore[method-assign]
    lowered.multiple_results = original.multiple_results
    lowered.def_impl(original.bind)
    batching.fancy_primitive_batchers[lowered] = batching.fancy_primitive_batchers[original]

    def lower(ctx: Any, *operands: Any, is_cpu: bool, **parameters: Any) -> Any:
        stock = functools.partial(original.bind, **parameters)
        is_own = is_cpu and not ctx.module_context.lowering_parameters.for_export  # An export must run anywhere.
        function = functools.partial(on_cpu, _devices(ctx), stock, **parameters) if is_own else stock
        return mlir.lower_fun(function, multiple_results=original.multiple_results)(ctx, *operands)

    mlir.register_lowering(lowered, functools.partial(lower, is_cpu=False))
    mlir.register_lowering(lowered, functools.partial(lower, is_cpu=True), platform="cpu")
    return lowered


def on_cpu_or(
    on_cpu: Callable[..., Any], stock: Callable[..., Any], arrays: Sequence[Any], shapes: Sequence[Sequence[int]]
) -> list[Any]:
    """The results of one of two functions of `arrays`, which have `shapes` and those arrays' type.

    The choice is as in `custom_lowering`.
    """
    return _EITHER.bind(*arrays, on_cpu=on_cpu, stock=stock, shapes=tuple(map(tuple, shapes)))  # type: ignore[no-any-return]


def _lower_either(ctx: Any, *arrays: Any, on_cpu: Any, stock: Any, shapes: Any) -> Any:
    is_own = tuple(ctx.module_context.platforms) == ("cpu",) and not ctx.module_context.lowering_parameters.for_export
    return mlir.lower_fun(on_cpu if is_own else stock, multiple_results=True)(ctx, *arrays)


_EITHER = core.Primitive("either")
_EITHER.multiple_results = True
_EITHER.def_abstract_eval(lambda *avals, shapes, **_: [avals[0].update(shape=shape) for shape in shapes])
mlir.register_lowering(_EITHER, _lower_either)


@contextlib.contextmanager
def unrolled_random_bits() -> Iterator[None]:
    """A block in which a CPU draws the same bits in one pass, as the other platforms do.

    JAX's loop takes longer to compile, and several times the result's memory.
    """
    token = _is_unrolled.set(True)
    try:
        yield
    finally:
        _is_unrolled.reset(token)


def _lower_threefry(*arguments: Any, **named: Any) -> Any:
    return (_lowerings[threefry2x32_p] if _is_unrolled.get() else _ROLLED).rule(*arguments, **named)


_is_unrolled = contextvars.ContextVar("is_unrolled", default=False)
_ROLLED = _platform_specific_lowerings["cpu"][threefry2x32_p]
_platform_specific_lowerings["cpu"][threefry2x32_p] = dataclasses.replace(_ROLLED, rule=_lower_threefry)


def _devices(ctx: Any) -> Devices:
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.ShardingContext):
        count, is_partitioned = axes.num_devices, axes.num_devices > 1
    else:
        count, is_partitioned = axes.mesh.size, set(axes.manual_axes) != set(axes.mesh.axis_names)
    return Devices(is_partitioned, min(count, jax.local_device_count()))
