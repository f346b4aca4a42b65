"""Start the two runs, and draw the conclusion. It needs neither JAX nor Keras."""

import contextlib
import dataclasses
import math
import numbers
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from instep.base.checks import whole_number
from instep.base.errors import InputError, UnevenError
from instep.cluster.launch.environment import MAX_WORKERS
from instep.cluster.launch.payload import pickle_call
from instep.tools.verification import figures
from instep.tools.verification.causes import Cause
from instep.tools.verification.journal import Failure, Journal, Outcome, Settings
from instep.tools.verification.report import Difference, Report, VerificationError

STEPS, TOLERANCE, TIMEOUT_SECONDS = 3, 5e-5, 1800.0
_STARTER = "from instep.tools.verification.subject import main\n\nif __name__ == '__main__':\n    main()\n"
_LOG_LINES = 20
_QUICK_SECONDS = 120  # A program whose shortened runs take longer is not compared in full.
_ONLY_WHEN_SHORT = (
    "The runs agree on batches that the replicas divide. If the program is meant for no others, say so with "
    "drop_remainder=True. As it is, another number of rows would change its result."
)
_OWN_DEVICES = (
    "Let it take what it is started on: use instep.create_strategy(), name no devices, and leave out set_logical_cpus."
)


def verify(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    replicas: int | None = None,
    workers: int | None = None,
    steps: int = STEPS,
    tolerance: float = TOLERANCE,
    seed: int = 0,
    timeout: float = TIMEOUT_SECONDS,
) -> Report:
    """Check that `fn(*args, **kwargs)` trains on several replicas as it does on one device.

    `fn` travels by pickle to new processes, where it makes its own strategy with `instep.create_strategy()`.

    Args:
        fn: The training program.
        args: Its arguments.
        kwargs: Its keyword arguments.
        replicas: The logical CPUs to compare with. The default is 2.
        workers: The processes to compare with, in place of `replicas`.
        steps: The batches to take from each dataset's first pass.
        tolerance: The relative gap that a loss may have. Metrics may have 10 times that, and gradients 100 times.
        seed: For the global random generators, unless `fn` sets its own.
        timeout: The seconds that each of the two runs may take.

    Returns:
        The report, if the runs agree.

    Raises:
        VerificationError: They differ.
        InputError: There was nothing to compare.
    """
    if not callable(fn):
        raise InputError(
            f"instep.verify got {fn!r}. Give the function itself, without calling it. For a script, there is the "
            "command `instep verify`."
        )
    settings = settings_for([], replicas, workers, steps, tolerance, seed)
    report = compare(settings, timeout, pickle_call(fn, tuple(args), dict(kwargs or {})))
    if report.differences:
        raise VerificationError(report)
    return report


def settings_for(
    program: list[str], replicas: int | None, workers: int | None, steps: int, tolerance: float, seed: int
) -> Settings:
    """The checked arguments."""
    if replicas is not None and workers is not None:
        raise InputError("Give replicas or workers, and not both.")
    name, count = ("replicas", 2 if replicas is None else replicas) if workers is None else ("workers", workers)
    count, steps = whole_number(name, count, 2, MAX_WORKERS), whole_number("steps", steps, 2, 1000)
    if not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) <= 1e-3):
        raise InputError(f"tolerance is {tolerance!r}. Give a number above 0, and at most 0.001.")
    return Settings(program, count, workers is not None, steps, float(tolerance), whole_number("seed", seed, 0, 2**30))


