"""One process of `run_workers`: python -m instep.tools.testing.serve LINK_FD CPUS"""

import contextlib
import math
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback

import instep
from instep.cluster.wire import Wire
from instep.training.strategies.base import workers_of

import cloudpickle
import keras


def main() -> None:
    """Join the cluster, and run each function that arrives."""
    link = Wire(socket.socket(fileno=int(sys.argv[1])), math.inf)
    threading.Thread(target=_die_with_parent, args=[os.getppid()], daemon=True).start()
    instep.set_logical_cpus(int(sys.argv[2]))
    workers = workers_of(instep.MultiWorkerMirroredStrategy())
    while True:
        (sys.path[:], folder), task = link.await_frame()
        try:
            with workers.joint_work():
                os.chdir(folder)
                keras.backend.clear_session(free_memory=False)
                fn, args, kwargs = pickle.loads(task)
                failure, result = None, cloudpickle.dumps(fn(*args, **kwargs))
        except BaseException as error:
            failure, result = [type(error).__name__, str(error), traceback.format_exc()], b""
        link.send(failure, result)
        # A worker that still waits for this one gets an error, in place of the next function's messages.
        with contextlib.suppress(instep.ClusterError):
            workers.gather("the end of its function")


def _die_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
