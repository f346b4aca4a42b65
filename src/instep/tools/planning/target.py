"""Which devices a plan is for: named ones, or this job's."""

import re
from typing import Any, NamedTuple

from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.cluster import job
from instep.state.dtensor.mesh import job_devices
from instep.tools.planning import machines, report
from instep.tools.planning.machines import Machine
from instep.tools.planning.measuring import measure
from instep.tools.planning.room import free_memory
from instep.tools.planning.search import MOST_DEVICES

LOCAL, _ASSUMED = "local", "h100"


class Target(NamedTuple):
    machine: Machine
    devices: int
    memory: int  # that each can spare
    notes: list[str]


def find_target(devices: Any, memory: Any, accelerator: Any, link: Any, devices_per_host: Any) -> Target:
    """A count of devices with their memory stands for accelerators. With less, the devices are this job's."""
    count = None if devices is None else whole_number("devices", devices, 1, MOST_DEVICES)
    limit = None if memory is None else in_bytes(memory)
    own = job_devices(None)  # A worker must join its job before Keras makes anything.
    if str(accelerator).lower() == LOCAL or (accelerator is None and (count is None or limit is None)):
        if link is not None or devices_per_host is not None:
            raise InputError("link and devices_per_host describe a named accelerator. Give one, or leave them out.")
        if count is not None and (count > len(own) or (count < len(own) and job.workers().count > 1)):
            raise InputError(
                f"devices is {count}, and this job has {len(own)} to measure. Name the accelerator, as in "
                'accelerator="h100" or --accelerator h100, or leave devices out.'
            )
        machine = measure(own[:count], job.workers())
        return Target(machine, count or len(own), limit or free_memory(own[:count]), [])
    if count is None:
        raise InputError(f"accelerator is {accelerator!r}. Say how many there are, with devices= or --devices.")
    name = machines.accelerator_named(accelerator or _ASSUMED)
    per_host = None if devices_per_host is None else whole_number("devices_per_host", devices_per_host, 1)
    machine = machines.published(name, link, per_host)
    notes = [] if accelerator else [f"Times are those of an {name.upper()}, since no accelerator is named."]
    if limit is None:
        limit, whole = machines.usable_memory(name), report.size(machines.ACCELERATORS[name].gib * 2**30)
        reason = "JAX takes by default" if machine.platform == "gpu" else "is left beside the runtime"
        notes.append(f"Of each device's {whole}, {report.size(limit)} is what {reason}.")
    if count > machine.devices_per_host:
        gigabits = machines.network_gigabits(machine)
        notes.append(f"Hosts have {machine.devices_per_host} devices, with {gigabits:g} Gbit/s of network for each.")
    return Target(machine, count, limit, notes)


def in_bytes(memory: Any) -> int:
    """From a number, or a text with a unit."""
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(memory).lower().replace("_", ""))
    unit = (1024 if found[3] else 1000) ** ("kmgt".index(found[2]) + 1) if found and found[2] else 1
    if not found or not 1024 <= float(found[1]) * unit < 2**60:
        raise InputError(
            f'memory is {memory!r}. Give the memory of one device with its unit, as in "16GiB" or "500MB".'
        )
    return int(float(found[1]) * unit)
