"""Run a partitioned graph on the variables, whose values stay on the devices between calls."""

import collections
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_arrays, keras_state
from instep.base.adapters.jaxprs import Slot
from instep.base.errors import InputError
from instep.cluster import heap
from instep.engine.agreement import check_programs, differing_constants
from instep.engine.executables import OneProgram, Outcome, Staged
from instep.engine.passes.partitioner import Partitioner
from instep.engine.pipeline.executable import Pipelined
from instep.engine.pipeline.plan import Plan
from instep.engine.residents import Resident, as_local, is_shared
from instep.state.exchange import from_chief
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.checks import check_variables
from instep.state.sharding.padding import Stored
from instep.state.sharding.stages import OnStage, to_stage

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.sharding import NamedSharding

# On logical CPUs XLA's threads deadlock when the host is some thirty calls ahead of them.
_MOST_CALLS_AHEAD = 4
_in_flight: collections.deque[jax.Array] = collections.deque()  # an output of each


class Executor:
    """Without a replica group, the graph runs where JAX puts it. `show` gives a variable's readers its value.

    Given the `plan` of a pipeline, that runs in place of the graph.
    """

    def __init__(
        self,
        partitioner: Partitioner,
        group: ReplicaGroup | None,
        name: str,
        show: Any = as_local,
        plan: Plan | None = None,
    ) -> None:
        self._show = show
        self._partitioner, self._graph, self._group, self._name = partitioner, partitioner.graph, group, name
        self._mesh = mesh = None if group is None else group.mesh
        self._is_staged = group is not None and group.home is not None
        self._is_joint = group is not None and group.workers.count > 1
        self._may_deadlock = mesh is not None and mesh.platform == "cpu" and len(mesh.local.devices) > 1
        self.executable: OneProgram | Staged | Pipelined
        if group and plan:
            self.executable, self._may_deadlock = Pipelined(plan, group, name), False
        else:
            self.executable = (
                Staged(partitioner, group) if group and self._is_staged else OneProgram(partitioner, group, name)
            )
        variables = self._graph.variables
        check_variables(list(variables.values()), None if mesh is None else mesh.jax_mesh)
        # For each variable, the mesh of which one device's copy stands for it. One that has a layout stands for itself.
        places = [
            (v, None if slot in self._graph.shardings else mesh, self._is_kept_apart(v))
            for slot, v in variables.items()
        ]
        self._written, self._read = places[: len(self._graph.written)], places[len(self._graph.written) :]
        # By its id, the sharding of each variable that has a stage.
        self._on_stage: dict[int, NamedSharding] = {}
        if isinstance(own := self.executable, Pipelined):
            homes = own.plan.homes
            self._on_stage = {
                id(v): own.sharding_of(slot, homes[slot]) for slot, v in variables.items() if slot in homes
            }
        # For each set of the workers' programs, what this worker runs, and its further arguments.
        self._joint: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, steps: Sequence[list[Any]], programs: tuple[int, ...] = ()) -> list[Any]:
        """Run once for each list of arguments, which are on the devices, and return the last run's results.

        On several workers, they must have agreed to run these `programs`.
        """
        written, read = self._state_on_stages() if self._on_stage else self.state()
        if self._is_joint:
            written, results = self._run_jointly(written, read, steps, programs)
        else:
            written, results = self.executable(written, read, steps)
        for (variable, mesh, is_kept_apart), value in zip(self._written, written, strict=True):
            if id(variable) in self._on_stage:
                keras_state.hold(variable, OnStage(variable, value, self._on_stage[id(variable)]))
            elif is_kept_apart:
                keras_state.set_own_value(variable, as_local(value, None if self._is_staged else self._mesh))
            elif mesh is None and value.shape != variable.shape:
                keras_state.hold(variable, Stored(value, variable.shape))
            else:
                keras_state.hold(variable, Resident(value, mesh, None, self._is_joint, self._show))
        if self._may_deadlock and (outputs := [own for own in (*results, *written[:1]) if isinstance(own, jax.Array)]):
            _hold_back(min(outputs, key=lambda array: array.size))
        return results

    def portable(self) -> OneProgram:
        """The same program, for an export."""
        if self._is_staged:
            raise InputError(
                "Under CentralStorageStrategy a step is several programs, so it cannot be exported as one."
            )
        return OneProgram(self._partitioner, self._group, self._name, portable=True)

    def wait(self, results: Sequence[Any]) -> None:
        """Return when the run with these results has ended, or raise its error."""
        held = (keras_state.held(variable) for variable, _, _ in self._written[:1])
        jax.block_until_ready([results, *(getattr(own, "array", getattr(own, "block", own)) for own in held)])

    def state(self) -> tuple[list[Any], list[Any]]:
        """The values of the written variables, whose memory the program takes, and of those that it only reads."""
        return self._load_all(self._written, to_write=True), self._load_all(self._read, to_write=False)

    def _state_on_stages(self) -> tuple[list[Any], list[Any]]:
        def load(place: tuple[keras.Variable, Any, bool]) -> Any:
            sharding = self._on_stage.get(id(place[0]))
            return self._load_all([place], to_write=False)[0] if sharding is None else to_stage(place[0], sharding)

        return list(map(load, self._written)), list(map(load, self._read))

    def _load_all(self, places: Sequence[tuple[keras.Variable, Any, bool]], to_write: bool) -> list[Any]:
        return [
            held.array
            if type(held := keras_state.held(variable)) is Resident
            and held.mesh is mesh
            and (held.shown is None or not to_write)
            else self._load(variable, mesh, to_write)
            for variable, mesh, _ in places
        ]

    def _load(self, variable: keras.Variable, mesh: Any, to_write: bool) -> Any:
        if isinstance(held := keras_state.computed(variable), Stored) and mesh is None:
            if held.is_lent and to_write:
                keras_state.hold(variable, held := Stored(_copy(held.array), held.shape))
            return held.array
        value = keras_state.own_value(variable)
        if self._is_staged:
            return value
        # Whoever read or assigned this array keeps it, so the program gets a copy to overwrite.
        array = _copy(value) if to_write else value
        array = array if mesh is None else mesh.replicate(array)
        shown = None if to_write else value if self._show is as_local else self._show(array, mesh)
        resident = Resident(array, mesh, shown, self._is_joint or is_shared(variable), self._show)
        if not self._is_kept_apart(variable):
            keras_state.hold(variable, resident)  # The old value can go at once, so there are never two of a model.
            size = value.nbytes
            del value, held
            heap.after_freeing(size)
        return array

    def _is_kept_apart(self, variable: keras.Variable) -> bool:
        return self._is_staged or keras_state.home_of(variable) is not None or keras_state.is_elsewhere(variable)

    def _run_jointly(
        self, written: list[Any], read: list[Any], steps: Sequence[list[Any]], programs: tuple[int, ...]
    ) -> Outcome:
        group, state = self._group, (written, read)
        assert group is not None
        if programs not in self._joint:
            with group.workers.joint_work():
                slots = differing_constants(self._graph, group.workers, self._name)
                constants: list[Any] = [np.asarray(slot.value, slot.dtype) for slot in slots]
                if not self._partitioner.results_are_stacked:  # Code for one device has one of each: the chief's.
                    constants = [from_chief(group.workers, f"a constant of {self._name}", own) for own in constants]
                program: Any
                if isinstance(self.executable, Pipelined):
                    program, constants = self._with_constants(self.executable, slots, constants), []
                else:
                    constants = list(map(group.mesh.replicate, constants))
                    program = OneProgram(self._partitioner, group, self._name, slots) if slots else self.executable
                    arguments = [*steps[0], *constants]
                    check_programs(group.workers, group.mesh.platform, self._name, program.jitted, *state, arguments)
            self._joint[programs] = program, constants
        program, constants = self._joint[programs]
        with jax_arrays.in_lockstep():
            return program(*state, [[*arguments, *constants] for arguments in steps])  # type: ignore[no-any-return]

    def _with_constants(self, executable: Pipelined, slots: Sequence[Slot], values: Sequence[Any]) -> Pipelined:
        """Its programs are compiled when they first run."""
        assert self._group is not None
        for slot, value in zip(slots, values, strict=True):
            slot.value = value
        return Pipelined(executable.plan, self._group, self._name) if slots else executable


def _copy(value: Any) -> jax.Array:
    """`device_put` compiles nothing, but it keeps a weak type, and makes the workers meet."""
    is_plain = isinstance(value, jax.Array) and value.is_fully_addressable and not value.weak_type
    copy: jax.Array = jax.device_put(value, may_alias=False) if is_plain else jnp.array(value, value.dtype)
    # The original can go only once the copy is made, and all variables might be copied before any is.
    return copy.block_until_ready() if copy.nbytes >= 2**20 else copy


def _hold_back(output: jax.Array) -> None:
    """Wait for the oldest call whose output no later one has reused."""
    _in_flight.append(output)
    if len(_in_flight) > _MOST_CALLS_AHEAD:
        while _in_flight[0].is_deleted():
            _in_flight.popleft()
        _in_flight.popleft().block_until_ready()
