"""Run a compiled function on the variables: keep their values on the devices, and the workers in agreement."""

import itertools
import zlib
from collections.abc import Sequence
from typing import Any

from instep.base.adapters import jax_arrays, jax_tracing, keras_state
from instep.base.errors import ClusterError, InputError
from instep.engine.executables import OneProgram, Outcome, Staged
from instep.engine.forms import Form
from instep.engine.passes.variation import COLLECTIVES, constant_key, sources_of_state
from instep.engine.site import Site
from instep.engine.uniformity import check_programs, differing_constants
from instep.state.exchange import checksum, settle_disputes
from instep.state.mesh import DeviceMesh
from instep.state.sharding.checks import check_variables
from instep.state.sharding.policy import is_joint, sharding_of

import jax
import jax.numpy as jnp
import keras
import numpy as np

_numbers = itertools.count()
# An output of the latest call on logical CPUs. XLA's threads deadlock when the host is some thirty calls ahead of them.
_in_flight: list[jax.Array] = []


class Resident(keras_state.Held):
    """A value as a program left it. Nobody else has its memory until it is read, so the next program may reuse that."""

    __slots__ = ("array", "placement", "shown")

    def __init__(self, array: jax.Array, mesh: DeviceMesh | None, shown: Any = None) -> None:
        self.array, self.mesh, self.shown = array, mesh, shown

    def read(self) -> Any:
        if self.shown is None:
            self.shown = as_local(self.array, self.mesh)
        return self.shown

    def __reduce__(self) -> tuple[Any, ...]:
        return jnp.asarray, (self.read(),)


def as_local(array: jax.Array, mesh: DeviceMesh | None) -> jax.Array:
    """One copy of a replicated array, which this worker can use without the others."""
    return array if mesh is None else jax_tracing.on_device(array, mesh.local.devices[0])


