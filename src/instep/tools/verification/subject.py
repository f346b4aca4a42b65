"""One process of a run: watch the user's program until it has taken enough steps."""

import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import instep
from instep.base import observer
from instep.base.frames import own_line
from instep.cluster.launch.worker import run_program
from instep.cluster.process_group import exit_now
from instep.tools.verification import draws, overlay, printing
from instep.tools.verification.checker import Checker
from instep.tools.verification.journal import Failure, Journal
from instep.tools.verification.side import Witness
from instep.tools.verification.steps import Enough, Steps
from instep.tools.verification.watcher import Guard, Watcher

import jax

instep.Strategy  # noqa: B018 - It loads the old spellings and instep's layers.


def main() -> None:
    """The argument is the run's own folder, within the journal's."""
    folder = Path(sys.argv[1])
    journal, worker = Journal(folder.parent), json.loads(os.environ["TF_CONFIG"]).get("task", {}).get("index", 0)
    settings, sys.path[:], call = journal.get("settings")
    is_spread = folder.name.endswith("spread")
    has_workers = is_spread and settings.has_workers
    jax.config.update("jax_num_cpu_devices", settings.count if is_spread and not has_workers else 1)
    side = Witness(journal, settings, is_chief=not worker) if is_spread else Checker(journal, settings)
    steps = None if folder.name.startswith("whole") else Steps(side)
    aside = overlay.install(folder / "files", spared=[journal.folder])
    observer.install(Watcher(aside, side, steps) if steps else Guard(aside))
    names = printing.install(side, steps) if steps else {}
    draws.seed(settings.seed + worker)  # As in a real job, a worker's own draws differ unless the program sets a seed.
    try:
        if settings.program:
            run_program(settings.program, **names)
        else:
            function, args, kwargs = pickle.loads(call)
            printing.furnish(function, names)
            function(*args, **kwargs)
    except BaseException as error:
        if not (isinstance(error, Enough) or (isinstance(error, SystemExit) and not error.code)):
            side.outcome.failure = _describe(error, steps)
    journal.put((folder.name, "outcome", worker), side.outcome)
    if side.outcome.failure or not has_workers:
        exit_now(int(side.outcome.failure is not None))


def _describe(error: BaseException, steps: Steps | None) -> Failure:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("instep."):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    where = own_line(reversed(list(traceback.walk_tb(frames))))
    message = f"exit code {error.code}" if isinstance(error, SystemExit) else str(error).strip()
    step, was_uneven = (str(steps.running), steps.running.is_uneven) if steps and steps.running else (None, False)
    return Failure(type(error).__name__, message, where, step, was_uneven, "".join(lines).rstrip())
