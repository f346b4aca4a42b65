"""Run a job on two hosts whose link is slow or cut, or which a third pesters. It needs root, Linux and iproute2."""

import collections
import contextlib
import fcntl
import functools
import heapq
import json
import math
import operator
import os
import re
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from instep.cluster.keys import new_key
from instep.cluster.resources import share_cores

import click
from fleet import ip
from starts import COMMON, CONTENDERS

SCRIPT = Path(__file__).resolve().parent / "contenders" / "under_faults.py"
NORMALISATIONS = 19  # of ResNet-20, one after another. Each needs a sum in the forward pass, and one in the backward.
HOSTS = {f"instep{os.getpid()}{end}": f"10.78.0.{number}" for number, end in enumerate("ab", 1)}
STRANGER, PESTERING = f"instep{os.getpid()}c", Path(__file__).parents[1] / "tests/strangers.py"


class Link:
    """Carries packets between two TUN devices, since not every kernel has netem."""

    def __init__(self) -> None:
        self.delay, self.is_cut = 0.0, False
        self.limit: Callable[[], float] = lambda: math.inf  # bytes a second, each way
        self.carried = 0  # bytes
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
        queue: list[tuple[float, int, int, bytes]] = []
        free_at = dict.fromkeys(self._ends, 0.0)
        while True:
            for end in select.select(self._ends, [], [], max(queue[0][0] - time.monotonic(), 0) if queue else None)[0]:
                packet = os.read(end, 2**16)
                if not self.is_cut:
                    self.carried += len(packet)
                    free_at[end] = max(free_at[end], time.monotonic()) + len(packet) / self.limit()
                    heapq.heappush(queue, (free_at[end] + self.delay, self.carried, sum(self._ends) - end, packet))
            while queue and queue[0][0] <= time.monotonic():
                os.write(*heapq.heappop(queue)[2:])


@contextlib.contextmanager
def two_hosts() -> Iterator[Link]:
    """Network namespaces that reach each other and nothing else."""
    with contextlib.ExitStack() as stack:
        for name in HOSTS:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        yield Link()


@contextlib.contextmanager
def a_third_host() -> Iterator[None]:
    """It has a cable of its own to each of the two, which gives those a second address."""
    ip(f"netns add {STRANGER}")
    try:
        for number, (name, address) in enumerate(HOSTS.items(), 1):
            ip(f"link add to{number} netns {STRANGER} type veth peer name third netns {name}")
            for host, device, end in ((STRANGER, f"to{number}", 2), (name, "third", 1)):
                ip(f"-n {host} addr add 10.78.{number}.{end}/24 dev {device}")
                ip(f"-n {host} link set {device} up")
            ip(f"-n {STRANGER} route add {address} via 10.78.{number}.1")
        yield
    finally:
        ip(f"netns delete {STRANGER}")


def listening(host: str) -> list[str]:
    listing = subprocess.run(["ss", "-N", host, "-Hltn"], capture_output=True, text=True, check=True).stdout
    return [line.split()[3] for line in listing.splitlines()]


def pester(link: Link, is_running: Callable[[], bool], findings: dict[str, dict]) -> None:
    """Set the strangers on each port as it opens. The job's own link is cut meanwhile, so that the port stays open."""
    start = time.monotonic()
    with contextlib.ExitStack() as stack:
        while is_running():
            for port in (port for host in HOSTS for port in listening(host)):
                if port not in findings:
                    findings[port], link.is_cut = {"opened": time.monotonic() - start}, True
                    command = ["ip", "netns", "exec", STRANGER, sys.executable, PESTERING, *port.split(":")]
                    own = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
                    (findings[port]["answers"],) = json.loads(own.stdout.readline()).values()
                    link.is_cut = False
                findings[port]["last seen"] = time.monotonic() - start
            time.sleep(0.02)


