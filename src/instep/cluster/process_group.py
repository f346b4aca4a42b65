"""Keep the workers of a job in step, and turn a missing one into an error.

The workers talk in rounds. Each gives one message to a round, saying where it is in the program. A worker that fails
gives its error instead, so the others raise at once and the next round starts level.
"""

import contextlib
import os
import sys
import threading
import types
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from instep.base.errors import ClusterError, PeerError
from instep.cluster.channel import GONE, Mailbox, Message
from instep.cluster.rounds import ROUND, Rounds, Silent
from instep.cluster.wire import Wire

_WROTE = "wrote"
_EXIT = "the end of the program"
_GRACE_SECONDS = 15.0


class ProcessGroup:
    """A job of one worker, which agrees with itself. `ConnectedGroup` is the job of many."""

    names: Sequence[str] = ("worker 0",)
    rank = 0
    timeout: float | None = None
    ranks: Mapping[tuple[str, int], int] = types.MappingProxyType({})  # by platform and JAX's index of a process
    has_lost_one = False  # whether another worker's process has ended

    @property
    def count(self) -> int:
        """The number of workers."""
        return len(self.names)

    @property
    def is_chief(self) -> bool:
        """Whether this worker writes the files and draws the progress."""
        return self.rank == 0

    def gather(self, place: str, value: Any = None) -> list[Any]:
        """Every worker's JSON `value`, in rank order. All must be at the same `place` in the program."""
        return [value]

    def exchange(
        self, place: str, value: Any, data: bytes, to: Container[int] | None = None
    ) -> list[tuple[Any, bytes]]:
        """As `gather`, with raw bytes beside each value. Given `to`, only those ranks get the others' bytes."""
        return [(value, data)]

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float | None) -> Iterator[None]:
        """A block with a timeout of its own. None or 0 keeps the job's."""
        outer = self.timeout
        self.timeout = seconds or outer
        try:
            yield
        finally:
            self.timeout = outer

    def open_mailbox(self, place: str, value: Any = None) -> tuple[Mailbox | None, list[Any]]:
        """As `gather`, with a box for messages to and from the others. A worker that is alone needs none."""
        return None, [value]

    def all_came(self, place: str, takes_turns: bool = False, kind: str | None = None) -> bool:
        """Whether all workers are at `place`. If not, the others wait while this one does that work alone.

        A side thread, such as one that prepares batches, always works alone: threads run in no agreed order.
        One that `takes_turns` with the main thread is no side thread.
        With a `kind` of work, it waits for those that are doing work of another kind alone.
        """
        return True

    def is_side_thread(self) -> bool:
        """Whether another thread than this one speaks for the worker."""
        return False

    @contextlib.contextmanager
    def joint_work(self) -> Iterator[None]:
        """A stretch in which the others depend on this worker, and must hear of its error."""
        yield

    def write_once(self, path: str, write: Callable[[], None]) -> None:
        """Call `write`, unless the chief writes the same `path`. Either way, return when the file is complete."""
        write()