def compare(settings: Settings, timeout: float, call: bytes = b"") -> Report:
    """Both runs. It raises InputError if there is nothing to compare."""
    if not (isinstance(timeout, numbers.Real) and 0 < float(timeout) < math.inf):
        raise InputError(f"timeout is {timeout!r}. Give a number of seconds.")
    spread, start = settings.spread, time.monotonic()
    with _journal(settings, call) as journal:
        together = _run(journal, settings, "spread", timeout)
        if together.has_cut_a_pass and not settings.has_long_passes and _needs_more_batches(together):
            return compare(dataclasses.replace(settings, has_long_passes=True), timeout, call)
        if together.failure and "does not span workers" in together.failure.message:
            raise InputError(f"Nothing to compare: {together.failure.message}")
        if together.failure and together.failure.kind.endswith(UnevenError.__name__):
            advice = "Give verify a number of devices that fits, with --replicas or --workers."
            raise InputError(f"Nothing to compare: {together.failure.message} {advice}")
        if together.failure is None:
            _check_spread(together, settings)
        alone = _run(journal, settings, "alone", timeout)
    theirs, own = together.failure, alone.failure
    if own and own.was_uneven and settings.tries_uneven:
        report = compare(dataclasses.replace(settings, tries_uneven=False), timeout, call)
        reason = f"The program takes no short batch, even on one device ({_summary(own)}), so verify tried none."
        return dataclasses.replace(report, notes=[*report.notes, reason])
    if alone.devices > 1:
        raise InputError(f"Nothing to compare: the program uses {alone.devices} devices in both runs. {_OWN_DEVICES}")
    differences, notes = alone.differences, list(dict.fromkeys([*together.notes, *alone.notes]))
    differences += _of_the_whole_runs(together, alone, settings, is_first=not differences)
    notes += [together.stop] if together.stop and not differences else []
    fails_alike = bool(theirs and own and (theirs.kind, theirs.where) == (own.kind, own.where))
    is_quick = not (settings.is_in_full or together.is_large) and time.monotonic() - start < _QUICK_SECONDS
    if is_quick and alone.steps and not differences and (fails_alike or not (theirs or own)):
        # A fault may begin after a warm-up, or in code that needs all the rows.
        full = compare(
            dataclasses.replace(settings, is_in_full=True, has_long_passes=True, tries_uneven=False), timeout, call
        )
        if full.differences:
            return full
        stops = [note for note in full.notes if note.startswith("verify stopped")]
        notes = [note for note in notes if stops or note != together.stop]
        notes += [
            f"With all its batches and epochs, the program agrees over {full.steps} training step(s) too.",
            *stops,
        ]
        theirs, own = (theirs, own) if stops else (None, None)
    if theirs and ((cause := Cause.of_error(theirs.message)) or own is None or (not fails_alike and alone.steps)):
        where = theirs.step or theirs.where
        differences.append(Difference(where, f"it stops on {spread}", _summary(theirs), *(cause or Cause.FAILS).value))
    elif own and not differences:
        if own.step or not (fails_alike and alone.steps):
            repair = _OWN_DEVICES if "does not exist; this process has" in own.message else "Repair that first."
            raise InputError(f"Nothing to compare: the program fails on one device.\n{own.traceback}\n{repair}")
        _check_spread(together, settings)
        # The program may check its own result, which the shorter training cannot reach.
        with _journal(settings, call) as journal:
            if whole := _run(journal, settings, "whole-spread", timeout).failure:
                if own := _run(journal, settings, "whole-alone", timeout).failure:
                    raise InputError(
                        f"The program fails after training, on one device too.\n{own.traceback}\nRepair that first."
                    )
                differences.append(
                    Difference(whole.where, f"it stops on {spread}", _summary(whole), *Cause.FAILS.value)
                )
            else:
                notes.append(
                    f"The shortened runs ended early, so the rest was not compared. In full, the program ends well on "
                    f"{spread}. They ended with {_summary(own)}"
                )
    if not (differences or alone.steps):
        raise InputError(
            "Nothing to compare: the runs have no training step in common. Have them take the same path on any number "
            "of replicas."
        )
    if together.was_uneven:
        notes.append("One batch was cut short, so that the replicas did not divide it.")
        if differences and all("do not divide" in own.step for own in differences):
            notes.append(_ONLY_WHEN_SHORT)
    elif settings.tries_uneven and not differences:
        notes.append("No batch that the replicas do not divide was tried, since the data has none and would make none.")
    return Report(spread, alone.steps, alone.compared, differences, notes)


@contextlib.contextmanager
def _journal(settings: Settings, call: bytes) -> Iterator[Journal]:
    with tempfile.TemporaryDirectory(prefix="instep-verify-") as folder:
        journal = Journal(Path(folder))
        journal.put("settings", (settings, sys.path, call))
        yield journal


