"""The meetings of a training loop's workers between steps, at which they take snapshots and decide to stop."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from instep.base.errors import HandedOver, InputError, PeerError, Preempted
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.snapshots import finding, taking
from instep.cluster import supervised
from instep.cluster.preemption import StopWatch
from instep.cluster.process_group import ProcessGroup
from instep.cluster.stragglers import Stragglers

_SIGNAL_SECONDS = 0.2  # for a signal that is meant for all workers to reach them
_State = Callable[[], dict[str, Any]]


class _Verdict(NamedTuple):
    """What the workers' signals and their launchers' wishes come to."""

    leavers: list[int]
    must_save: bool
    stops: bool
    hands_over: bool  # If it stops, other workers go on.


class Safeguard:
    """That of `fit` or of a `Checkpoint`. Until it is closed it `catches` SIGTERM."""

    def __init__(self, manager: CheckpointManager, workers: ProcessGroup, catches: bool = True) -> None:
        self.manager, self.watch = manager, StopWatch(workers, catches)
        self.snapshots: taking.Snapshots | None = None
        self.may_save = True
        self.resumes = False  # whether the program would go on from here if it were started again
        self._stragglers = Stragglers(workers) if workers.count > 1 and supervised.terms.may_restart else None
        self._workers, self._is_due, self._has_answered = workers, False, False

    def keep_snapshots(self, topic: str, found: finding.Snapshot | None) -> None:
        """From now on, if the launcher holds any. The state has been restored from the one that was `found`."""
        self.resumes = True
        if taking.are_taken(self._workers):
            self.snapshots = taking.Snapshots(topic, self._workers, self.manager.settings)
            self.snapshots.saved = found.manifest["saved"] if found else None

    def is_time_to_meet(self) -> bool:
        """Count a step."""
        self._is_due = self.snapshots is not None and self.snapshots.is_due()
        return self.watch.is_time_to_meet() or self._is_due

    def meet(
        self, place: str, step: int, state: _State, is_due: bool, reasons: Sequence[bool] = (), is_last: bool = False
    ) -> tuple[bool, Sequence[bool]]:
        """Return whether the caller is to save, and the chief's further `reasons` to. Or else save here, and raise.

        A snapshot comes before each checkpoint, so that none holds a corrupt weight. At the meeting that `is_last` in
        its loop there is always one, and only a signal stops the program.
        """
        workers, wishes = self.watch.workers, supervised.wishes
        snapshots = self.snapshots if self._is_whole and self.snapshots and self.snapshots.has_room else None
        is_offered, self._is_due = snapshots is not None and (self._is_due or is_due or is_last), False
        offer = snapshots.prepare(state()) if snapshots and is_offered else None
        own = [offer, reasons, [wishes.hands_over, wishes.saves, wishes.leaves], Stragglers.own_times()]
        signals, notes = self.watch.meet(place, own)
        offers, (reasons, *_), wanted, times = zip(*notes, strict=True)
        if self._stragglers and self._is_whole:
            self._stragglers.hear(times)
        verdict = self._decide(place, signals, wanted, is_last)
        saves, is_kept = self.may_save and (is_due or verdict.must_save or any(reasons)), False
        if snapshots and (is_offered or saves or verdict.stops):
            offers = offers if is_offered else tuple(workers.gather(place, snapshots.prepare(state())))
            snapshots.saved = step if saves else snapshots.saved
            is_kept = snapshots.commit(offers, step, verdict.leavers)
        if not (verdict.stops and (verdict.must_save or is_kept or self.may_save)):
            return saves, reasons
        self._has_answered, saves = True, saves or (self.may_save and not is_kept)
        if verdict.hands_over:
            self._hand_over(step, state if saves else None, is_kept)
        if saves:
            self.manager.save_and_wait(step, state(), workers)
        raise Preempted(step, self.manager.folder.path if saves else None)

    def close(self) -> None:
        """Give the signal back."""
        if self.snapshots is not None:
            self.snapshots.close()
        self.watch.close(self._has_answered)

    @property
    def _is_whole(self) -> bool:
        """Whether these are all the workers that the launchers have started."""
        return self.watch.workers.count == len(supervised.terms.hosts)

    def _decide(self, place: str, signals: Sequence[bool], wishes: Sequence[Any], is_last: bool) -> _Verdict:
        hands_over, wants_save, leaves = zip(*wishes, strict=True)
        may_go_on = self._is_whole and supervised.terms.is_elastic
        if may_go_on and any(signals) and not all(signals):
            time.sleep(_SIGNAL_SECONDS)
            signals = self.watch.workers.gather(place, self.watch.has_signal)
        must_save = any(signals) or (self._is_whole and any(wants_save))
        is_asked = self._is_whole and not is_last and (must_save or (any(hands_over) and self.resumes))
        leavers = [rank for rank, has_signal in enumerate(signals) if has_signal or leaves[rank]]
        others_go_on = not any(signals) or (may_go_on and not all(signals))
        return _Verdict(leavers, must_save, any(signals) or is_asked, others_go_on)

    def _hand_over(self, step: int, state: _State | None, is_kept: bool) -> NoReturn:
        workers = self.watch.workers
        workers.gather("a handover")  # The launcher ends all workers once it hears from one.
        try:
            self.manager.save_and_wait(step, state(), workers) if state else self.manager.wait(workers)
        except (InputError, PeerError) as error:
            if not is_kept:
                raise
            if isinstance(error, InputError):
                print(f"instep: {error}", file=sys.stderr)
        supervised.tell(handed_over=True, leaves=self.watch.has_signal)
        raise HandedOver(Preempted.CODE)
