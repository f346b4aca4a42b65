"""JAX's traces, its thread-local settings, and arrays that stay free to move between devices."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import array, config, core, mesh
from jax._src.interpreters import batching, pxla
from jax._src.interpreters.ad import LinearizeTrace, LinearizeTracer
from jax.extend.core import find_top_trace, set_current_trace
from jax.interpreters import ad

# What JAX raises when Python asks a traced array for its value.
NEEDS_A_VALUE = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
)
EAGER: Any = core.eval_trace
_SETTINGS = {
    id(setting): setting
    for holders in (vars(config), vars(core), vars(mesh), jax.config._value_holders)
    for setting in holders.values()
    if isinstance(setting, config.config_ext.Config)
}
_MESH: Any = (vars(config) | vars(mesh))["abstract_mesh_context_manager"]  # Its home depends on the version.
_sharding_on = functools.cache(
    vars(jax.sharding).get("make_single_device_sharding") or jax.sharding.SingleDeviceSharding
)
_plain_aval = functools.lru_cache(1024)(jax.core.ShapedArray)


def is_traced(value: Any) -> bool:
    """Whether `value` stands for an array that has yet to be computed."""
    return isinstance(value, jax.core.Tracer)


def is_mapped(value: Any) -> bool:
    """Whether `value` stands for each of several arrays, as under `jax.vmap`."""
    return isinstance(primal(value), batching.BatchTracer)


def is_from(value: Any, traces: Sequence[Any]) -> bool:
    """Whether one of `traces` recorded `value`."""
    return is_traced(value) and any(getattr(primal(value), "_trace", None) is trace for trace in traces)


def current_trace() -> Any:
    """The trace that this thread's operations go to."""
    return find_top_trace(())


def plain_trace() -> Any:
    """The trace that computes or records operations, beneath any that differentiate them."""
    trace = current_trace()
    while isinstance(trace, ad.JVPTrace | LinearizeTrace):
        trace = trace.parent_trace
    return EAGER if isinstance(trace, _Watching) else trace


def use_trace(trace: Any) -> contextlib.AbstractContextManager[None]:
    """A block whose operations go to `trace`."""
    return set_current_trace(trace)


def enter_trace(trace: Any) -> None:
    """Have this thread's operations go to `trace`, until the enclosing `use_trace` ends."""
    core.trace_ctx.set_trace(trace)


class _Watching(core.EvalTrace):
    hear: Callable[[Sequence[Any], Sequence[Any]], None]

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with use_trace(EAGER):
            result = EAGER.process_primitive(primitive, args, params)
        self.hear(args, result if primitive.multiple_results else [result])
        return result

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, tracers: Any, /, **_: Any) -> Any:
        with use_trace(self):
            return fun.call_wrapped(*tracers)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, fwd: Any, bwd: Any, tracers: Any, /, **_: Any) -> Any:
        return self.process_custom_jvp_call(primitive, fun, None, tracers)


def watching_trace(hear: Callable[[Sequence[Any], Sequence[Any]], None]) -> Any:
    """A trace that computes at once, and tells `hear` the inputs and the outputs of each operation."""
    trace = _Watching()
    trace.hear = hear
    return trace


def ancestry(value: Any, stops_at: Callable[[Any, str], bool]) -> Iterator[tuple[Any, str]]:
    """A traced array and those that it was computed from, each with the name of the operation that made it."""
    pending, seen = [value], {id(value)}
    while pending:
        array = pending.pop()
        equation = getattr(array, "parent", None)
        made_by = "" if equation is None else equation.primitive.name
        yield array, made_by
        if equation is not None and not stops_at(array, made_by):
            pending += [source for source in equation.in_tracers if id(source) not in seen]
            seen.update(map(id, equation.in_tracers))


