"""Find the launcher that leads a job of several hosts, or become it."""

import contextlib
import dataclasses
import itertools
import signal
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from instep.base.errors import ClusterError, InputError
from instep.cluster import keys, transport
from instep.cluster.launch.followers import Dismissed, Followers, Resigned, follow, greeting_of
from instep.cluster.launch.group import Group
from instep.cluster.launch.hosts import Hosts
from instep.cluster.launch.launchers import Launchers, Left
from instep.cluster.launch.leader import Leader
from instep.cluster.launch.ray_hosts import RayHosts
from instep.cluster.launch.record import LOSS, Record
from instep.cluster.launch.recovery import BAD_INPUT
from instep.cluster.launch.supervision import Supervision

_SENIORITY_SECONDS = 3.0  # in which only the hosts of a job may take the place of its leader
_AGAIN = "It waits for another host to begin a new one. To begin one here, delete job.json in the job's folder."


def lead(group: Group, followers: Followers | RayHosts, rules: Supervision, record: Record, elects: bool) -> int:
    """Return this launcher's exit code, or raise Resigned."""
    code: int | None = 1
    pause, folder = 0.0, group.folder
    try:
        code = own_code = Leader(Launchers(group, followers, rules, record, elects)).run()
    except (InputError, ClusterError) as error:
        followers.order("say", str(error))
        code = own_code = BAD_INPUT if isinstance(error, InputError) else 1
    except Left as left:
        code, own_code = None, left.code
    except Resigned as resigned:
        code, pause = None, resigned.pause
        raise
    finally:
        record.code, record.updated = code, time.time()
        if elects and folder:
            folder.publish(record)
            folder.flush(rules.host_timeout)
            folder.release()
        elif folder and rules.is_elastic and code:
            folder.write(record) if folder.saves.is_dir() else None  # A rerun needs its seed.
        if folder and rules.is_elastic and code == 0:
            folder.tidy(keeps_record=elects)
        followers.dismiss(code, pause)
    return own_code


