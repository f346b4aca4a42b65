"""The launchers of a job, as the one that leads sees them."""

import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.cluster.launch import roster
from instep.cluster.launch.followers import Followers, Resigned
from instep.cluster.launch.group import Group
from instep.cluster.launch.ray_hosts import RayHosts
from instep.cluster.launch.record import LOSS, Place, Record
from instep.cluster.launch.supervision import Supervision

Reports = Mapping[int, Mapping[str, Any]]  # by host, what its `Group` has reported


class Left(Exception):
    """This host leaves a job that goes on."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class Launchers:
    """With `elects`, others may take the leader's place, and it leads only while it holds the job's lease."""

    def __init__(
        self, group: Group, followers: Followers | RayHosts, rules: Supervision, record: Record, elects: bool
    ) -> None:
        self.group, self.followers, self.rules, self.record, self.elects = group, followers, rules, record, elects
        self.order = followers.order
        self._told: set[int] = set()  # hosts that have the record
        self._published = 0.0

    @property
    def hosts(self) -> dict[int, int]:
        return {host: self.followers.workers[host] for host in self.followers.present}

    def choose(self, without: Sequence[int] = ()) -> list[Place]:
        return roster.choose(self.record, self.rules, {h: n for h, n in self.hosts.items() if h not in without})

    def say(self, text: str) -> None:
        self.order("say", text)

    def names(self, hosts: Sequence[int]) -> str:
        return ", ".join(map(self.followers.name, hosts))

    def reports(self) -> Reports:
        """Admit whoever has dialled, and hear from all."""
        followers, record = self.followers, self.record
        followers.admit()
        record.dropped = [place for place in record.dropped if place[0] not in followers.arrived]
        self._told -= followers.arrived
        followers.arrived.clear()
        if not self._told.issuperset(followers.present) or time.monotonic() - self._published > 1:
            self.publish()
        reports = self.order("report")
        record.has_plain_imports |= any(report["has_plain_imports"] for report in reports.values())
        # While every host follows this one, none can take its place.
        if self.elects and self.group.folder and not self.group.folder.is_held and len(reports) < followers.count:
            self.order("end", signal.SIGKILL)
            self.say(f"{self.names([self.group.host_index])} could not renew its lease, and no longer leads.")
            raise Resigned(0)
        return reports

    def publish(self) -> None:
        self.record.updated, self._published = time.time(), time.monotonic()
        self._told = set(self.order("note", self.record.as_text()))
        if self.elects and self.group.folder:
            self.group.folder.publish(self.record)

    def leaving(self, reports: Reports) -> list[int]:
        """The hosts that have had a signal, if the job can outlive them."""
        signalled = [host for host, report in reports.items() if report["signals"]]
        has_leader = self.elects or (self.rules.is_elastic and not self.group.signals)
        can_outlive = has_leader and len(signalled) < len(reports)
        return signalled if can_outlive else []

    def signalled(self, reports: Reports) -> int | None:
        """The exit code, if a signal ends the whole job."""
        signals = [number for report in reports.values() for number in report["signals"]]
        return 128 + signals[0] if signals and not self.leaving(reports) else None

    def let_go(self, reports: Reports, hosts: Sequence[int]) -> None:
        for host in sorted(hosts, key=self.group.host_index.__eq__):
            number = reports[host]["signals"][0]
            text = f"{self.names([host])} leaves at step {self.record.step}, on {signal.Signals(number).name}."
            self.record.note(LOSS, text)
            self.say(text)
            self.send_away(host, 128 + number)

    def send_away(self, host: int, code: int, reason: str = "") -> None:
        self.record.seniority = [own for own in self.record.seniority if own != host]
        if host == self.group.host_index:
            self.publish()
            raise Left(code)
        self.followers.send_away(host, code, reason)

    def relay(self, seconds: float, is_over: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not is_over():
            self.group.relay(min(left, 0.1))
