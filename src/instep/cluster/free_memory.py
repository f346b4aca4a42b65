"""The memory that this machine, its control groups and this process's limits have left."""

import contextlib
import math
import os
import re
import resource
from pathlib import Path

from instep.cluster.resources import control_groups


def host_room(neighbours: int, root: Path = Path("/")) -> float:
    """In bytes. What is shared is divided among so many workers."""
    machine, status = (_sizes(root / "proc" / name) for name in ("meminfo", "self/status"))
    least = machine.get("MemAvailable", os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2) / neighbours
    for group in control_groups(root, "memory"):
        for limit, used in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            with contextlib.suppress(OSError, ValueError):  # Without a limit, it is "max".
                left = int((group / limit).read_text()) - int((group / used).read_text())
                stats = _sizes(group / "memory.stat")
                left += sum(stats.get(f"total_{name}", stats.get(name, 0)) for name in ("active_file", "inactive_file"))
                is_alone = (group / "cgroup.procs").read_text().split() == [str(os.getpid())]
                least = min(least, left / (1 if is_alone else neighbours))
    for kind, used in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        most = resource.getrlimit(kind)[0]
        least = min(least, math.inf if most == resource.RLIM_INFINITY else most - status.get(used, 0))
    return least


def _sizes(path: Path) -> dict[str, int]:
    """The bytes that each line of one of Linux's tables gives."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", path.read_text() if path.exists() else "", re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}
