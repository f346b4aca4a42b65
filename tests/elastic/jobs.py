"""Run a program with a launcher on each of several hosts, and disturb it. The fault benchmark uses this too."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from instep.cluster.network import free_port

import numpy as np
import psutil

PROGRAM = Path(__file__).with_name("program.py")
HANG_SECONDS = 120


class Step(NamedTuple):
    start: int
    number: int
    workers: int
    time: float


class Job:
    """By default the hosts are loopback addresses. `enter` gives the words that run a command on one."""

    def __init__(self, folder, flags, program, hosts=3, enter=lambda host: [], work=None):
        self.folder, self.flags, self.program, self.enter = Path(folder).resolve(), flags, program, enter
        self.work = work or self.folder
        addresses = [f"127.0.0.{n + 1}" for n in range(hosts)] if isinstance(hosts, int) else list(hosts)
        port = free_port(addresses[0]) if isinstance(hosts, int) else 8888
        self.hosts = ",".join([f"{addresses[0]}:{port}", *addresses[1:]])
        self.launchers = {}

    def __enter__(self):
        return self

    def __exit__(self, kind, error, _):
        codes = {host: launcher.poll() for host, launcher in self.launchers.items()}
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for launcher in self.launchers.values():
            launcher.wait()
        if error is not None:
            error.add_note("".join(f"\n--- host {host}, code {codes[host]}\n{self.output(host)}" for host in codes))

    def start(self, *hosts, program=None, **variables):
        for host in hosts:
            own = ["--workers", 1, "--hosts", self.hosts, "--host-index", host, *self.flags, *(program or self.program)]
            command = list(map(str, [*self.enter(host), sys.executable, "-m", "instep", "launch", *own]))
            environment = os.environ | {"CONTROL": str(self.folder), "HOST": str(host), **variables}
            self.run(host, command, environment)

    def run(self, host, command, environment):
        with (self.folder / f"host-{host}.log").open("a") as log:
            self.launchers[host] = subprocess.Popen(command, cwd=self.work, env=environment, stdout=log, stderr=log)

    def output(self, host):
        return (self.folder / f"host-{host}.log").read_text()

    def steps(self):
        path = self.folder / "steps"
        rows = [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []
        return [Step(*map(int, row[:3]), float(row[3])) for row in rows]

    def last(self):
        with contextlib.suppress(OSError, IndexError), (self.folder / "steps").open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 128, 0))
            row = file.read().split(b"\n")[-2].split()
            return Step(*map(int, row[:3]), float(row[3]))
        return Step(-1, 0, 0, 0.0)

    def redone(self):
        """The steps that each start repeated."""
        return [
            one.number + 1 - other.number for one, other in itertools.pairwise(self.steps()) if one.start != other.start
        ]

    def allow(self, step):
        (self.folder / "allowed").write_text(str(step))

    def wait_until(self, condition, seconds=HANG_SECONDS):
        deadline = time.monotonic() + seconds
        while not condition():
            is_alive = any(launcher.poll() is None for launcher in self.launchers.values())
            if time.monotonic() > deadline or not (is_alive or condition()):
                raise TimeoutError(f"The job is at {self.last()}.")
            time.sleep(0.01)

    def wait_for(self, workers=None, after=-1, steps=1):
        """Until a start later than `after`, with so many workers, has taken some steps."""

        def has_come():
            last = self.last()
            if last.start <= after or workers not in (None, last.workers):
                return False
            return steps == 1 or sum(own.start == last.start for own in self.steps()) >= steps

        self.wait_until(has_come)
        return self.last()

    def worker(self, host):
        return int((self.folder / f"pid-{host}").read_text() or 0)

    def processes(self, host=None):
        """Those of the job, or of one host."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                if variables.get("CONTROL") == str(self.folder) and (host is None or variables["HOST"] == str(host)):
                    found.append(process)
        return found

    def signal_host(self, host, number):
        """Each process of it, as when its machine is turned off or paused."""
        launcher = psutil.Process(self.launchers[host].pid)
        processes = [launcher, *launcher.children(recursive=True)]
        self.signal(processes, number)
        if number == signal.SIGKILL:
            self.launchers[host].wait()
        return processes

    @staticmethod
    def signal(processes, number):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def finish(self):
        """Let it run to its end. Return its result, and see that all its launchers end well and leave nothing."""
        self.allow(10**9)
        running = {host: launcher for host, launcher in self.launchers.items() if launcher.poll() is None}
        codes = {host: launcher.wait(HANG_SECONDS) for host, launcher in running.items()}
        assert not any(codes.values()), codes
        assert not psutil.wait_procs(self.processes(), 5)[1], "Processes are left."
        starts = [step.start for step in self.steps()]
        assert starts == sorted(starts), "Two starts have trained at once."
        return json.loads((self.folder / "result").read_text())


def on_one_device(folder, kind, rows, epochs):
    """The result of an unbroken run, without a launcher."""
    Path(folder).mkdir()
    command = [sys.executable, PROGRAM, "loop" if kind == "loop" else "fit", "none", str(rows), str(epochs)]
    subprocess.run(command, cwd=folder, env=os.environ | {"CONTROL": "."}, check=True)
    return json.loads(Path(folder, "result").read_text())


def gap(result, expected):
    """The largest difference in a weight or a loss. It raises unless that is rounding, and each row was used once."""
    assert not any(result["miscounted"]), "A row was dropped or repeated."
    pairs = list(zip([*result["weights"], result["loss"]], [*expected["weights"], expected["loss"]], strict=True))
    for found, wanted in pairs:
        np.testing.assert_allclose(found, wanted, rtol=2e-4, atol=2e-5)
    return max(float(np.abs(np.subtract(*pair)).max()) for pair in pairs)
