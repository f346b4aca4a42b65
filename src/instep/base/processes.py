"""What Linux tells of a process."""

from pathlib import Path
from typing import NamedTuple


class Status(NamedTuple):
    """Some fields of `/proc/PID/stat`. Times are in clock ticks."""

    has_ended: bool
    group: int
    terminal: int
    cpu: int
    started: int
    arguments: range  # the addresses of its command line


def status_of(pid: int | str) -> Status | None:
    """None if there is no such process, or this is not Linux."""
    try:
        state, *rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    field = dict(enumerate(map(int, rest), 4))  # as proc(5) numbers them
    arguments = range(field.get(48, 0), field.get(49, 0))
    return Status(state in (b"Z", b"X"), field[5], field[7], field[14] + field[15], field[22], arguments)
