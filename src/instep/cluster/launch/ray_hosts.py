"""Place a synchronous job's workers on a Ray cluster. Each has an actor that stands in for a host's launcher."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from instep.base.errors import InputError
from instep.cluster import keys, ray_session
from instep.cluster.launch.group import Group
from instep.cluster.launch.output import Console
from instep.cluster.resources import share_cores, usable_cores

_FORWARDED = ("JAX_", "KERAS_", "NCCL_", "XLA_")


@dataclass(frozen=True)
class RayPlacement:
    """The cluster, and what each worker takes of it. By default that is one GPU, if the cluster has any."""

    address: str
    cpus: int = 1
    gpus: int | None = None


@dataclass(frozen=True)
class _Program:
    """What a node needs to find the script, and the folder to work in."""

    command: list[str]  # The script's path starts from the actor's first folder, which is Ray's copy.
    folder: Path
    script: Path | None = None
    text: bytes | None = None

    @classmethod
    def of(cls, command: Sequence[str], script: Path | None) -> "_Program":
        is_submitted = ray_session.is_submitted()
        folder = ray_session.on_nodes(Path.cwd()) if is_submitted else Path.cwd()
        if script is None:
            return cls(list(command), folder)
        path = ray_session.on_nodes(script) if is_submitted else script.name
        return cls([str(path), *command[1:]], folder, script, script.read_bytes())

    def enter(self) -> tuple[list[str], bool]:
        """On a node, go to the folder. Return the command, and whether that folder is only a copy."""
        script, command = self.script, self.command
        if script is not None:
            command = [os.path.abspath(command[0]), *command[1:]]
        has_script = script is None or (script.is_file() and script.read_bytes() == self.text)
        is_shared = self.folder.is_absolute() and self.folder.is_dir() and has_script
        if is_shared or not self.folder.is_absolute():
            os.chdir(self.folder)
        return command, not is_shared


class RayHosts:
    """The leader's links to the actors, which count from 1. Host 0 is the launcher, and has no worker."""

    def __init__(
        self, group: Group, program: Sequence[str], workers: int, placement: RayPlacement, timeout: float
    ) -> None:
        script = None if program[0] == "-m" else Path(program[0]).resolve()
        ray_session.check_usable(placement.address)
        ray = self._ray = ray_session.connect(placement.address, None if script is None else str(script.parent))
        gpus = ray_session.gpus_for_each(ray) if placement.gpus is None else placement.gpus
        bundles = [{"CPU": placement.cpus, **({"GPU": gpus} if gpus else {})}] * workers
        ray_session.check_room(ray, bundles, f"{workers} worker(s)")
        self.count, self.workers = workers + 1, {0: 0} | dict.fromkeys(range(1, workers + 1), 1)
        self._group, self._cpus, self._gpus = group, placement.cpus, gpus
        self._bundles = ray.util.placement_group(bundles, strategy="PACK")
        settings = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        settings |= {} if gpus else {"JAX_PLATFORMS": "cpu"}
        # The key travels through Ray, so it is this job's alone and never the user's.
        self._start = (_Program.of(program, script), settings, keys.new_key())
        self.arrived: set[int] = set()
        self.starts, self._timeout = 0, timeout
        self._actors: dict[int, Any] = {}
        self._coming: dict[int, tuple[Any, Any]] = {}  # an actor, and its first answer
        self._nodes: dict[int, dict[str, Any]] = {}

    @property
    def present(self) -> list[int]:
        return [0, *sorted(self._actors)]

    def name(self, index: int) -> str:
        return f"Ray's place {index - 1}" + (f" (on {self._nodes[index]['host']})" if index in self._nodes else "")

    def absence(self, names: str, seconds: float) -> str:
        return f"Ray found no room for {names} within {seconds:g} s. Free its CPUs and GPUs, or add a node."

    def admit(self) -> None:
        """Start an actor in each empty place, and take in those that have come."""
        before = set(self._actors)
        for index in set(range(1, self.count)) - before:
            self._admit(index)
        if self._actors.keys() - before:
            self.arrived |= self._actors.keys() - before
            self._share_cores()

    def order(self, name: str, *arguments: Any) -> dict[int, Any]:
        """Call a method of every host's `Group`, and return the answers by host."""
        asked = {n: actor.order.remote(name, arguments) for n, actor in self._actors.items() if name != "say"}
        answers = {0: getattr(self._group, name)(*arguments)}
        deadline = time.monotonic() + self._timeout
        for index, reference in sorted(asked.items()):
            try:
                answers[index], output = self._ray.get(reference, timeout=max(deadline - time.monotonic(), 0.1))
            except self._ray.exceptions.RayTaskError:
                raise
            except self._ray.exceptions.RayError:
                self._ray.kill(self._actors.pop(index))
            else:
                _Transcript.replay(output, self._group.console)
        return answers

    def send_away(self, host: int, code: int, reason: str = "") -> None:
        """Leave that place empty."""
        self.workers[host] = 0

    def dismiss(self, code: int | None, pause: float = 0.0) -> None:
        """Give the places back."""
        with contextlib.suppress(self._ray.exceptions.RayError):
            self._ray.get([actor.close.remote() for actor in self._actors.values()], timeout=self._timeout)
        self._ray.util.remove_placement_group(self._bundles)

    def _admit(self, index: int) -> None:
        ray = self._ray
        if index not in self._coming:
            place = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._bundles, index - 1)
            kind = ray.remote(num_cpus=self._cpus, num_gpus=self._gpus, scheduling_strategy=place)(Host)
            actor = kind.remote()
            self._coming[index] = actor, actor.open.remote(index, *self._start)
        actor, answer = self._coming[index]
        if not ray.wait([answer], timeout=0)[0]:
            return
        del self._coming[index]
        try:
            self._nodes[index], self._actors[index] = ray.get(answer), actor
        except ray.exceptions.RayError as error:
            if isinstance(error, ray.exceptions.RayTaskError) or "creation task" in str(error):
                raise InputError(f"Ray cannot start a worker. Install this instep on every node. {error}") from None
            return
        if self._nodes[index]["is_in_a_copy"]:
            self._group.say(
                f"{self.name(index)} does not share this folder, and works in a temporary copy. Save to a shared path."
            )

    def _share_cores(self) -> None:
        """Ray only counts cores. On a node that the job has to itself, each worker gets its own."""
        for node in filter(lambda node: node["Alive"], self._ray.nodes()):
            own = [actor for index, actor in self._actors.items() if self._nodes[index]["id"] == node["NodeID"]]
            for place, actor in enumerate(own if len(own) * self._cpus >= node["Resources"].get("CPU", 0) else ()):
                actor.take_cores.remote(place, len(own))