def cut(link: Link, is_running: Callable[[], bool], seconds: float) -> None:
    """Cut the link for that long, after 40 steps."""
    log = Path("steps")
    while is_running() and not (log.exists() and log.read_text().count("\n") > 40):
        time.sleep(0.05)
    link.is_cut = True
    time.sleep(seconds)
    link.is_cut = False


def run_job(link: Link, delay: float, disturb: Callable[..., None] | None = None, restarts: int = 0) -> str | None:
    """The job's result, if both launchers end well."""
    link.delay = delay
    flags = ["--workers", "1", "--hosts", ",".join(HOSTS.values()), "--max-restarts", str(restarts)]
    flags += [str(SCRIPT), "none", "12", "backup"]
    with tempfile.TemporaryDirectory() as folder:
        commands = [["ip", "netns", "exec", name, sys.executable, "-m", "instep", "launch", *flags] for name in HOSTS]
        launchers, deadline = [subprocess.Popen(command, cwd=folder) for command in commands], time.monotonic() + 600
        if disturb:
            with contextlib.chdir(folder):
                disturb(link, lambda: launchers[0].poll() is None and time.monotonic() < deadline)
        codes = [launcher.wait(600) for launcher in launchers]
        return None if any(codes) else Path(folder, "result.json").read_text()


def measure(name: str, model: str, **variables: str) -> dict[str, float]:
    """A contender of the speed benchmark, with a worker on each host and on a core of its own."""
    contender, addresses = CONTENDERS[name], list(HOSTS.values())
    with tempfile.TemporaryDirectory() as folder:
        program = [SCRIPT.with_name(contender.script), model, "2", folder, "0", *contender.arguments]
        launch = ["-m", "instep", "launch", "--workers", "1", "--hosts", ",".join(addresses)] * contender.is_launched
        workers = [
            subprocess.Popen(
                ["ip", "netns", "exec", host, "taskset", "-c", str(cores[0]), contender.python(), *launch, *program],
                env=os.environ | COMMON | own | {"MASTER_ADDR": addresses[0], "GLOO_SOCKET_IFNAME": host} | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
            )
            for host, cores, own in zip(HOSTS, share_cores(2), contender.processes(2) * 2, strict=False)
        ]
        errors = [worker.communicate(timeout=900)[0] for worker in workers]
        if any(worker.returncode for worker in workers):
            sys.exit(f"{name} has failed:\n{b''.join(errors).decode(errors='replace')}")
        for choice in re.findall('parallel="auto" chose .*', errors[0].decode()):
            print(f"  {choice}", flush=True)
        return max(
            (json.loads(path.read_bytes()) for path in Path(folder).glob("*.json")), key=lambda own: own["step_ms"]
        )


@click.group()
def main() -> None:
    """Network namespaces that reach each other and nothing else."""
    os.environ["INSTEP_KEY"] = new_key()


@main.command()
@click.option("--model", "models", multiple=True, default=["resnet20", "transformer"], show_default=True)
@click.option("--pairs", type=click.IntRange(1), default=5, show_default=True, help="Of epochs.")
def overlap(models: tuple[str, ...], pairs: int) -> None:
    """Step times on a link that needs two thirds of a step, the backward pass, to carry the gradients.

    A machine's speed drifts, so each job takes its epochs in turns on that link and on an unlimited one.
    """
    with two_hosts() as link, tempfile.NamedTemporaryFile() as file:
        for model in models:
            size = 4 * measure("ddp", model, BENCHMARK_EPOCHS="2")["parameters"]
            link.limit = functools.partial(_limit_in, file.name, size)
            variables = {"BENCHMARK_LINK": file.name, "BENCHMARK_EPOCHS": str(1 + 2 * pairs)}
            small = {"BENCHMARK_BUCKET_MIB": str(size / 2**20 / 16)}
            for title, name, own in [("instep", "instep", {}), ("DDP", "ddp", {}), ("DDP, 16 buckets", "ddp", small)]:
                times = measure(name, model, **variables, **own)["epochs_ms"]
                free, limited = times[::2], times[1::2]
                seconds = float(variables.setdefault("BENCHMARK_SECONDS", str(statistics.median(free) / 1500)))
                share = statistics.median(map(operator.truediv, free, limited))
                print(
                    f"{model} at {8 * size / seconds / 1e6:.0f} Mbit/s, {title}: {statistics.median(limited):.0f} ms, "
                    f"{share:.0%} of its speed on an unlimited link",
                    flush=True,
                )


