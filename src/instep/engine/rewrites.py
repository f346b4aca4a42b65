"""Rewrite a step's graph as its strategy's options ask. Rows lead each of the `batches`, which are arguments."""

import math
from collections.abc import Sequence

from instep.base.adapters.jaxprs import Slot
from instep.engine.graph import Graph
from instep.engine.passes.context import with_context
from instep.engine.passes.experts import with_experts
from instep.engine.passes.micro_batches import batches_in, with_micro_batches
from instep.engine.passes.remat import learned_from, with_remat
from instep.engine.passes.shardings import given
from instep.engine.pipeline.plan import Plan, plan_step
from instep.state.mesh import EXPERT_AXIS, PIPELINE_AXIS
from instep.state.replica_group import ReplicaGroup
from instep.state.sharding.policy import policy_of


def with_tokens_cut(graph: Graph, batches: Sequence[Slot], group: ReplicaGroup, is_first: bool) -> Graph:
    """Along the context axis and the expert axis. A step that is not the model's first may be a short one."""
    options = group.parallelism
    batch = [slot for slots, _ in batches_in(graph, batches, group.size) for slot in slots]
    if options.context > 1 and batch:
        is_cpu = group.mesh.platform == "cpu"
        graph, notes = with_context(graph, batch, learned_from(graph, batches), options, group.size, is_cpu)
        for note in notes if graph.variables else ():
            group.warn_once(f"context is {options.context}, and {note}.")
    if options.expert == 1 or not (banks := given(graph, [EXPERT_AXIS])):
        return graph
    rows = min(options.micro_batch or math.inf, batch[0].shape[0] / group.size) if batch else 0
    if is_first and rows % options.expert:
        group.warn_once(
            f"expert is {options.expert}, and a replica has {rows:g} row(s) at a time, so its devices repeat each "
            f"other's work outside the experts. Give it a multiple of {options.expert} rows."
        )
    return with_experts(graph, batch, banks)


def in_stages(graph: Graph, batches: Sequence[Slot], group: ReplicaGroup, name: str, calls_run: bool) -> Plan | None:
    """None if the step cannot run as a pipeline."""
    variables = {slot: variable for slot, variable in graph.variables.items() if slot in graph.shardings}
    if variables and not calls_run and given(graph, [PIPELINE_AXIS]).keys() <= variables.keys():
        return plan_step(graph, batches, {s: policy_of(own).stage_of(own) for s, own in variables.items()}, group)
    if variables or graph.is_training:
        cause = "calls strategy.run" if calls_run else "has its weights in arguments"
        group.warn_once(
            f"{name} {cause}, so it runs on all devices at once and not in stages, which is slower. For a "
            "pipeline, compute on the distributed batch as one array, with weights that are variables."
        )
    return None


def with_less_memory(graph: Graph, batches: Sequence[Slot], group: ReplicaGroup) -> Graph:
    """With `remat` and `micro_batch`."""
    options = group.parallelism
    graph = with_remat(graph, batches) if options.remat else graph
    return with_micro_batches(graph, batches, group.size, options.micro_batch) if options.micro_batch else graph