def _of_the_whole_runs(together: Outcome, alone: Outcome, settings: Settings, is_first: bool) -> list[Difference]:
    """What no single step shows. An earlier difference would show here again."""
    if not is_first:
        return alone.rescaled

    def gap(theirs: Any, own: Any) -> str:
        return f"{theirs} on {settings.spread} and {own} on one device."

    for theirs, own in zip(together.optimizers, alone.optimizers, strict=False):
        for name in (name for name in own if not math.isclose(theirs.get(name, own[name]), own[name], rel_tol=1e-6)):
            return [
                Difference("the start", f"the optimizer's {name}", gap(theirs[name], own[name]), *Cause.SETTINGS.value)
            ]
    have_ended = not (together.stop or alone.stop or together.failure or alone.failure)
    for (name, line), count in alone.calls.items() if have_ended else ():
        # Workers whose shards end at other steps take a few more.
        if name != "fit" and not 0.7 < together.calls.get((name, line), count) / count < 1.4:
            counts = gap(together.calls[name, line], count)
            return [Difference(f"{name} ({line})", "the number of steps", counts, *Cause.OTHER_LENGTH.value)]
    tolerance = 0.05 if alone.is_half_precision else 10 * settings.tolerance
    lines = list(figures.compared(together.printed, alone.printed, tolerance))
    alone.compared += ["printed figures"] * bool(lines)
    for printed, text in (pair for pair in lines if pair[1] is not None):
        texts = gap(repr(text), repr(printed.text))
        return alone.rescaled or [Difference(printed.line, "what it prints", texts, *Cause.IN_PYTHON.value)]
    return [] if lines else alone.rescaled


def _needs_more_batches(together: Outcome) -> bool:
    """As a loop does that calls `next`, or that adds up the gradients of many batches."""
    return not together.steps or bool(together.failure and "OutOfRangeError" in together.failure.traceback)


def _check_spread(together: Outcome, settings: Settings) -> None:
    if not together.steps:
        raise InputError(
            "Nothing to compare: the program takes no training step under a strategy. Make the model in "
            "strategy.scope() and call fit, or update its variables in strategy.run. An instep.function that takes a "
            "distributed batch may also update them, or return the new values of its arguments."
            + " Make both the strategy and the model inside the function."
            * (not settings.program)
        )
    if together.devices < 2:
        raise InputError(f"Nothing to compare: the program trains on one device in both runs. {_OWN_DEVICES}")


def _run(journal: Journal, settings: Settings, side: str, timeout: float) -> Outcome:
    folder, workers = journal.folder / side, settings.count if settings.has_workers and side.endswith("spread") else 0
    (folder / "tmp").mkdir(parents=True)
    (starter := folder / "start.py").write_text(_STARTER, encoding="utf-8")
    launcher = ["-m", "instep", "launch", "--workers", str(workers)] if workers else []
    own = {"JAX_PLATFORMS": "cpu", "TF_CONFIG": "{}", "TMPDIR": str(folder / "tmp"), "MPLBACKEND": "agg"}
    with (log := folder / "log").open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", *launcher, starter, folder],
            env={**os.environ, **own, "PYTHONHASHSEED": str(settings.seed)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise InputError(
            f"A run has not finished in {timeout:g} s. Give it a longer timeout, or smaller data or batches."
        ) from None
    finally:
        (process.terminate if workers else process.kill)()  # The launcher ends its workers.
        process.wait()
    outcomes: list[Outcome] = [found for n in range(workers or 1) if (found := journal.get((side, "outcome", n)))]
    failures = sorted(filter(None, (own.failure for own in outcomes)), key=lambda own: own.kind == "PeerError")
    if len(outcomes) < (workers or 1) and not (failures and failures[0].kind != "PeerError"):
        failures.insert(0, Failure("exit", f"A process ended with code {process.returncode}.", "", None, False, ""))
    if failures and failures[0].kind in ("exit", "SystemExit"):  # The reason, such as a missing flag, was printed.
        lines = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES:]
        failures[0] = dataclasses.replace(failures[0], traceback="\n".join([*lines, _summary(failures[0])]))
    return dataclasses.replace(next(iter(outcomes), Outcome()), failure=next(iter(failures), None))


def _summary(failure: Failure) -> str:
    return f"{failure.kind}{failure.where and ' at '}{failure.where}{failure.message and ': '}{failure.message}"
