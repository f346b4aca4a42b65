"""The workers' joint saves and restores in one folder."""

import contextlib
import os
import shutil
from typing import Any

from instep.adapters import keras_state
from instep.checkpoint import arrays, manifest, saving
from instep.checkpoint.capture import Capture
from instep.checkpoint.folder import explained, open_folder
from instep.checkpoint.restoring import Restoration
from instep.checks import whole_number
from instep.cluster import job, progress
from instep.cluster.peers import Peers
from instep.errors import InputError
from instep.frames import warn
from instep.sharding import requests


class Archive:
    def __init__(self, directory: str | os.PathLike[str], keep: int | None) -> None:
        self.folder, self._name = open_folder(directory), os.fspath(directory)
        self._keep = None if keep is None else whole_number("keep", keep, 1)
        self._step: int | None = None  # the latest that was saved or restored
        self._is_shared = False

    def peers_for(self, place: str) -> Peers:
        """The job's workers, or this one alone if the others are doing something else."""
        if keras_state.current_store() is not None:
            raise RuntimeError("A checkpoint cannot be used inside strategy.run or instep.function. Do that outside.")
        peers = job.peers()
        return peers if peers.all_came(f"{place} in {self._name}") else Peers()

    def claim(self, peers: Peers) -> None:
        """Find out now whether a save could work."""
        with peers.joint_work():
            staging = saving.stage(self.folder, peers, must_share=True)
            self._is_shared = True
            if peers.is_chief:
                staging.rmdir()

    def save(self, step: int, state: dict[str, Any], peers: Peers) -> None:
        """Begin a save, once the one before has ended."""
        with peers.joint_work(), progress.slow_work():
            saving.wait(self.folder)
            capture = Capture(state)
            is_shared_work = any(map(arrays.is_shared_work, capture.arrays.values()))
            if peers.count < job.peers().count:
                self._check_alone(is_shared_work)
            if peers.is_chief:
                with explained(f"Checkpoints cannot be saved in {self.folder.path}"):
                    self.folder.claim()
                self._check_step(step)
            staging = saving.stage(self.folder, peers, must_share=not self._is_shared)
            try:
                saving.start(self.folder, peers, staging, step, self._keep, capture)
            except BaseException:
                shutil.rmtree(staging, ignore_errors=True)
                raise
            self._step, self._is_shared = step, True

    def has_restored(self, step: int) -> None:
        """Hear that the state is that of a step in the folder."""
        self._step = step

    def wait(self, peers: Peers) -> None:
        """Return when the latest save is complete."""
        with peers.joint_work():
            saving.wait(self.folder)
            peers.gather("the end of a checkpoint")

    def finish_own_part(self) -> None:
        """As `wait`, without the other workers."""
        saving.wait(self.folder)

    def abandon(self) -> None:
        """As `finish_own_part`, while another error is on its way."""
        with contextlib.suppress(InputError):
            saving.wait(self.folder)

    def restore(
        self, state: dict[str, Any], peers: Peers, step: int | None = None, with_random: bool = True
    ) -> Restoration | None:
        """Restore the newest checkpoint that is whole, or that of `step`."""
        with peers.joint_work(), progress.slow_work():
            saving.wait(self.folder)
            faults: dict[str, str] = {}
            while (name := self._choose(peers, step, faults)) is not None:
                path, restoration = self.folder.path / name, None
                saving.check_shared(self.folder, peers, path)
                content, fault = self._verify(path, peers)
                if fault is None:
                    restoration = Restoration(path, content, job.peers().rank, state)
                    try:
                        restoration.apply(with_random)
                    except Exception:
                        if (path / manifest.NAME).exists():
                            raise
                        continue  # A reader alone may find that the job has deleted it meanwhile.
                    self._step = restoration.step
                    self._report(faults, peers, name)
                    return restoration
                faults[name] = fault
            self._report(faults, peers, None)
            return None

    def _choose(self, peers: Peers, step: int | None, faults: dict[str, str]) -> str | None:
        entries = self.folder.entries() if peers.is_chief else []
        if peers.is_chief and step is not None and step not in (steps := sorted({entry.step for entry in entries})):
            raise InputError(f"{self.folder.path} has no checkpoint of step {step}. Its steps are {steps}.")
        names = [e.path.name for e in entries if step in (None, e.step) and e.path.name not in faults]
        return peers.gather("the choice of a checkpoint", next(iter(names), None))[0]  # type: ignore[no-any-return]

    def _verify(self, path: Any, peers: Peers) -> tuple[dict[str, Any], str | None]:
        """The manifest, and any worker's fault with it. Each checks a share of the files."""
        content, fault = {}, None
        with explained(f"The checkpoint {path} cannot be read"):
            try:
                content = manifest.read(path / manifest.NAME)
                manifest.verify(path, dict(list(content["files"].items())[peers.rank :: peers.count]))
            except manifest.Damaged as error:
                fault = str(error)
        return content, next(filter(None, peers.gather("the check of a checkpoint", fault)), None)

    def _report(self, faults: dict[str, str], peers: Peers, restored: str | None) -> None:
        present = {entry.path.name for entry in self.folder.entries()} if faults else set()
        faults = {name: fault for name, fault in faults.items() if name in present}
        text = " ".join(
            f"The checkpoint {self.folder.path / name} is damaged: {fault}." for name, fault in faults.items()
        )
        if faults and restored is None:
            raise InputError(f"{text} No other is left. Put back a copy, or start anew in another folder.")
        self.folder.damaged |= {self.folder.path / name for name in faults}
        if faults and peers.is_chief:
            warn(f"{text} Going back to {restored}. The next save renames what is damaged, and keeps it.")

    def _check_alone(self, is_shared_work: bool) -> None:
        if is_shared_work:
            raise requests.alone("save a checkpoint of state")
        if not job.peers().is_chief:
            raise InputError(
                f"{job.peers().names[job.peers().rank]} wants to save in {self._name}, and the chief does not. Give "
                "every worker the same folder and the same step. The checkpoint is still written only once."
            )

    def _check_step(self, step: int) -> None:
        newest = next((e.step for e in self.folder.entries() if e.path not in self.folder.damaged), None)
        if newest is not None and (step < newest or (step == newest and step != self._step)):
            repair = "Call restore() and count on from its step" if self._step is None else "Move the later steps away"
            raise InputError(
                f"{self.folder.path} has a checkpoint of step {newest} already, so step {step} would not be the "
                f"newest. {repair}, or save in another folder."
            )
