"""Trace some steps of `fit`, and say where their time goes."""

import gzip
import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, ClassVar

from instep.cluster import job, progress
from instep.errors import InputError
from instep.training import timeline
from instep.training.callbacks import Watcher

import jax


class Profile(Watcher):
    """Time `steps` steps after the first `skip`, without changing how they run.

    Each worker prints a line, and writes `worker-N.json` and `worker-N.trace.json.gz`, which Perfetto opens, in
    `log_dir`. `times` then has the milliseconds of a mean "step", and its "input", "compute", "communication" and
    "host" parts.
    """

    _tracing: ClassVar[list["Profile"]] = []  # JAX has one trace at a time.

    def __init__(self, log_dir: str | os.PathLike[str], steps: int = 20, skip: int = 2) -> None:
        super().__init__()
        for name, value in (("steps", steps), ("skip", skip)):
            if isinstance(value, bool) or not isinstance(value, int) or value < 1:
                raise InputError(f"Profile's {name} is {value!r}. Give a whole number, 1 or more.")
        if not isinstance(log_dir, str | os.PathLike) or "://" in str(log_dir):
            raise InputError(f"Profile's log_dir is {log_dir!r}. Give the path of a folder.")
        self.log_dir, self.steps, self.skip = Path(log_dir), steps, skip
        self.times: dict[str, float] = {}
        self._done = self._batch = 0
        self._marks: list[int] = []  # the steps that led up to each mark in the trace

    def on_train_begin(self, logs: Any = None) -> None:
        try:
            self.log_dir.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.log_dir).close()
        except OSError as error:
            raise InputError(f"The profile cannot be written in {self.log_dir} ({error}). Choose another.") from None
        if self._tracing:  # An error has ended that `fit`.
            self._tracing[0]._end_trace().cleanup()
        self.times, self._done, self._marks = {}, 0, []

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
        if self in self._tracing and sum(self._marks) >= self.steps + timeline.SETTLING:
            self._finish()

    def on_train_end(self, logs: Any = None) -> None:
        if self in self._tracing:
            self._finish()
        if not self.times:
            warnings.warn(
                f"Profile has timed no step. It needs more than {self.skip}, run by this process's own devices.",
                stacklevel=2,
            )

    def _mark(self, steps: int) -> None:
        if self in self._tracing:
            with jax.profiler.TraceAnnotation(timeline.MARK):
                self._marks.append(steps)

    def _begin_trace(self) -> None:
        self._folder, options = tempfile.TemporaryDirectory(), jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would slow the host several times over.
        try:
            jax.profiler.start_trace(self._folder.name, create_perfetto_trace=True, profiler_options=options)
        except RuntimeError as error:
            raise InputError(f"Profile cannot start ({error}). Leave out the other profiler, or this.") from None
        self._tracing.append(self)

    def _end_trace(self) -> "tempfile.TemporaryDirectory[str]":
        self._tracing.clear()
        with progress.slow_work():
            jax.profiler.stop_trace()
        return self._folder

    def _finish(self) -> None:
        trace = self.log_dir / f"worker-{job.peers().rank}.trace.json.gz"
        with self._end_trace() as folder:
            shutil.copyfile(next(Path(folder).rglob("perfetto_trace.json.gz")), trace)
        self.times = timeline.divide(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"], self._marks)
        if self.times:
            (self.log_dir / f"worker-{job.peers().rank}.json").write_text(json.dumps(self.times), encoding="utf-8")
            step = self.times["step"]
            parts = ", ".join(
                f"{part} {self.times[part]:.2f} ({self.times[part] / step:.0%})" for part in timeline.PARTS
            )
            start = "\n" if (self.params or {}).get("verbose") else ""  # after a progress bar
            print(f"{start}instep: a step takes {step:.2f} ms: {parts}. Perfetto opens {trace}", file=sys.stderr)
