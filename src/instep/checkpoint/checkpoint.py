"""`instep.Checkpoint`."""

import os
import sys
import weakref
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import HandedOver, InputError, Preempted
from instep.base.storage import AnyPath
from instep.checkpoint.kinds import contents_of
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.safeguard import Safeguard
from instep.checkpoint.settings import Settings
from instep.checkpoint.snapshots import finding, taking
from instep.cluster import job, progress, supervised
from instep.cluster.process_group import ProcessGroup
from instep.data.position import Resumable
from instep.state.superseded import is_superseded

_settings = Settings()  # A script may make a new Checkpoint for each save.
# By folder, where the program has asked for the newest step, and so would go on from a snapshot: the one that it got.
_resumed: dict[AnyPath, finding.Snapshot | None] = {}


class Checkpoint:
    """Save the state of a training loop in a folder, and restore it on any strategy and any number of workers.

    Every worker makes the same calls. The global random generators are saved too. Each item of `state` is also an
    attribute, through which one that cannot change in place is replaced and read.

    Args:
        directory: A folder that all workers share, or one in a bucket: s3://... or gs://...
        keep: How many of the newest checkpoints to keep. None keeps all.
        **state: Models, layers, optimizers, metrics and variables; datasets and their iterators; arrays, numbers and
            text; objects with `get_state()` and `set_state(state)`; and dicts, lists, dataclasses and other
            pytrees of those.
    """

    _manager: CheckpointManager
    _state: dict[str, Any]
    _guard: Safeguard | None
    _pinned: set[str]  # the items that were last set as attributes, and so may be old on purpose

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3, **state: Any) -> None:
        if taken := [name for name in state if hasattr(Checkpoint, name) or name.startswith("_")]:
            raise InputError(f"{taken[0]} cannot name a part of the state, since it is Checkpoint's own. Use another.")
        vars(self).update(
            _manager=CheckpointManager(directory, keep, _settings), _state=state, _guard=None, _pinned=set()
        )
        _settings.note_untrained(state)

    @property
    def directory(self) -> AnyPath:
        """The folder."""
        return self._manager.folder.path

    @property
    def steps(self) -> list[int]:
        """The steps that are on the disk, oldest first."""
        self._manager.finish_own_part()
        return sorted({entry.step for entry in self._manager.folder.entries()})

    def save(self, step: int, every: int = 1, **state: Any) -> None:
        """Copy the state, and write it in the background. An error in the writing is raised by the next call.

        From the first call until `close`, SIGTERM makes a call save at once and raise `instep.Preempted`. In an
        elastic job, the calls after `restore()` also take snapshots in memory.

        Args:
            step: The number that `restore` returns. It may not go back.
            every: Save only if this divides `step`. Called like that at each step, a failure costs one at most.
            **state: New values of items that do not change in place, such as the pytrees that a step returns.
        """
        for name, value in state.items():
            setattr(self, name, value)
            self._pinned.discard(name)
        step, every = whole_number("step", step, 0), whole_number("every", every, 1)
        if (is_due := step % every == 0) or self._guard is None:
            workers = self._manager.workers_for(f"the checkpoint of step {step}")
        guard = self._guard or self._open(workers)
        if is_due:
            guard.watch.workers = workers
        elif not guard.is_time_to_meet():
            return
        self._refuse_stale_state()
        try:
            with guard.watch.workers.joint_work():
                place = f"step {step} of a loop that saves checkpoints"
                saves, _ = guard.meet(place, step, lambda: self._state, is_due)
        except (Preempted, HandedOver):
            self._close()
            raise
        if saves:
            self._manager.save(step, self._state, guard.watch.workers)

    def restore(self, step: int | None = None, *, accept_data_change: bool = False) -> int | None:
        """Restore the newest checkpoint that is whole and finite. Return its step, or None if there is none.

        Args:
            step: Restore this one, finite or not.
            accept_data_change: Go on although a dataset is not the one that was saved.
        """
        step = None if step is None else whole_number("step", step, 0)
        workers = self._manager.workers_for("a restore")
        is_first = step is None and self.directory not in _resumed and workers.count == job.workers().count
        snapshot = None
        if is_first and taking.are_taken(workers):
            with workers.joint_work():
                snapshot = finding.newest(workers.gather("a restore", str(self.directory))[0], workers)
        restoration = self._manager.restore(
            self._state, workers, step, accepts_change=accept_data_change, snapshot=snapshot
        )
        if is_first and supervised.terms.may_restart:
            _resumed[self.directory] = restoration.snapshot if restoration else None
            progress.resume_at(restoration.step if restoration else 0)
        if restoration is None:
            return None
        if restoration.snapshot and workers.is_chief:
            print(f"instep: resuming from step {restoration.step} in memory", file=sys.stderr)
        if self._manager.owes_save(restoration, workers):
            self._manager.save_and_wait(restoration.step, self._state, workers)
        return restoration.step

    def wait(self) -> None:
        """Return when the latest save is on the disk, or raise its error."""
        self._manager.wait(self._manager.workers_for("a wait for a checkpoint"))

    def close(self) -> None:
        """`wait`, give SIGTERM its usual effect again, and let another job save in the folder."""
        try:
            self.wait()
            if self._guard and self._guard.snapshots:
                self._guard.snapshots.clear()
            if job.workers().is_chief:
                self._manager.folder.tidy()
        finally:
            self._close()

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._manager.abandon()
            self._close()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._state:
            raise AttributeError(f"The checkpoint's state has no {name!r}.")
        return self._state[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._state:
            raise AttributeError(
                f"The checkpoint's state has no {name!r}. Name it in Checkpoint(directory, {name}=...)."
            )
        self._state[name] = value
        self._pinned.add(name)

    def _refuse_stale_state(self) -> None:
        for name in sorted(self._state.keys() - self._pinned):
            if any(map(is_superseded, contents_of(self._state[name]))):
                raise InputError(
                    f"A step has returned new values of {name}, and this checkpoint would save the old ones. Give it "
                    f"the new ones, as in checkpoint.save(step, {name}={name}). If the old ones are meant, as the best "
                    f"so far may be, set checkpoint.{name} to them."
                )

    def _open(self, workers: ProcessGroup) -> Safeguard:
        vars(self)["_guard"] = guard = Safeguard(self._manager, workers)
        weakref.finalize(self, guard.close).atexit = False
        # A loop that counts its place in the data from the step may rely on going on from a multiple of `every`.
        has_position = any(isinstance(own, Resumable) for own in contents_of(self._state))
        is_wanted = has_position or supervised.terms.is_elastic or supervised.terms.snapshot_every
        if self.directory in _resumed and is_wanted:
            guard.keep_snapshots(workers.gather("the first save", str(self.directory))[0], _resumed[self.directory])
        if guard.snapshots is not None:
            guard.snapshots.is_watched = True
        return guard

    def _close(self) -> None:
        guard, vars(self)["_guard"] = self._guard, None
        self._manager.folder.release()
        progress.pause_steps()
        if guard is not None:
            guard.close()
