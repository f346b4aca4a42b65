"""Watch one start of the workers, until they end or must make way for others."""

import math
import signal
import time
from collections.abc import Sequence

from instep.base.errors import Preempted
from instep.cluster.launch.launchers import Launchers, Reports
from instep.cluster.launch.pace import Pace
from instep.cluster.launch.record import LOSS, SAVE, Place
from instep.cluster.launch.recovery import HANDED_OVER, LOST, Ending
from instep.cluster.launch.status import CAUSED, KILLED, OWN, Status, find_stall, first_failure
from instep.cluster.preemption import STOP_SECONDS

_SETTLE_SECONDS = 0.5  # for the failures of one cause to come in, or the hosts that come together
_CAUSE_SECONDS = 3.0  # for the cause to follow a failure that it caused
_TEARDOWN_SECONDS = 15.0  # for a process whose work is done
_ASKING_SECONDS = 10.0  # between two requests to make way for other workers


class Watch:
    """Workers that have been started only to save are not asked to make way."""

    def __init__(self, launchers: Launchers, pace: Pace, places: Sequence[Place], only_saves: bool) -> None:
        self._launchers, self._pace, self._places, self._only_saves = launchers, pace, places, only_saves
        self._rules, self._record = launchers.rules, launchers.record
        self._hosts = list(dict.fromkeys(host for host, _ in places))
        self.step = 0  # the furthest
        self.has_trained = False  # whether all workers have finished a step
        self.saved: Sequence[float] = 0.0, -1  # the time and the step of their latest checkpoint
        # Since when the workers are asked to stop, are done, have handed over, or are not the ones that are wanted.
        self._stopped = self._completed = self._handed = self._changed = math.inf
        self._asked, self._is_terminated = -math.inf, False

    def run(self) -> Ending:
        launchers, is_eager = self._launchers, False
        while True:
            launchers.relay(0.02) if is_eager else launchers.relay(0.2, lambda: launchers.group.has_news)
            reports = launchers.reports()
            lost = [host for host in self._hosts if reports.get(host, {}).get("start") != self._record.starts - 1]
            own = (status for host in self._hosts if host not in lost for status in reports[host]["workers"])
            statuses = sorted((Status(**status) for status in own), key=lambda status: status.index)
            is_eager = launchers.group.has_news or any(status.code for status in statuses) or self._stopped < math.inf
            self._follow(statuses, is_whole=not lost)
            if ending := self._ending(statuses, reports, lost, time.monotonic()):
                return ending

    def _ending(self, statuses: Sequence[Status], reports: Reports, lost: Sequence[int], now: float) -> Ending | None:
        launchers, rules = self._launchers, self._rules
        failure, is_over = first_failure(statuses), all(status.exited for status in statuses)
        if any(status.handed_over for status in statuses):
            self._handed = min(self._handed, now)
            return self._handed_over(statuses, reports) if is_over or now - self._handed > _CAUSE_SECONDS else None
        if any(status.all_done for status in statuses) or (not lost and all(status.done for status in statuses)):
            self._completed = min(self._completed, now)
        if self._completed <= now:
            if lost or is_over or now - self._completed > _TEARDOWN_SECONDS or launchers.signalled(reports):
                return Ending() if failure is None or failure.code == 1 else self._failed(failure, statuses, True)
            return None
        leaving = launchers.leaving(reports)
        launchers.let_go(reports, [host for host in leaving if host not in self._hosts])
        if code := launchers.signalled(reports):
            return self._stop(code, statuses, reports, now)
        if lost:
            text = f"lost the link to {launchers.names(lost)}."
            return Ending(1, text, signal=signal.SIGKILL if rules.is_elastic else signal.SIGTERM, cause=LOST)
        if failure is not None:
            is_plain = rules.may_restart and (failure.kind == KILLED or failure.culprit is not None)
            is_settled = failure.failed_for > (_CAUSE_SECONDS if failure.kind == CAUSED else _SETTLE_SECONDS)
            return self._failed(failure, statuses, is_urgent=is_plain) if is_over or is_plain or is_settled else None
        if is_over:
            return Ending()
        if stall := find_stall(statuses, rules.stall_timeout, rules.host_timeout if rules.is_elastic else math.inf):
            return self._stalled(*stall)
        if leaving := [host for host in leaving if host in self._hosts]:
            return self._make_leave(leaving, statuses, reports, now)
        if rules.is_elastic and not self._only_saves:
            self._make_way(reports, now)
        return None

    def _stop(self, code: int, statuses: Sequence[Status], reports: Reports, now: float) -> Ending | None:
        """A signal ends the whole job. Workers that can save get the time to."""
        signals, failure = next(own["signals"] for own in reports.values() if own["signals"]), first_failure(statuses)
        if not self._is_terminated and signals == [signal.SIGTERM] and any(status.saves for status in statuses):
            self._stopped, self._is_terminated = min(self._stopped, now), True
            self._launchers.order("terminate")
        has_failed = failure is not None and failure.failed_for > _CAUSE_SECONDS
        is_urgent = not self._is_terminated or signal.SIGINT in signals or now - self._stopped > STOP_SECONDS
        if not (all(status.exited for status in statuses) or has_failed or is_urgent):
            return None
        text = self._failed(failure, statuses).text if failure and self._is_terminated else ""
        return Ending(code, text, is_final=True, signal=signal.SIGINT if signal.SIGINT in signals else signal.SIGTERM)

    def _make_leave(
        self, leaving: Sequence[int], statuses: Sequence[Status], reports: Reports, now: float
    ) -> Ending | None:
        """Some hosts have had a signal. After SIGTERM, workers that can hand over get the time to."""
        is_urgent = any(reports[host]["signals"] != [signal.SIGTERM] for host in leaving)
        can_hand_over = self._stopped <= now or any(status.saves for status in statuses)
        if is_urgent or not can_hand_over or now - self._stopped > STOP_SECONDS:
            return Ending(1, signal=signal.SIGKILL, cause=HANDED_OVER)
        self._stopped = min(self._stopped, now)
        self._launchers.order("hand_over", leaving, True)
        return None

    def _make_way(self, reports: Reports, now: float) -> None:
        """Ask for a handover if other workers should run. A host that joins first loads its libraries."""
        wanted = self._launchers.choose([host for host, report in reports.items() if report["is_loading"]])
        self._changed = min(self._changed, now) if set(wanted) != set(self._places) else math.inf
        if now - self._changed > _SETTLE_SECONDS and now - self._asked > _ASKING_SECONDS:
            self._launchers.order("hand_over", [host for host in self._hosts if host not in dict(wanted)], False)
            self._asked = now

    def _follow(self, statuses: Sequence[Status], is_whole: bool) -> None:
        record = self._record
        self.step = max([self.step, *(status.step for status in statuses)])
        record.has_snapshots |= any(status.has_snapshot for status in statuses)
        for saved in (own for status in statuses[:1] for own in status.saved if own[0] > self.saved[0]):
            record.note(SAVE, f"step {saved[1]:.0f} is saved.", int(saved[1]))
            self.saved = saved
        if is_whole:
            self._pace.follow(statuses, self._places, self._launchers.hosts)
            names = (self._launchers.followers.name(host) for host, _ in self._places)
            record.workers = [[name, own.step, _doing(own)] for name, own in zip(names, statuses, strict=True)]
            self.has_trained |= all(own.trained > 2 or (own.trained and own.has_snapshot) for own in statuses)

    def _handed_over(self, statuses: Sequence[Status], reports: Reports) -> Ending:
        if code := self._launchers.signalled(reports):
            saved = ", and saved it" * (self.saved[1] == self.step)
            return Ending(code, f"the job stopped at step {self.step}{saved}.", is_final=True)
        for status in statuses:
            place = self._places[status.index]
            if status.leaves and not reports[place[0]]["signals"]:
                self._record.dropped.append(list(place))
                self._record.note(LOSS, text := f"{status.name} leaves at step {status.step}, on SIGTERM.")
                self._launchers.say(text)
        return Ending(1, signal=signal.SIGKILL, cause=HANDED_OVER)

    def _stalled(self, late: Status, text: str) -> Ending:
        stack = "".join(self._launchers.order("stack", late.index).values())
        text += f"\nIts stack, with the latest call first:\n{stack}" if stack else ""
        return Ending(1, f"{late.name} {text}", late.index, signal=signal.SIGKILL)

    @staticmethod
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
        )


def _doing(status: Status) -> str:
    return "starting" if not status.trained else "training" if status.stepping else "working"
