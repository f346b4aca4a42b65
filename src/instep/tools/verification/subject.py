"""One process of a run: watch the user's program until it has taken enough steps."""

import itertools
import json
import os
import pickle
import sys
import traceback
from pathlib import Path
from typing import Any

import instep
from instep.base.adapters.patching import wrap
from instep.base.errors import InputError
from instep.base.frames import own_line
from instep.cluster.launch.worker import run_program
from instep.cluster.process_group import exit_now
from instep.tools.verification import alike, overlay, printing
from instep.tools.verification.checker import Checker
from instep.tools.verification.journal import Failure, Journal
from instep.tools.verification.side import Side, Witness
from instep.tools.verification.steps import Enough, Steps

import jax
import keras
import numpy as np


def main() -> None:
    """The argument is the run's own folder, within the journal's."""
    folder = Path(sys.argv[1])
    journal, worker = Journal(folder.parent), json.loads(os.environ["TF_CONFIG"]).get("task", {}).get("index", 0)
    settings, sys.path[:], call = journal.get("settings")
    is_spread = folder.name.endswith("spread")
    has_workers = is_spread and settings.has_workers
    jax.config.update("jax_num_cpu_devices", settings.count if is_spread and not has_workers else 1)
    side = Witness(journal, settings, is_chief=not worker) if is_spread else Checker(journal, settings)
    steps = None if folder.name.startswith("whole") else _watch(side)
    overlay.install(folder / "files", spared=[journal.folder])
    wrap(instep.ParameterServerStrategy, "__init__", _refuse_servers)
    _seed(settings.seed + worker)  # As in a real job, a worker's own draws differ unless the program sets a seed.
    try:
        if settings.program:
            run_program(settings.program)
        else:
            function, args, kwargs = pickle.loads(call)
            function(*args, **kwargs)
    except BaseException as error:
        if not (isinstance(error, Enough) or (isinstance(error, SystemExit) and not error.code)):
            side.outcome.failure = _describe(error, steps)
    journal.put((folder.name, "outcome", worker), side.outcome)
    if side.outcome.failure or not has_workers:
        exit_now(int(side.outcome.failure is not None))


def _watch(side: Side) -> Steps:
    steps = Steps(side)
    alike.install(side, lambda: steps.pieces)
    printing.install(side, lambda: steps.running is not None, lambda: steps.has_skipped)
    return steps


def _seed(seed: int) -> None:
    def seeded(stock: Any, seed: Any = None) -> Any:
        return stock(next(seeds) if seed is None else seed)

    seeds = ([seed, number] for number in itertools.count())
    keras.utils.set_random_seed(seed)
    wrap(np.random, "default_rng", seeded)


def _refuse_servers(*_: Any, **__: Any) -> None:
    raise InputError(
        "Parameter servers train asynchronously, so no two runs are alike. Verify the program under "
        "instep.create_strategy()."
    )


def _describe(error: BaseException, steps: Steps | None) -> Failure:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__", "").startswith("instep."):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames)
    where = own_line(reversed(list(traceback.walk_tb(frames))))
    message = f"exit code {error.code}" if isinstance(error, SystemExit) else str(error).strip()
    step, was_uneven = (str(steps.running), steps.running.is_uneven) if steps and steps.running else (None, False)
    return Failure(type(error).__name__, message, where, step, was_uneven, "".join(lines).rstrip())
