"""`parallel="auto"`: plan for a strategy's first training step, and put the choice in place."""

from instep.cluster import progress
from instep.engine.step import Step
from instep.state.mesh import EXPERT_AXIS, PIPELINE_AXIS
from instep.tools.planning import drawing, report
from instep.tools.planning.blueprint import of_step
from instep.tools.planning.measuring import measure
from instep.tools.planning.options import preferred
from instep.tools.planning.room import memory_for_a_step
from instep.tools.planning.search import Search
from instep.training.strategies.base import rearrange


def choose(step: Step) -> None:
    """All workers must call this. The chief's choice holds."""
    group, blueprint = step.group, of_step(step)
    assert group is not None
    fixed, devices, workers = group.kept, group.mesh.devices, group.workers
    if not any(weight.path for weight in blueprint.weights):  # Those axes place variables, and not arguments.
        fixed = {PIPELINE_AXIS: 1, EXPERT_AXIS: 1} | fixed
    machine = measure(devices, workers)
    memory = min(workers.gather("the planner's free memory", memory_for_a_step(devices)))
    with workers.joint_work(), progress.slow_work():
        search = Search([blueprint], 0, machine, blueprint.rows, memory, fixed)
        options = search.all_options(len(devices))
        best = options[workers.gather("the planner's choice", options.index(preferred(options)))[0]]
    rearrange(group.strategy, best.parallelism)
    if workers.is_chief:
        room = "" if best.fits else f", which has only {report.size(memory)} free"
        facts = f"about {report.duration(best.step_seconds)} a step, in {report.size(best.total_bytes)} on each device"
        lines = [f'instep: parallel="auto" chose create_strategy({best.arguments}): {facts}{room}.']
        print(*lines, *drawing.draw(best, machine.devices_per_host), sep="\n", flush=True)
