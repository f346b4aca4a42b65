"""Run a job: watch its workers, and start them again when one fails or stalls."""

import math
import os
import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass

from instep.base.checks import whole_number
from instep.base.errors import ClusterError, InputError, Preempted
from instep.cluster import keys, network, ray_session
from instep.cluster.detection import is_one_of_several
from instep.cluster.launch.environment import LAUNCH, MAX_WORKERS, Role, coordinator
from instep.cluster.launch.group import Group
from instep.cluster.launch.hosts import Followers, Hosts, follow
from instep.cluster.launch.ray_hosts import RayHosts, RayPlacement
from instep.cluster.launch.status import CAUSED, OWN, Status, find_stall, first_failure
from instep.cluster.preemption import STOP_SECONDS

_SETTLE_SECONDS = 0.5  # for the failures of one cause to come in
_CAUSE_SECONDS = 3.0  # for the cause to follow a failure that it caused
_TEARDOWN_SECONDS = 15.0  # for a process whose work is done
_BAD_INPUT = 2


@dataclass(frozen=True)
class Supervision:
    """The flags that say what follows a failure. The first host's count."""

    max_restarts: int = 0
    stall_timeout: float = 1800.0  # 0 is never
    min_workers: int | None = None
    join_timeout: float = 120.0

    def __post_init__(self) -> None:
        if not (self.stall_timeout == 0 or 1 <= self.stall_timeout < math.inf):
            raise InputError(f"--stall-timeout is {self.stall_timeout:g}. Give 1 second or more, or 0 for never.")

    @property
    def may_restart(self) -> bool:
        return bool(self.max_restarts or self.min_workers)


@dataclass(frozen=True)
class _Ending:
    """How one start of the workers ended."""

    code: int = 0
    text: str = ""
    culprit: int | None = None  # the worker that failed, unless they all did
    is_final: bool = False
    signal: int = signal.SIGTERM  # for the workers that are left


def launch(
    program: Sequence[str], workers: int, supervision: Supervision | None = None, hosts: Hosts | None = None
) -> int:
    """Run `python PROGRAM` as `workers` processes on this host, and return the job's exit code."""
    supervision, hosts = supervision or Supervision(), hosts or Hosts()
    whole_number("--workers", workers, 1, MAX_WORKERS)
    if hosts.is_evaluator:
        return _launch_once(program, Role("evaluator", {"TF_CONFIG": os.environ["TF_CONFIG"]}), supervision)
    ip = network.own_ip(hosts.addresses, hosts.index, supervision.join_timeout)
    # A job on one machine needs nothing that others know, and so gets a key of its own.
    key = None if hosts.addresses[1:] else keys.new_key()
    with Group(program, workers, ip, hosts.index, key=key, evaluators=hosts.evaluators) as group:
        if hosts.index:
            return follow(group, hosts, supervision.join_timeout)
        return _lead(group, Followers(group, hosts), supervision)


def launch_on_ray(program: Sequence[str], workers: int, supervision: Supervision, placement: RayPlacement) -> int:
    """The same, wherever a Ray cluster has room."""
    _check_is_alone("--ray")
    group = Group(program, 0)
    followers = RayHosts(group, program, workers, placement)
    with group:
        return _lead(group, followers, supervision)


def launch_coordinator(
    program: Sequence[str], workers: int, servers: int, supervision: Supervision, ray_address: str | None
) -> int:
    """Run it once, as the coordinator of parameter servers and workers that it starts itself."""
    _check_is_alone("--ps")
    ray_session.check_usable(ray_address)
    return _launch_once(program, coordinator(workers, servers, ray_address), supervision)


def _check_is_alone(flag: str) -> None:
    if LAUNCH not in os.environ and is_one_of_several():
        raise InputError(
            f"TF_CONFIG or a scheduler makes this launcher one of several, and with {flag} each would train a model of "
            "its own. Start it once, with TF_CONFIG={} if it stays in such a task."
        )


def _launch_once(program: Sequence[str], role: Role, supervision: Supervision) -> int:
    with Group(program, 1, role=role) as group:
        return _lead(group, Followers(group, Hosts()), supervision)


def _lead(group: Group, followers: Followers | RayHosts, supervision: Supervision) -> int:
    code = 1
    try:
        code = _Leader(group, followers, supervision).run()
    except (InputError, ClusterError) as error:
        followers.order("say", str(error))
        code = _BAD_INPUT if isinstance(error, InputError) else 1
    finally:
        followers.dismiss(code)
    return code


