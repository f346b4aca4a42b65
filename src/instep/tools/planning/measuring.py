"""Measure this job's devices, all at once as in a step. Every worker gets the same figures."""

import contextlib
import functools
import json
import socket
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import instep
from instep.base.adapters import jax_arrays
from instep.cluster import job, program_cache, progress
from instep.cluster.devices import Device, worker_of
from instep.cluster.heap import allocator_settings
from instep.cluster.process_group import ProcessGroup
from instep.engine.kernels import transfers
from instep.engine.kernels.rewriting import with_kernels
from instep.engine.kernels.sums import MOST_REPLICAS
from instep.engine.passes.buffers import start_gathers, sum_in_buffers
from instep.state.mesh import DeviceMesh
from instep.state.options import Bucketing
from instep.tools.planning import machines
from instep.tools.planning.machines import Link, Machine

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

_TRIES = 5
_STEADY_SECONDS = 0.5  # for each of the figures that decide most of a step. A shared core's speed comes and goes.
_MOST_DRIFT = 1.15  # Beyond that, other work has disturbed one of two measurements.
_WIDTH = 512  # of the arrays
_Turn = Callable[[jax.Array, jax.Array], jax.Array]


def measure(devices: Sequence[Device], workers: ProcessGroup) -> Machine:
    """All workers must call this. The chief keeps the least disturbed figures, and one product is timed each time."""
    hosts = workers.gather("the planner's measurement", socket.gethostname())
    first_host = [device for device in devices if workers.count == 1 or hosts[worker_of(device)] == hosts[0]]
    kind, probes = devices[0].device_kind, _Probes(DeviceMesh.of(devices), workers)
    key = json.dumps([instep.__version__, jax.__version__, kind, len(devices), hosts, allocator_settings()])
    key += str(Path(__file__).stat().st_mtime)
    folder = program_cache.own_folder() if workers.is_chief else None
    cache = folder and program_cache.ProgramCache(folder, lambda: 0)
    rates = workers.gather("the planner's cache", json.loads((cache and cache.get(key)) or "null"))[0]
    with workers.joint_work(), progress.slow_work():
        # A step waits for its slowest worker.
        pace = max(workers.gather("the planner's first figure", probes.pace))
        if rates is not None and pace > _MOST_DRIFT * rates["pace"]:
            rates = {name: rate * pace / rates["pace"] for name, rate in rates.items()}
        elif rates is None or rates["pace"] > _MOST_DRIFT * pace:
            told = workers.gather("the planner's figures", probes.all(len(first_host)))
            rates = {name: max(theirs[name] for theirs in told) for name in told[0]} | {"pace": pace}
            if cache:
                cache.put(key, json.dumps(rates).encode())

    def links(place: str) -> dict[str, Link]:
        return {c: Link(1 / rates[f"{place} {c}"], rates[f"{place} {c} hop"]) for c in machines.COLLECTIVES}

    known, products = machines.accelerator_of(kind), (machines.SINGLE, machines.HALF)
    peak = [known.single_tflops * 1e12, known.half_tflops * 1e12] if known else [1 / rates[own] for own in products]
    return Machine(
        f"{kind}, as measured",
        devices[0].platform,
        dict(zip(products, peak, strict=True)),
        {work: rates[work] for work in machines.WORK},
        rates["byte"],
        rates["operand"],
        rates["kernel"],
        links("near"),
        links("far"),
        len(first_host),
        rates["scratch"],
        known.widest_head if known else 128 * (float(getattr(devices[0], "compute_capability", 0)) >= 8),
        devices[0].platform == "cpu" and job.shared_memory() is not None and len(devices) <= MOST_REPLICAS,
    )


def _layer(x: jax.Array, y: jax.Array) -> jax.Array:
    kernel = jnp.einsum("ri,ro->io", x, y)
    return jnp.einsum("ro,io->ri", x @ kernel, kernel)


