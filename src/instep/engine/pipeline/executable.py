"""Compile a pipeline's tasks, and run those of this worker's stages in the plan's order."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from instep.base.adapters import jax_arrays
from instep.base.adapters.jaxprs import Slot
from instep.base.host_arrays import is_typed_key
from instep.engine.executables import Outcome, compiler_options
from instep.engine.graph import Graph, replay
from instep.engine.passes.global_batch import with_joins
from instep.engine.passes.sharded_loops import run_sharded
from instep.engine.pipeline.messages import Message
from instep.engine.pipeline.plan import Plan
from instep.engine.pipeline.tasks import Task
from instep.engine.pipeline.totals import with_added_products
from instep.state.mesh import PIPELINE_AXIS, DeviceMesh, dimension_of
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding import stages
from instep.state.sharding.moves import move
from instep.state.sharding.padding import cropped, stored_shape, with_padding

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

_Place = tuple[Slot, int]  # a value on a stage
_MOST_AHEAD = 2  # runs of a stage that the host starts before the first has ended. Each has taken its memory by then.


class Pipelined:
    """A variable with a home comes and goes as the array on that stage, or as None where this worker has none of it."""

    def __init__(self, plan: Plan, group: ReplicaGroup, name: str) -> None:
        self.plan, self._mesh, self._stages = plan, group.mesh, group.mesh.stages
        self.programs = {
            task: _compiled(task, plan, dataclasses.replace(group, given_mesh=self._stages[task.stage]), name)
            for task in dict.fromkeys(run.task for run in plan.runs if self._stages[run.task.stage].is_here)
        }
        every = range(len(self._stages))
        ends = [
            (slot, stage) for slot in plan.outputs for stage in ([plan.homes[slot]] if slot in plan.homes else every)
        ]
        last_use = {(slot, run.task.stage): n for n, run in enumerate(plan.runs) for slot in run.inputs}
        last_use |= dict.fromkeys(ends, len(plan.runs))
        everywhere = set(plan.inputs) - plan.homes.keys()
        self._shared = [own for own in last_use if own[0] in everywhere]
        origins = {slot: (-1, plan.homes[slot]) for slot in plan.inputs if slot in plan.homes}
        origins |= {slot: (n, run.task.stage) for n, run in enumerate(plan.runs) for slot in run.outputs}
        parcels = collections.defaultdict(list)
        for slot, stage in (own for own in last_use if own[0] in origins and origins[own[0]][1] != own[1]):
            parcels[*origins[slot], stage].append(slot)
        # By the number of the run after which it is due. That of the start is -1.
        self._messages: dict[int, list[tuple[Message, list[Slot], int, int]]] = collections.defaultdict(list)
        for (number, source, target), slots in sorted(parcels.items()):
            if self._stages[source].is_here or self._stages[target].is_here:
                message = Message([self._stored(slot, target) for slot in slots], self._mesh, source, target)
                self._messages[number].append((message, slots, source, target))
        self._spent: dict[int, list[_Place]] = collections.defaultdict(list)
        for place, number in ({(s, stage): max(n, 0) for s, (n, stage) in origins.items()} | last_use).items():
            self._spent[number].append(place)
        self._tokens = {n: collections.deque([_first_token(own)]) for n, own in enumerate(self._stages) if own.is_here}

    def sharding_of(self, slot: Slot, stage: int) -> NamedSharding:
        """That of a value on a stage."""
        return NamedSharding(self._stages[stage].jax_mesh, self.plan.spec_of(slot))

    def __call__(self, written: list[Any], read: list[Any], steps: Sequence[list[Any]]) -> Outcome:
        """Run once for each list of arguments in `steps`, and return the last results."""
        with jax_arrays.in_lockstep():
            for arguments in steps:
                outputs = self._step(dict(zip(self.plan.inputs, [*written, *read, *arguments], strict=True)))
                written = outputs[: len(written)]
        return written, outputs[len(written) :]

    def _step(self, inputs: dict[Slot, Any]) -> list[Any]:
        plan, values = self.plan, _Values()
        values.update(((slot, plan.homes[slot]), value) for slot, value in inputs.items() if slot in plan.homes)
        values.update(((slot, n), self._view(inputs[slot], n)) for slot, n in self._shared if n in self._tokens)
        sending = self._send(-1, values)
        for number, (task, given, made) in enumerate(plan.runs):
            if (program := self.programs.get(task)) is not None:
                arrays, tokens = [values[slot, task.stage] for slot in given], self._tokens[task.stage]
                if len(tokens) >= _MOST_AHEAD:
                    tokens.popleft().block_until_ready()
                if task.reuses and given == task.inputs:  # It writes over variables.
                    _wait_for(sending)
                results, token = program(arrays, tokens[-1])
                tokens.append(token)
                values.update(zip(((slot, task.stage) for slot in made), results, strict=True))
                del arrays, results
            sending += self._send(number, values)
            for place in self._spent[number]:
                values.pop(place, None)
        _wait_for(sending)
        return [self._output(slot, values) for slot in plan.outputs]

    def _send(self, number: int, values: "_Values") -> list[Future[None]]:
        sending = []
        for message, slots, source, target in self._messages[number]:
            wait, own = message.start([values.get((slot, source)) for slot in slots])
            values.expect([(slot, target) for slot in slots] * (target in self._tokens), wait)
            sending += own
        return sending

    def _view(self, value: jax.Array, stage: int) -> jax.Array | None:
        if dimension_of(value.sharding, [PIPELINE_AXIS]) is not None:
            value = move(value, self._mesh.replicated)
        return stages.view(value, stages.on_stage(value.sharding, self._stages[stage]))  # type: ignore[arg-type]

    def _output(self, slot: Slot, values: "_Values") -> Any:
        if (home := self.plan.homes.get(slot)) is not None:
            return values[slot, home] if home in self._tokens else None
        copies = [values[slot, stage] for stage in self._tokens]
        blocks = [block for own in copies for block in jax_arrays.blocks_of(own)]
        sharding = NamedSharding(self._mesh.jax_mesh, self.plan.spec_of(slot))
        return _from_data(jax.make_array_from_single_device_arrays(copies[0].shape, sharding, blocks), slot)

    def _stored(self, slot: Slot, stage: int) -> jax.ShapeDtypeStruct:
        own, sharding = (
            jax.eval_shape(_as_data, jax.ShapeDtypeStruct(slot.shape, slot.dtype)),
            self.sharding_of(slot, stage),
        )
        return jax.ShapeDtypeStruct(stored_shape(own.shape, sharding), own.dtype, sharding=sharding)


class _Values(dict[_Place, Any]):
    """Asking for one that is on its way waits for it."""

    def __init__(self) -> None:
        self._coming: dict[_Place, tuple[Sequence[_Place], Callable[[], list[jax.Array]]]] = {}

    def expect(self, places: Sequence[_Place], wait: Callable[[], list[jax.Array]]) -> None:
        self._coming.update(dict.fromkeys(places, (places, wait)))

    def __missing__(self, place: _Place) -> Any:
        places, wait = self._coming[place]
        for own, value in zip(places, wait(), strict=True):
            self[own] = value
            del self._coming[own]
        return self[place]


class Program:
    """One task, compiled. Its token orders the runs of a stage, and tells when one has ended."""

    def __init__(self, function: Callable[..., Any], task: Task, **options: Any) -> None:
        self._is_reused = [slot in task.reuses for slot in task.inputs]

        def run(reused: list[Any], kept: list[Any], token: jax.Array) -> Any:
            sources = iter(kept), iter(reused)
            return function([next(sources[flag]) for flag in self._is_reused]), token + 1

        run.__name__ = run.__qualname__ = function.__name__
        self.jitted = jax.jit(run, donate_argnums=0, **options)

    def __call__(self, arrays: Sequence[Any], token: jax.Array) -> Any:
        pairs = list(zip(arrays, self._is_reused, strict=True))
        return self.jitted([own for own, flag in pairs if flag], [own for own, flag in pairs if not flag], token)


def _compiled(task: Task, plan: Plan, group: ReplicaGroup, name: str) -> Program:
    mesh, known = group.mesh, plan.shardings

    def sharding(slot: Slot) -> NamedSharding:
        return NamedSharding(mesh.jax_mesh, plan.spec_of(slot))

    batches = known.rows.keys() & set(plan.inputs)  # Their slots have the shape of one replica's piece.
    state = {slot: sharding(slot) for slot in task.inputs if slot not in known.rows}
    targets = {n: sharding(slot) for n, slot in enumerate(task.outputs) if slot not in known.rows}
    graph = Graph(with_joins(task.operations, mesh), [], [], task.inputs, task.outputs, state, targets, plan.gradients)

    def run(arrays: list[Any]) -> list[Any]:
        values = [
            own if slot in batches else _unpadded(_from_data(own, slot), slot, sharding(slot))
            for own, slot in zip(arrays, task.inputs, strict=True)
        ]
        if len(mesh.devices) == 1 and not group.parallelism.remat:
            is_cpu, operations = mesh.platform == "cpu", graph.operations
            operations = with_added_products(operations, task.reuses, graph.outputs) if is_cpu else operations
            values = replay(operations, graph.inputs, graph.outputs, values)
        else:
            model = {axis: dict(own) for axis, own in known.model.items()}
            own = dataclasses.replace(known, mesh=mesh, rows=dict(known.rows), shards={}, model=model)
            replay((), graph.inputs, (), values)
            values = run_sharded(graph, own, group.gradient_bucketing)
        pairs = zip(values, task.outputs, strict=True)
        return [with_padding(_as_data(_strong(value, slot)), sharding(slot)) for value, slot in pairs]

    run.__name__ = f"{name}_stage_{task.stage}"
    shardings = list(map(sharding, task.outputs)), mesh.replicated
    return Program(run, task, out_shardings=shardings, compiler_options=compiler_options(graph, group))


def _unpadded(value: Any, slot: Slot, sharding: NamedSharding) -> Any:
    return (
        value if value.shape == slot.shape else jax.lax.with_sharding_constraint(cropped(value, slot.shape), sharding)
    )


def _strong(value: Any, slot: Slot) -> Any:
    """A weak type would make another program of the next task."""
    return value if is_typed_key(slot) else jax.lax.convert_element_type(jnp.asarray(value), slot.dtype)


def _as_data(value: Any) -> Any:
    return jax.random.key_data(value) if is_typed_key(value) else value


def _from_data(value: Any, slot: Slot) -> Any:
    return (
        jax.random.wrap_key_data(value, dtype=slot.dtype) if is_typed_key(slot) and not is_typed_key(value) else value
    )


def _first_token(mesh: DeviceMesh) -> jax.Array:
    return jax.make_array_from_callback((), mesh.replicated, lambda _: np.zeros((), "uint32"))


def _wait_for(sending: list[Future[None]]) -> None:
    while sending:
        sending.pop().result()