class _Leader:
    def __init__(self, group: Group, followers: Followers | RayHosts, supervision: Supervision) -> None:
        self._group, self._followers, self._rules = group, followers, supervision
        self._order = followers.order
        self._expected = list(range(followers.count))
        self._dropped: set[tuple[int, int]] = set()  # a host, and a worker's place on it
        self._starts = 0

    def run(self) -> int:
        restarts, last_culprit = 0, None
        while True:
            ending, places = self._attempt()
            self._order("end", ending.signal)
            if ending.text:
                self._order("say", ending.text)
            signals = self._signals()
            if ending.is_final or ending.code in (0, _BAD_INPUT) or signals:
                return 128 + signals[0] if signals and ending.code else ending.code
            culprit = None if ending.culprit is None else places[ending.culprit]
            is_spent = restarts == self._rules.max_restarts
            if (
                culprit
                and (is_spent or culprit == last_culprit)
                and len(places) > (self._rules.min_workers or math.inf)
            ):
                self._dropped.add(culprit)
                self._order("say", f"dropping worker {ending.culprit}, and going on with {len(places) - 1}.")
            elif is_spent and not (self._rules.min_workers and self._followers.present != self._expected):
                if restarts:
                    self._order("say", f"giving up after {restarts} restart(s).")
                return ending.code
            elif not is_spent:
                restarts += 1
                self._order("say", f"restart {restarts} of {self._rules.max_restarts}.")
            last_culprit = culprit

    def _signals(self) -> list[int]:
        """Those that any host's launcher has received."""
        return [number for report in self._order("report").values() for number in report["signals"]]

    def _attempt(self) -> tuple[_Ending, list[tuple[int, int]]]:
        """Start the workers and watch them. Also return each one's host and place."""
        followers, rules, every_host = self._followers, self._rules, range(self._followers.count)
        absent = followers.await_hosts(self._expected, rules.join_timeout)
        if signals := self._signals():
            return _Ending(128 + signals[0], is_final=True), []
        self._expected = followers.present
        places = [(host, n) for host in self._expected for n in range(followers.workers[host])]
        places = [place for place in places if place not in self._dropped]
        self._check_count(len(places), absent)
        addresses = self._order("reserve", [[n for own, n in places if own == host] for host in every_host])
        if list(addresses) == self._expected:
            everyone = [addresses.get(host, []) for host in every_host]
            self._order("start", everyone, self._starts, rules.may_restart, rules.stall_timeout)
            self._starts += 1
        return self._watch(), places

    def _check_count(self, workers: int, absent: Sequence[int]) -> None:
        least, names = self._rules.min_workers, ", ".join(map(self._followers.name, absent))
        if absent and workers < (least or math.inf):
            raise ClusterError(
                f"{self._followers.absence(names, self._rules.join_timeout)} --join-timeout waits longer, and a lower "
                "--min-workers goes on without it."
            )
        if least and workers < least:
            raise InputError(f"--min-workers is {least}, and the job has {workers}. Give {workers} or fewer.")
        if absent:
            self._order("say", f"going on without {names}, with {workers} worker(s).")

    def _watch(self) -> _Ending:
        stopped = completed = math.inf
        while True:
            self._relay(0.05 if self._expected == [0] else 0.2)
            reports, now = self._order("report"), time.monotonic()
            statuses = [Status(**own) for report in reports.values() for own in report["workers"]]
            signals = [report["signals"] for report in reports.values() if report["signals"]]
            failure, is_over = first_failure(statuses), all(status.exited for status in statuses)
            if any(status.all_done for status in statuses) or all(status.done for status in statuses):
                completed = min(completed, now)
            if completed <= now and len(reports) == len(self._expected):
                if is_over or now - completed > _TEARDOWN_SECONDS or signals:
                    return _Ending() if failure is None or failure.code == 1 else _failed(failure, statuses, True)
                continue
            if signals and stopped > now and signals[0] == [signal.SIGTERM] and any(s.saves for s in statuses):
                stopped = now
                self._order("terminate")
            if signals:
                has_failed = failure is not None and failure.failed_for > _CAUSE_SECONDS
                is_urgent = stopped > now or signal.SIGINT in signals[0] or now - stopped > STOP_SECONDS
                if is_over or has_failed or is_urgent:
                    number = signal.SIGINT if signal.SIGINT in signals[0] else signal.SIGTERM
                    text = _failed(failure, statuses).text if failure and stopped <= now else ""
                    return _Ending(128 + signals[0][0], text, is_final=True, signal=number)
            elif lost := [host for host in self._expected if host not in reports]:
                text = f"lost the link to {self._followers.name(lost[0])}."
                return _Ending() if completed <= now else _Ending(1, text)
            elif failure is not None:
                if is_over or failure.failed_for > (_CAUSE_SECONDS if failure.kind == CAUSED else _SETTLE_SECONDS):
                    return _failed(failure, statuses)
            elif is_over:
                return _Ending()
            elif stall := find_stall(statuses, self._rules.stall_timeout):
                late, text = stall
                stack = "".join(self._order("stack", late.index).values())
                text += f"\nIts stack, with the latest call first:\n{stack}" if stack else ""
                return _Ending(1, f"{late.name} {text}", late.index, signal=signal.SIGKILL)

    def _relay(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            self._group.relay(left)


def _failed(failure: Status, statuses: Sequence[Status], is_final: bool = False) -> _Ending:
    if failure.code == Preempted.CODE and "SIGTERM" in failure.text:
        return _Ending(failure.code, f"the job {failure.text}")
    is_general = len(statuses) > 1 and all(status.code and status.kind == OWN for status in statuses)
    culprit = None if is_general or failure.kind == CAUSED else failure.index
    return _Ending(failure.code, f"{failure.name} {failure.text}", culprit, is_final)
