"""`instep.Checkpoint`."""

import os
import weakref
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError, Preempted
from instep.base.storage import AnyPath
from instep.checkpoint.kinds import contents_of
from instep.checkpoint.manager import CheckpointManager
from instep.checkpoint.settings import Settings
from instep.cluster import job, progress
from instep.cluster.preemption import StopWatch
from instep.state.superseded import is_superseded

_settings = Settings()  # A script may make a new Checkpoint for each save.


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
    _watch: StopWatch | None
    _pinned: set[str]  # the items that were last set as attributes, and so may be old on purpose

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = 3, **state: Any) -> None:
        if taken := [name for name in state if hasattr(Checkpoint, name) or name.startswith("_")]:
            raise InputError(f"{taken[0]} cannot name a part of the state, since it is Checkpoint's own. Use another.")
        vars(self).update(
            _manager=CheckpointManager(directory, keep, _settings), _state=state, _watch=None, _pinned=set()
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

        From the first call until `close`, SIGTERM makes a call save at once and raise `instep.Preempted`.

        Args:
            step: The number that `restore` returns. It may not go back.
            every: Save only if this divides `step`. Called like that at each step, it answers SIGTERM promptly.
            **state: New values of items that do not change in place, such as the pytrees that a step returns.
        """
        for name, value in state.items():
            setattr(self, name, value)
            self._pinned.discard(name)
        step, every = whole_number("step", step, 0), whole_number("every", every, 1)
        if step % every == 0 or self._watch is None:
            workers = self._manager.workers_for(f"the checkpoint of step {step}")
        if self._watch is None:
            vars(self)["_watch"] = watch = StopWatch(workers)
            weakref.finalize(self, watch.close).atexit = False
        assert self._watch is not None
        if step % every == 0:
            self._watch.workers = workers
        elif not self._watch.is_time_to_meet():
            return
        self._refuse_stale_state()
        must_stop, _ = self._watch.meet(f"step {step} of a loop that saves checkpoints")
        if must_stop:
            self._manager.save_and_wait(step, self._state, self._watch.workers)
            self._close(has_answered=True)
            raise Preempted(step, self.directory)
        if step % every == 0:
            self._manager.save(step, self._state, self._watch.workers)

    def restore(self, step: int | None = None, *, accept_data_change: bool = False) -> int | None:
        """Restore the newest checkpoint that is whole and finite. Return its step, or None if there is none.

        Args:
            step: Restore this one, finite or not.
            accept_data_change: Go on although a dataset is not the one that was saved.
        """
        step = None if step is None else whole_number("step", step, 0)
        workers = self._manager.workers_for("a restore")
        restoration = self._manager.restore(self._state, workers, step, accepts_change=accept_data_change)
        return None if restoration is None else restoration.step

    def wait(self) -> None:
        """Return when the latest save is on the disk, or raise its error."""
        self._manager.wait(self._manager.workers_for("a wait for a checkpoint"))

    def close(self) -> None:
        """`wait`, give SIGTERM its usual effect again, and let another job save in the folder."""
        try:
            self.wait()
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

    def _close(self, has_answered: bool = False) -> None:
        watch, vars(self)["_watch"] = self._watch, None
        self._manager.folder.release()
        progress.pause_steps()
        if watch is not None:
            watch.close(has_answered)
