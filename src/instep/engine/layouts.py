"""Give a traced step the shardings of its variables, some of which it decides."""

import dataclasses

from instep.engine.graph import Graph
from instep.engine.passes.tensor import tensor_cuts
from instep.state.mesh import dimension_of
from instep.state.parallelism import TENSOR_AXIS
from instep.state.sharding.policy import policy_of, refresh, sharding_of

import keras


def with_layouts(graph: Graph) -> Graph:
    """The weights that wait for a step are first cut as this one uses them, and their optimizers' state follows."""
    variables = graph.variables
    waiting = {slot for slot, variable in variables.items() if _is_provisional(variable)}
    if waiting:
        weights = {slot: v for slot, v in variables.items() if policy_of(v).tensor > 1}
        known = {
            slot: dimension_of(sharding_of(v), [TENSOR_AXIS]) for slot, v in weights.items() if slot not in waiting
        }
        pieces = max(policy_of(variable).tensor for variable in weights.values())
        cuts = tensor_cuts(graph.operations, graph.arguments, weights, pieces, known)
        is_training = any(operation.is_backward for operation in graph.operations)
        trained = {slot for slot, _ in graph.changes if is_training}
        for slot in waiting & {*cuts, *trained}:
            policy_of(variables[slot]).cut_for_tensor(variables[slot], cuts.get(slot))
    for variable in variables.values():
        refresh(variable)
    shardings = {slot: own for slot, variable in variables.items() if (own := sharding_of(variable))}
    targets = {n: own for n, variable in enumerate(graph.written) if (own := sharding_of(variable))}
    return dataclasses.replace(graph, shardings=shardings, targets=targets)


def _is_provisional(variable: keras.Variable) -> bool:
    return policy_of(variable).tensor > 1 and policy_of(variable).is_provisional(variable)
