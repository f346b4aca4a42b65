"""Run a job on two hosts whose link is slow, or is cut for a while. It needs root, Linux and the `ip` command."""

import collections
import contextlib
import fcntl
import json
import os
import select
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from instep.cluster.resources import share_cores

import click
from faults import SCRIPT

HOSTS = {f"instep{os.getpid()}{end}": f"10.78.0.{number}" for number, end in enumerate("ab", 1)}


class Link:
    """Carries packets between two TUN devices, since not every kernel has netem."""

    def __init__(self) -> None:
        self.delay, self.is_cut = 0.0, False
        self._ends = [os.open("/dev/net/tun", os.O_RDWR) for _ in HOSTS]
        for end, (name, address) in zip(self._ends, HOSTS.items(), strict=True):
            fcntl.ioctl(end, 0x400454CA, struct.pack("16sH", name.encode(), 0x1001))  # TUNSETIFF, bare IP packets
            ip(f"link set {name} netns {name}")
            for command in (f"addr add {address}/24 dev {name}", f"link set {name} up mtu 60000", "link set lo up"):
                ip(f"-n {name} {command}")
        threading.Thread(target=self._carry_while_there, daemon=True).start()

    def _carry_while_there(self) -> None:
        with contextlib.suppress(OSError):  # The devices go with their namespaces.
            self._carry()

    def _carry(self) -> None:
        queue: collections.deque[tuple[float, int, bytes]] = collections.deque()
        while True:
            for end in select.select(self._ends, [], [], max(queue[0][0] - time.monotonic(), 0) if queue else None)[0]:
                packet = os.read(end, 2**16)
                if not self.is_cut:
                    queue.append((time.monotonic() + self.delay, sum(self._ends) - end, packet))
            while queue and queue[0][0] <= time.monotonic():
                os.write(*queue.popleft()[1:])


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextlib.contextmanager
def two_hosts() -> Iterator[Link]:
    """Network namespaces that reach each other and nothing else."""
    with contextlib.ExitStack() as stack:
        for name in HOSTS:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        yield Link()


def run_job(link: Link, delay: float, cut_seconds: float) -> str | None:
    """The job's result, if both launchers end well."""
    link.delay = delay
    flags = ["--workers", "1", "--hosts", ",".join(HOSTS.values()), "--max-restarts", "1", str(SCRIPT), "fit", "none"]
    with tempfile.TemporaryDirectory() as folder:
        commands = [["ip", "netns", "exec", name, sys.executable, "-m", "instep", "launch", *flags] for name in HOSTS]
        launchers, log = [subprocess.Popen(command, cwd=folder) for command in commands], Path(folder, "steps.log")
        while cut_seconds and launchers[0].poll() is None and not (log.exists() and log.read_text().count("\n") > 40):
            time.sleep(0.05)
        link.is_cut = bool(cut_seconds)
        time.sleep(cut_seconds)
        link.is_cut = False
        codes = [launcher.wait(600) for launcher in launchers]
        return None if any(codes) else Path(folder, "result.json").read_text()


def step_ms(link: Link, delay: float, model: str, statistics: str) -> float:
    """The slower worker's step in the speed benchmark, with a worker on each host and on a core of its own."""
    link.delay = delay
    with tempfile.TemporaryDirectory() as folder:
        program = [SCRIPT.with_name("with_instep.py"), model, "2", folder, "0", statistics, "none"]
        launch = [sys.executable, "-m", "instep", "launch", "--workers", "1", "--hosts", ",".join(HOSTS.values())]
        launchers = [
            subprocess.Popen(["ip", "netns", "exec", name, "taskset", "-c", str(cores[0]), *launch, *program])
            for name, cores in zip(HOSTS, share_cores(2), strict=True)
        ]
        if any([launcher.wait(600) for launcher in launchers]):  # noqa: C419 - Both must have ended.
            sys.exit("A launcher has failed.")
        return max(json.loads(path.read_bytes())["step_ms"] for path in Path(folder).glob("*.json"))


@click.group()
def main() -> None:
    """Two network namespaces that reach each other and nothing else."""


@main.command()
def speed() -> None:
    """Step times under delay. See docs/performance.md."""
    with two_hosts() as link:
        for case in [("mlp", "replica"), ("resnet20", "replica"), ("resnet20", "global")]:
            times = [f"{step_ms(link, ms / 1000, *case):.0f} ms at {ms} ms each way" for ms in (0, 1, 5)]
            print(f"{', '.join(case)}: {'; '.join(times)}", flush=True)


@main.command()
def cuts() -> None:
    """See docs/clusters.md. The exit code is 1 unless every job ends bit for bit as the undisturbed one."""
    with two_hosts() as link:
        expected, failures = run_job(link, 0, 0), 0
        for text, delay, cut_seconds in [("20 ms each way", 0.02, 0), ("cut for 5 s", 0, 5), ("cut for 45 s", 0, 45)]:
            is_equal = expected is not None and run_job(link, delay, cut_seconds) == expected
            print(f"{text}: {'equal' if is_equal else 'DIFFERENT'}", flush=True)
            failures += not is_equal
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
