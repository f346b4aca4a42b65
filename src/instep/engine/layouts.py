"""Give a traced step the shardings of its variables, some of which it decides."""

import dataclasses
from collections.abc import Mapping

from instep.base.adapters.jaxprs import Slot
from instep.engine.graph import Graph
from instep.engine.passes.experts import expert_cuts, no_experts
from instep.engine.passes.tensor import tensor_cuts
from instep.engine.pipeline.balance import stages_of_weights
from instep.state.mesh import EXPERT_AXIS, PIPELINE_AXIS, TENSOR_AXIS, dimension_of
from instep.state.sharding.policy import policy_of, refresh, sharding_of

import keras


def with_layouts(graph: Graph) -> Graph:
    """The weights that wait for a step are first cut as this one uses them, and their optimizers' state follows."""
    variables = graph.variables
    weights = {slot: variable for slot, variable in variables.items() if policy_of(variable).parallelism.model_axes}
    if waiting := {slot for slot, variable in weights.items() if policy_of(variable).is_provisional(variable)}:
        _decide(graph, weights, waiting)
    for variable in variables.values():
        refresh(variable)
    shardings = {slot: own for slot, variable in variables.items() if (own := sharding_of(variable))}
    targets = {n: own for n, variable in enumerate(graph.written) if (own := sharding_of(variable))}
    return dataclasses.replace(graph, shardings=shardings, targets=targets)


def _decide(graph: Graph, weights: Mapping[Slot, keras.Variable], waiting: set[Slot]) -> None:
    policy = policy_of(weights[next(iter(waiting))])
    options, operations = policy.parallelism, graph.operations
    decided = {slot: variable for slot, variable in weights.items() if slot not in waiting}
    is_training = graph.is_training
    known = {slot: dimension_of(sharding_of(variable), [TENSOR_AXIS]) for slot, variable in decided.items()}
    experts = expert_cuts(operations, graph.arguments, weights, options.expert) if options.expert > 1 else {}
    if options.expert > 1 and is_training and not experts and EXPERT_AXIS not in policy.used_axes:
        raise no_experts(options.expert)
    tensors = tensor_cuts(operations, graph.arguments, weights, options.tensor, known, experts)
    homes = {slot: policy_of(variable).stage_of(variable) for slot, variable in decided.items()}
    stages = stages_of_weights(
        operations, graph.arguments, weights, options, homes, PIPELINE_AXIS not in policy.used_axes
    )
    trained = {slot for slot, _ in graph.changes if is_training}
    for slot in waiting & {*tensors, *stages, *trained}:
        cut = {TENSOR_AXIS: tensors.get(slot) if options.tensor > 1 else None, EXPERT_AXIS: experts.get(slot)}
        own = {axis: dimension for axis, dimension in cut.items() if dimension is not None}
        policy_of(weights[slot]).decide(weights[slot], own, stages.get(slot, 0))
