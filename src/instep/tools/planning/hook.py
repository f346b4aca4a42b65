"""Let the engine call on the planner, which loads only for `parallel="auto"` or once a step has run out of memory."""

from typing import Any

from instep.engine import shortage, step


def _explain(failed: Any, message: str) -> str:
    from instep.tools.planning.shortage import explain

    return explain(failed, message)


def _choose(first: step.Step) -> None:
    from instep.tools.planning.automatic import choose

    choose(first)


shortage.explain, step.choose_parallelism = _explain, _choose
