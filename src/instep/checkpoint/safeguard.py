"""The meetings of a training loop's workers between steps, at which they take snapshots and decide to stop."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from instep.base.errors import HandedOver, InputError, PeerError, Preempted
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.snapshots import finding, taking
from instep.cluster import supervised
from instep.cluster.preemption import StopWatch
from instep.cluster.process_group import ProcessGroup
from instep.cluster.stragglers import Stragglers

_SIGNAL_SECONDS = 0.2  # for a signal that is meant for all workers to reach them
_State = Callable[[], dict[str, Any]]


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
        is_whole = workers.count == len(supervised.terms.hosts)
        snapshots = self.snapshots if is_whole and self.snapshots and self.snapshots.has_room else None
        offer = snapshots.prepare(state()) if snapshots and (self._is_due or is_due or is_last) else False
        own = [offer, reasons, wishes.hands_over, wishes.saves, wishes.leaves, Stragglers.own_times()]
        signals, notes = self.watch.meet(place, own)
        offers, (reasons, *_), hands_over, wants_save, leaves, times = zip(*notes, strict=True)
        if self._stragglers and is_whole:
            self._stragglers.hear(times)
        may_go_on = is_whole and supervised.terms.is_elastic
        if may_go_on and any(signals) and not all(signals):
            time.sleep(_SIGNAL_SECONDS)
            signals = workers.gather(place, self.watch.has_signal)
        must_save = any(signals) or (is_whole and any(wants_save))
        stops = any(signals) or (is_whole and not is_last and (must_save or (any(hands_over) and self.resumes)))
        saves, is_kept, self._is_due = self.may_save and (is_due or must_save or any(reasons)), False, False
        if snapshots and (offer is not False or saves or stops):
            offers = offers if offer is not False else tuple(workers.gather(place, snapshots.prepare(state())))
            snapshots.saved = step if saves else snapshots.saved
            is_kept = snapshots.commit(offers, step, [n for n in range(workers.count) if signals[n] or leaves[n]])
        if not (stops and (must_save or is_kept or self.may_save)):
            return saves, reasons
        self._has_answered, saves = True, saves or (self.may_save and not is_kept)
        if not any(signals) or (may_go_on and not all(signals)):
            self._hand_over(step, state if saves else None, is_kept)
        if saves:
            self.manager.save_and_wait(step, state(), workers)
        raise Preempted(step, self.manager.folder.path if saves else None)

    def close(self) -> None:
        """Give the signal back."""
        if self.snapshots is not None:
            self.snapshots.close()
        self.watch.close(self._has_answered)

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
