"""Lead a job: gather its hosts, and start its workers again and again until it ends."""

import dataclasses
import math
import time
from collections.abc import Sequence

from instep.base.errors import ClusterError, InputError
from instep.cluster.launch.followers import Resigned
from instep.cluster.launch.launchers import Launchers
from instep.cluster.launch.pace import Pace
from instep.cluster.launch.record import JOIN, LOSS, START, Place
from instep.cluster.launch.recovery import BAD_INPUT, Ending, Recovery
from instep.cluster.launch.watch import Watch
from instep.cluster.lease import TRUSTED_SHARE

_PATIENCE_SECONDS = 10.0  # before a wait is mentioned
_GATHERING_SECONDS = 3.0  # for more hosts, once there are enough


class Leader:
    def __init__(self, launchers: Launchers) -> None:
        record, rules = self._record, self._rules = launchers.record, launchers.rules
        self._launchers, self._group, self._followers = launchers, launchers.group, launchers.followers
        self._recovery, self._pace = Recovery(record, rules, launchers.say), Pace(record, rules, launchers.say)
        self._places: list[Place] = []
        self._new: set[int] = set()  # hosts that have joined a job under way, and have yet to take a step in it
        self._saved = -1  # the step of the last start's latest checkpoint
        # The hosts of the last start come at once, if they can, to a new leader. The old one has gone.
        self._awaited = set(record.seniority) - {record.leader} if record.starts else set(range(self._followers.count))
        record.leader = self._group.host_index

    def run(self) -> int:
        """Return the job's exit code. It raises Left or Resigned if the job goes on under another leader."""
        while True:
            if (code := self._gather()) is not None:
                return code
            ending = self._attempt(self._launchers.choose())
            if ending.code and (code := self._launchers.signalled(self._launchers.reports())):
                self._launchers.say(ending.text) if ending.text else None
                return code
            verdict = self._recovery.after(ending, self._places, self._launchers.hosts, self._new)
            for host in list(verdict.refused):
                self._refuse(host, ending.text)
            if verdict.code is not None:
                return verdict.code
            self._launchers.relay(verdict.pause, lambda: bool(self._group.signals))

    def _refuse(self, host: int, cause: str) -> None:
        reason = f"With it, {cause}"
        self._launchers.say(f"refusing {self._launchers.names([host])}, since the job had run without it.")
        self._new.discard(host)
        self._launchers.send_away(host, BAD_INPUT, reason)

    def _gather(self) -> int | None:
        """Wait until there are hosts enough. Return an exit code if the job ends meanwhile."""
        followers, rules, record = self._followers, self._rules, self._record
        began, has_said, has_saved = time.monotonic(), False, record.short_since is not None
        awaited, self._awaited = self._awaited, set()
        grace = _GATHERING_SECONDS if rules.max_workers or record.starts else rules.join_timeout
        while True:
            reports = self._launchers.reports()
            if code := self._launchers.signalled(reports):
                return code
            self._launchers.let_go(reports, self._launchers.leaving(reports))
            absent = [host for host in range(followers.count) if host not in followers.present]
            count, waited = len(self._launchers.choose()), time.monotonic() - began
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
                absence = followers.absence(self._launchers.names(absent), rules.join_timeout)
                raise ClusterError(
                    f"{absence} --join-timeout waits longer, and a lower --min-workers goes on without it."
                )
            if self._launchers.elects and record.short_since and waited > 2 * rules.host_timeout:
                raise Resigned(rules.host_timeout / 2)  # Beyond a partition there may be hosts enough.
            if waited > _PATIENCE_SECONDS and not (has_said or has_saved):
                self._group.say(f"waiting up to {rules.join_timeout:g} s for {self._launchers.names(absent)}")
                has_said = True
            time.sleep(0.02 if waited < 1 else 0.1)

    def _save_while_short(self, count: int) -> bool:
        """Return whether no training was left, so that the script has run to its end."""
        rules, record = self._rules, self._record
        text = f"{count} worker(s) are left, and --min-workers is {rules.least}."
        record.note(LOSS, text)
        if count and record.has_snapshots:
            ending = self._attempt(self._launchers.choose(), only_saves=True)
            if not ending.code:
                return True
            reason = ending.text or "the script keeps no checkpoints, and the hosts share no --job-dir."
            text += f" Step {self._saved} is saved." if self._saved >= 0 else f" The state is only in memory: {reason}"
        self._launchers.say(f"{text} Waiting up to {rules.join_timeout:g} s for more.")
        return False

    def _attempt(self, places: list[Place], only_saves: bool = False) -> Ending:
        """Start these workers, watch them, and end them."""
        record, rules, followers = self._record, self._rules, self._followers
        hosts = list(dict.fromkeys(host for host, _ in places))
        self._announce(places, hosts) if not only_saves else None
        record.starts, self._places = max(record.starts, followers.starts) + 1, places
        record.is_behind = True
        self._pace.begin()
        self._launchers.publish()
        shares = self._shares_folder(hosts)
        addresses = self._launchers.order("reserve", places)
        if all(host in addresses for host in hosts):
            ports = {host: iter(own) for host, own in addresses.items()}
            terms = {name: getattr(rules, name) for name in ("may_restart", "is_elastic", "stall_timeout")}
            terms |= {name: getattr(record, name) for name in ("launch", "seed", "compares", "events")}
            terms |= {"start": record.starts - 1, "hosts": [host for host, _ in places], "shares_folder": shares}
            terms["snapshot_every"] = rules.snapshot_every if rules.may_restart else 0
            wishes = {"hands_over": only_saves, "saves": only_saves}
            fence = TRUSTED_SHARE * rules.host_timeout if self._launchers.elects else 0
            self._launchers.order("start", [next(ports[host]) for host, _ in places], terms, wishes, fence)
        ending = (watch := Watch(self._launchers, self._pace, places, only_saves)).run()
        ending = dataclasses.replace(ending, step=ending.step or watch.step)
        self._saved, self._new = int(watch.saved[1]), set() if watch.has_trained else self._new
        self._launchers.order("end", ending.signal)
        record.is_behind, record.workers = True, []
        return ending

    def _shares_folder(self, hosts: Sequence[int]) -> bool:
        if not (self._launchers.elects and self._group.folder):
            return self._rules.is_elastic and self._followers.count == 1
        self._group.folder.flush(self._rules.host_timeout / 4)
        sees = self._launchers.order("sees_folder")
        return all(map(sees.get, hosts))

    def _announce(self, places: Sequence[Place], hosts: list[int]) -> None:
        record, count = self._record, len(places)
        known = record.seniority if record.starts else list(range(self._followers.count))
        absent = [host for host in known if host not in self._followers.present]
        joined = [host for host in hosts if host not in known]
        self._new = (self._new & set(hosts)) | (set(joined) if record.step and len(joined) < len(hosts) else set())
        record.seniority, record.workers = hosts, [[self._followers.name(host), 0, "starting"] for host, _ in places]
        if absent and self._rules.is_elastic and (record.starts or count < self._rules.most):
            self._launchers.say(f"going on without {self._launchers.names(absent)}, with {count} worker(s).")
        if joined and self._rules.is_elastic:
            verb = "join" if joined[1:] else "joins"
            text = f"{self._launchers.names(joined)} {verb} at step {record.step}, for {count} worker(s)."
            record.note(JOIN, text)
            self._launchers.say(text)
        else:
            record.note(START, f"{count} worker(s) start.")