class Candidate:
    """The first host leads a job that is not elastic. Any may lead one that is, once it has seen the job's folder."""

    def __init__(self, group: Group, hosts: Hosts, rules: Supervision, blank: Record) -> None:
        self._group, self._hosts, self._rules, self._blank = group, hosts, rules, blank
        self._folder = group.folder if rules.is_elastic else None
        self._abstains_until = 0.0
        self._launch: str | None = None  # that of the job which this launcher has seen running

    def run(self) -> int:
        """Return this launcher's exit code."""
        group, hosts, rules = self._group, self._hosts, self._rules
        try:
            self._folder.check() if self._folder and (rules.job_dir or not hosts.index) else None
        except InputError as error:
            if rules.job_dir:
                raise
            group.say(f"{error} Without one, the job cannot outlive this host.")
            own = Followers(group, hosts, self._blank.marks, rules.host_timeout)
            return lead(group, own, rules, self._blank, elects=False)
        return self._follow_or_lead()

    def _follow_or_lead(self) -> int:
        group, hosts, rules, began = self._group, self._hosts, self._rules, time.monotonic()
        deadline = began + rules.join_timeout
        others = itertools.cycle([index for index in range(len(hosts.addresses)) if index != hosts.index])
        turns = itertools.count()
        while True:
            turn = next(turns)
            found = self._folder.read() if self._folder else None
            if found and found.code is None:
                self._launch = found.launch
            elif found and found.code is not None and found.launch == self._launch:
                group.say(f"the job has ended without this host, with exit code {found.code}.")
                return found.code
            if self._is_late(found) and not turn:
                group.say(f"the last job here has ended well without this host. {_AGAIN}")
            if self._is_late(found) and time.monotonic() > deadline:
                return 0
            if group.signals:
                group.say(f"leaving on {signal.Signals(group.signals[0]).name}, without a link to a leader.")
                return 128 + group.signals[0]
            leader = found.leader if found and found.code is None else 0
            leader = (
                next(others) if self._folder and (leader == hosts.index or (turn % 4 == 3 and not found)) else leader
            )
            try:
                if (followers := self._try_lead(found, began)) is not None:
                    return lead(group, followers, rules, self._record_from(found), elects=True)
                if time.monotonic() > deadline:
                    raise ClusterError(self._no_answer(leader))
                if not self._follow(leader):
                    time.sleep(self._folder.pause if self._folder else 0.2)
                    continue
                group.say(f"lost the link to {hosts.name(leader)}. Trying again for {rules.join_timeout:g} s.")
            except Dismissed as dismissed:
                return dismissed.code
            except Resigned as resigned:
                self._abstains_until = time.monotonic() + resigned.pause
            deadline = time.monotonic() + rules.join_timeout

    def _is_late(self, found: Record | None) -> bool:
        """Whether this may be a host that has come back after the end, and would run the job again by itself."""
        has_ended_well = found is not None and found.code == 0 and found.marks == self._blank.marks
        return found is not None and has_ended_well and self._hosts.index not in found.seniority

    def _follow(self, leader: int) -> bool:
        group, hosts, rules = self._group, self._hosts, self._rules
        seconds = rules.host_timeout / 4 if self._folder else rules.host_timeout
        greeting = greeting_of(group, self._blank.marks)
        wire = transport.dial(hosts.address(leader), hosts.addresses, keys.job_key(), greeting, seconds)
        # A leader that is waiting for another host takes that long to answer.
        return wire is not None and follow(group, wire, hosts.name(leader), 2 * rules.host_timeout)

    def _try_lead(self, found: Record | None, began: float) -> Followers | None:
        group, hosts, rules, now = self._group, self._hosts, self._rules, time.monotonic()
        if self._folder is None or now < self._abstains_until or self._is_late(found):
            return None
        is_under_way = found is not None and found.code is None
        if is_under_way and group.record is None and now - began < _SENIORITY_SECONDS:
            return None
        # Where the hosts do not share the folder, only one may begin a job in it.
        if not self._folder.try_lead(may_be_first=found is not None or bool(rules.job_dir) or not hosts.index):
            return None
        try:
            followers = Followers(group, hosts, self._blank.marks, rules.host_timeout)
        except InputError:
            self._folder.release()
            if not is_under_way:
                raise
            self._abstains_until = now + rules.host_timeout  # The last leader may have had this address.
            return None
        if rules.job_dir and found is None and (rivals := _listening(hosts)):
            followers.dismiss(BAD_INPUT)
            self._folder.release()
            raise InputError(
                f"{hosts.name(rivals[0])} leads a job on port {hosts.address(0).port}, and {self._folder.path} shows "
                "nothing of it. Give a --job-dir that all hosts share, or for another job another port in --hosts."
            )
        return followers

    def _record_from(self, found: Record | None) -> Record:
        """Go on with the job under way. One that follows a failed job draws alike, and so finds what that has saved."""
        group, blank = self._group, self._blank
        found = (self._folder.read() if self._folder else None) or found
        known = [own for own in (group.record, found) if own and own.marks == blank.marks]
        latest = max(known, key=lambda own: (own.launch == self._launch, own.starts, own.updated), default=None)
        if latest is None or latest.code is not None:
            record = dataclasses.replace(blank, seed=latest.seed) if latest and latest.code else blank
        else:
            record, latest.workers = latest, []
            if group.record is None:  # All its launchers have gone, and this is a new run.
                record.restarts, record.short_since, record.dropped, record.has_snapshots = 0, None, [], False
            elif record.leader != group.host_index and not record.short_since:
                record.note(LOSS, text := f"{self._hosts.name(group.host_index)} takes the lead.")
                group.say(text)
        record.is_behind, self._launch = True, record.launch
        group.note(record.as_text())
        return record

    def _no_answer(self, leader: int) -> str:
        port, seconds = self._hosts.address(0).port, self._rules.join_timeout
        anyone = " With a --job-dir that all hosts share, any of them can lead." * (self._folder is not None)
        return (
            f"The launcher of {self._hosts.name(leader)} did not answer on port {port} within {seconds:g} s. "
            f"Start instep launch there with the same --hosts, open that port, or raise --join-timeout.{anyone}"
        )


def _listening(hosts: Hosts) -> Sequence[int]:
    """The other hosts on which a holder of the key leads a job."""

    def answers(index: int) -> bool:
        with contextlib.suppress(InputError):
            if wire := transport.dial(hosts.address(index), hosts.addresses, keys.job_key(), None, 1.0):
                wire.close()
                return True
        return False

    others = [n for n in range(len(hosts.addresses)) if hosts.address(n) != hosts.address(hosts.index)]
    with ThreadPoolExecutor(32) as pool:
        return list(itertools.compress(others, pool.map(answers, others)))
