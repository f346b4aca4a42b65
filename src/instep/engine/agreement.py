"""Have the workers agree before their devices meet, since a collective that lacks one cannot be interrupted.

Where their copies of a variable differ, the chief's wins. Where their programs or arguments differ, all raise.
"""

import itertools
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from instep.base.adapters import jax_runtime, keras_state
from instep.base.adapters.jaxprs import Slot, prune
from instep.base.errors import ClusterError, InputError
from instep.cluster.process_group import ProcessGroup
from instep.engine.graph import Graph
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.variation import COLLECTIVES, constant_key, sources_of_state
from instep.engine.residents import Resident, is_shared
from instep.state.exchange import FINGERPRINT, checksum, chiefs_versions
from instep.state.sharding.policy import is_joint
from instep.state.sharding.shards import is_on_workers

import jax
import keras

_programs, _calls = itertools.count(), itertools.count()


def agree(
    workers: ProcessGroup,
    place: str,
    variables: Sequence[keras.Variable],
    note: Any = None,
    check: Callable[[list[Any]], None] | None = None,
) -> list[Any]:
    """In one round, compare the variables that were assigned since the last. Returns each worker's JSON `note`.

    `check` sees the notes before any value travels.
    """
    changed = [index for index, variable in enumerate(variables) if not (is_shared(variable) or is_joint(variable))]
    values = _OwnValues(variables)
    with workers.joint_work():
        chiefs, notes = chiefs_versions(workers, place, values, changed, note, check)
    for index, value in chiefs.items():
        keras_state.set_own_value(variables[index], jax.numpy.asarray(value))
    for index in {*changed, *chiefs}:
        keras_state.hold(variables[index], Resident(value := values[index], None, value, is_shared=True))
    return notes


class _OwnValues:
    def __init__(self, variables: Sequence[keras.Variable]) -> None:
        self._variables = variables

    def __getitem__(self, index: int) -> Any:
        return keras_state.own_value(self._variables[index])


class CallAgreement:
    """What must be equal on all workers at each call of one program, with the `compared` arguments and `numbers`."""

    def __init__(
        self,
        partitioner: Partitioner,
        workers: ProcessGroup,
        name: str,
        notes: Any,
        compared: Iterable[int],
        numbers: Any = (),
    ) -> None:
        self._workers, self._name, self._number = workers, name, next(_programs)
        graph = partitioner.graph
        self._variables = list(graph.variables.values())
        collectives: list[Any] = [
            (op.name, op.outputs[0].shape, str(op.outputs[0].dtype), op.params["groups"])
            for op in graph.operations
            if op.name in COLLECTIVES
        ]
        if not partitioner.results_are_stacked:  # Code for one device must be one program. A worker may still print.
            needed = prune(graph.operations, graph.outputs, effects=False)
            collectives = [(op.name, *(slot.shape for slot in op.outputs)) for op in needed]
        state = [(slot.shape, str(slot.dtype)) for slot in graph.inputs]
        sources, inputs = sources_of_state(graph, partitioner.needs_replicas), set(graph.inputs)
        self._trace = _digest([collectives, state, notes])
        self._constants = _digest([numbers, [constant_key(slot) for slot in sources if slot not in inputs]])
        decisive = {slot for slot in sources if not partitioner.is_spread(slot)}
        self._compared = sorted({*compared, *(i for i, slot in enumerate(graph.arguments) if slot in decisive)})

    def meet(self, steps: Sequence[Sequence[Any]]) -> tuple[int, ...]:
        """Return the number of each worker's program. `steps` has the arguments as the caller gave them."""
        place, arguments = f"a call of {self._name}", [own[index] for own in steps for index in self._compared]
        own = [[self._trace, len(steps)], self._constants, _digest(list(map(_fingerprint, arguments))), self._number]

        def check(notes: list[Any]) -> None:
            traces, constants, fingerprints, _ = zip(*notes, strict=True)
            if traces.count(traces[0]) < len(traces):
                raise ClusterError(
                    f"The workers traced {self._name} differently, so their collectives would not match. Every worker "
                    "must run the same code on the same variables. Pass pieces of unequal shape as arguments that come "
                    "from one of the strategy's distribute methods."
                )
            if len(set(fingerprints)) > 1:  # Arrays of different origins may still be equal.
                fingerprints = tuple(self._workers.gather(place, _digest(list(map(_content, arguments)))))
            if len(set(constants)) > 1 or len(set(fingerprints)) > 1:
                raise InputError(
                    f"{self._name} depends on an argument or a constant that differs between the workers, and they "
                    "must compute one result. Give every worker the same value, as by seeding what makes it. For "
                    "values of each worker's own, use strategy.distribute_datasets_from_function or "
                    "distribute_values_from_function."
                )

        return tuple(note[-1] for note in agree(self._workers, place, self._variables, own, check))


def note_origin(results: Sequence[Any]) -> None:
    """The workers have computed these together, so a later call need not wait for them to compare them."""
    call = next(_calls)
    for position, result in enumerate(results):
        if isinstance(result, jax.Array):
            vars(result)[FINGERPRINT] = (call, position)


def differing_constants(graph: Graph, workers: ProcessGroup, place: str) -> list[Slot]:
    """The constants in which the workers' traces differ, if they are otherwise alike. All workers must ask.

    JAX pairs the workers' collectives by a fingerprint of the program, so these must become arguments.
    """
    computed = {*graph.inputs, *(slot for operation in graph.operations for slot in operation.outputs)}
    used = dict.fromkeys([*(slot for operation in graph.operations for slot in operation.inputs), *graph.outputs])
    keys = {slot: key for slot in used if slot not in computed and (key := constant_key(slot))}
    told = workers.gather(f"the constants of {place}", [[dtype, list(shape), n] for dtype, shape, n in keys.values()])
    if any([key[:2] for key in theirs] != [key[:2] for key in told[0]] for theirs in told):
        return []
    return [slot for slot, *versions in zip(keys, *told, strict=True) if versions.count(versions[0]) < len(versions)]


def check_programs(workers: ProcessGroup, platform: str, name: str, jitted: Any, *arguments: Any) -> None:
    """Raise on every worker where their programs would wait for each other for ever."""
    if not jax_runtime.needs_equal_programs(platform):
        return
    digests = workers.gather(f"the program of {name}", _digest(jitted.lower(*arguments).as_text()))
    if others := [worker for worker, digest in zip(workers.names, digests, strict=True) if digest != digests[0]]:
        raise ClusterError(
            f"{others[0]} has compiled {name} differently from {workers.names[0]}, and JAX cannot join unequal "
            "programs. The code depends on something of a worker's own, such as its index, a random number or "
            "statistics of its data. Make that the same on every worker, or pass it in as an array."
        )


def _fingerprint(value: Any) -> Any:
    if not isinstance(value, jax.Array):
        return _content(value)
    if FINGERPRINT not in vars(value):
        vars(value)[FINGERPRINT] = _content(value)
    return vars(value)[FINGERPRINT]


def _content(value: Any) -> int:
    """Shards cannot differ, since each has one owner."""
    return 0 if is_on_workers(value) and not value.is_fully_replicated else checksum(value)


def _digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode())