class Host:
    """The actor. Its worker is a process of its own, which ends with it."""

    def open(self, index: int, program: _Program, settings: Mapping[str, str], key: str) -> dict[str, Any]:
        ray = ray_session.import_ray()
        os.environ.update(settings)
        command, is_in_a_copy = program.enter()
        host, self._transcript, self._cores = ray.util.get_node_ip_address(), _Transcript(), usable_cores()
        self._group = Group(command, 1, host, index, console=self._transcript, key=key)
        return {"host": host, "id": ray.get_runtime_context().get_node_id(), "is_in_a_copy": is_in_a_copy}

    def order(self, name: str, arguments: Sequence[Any]) -> tuple[Any, list[tuple[int | None, bytes]]]:
        return getattr(self._group, name)(*arguments), self._transcript.take()

    def take_cores(self, place: int, count: int) -> None:
        if self._cores:
            os.sched_setaffinity(0, self._cores)
            os.sched_setaffinity(0, share_cores(count)[place] or self._cores)

    def close(self) -> None:
        self._group.__exit__()


class _Transcript(Console):
    """Keeps a worker's output for the launcher's console. A stream is a number, and None is the open line."""

    def __init__(self) -> None:
        self.stdout, self.stderr = 0, 1  # type: ignore[assignment]
        self._lines: list[tuple[int | None, bytes]] = []

    def print(self, target: Any, line: bytes) -> None:
        self._lines.append((target, line))

    def show(self, line: bytes) -> None:
        self._lines.append((None, line))

    def take(self) -> list[tuple[int | None, bytes]]:
        lines, self._lines = self._lines, []
        return lines

    @staticmethod
    def replay(lines: Sequence[tuple[int | None, bytes]], console: Console) -> None:
        for stream, line in lines:
            console.show(line) if stream is None else console.print((console.stdout, console.stderr)[stream], line)