class ConnectedGroup(ProcessGroup):
    """The workers at the other ends of `links`."""

    def __init__(self, names: Sequence[str], rank: int, links: Mapping[int, Wire]) -> None:
        self.names = names
        self.rank = rank
        self._depth = 0
        self._told: BaseException | None = None  # the error that needs no further announcement
        self._broken = False
        self._pid = os.getpid()
        self._speaker = threading.current_thread()  # the thread that last began joint work
        self._written: dict[str, int] = {}  # the round in which the chief wrote each path
        self._rounds = Rounds(rank, links, self._watch)

    def gather(self, place: str, value: Any = None) -> list[Any]:
        return [message.body["value"] for message in self._meet(place, value)]

    def exchange(
        self, place: str, value: Any, data: bytes, to: Container[int] | None = None
    ) -> list[tuple[Any, bytes]]:
        return [(message.body["value"], message.data) for message in self._meet(place, value, data, to)]

    def open_mailbox(self, place: str, value: Any = None) -> tuple[Mailbox | None, list[Any]]:
        box = self._rounds.channel.open_mailbox(self.names, self.rank, self.timeout)
        box.addresses, values = zip(*self.gather(place, [box.number, value]), strict=True)
        return box, list(values)

    def all_came(self, place: str, takes_turns: bool = False, kind: str | None = None) -> bool:
        if self.is_side_thread() and not takes_turns:
            return False
        while True:
            others = [m.body for m in self._exchange(place, kind, optional=True) if m.body["place"] != place]
            if not (kind and others) or not all(body["optional"] and body["value"] != kind for body in others):
                return not others

    @contextlib.contextmanager
    def joint_work(self) -> Iterator[None]:
        if not self._depth:
            self._speaker = threading.current_thread()
        self._depth += 1
        try:
            yield
        except BaseException as error:
            if error is not self._told:
                self._told = error
                self._rounds.fail(f"{type(error).__name__}: {error}".strip().splitlines()[0])
            raise
        finally:
            self._depth -= 1

    def write_once(self, path: str, write: Callable[[], None]) -> None:
        self._written = {known: when for known, when in self._written.items() if when == self._rounds.number}
        if path in self._written:
            self.all_came(f"saving {path} again")  # A slower worker may still be reading the last version.
        if self.is_chief:
            write()
            self._rounds.channel.send(Message(_WROTE, {"round": self._rounds.number, "path": path}))
        elif not self._chief_wrote(path):
            write()
            return
        self._written[path] = self._rounds.number

    def is_side_thread(self) -> bool:
        return self._speaker is not threading.current_thread() and self._speaker.is_alive()

    def _chief_wrote(self, path: str) -> bool:
        """Wait for the chief's next move, and say whether it was to write `path`."""
        with self._in_time():
            while (message := self._rounds.next_move(0, _WROTE, self.timeout)) and message.body["path"] != path:
                pass
        return message is not None

    def leave(self) -> None:
        """At exit, stay until all are done, since JAX ends a job that loses a process. A failed worker goes at once."""
        if os.getpid() != self._pid:
            return
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self.timeout = None
        while not (crashed or self._broken):
            try:
                if all(message.body["place"] == _EXIT for message in self._exchange(_EXIT)):
                    return
            except PeerError as error:
                if self._broken:
                    print(f"instep: {error}", file=sys.stderr)
        exit_now()

    def _meet(
        self, place: str, value: Any = None, data: bytes = b"", to: Container[int] | None = None
    ) -> list[Message]:
        while True:
            messages = self._exchange(place, value, data, to=to)
            if any(message.body["optional"] for message in messages):
                continue  # Someone is doing work alone, and comes here afterwards.
            for name, message in zip(self.names, messages, strict=True):
                if message.body["place"] != place:
                    self._raise(
                        ClusterError(
                            f"The workers are out of step: {self.names[self.rank]} is at {place}, and {name} is at "
                            f"{message.body['place']}. Every worker must make the same distributed calls, with the "
                            "same arguments, in the same order; do not put them under `if strategy.is_chief`."
                        )
                    )
            return messages

    def _exchange(
        self, place: str, value: Any = None, data: bytes = b"", optional: bool = False, to: Container[int] | None = None
    ) -> list[Message]:
        with self._in_time():
            messages = self._rounds.exchange(
                {"place": place, "value": value, "optional": optional}, data, to, self.timeout
            )
        self._broken |= any(message.kind == GONE for message in messages.values())
        for rank, message in messages.items():
            if message.kind != ROUND:
                self._raise(PeerError(self._describe(rank, message)))
        return list(messages.values())

    @contextlib.contextmanager
    def _in_time(self) -> Iterator[None]:
        try:
            yield
        except Silent as silent:
            self._broken = True
            raise ClusterError(
                f"{self.names[silent.rank]} did not answer within {self.timeout:g} s. See what it is doing, or raise "
                "CommunicationOptions(timeout_seconds=...)."
            ) from None

    def _raise(self, error: ClusterError) -> NoReturn:
        """Raise an error that the whole round shares."""
        self._told = error
        raise error

    def _describe(self, rank: int, message: Message) -> str:
        if message.kind == GONE:
            return f"{self.names[rank]} has gone. Its own output has the cause."
        return f"{self.names[rank]} failed with {message.body['error']}"

    def _watch(self, rank: int, message: Message) -> None:
        """A device collective cannot be interrupted, so end a worker that is left waiting in one."""
        self.has_lost_one |= message.kind == GONE

        def end_if_stuck() -> None:
            if self._depth and (message.kind == GONE or self._rounds.number < message.body["round"]):
                print(f"instep: stopping, because {self._describe(rank, message)}", file=sys.stderr)
                exit_now()

        timer = threading.Timer(_GRACE_SECONDS, end_if_stuck)
        timer.daemon = True
        timer.start()


def exit_now(code: int = 1) -> NoReturn:
    """Exit without JAX's shutdown, which waits minutes for workers that will not come."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(code)