class _Probes:
    """Each times a loop whose turn is one kind of work, and takes off what an empty run costs."""

    def __init__(self, mesh: DeviceMesh, workers: ProcessGroup) -> None:
        self._mesh, self._workers = mesh, workers
        self._scale = 1 if mesh.platform == "cpu" else 4
        self._rows = 8192 * self._scale
        self._layers = [(512 * self._scale**2, 768 * self._scale), (96, 1536 * self._scale)]

    @functools.cached_property
    def pace(self) -> float:
        """The seconds of a dense layer on many rows."""
        return self._turn_seconds(_layer, *self._layers[0], turns=1, lasting=_STEADY_SECONDS)

    def all(self, per_host: int) -> dict[str, float]:
        """Seconds for one unit of each."""
        rows, turn = self._rows, self._turn_seconds
        count = rows * _WIDTH
        kernel = turn(lambda x, y: x + y, 1, 8, turns=200)
        byte = turn(lambda x, y: x + y, rows, lasting=_STEADY_SECONDS) / (12 * count)

        def extra(function: _Turn, units: float, moved: float = 12) -> float:
            return max(turn(function, rows) - byte * moved * count, 0.0) / (units * count)

        def drawn(x: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.where(jax.random.bernoulli(jax.random.key(x[0, 0].astype(int)), 0.9, x.shape), x, y)

        found = {
            "kernel": kernel,
            "byte": byte,
            "scratch": self._scratch_seconds(),
            machines.ARITHMETIC: extra(lambda x, y: functools.reduce(lambda a, n: (a + n) * y - x, range(8), x), 24),
            machines.FUNCTION: extra(lambda x, y: jnp.tanh(jnp.exp(-x * x) + y), 2),
            machines.REDUCTION: extra(lambda x, y: x.at[:, 0].set((x.sum(1) + y.max(1)) / _WIDTH), 2, 8),
            machines.RANDOM: max(turn(drawn, rows // 8) * 8 / count - 12 * byte, 0.0),
            **self._products(byte),
        }
        far = self._collectives(len(self._mesh.devices))
        near = self._collectives(per_host) if 1 < per_host < len(self._mesh.devices) else far
        for place, rates in (("near", near), ("far", far)):
            found.update({f"{place} {name}": rate for name, rate in rates.items()})
        return found

    def _products(self, byte: float) -> dict[str, float]:
        """A dense layer's three products on many rows and on few tell the cost of a FLOP from that of an operand."""
        shapes = self._layers
        flops, operands = np.array([(6 * rows * n**2, 12 * (2 * rows + n) * n) for rows, n in shapes], float).T
        seconds = [self.pace, self._turn_seconds(_layer, *shapes[1], turns=1, lasting=_STEADY_SECONDS)]
        half = self._turn_seconds(_layer, *shapes[0], "bfloat16", turns=1)
        operand = float(np.linalg.solve(np.stack([flops, operands], 1), seconds)[1])
        operand = min(max(operand, byte / 2), min(seconds[0] / 2, half) / operands[0])
        return {
            "operand": operand,
            machines.SINGLE: (seconds[0] - operand * operands[0]) / flops[0],
            machines.HALF: (half - operand * operands[0] / 2) / flops[0],
        }

    def _scratch_seconds(self) -> float:
        """Beyond the cost of a turn, a run pays for the memory that it allocates."""
        rows = 3 * self._rows
        run = self._compiled(lambda x, _: x + 1, rows, _WIDTH, "float32", is_given=False)
        empty, longer = self._seconds(run, 0), self._seconds(run, 2)
        return max(empty - (longer - empty) / 2, 0.0) / (4 * rows * _WIDTH)

    def _collectives(self, members: int) -> dict[str, float]:
        """Among neighbouring devices. Between all of them, they take the forms that a step gives them."""
        mesh, bucketing, axes = self._mesh, Bucketing(), self._mesh.data_axes
        if members == 1 or len(mesh.devices) % members:
            members = len(mesh.devices)
        groups = np.arange(len(mesh.devices)).reshape(-1, members).tolist()

        def summed(x: jax.Array) -> Any:
            return jax.lax.psum(x, axes, axis_index_groups=groups if groups[1:] else None)

        forms: dict[str, Callable[[jax.Array], jax.Array]] = {
            machines.SUM: lambda x: sum_in_buffers([x], mesh, bucketing, [None])[0],
            machines.SCATTER: lambda x: jax.lax.dynamic_update_slice_in_dim(
                x, sum_in_buffers([x], mesh, bucketing, [0])[0], 0, 0
            ),
            machines.GATHER: lambda x: start_gathers([x[: len(x) // members]], [0], mesh, bucketing).wait()[0],
            machines.TENSOR_SUM: summed,
        }

        def after_work(form: Callable[[jax.Array], jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
            """A collective takes longer to start in a step than straight after another, and waits for the slowest."""
            x = _layer(x, y)
            return x.at[:members, :8].set(form(x[:members, :8]))

        between = max(members, 256), 384
        alone = self._turn_seconds(_layer, *between, turns=6) if members > 1 else 0.0
        rows, found = -(-self._rows // 2 // members) * members, dict[str, float]()
        for kind, form in forms.items():
            if members == 1:
                found |= {kind: 1.0, f"{kind} hop": 0.0}
                continue
            own = summed if groups[1:] else form
            timed = machines.TENSOR_SUM if groups[1:] else kind
            small = max(self._turn_seconds(functools.partial(after_work, own), *between, turns=6) - alone, 1e-6)
            large = self._turn_seconds(lambda x, _, own=own: own(x), rows)  # type: ignore[misc]
            found[kind] = max(large - small, large / 2) / machines.sent(timed, 4 * rows * _WIDTH, members)
            found[f"{kind} hop"] = small / machines.hops(timed, members)
        return found

    def _turn_seconds(
        self, turn: _Turn, rows: int, width: int = _WIDTH, dtype: str = "float32", turns: int = 3, lasting: float = 0
    ) -> float:
        run = self._compiled(turn, rows, width, dtype)
        empty, full = self._seconds(run, 0), self._seconds(run, turns, np.median, lasting)
        return max(full - empty, full / 10) / turns

    def _compiled(
        self, turn: _Turn, rows: int, width: int, dtype: str, is_given: bool = True
    ) -> Callable[[int], jax.Array]:
        mesh, shape = self._mesh, jax.ShapeDtypeStruct((rows, width), dtype)

        def with_faster_forms(x: jax.Array, y: jax.Array) -> Any:
            return jaxpr_as_fun(with_kernels(jax.make_jaxpr(turn)(x, y)))(x, y)[0]

        def on_device(turns: jax.Array, x: jax.Array, y: jax.Array) -> list[jax.Array]:
            start = x if is_given else jnp.full(shape.shape, x[0, 0])
            with transfers.in_this_job():
                end = jax.lax.fori_loop(0, turns, lambda _, own: with_faster_forms(own, y), start)
            return [end if is_given else end[turns, :1][None]]

        mapped = mesh.map_devices(on_device, [mesh.spec()] * 3, [mesh.spec()])
        program = jax.jit(mapped, donate_argnums=1, compiler_options=mesh.compiler_options)
        x, y = (mesh.replicate(np.zeros(shape.shape if is_given else (1, 1), shape.dtype)) for _ in range(2))
        state = [x]

        def run(turns: int) -> jax.Array:
            state[:] = program(mesh.replicate(np.int32(turns)), state[0], y)
            return state[0]

        return run

    def _seconds(self, run: Callable[[int], jax.Array], turns: int, pick: Any = min, lasting: float = 0) -> float:
        times: list[float] = []
        with jax_arrays.in_lockstep() if self._mesh.spans_workers else contextlib.nullcontext():
            run(0).block_until_ready()
            end = time.monotonic() + lasting
            while all(self._workers.gather("a timing of the planner's", time.monotonic() < end)) or len(times) < _TRIES:
                start = time.perf_counter()
                run(turns).block_until_ready()
                times.append(time.perf_counter() - start)
        return float(pick(times))
