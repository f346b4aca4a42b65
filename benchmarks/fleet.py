"""Hosts that are network namespaces on one switch, and reach nothing else. It needs root, Linux and iproute2."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from instep.cluster.keys import VARIABLE, new_key
from instep.cluster.resources import share_cores

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from elastic import jobs

_numbers = itertools.count()
os.environ[VARIABLE] = new_key()


def ip(arguments: str) -> str:
    return subprocess.run(["ip", *arguments.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


class Fleet:
    def __init__(self, count: int, is_pinned: bool) -> None:
        self.switch = f"instep{os.getpid()}-{next(_numbers)}"
        self.names = [f"{self.switch}-{host}" for host in range(count)]
        self.addresses = [f"10.79.0.{host + 1}" for host in range(count)]
        self._cores = share_cores(count) if is_pinned else [[]] * count

    def enter(self, host: int) -> list[str]:
        """The words that run a command there."""
        pinning = ["taskset", "-c", ",".join(map(str, self._cores[host]))] * bool(self._cores[host])
        return ["ip", "netns", "exec", self.names[host], *pinning]

    def job(self, folder: Path | str, flags: list, program: list, work: Path | None = None) -> jobs.Job:
        return jobs.Job(folder, flags, program, self.addresses, self.enter, work)

    def plug(self, host: int, is_in: bool) -> None:
        """Without its cable a host's packets vanish, and nobody is told."""
        ip(f"-n {self.switch} link set port{host} {'master switch' if is_in else 'nomaster'}")

    def sent_bytes(self) -> int:
        """By all hosts so far, with the packets' headers."""
        ports = json.loads(ip(f"-j -s -n {self.switch} link show type veth"))
        return sum(port["stats64"]["rx"]["bytes"] for port in ports)


@contextlib.contextmanager
def hosts(count: int, is_pinned: bool = False) -> Iterator[Fleet]:
    """Each has its own share of the cores if it `is_pinned`."""
    fleet = Fleet(count, is_pinned)
    with contextlib.ExitStack() as stack:
        for name in (fleet.switch, *fleet.names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {fleet.switch} link add switch up type bridge")
        for host, (name, address) in enumerate(zip(fleet.names, fleet.addresses, strict=True)):
            ip(f"-n {fleet.switch} link add port{host} up master switch type veth peer name cable netns {name}")
            for command in (f"addr add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield fleet
