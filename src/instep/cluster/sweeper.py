"""Once its input ends, with the process that started it, end some processes and delete a folder.

python -m instep.cluster.sweeper FOLDER PID...

Ray's agents would outlive a killed program by a minute, and its folder for ever.
"""

import contextlib
import shutil
import sys

import psutil


def main(folder: str, *pids: str) -> None:
    processes = []
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, 1)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
