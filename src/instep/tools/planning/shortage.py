"""Explain a step that has run out of memory, from its own graph. One worker does this alone, and measures nothing."""

import bisect
import dataclasses
import math
import re
from collections.abc import Iterable

from instep.base.adapters.jaxprs import Slot
from instep.cluster.devices import Device
from instep.data.keras_input import rows_in
from instep.engine.shortage import Unbuilt
from instep.engine.step import Step
from instep.state.parallelism import MODEL_AXES, Parallelism
from instep.tools.planning import machines
from instep.tools.planning.blueprint import draw_up, of_step
from instep.tools.planning.options import Option
from instep.tools.planning.report import size
from instep.tools.planning.room import memory_for_a_step
from instep.tools.planning.search import Search
from instep.tools.planning.target import in_bytes

import jax

_ASKED = re.compile(r"allocat\w+ (?:([\d.]+ ?[KMGT]iB)|(\d+) ?(?:B|bytes))")
_LESS = 0.85  # of what has not fitted. A smaller saving may be an error of the estimate.


def explain(step: Step | Unbuilt, message: str) -> str:
    """What one device has to hold, and a repair."""
    group, fixed = step.group, dict[str, object]()
    devices = group.mesh.devices if group else jax.local_devices()[:1]
    machine = _machine(devices[0])
    if isinstance(step, Step):
        name, blueprint, batch = step.name, of_step(step), step.signature.batch
        rows = batch.rows if batch else blueprint.rows
        fixed.update({} if batch else {"micro_batch": None, "pipeline": 1, "context": 1, "expert": 1})
    else:
        name, rows = "Training", rows_in(step.batch)
        blueprint = draw_up(step.model, rows, None, step.batch, machine)
    settings = dataclasses.replace(group.parallelism, parallel=None) if group else Parallelism()
    if group and (tensor := len(devices) // group.size) != settings.replica_size:  # The user has laid out the mesh.
        fixed.update(dict.fromkeys(MODEL_AXES, 1), tensor=tensor)
        settings = dataclasses.replace(settings, tensor=tensor)
    search = Search([blueprint], 0, machine, rows, 0, fixed)
    # XLA asks for all of a step's temporaries at once, so its message may show that the estimates are too low.
    if isinstance(step, Step) and (asked := _ASKED.search(message)):
        estimate = search.option(settings, len(devices)).temporary_bytes
        search.correction = max(1, in_bytes(asked[1] or max(int(asked[2]), 1024)) / estimate)
    now = search.option(settings, len(devices))
    search.memory = min(room := memory_for_a_step(devices), int(_LESS * now.total_bytes))
    weights, state = now.weight_bytes, now.optimizer_bytes
    if isinstance(step, Step):
        weights, state = _held(step, (weight.slot for weight in blueprint.weights)), _held(step, blueprint.state)
    lines = [
        f"{name} ran out of memory. On one device, which can spare {size(room)}, it needs about:",
        f"  weights      {size(weights):>10}",
        f"  optimizer    {size(state):>10}",
        f"  activations  {size(now.temporary_bytes):>10}, with gradients and other temporaries",
    ]
    options = search.options(len(devices)) if group else []
    return "\n".join([*lines, *_repairs(search, now, options, rows, "tensor" in fixed)])


def _repairs(search: Search, now: Option, options: list[Option], rows: int, has_mesh: bool) -> list[str]:
    def changes(option: Option) -> tuple[int, float]:
        pairs = zip(*(dataclasses.astuple(own.parallelism) for own in (option, now)), strict=True)
        return sum(new != old for new, old in pairs), option.step_seconds

    if best := min((option for option in options if option.fits), key=changes, default=None):
        others = str(dataclasses.replace(best.parallelism, tensor=1))
        line = f"instep.MeshStrategy(...{others})" if has_mesh else f"instep.create_strategy({best.arguments})"
        return [f"It would fit, in about {size(best.total_bytes)}, with the same numbers under {line}."]
    lines = ["No setting of the strategy fits on these devices."] * bool(options)
    if most := bisect.bisect(
        range(1, rows), False, key=lambda n: not search.option(now.parallelism, now.devices, n).fits
    ):
        lines.append(f"A batch of {most} rows would fit, in place of {rows}.")
    if not options:
        lines.append(
            "In a strategy's scope, and on its distributed batches, micro_batch= and remat= would save memory."
        )
    elif needed := search.devices_needed(now.devices):
        best = min((option for option in search.options(needed) if option.fits), key=changes)
        lines.append(f"It would fit on {needed} devices, under instep.create_strategy({best.arguments}).")
    return lines


def _held(step: Step, slots: Iterable[Slot]) -> int:
    """The bytes of these inputs on one device, as they really lie."""
    shardings = step.partitioner.graph.shardings

    def pieces(slot: Slot) -> int:
        axes = jax.tree.leaves(tuple(shardings[slot].spec)) if slot in shardings else []
        return math.prod(shardings[slot].mesh.shape[axis] for axis in axes)

    return sum(slot.nbytes // pieces(slot) for slot in slots)


def _machine(device: Device) -> machines.Machine:
    """Its rates only rank the settings that fit."""
    known = machines.accelerator_of(device.device_kind)
    name = next((name for name, own in machines.ACCELERATORS.items() if own is known), "l4")
    return dataclasses.replace(machines.published(name, None, None), platform=device.platform)
