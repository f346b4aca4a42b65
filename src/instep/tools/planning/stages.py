"""What a step costs in a pipeline, from what it would cost if one stage had the whole model."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from instep.engine.pipeline.balance import Layer, balanced, layers_of, named_cuts
from instep.engine.pipeline.schedule import in_flight
from instep.state.mesh import PIPELINE_AXIS
from instep.state.parallelism import Parallelism
from instep.tools.planning import machines
from instep.tools.planning.blueprint import Blueprint
from instep.tools.planning.costs import AXES, Cost
from instep.tools.planning.machines import Machine

import numpy as np

_TURN_SECONDS = 6e-4  # of the host, to start a stage's two programs for a micro-batch and to pass on their results
_HOST_BANDWIDTH = 2.5e9  # bytes a second. Between workers, arrays pass through the hosts and one TCP connection.


class Stages:
    """The engine's cuts of a model that is `reach` times as much deeper than the first blueprint as the second is."""

    def __init__(self, blueprints: Sequence[Blueprint], reach: float, machine: Machine) -> None:
        self._machine, self._rows = machine, blueprints[0].rows
        (self._forward, few), *deeper = (
            layers_of(own.graph.operations, own.batch, own.shardable) for own in blueprints
        )
        middle, more = len(few) // 2, deeper[0][1] if deeper else few
        blocks = more[middle : middle + len(more) - len(few)]
        added = itertools.islice(itertools.cycle(blocks), round(len(blocks) * reach))
        self.layers: list[Layer] = [*few[:middle], *added, *few[middle:]]
        first, last = few[:1], few[-1:]
        tied = {s for a, b in zip(first + last, last + first, strict=True) for s in a.reused if s in b.weights}
        self._tied_bytes = sum(slot.nbytes for slot in tied)
        self._shares = functools.cache(self._find_shares)

    def cost(self, whole: Cost, settings: Parallelism, devices: int, rows: int) -> Cost:
        """That of the fullest stage's memory and of the slowest stage's time. A replica has so many `rows`."""
        count, at_once = settings.pipeline, min(settings.micro_batch or rows, rows)
        turns, (work, state, crossing) = -(-rows // at_once), self._shares(count, settings.split_points)
        kept = whole.kept_bytes * work * [in_flight(stage, count, turns) for stage in range(count)]
        temporaries = kept + whole.other_bytes * state + whole.row_bytes - whole.kept_bytes
        fullest = np.argmax(temporaries + state * (whole.weight_bytes + whole.optimizer_bytes))
        shares, in_one_process = np.array([state.max(), work.max()]), devices <= self._machine.devices_per_host
        compute = whole.compute_seconds * shares + (0, turns * _TURN_SECONDS * (count if in_one_process else 1))
        talking = whole.communication_seconds * shares
        turn = (compute[1] + talking[1]) / turns
        size = crossing * at_once / self._rows / (settings.context * settings.expert)
        hop, sends = self._seconds(size, settings, devices), min(count - 1, 2)
        talking[0] += 2 * (count - 1) * hop + 2 * self._seconds(self._tied_bytes / settings.tensor, settings, devices)
        talking[1] += turns * max(sends * hop - turn, 0)  # The rest travels beside the work.
        traffic = whole.traffic_bytes * state.max()
        traffic[AXES.index(PIPELINE_AXIS)] = sends * turns * size + self._tied_bytes / settings.tensor
        return dataclasses.replace(
            whole,
            weight_bytes=whole.weight_bytes * state[fullest],
            optimizer_bytes=whole.optimizer_bytes * state[fullest],
            early_bytes=temporaries[fullest],
            late_bytes=temporaries[fullest],
            traffic_bytes=traffic,
            collectives=whole.collectives * work.max() + sends * turns,
            compute_seconds=compute,
            communication_seconds=talking,
            idle_seconds=(count - 1) * turn,
        )

    def _seconds(self, size: float, settings: Parallelism, devices: int) -> float:
        """For each device to send so many bytes over the slowest link between two stages."""
        machine = self._machine
        seconds = machine.collective_seconds(machines.GATHER, 2 * size, bool(size), 2, devices // 2)
        if devices <= machine.devices_per_host:
            return seconds
        senders = min(devices // settings.pipeline, machine.devices_per_host) / settings.tensor
        return max(seconds, size * max(senders, 1) / _HOST_BANDWIDTH)

    def _find_shares(self, count: int, names: Sequence[str] | None) -> tuple[np.ndarray, np.ndarray, float]:
        """Each stage's of the work and of the state, and the bytes at the widest cut."""
        cuts = named_cuts(self._forward, self.layers, names) if names else balanced(self.layers, count)
        sizes = [(layer.cost, sum(slot.nbytes for slot in layer.weights)) for layer in self.layers]
        totals = np.add.reduceat(sizes, [0, *cuts])
        work, state = (totals / totals.sum(0)).T
        return work, state, max(self.layers[cut].crossing for cut in cuts)