def _limit_in(path: str, size: float) -> float:
    seconds = float(Path(path).read_bytes() or 0)
    return size / seconds if seconds else math.inf


@main.command()
@click.option("--delay-ms", type=click.FloatRange(0), default=5, show_default=True, help="Each way.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
def latency(delay_ms: float, rounds: int) -> None:
    """ResNet-20 with each replica's own batch statistics, and with the whole batch's."""
    times = collections.defaultdict(list)
    with two_hosts() as link:
        link.delay = delay_ms / 1000
        for _ in range(rounds):
            for name in ("instep", "instep-global", "ddp", "ddp-global"):
                times[name].append(measure(name, "resnet20")["step_ms"])
    for chain in (NORMALISATIONS, 2 * NORMALISATIONS):
        times[f"instep and {chain} delays"] = [own + chain * delay_ms for own in times["instep"]]
    _show(times, "instep")


@main.command()
@click.option("--mbits", type=click.FloatRange(1), default=200, show_default=True, help="A second, each way.")
@click.option("--rounds", type=click.IntRange(1), default=2, show_default=True)
def pipeline(mbits: float, rounds: int) -> None:
    """The deep transformer on a slow link: in stages, with replicas, and as the planner chooses."""
    times = collections.defaultdict(list)
    with two_hosts() as link:
        link.limit = lambda: mbits * 1e6 / 8
        for _ in range(rounds):
            for name in ("instep-pipeline", "instep-auto", "instep-parameters", "instep", "pipelining"):
                times[name].append(measure(name, "deep", BENCHMARK_BATCH="32")["step_ms"])
    _show(times, "instep-pipeline")


def _show(times: dict[str, list[float]], base: str) -> None:
    for name, own in times.items():
        ratio = statistics.median(mine / theirs for mine, theirs in zip(own, times[base], strict=True))
        print(
            f"  {name}: {statistics.median(own):.0f} ms ({min(own):.0f} to {max(own):.0f}), {ratio:.2f} times {base}",
            flush=True,
        )


@main.command()
def cuts() -> None:
    """See docs/clusters.md. The exit code is 1 unless every job ends bit for bit as the undisturbed one."""
    with two_hosts() as link:
        expected, failures = run_job(link, 0), 0
        for text, delay, cut_seconds in [("20 ms each way", 0.02, 0), ("cut for 5 s", 0, 5), ("cut for 45 s", 0, 45)]:
            disturb = functools.partial(cut, seconds=cut_seconds)
            is_equal = expected is not None and run_job(link, delay, disturb, restarts=1) == expected
            print(f"{text}: {'equal' if is_equal else 'DIFFERENT'}", flush=True)
            failures += not is_equal
    sys.exit(bool(failures))


@main.command()
def strangers() -> None:
    """See docs/clusters.md. The exit code is 1 unless no stranger gets an answer and the job ends bit-equal."""
    findings: dict[str, dict] = {}
    with two_hosts() as link, a_third_host():
        expected = run_job(link, 0)
        found = run_job(link, 0.02, functools.partial(pester, findings=findings))
    is_right = bool(findings) and expected is not None and found == expected
    for port, own in findings.items():
        answers = set(own["answers"].values())
        is_right &= answers <= {"closed", "unreachable"} and port.partition(":")[0] in HOSTS.values()
        print(
            f"{port}: open from {own['opened']:.0f} s to {own['last seen']:.0f} s; to strangers: {', '.join(answers)}"
        )
    print("equal" if found == expected else "DIFFERENT")
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