def may_equal(first: Any, second: Any) -> bool:
    """False for traced arrays that are not computed in the same way from the same values."""
    pending, seen = [(first, second)] * is_traced(first), set()
    while pending:
        own, other = pending.pop()
        if own is other or (id(own), id(other)) in seen:
            continue
        seen.add((id(own), id(other)))
        equations: list[Any] = [getattr(array, "parent", None) for array in (own, other)]
        if None in equations:
            constants = [array.get_const() if is_traced(array) else array for array in (own, other)]
            if any(c is None or is_traced(c) for c in constants) or not np.array_equal(*constants):
                return False
            continue
        ours, theirs = (
            (e.primitive, str(e.params), e.outvars.index(a.val)) for e, a in zip(equations, (own, other), strict=True)
        )
        if ours != theirs or len(equations[0].in_tracers) != len(equations[1].in_tracers):
            return False
        pending += zip(equations[0].in_tracers, equations[1].in_tracers, strict=True)
    return True


def primal(value: Any) -> Any:
    """`value` in the plain trace, without its derivatives."""
    while isinstance(value, ad.JVPTracer | LinearizeTracer):
        value = value.primal
    return value


def without_idle_derivatives(value: Any) -> Any:
    """`value`, which is its own `primal` unless a derivative depends on it."""
    while isinstance(value, ad.JVPTracer | LinearizeTracer) and type(value.tangent) is ad.Zero:
        value = value.primal
    return value


def settings_key() -> Hashable:
    """The settings that change what a function traces to, such as the precision of matrix products."""
    return config.trace_context()  # type: ignore[no-any-return]


def capture_settings() -> Callable[[], contextlib.AbstractContextManager[None]]:
    """This thread's settings and trace, as a block for a new thread to enter."""
    values = [(setting, setting.get_local()) for setting in _SETTINGS.values()]
    trace = current_trace()

    @contextlib.contextmanager
    def adopt() -> Iterator[None]:
        for setting, value in values:
            setting.set_local(value)
        with use_trace(trace):
            yield

    return adopt


@contextlib.contextmanager
def keeping_the_mesh(context: Any) -> Iterator[None]:
    """The settings under which an operation was traced, but on the mesh that is in use now."""
    present = _MESH.get_local()
    with context.manager:
        _MESH.set_local(present)
        yield


def on_device(value: Any, device: Any) -> Any:
    """A JAX array on `device` and not committed to it, so that it can meet arrays from other devices."""
    if not isinstance(value, array.ArrayImpl):
        return value
    sharding = _sharding_on(device)
    if not value.committed and value.sharding == sharding:
        return value
    with use_trace(EAGER):
        if value.is_fully_replicated:
            copies = value._arrays
            value = next((copy for copy in copies if device in copy.sharding.device_set), copies[0])
        elif not value.is_fully_addressable:
            value = jax.device_put(value._value, device)
        if value.sharding.device_set != {device}:
            value = jax.device_put(value, device)
    aval = _plain_aval(value.shape, value.dtype, weak_type=value.weak_type)
    return array.ArrayImpl(aval, sharding, [value], committed=False, _skip_checks=True)


def from_host_blocks(blocks: Sequence[Any], devices: Sequence[Any], shape: tuple[int, ...], sharding: Any) -> jax.Array:
    """`jax.make_array_from_callback` for equal NumPy blocks, one for each local device, without its costly checks."""
    blocks = [np.asarray(block, jax.dtypes.canonicalize_dtype(block.dtype)) for block in blocks]
    return pxla.batched_device_put(_aval(shape, blocks[0].dtype, sharding), sharding, blocks, devices)  # type: ignore[no-any-return]


@functools.lru_cache(256)
def _aval(shape: tuple[int, ...], dtype: Any, sharding: Any) -> Any:
    return core.update_aval_with_sharding(jax.core.ShapedArray(shape, dtype), sharding)


def uncommitted(value: Any, device: Any) -> Any:
    """`value` itself if it is free to move, or else `on_device`."""
    return on_device(value, device) if isinstance(value, array.ArrayImpl) and value.committed else value
