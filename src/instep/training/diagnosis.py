"""Say from a profile what limits a step, and what to change."""

import statistics
from collections.abc import Mapping, Sequence

from instep.state.replica_group import ReplicaGroup

_NOTICEABLE = 0.15  # of a step
_Times = Mapping[str, float]
_OWN_WORK = {
    "compute": "See what else runs on its cores, and whether it has as many as the others.",
    "input": "See to its disk, or to its share of the data.",
    "host": "See to its callbacks, and to what else runs on its cores.",
}


def diagnose(times: Mapping[str, _Times], group: ReplicaGroup | None, has_statistics: bool) -> str:
    """`times` has each worker's, by its name. `has_statistics` says whether the model normalises over the batch."""
    step = max(own["step"] for own in times.values())
    busy = {name: own["step"] - own["communication"] for name, own in times.items()}
    slowest = max(busy, key=busy.__getitem__)
    others = [own for name, own in times.items() if name != slowest]
    # The slowest worker waits for no other, so its communication is the true one.
    shares = {part: times[slowest][part] / step for part in ("input", "communication", "host")}
    lag = busy[slowest] - statistics.median(busy[name] for name in times if name != slowest) if others else 0.0
    limit = max(shares, key=shares.__getitem__)
    if lag / step > max(shares[limit] * (limit == "communication"), _NOTICEABLE):
        part = max(_OWN_WORK, key=lambda part: times[slowest][part] - statistics.median(own[part] for own in others))
        return (
            f"One slow worker limits the step: the others wait {lag / step:.0%} of it for {slowest}, which spends "
            f"longer on {part}. {_OWN_WORK[part]}"
        )
    if shares[limit] < _NOTICEABLE:
        return f"Compute limits the step. {_advice('compute', group, has_statistics)}"
    subject = "The host" if limit == "host" else limit.capitalize()
    return f"{subject} limits the step, and takes {shares[limit]:.0%} of it. {_advice(limit, group, has_statistics)}"


def _advice(limit: str, group: ReplicaGroup | None, has_statistics: bool) -> str:
    if limit == "input":
        return "Give map a num_parallel_calls and end the dataset with prefetch, or cache what it has decoded."
    if limit == "host":
        return "Take larger batches, and leave out the callbacks that act at each batch."
    changes: Sequence[str] = ["more devices", 'the dtype policy "mixed_bfloat16" where the devices multiply that type']
    options = group and group.parallelism
    if limit == "compute":
        changes = [*changes, *["no remat, if the memory allows"] * bool(options and options.remat)]
    else:
        is_global = has_statistics and group is not None and group.batch_statistics == "global"
        changes = [
            "larger batches",
            *['batch_statistics="replica"'] * is_global,
            *['gradient_dtype="bfloat16"'] * bool(group and not group.gradient_dtype),
            *["a shard_group within one host"] * bool(options and options.shard != "none" and not options.shard_group),
            *["a tensor axis within one host"] * bool(options and options.tensor > 1),
            *["a pipeline across the hosts"] * bool(options and options.pipeline == 1 and not has_statistics),
            "a faster link",
        ]
    return f"Try {', '.join(changes[:-1])}, or {changes[-1]}."
