"""Compile a graph: as one program, or in stages between the replicas and the variables' own device."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

from instep.base.adapters.jax_tracing import on_device
from instep.base.adapters.jaxprs import Slot
from instep.engine.graph import Graph, replay
from instep.engine.kernels import transfers
from instep.engine.passes.fences import is_fence
from instep.engine.passes.overlap import HELD_BYTES, PRODUCTS
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.scheduling import Stage, stages
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.padding import cropped, with_padding

import jax
import jax.numpy as jnp

_Arrays = list[Any]
Outcome = tuple[_Arrays, _Arrays]  # the written variables' new values, and the results
# A GPU's collectives run beside its kernels, and XLA does not join the buckets into one again.
_OVERLAP: dict[str, Any] = {"xla_gpu_enable_latency_hiding_scheduler": True}
_OVERLAP |= {
    f"xla_gpu_{kind}_combine_threshold_bytes": 2**22 for kind in ("all_reduce", "all_gather", "reduce_scatter")
}


class OneProgram:
    """One XLA program, which reuses the memory of the variables that it writes. `constants` follow its arguments.

    One that is `portable` needs nothing of this job's workers, and so can be exported.
    """

    def __init__(
        self,
        partitioner: Partitioner,
        group: ReplicaGroup | None,
        name: str,
        constants: Sequence[Slot] = (),
        portable: bool = False,
    ) -> None:
        graph = partitioner.graph
        count, inputs, kept = len(graph.written), [*graph.inputs, *constants], [slot.value for slot in constants]

        def step(written: _Arrays, read: _Arrays, arguments: _Arrays) -> Outcome:
            state = [_unpadded(value, slot, graph) for value, slot in zip([*written, *read], inputs, strict=False)]
            with contextlib.nullcontext() if portable else transfers.in_this_job():
                values = partitioner.call(graph.operations, inputs, graph.outputs, [*state, *arguments])
            for slot, value in zip(constants, kept, strict=True):
                slot.value = value
            new_values = [
                jax.lax.convert_element_type(value, value.dtype) for value in map(jnp.asarray, values[:count])
            ]
            return [with_padding(value, graph.targets.get(n)) for n, value in enumerate(new_values)], values[count:]

        def loop(
            length: int, written: _Arrays, read: _Arrays, fixed: dict[int, Any], changing: dict[int, _Arrays]
        ) -> Outcome:
            def body(written: _Arrays, own: dict[int, Any]) -> Outcome:
                return step(written, read, [value for _, value in sorted({**fixed, **own}.items())])

            written, results = jax.lax.scan(body, written, {key: jnp.stack(v) for key, v in changing.items()}, length)
            return written, [result[-1] for result in results]

        step.__name__ = step.__qualname__ = name
        shardings = options = None
        if group is not None:
            mesh, options = group.mesh, compiler_options(graph, group)
            spread = [partitioner.results_are_stacked and partitioner.is_spread(slot) for slot in graph.outputs]
            own = [graph.targets.get(n, mesh.by_rows if s else mesh.replicated) for n, s in enumerate(spread)]
            shardings = (own[:count], None if group.strategy is None and group.given_mesh else own[count:])
        self._jit = functools.partial(jax.jit, donate_argnums=0, out_shardings=shardings, compiler_options=options)
        self._loop = loop
        self._loops: dict[int, Callable[..., Outcome]] = {}
        self.jitted = self._jit(step)

    def __call__(self, written: _Arrays, read: _Arrays, steps: Sequence[_Arrays]) -> Outcome:
        """Run once for each list of arguments in `steps`, and return the last results."""
        if len(steps) == 1:
            return self.jitted(written, read, steps[0])  # type: ignore[no-any-return]
        by_position = dict(enumerate(map(list, zip(*steps, strict=True))))
        fixed = {key: values[0] for key, values in by_position.items() if all(v is values[0] for v in values)}
        changing = {key: values for key, values in by_position.items() if key not in fixed}
        if (length := len(steps)) not in self._loops:
            self._loops[length] = self._jit(functools.partial(self._loop, length))
        return self._loops[length](written, read, fixed, changing)


class Staged:
    """Programs that take turns: the replicas compute, and the parameter device turns old values into new ones.

    Only the variables that the replicas read are sent to them, so an optimizer's state never leaves its device.
    """

    def __init__(self, partitioner: Partitioner, group: ReplicaGroup) -> None:
        self._partitioner, self._group = partitioner, group
        self.stages = _split(partitioner)
        self._programs = [
            jax.jit(
                functools.partial(
                    replay if stage.is_outside else partitioner.call, stage.operations, stage.inputs, stage.outputs
                ),
                compiler_options=None if stage.is_outside else compiler_options(partitioner.graph, group),
            )
            for stage in self.stages
        ]

    def __call__(self, written: _Arrays, read: _Arrays, steps: Sequence[_Arrays]) -> Outcome:
        """Run once for each list of arguments in `steps`, and return the last results."""
        graph = self._partitioner.graph
        for arguments in steps:
            values = dict(zip(graph.inputs, [*written, *read, *arguments], strict=True))
            for stage, program in zip(self.stages, self._programs, strict=True):
                with jax.default_device(self._group.home if stage.is_outside else self._group.mesh.devices[0]):
                    results = program([self._move(slot, values[slot], stage.is_outside) for slot in stage.inputs])
                values.update(zip(stage.outputs, results, strict=True))
            outputs = [
                values[slot] if slot in values else jnp.asarray(slot.value, slot.dtype) for slot in graph.outputs
            ]
            written = [on_device(value, self._group.home) for value in outputs[: len(written)]]
        results = outputs[len(written) :]
        return written, results if self._partitioner.results_are_stacked else list(
            map(self._group.mesh.replicate, results)
        )

    def _move(self, slot: Slot, value: Any, to_home: bool) -> Any:
        if to_home:
            return on_device(value, self._group.home)
        return value if self._partitioner.is_spread(slot) else self._group.mesh.replicate(value)


def compiler_options(graph: Graph, group: ReplicaGroup) -> dict[str, Any]:
    """The CPU compiler drops barriers before it orders the work, so where they matter it is told not to.

    No small loop may then be compiled as one kernel, since a barrier in that aborts the process.
    """
    options = group.mesh.compiler_options
    if group.mesh.platform == "gpu" and len(group.mesh.devices) > 1:
        options |= {name: value for name, value in _OVERLAP.items() if name not in os.environ.get("XLA_FLAGS", "")}
    if group.mesh.platform != "cpu":
        return options
    products = (op for op in graph.operations if op.is_backward and op.name in PRODUCTS)
    has_anchors = group.size > 1 and sum(op.outputs[0].nbytes for op in products) > 2 * HELD_BYTES
    draws = (op.outputs[0].nbytes for op in graph.operations if op.name == "random_bits")
    has_barriers = (
        group.parallelism.micro_batch or any(map(is_fence, graph.operations)) or max(draws, default=0) > 2**16
    )
    has_barriers = has_barriers or has_anchors or transfers.has_links(group.mesh)
    if has_barriers or not all(sharding.is_fully_replicated for sharding in graph.shardings.values()):
        options["xla_disable_hlo_passes"] = "cse_barrier_expander,small-while-loop-hoisting"
    return options


def _unpadded(value: jax.Array, slot: Slot, graph: Graph) -> Any:
    """XLA would otherwise feel free to move it."""
    if value.shape == slot.shape:
        return value
    return jax.lax.with_sharding_constraint(cropped(value, slot.shape), graph.shardings[slot])


def _split(partitioner: Partitioner) -> list[Stage]:
    graph = partitioner.graph
    # Home does the work that leads from variables to variables without the replicas' help.
    from_state = set(graph.variables)
    for operation in graph.operations:
        if not partitioner.needs_replicas(operation) and not from_state.isdisjoint(operation.inputs):
            from_state.update(operation.outputs)
    to_state, at_home = set(graph.outputs[: len(graph.written)]), set()
    for operation in reversed(graph.operations):
        if not partitioner.needs_replicas(operation) and not to_state.isdisjoint(operation.outputs):
            to_state.update(operation.inputs)
            if not from_state.isdisjoint(operation.outputs):
                at_home.add(operation)
    return stages(graph.operations, graph.inputs, graph.outputs, at_home.__contains__)
