"""Find the state of a plain JAX program: the arguments of which a step returns new values."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.adapters.jax_tracing import is_traced
from instep.base.adapters.jaxprs import Slot
from instep.base.errors import InputError
from instep.engine.graph import Graph, sources_of
from instep.engine.passes.dimensions import carry_back
from instep.engine.passes.partitioner import Partitioner
from instep.engine.passes.tensor import tensor_cuts
from instep.state.sharding.policy import ShardingPolicy

import jax

Path = tuple[Any, ...]  # of a leaf in a pytree


def find_updates(partitioner: Partitioner, arguments: Sequence[Path], results: Sequence[Path]) -> dict[int, int]:
    """By position, the argument of which each result is a new value.

    That follows from the old one in its own shape, without rows. New weights also follow from the optimizer's state, so
    the likeness of their paths decides, and then their order.
    """
    graph, next_values = partitioner.graph, collections.defaultdict(list)
    for operation in itertools.filterfalse(partitioner.needs_replicas, graph.operations):
        by_shape = collections.defaultdict(list)
        for output in operation.outputs:
            by_shape[output.shape].append(output)
        for source in operation.inputs:
            next_values[source].append(by_shape[source.shape])
    sources: dict[Slot, list[int]] = collections.defaultdict(list)
    for position, argument in enumerate(graph.arguments):
        pending = [argument] if argument.shape and not partitioner.is_spread(argument) else []
        while pending:
            if position not in sources[slot := pending.pop()][-1:]:
                sources[slot].append(position)
                pending += itertools.chain(*next_values[slot])
    pairs = [
        (-_likeness(arguments[old], results[new]), new, old)
        for new, slot in enumerate(graph.results)
        for old in sources[slot]
        if graph.arguments[old].dtype == slot.dtype
    ]
    updates: dict[int, int] = {}
    taken: set[int] = set()
    for _, new, old in sorted(pairs):
        if new not in updates and old not in taken:
            updates[new] = old
            taken.add(old)
    return updates


def with_sharded_state(partitioner: Partitioner, updates: dict[int, int], policy: ShardingPolicy) -> Graph:
    """An argument that is state keeps its layout, or else gets the policy's. A weight is one that the rows need."""
    graph = partitioner.graph
    shardings, targets = dict(graph.shardings), dict(graph.targets)
    weights = sources_of(graph.operations, partitioner.needs_replicas)
    cuts = _tensor_cuts(partitioner, updates, weights, tensor) if (tensor := policy.parallelism.tensor) > 1 else {}
    for new, old in updates.items():
        slot = graph.arguments[old]
        sharding = shardings.get(slot) or policy.sharding_for_argument(
            slot.shape, slot.dtype, slot in weights, cuts.get(slot)
        )
        if sharding is not None:
            shardings[slot] = targets[len(graph.written) + new] = sharding
    return dataclasses.replace(graph, shardings=shardings, targets=targets)


def _tensor_cuts(partitioner: Partitioner, updates: dict[int, int], used: set[Slot], pieces: int) -> dict[Slot, int]:
    """A weight is cut as its use suggests, and whatever leads to its new value is cut alike."""
    graph = partitioner.graph
    state = {graph.arguments[old]: graph.results[new] for new, old in updates.items()}
    data = [slot for slot in graph.arguments if partitioner.is_spread(slot)]
    found = tensor_cuts(graph.operations, data, [slot for slot in state if slot in used], pieces)
    cuts = {own: d for slot, d in found.items() if d is not None for own in (slot, state[slot])}
    rest = list(itertools.filterfalse(partitioner.needs_replicas, graph.operations))
    return carry_back(rest, cuts, lambda slot, _: slot not in found)


def trained_among(graph: Graph, updates: dict[int, int]) -> list[int]:
    """The arguments whose new values come from a gradient."""
    learned: set[Slot] = set()
    for operation in graph.operations if updates else ():
        if operation.is_backward or not learned.isdisjoint(operation.inputs):
            learned.update(operation.outputs)
    return [old for new, old in updates.items() if graph.results[new] in learned]


def watch_objects(arguments: Any) -> Callable[[Any], list[tuple[str, Any]]]:
    """A function of a step's results: each array that it has put in an object and not returned, with the class's name.

    The objects that a step gets are copies, so such an array is lost.
    """
    objects = [(own, jax.tree.leaves(own)) for own in _objects_in(arguments)]

    def unreturned(results: Any) -> list[tuple[str, Any]]:
        known = set(map(id, itertools.chain(jax.tree.leaves(results), *(before for _, before in objects))))
        found = ((type(own).__name__, leaf) for own, _ in objects for leaf in jax.tree.leaves(own))
        return [(kind, leaf) for kind, leaf in found if is_traced(leaf) and id(leaf) not in known]

    return unreturned


def without_unreturned(graph: Graph, kinds: Sequence[str], name: str) -> Graph:
    """Those arrays are the last outputs. One that has only passed through a call, such as `nnx.jit`, is no loss."""
    count, arguments = len(graph.outputs) - len(kinds), set(graph.arguments)
    if lost := [kind for kind, slot in zip(kinds, graph.outputs[count:], strict=True) if slot not in arguments]:
        raise RuntimeError(
            f"{name} changes its {lost[0]} argument, of which a compiled function gets a copy. Return it, and use the "
            "result in place of the old one: model, loss = step(model, x, y)."
        )
    return dataclasses.replace(graph, outputs=graph.outputs[:count])


def refuse_ties(arguments: Any, name: str) -> None:
    """A pytree cannot say that two of its parts are one object, so they would be trained apart."""
    for tree in _objects_in(arguments):
        parts: list[Any] = []
        jax.tree.leaves(tree, is_leaf=lambda own, parts=parts: bool(parts.append(own)))  # type: ignore[misc]
        counts = collections.Counter(map(id, filter(_can_change, parts)))
        if tied := [part for part in parts if counts[id(part)] > 1 and jax.tree.leaves(part)]:
            raise InputError(
                f"The {type(tree).__name__} argument of {name} holds one {type(tied[0]).__name__} in two places, and a "
                "compiled function would train them apart. Pass a form that holds it once: for Flax NNX, the state "
                "from nnx.split, which nnx.merge makes a model again inside the step."
            )


def _objects_in(arguments: Any) -> list[Any]:
    """What the plain containers hold, with any other pytree left whole."""
    return jax.tree.leaves(arguments, is_leaf=lambda own: not isinstance(own, Mapping | list | tuple))


def _can_change(node: Any) -> bool:
    is_frozen = getattr(getattr(node, "__dataclass_params__", None), "frozen", False)
    return not (is_frozen or isinstance(node, Mapping | list | tuple) or jax.tree_util.all_leaves([node]))


def _likeness(first: Path, second: Path) -> int:
    """The length of their common end."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
