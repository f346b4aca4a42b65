"""Trace some steps of `fit`, and say where their time goes."""

import contextlib
import gzip
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from instep.base import storage
from instep.base.adapters import keras_trainer
from instep.base.checks import whole_number
from instep.base.errors import InputError
from instep.base.frames import warn
from instep.cluster import job, progress
from instep.training import timeline
from instep.training.callbacks import LEAD, Watcher
from instep.training.diagnosis import diagnose

import jax

_PLACE = "the comparison of the profiles"


class Profile(Watcher):
    """Time `steps` steps after the first `skip`. The host stays ahead of the devices, as it does otherwise.

    Each worker prints a line, and writes `worker-N.json` and `worker-N.trace.json.gz`, which Perfetto opens, in
    `log_dir`. `times` then has the milliseconds of a mean "step", and its "input", "compute", "communication" and
    "host" parts. At the end of that epoch the chief prints `diagnosis`: what limits the step, and what to change.
    """

    def __init__(self, log_dir: str | os.PathLike[str], steps: int = 10, skip: int = 2) -> None:
        super().__init__()
        steps, skip = whole_number("Profile's steps", steps, 1), whole_number("Profile's skip", skip, 1)
        if not isinstance(log_dir, str | os.PathLike):
            raise InputError(f"Profile's log_dir is {log_dir!r}. Give the path of a folder.")
        self.log_dir, self.steps, self.skip = storage.as_path(log_dir), steps, skip
        self.times: dict[str, float] = {}
        self.diagnosis = ""
        self._done = self._batch = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None  # while JAX traces
        self._marks: list[int] = []  # the steps that led up to each mark in the trace

    def on_train_begin(self, logs: Any = None) -> None:
        with storage.explained(f"The profile cannot be written in {self.log_dir}", "Choose another"):
            storage.check_writable(self.log_dir)
        self.times, self.diagnosis, self._done, self._marks = {}, "", 0, []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch = -1
        self._mark(0)

    def after_step(self, batch: int, logs: Any) -> None:
        steps, self._batch = min(batch - self._batch, self.model.steps_per_execution), batch
        self._done += steps
        if self._done >= self.skip and not self._marks:
            self._begin_trace()
            steps = 0
        self._mark(steps)
        if self._folder and sum(self._marks[1 + LEAD :]) >= self.steps:
            self._finish(self._folder.name)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._diagnose()

    def on_train_end(self, logs: Any = None) -> None:
        if self._folder:
            self._mark(0)
            self._finish(self._folder.name)
        self._diagnose()
        if not self.times:
            warn(
                "Profile has timed no step. It needs steps on this process's own devices: a second epoch, or "
                f"{self.skip + 2 * LEAD + 1} calls of the compiled step in the first."
            )

    def close(self) -> None:
        if self._folder:
            with self._folder, contextlib.suppress(RuntimeError):  # It may have stopped already.
                jax.profiler.stop_trace()
        self._folder = None

    def _diagnose(self) -> None:
        """A worker that alone has a profile speaks of itself."""
        if self.diagnosis or not self.times:
            return
        workers = job.workers()
        is_joint = workers.all_came(_PLACE)
        times = (
            dict(zip(workers.names, workers.gather(_PLACE, self.times), strict=True)) if is_joint else {"": self.times}
        )
        group = getattr(keras_trainer.driver_of(self.model), "group", None)
        self.diagnosis = diagnose(times, group, any(weight.name == "moving_mean" for weight in self.model.weights))
        if workers.is_chief or not is_joint:
            self._say(self.diagnosis)

    def _say(self, text: str) -> None:
        start = "\n" if (self.params or {}).get("verbose") else ""  # after a progress bar
        print(f"{start}instep: {text}", file=sys.stderr)

    def _mark(self, steps: int) -> None:
        if self._folder:
            with jax.profiler.TraceAnnotation(timeline.MARK):
                self._marks.append(steps)

    def _begin_trace(self) -> None:
        folder, options = tempfile.TemporaryDirectory(), jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host several times over.
        try:
            jax.profiler.start_trace(folder.name, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"Profile cannot start ({error}). Leave out the other profiler, or this.") from None
        self._folder = folder

    def _finish(self, folder: str) -> None:
        name = f"worker-{job.workers().rank}"
        with progress.slow_work():
            jax.profiler.stop_trace()
            events = json.loads(gzip.decompress(next(Path(folder).rglob("*.trace.json.gz")).read_bytes()))[
                "traceEvents"
            ]
            self.close()
            trace = self.log_dir / f"{name}.trace.json.gz"
            trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode(), 1))
            self.times = times = timeline.divide(events, self._marks)
        if times:
            (self.log_dir / f"{name}.json").write_text(json.dumps(times), encoding="utf-8")
            parts = ", ".join(
                f"{part} {times[part]:.2f} ({times[part] / times['step']:.0%})" for part in timeline.PARTS
            )
            self._say(f"a step takes {times['step']:.2f} ms: {parts}. Perfetto opens {trace}")
