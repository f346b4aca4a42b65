"""Let the engine call on the planner, which loads only once a step has run out of memory."""

from typing import Any

from instep.engine import shortage


def _explain(step: Any, message: str) -> str:
    from instep.tools.planning.shortage import explain

    return explain(step, message)


shortage.explain = _explain
