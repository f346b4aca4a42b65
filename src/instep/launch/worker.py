"""The start of each launched process: take the cores, run the program, and tell the supervisor how it failed.

python -m instep.launch.worker LINK_FD CORES (SCRIPT | -m MODULE) [ARGS...]
"""

import contextlib
import json
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
import types
from pathlib import Path

from instep.errors import ClusterError, InputError, PeerError


def main() -> None:
    """Run the program named on the command line as `python` would."""
    _, descriptor, cores, *program = sys.argv
    if cores:
        os.sched_setaffinity(0, map(int, cores.split(",")))
    link = socket.socket(fileno=int(descriptor))
    link.set_inheritable(False)
    threading.Thread(target=_die_with_supervisor, args=(link,), daemon=True).start()
    own_process = os.getpid()
    try:
        _run(program)
    except BaseException as error:
        if os.getpid() != own_process or (isinstance(error, SystemExit) and error.code in (None, 0)):
            raise
        code, text = _describe(error, program[0])
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        link.sendall(json.dumps({"code": code, "text": text, "caused": isinstance(error, PeerError)}).encode() + b"\n")
        sys.last_value = error  # marks the exit as a crash, as Python does, so that it does not wait for the others
        sys.exit(code)


def _run(program: list[str]) -> None:
    if program[0] == "-m":
        sys.argv = program[1:]
        runpy.run_module(program[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = program
        sys.path.insert(0, os.path.dirname(os.path.realpath(program[0])))
        # Unlike runpy's, this module stays `__main__` for the threads and exit handlers that outlive the script.
        script = sys.modules["__main__"] = types.ModuleType("__main__")
        script.__file__ = os.path.abspath(program[0])
        exec(compile(Path(script.__file__).read_bytes(), script.__file__, "exec"), vars(script))


def _describe(error: BaseException, script: str) -> tuple[int, str]:
    """The exit code, and what follows the worker's name in the report."""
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


def _die_with_supervisor(link: socket.socket) -> None:
    with contextlib.suppress(OSError):
        link.recv(1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
