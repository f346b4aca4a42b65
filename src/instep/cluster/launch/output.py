"""Merge the workers' output into whole, labelled lines, with one line left open for a progress bar."""

import contextlib
import itertools
import re
from typing import BinaryIO

_ERASE = b"\r\x1b[K"
_WITHOUT_WRAPPING = b"\x1b[?7l%s\x1b[?7h"
# gloo says so for each new group of devices, and cannot be told not to.
_CONNECTED = re.compile(rb"\[Gloo\] Rank .* connected peer ranks is : \d+")
# JAX aborts with many such lines when the chief has gone, and the launcher names the cause.
_WITHOUT_CHIEF = re.compile(
    rb"[EF]\d{4} .*(Polled an error from coordination|JAX distributed service detected fatal).*"
)


class Console:
    """The launcher's own stdout and stderr."""

    def __init__(self, stdout: BinaryIO, stderr: BinaryIO) -> None:
        self.stdout, self.stderr = stdout, stderr
        self._terminal = stdout.isatty()
        self._open_line = b""

    def print(self, target: BinaryIO, line: bytes) -> None:
        """Write a whole line, above the open one."""
        open_line = self._open_line
        self.show(b"")
        _write(target, line + b"\n")
        self.show(open_line)

    def show(self, line: bytes) -> None:
        """Replace the open line. A file or a pipe gets only its last state, through `print`."""
        if self._terminal and line != self._open_line:
            _write(self.stdout, _ERASE + (_WITHOUT_WRAPPING % line if line else b""))
            self._open_line = line


class Relay:
    """One stream of one worker."""

    def __init__(self, console: Console, target: BinaryIO, label: str, may_draw: bool) -> None:
        self._console, self._target, self._may_draw = console, target, may_draw
        self._label = f"[{label}] ".encode()
        self._unfinished = b""
        self._drawing = False
        self.muted = self.has_lost_chief = False

    def feed(self, data: bytes) -> None:
        """Take the next bytes. Empty bytes mean that the stream has ended."""
        ending = b"\n" if not data and self._unfinished else b""
        *lines, rest = (self._unfinished + data + ending).split(b"\n")
        self._unfinished = rest[rest.rstrip(b"\r").rfind(b"\r") + 1 :]
        if (last := next((n for n, line in enumerate(lines) if _WITHOUT_CHIEF.match(line)), None)) is not None:
            lines, self.has_lost_chief = lines[: last * (not self.has_lost_chief)], True
        elif self.has_lost_chief:
            return
        if self.muted:
            return
        if lines and self._drawing:
            self._console.show(b"")
        for line in itertools.filterfalse(_CONNECTED.fullmatch, lines):
            self._console.print(self._target, self._label + _visible(line))
        self._drawing = self._may_draw and bool(_visible(rest))
        if self._drawing:
            self._console.show(self._label + _visible(rest))


def _visible(line: bytes) -> bytes:
    """What a terminal would show of a line that redraws itself."""
    return line.replace(b"\b", b"").rstrip(b"\r").rpartition(b"\r")[2]


def _write(target: BinaryIO, data: bytes) -> None:
    with contextlib.suppress(OSError):  # A reader that has left, such as `head`, does not end the training.
        target.write(data)
        target.flush()
