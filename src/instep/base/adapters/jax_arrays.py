"""What JAX does with sharded arrays: reading them, checking their meshes, and lowering operations on them."""

import contextlib
import contextvars
import dataclasses
import functools
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from instep.base.adapters.patching import wrap

import jax
import numpy as np
from jax._src import array, pjit
from jax._src.interpreters import pxla
from jax._src.interpreters.mlir import _lowerings, _platform_specific_lowerings
from jax.interpreters import mlir

_replacing = contextvars.ContextVar("replacing", default=False)
_program_meshes: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("program_meshes", default=())
_in_lockstep = contextvars.ContextVar("in_lockstep", default=False)
_COLLECTIVE = re.compile(r" ((ragged-)?all-[a-z-]+|reduce-scatter|collective-[a-z-]+|send|recv)(-start)?\(")


def needs_other_workers(sharding: Any, shape: tuple[int, ...]) -> bool:
    """Whether this worker's shards leave out a part of such an array."""
    if sharding.is_fully_addressable or sharding.is_fully_replicated:
        return False
    return not array._process_has_full_value_in_mcjax(sharding, shape)


def blocks_of(value: jax.Array) -> Sequence[jax.Array]:
    """The data of its `addressable_shards`, which would take ten times as long to list."""
    return value._arrays  # type: ignore[attr-defined,no-any-return]


def address_of(block: jax.Array) -> int:
    """That of an array on one CPU. A view from JAX would keep the next step from reusing the memory."""
    return int(block.block_until_ready().unsafe_buffer_pointer())


def read_remote_shards_with(read: Callable[[jax.Array], np.ndarray]) -> None:
    """Patch JAX, once. Where it would refuse to convert an array to NumPy, it calls `read`."""
    stock: Any = array.ArrayImpl._value

    def value(self: Any) -> Any:
        return read(self) if needs_other_workers(self.sharding, self.shape) else stock.fget(self)

    array.ArrayImpl._value = property(value)  # type: ignore[method-assign]


def check_collectives_with(check: Callable[[str], None]) -> None:
    """Patch JAX, once. Before it runs a program that waits for other workers, `check` gets the program's name.

    Such a program is kept from JAX's fast dispatch, which would run it again without passing through Python.
    """
    known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def needs_check(runner: Any) -> bool:
        if _in_lockstep.get() or not isinstance(runner, pxla.ExecuteReplicated):
            return False
        if runner not in known:
            shardings = (*runner.in_handler.in_shardings, *runner.out_handler.out_shardings)
            spans_workers = not all(getattr(sharding, "is_fully_addressable", True) for sharding in shardings)
            modules = runner.xla_executable.hlo_modules() if spans_workers else ()
            known[runner] = any(_COLLECTIVE.search(module.to_string()) for module in modules)
        return known[runner]

    def run(stock: Any, runner: Any, *arguments: Any) -> Any:
        if needs_check(runner):
            check(runner.name)
        return stock(runner, *arguments)

    def speed_up(stock: Any, executable: Any, *others: Any, **named: Any) -> Any:
        return None if needs_check(getattr(executable, "unsafe_call", None)) else stock(executable, *others, **named)

    wrap(pxla.ExecuteReplicated, "__call__", run)
    wrap(pjit, "_get_fastpath_data", speed_up)
    wrap(pxla.MeshExecutable, "create_cpp_call", speed_up)


@contextlib.contextmanager
def in_lockstep() -> Iterator[None]:
    """A block whose programs need no such check, now or later, since the workers have agreed to run them."""
    token = _in_lockstep.set(True)
    try:
        yield
    finally:
        _in_lockstep.reset(token)


def check_operands_with(check: Callable[[list[tuple[tuple[int, ...], Any]]], None]) -> None:
    """Patch JAX, once. Before it compiles an operation, `check` sees the shape and the sharding of each operand."""

    def resolve(stock: Any, operands: Any, *others: Any) -> Any:
        check([(getattr(o.aval, "shape", ()), o.sharding) for o in operands if hasattr(o, "aval")])
        return stock(operands, *others)

    wrap(pjit, "_resolve_in_shardings", resolve)


def note_meshes_of_programs() -> None:
    """Patch JAX, once, for `lower_with`. An operand's type lacks the mesh inside a loop, or if it is a constant."""

    def lower(stock: Any, *arguments: Any, **options: Any) -> Any:
        shardings = (*(options.get("arg_shardings") or ()), *(options.get("result_shardings") or ()))
        token = _program_meshes.set(tuple({own.mesh.abstract_mesh for own in shardings if hasattr(own, "mesh")}))
        try:
            return stock(*arguments, **options)
        finally:
            _program_meshes.reset(token)

    wrap(vars(pxla)["mlir"], "lower_jaxpr_to_module", lower)


def lower_with(primitive: Any, function: Callable[..., Any], applies: Callable[[Any], bool]) -> None:
    """Patch JAX. Where XLA would partition `primitive` over a mesh that `applies`, compile this in its place:
    `function(mesh, *operands, **parameters)`. Uses of the primitive in that function are left as they are.
    """

    def rule(stock: Any, ctx: Any, *operands: Any, **parameters: Any) -> Any:
        mesh = next(filter(applies, [*(aval.sharding.mesh for aval in ctx.avals_in), *_program_meshes.get()]), None)
        is_manual = not isinstance(ctx.module_context.axis_context, mlir.ShardingContext)
        if mesh is None or is_manual or _replacing.get():
            return stock(ctx, *operands, **parameters)
        token = _replacing.set(True)
        try:
            # JAX would find the inner use's lowering in its cache, which does not know of the flag.
            module = ctx.module_context.replace(lowering_cache={}, cached_primitive_lowerings={})
            lower = mlir.lower_fun(functools.partial(function, mesh), multiple_results=False)
            return lower(ctx.replace(module_context=module), *operands, **parameters)
        finally:
            _replacing.reset(token)

    for rules in (_lowerings, *_platform_specific_lowerings.values()):
        if entry := rules.get(primitive):
            rules[primitive] = dataclasses.replace(entry, rule=functools.partial(rule, entry.rule))
