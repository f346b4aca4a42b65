"""The start of each launched process: take the cores, run the program, and tell the supervisor how it ended.

python -m instep.cluster.launch.worker FILE_OF_SETTINGS LINK FILE_FOR_STACKS (SCRIPT | -m MODULE) [ARGS...]
"""

import atexit
import contextlib
import faulthandler
import json
import os
import runpy
import socket
import sys
import traceback
import types
import weakref
from pathlib import Path
from typing import Any

from instep.base.errors import ClusterError, Corrupted, InputError, NoRoomError, PeerError, Preempted, UnevenError
from instep.cluster import progress, supervised
from instep.cluster.launch import spare
from instep.cluster.launch.heartbeat import Heartbeat
from instep.cluster.launch.imports import ImportWatch
from instep.cluster.launch.process import COMMAND, STACK_SIGNAL
from instep.cluster.launch.status import CAUSED, NO_ROOM, OWN, UNEVEN

# What gloo and JAX's runtime say when another worker has gone.
_LOST_A_WORKER = ("Gloo", "gloo", "coordination service", "CoordinationService")


def main() -> None:
    """Run the program named on the command line as `python` would."""
    settings, link, stacks = _settings()
    program, terms = settings["program"], supervised.terms
    vars(terms).update(settings["terms"])
    vars(supervised.wishes).update(settings["wishes"])
    for descriptor in (link, stacks):
        os.set_inheritable(descriptor, False)
    faulthandler.register(STACK_SIGNAL, stacks)
    imports = ImportWatch(terms.seed) if terms.may_restart else None
    heartbeat = Heartbeat(socket.socket(fileno=link), settings["fence"], imports)
    supervised.tell = heartbeat.tell
    progress.now.after_success = [] if terms.may_restart else None
    own_process = os.getpid()
    weakref.finalize(heartbeat, bool)  # From now on, finalizers wait for it. Some close the connections to buckets.
    atexit.register(_succeed, heartbeat, own_process)  # It runs last, after the other workers have finished too.
    try:
        run_program(program)
    except BaseException as error:
        if os.getpid() != own_process or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        atexit.unregister(_succeed)
        code, text = _describe(error, program[0])
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        is_caused = isinstance(error, PeerError) or any(words in str(error) for words in _LOST_A_WORKER)
        cause = NO_ROOM if isinstance(error, NoRoomError) else UNEVEN if isinstance(error, UnevenError) else ""
        if not isinstance(error, Corrupted):  # The launcher has heard of that.
            heartbeat.tell(code=code, text=text, kind=CAUSED if is_caused else OWN, cause=cause)
        sys.last_value = error  # marks the exit as a crash, as Python does, so that it does not wait for the others
        sys.exit(code)
    finally:
        progress.pause_steps()


def _settings() -> tuple[dict[str, Any], int, int]:
    """Take this worker's cores, and in a fork of the spare also its streams and variables."""
    added = None
    if sys.argv[1] == spare.FLAG:
        descriptors, added = spare.serve(sys.argv[2])
        for stream in range(3):
            os.dup2(descriptors[0], stream)
            os.close(descriptors.pop(0))
    else:
        descriptors = list(map(int, sys.argv[1:4]))
    with open(descriptors[0], "rb") as file:
        settings = json.load(file)
    if added is not None:
        spare.show_as([*COMMAND, *settings["program"]])
        os.environ.clear()
        os.environ.update(settings["environment"] | added)
    if settings["cores"]:
        os.sched_setaffinity(0, settings["cores"])
    return settings, descriptors[1], descriptors[2]


def _succeed(heartbeat: Heartbeat, own_process: int) -> None:
    if os.getpid() == own_process:
        heartbeat.tell(done=True, all_done=progress.now.spans_workers)
        for action in progress.now.after_success or ():
            try:
                action()
            except InputError as error:
                print(f"instep: the job has ended well, and its backup is left: {error}", file=sys.stderr)


def run_program(program: list[str], **names: object) -> None:
    """Run `python PROGRAM` in this process, with `names` among its globals."""
    if program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], names, run_name="__main__", alter_sys=True)
    else:
        sys.argv = program
        sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
        # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive the script.
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(script).update(names)
        script.__file__ = os.path.abspath(program[0])
        exec(compile(Path(script.__file__).read_bytes(), script.__file__, "exec"), vars(script))


def _describe(error: BaseException, script: str) -> tuple[int, str]:
    """The exit code, and what follows the worker's name in the report."""
    if isinstance(error, Preempted):
        return Preempted.CODE, str(error)
    if isinstance(error, SystemExit):
        if isinstance(error.code, int):
            return error.code % 256 or 1, f"exited with code {error.code}."
        return 1, f"exited: {error.code}"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>", runpy.__file__):
        frames = frames.tb_next
    if isinstance(error, InputError | ClusterError):
        own = [frame for frame in traceback.extract_tb(frames) if frame.filename == os.path.abspath(script)]
        where = f" at line {own[-1].lineno} of {script}" if own else ""
        return 2 if isinstance(error, InputError) else 1, f"stopped{where}: {error}"
    return 1, "failed:\n" + "".join(traceback.format_exception(type(error), error, frames)).rstrip()


if __name__ == "__main__":
    main()