class Program:
    """A form, compiled. Without a site it runs where JAX puts it."""

    def __init__(self, form: Form, site: Site | None, name: str, notes: Any = None) -> None:
        self._form, self._graph, self._site, self._name = form, form.graph, site, name
        self._is_staged = site is not None and site.home is not None
        self._mesh = None if site is None else site.mesh
        self.executable = Staged(form, site) if site and self._is_staged else OneProgram(form, site, name)
        self._variables = [*self._graph.written, *self._graph.read]
        self._laid_out = {id(variable) for variable in self._variables if sharding_of(variable) is not None}
        check_variables(self._variables, None if site is None else site.mesh.jax_mesh)
        if site is not None and site.workers.count > 1:
            self._signature, self._constants, self._decisive = _signature(form, notes)
            self._number = next(_numbers)
            # For each set of the workers' programs, what this worker runs, and its further arguments.
            self._joint: dict[tuple[int, ...], tuple[Any, list[Any]]] = {}

    def __call__(self, steps: Sequence[list[Any]]) -> list[Any]:
        """Run once for each list of arguments, which are on the devices, and return the last run's results."""
        graph, mesh = self._graph, self._mesh
        if _in_flight and not (latest := _in_flight.pop()).is_deleted():
            latest.block_until_ready()
        if self._site is not None and self._site.workers.count > 1:
            written, results = self._run_jointly(self._site, steps)
        else:
            written, results = self.executable(*self.state(), steps)
        if mesh is not None and mesh.platform == "cpu" and len(mesh.local.devices) > 1:
            _in_flight[:] = sorted((*results, *written), key=lambda array: array.size)[:1]
        for variable, value in zip(graph.written, written, strict=True):
            if self._is_staged or keras_state.home_of(variable) is not None:
                keras_state.set_own_value(variable, as_local(value, None if self._is_staged else mesh))
            else:
                keras_state.hold(variable, Resident(value, None if id(variable) in self._laid_out else mesh))
        return results

    def state(self) -> tuple[list[Any], list[Any]]:
        """The values of the written variables, whose memory the program takes, and of those that it only reads."""
        return [self._load(v, True) for v in self._graph.written], [self._load(v, False) for v in self._graph.read]

    def _load(self, variable: keras.Variable, to_write: bool) -> Any:
        held = keras_state.held(variable)
        if self._is_resident(variable) and not (to_write and held.shown is not None):
            return held.array
        value = keras_state.own_value(variable)
        if self._is_staged:
            return value
        # Whoever read or assigned this array keeps it, so the program gets a copy to overwrite.
        array = jnp.array(value, value.dtype) if to_write else value
        if id(variable) in self._laid_out:
            # The old value can go at once, so that there are never two of a large model.
            keras_state.hold(variable, Resident(array, None, shown=None if to_write else value))
        elif self._mesh is not None:
            array = self._mesh.replicate(array)
            if not (to_write or keras_state.home_of(variable) is not None or keras_state.is_elsewhere(variable)):
                keras_state.hold(variable, Resident(array, self._mesh, shown=value))
        return array

    def _is_resident(self, variable: keras.Variable) -> bool:
        held = keras_state.held(variable)
        return type(held) is Resident and (held.mesh is self._mesh or id(variable) in self._laid_out)

    def _run_jointly(self, site: Site, steps: Sequence[list[Any]]) -> Outcome:
        numbers, state = self._agree(site, steps), self.state()
        if numbers not in self._joint:
            with site.workers.joint_work():
                slots = differing_constants(self._graph, site.workers, self._name)
                constants = [site.mesh.replicate(np.asarray(slot.value, slot.dtype)) for slot in slots]
                program: Any = OneProgram(self._form, site, self._name, slots) if slots else self.executable
                arguments = [*steps[0], *constants]
                check_programs(site.workers, site.mesh.platform, self._name, program.jitted, *state, arguments)
            self._joint[numbers] = program, constants
        program, constants = self._joint[numbers]
        with jax_arrays.in_lockstep():
            return program(*state, [[*arguments, *constants] for arguments in steps])  # type: ignore[no-any-return]

    def _agree(self, site: Site, steps: Sequence[list[Any]]) -> tuple[int, ...]:
        """Meet the other workers before the devices do, since a collective that lacks one cannot be interrupted.

        Returns the number of each worker's program.
        """
        workers, place, variables = site.workers, f"a call of {self._name}", self._variables
        values = {
            index: keras_state.own_value(variable)
            for index, variable in enumerate(variables)
            if not (self._is_resident(variable) or is_joint(variable))
        }
        arguments = [own[index] for own in steps for index in self._decisive if own[index].is_fully_replicated]
        decisive = [checksum(as_local(argument, self._mesh)) for argument in arguments]
        own = [
            [self._signature, len(steps)],
            [self._constants, decisive],
            {str(i): checksum(v) for i, v in values.items()},
            self._number,
        ]
        with workers.joint_work():
            signatures, inputs, changes, numbers = zip(*workers.gather(place, own), strict=True)
            if any(signature != signatures[0] for signature in signatures):
                raise ClusterError(
                    f"The workers traced {self._name} differently, so their collectives would not match. Every worker "
                    "must run the same code on the same variables. Pass pieces of unequal shape as arguments that come "
                    "from one of the strategy's distribute methods."
                )
            if any(theirs != inputs[0] for theirs in inputs):
                raise InputError(
                    f"{self._name} assigns a variable from an argument or a constant that differs between the workers, "
                    "so its copies would differ. Give every worker the same value, or make it a PerReplica with "
                    "strategy.distribute_values_from_function."
                )
            chiefs = settle_disputes(workers, place, changes, lambda index: keras_state.own_value(variables[index]))
        for index, value in chiefs.items():
            keras_state.set_own_value(variables[index], jnp.asarray(value))
        return numbers


def _signature(form: Form, notes: Any) -> tuple[int, int, list[int]]:
    """What must be equal on all workers: the collectives, and the constants and arguments that reach variables."""
    graph = form.graph
    collectives = [
        (operation.name, operation.outputs[0].shape, str(operation.outputs[0].dtype), operation.params["groups"])
        for operation in graph.operations
        if operation.name in COLLECTIVES
    ]
    state = [(slot.shape, str(slot.dtype)) for slot in graph.inputs]
    sources, inputs = sources_of_state(graph, form.needs_replicas), set(graph.inputs)
    constants = [constant_key(slot) for slot in sources if slot not in inputs]
    decisive = [i for i, slot in enumerate(graph.arguments) if slot in set(sources) and not form.is_spread(slot)]
    return zlib.crc32(repr([collectives, state, notes]).encode()), zlib.crc32(repr(constants).encode()), decisive
