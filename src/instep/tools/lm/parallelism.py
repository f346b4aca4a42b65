"""Choose how a run divides its model and its steps. The flags fix some of that, and the planner finds the rest."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from instep.base.checks import divisors_in_words, in_words
from instep.base.errors import InputError
from instep.cluster.process_group import ProcessGroup
from instep.state.dtensor.mesh import job_devices
from instep.state.parallelism import Parallelism
from instep.tools.hub.families import Architecture
from instep.tools.lm.config import Config
from instep.tools.planning import hook, report  # noqa: F401 - The hook explains a lack of memory.
from instep.tools.planning.options import preferred
from instep.tools.planning.planner import plan
from instep.tools.zoo.config import flag

_FILE = "plan.json"


class Choice(NamedTuple):
    """`settings` are options of `create_strategy`."""

    settings: dict[str, Any]
    devices: int
    device_bytes: int  # as estimated
    step_flops: float
    peak_flops: float  # of one device

    def describe(self) -> str:
        """A line for the user."""
        flags = [flag(name) if value is True else f"{flag(name)} {value}" for name, value in self.settings.items()]
        how = f"with {' '.join(flags)}" if flags else "with nothing sharded"
        return f"Running on {self.devices} device(s) {how}, in about {report.size(self.device_bytes)} on each."


def check(config: Config, architecture: Architecture) -> None:
    """Refuse flags that do not go with the model or the devices, before the data is read."""
    heads, tensor = architecture.heads, config.tensor or 1
    if heads % tensor:
        sizes = divisors_in_words(heads)
        raise InputError(
            f"--tensor is {tensor}, and the {heads} attention heads of {config.pretrained} are {heads // tensor} x "
            f"{tensor} + {heads % tensor}. Each device takes whole heads, so use {sizes}."
        )
    experts, expert = architecture.config.get("num_local_experts", 1), config.expert or 1
    if experts % expert:
        sizes = divisors_in_words(experts)
        has, repair = (f"{experts} experts", f"Use {sizes}.") if experts > 1 else ("no experts", "Leave it out.")
        raise InputError(f"--expert is {expert}, and {config.pretrained} has {has}. {repair}")
    dataclasses.replace(Parallelism("parameters"), **config.parallelism).mesh_of(job_devices(None))


def choose(config: Config, length: int, workers: ProcessGroup, resumes: bool, say: Callable[[str], None]) -> Choice:
    """A run that resumes on the same devices keeps its plan, since another would round otherwise."""
    path, devices = config.model_folder / _FILE, job_devices(None)
    occasion = {"devices": len(devices), "kind": devices[0].device_kind, "workers": workers.count}
    occasion["flags"] = config.parallelism
    try:
        saved = json.loads(path.read_bytes()) if resumes and workers.is_chief else {}
        kept = Choice(**saved["choice"]) if saved["for"] == occasion else None
    except (OSError, ValueError, KeyError, TypeError):
        kept = None
    if shared := workers.gather("the saved plan", kept and list(kept))[0]:
        return Choice(*shared)
    choice = _planned(config, length, say)
    if workers.is_chief:
        path.write_text(json.dumps({"for": occasion, "choice": choice._asdict()}, indent=2))
    return choice


def _planned(config: Config, length: int, say: Callable[[str], None]) -> Choice:
    model: dict[str, Any] = {"sequence_length": length, "dtype": config.dtype, "lora_rank": config.lora_rank}
    found = plan(config.pretrained, config.batch_size, **model, **config.parallelism)
    best = preferred(found.options)
    if not best.fits:
        more = f"{found.devices_needed} devices, " * bool(found.devices_needed)
        text = (
            f"A step needs about {report.size(best.total_bytes)} on each device, which has {report.size(found.memory)} "
            f"free. Use {more}--lora-rank or a shorter --sequence-length"
        )
        if not config.parallelism:
            raise InputError(f"{text}. To try it anyway, give --shard parameters.")
        say(f"{text} if it fails, or leave out {in_words(list(map(flag, config.parallelism)), 'and')}.")
    return Choice(best.settings, found.devices, best.total_bytes, found.model_flops, found.peak_flops)
