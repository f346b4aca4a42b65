"""The workers' joint saves and restores in one folder."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from instep.base.adapters import keras_state
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.base.storage import AnyPath
from instep.checkpoint import arrays, divergence, fetching, manifest, saving, sharing
from instep.checkpoint.capture import Capture
from instep.checkpoint.folder import open_folder
from instep.checkpoint.restoring import Restoration
from instep.checkpoint.settings import Settings
from instep.checkpoint.snapshots.finding import Snapshot
from instep.cluster import job, progress
from instep.cluster.process_group import ProcessGroup
from instep.data.witness import OtherData
from instep.state.sharding import requests


class CheckpointManager:
    def __init__(self, directory: str | os.PathLike[str], keep: int | None, settings: Settings | None = None) -> None:
        self.folder, self._name = open_folder(directory), os.fspath(directory)
        self._keep = None if keep is None else whole_number("keep", keep, 1)
        self.settings = settings or Settings()
        self._step: int | None = None  # the latest that was saved or restored
        self._tried_by, self._is_posix = 0, False  # so many workers have seen the folder

    def workers_for(self, place: str) -> ProcessGroup:
        """The job's workers, or this one alone if the others are doing something else."""
        if keras_state.current_scope() is not None:
            raise RuntimeError("A checkpoint cannot be used inside strategy.run or instep.function. Do that outside.")
        workers = job.workers()
        return workers if workers.all_came(f"{place} in {self._name}") else ProcessGroup()

    def claim(self, workers: ProcessGroup) -> None:
        """Find out now whether a save could work."""
        with workers.joint_work():
            self._is_posix, self._tried_by = saving.try_out(self.folder, workers), workers.count

    def save(self, step: int, state: dict[str, Any], workers: ProcessGroup) -> None:
        """Begin a save, once the one before has ended."""
        with workers.joint_work(), progress.slow_work():
            self._make_way()
            capture = Capture(state, self.settings)
            if workers.count < job.workers().count:
                self._check_alone(any(map(arrays.is_shared_work, capture.arrays.values())))
            if self._tried_by < workers.count:
                self.claim(workers)
            if workers.is_chief:
                self._check_step(step)
            saving.start(self.folder, workers, step, self._keep, capture, self._is_posix)
            self._step = step

    def save_and_wait(self, step: int, state: dict[str, Any], workers: ProcessGroup) -> None:
        """Return when it is complete, even if someone deletes the folder meanwhile."""
        for _ in range(saving.ATTEMPTS - 1):
            self.save(step, state, workers)
            with workers.joint_work():
                if workers.gather("the end of a checkpoint", self._make_way())[0]:
                    return
        self.save(step, state, workers)
        self.wait(workers)

    def has_restored(self, step: int) -> None:
        """Hear that the state is that of a step in the folder."""
        self._step = step

    def wait(self, workers: ProcessGroup, is_wanted: bool = True) -> None:
        """Return when the latest save is complete. Unless it `is_wanted`, it may have been deleted."""
        with workers.joint_work():
            saving.wait(self.folder) if is_wanted else self._make_way()
            workers.gather("the end of a checkpoint")

    def finish_own_part(self) -> None:
        """As `wait`, without the other workers."""
        saving.wait(self.folder)

    def abandon(self) -> None:
        """As `finish_own_part`, while another error is on its way."""
        with contextlib.suppress(InputError, saving.Vanished):
            saving.wait(self.folder)

    def ruin_of(self, state: dict[str, Any], workers: ProcessGroup) -> tuple[str, int] | None:
        """If training has ruined the state since a checkpoint: how, and the step of that."""
        step, earlier = workers.gather("the last checkpoint", self.folder.last_sound() if workers.is_chief else None)[0]
        if step is None:
            return None
        capture = Capture(state, self.settings)
        flaws = divergence.worst(*workers.gather("a look for NaN", divergence.flaws_of(capture.watched)))
        ruin = divergence.cause_in(flaws, capture.roles, earlier)
        return None if ruin is None else (ruin, step)

    def restore(
        self,
        state: dict[str, Any],
        workers: ProcessGroup,
        step: int | None = None,
        with_random: bool = True,
        accepts_change: bool = False,
        takes_ruined: bool = False,
        stays_open: bool = False,
        snapshot: Snapshot | None = None,
    ) -> Restoration | None:
        """Restore the newest checkpoint that is whole and that training had not ruined, or that of `step`.

        If it `stays_open`, the result can be applied again, and the caller closes it. A `snapshot` is restored
        unless a checkpoint is newer.
        """
        with workers.joint_work(), progress.slow_work():
            self._make_way()
            faults: dict[str, str] = {}
            ruins: dict[str, str] = {}
            while (name := self._choose(workers, step, faults | ruins, snapshot)) is not None:
                path = self.folder.path / name
                sharing.check_shared(self.folder.path, workers, path, must_open=True)
                content: dict[str, Any] = {}
                if fault := self._fault_in(path, workers, functools.partial(_verify, path, workers, content)):
                    faults[name] = fault
                    continue
                if content.get("ruin") and step is None and not takes_ruined:
                    ruins[name] = content["ruin"]
                    continue
                copies = fetching.Copies(path, content["files"], content["arrays"])
                restoration = Restoration(copies, content, job.workers().rank, state, self.settings)
                if fault := self._fault_in(path, workers, restoration.fetch):
                    faults[name] = fault
                    restoration.close()
                    continue
                try:
                    _apply(restoration, workers, accepts_change, with_random)
                except Exception:
                    if any(entry.path == path for entry in self.folder.entries()) or workers.count > 1:
                        raise
                    continue  # A reader alone may find that the job has deleted it meanwhile.
                break
            else:
                if snapshot is None:
                    self._report(faults, workers, None)
                    self._report_ruins(ruins, workers, None)
                    return None
                name = snapshot.name
                restoration = Restoration(snapshot, snapshot.content, workers.rank, state, self.settings)
                restoration.fetch()
                _apply(restoration, workers, accepts_change, with_random)
                progress.resume_at(snapshot.manifest["steps"])
            if not stays_open:
                restoration.close()
            self._step = restoration.step
            self._report(faults, workers, name)
            self._report_ruins(ruins, workers, name)
            for change in restoration.changes if workers.is_chief else ():
                print(f"instep: {change}, as the script has changed.", file=sys.stderr)
            return restoration

    def owes_save(self, restoration: Restoration | None, workers: ProcessGroup) -> bool:
        """Whether the workers that left a snapshot were ended before their latest checkpoint was complete."""
        if (begun := restoration and restoration.snapshot and restoration.snapshot.manifest["saved"]) is None:
            return False
        newest = next((entry.step for entry in self.folder.newest()), -1) if workers.is_chief else None
        return bool(workers.gather("the last checkpoint", newest)[0] < begun)

    def _make_way(self) -> bool:
        """Wait for this worker's part of the latest save. Return False if it has been deleted, as it might be later."""
        try:
            saving.wait(self.folder)
        except saving.Vanished as error:
            print(f"instep: {error} The next save makes it again.", file=sys.stderr)
            return False
        return True

    def _report_ruins(self, ruins: dict[str, str], workers: ProcessGroup, restored: str | None) -> None:
        paths = {self.folder.path / name for name in ruins}
        if workers.is_chief and not paths <= self.folder.ruined:
            name, ruin = next(iter(ruins.items()))
            rest = (
                f"Going back to {restored}, the last that is finite" if restored else "None is finite, so none is used"
            )
            print(
                f"instep: in {self.folder.path / name}, {ruin}. {rest}. If training goes the same way again, lower the "
                "learning rate, clip the gradients, or look for NaN in the data.",
                file=sys.stderr,
            )
        self.folder.ruined |= paths

    def _choose(
        self, workers: ProcessGroup, step: int | None, faults: dict[str, str], snapshot: Snapshot | None
    ) -> str | None:
        if workers.is_chief and step is not None and not any(self.folder.newest(step)):
            steps = sorted({entry.step for entry in self.folder.entries()})
            raise InputError(f"{self.folder.path} has no checkpoint of step {step}. Its steps are {steps}.")
        entries = self.folder.newest(step) if workers.is_chief else ()
        least = snapshot.content["step"] + 1 if snapshot else 0
        name = next((own.path.name for own in entries if own.path.name not in faults and own.step >= least), None)
        return workers.gather("the choice of a checkpoint", name)[0]  # type: ignore[no-any-return]

    def _fault_in(self, path: AnyPath, workers: ProcessGroup, check: Callable[[], None]) -> str | None:
        """The damage that any worker's check finds."""
        fault = None
        with self.folder.explained(f"The checkpoint {path} cannot be read"):
            try:
                check()
            except manifest.Damaged as error:
                fault = str(error)
        return next(filter(None, workers.gather("the check of a checkpoint", fault)), None)

    def _report(self, faults: dict[str, str], workers: ProcessGroup, restored: str | None) -> None:
        present = {entry.path.name for entry in self.folder.entries()} if faults else set()
        faults = {name: fault for name, fault in faults.items() if name in present}
        text = " ".join(
            f"The checkpoint {self.folder.path / name} is damaged: {fault}." for name, fault in faults.items()
        )
        if faults and restored is None:
            raise InputError(f"{text} No other is left. Put back a copy, or start anew in another folder.")
        self.folder.damaged |= {self.folder.path / name for name in faults}
        if faults and workers.is_chief:
            warn(f"{text} Going back to {restored}. The next save sets what is damaged aside.")

    def _check_alone(self, is_shared_work: bool) -> None:
        if is_shared_work:
            raise requests.alone("save a checkpoint of state")
        if not job.workers().is_chief:
            raise InputError(
                f"{job.workers().names[job.workers().rank]} wants to save in {self._name}, and the chief does not. "
                "Give every worker the same folder and the same step. The checkpoint is still written only once."
            )

    def _check_step(self, step: int) -> None:
        passed_over = self.folder.damaged | self.folder.ruined
        newest = next((entry.step for entry in self.folder.newest() if entry.path not in passed_over), None)
        if newest is not None and (step < newest or (step == newest and step != self._step)):
            repair = "Call restore() and count on from its step" if self._step is None else "Move the later steps away"
            raise InputError(
                f"{self.folder.path} has a checkpoint of step {newest} already, so step {step} would not be the "
                f"newest. {repair}, or save in another folder."
            )


def _apply(restoration: Restoration, workers: ProcessGroup, accepts_change: bool, with_random: bool) -> None:
    """If any worker's data is refused, all raise that."""
    try:
        restoration.seek(accepts_change)
    except OtherData as error:
        workers.gather("the position of a checkpoint", [error.cause, error.repair])
        raise
    if refusal := next(filter(None, workers.gather("the position of a checkpoint")), None):
        raise OtherData(*refusal)
    restoration.apply(with_random)


def _verify(path: AnyPath, workers: ProcessGroup, content: dict[str, Any]) -> None:
    """Read the manifest into `content`. Each worker checks a share of the files."""
    content |= manifest.read(path / manifest.NAME)
    fetching.verify_share(path, content["files"], workers)
