"""Lead a job: gather its hosts, start its workers, and watch them until they end or must make way for others."""

import dataclasses
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from instep.base.errors import ClusterError, InputError, Preempted
from instep.cluster.launch import roster
from instep.cluster.launch.followers import Followers, Resigned
from instep.cluster.launch.group import Group
from instep.cluster.launch.pace import Pace
from instep.cluster.launch.ray_hosts import RayHosts
from instep.cluster.launch.record import JOIN, LOSS, SAVE, START, Place, Record
from instep.cluster.launch.recovery import BAD_INPUT, HANDED_OVER, LOST, Ending, Recovery
from instep.cluster.launch.status import CAUSED, KILLED, OWN, Status, find_stall, first_failure
from instep.cluster.launch.supervision import Supervision
from instep.cluster.lease import TRUSTED_SHARE
from instep.cluster.preemption import STOP_SECONDS

_SETTLE_SECONDS = 0.5  # for the failures of one cause to come in, or the hosts that come together
_CAUSE_SECONDS = 3.0  # for the cause to follow a failure that it caused
_TEARDOWN_SECONDS = 15.0  # for a process whose work is done
_PATIENCE_SECONDS = 10.0  # before a wait is mentioned
_GATHERING_SECONDS = 3.0  # for more hosts, once there are enough
_Reports = Mapping[int, Mapping[str, Any]]


class Left(Exception):
    """This host leaves a job that goes on."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class Leader:
    """With `elects`, other hosts may take its place, and it leads only while it holds the lease of the job's folder."""

    def __init__(
        self, group: Group, followers: Followers | RayHosts, rules: Supervision, record: Record, elects: bool
    ) -> None:
        self._group, self._followers, self._rules, self._record, self._elects = group, followers, rules, record, elects
        self._order = followers.order
        self._recovery, self._pace = Recovery(record, rules, self._say), Pace(record, rules, self._say)
        self._places: list[Place] = []
        self._new: set[int] = set()  # hosts that have joined a job under way, and have yet to take a step in it
        self._told: set[int] = set()  # hosts that have the record
        self._published, self._saved, self._step = 0.0, 0.0, 0
        # The hosts of the last start come at once, if they can, to a new leader. The old one has gone.
        self._awaited = set(record.seniority) - {record.leader} if record.starts else set(range(followers.count))
        record.leader = group.host_index

    def run(self) -> int:
        """Return the job's exit code. It raises Left or Resigned if the job goes on under another leader."""
        while True:
            if (code := self._gather()) is not None:
                return code
            ending = self._attempt(self._choose())
            if ending.code and (code := self._signalled(self._reports())):
                self._say(ending.text) if ending.text else None
                return code
            verdict = self._recovery.after(ending, self._places, self._hosts, self._new)
            for host in list(verdict.refused):
                self._refuse(host, ending.text)
            if verdict.code is not None:
                return verdict.code
            self._relay(verdict.pause, lambda: bool(self._group.signals))

    @property
    def _hosts(self) -> dict[int, int]:
        return {host: self._followers.workers[host] for host in self._followers.present}

    def _choose(self, without: Sequence[int] = ()) -> list[Place]:
        return roster.choose(self._record, self._rules, {h: n for h, n in self._hosts.items() if h not in without})

    def _say(self, text: str) -> None:
        self._order("say", text)

    def _names(self, hosts: Sequence[int]) -> str:
        return ", ".join(map(self._followers.name, hosts))

    def _reports(self) -> _Reports:
        """Admit whoever has dialled, and hear from all."""
        followers, record = self._followers, self._record
        followers.admit()
        record.dropped = [place for place in record.dropped if place[0] not in followers.arrived]
        self._told -= followers.arrived
        followers.arrived.clear()
        if not self._told.issuperset(followers.present) or time.monotonic() - self._published > 1:
            self._publish()
        reports = self._order("report")
        record.has_plain_imports |= any(report["has_plain_imports"] for report in reports.values())
        # While every host follows this one, none can take its place.
        if self._elects and self._group.folder and not self._group.folder.is_held and len(reports) < followers.count:
            self._order("end", signal.SIGKILL)
            self._say(f"{self._names([self._group.host_index])} could not renew its lease, and no longer leads.")
            raise Resigned(0)
        return reports

    def _publish(self) -> None:
        self._record.updated, self._published = time.time(), time.monotonic()
        self._told = set(self._order("note", self._record.as_text()))
        if self._elects and self._group.folder:
            self._group.folder.publish(self._record)

    def _leaving(self, reports: _Reports) -> list[int]:
        """The hosts that have had a signal, if the job can outlive them."""
        signalled = [host for host, report in reports.items() if report["signals"]]
        has_leader = self._elects or (self._rules.is_elastic and not self._group.signals)
        can_outlive = has_leader and len(signalled) < len(reports)
        return signalled if can_outlive else []

    def _signalled(self, reports: _Reports) -> int | None:
        """The exit code, if a signal ends the whole job."""
        signals = [number for report in reports.values() for number in report["signals"]]
        return 128 + signals[0] if signals and not self._leaving(reports) else None

    def _let_go(self, reports: _Reports, hosts: Sequence[int]) -> None:
        for host in sorted(hosts, key=self._group.host_index.__eq__):
            number = reports[host]["signals"][0]
            text = f"{self._names([host])} leaves at step {self._record.step}, on {signal.Signals(number).name}."
            self._record.note(LOSS, text)
            self._say(text)
            self._send_away(host, 128 + number)

    def _refuse(self, host: int, cause: str) -> None:
        reason = f"With it, {cause}"
        self._say(f"refusing {self._names([host])}, since the job had run without it.")
        self._new.discard(host)
        self._send_away(host, BAD_INPUT, reason)

    def _send_away(self, host: int, code: int, reason: str = "") -> None:
        self._record.seniority = [own for own in self._record.seniority if own != host]
        if host == self._group.host_index:
            self._publish()
            raise Left(code)
        self._followers.send_away(host, code, reason)

    def _gather(self) -> int | None:
        """Wait until there are hosts enough. Return an exit code if the job ends meanwhile."""
        followers, rules, record = self._followers, self._rules, self._record
        began, has_said, has_saved = time.monotonic(), False, record.short_since is not None
        awaited, self._awaited = self._awaited, set()
        grace = _GATHERING_SECONDS if rules.max_workers or record.starts else rules.join_timeout
        while True:
            reports = self._reports()
            if code := self._signalled(reports):
                return code
            self._let_go(reports, self._leaving(reports))
            absent = [host for host in range(followers.count) if host not in followers.present]
            count, waited = len(self._choose()), time.monotonic() - began
            is_complete = awaited.isdisjoint(absent) or count >= rules.most or waited > grace
            if count >= rules.least and (is_complete if rules.is_elastic else not absent):
                record.short_since = None
                return None
            if not absent:
                raise InputError(f"--min-workers is {rules.least}, and the job has {count}. Give {count} or fewer.")
            if count < rules.least and record.starts and is_complete and not has_saved:
                record.short_since, has_saved = time.time(), True
                if self._save_while_short(count):
                    return 0
                began = time.monotonic()
                continue
            if max(waited, time.time() - (record.short_since or math.inf)) > rules.join_timeout:
                if count >= rules.least and rules.is_elastic:
                    return None
                raise ClusterError(
                    f"{followers.absence(self._names(absent), rules.join_timeout)} --join-timeout waits longer, and a "
                    "lower --min-workers goes on without it."
                )
            if self._elects and record.short_since and waited > 2 * rules.host_timeout:
                raise Resigned(rules.host_timeout / 2)  # Beyond a partition there may be hosts enough.
            if waited > _PATIENCE_SECONDS and not (has_said or has_saved):
                self._group.say(f"waiting up to {rules.join_timeout:g} s for {self._names(absent)}")
                has_said = True
            time.sleep(0.02 if waited < 1 else 0.1)

    def _save_while_short(self, count: int) -> bool:
        """Return whether no training was left, so that the script has run to its end."""
        rules, record = self._rules, self._record
        text = f"{count} worker(s) are left, and --min-workers is {rules.least}."
        record.note(LOSS, text)
        if count and record.has_snapshots:
            before, ending = self._saved, self._attempt(self._choose(), only_saves=True)
            if not ending.code:
                return True
            step = next((own[1] for own in reversed(record.events) if own[2] == SAVE), None)
            reason = ending.text or "the script keeps no checkpoints, and the hosts share no --job-dir."
            text += f" Step {step} is saved." if self._saved > before else f" The state is only in memory: {reason}"
        self._say(f"{text} Waiting up to {rules.join_timeout:g} s for more.")
        return False

    def _attempt(self, places: list[Place], only_saves: bool = False) -> Ending:
        """Start these workers, watch them, and end them."""
        record, rules, followers = self._record, self._rules, self._followers
        hosts = list(dict.fromkeys(host for host, _ in places))
        self._announce(places, hosts) if not only_saves else None
        record.starts, self._places = max(record.starts, followers.starts) + 1, places
        record.is_behind = True
        self._pace.begin()
        self._publish()
        shares = self._shares_folder(hosts)
        addresses = self._order("reserve", places)
        if all(host in addresses for host in hosts):
            ports = {host: iter(own) for host, own in addresses.items()}
            terms = {name: getattr(rules, name) for name in ("may_restart", "is_elastic", "stall_timeout")}
            terms |= {name: getattr(record, name) for name in ("launch", "seed", "compares", "events")}
            terms |= {"start": record.starts - 1, "hosts": [host for host, _ in places], "shares_folder": shares}
            terms["snapshot_every"] = rules.snapshot_every if rules.may_restart else 0
            wishes = {"hands_over": only_saves, "saves": only_saves}
            fence = TRUSTED_SHARE * rules.host_timeout if self._elects else 0
            self._order("start", [next(ports[host]) for host, _ in places], terms, wishes, fence)
        self._step = 0
        ending = self._watch(hosts, only_saves)
        ending = dataclasses.replace(ending, step=ending.step or self._step)
        self._order("end", ending.signal)
        record.is_behind, record.workers = True, []
        return ending

    def _shares_folder(self, hosts: Sequence[int]) -> bool:
        if not (self._elects and self._group.folder):
            return self._rules.is_elastic and self._followers.count == 1
        self._group.folder.flush(self._rules.host_timeout / 4)
        sees = self._order("sees_folder")
        return all(map(sees.get, hosts))

    def _announce(self, places: Sequence[Place], hosts: list[int]) -> None:
        record, count = self._record, len(places)
        known = record.seniority if record.starts else list(range(self._followers.count))
        absent = [host for host in known if host not in self._followers.present]
        joined = [host for host in hosts if host not in known]
        self._new = (self._new & set(hosts)) | (set(joined) if record.step and len(joined) < len(hosts) else set())
        record.seniority, record.workers = hosts, [[self._followers.name(host), 0, "starting"] for host, _ in places]
        if absent and self._rules.is_elastic and (record.starts or count < self._rules.most):
            self._say(f"going on without {self._names(absent)}, with {count} worker(s).")
        if joined and self._rules.is_elastic:
            text = f"{self._names(joined)} join{'s' * (not joined[1:])} at step {record.step}, for {count} worker(s)."
            record.note(JOIN, text)
            self._say(text)
        else:
            record.note(START, f"{count} worker(s) start.")

    def _watch(self, hosts: Sequence[int], only_saves: bool) -> Ending:
        rules, record = self._rules, self._record
        stopped = completed = changed = asked = handed = math.inf
        has_news = False
        while True:
            self._relay(0.02) if has_news else self._relay(0.2, lambda: self._group.has_news)
            reports, now = self._reports(), time.monotonic()
            lost = [host for host in hosts if reports.get(host, {}).get("start") != record.starts - 1]
            own = (status for host in hosts if host not in lost for status in reports[host]["workers"])
            statuses = sorted((Status(**status) for status in own), key=lambda status: status.index)
            failure, is_over = first_failure(statuses), all(status.exited for status in statuses)
            has_news = self._group.has_news or failure is not None or asked <= now
            self._follow(statuses, is_whole=not lost)
            if any(status.handed_over for status in statuses):
                handed = min(handed, now)
                if is_over or now - handed > _CAUSE_SECONDS:
                    return self._handed_over(statuses, reports)
                continue
            if any(status.all_done for status in statuses) or (not lost and all(status.done for status in statuses)):
                completed = min(completed, now)
            if completed <= now:
                if lost or is_over or now - completed > _TEARDOWN_SECONDS or self._signalled(reports):
                    return Ending() if failure is None or failure.code == 1 else _failed(failure, statuses, True)
                continue
            leaving = self._leaving(reports)
            self._let_go(reports, [host for host in leaving if host not in hosts])
            if code := self._signalled(reports):
                signals = next(report["signals"] for report in reports.values() if report["signals"])
                if stopped > now and signals == [signal.SIGTERM] and any(status.saves for status in statuses):
                    stopped = now
                    self._order("terminate")
                has_failed = failure is not None and failure.failed_for > _CAUSE_SECONDS
                is_urgent = stopped > now or signal.SIGINT in signals or now - stopped > STOP_SECONDS
                if is_over or has_failed or is_urgent:
                    number = signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM
                    text = _failed(failure, statuses).text if failure and stopped <= now else ""
                    return Ending(code, text, is_final=True, signal=number)
            elif lost:
                text = f"lost the link to {self._names(lost)}."
                return Ending(1, text, signal=signal.SIGKILL if rules.is_elastic else signal.SIGTERM, cause=LOST)
            elif failure is not None:
                is_plain = rules.may_restart and (failure.kind == KILLED or failure.culprit is not None)
                patience = _CAUSE_SECONDS if failure.kind == CAUSED else _SETTLE_SECONDS
                if is_over or is_plain or failure.failed_for > patience:
                    return _failed(failure, statuses, is_urgent=is_plain)
            elif is_over:
                return Ending()
            elif stall := find_stall(
                statuses, rules.stall_timeout, rules.host_timeout if rules.is_elastic else math.inf
            ):
                return self._stalled(*stall)
            elif leaving := [host for host in leaving if host in hosts]:
                is_urgent = any(reports[host]["signals"] != [signal.SIGTERM] for host in leaving)
                if is_urgent or not any(status.saves for status in statuses) or now - stopped > STOP_SECONDS:
                    return Ending(1, signal=signal.SIGKILL, cause=HANDED_OVER)
                stopped = asked = min(stopped, now)
                self._order("hand_over", leaving, True)
            elif rules.is_elastic and asked > now and not only_saves:
                wanted = self._choose([host for host, report in reports.items() if report["is_loading"]])
                changed = min(changed, now) if set(wanted) != set(self._places) else math.inf
                if now - changed > _SETTLE_SECONDS:
                    self._order("hand_over", [host for host in hosts if host not in dict(wanted)], False)
                    asked, changed = math.inf, now + _PATIENCE_SECONDS

    def _follow(self, statuses: Sequence[Status], is_whole: bool) -> None:
        record = self._record
        self._step = max([self._step, *(status.step for status in statuses)])
        record.has_snapshots |= any(status.has_snapshot for status in statuses)
        for moment, step in (own for status in statuses[:1] for own in status.saved if own[0] > self._saved):
            record.note(SAVE, f"step {step:.0f} is saved.", int(step))
            self._saved = moment
        if is_whole:
            self._pace.follow(statuses, self._places, self._hosts)
            doings = (
                "training" if s.trained and s.stepping else "working" if s.trained else "starting" for s in statuses
            )
            names = (self._followers.name(host) for host, _ in self._places)
            record.workers = list(map(list, zip(names, (status.step for status in statuses), doings, strict=True)))
            if all(status.trained > 2 or (status.trained and status.has_snapshot) for status in statuses):
                self._new = set()

    def _handed_over(self, statuses: Sequence[Status], reports: _Reports) -> Ending:
        if code := self._signalled(reports):
            saved = ", and saved it" * any(own[1] == statuses[0].step for own in statuses[0].saved)
            return Ending(code, f"the job stopped at step {statuses[0].step}{saved}.", is_final=True)
        for status in statuses:
            place = self._places[status.index]
            if status.leaves and not reports[place[0]]["signals"]:
                self._record.dropped.append(list(place))
                self._record.note(LOSS, text := f"{status.name} leaves at step {status.step}, on SIGTERM.")
                self._say(text)
        return Ending(1, signal=signal.SIGKILL, cause=HANDED_OVER)

    def _stalled(self, late: Status, text: str) -> Ending:
        stack = "".join(self._order("stack", late.index).values())
        text += f"\nIts stack, with the latest call first:\n{stack}" if stack else ""
        return Ending(1, f"{late.name} {text}", late.index, signal=signal.SIGKILL)

    def _relay(self, seconds: float, is_over: Callable[[], bool] = lambda: False) -> None:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and not is_over():
            self._group.relay(min(left, 0.1))


def _failed(failure: Status, statuses: Sequence[Status], is_final: bool = False, is_urgent: bool = False) -> Ending:
    if failure.code == Preempted.CODE and "SIGTERM" in failure.text:
        return Ending(failure.code, f"the job {failure.text}")
    is_general = len(statuses) > 1 and all(status.code and status.kind == OWN for status in statuses)
    culprit = None if is_general or failure.kind == CAUSED else failure.index
    is_joint = failure.culprit is not None
    return Ending(
        failure.code,
        failure.text if is_joint else f"{failure.name} {failure.text}",
        failure.culprit if is_joint else culprit,
        is_final,
        signal.SIGKILL if is_urgent else signal.SIGTERM,
        failure.cause,
        is_own=failure.kind == OWN and not is_joint,
        step=failure.step,
        has_trained=all(status.trained > 2 or (status.trained and status.has_snapshot) for status in statuses),
    )
